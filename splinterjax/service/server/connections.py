"""Where a server listens, and the bounds on its connections, which anyone can open."""

import asyncio
import contextlib
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any

from splinterjax.service.client.transport import is_loopback

IDLE_SECONDS = 30.0

_MOST_CONNECTIONS = 512
_BACKLOG = 2048
_PAUSE_SECONDS = 0.001
_TICK_SECONDS = 1.0
_FLUSH_SECONDS = 1.0


def tls_for(host: str, certificate: Any, key: Any, behind_proxy: bool) -> ssl.SSLContext | None:
    """The server's side of TLS if it has a `certificate`. Tokens never cross a network without."""
    if certificate is None:
        if key is not None:
            raise ValueError("`tls_key` needs `tls_cert`.")
        if not (is_loopback(host) or behind_proxy):
            raise ValueError(
                f"{host!r} is beyond loopback, where tokens need TLS. Give `tls_cert` and "
                "`tls_key`, or `behind_proxy` if a proxy in front of this server provides TLS."
            )
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key)
    except ssl.SSLError as error:
        raise ValueError(
            f"`tls_cert` and `tls_key` must be a PEM certificate and its key: {error}"
        ) from None
    return context


class Connections:
    """A claimed address, and its sockets. Those are dropped when idle too long, or to make room.

    A socket is idle unless a request with a valid token is under way on it. So an unfinished TLS
    handshake is idle, as is half of a request's head.
    """

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        try:
            # asyncio turns off Nagle's delay only where the protocol is named.
            self.listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.listener.bind((host, port))
        except OSError as error:
            raise OSError(f"Cannot listen on {host} port {port}: {error}") from None
        self.url = f"{'https' if tls else 'http'}://{name}:{self.listener.getsockname()[1]}"
        self._tls = tls
        # Half of the limit on open files is left for everything else.
        files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
        self._most = min(_MOST_CONNECTIONS, files // 2) if files > 0 else _MOST_CONNECTIONS
        self._open: dict[int, socket.socket] = {}
        # When each idle socket became so, oldest first.
        self._idle: dict[socket.socket, float] = {}

    def _count(self) -> int:
        """How many are open. The others are forgotten, since asyncio closes them unannounced."""
        self._open = {number: each for number, each in self._open.items() if each.fileno() >= 0}
        self._idle = {each: since for each, since in self._idle.items() if each.fileno() >= 0}
        return len(self._open)

    def listen(self) -> None:
        """Let connections wait for `accept`. Until now they were refused."""
        self.listener.listen(_BACKLOG)
        self.listener.setblocking(False)

    async def accept(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Give each new connection to a `protocol`, and drop idle ones, until cancelled."""
        loop = asyncio.get_running_loop()

        async def start(connection: socket.socket) -> None:
            # A handshake that fails is the client's affair.
            with contextlib.suppress(OSError):
                await loop.connect_accepted_socket(protocol, connection, ssl=self._tls)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._sweep())
            while True:
                try:
                    connection, _ = await loop.sock_accept(self.listener)
                except OSError:  # The process has run out of files, or the client has gone.
                    await self._make_room()
                    continue
                self._open[connection.fileno()] = connection
                self._idle[connection] = time.monotonic()
                tasks.create_task(start(connection))
                while len(self._open) > self._most and self._count() > self._most:
                    await self._make_room()

    async def _make_room(self) -> None:
        if self._count() and self._idle:
            self._drop(next(iter(self._idle)))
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

    async def drain(self) -> None:
        """Let the sockets close. Closing TLS waits for the other side, which may never answer."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._count() and time.monotonic() < deadline + _FLUSH_SECONDS:
            await asyncio.sleep(0.01)
            if time.monotonic() > deadline:
                self._drop_idle(0)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._drop_idle(IDLE_SECONDS)

    def _drop_idle(self, seconds: float) -> None:
        for connection, since in list(self._idle.items()):
            if time.monotonic() - since >= seconds:
                self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        """Whatever asyncio is waiting for on the socket then fails, and it closes it."""
        del self._idle[connection]
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
