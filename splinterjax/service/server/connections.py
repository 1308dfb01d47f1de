"""Accepting and bounding the connections of a server, which anyone can open without a token."""

import asyncio
import contextlib
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterator

IDLE_SECONDS = 30.0

_MOST_CONNECTIONS = 512
_PAUSE_SECONDS = 0.001


def most_connections() -> int:
    """As many as leave half of the limit on open files for everything else."""
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(_MOST_CONNECTIONS, files // 2) if files > 0 else _MOST_CONNECTIONS


class Connections:
    """Sockets that are dropped once they have been idle too long, or to make room.

    One is idle unless a request with a valid token is under way on it. So an unfinished TLS
    handshake is idle, as is half of a request's head.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._open: dict[int, socket.socket] = {}
        # When each idle socket became so, oldest first.
        self._idle: dict[socket.socket, float] = {}

    def _forget_closed(self) -> None:
        """asyncio closes sockets without telling us."""
        self._open = {number: each for number, each in self._open.items() if each.fileno() >= 0}
        self._idle = {each: since for each, since in self._idle.items() if each.fileno() >= 0}

    def count(self) -> int:
        """How many are open."""
        self._forget_closed()
        return len(self._open)

    async def accept(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        """Give each new connection to a `protocol`, until cancelled."""
        loop = asyncio.get_running_loop()

        async def start(connection: socket.socket) -> None:
            # A handshake that fails is the client's affair.
            with contextlib.suppress(OSError):
                await loop.connect_accepted_socket(protocol, connection, ssl=tls)

        listener.setblocking(False)
        async with asyncio.TaskGroup() as starting:
            while True:
                try:
                    connection, _ = await loop.sock_accept(listener)
                except OSError:  # The process has run out of files, or the client has gone.
                    await self._make_room()
                    continue
                self._open[connection.fileno()] = connection
                self._idle[connection] = time.monotonic()
                starting.create_task(start(connection))
                while len(self._open) > self._most and self.count() > self._most:
                    await self._make_room()

    async def _make_room(self) -> None:
        self._forget_closed()
        if oldest := next(iter(self._idle), None):
            self._drop(oldest)
        await asyncio.sleep(_PAUSE_SECONDS)

    @contextlib.contextmanager
    def busy(self, transport: asyncio.Transport | None) -> Iterator[None]:
        """Keep a connection while its request is under way."""
        view = transport.get_extra_info("socket") if transport else None
        if (connection := self._open.get(view.fileno()) if view else None) is None:
            raise asyncio.CancelledError  # The client has gone.
        self._idle.pop(connection, None)
        try:
            yield
        finally:
            self._idle[connection] = time.monotonic()

    def drop_idle(self, seconds: float) -> None:
        """Drop those that have been idle for at least `seconds`."""
        for connection, since in list(self._idle.items()):
            if time.monotonic() - since >= seconds:
                self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        """Whatever asyncio is waiting for on the socket then fails, and it closes it."""
        del self._idle[connection]
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
