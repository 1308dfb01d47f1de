"""Bounded HTTP exchanges with one server, and its refusals as Python errors.

No redirect is followed, no proxy is used and nothing is inflated, so the token goes to one address
and a reply is no larger than it looks.
"""

import ipaddress
import os
import random
import re
import ssl
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any
from urllib.parse import SplitResult, urlencode, urlsplit

import msgspec

from splinterjax.schemes.messages import OutdatedError
from splinterjax.service.wire import MEDIA_TYPE, pieces_of

_BUSY = (429, 503)
_ERROR_FOR = {401: PermissionError, 403: PermissionError, 408: TimeoutError, 409: OutdatedError}
_MOST_REFUSAL_BYTES = 4096
# How long a server that has answered before may be away, as it is during a restart.
_OUTAGE_SECONDS = 60.0


class _Refusal(msgspec.Struct):
    detail: str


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


def _before(deadline: float, call: Callable[[], Any]) -> Any:
    """`call()`, or `TimeoutError`. httpx bounds only each read, which a trickle would outlast.

    An executor's threads would hold up the exit of a program that was interrupted.
    """
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result(deadline - time.monotonic())


class Transport:
    """Connections to one server, kept open between requests. Threads may share it."""

    def __init__(
        self, url: str, token: str, timeout: float, ca_file: str | os.PathLike[str] | None
    ) -> None:
        import httpx  # `import splinterjax` loads no web stack.

        is_plain = parse_url(url).scheme == "http"
        self.url, self._timeout, self._has_answered = url.rstrip("/"), timeout, False
        if not (isinstance(token, str) and re.fullmatch(r"[\w-]+", token.strip(), re.ASCII)):
            raise ValueError("`token` must be the text that `splinterjax token create` printed.")
        self.token = token.strip()
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self.token}", "Accept-Encoding": "identity"},
            # Plain HTTP trusts nobody, which saves reading the system's authorities.
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else _trusting(ca_file),
            trust_env=False,
            follow_redirects=False,
        )
        weakref.finalize(self, self._client.close)

    def exchange(
        self,
        path: str,
        most: int,
        collection: str = "",
        headers: dict[str, str] | None = None,
        body: bytes | None = None,
    ) -> bytes:
        """GET `path`, or POST `body` to it. The reply has at most `most` bytes, and none for 304.

        It is sent again if the server is busy or restarting. No reply is paid for twice.
        """
        deadline, pause = time.monotonic() + self._timeout, 0.02
        outage_ends = None
        query = f"?{urlencode({'collection': collection})}" if collection else ""
        send = partial(self._send, self.url + path + query, headers or {}, body, most, deadline)
        while True:
            try:
                status, reply = _before(deadline, send)
            except TimeoutError:
                raise TimeoutError(
                    f"{self.url} gave no complete answer in {self._timeout:g} s. Raise the timeout."
                ) from None
            except ConnectionError as error:
                outage_ends = outage_ends or time.monotonic() + _OUTAGE_SECONDS
                failure: Exception = error
                may_pass = self._has_answered and time.monotonic() < outage_ends
            else:
                if status in (200, 304):
                    self._has_answered = True
                    return reply
                failure, may_pass = self._refusal(status, reply), status in _BUSY
            if not may_pass or time.monotonic() + 2 * pause > deadline:
                raise failure
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, 1.0)

    def _send(
        self, url: str, headers: dict[str, str], body: bytes | None, most: int, deadline: float
    ) -> tuple[int, bytes]:
        import httpx

        if body is not None:
            headers = headers | {"Content-Type": MEDIA_TYPE, "Content-Length": str(len(body))}
        try:
            with self._client.stream(
                "GET" if body is None else "POST",
                url,
                headers=headers,
                content=None if body is None else pieces_of(body),
                timeout=max(deadline - time.monotonic(), 1e-3),
            ) as response:
                return response.status_code, self._read(response, most, deadline)
        except httpx.TimeoutException:
            raise TimeoutError from None
        except httpx.TransportError as error:
            cause = _printable(f"{type(error).__name__}: {error}")
            raise ConnectionError(f"The connection to {self.url} failed. {cause}") from None
        except httpx.InvalidURL as error:
            raise ValueError(f"`url` is not valid. {error}") from None

    def _read(self, response: Any, most: int, deadline: float) -> bytes:
        is_answer = response.status_code == 200
        pieces, left = [], most if is_answer else _MOST_REFUSAL_BYTES
        for piece in response.iter_raw():
            if time.monotonic() > deadline:
                raise TimeoutError
            if (left := left - len(piece)) < 0:
                if is_answer:
                    raise ValueError(f"The reply from {self.url} is over {most:,} bytes: too long.")
                break
            pieces.append(piece)
        return b"".join(pieces)

    def _refusal(self, status: int, reply: bytes) -> Exception:
        try:
            cause = _printable(msgspec.json.decode(reply, type=_Refusal).detail)
        except (ValueError, RecursionError):
            cause = "It gave no reason. Is it a splinterjax server?"
        is_ours = 400 <= status < 500 and status not in _BUSY
        kind = _ERROR_FOR.get(status, ValueError if is_ours else ConnectionError)
        return kind(f"{self.url} refused the request ({status}). {cause}")


def _printable(text: str) -> str:
    """The other party's words, without the characters that steer a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:500])
