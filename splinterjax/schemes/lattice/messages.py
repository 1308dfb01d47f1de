"""What client and server send each other, and the shapes that each side insists on."""

import dataclasses
import functools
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


@pytree
class LatticeSplinters:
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


@pytree
class LatticeReply:
    """Every coefficient of a′, and those of b′ that hold scores.

    The receipt tells the client which splinters were answered. It proves nothing.
    """

    masks: UInt32[Array, "*batch groups blocks n"]
    bodies: UInt32[Array, "*batch queries count"]
    receipt: UInt32[Array, "*batch 2"]


class Traffic(NamedTuple):
    """The bytes of one call's splinters and of its reply."""

    up: int
    down: int

    @property
    def total(self) -> int:
        """Both ways together."""
        return self.up + self.down


def require_like(message: Any, expected: Any, name: str) -> None:
    """Refuse a message unless its class, static fields, shapes and types are those expected."""

    def form(value: Any) -> Any:
        is_array = hasattr(value, "shape") and hasattr(value, "dtype")
        return (value.dtype, value.shape) if is_array else (type(value), value)

    def describe(value: Any) -> str:
        kind, detail = form(value)
        return f"{kind}{list(detail)}" if kind is not type(value) else repr(value)[:40]

    if type(message) is not type(expected):
        raise TypeError(
            f"`{name}` must be {type(expected).__name__}, not {type(message).__name__}."
        )
    for field in dataclasses.fields(expected):
        pair = getattr(message, field.name), getattr(expected, field.name)
        if form(pair[0]) != form(pair[1]):
            found, wanted = map(describe, pair)
            raise ValueError(
                f"`{name}.{field.name}` must be {wanted}, not {found}. Splinters are made from "
                "the `info` of the server that answers them, and a batch of them needs jax.vmap."
            )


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
        return Traffic(*(sum(4 * leaf.size for leaf in jax.tree.leaves(m)) for m in messages))
