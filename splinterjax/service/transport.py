"""Bounded HTTP exchanges with one server, and its refusals as Python errors.

`http.client` follows no redirect, uses no proxy and inflates nothing, so the token goes to one
address and a reply is no larger than it looks.
"""

import contextlib
import http.client
import io
import ipaddress
import json
import os
import random
import re
import socket
import ssl
import time
import weakref
from typing import Any
from urllib.parse import SplitResult, urlsplit

from splinterjax.service.wire import MEDIA_TYPE

_BUSY = (429, 503)
_ERROR_FOR = {401: PermissionError, 403: PermissionError, 408: TimeoutError}
_MOST_REFUSAL_BYTES = 4096
_MOST_HEADER_BYTES = 2**16


def is_loopback(host: str) -> bool:
    """Whether `host` names this machine, judged without a look-up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_url(url: str) -> SplitResult:
    """The parts of a URL to which a token can safely be sent."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("`url` must look like http://127.0.0.1:8000 or https://HOST.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("`url` takes no user, query or fragment. Pass the token by itself.")
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        raise ValueError(
            f"Plain HTTP to {parts.hostname} would show the token to the network. "
            "Use https://, or a tunnel that ends on loopback."
        )
    return parts


def _trusting(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise OSError(f"Cannot read a PEM certificate from {ca_file}: {error}") from None


class _Bounded(io.RawIOBase):
    """A socket's reader that ends after `most` bytes, and that no trickle keeps past `deadline`."""

    def __init__(self, sock: socket.socket, deadline: float, most: int) -> None:
        self._socket, self._deadline, self._left = sock, deadline, most
        self._file = sock.makefile("rb", buffering=0)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._socket.settimeout(_time_left(self._deadline))
        count = self._file.readinto(buffer) if self._left > 0 else 0
        self._left -= count or 0
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _close_all(connections: list[http.client.HTTPConnection]) -> None:
    while connections:
        connections.pop().close()


class Transport:
    """Connections to one server, kept open between requests. Threads may share it."""

    def __init__(
        self, url: str, token: str, timeout: float, ca_file: str | os.PathLike[str] | None
    ) -> None:
        self._parts, self._timeout = parse_url(url), timeout
        self.url = url.rstrip("/")
        if not (isinstance(token, str) and re.fullmatch(r"[\w-]+", token.strip(), re.ASCII)):
            raise ValueError("`token` must be the text that `splinterjax token create` printed.")
        self._headers = {"Authorization": f"Bearer {token.strip()}", "Content-Type": MEDIA_TYPE}
        self._tls = _trusting(ca_file) if self._parts.scheme == "https" else None
        self._idle: list[http.client.HTTPConnection] = []
        weakref.finalize(self, _close_all, self._idle)

    def exchange(self, path: str, most: int, body: bytes | None = None, edition: str = "") -> bytes:
        """GET `path`, or POST `body` to it, and return a reply of at most `most` bytes.

        Repeating a request costs nothing, so one that meets a busy server is sent again.
        """
        headers = self._headers | ({"If-Match": f'"{edition}"'} if edition else {})
        deadline, pause = time.monotonic() + self._timeout, 0.02
        while True:
            status, reply = self._send(path, headers, body, most, deadline)
            if status == 200:
                return reply
            if status not in _BUSY or time.monotonic() + 2 * pause > deadline:
                raise self._refusal(status, reply)
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, 2.0)

    def _send(self, *request: Any) -> tuple[int, bytes]:
        try:
            # The server may have closed an idle connection, or there may be none.
            with contextlib.suppress(IndexError, ConnectionError, ssl.SSLError):
                return self._send_on(self._idle.pop(), *request)
            return self._send_on(self._connection(), *request)
        except TimeoutError:
            raise TimeoutError(
                f"{self.url} gave no complete answer in {self._timeout:g} s. Raise the timeout."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            cause = _printable(f"{type(error).__name__}: {error}")
            raise ConnectionError(f"The connection to {self.url} failed. {cause}") from None

    def _connection(self) -> http.client.HTTPConnection:
        if self._tls is None:
            return http.client.HTTPConnection(self._parts.netloc)
        return http.client.HTTPSConnection(self._parts.netloc, context=self._tls)

    def _send_on(
        self,
        connection: Any,
        path: str,
        headers: dict[str, str],
        body: bytes | None,
        most: int,
        deadline: float,
    ) -> tuple[int, bytes]:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.timeout = _time_left(deadline)
            if connection.sock is not None:
                connection.sock.settimeout(connection.timeout)
            connection.response_class = lambda sock, method: http.client.HTTPResponse(
                _Bounded(sock, deadline, 2 * most + _MOST_HEADER_BYTES),  # type: ignore[arg-type]
                method=method,
            )
            method = "GET" if body is None else "POST"
            connection.request(method, self._parts.path.rstrip("/") + path, body, headers)
            with connection.getresponse() as response:
                limit = most if response.status == 200 else _MOST_REFUSAL_BYTES
                reply = response.read(limit + 1) if (response.length or 0) <= limit else None
                if reply is None or len(reply) > limit:
                    if response.status != 200:
                        return response.status, b""
                    raise ValueError(f"The reply from {self.url} is over {most:,} bytes: too long.")
                if response.length:
                    raise http.client.IncompleteRead(reply, response.length)
            on_failure.pop_all()
        self._idle.append(connection)
        return response.status, reply

    def _refusal(self, status: int, reply: bytes) -> Exception:
        try:
            cause = _printable(str(json.loads(reply)["detail"]))
        except (ValueError, TypeError, KeyError, RecursionError):
            cause = "It gave no reason. Is it a splinterjax server?"
        is_ours = 400 <= status < 500 and status not in _BUSY
        kind = _ERROR_FOR.get(status, ValueError if is_ours else ConnectionError)
        return kind(f"{self.url} refused the request ({status}). {cause}")


def _printable(text: str) -> str:
    """The other party's words, without the characters that steer a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:500])
