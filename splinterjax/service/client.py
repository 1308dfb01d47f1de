"""A server on another machine, standing in for the local objects in every task."""

import json
import math
import os
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.lax import bitcast_convert_type

from splinterjax.core.checks import is_concrete
from splinterjax.core.gradients import refuse_gradient
from splinterjax.schemes.messages import (
    Limits,
    require_like,
    size_of,
)
from splinterjax.service.catalogue import Catalogue
from splinterjax.service.wire import FRAME_BYTES, decode, encode

TIMEOUT = 120.0

# Under jit, scan or cond its result is a tracer, even where every other value is concrete.
_probe = jax.jit(lambda: False)


def _to_words(message: Any) -> Any:
    """64-bit values as pairs. A callback's thread ignores `enable_x64`, and would round them."""
    return jax.tree.map(
        lambda leaf: bitcast_convert_type(leaf, np.uint32) if leaf.dtype.itemsize > 4 else leaf,
        message,
    )


def _view_as(array: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.asarray(array).reshape(-1).view(like.dtype).reshape(like.shape)


@jax.tree_util.register_static
class RemoteServer:
    """What `connect` returns. It can be closed over by `jit`, or passed as an argument."""

    def __init__(self, transport: Any, max_reply: int) -> None:
        self._transport, self._max_reply = transport, max_reply
        body = transport.exchange("/v1/info", max_reply + FRAME_BYTES)
        try:
            self.catalogue: Catalogue = decode(body, [Catalogue])
            for info in self.info:
                for example in info.examples():
                    self._require_fit(size_of(info.reply_like(example)))
        except ValueError as error:
            raise ValueError(f"{transport.url} describes itself wrongly. {error}") from None

    def __repr__(self) -> str:
        return f"RemoteServer({self._transport.url!r})"

    @property
    def info(self) -> tuple[Any, ...]:
        """The public description of each thing that it holds."""
        held = self.catalogue
        infos = held.database, held.items, held.item_set, held.inverter
        return tuple(info for info in infos if info is not None)

    @property
    def limits(self) -> Limits:
        """The most that one request may ask."""
        return self.catalogue.limits

    def remaining(self) -> int | None:
        """How many slots this token has left, or None if the server keeps no budget."""
        body = self._transport.exchange("/v1/budget", 256)
        try:
            remaining = json.loads(body)["remaining"]
            return None if remaining is None else int(remaining)
        except (ValueError, TypeError, KeyError, OverflowError):
            raise ValueError(f"{self._transport.url} sent no valid budget.") from None

    def respond(self, key: Array, splinters: Any) -> Any:
        """Have the server answer, under its own key. A traced call is sent when it is run."""
        expected = self.catalogue.plan(splinters).reply
        self._require_fit(size_of(expected))
        if is_concrete(splinters, _probe()):
            return self._ask(splinters, expected)
        splinters = refuse_gradient(
            splinters, "A remote server gives no gradient for the splinters that it is sent."
        )
        return self._ask_when_run(splinters)

    @jax.jit
    def _ask_when_run(self, splinters: Any) -> Any:
        expected = self.catalogue.plan(splinters).reply
        sent = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), splinters)
        returned = jax.eval_shape(_to_words, expected)

        def ask(words: Any) -> Any:
            reply = self._ask(jax.tree.map(_view_as, words, sent), expected)
            return jax.tree.map(_view_as, reply, returned)

        # The call is pure: sent again, as by checkpoint, it gets the same bytes at no cost.
        words = jax.pure_callback(ask, returned, _to_words(splinters), vmap_method="sequential")
        return jax.tree.map(lambda w, like: bitcast_convert_type(w, like.dtype), words, expected)

    def _require_fit(self, reply_bytes: int) -> None:
        if reply_bytes > self._max_reply:
            raise ValueError(
                f"A reply would have {reply_bytes:,} bytes, over `max_reply`, {self._max_reply:,}."
            )

    def _ask(self, splinters: Any, expected: Any) -> Any:
        most, edition = size_of(expected) + FRAME_BYTES, self.catalogue.edition
        body = self._transport.exchange("/v1/respond", most, encode(splinters), edition)
        try:
            return read_reply(body, expected)
        except ValueError as error:
            raise ValueError(f"{self._transport.url} sent a wrong reply. {error}") from None


def read_reply(body: bytes, expected: Any) -> Any:
    """The reply in `body`, or `ValueError` unless it has the `expected` shapes and types."""
    reply = decode(body, [type(expected)])
    require_like(reply, expected, "reply")
    return reply


def connect(
    url: str,
    token: str,
    *,
    timeout: float = TIMEOUT,
    ca_file: str | os.PathLike[str] | None = None,
    max_reply: int = 2**30,
) -> RemoteServer:
    """Reach a `splinterjax serve` process, to use in place of a local server in any task.

    Beyond loopback the URL must be https, and `ca_file` names a private authority's certificate.
    `timeout` bounds each request in seconds, and `max_reply` each reply in bytes. A refused token
    or a spent budget raises `PermissionError`, a network fault `ConnectionError` or `TimeoutError`,
    and a bad request or reply `ValueError`. Under `jit`, JAX's runtime error carries the message.

    >>> server = sj.connect("http://127.0.0.1:8000", token=token)  # doctest: +SKIP
    >>> indices, scores = sj.nearest(sj.secret_key(), queries, server, k=5)  # doctest: +SKIP
    """
    from splinterjax.service.transport import Transport

    if not 0 < timeout < math.inf:
        raise ValueError(f"`timeout` must be a positive number of seconds, not {timeout}.")
    return RemoteServer(Transport(url, token, timeout, ca_file), max_reply)
