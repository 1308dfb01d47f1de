"""Bounding the connections of a server, which anyone can open without a token.

uvicorn times out only a connection that falls silent after a reply, and its own cap answers 503
while the idle connections stay.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 512
# Longer than the slowest client may take over one piece of a reply.
IDLE_SECONDS = 30.0


class Connection(H11Protocol):
    """One that is dropped once it has kept the server waiting too long, or to make room."""

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()
        if len(self.connections) > MOST_CONNECTIONS:
            idle = [c for c in self.connections if isinstance(c, Connection) and c._is_idle()]
            min(idle, key=lambda connection: connection._timer.when())._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._restart_timer()
        super().pause_writing()

    def _is_idle(self) -> bool:
        """Whether it waits for a request's head, or for the client to read. `app` times bodies."""
        return self.cycle is None or self.cycle.response_complete or self.flow.write_paused

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(IDLE_SECONDS, self._expire)

    def _restart_timer(self) -> None:
        self._timer.cancel()
        self._start_timer()

    def _expire(self) -> None:
        if self._is_idle() or self.transport.is_closing():
            self._drop()
        else:
            self._start_timer()

    def _drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()
