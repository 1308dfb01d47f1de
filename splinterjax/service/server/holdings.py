"""A collection's work on one request, apart from HTTP: check it, and answer it."""

import hashlib
import threading
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import jax
import numpy as np

from splinterjax.keys import secret_key
from splinterjax.schemes.messages import Limits, Request, size_of
from splinterjax.schemes.protocol import Server
from splinterjax.service.catalogue import HOLDINGS, REQUESTS, Catalogue, Plan
from splinterjax.service.server.state import State
from splinterjax.service.server.tables import LiveTable
from splinterjax.service.wire import decode, encode, tag_of

_SMALL_BYTES = 2**22
_SMALL_SLOTS = 64


class Order(NamedTuple):
    """A request that passed every check. `digest` names its body and the collection's edition."""

    request: Request
    plan: Plan
    digest: bytes
    is_small: bool


class Holdings:
    """The servers of one collection at one moment. Each request is answered from one of these."""

    def __init__(
        self, state: State, servers: dict[str, Server], catalogue: Catalogue, version: int
    ) -> None:
        self._state, self.servers, self.catalogue, self.version = state, servers, catalogue, version
        self.description = encode(catalogue)
        self.tag = tag_of(self.description)

    def read(self, body: bytes) -> Order:
        """Check a request. Nothing is allocated beyond a copy of `body`."""
        request = decode(body, REQUESTS)
        plan = self.catalogue.plan(request)
        digest = hashlib.sha256(self.catalogue.edition.encode())
        digest.update(body)
        info = self.catalogue.info(plan.holding)
        single = max(size_of((each, info.reply_like(each))) for each in info.examples())
        is_light = size_of((request, plan.reply)) <= max(_SMALL_BYTES, 2 * single)
        return Order(request, plan, digest.digest(), is_light and request.slots <= _SMALL_SLOTS)

    def answer(self, order: Order, gone: threading.Event) -> bytes:
        """The reply. Its work stops at the next piece once the client has `gone`."""
        key = secret_key(self._state.derive("reply", order.digest))

        def respond(piece: Request) -> Any:
            if gone.is_set():
                raise CancelledError
            return self.servers[order.plan.holding].respond(key, piece)

        return encode(order.request.answer_padded(respond, order.plan.reply))

    def examples(self) -> list[Request]:
        """One query of each kind, with shapes and types for leaves."""
        return [each for info in self.catalogue.infos for each in info.examples()]

    def warm_up(self, example: Request) -> None:
        """Compile the answer to one of the `examples`, and fail now if it is past the limits."""
        ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), example)
        self.answer(self.read(encode(ones)), threading.Event())


class Collection:
    """A table that may change, and `fixed` servers beside it, under one name."""

    def __init__(
        self, state: State, limits: Limits, table: LiveTable | None, fixed: dict[str, Server]
    ) -> None:
        self._state, self._limits, self.table, self._fixed = state, limits, table, fixed
        parts = [encode(server.info) for server in fixed.values()]
        parts += [table.row.lineage.encode()] if table else []
        self._edition = state.derive("edition", b"".join(parts)).hex()[:32]
        self.holdings = self._present()

    def _present(self) -> Holdings:
        number, database, items = self.table.prepared if self.table else (0, None, None)
        given: dict[str, Any] = {"database": database, "items": items, **self._fixed}
        servers = {name: server for name, server in given.items() if server is not None}
        infos: Any = {name: servers[name].info if name in servers else None for name in HOLDINGS}
        has_ids = bool(self.table and self.table.row.form.id_column)
        catalogue = Catalogue(**infos, limits=self._limits, edition=self._edition, has_ids=has_ids)
        return Holdings(self._state, servers, catalogue, number)

    def latest(self) -> int:
        """The number of the newest version that the owner has made."""
        return self.table.latest() if self.table else 0

    def catch_up(self, version: int) -> None:
        """Make `holdings` at least as new as `version`. One thread at a time may call this."""
        if self.table and self.holdings.version < version:
            self.table.catch_up()
            self.holdings = self._present()
