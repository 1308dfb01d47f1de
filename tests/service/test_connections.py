"""Idle, stalled and departed clients, against a server on a loopback port of the test's own."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest

import splinterjax as sj
from splinterjax.schemes.matrix import MatrixReply, MatrixSplinters
from splinterjax.service.server import connections, endpoints
from splinterjax.service.wire import encode

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
LARGE = 2048


class Echo:
    """An inverter that does no work, and holds large matrices back until it is let go."""

    info = sj.Inverter().info

    def __init__(self):
        self.seen, self.go = [], threading.Event()

    def respond(self, key, splinters):
        self.seen.append(len(splinters.large))
        assert len(splinters.large) < LARGE or self.go.wait(30)
        return MatrixReply(splinters.large, splinters.small)


def matrices(n, scale=1):
    return MatrixSplinters(np.full((n, n), scale, np.float32), np.ones((1, 1), np.float32))


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Scene:
    def __init__(self, stack, folder):
        self.stack, self.echo = stack, Echo()
        self.server = stack.enter_context(sj.serve(self.echo, folder, budget=10))
        stack.callback(self.echo.go.set)
        self.token = self.server.state.create_token("ada")
        self.echo.seen.clear()

    def open(self, sent=b""):
        address = "127.0.0.1", urlsplit(self.server.url).port
        sock = self.stack.enter_context(socket.create_connection(address, 30))
        sock.sendall(sent)
        return sock

    def post(self, message):
        head = f"POST /v1/respond HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self.token}\r\n"
        body = encode(message)
        return self.open(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    def open_connections(self):
        return sum(each.fileno() >= 0 for each in list(self.server._connections._open.values()))


@pytest.fixture
def scene(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda: Scene(stack, tmp_path)


def test_clients_that_keep_the_server_waiting_are_dropped(scene, monkeypatch):
    for module in (connections, endpoints):
        monkeypatch.setattr(module, "IDLE_SECONDS", 0.5)
    monkeypatch.setattr(connections, "_TICK_SECONDS", 0.05)
    scene = scene()
    never_reads = scene.post(matrices(LARGE))
    for sock in [scene.open(sent) for sent in (b"", HEALTH[:-1], HEALTH + b"G")]:
        while sock.recv(1000):
            pass
    scene.echo.go.set()
    assert b" 200 " in never_reads.recv(100)
    until(lambda: not scene.open_connections())


def test_the_longest_idle_connection_makes_room(scene, monkeypatch):
    monkeypatch.setattr(connections, "_MOST_CONNECTIONS", 3)
    scene = scene()
    busy = scene.post(matrices(LARGE))
    until(lambda: scene.echo.seen)
    oldest, newer = scene.open(), scene.open()
    assert b" 200 " in scene.open(HEALTH).recv(100)
    assert oldest.recv(1) == b""
    newer.sendall(HEALTH)
    scene.echo.go.set()
    assert all(b" 200 " in sock.recv(100) for sock in (newer, busy))


def test_a_small_request_does_not_wait_and_a_departed_one_is_neither_done_nor_charged(scene, key):
    scene = scene()
    under_way, queued = scene.post(matrices(LARGE)), scene.post(matrices(LARGE, 2))
    until(lambda: scene.echo.seen)
    remote = sj.connect(scene.server.url, token=scene.token)
    assert sj.respond(key, remote, matrices(2)).large.shape == (2, 2)
    under_way.close()
    queued.close()
    until(lambda: scene.open_connections() == 1)
    scene.echo.go.set()
    sj.respond(key, remote, matrices(LARGE, 3))
    assert (scene.echo.seen.count(LARGE), remote.remaining()) == (2, 10 - 2)


def test_stopping_finishes_the_requests_under_way(scene, key):
    scene = scene()
    remote = sj.connect(scene.server.url, token=scene.token)
    with ThreadPoolExecutor(2) as pool:
        reply = pool.submit(sj.respond, key, remote, matrices(LARGE))
        until(lambda: scene.echo.seen)
        stopped = pool.submit(scene.server.stop)
        time.sleep(0.2)
        scene.echo.go.set()
        assert reply.result().large.all()
        stopped.result()
    assert not scene.server.is_alive()
