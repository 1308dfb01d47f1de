"""A server on another machine, standing in for the local objects in every task."""

import logging
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax
import msgspec
import numpy as np
from jax import Array
from jax.lax import bitcast_convert_type

from splinterjax.core.checks import is_concrete, refuse_gradient, require_choice
from splinterjax.schemes.messages import Limits, require_like, size_of
from splinterjax.service.catalogue import Catalogue
from splinterjax.service.client.transport import Transport
from splinterjax.service.wire import FRAME_BYTES, REPLACED, decode, encode, tag_of

TIMEOUT = 120.0

_MOST_JSON_BYTES = 2**20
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


def _spoiled(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """An array of a reply that no check passes, so that its result is NaN."""
    return np.full(like.shape, np.nan if like.dtype.kind == "f" else 0, like.dtype)


class _Count(msgspec.Struct):
    remaining: int | None


class Infos(tuple[Any, ...]):
    """The descriptions of several things. An attribute is that of the first that has it."""

    def __getattr__(self, name: str) -> Any:
        for info in self:
            if not name.startswith("_") and hasattr(info, name):
                return getattr(info, name)
        raise AttributeError(f"No `info` of this collection has the attribute {name!r}.")

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many records or items there are, in place of the tuple's method."""
        return self.__getattr__("count")


jax.tree_util.register_pytree_node(
    Infos, lambda infos: (tuple(infos), None), lambda _, infos: Infos(infos)
)


@jax.tree_util.register_static
class RemoteServer:
    """What `connect` returns. It can be closed over by `jit`, or passed as an argument.

    It stands in for a local server in any task, and threads may share it. `server["name"]` is a
    named collection, and iterating gives the names.

    Attributes:
        catalogue: The latest description of what the collection holds, with its limits.
    """

    def __init__(self, transport: Transport, max_reply: int, collection: str = "") -> None:
        self._transport, self._max_reply, self._collection = transport, max_reply, collection
        self._named: dict[str, RemoteServer] = {}
        self._refreshing = threading.Lock()
        self._failures: list[Exception] = []
        body = transport.exchange("/v1/info", max_reply + FRAME_BYTES, collection)
        self.catalogue, self._tag = self._read_catalogue(body), tag_of(body)

    def __repr__(self) -> str:
        return f"RemoteServer({self._transport.url!r}){self._collection and [self._collection]}"

    def __iter__(self) -> Iterator[str]:
        return iter(self._get_json("/v1/collections", list[str]))

    def __getitem__(self, name: str) -> "RemoteServer":
        if name not in self._named:
            if name not in (names := list(self)):
                raise KeyError(f"The server has no collection {name!r}. It has {names}.")
            self._named[name] = RemoteServer(self._transport, self._max_reply, name)
        return self._named[name]

    def _read_catalogue(self, body: bytes) -> Catalogue:
        try:
            catalogue = decode(body, [Catalogue])
            for info in catalogue.infos:
                for example in info.examples():
                    self._require_fit(size_of(info.reply_like(example)))
        except ValueError as error:
            raise ValueError(f"{self._transport.url} describes itself wrongly. {error}") from None
        return catalogue

    def _get_json(self, path: str, kind: Any) -> Any:
        body = self._transport.exchange(path, _MOST_JSON_BYTES)
        try:
            return msgspec.json.decode(body, type=kind)
        except (ValueError, RecursionError):
            raise ValueError(f"{self._transport.url} sent no valid answer to {path}.") from None

    def _refresh(self) -> None:
        most, headers = self._max_reply + FRAME_BYTES, {"If-None-Match": self._tag}
        if body := self._transport.exchange("/v1/info", most, self._collection, headers):
            newer, older = self._read_catalogue(body), self.catalogue
            # If indices could be withdrawn, a server could watch whether a fetch is then given up.
            if newer.edition != older.edition or newer.count < older.count:
                raise ValueError(REPLACED)
            self.catalogue, self._tag = newer, tag_of(body)

    @property
    def info(self) -> Any:
        """The public description of what it holds now, or a tuple of them if it holds several."""
        if self.catalogue.count:
            # One at a time, so that an older description never replaces a newer one.
            with self._refreshing:
                self._refresh()
        if not (infos := self.catalogue.infos):
            raise ValueError(f"Choose a collection, as server[name]. The names are {list(self)}.")
        return infos[0] if len(infos) == 1 else Infos(infos)

    @property
    def credentials(self) -> tuple[str, str]:
        """The token and the collection's name, which tell one client's jobs from another's."""
        return self._transport.token, self._collection

    @property
    def limits(self) -> Limits:
        """The most that one request may ask."""
        return self.catalogue.limits

    def remaining(self, account: str = "queries") -> int | None:
        """The slots left in an `account`, "queries" or "items", or None if there is no budget."""
        counts = self._get_json("/v1/budget", dict[str, _Count])
        require_choice(account, "account", counts)
        return counts[account].remaining

    def raise_if_failed(self) -> None:
        """Raise the last fault that made a result NaN under `jit`, if any since the last call."""
        if self._failures:
            raise self._failures.pop()

    def respond(self, key: Array, splinters: Any) -> Any:
        """Have the server answer `splinters`. It ignores `key`. A traced call is sent when run."""
        expected = self.catalogue.reply_like(splinters)
        self._require_fit(size_of(expected))
        if is_concrete(splinters, _probe()):
            return self._ask(splinters, expected)
        splinters = refuse_gradient(
            splinters, "A remote server gives no gradient for the splinters that it is sent."
        )
        return self._ask_when_run(splinters)

    @jax.jit
    def _ask_when_run(self, splinters: Any) -> Any:
        expected = self.catalogue.reply_like(splinters)
        sent = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), splinters)
        returned = jax.eval_shape(_to_words, expected)

        def ask(words: Any) -> Any:
            try:
                reply = self._ask(jax.tree.map(_view_as, words, sent), expected)
            except (OSError, ValueError) as error:
                # JAX leaves an exception in a callback undefined.
                logging.getLogger("splinterjax").error("A result is NaN. %s", error)
                self._failures[:] = [error]
                reply = jax.tree.map(_spoiled, expected)
            return jax.tree.map(_view_as, reply, returned)

        # The call is pure: sent again, as by checkpoint, it gets the same bytes at no cost,
        # unless the table has changed.
        words = jax.pure_callback(ask, returned, _to_words(splinters), vmap_method="sequential")
        return jax.tree.map(lambda w, like: bitcast_convert_type(w, like.dtype), words, expected)

    def _require_fit(self, reply_bytes: int) -> None:
        if reply_bytes > self._max_reply:
            raise ValueError(
                f"A reply would have {reply_bytes:,} bytes, over `max_reply`, {self._max_reply:,}."
            )

    def _ask(self, splinters: Any, expected: Any) -> Any:
        most, headers = size_of(expected) + FRAME_BYTES, {"If-Match": f'"{self.catalogue.edition}"'}
        request = encode(splinters)
        body = self._transport.exchange("/v1/respond", most, self._collection, headers, request)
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

    Args:
        url: The server's address. Beyond loopback it must be https.
        token: The text that the server's owner gave you.
        timeout: Seconds for each request, which is sent again while the server is busy or away.
        ca_file: The certificate of a private authority, in place of the system's.
        max_reply: The most bytes of arrays that a reply may have.

    Returns:
        A stand-in for the server. Under `jit`, a fault in one of its requests is logged and gives
        NaN, and its `raise_if_failed` raises the cause.

    Raises:
        PermissionError: If the token is refused, or in a task if its budget is spent.
        ConnectionError: If the network fails.
        TimeoutError: If no whole answer comes in time.
        ValueError: If a request or a reply is wrong, or the table has been built anew.

    >>> import tempfile
    >>> records = sj.Records([[1, 0], [0, 1]])
    >>> with tempfile.TemporaryDirectory() as state, sj.serve(records, state, budget=9) as running:
    ...     server = sj.connect(running.url, token=running.state.create_token("ada"))
    ...     indices, scores = sj.nearest(sj.secret_key(), [1, 3], server, k=1)
    >>> print(indices, scores.round(2))
    [1] [3.]
    """
    if not 0 < timeout < math.inf:
        raise ValueError(f"`timeout` must be a positive number of seconds, not {timeout}.")
    return RemoteServer(Transport(url, token, timeout, ca_file), max_reply)
