"""Idle and stalled connections, against the protocol on a loopback port of the test's own."""

import asyncio

import pytest
import uvicorn
from uvicorn.server import ServerState

from splinterjax.service import connections

IDLE = 0.3


def request(path):
    return f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode()


async def application(scope, receive, send):
    await asyncio.sleep(3 * IDLE if scope["path"] == "/slow" else 0)
    await send({"type": "http.response.start", "status": 200})
    for _ in range(64 if scope["path"] == "/large" else 0):
        await send({"type": "http.response.body", "body": bytes(2**20), "more_body": True})
    await send({"type": "http.response.body", "body": b"done"})


def run(scenario):
    async def main():
        config, state = uvicorn.Config(application, log_config=None, ws="none"), ServerState()
        writers = []

        async def connect(sent=b""):
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writers.append(writer)
            writer.write(sent)
            await asyncio.sleep(0.02)
            return reader

        server = await asyncio.get_running_loop().create_server(
            lambda: connections.Connection(config, state, {}), "127.0.0.1", 0
        )
        try:
            await asyncio.wait_for(scenario(connect, state.connections), 20)
        finally:
            server.close()
            for writer in writers:
                writer.close()

    asyncio.run(main())


@pytest.mark.parametrize(
    "sent",
    [b"", request("/")[:-1], request("/") + b"G", request("/large")],
    ids=["silent", "half a head", "half a second head", "reads nothing"],
)
def test_a_client_that_keeps_the_server_waiting_is_dropped(monkeypatch, sent):
    async def scenario(connect, held):
        slow, _ = await connect(request("/slow")), await connect(sent)
        assert b" 200 " in await slow.readuntil(b"done")
        while held:
            await asyncio.sleep(0.02)

    monkeypatch.setattr(connections, "IDLE_SECONDS", IDLE)
    run(scenario)


def test_the_longest_idle_connection_makes_room(monkeypatch):
    async def scenario(connect, held):
        busy, oldest, newer = [await connect(sent) for sent in (request("/slow"), b"", b"")]
        assert b" 200 " in await (await connect(request("/"))).readuntil(b"done")
        assert (await oldest.read(), newer.at_eof(), len(held)) == (b"", False, 3)
        assert b" 200 " in await busy.readuntil(b"done")

    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 3)
    run(scenario)
