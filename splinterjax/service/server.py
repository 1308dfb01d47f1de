"""Running the service under uvicorn: warm up, report ready, and stop cleanly."""

import asyncio
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from splinterjax.service.app import create_app
from splinterjax.service.connections import Connection
from splinterjax.service.exposure import Exposure
from splinterjax.service.holdings import Holdings

_SHUTDOWN_SECONDS = 30
_FLUSH_SECONDS = 1


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        hanging_up = asyncio.create_task(self._hang_up())
        await super().shutdown(sockets)
        hanging_up.cancel()

    async def _hang_up(self) -> None:
        """Closing TLS waits for the other side, which an idle client never answers."""
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks)
        await asyncio.sleep(_FLUSH_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(
    holdings: Holdings, exposure: Exposure, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    """Answer on `listener` until SIGINT or SIGTERM, then finish the requests under way."""
    # One worker: XLA spreads each answer over the cores, and one answer's scratch bounds memory.
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as worker:
        worker.submit(holdings.warm_up).result()
        config = uvicorn.Config(
            create_app(holdings, reader, worker),
            ssl_certfile=exposure.certificate,
            ssl_keyfile=exposure.private_key,
            log_level="warning",
            # Its lines hold URLs, into which a careless client may have put a token.
            access_log=False,
            server_header=False,
            loop="asyncio",
            http=Connection,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        server = _Server(config)
        # After stopping, uvicorn raises the signal again for these handlers, so the status is 0.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        listener.listen(config.backlog)
        on_ready()
        server.run([listener])
