"""The server's work on one request, apart from HTTP: check it, answer it, charge for it."""

import hashlib
import hmac
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from splinterjax.keys import secret_key
from splinterjax.schemes.messages import (
    Limits,
)
from splinterjax.schemes.protocol import Server
from splinterjax.service.catalogue import REQUESTS, Catalogue, Plan
from splinterjax.service.state import State, Token
from splinterjax.service.wire import decode, encode


class Order(NamedTuple):
    """A request that passed every check. `digest` names its body and the data that answers it."""

    request: Any
    plan: Plan
    digest: bytes


def derive(state: State, purpose: str, data: bytes = b"") -> bytes:
    """32 secret bytes that are fixed by the stored server key, a purpose and some data."""
    return hmac.digest(state.server_key(), purpose.encode() + b"\0" + data, "sha256")


def _fingerprint(server: Server) -> bytes:
    digest = hashlib.sha256(encode(server.info))
    for leaf in jax.tree.leaves(server):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.digest()


class Holdings:
    """Local servers behind one ledger. Each token has `budget` slots; None sets no bound."""

    def __init__(
        self,
        state: State,
        budget: int | None,
        limits: Limits,
        *,
        database: Server | None = None,
        items: Server | None = None,
        item_set: Server | None = None,
        inverter: Server | None = None,
    ) -> None:
        self.state, self.budget = state, budget
        given = {"database": database, "items": items, "item_set": item_set, "inverter": inverter}
        self._servers = {name: server for name, server in given.items() if server is not None}
        self._fingerprints = {name: _fingerprint(each) for name, each in self._servers.items()}
        # Keyed, since clients see it: a plain hash would let them test a guess at the records.
        edition = derive(state, "edition", b"".join(self._fingerprints.values())).hex()[:32]
        infos: Any = {name: server and server.info for name, server in given.items()}
        self.catalogue = Catalogue(**infos, limits=limits, edition=edition)

    def read(self, body: bytes) -> Order:
        """Check a request. Nothing is allocated beyond a copy of `body`."""
        request = decode(body, REQUESTS)
        plan = self.catalogue.plan(request)
        # Once the data changes, an old body gets a new answer, which must be paid for.
        digest = hashlib.sha256(self._fingerprints[plan.holding])
        digest.update(body)
        return Order(request, plan, digest.digest())

    def answer(self, token: Token, order: Order) -> tuple[bytes, int]:
        """The reply, and the slots that were durably charged for it."""
        if self.budget is None:
            return self._reply(order), 0
        bill = token, order.digest, order.plan.slots, self.budget
        # Asked first so that a spent token gets no work, and charged last so that a fault is free.
        self.state.price(*bill)
        return self._reply(order), self.state.charge(*bill)

    def _reply(self, order: Order) -> bytes:
        key = secret_key(derive(self.state, "reply", order.digest))
        server = self._servers[order.plan.holding]
        return encode(order.request.answer_padded(partial(server.respond, key), order.plan.reply))

    def warm_up(self) -> None:
        """Compile the answer to one query of each kind, and fail now if it is past the limits."""
        for like in (each for server in self._servers.values() for each in server.info.examples()):
            ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), like)
            self._reply(self.read(encode(ones)))
