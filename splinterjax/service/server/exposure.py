"""Where a server listens, and the rule that keeps tokens off an open network."""

import dataclasses
import os
import socket
import ssl

from splinterjax.service.client.transport import is_loopback


@dataclasses.dataclass(frozen=True)
class Exposure:
    """An address with its protection. Port 0 takes any free port."""

    host: str
    port: int
    certificate: str | os.PathLike[str] | None = None
    private_key: str | os.PathLike[str] | None = None
    behind_proxy: bool = False

    def __post_init__(self) -> None:
        if self.certificate is not None:
            self.tls()
        elif self.private_key is not None:
            raise ValueError("`tls_key` needs `tls_cert`.")
        elif not (is_loopback(self.host) or self.behind_proxy):
            raise ValueError(
                f"{self.host!r} is beyond loopback, where tokens need TLS. Give `tls_cert` and "
                "`tls_key`, or `behind_proxy` if a proxy in front of this server provides TLS."
            )

    def tls(self) -> ssl.SSLContext | None:
        """The server's side of TLS, if it has a certificate."""
        if self.certificate is None:
            return None
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.certificate, self.private_key)
        except ssl.SSLError as error:
            raise ValueError(
                f"`tls_cert` and `tls_key` must be a PEM certificate and its key: {error}"
            ) from None
        return context

    def bind(self) -> socket.socket:
        """Claim the address. Connections are refused until the server listens."""
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            # asyncio turns off Nagle's delay only where the protocol is named.
            listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((self.host, self.port))
        except OSError as error:
            raise OSError(f"Cannot listen on {self.host} port {self.port}: {error}") from None
        return listener

    def url(self, listener: socket.socket) -> str:
        """The address of a bound socket."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.certificate else 'http'}://{host}:{listener.getsockname()[1]}"
