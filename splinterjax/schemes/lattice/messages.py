"""What client and server send each other, and the shapes that each side insists on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import UInt32

from splinterjax.core.checks import require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.keys.secret import KEY_WORDS
from splinterjax.schemes.lattice.packing import Packing, choose_packing
from splinterjax.schemes.lattice.ring import DEGREE, PACKED_WORDS
from splinterjax.schemes.messages import (
    Message,
    Request,
    require_like,
    size_of,
)
from splinterjax.schemes.padding import crop_to, next_power_of_two, pad_to


@pytree
class LatticeSplinters(Request):
    """Ciphertexts a·s + e + query, and the seed of every a. Each group's last encrypts zero.

    `operation` is "scores" or "gradients" for a `Database`, "items" for an `ItemTable` and
    "buckets" for an `ItemSet`. `count` and `dim` are the shape of the table that is asked.
    """

    seed: UInt32[Array, "*batch 8"]
    bodies: UInt32[Array, "*batch groups chunks packed"]
    operation: str = static()
    count: int = static()
    dim: int = static()
    queries: int = static()

    @property
    def slots(self) -> int:
        """How many queries the reply answers, which is what a budget counts."""
        return self.queries

    def answer_padded(self, respond: Callable[[Any], Any], expected: Any) -> "LatticeReply":
        """Answer more queries that are packed as these are, and keep the first."""
        layout = Layout(self.operation, self.count, self.dim)
        like = layout.splinters_like(padded_queries(layout, self.queries))
        bodies = pad_to(self.bodies, like.bodies.shape)
        padded = respond(dataclasses.replace(like, seed=self.seed, bodies=bodies))
        reply = jax.tree.map(lambda array, leaf: crop_to(array, leaf.shape), padded, expected)
        return dataclasses.replace(reply, receipt=receipt(self.seed, reply.masks))


@pytree
class LatticeReply(Message):
    """Every coefficient of a′, and those of b′ that hold scores.

    The receipt tells the client which splinters were answered. It proves nothing.
    """

    masks: UInt32[Array, "*batch groups blocks n"]
    bodies: UInt32[Array, "*batch queries count"]
    receipt: UInt32[Array, "*batch 2"]


def receipt(seed: UInt32[Array, " 8"], masks: UInt32[Array, "groups blocks n"]) -> Array:
    """Two words that tie a reply to its splinters."""
    return seed[:2] + masks[:, 0, :2].sum(axis=0, dtype=np.uint32)


class Traffic(NamedTuple):
    """The bytes of one call's splinters and of its reply."""

    up: int
    down: int

    @property
    def total(self) -> int:
        """Both ways together."""
        return self.up + self.down


@functools.lru_cache(maxsize=4096)
def _words(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.uint32)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The public shape of one table. With a number of queries, it fixes both messages."""

    operation: str
    count: int
    dim: int

    def packing(self, queries: int) -> Packing:
        """The packing, which each side works out for itself."""
        return choose_packing(self.count, self.dim, require_count(queries, "queries", minimum=0))

    def splinters_like(self, queries: int) -> LatticeSplinters:
        """Splinters whose leaves are shapes and types."""
        packing = self.packing(queries)
        bodies = _words(packing.groups, packing.chunks + 1, PACKED_WORDS)
        return LatticeSplinters(
            _words(KEY_WORDS), bodies, self.operation, self.count, self.dim, packing.queries
        )

    def reply_like(self, queries: int) -> LatticeReply:
        """A reply whose leaves are shapes and types."""
        packing = self.packing(queries)
        masks = _words(packing.groups, packing.blocks, DEGREE)
        return LatticeReply(masks, _words(packing.queries, self.count), _words(2))

    def check(self, splinters: LatticeSplinters) -> LatticeReply:
        """Refuse splinters that are not packed for this table, and give `reply_like` them."""
        require_like(splinters, self.splinters_like(splinters.queries), "splinters")
        return self.reply_like(splinters.queries)

    def traffic(self, queries: int) -> Traffic:
        """The bytes that a batch moves."""
        messages = self.splinters_like(queries), self.reply_like(queries)
        return Traffic(*map(size_of, messages))


@functools.lru_cache(maxsize=4096)
def padded_queries(layout: Layout, queries: int) -> int:
    """The most queries that are packed as these are, in up to the next power of two of groups."""
    packing = layout.packing(max(queries, 1))
    for groups in range(next_power_of_two(packing.groups), packing.groups - 1, -1):
        larger = layout.packing(groups * packing.stride)
        if dataclasses.replace(larger, queries=packing.queries) == packing:
            return larger.queries
    return packing.queries
