"""A server that keeps its side of each exchange."""

from typing import Any

from jax import Array

from splinterjax.schemes.protocol import Server


class Recording:
    """Passes requests on to `server`, and lists them in `requests`. It cannot be traced."""

    def __init__(self, server: Server) -> None:
        self.server, self.info = server, server.info
        self.requests: list[Any] = []

    def respond(self, key: Array, splinters: Any) -> Any:
        """The server's own reply."""
        self.requests.append(splinters)
        return self.server.respond(key, splinters)
