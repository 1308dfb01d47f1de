"""A collection's work on one request, apart from HTTP: check it, and answer it."""

import hashlib
import threading
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import jax
import numpy as np

from splinterjax.keys import secret_key
from splinterjax.schemes.messages import Info, Limits, Request, size_of
from splinterjax.schemes.protocol import Server
from splinterjax.service.catalogue import HOLDINGS, REQUESTS, Catalogue, holding_for
from splinterjax.service.server.state import State
from splinterjax.service.server.store.prepared import LiveTable, Prepared
from splinterjax.service.wire import decode, encode, tag_of

_SMALL_BYTES = 2**22
_SMALL_SLOTS = 64


class Order(NamedTuple):
    """A request that passed every check. `digest` names its body and the collection's edition."""

    request: Request
    reply_like: Any
    digest: bytes
    is_small: bool


def _small_bytes(info: Info) -> int:
    """The most bytes of a request with its reply that count as small. Two single queries do."""
    single = max(size_of((each, info.reply_like(each))) for each in info.examples())
    return max(_SMALL_BYTES, 2 * single)


class Snapshot:
    """The servers of one collection at one moment. Each request is answered from one of these."""

    def __init__(
        self, state: State, servers: dict[str, Server], catalogue: Catalogue, version: int
    ) -> None:
        self._state, self.servers, self.catalogue, self.version = state, servers, catalogue, version
        self._small_bytes = {name: _small_bytes(catalogue.info(name)) for name in servers}
        self.description = encode(catalogue)
        self.tag = tag_of(self.description)

    def read(self, body: bytes) -> Order:
        """Check a request. Nothing is allocated beyond a copy of `body`."""
        request = decode(body, REQUESTS)
        reply_like = self.catalogue.reply_like(request)
        digest = hashlib.sha256(self.catalogue.edition.encode())
        digest.update(body)
        is_light = size_of((request, reply_like)) <= self._small_bytes[holding_for(request)]
        is_small = is_light and request.slots <= _SMALL_SLOTS
        return Order(request, reply_like, digest.digest(), is_small)

    def answer(self, order: Order, gone: threading.Event) -> bytes:
        """The reply. Its work stops at the next piece once the client has `gone`."""
        key = secret_key(self._state.derive("reply", order.digest))

        def respond(piece: Request) -> Any:
            if gone.is_set():
                raise CancelledError
            return self.servers[holding_for(order.request)].respond(key, piece)

        return encode(order.request.answer_padded(respond, order.reply_like))

    def warm_up(self, example: Request) -> None:
        """Compile the answer to an `example` request, and fail now if it is past the limits."""
        ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), example)
        self.answer(self.read(encode(ones)), threading.Event())


class Collection:
    """A table that may change, and `fixed` servers beside it, under one name."""

    def __init__(
        self, state: State, limits: Limits, table: LiveTable | None, fixed: dict[str, Server]
    ) -> None:
        self._state, self._limits, self._table, self._fixed = state, limits, table, fixed
        parts = [encode(server.info) for server in fixed.values()]
        parts += [table.journal.lineage.encode()] if table else []
        self._edition = state.derive("edition", b"".join(parts)).hex()[:32]
        self._changing = threading.Lock()
        self.snapshot = self._take_snapshot()

    def _take_snapshot(self) -> Snapshot:
        database, items, version = self._table.prepared if self._table else Prepared(None, None)
        given: dict[str, Any] = {"database": database, "items": items, **self._fixed}
        servers = {name: server for name, server in given.items() if server is not None}
        infos: Any = {name: servers[name].info if name in servers else None for name in HOLDINGS}
        has_ids = bool(self._table and self._table.journal.form.id_column)
        catalogue = Catalogue(**infos, limits=self._limits, edition=self._edition, has_ids=has_ids)
        return Snapshot(self._state, servers, catalogue, version)

    def latest_version(self) -> int:
        """How many changes the owner has made by now."""
        return self._table.journal.latest_version() if self._table else 0

    def catch_up(self, version: int) -> None:
        """Make `snapshot` at least as new as `version`."""
        with self._changing:
            if self._table and self.snapshot.version < version:
                self._table.catch_up()
                self.snapshot = self._take_snapshot()

    def save(self) -> None:
        """Write the table's file with every change so far. One thread at a time may call this."""
        if self._table:
            self.catch_up(self.latest_version())
            self._table.save()
