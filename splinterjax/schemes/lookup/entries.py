"""Byte strings laid out in the rows of a table, of which lattice splinters fetch one exactly.

Entry i lies in row i modulo the number of rows, after its length. So new entries go at the ends of
rows, and no other entry moves. A query is 2^32 at one row and zero elsewhere, so rounding the
reply gives that row's 16-bit words.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from splinterjax.core.checks import require_count
from splinterjax.core.integers import ceil_div
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.crypto.ring import MODULUS_BITS, drop_bits
from splinterjax.kernels.runtime.float64 import wide_program
from splinterjax.kernels.runtime.padding import resize
from splinterjax.schemes.lattice import LatticeReply, LatticeSplinters, Layout, Traffic, ring
from splinterjax.schemes.lattice.client import encrypt, is_stray, phases
from splinterjax.schemes.lattice.packing import Packing, padded_queries
from splinterjax.schemes.messages import Limits, Message

WORD_BITS = 16
# Noise grows with the root of a query's chunks. docs/retrieval.md derives the chance of failure.
MOST_CHUNKS = 1024
MOST_BYTES = 2**31
STRAY = "The reply is damaged, or answers other splinters than were sent."

# A length takes one byte, or this byte and four more.
_LONG = 255
_TYPICAL_BATCH = 64
# A word of table costs the server about as much time as a fiftieth of a byte of traffic.
_BYTES_PER_TABLE_WORD = 0.02
# A batch is asked in slices whose queries and replies have about this many words each.
_SLICE_WORDS = 2**24


@pytree
class Grid(Message):
    """The public shape of a table: `rows` rows of `words` 16-bit words."""

    operation: str = static()
    rows: int = static()
    words: int = static()

    @property
    def layout(self) -> Layout:
        """The table as the server multiplies it: one record for each word of a row."""
        return Layout(self.operation, self.words, self.rows)

    @property
    def size(self) -> int:
        """The bytes of the whole table."""
        return 2 * self.rows * self.words

    def require_valid(self) -> None:
        """Refuse a shape that no real table has."""
        require_count(self.rows, "rows")
        require_count(self.words, "words")
        if self.layout.packing(1).chunks > MOST_CHUNKS:
            raise ValueError(f"A query cannot choose among {self.rows:,} rows.")

    def slices(self, queries: int, limits: Limits | None = None) -> list[range]:
        """The parts of a batch that travel together."""
        length = 2 ** (_SLICE_WORDS // max(self.words, self.rows, 2**14) // 2).bit_length()
        if limits is not None:
            length = limits.longest_batch(min(length, limits.batch), self.layout.traffic)
        return [range(queries)[start : start + length] for start in range(0, queries, length)]

    def traffic(self, queries: int) -> Traffic:
        """The bytes that fetching a batch of rows moves."""
        parts = [self.layout.traffic(len(part)) for part in self.slices(queries)]
        return Traffic(sum(part.up for part in parts), sum(part.down for part in parts))


def choose_grid(operation: str, sizes: Int[np.ndarray, " count"], spare: float = 0.0) -> Grid:
    """The grid that makes a single query, a batch and the table itself cheapest together.

    `sizes` are those of entries `with_length`. Rows are longer than they need be by `spare`.
    """
    if sizes.sum() > MOST_BYTES:
        raise ValueError(f"A table holds at most {MOST_BYTES >> 30} GiB; split these items.")

    def grid(rows: int) -> Grid:
        whole = len(sizes) // rows * rows
        filled = np.einsum("ij->j", sizes[:whole].reshape(-1, rows))
        filled[: len(sizes) - whole] += sizes[whole:]
        return Grid(operation, rows, ceil_div(int(filled.max() * (1 + spare)), 2))

    def cost(grid: Grid) -> float:
        single, batch = grid.layout.packing(1), grid.layout.packing(_TYPICAL_BATCH)
        if single.chunks > MOST_CHUNKS:
            return math.inf
        padded = single.chunks * single.blocks * ring.DEGREE
        return 4 * (single.words + batch.words / _TYPICAL_BATCH) + _BYTES_PER_TABLE_WORD * padded

    return min(map(grid, {round(k) for k in np.geomspace(1, len(sizes), 128)}), key=cost)


def with_length(entry: bytes) -> bytes:
    """An entry as its row holds it."""
    if len(entry) < _LONG:
        return len(entry).to_bytes() + entry
    return _LONG.to_bytes() + len(entry).to_bytes(4, "little") + entry


def _places(row: bytes) -> Iterator[slice]:
    end = 0
    while end < len(row):
        start, length = end + 1, row[end]
        if length == _LONG:
            start, length = start + 4, int.from_bytes(row[start : start + 4], "little")
        if (end := start + length) <= len(row):
            yield slice(start, end)


def places_in(row: bytes, count: int) -> list[slice]:
    """Where the first `count` entries of a row lie."""
    places = list(itertools.islice(_places(row), count))
    if len(places) < count:
        raise ValueError("The reply does not hold a row of the table that `info` describes.")
    return places


def _padded(grid: Grid, queries: int) -> Packing:
    """The packing of a batch, for one of the few sizes that are compiled."""
    padded = padded_queries(grid.words, grid.rows, queries)
    return dataclasses.replace(grid.layout.packing(queries), queries=padded)


@wide_program
def _splint_rows(key: Array, rows: Array, *, packing: Packing) -> tuple[Array, Array, Array]:
    one_hot = jax.nn.one_hot(rows, packing.dim, dtype=jnp.int64)
    return encrypt(key, f"rows of {packing.count}", packing, one_hot << MODULUS_BITS - WORD_BITS)


def splint_rows(key: Array, grid: Grid, rows: np.ndarray) -> tuple[LatticeSplinters, Array]:
    """Splinters that select `rows`, and their secrets."""
    packing, like = _padded(grid, len(rows)), grid.layout.splinters_like(len(rows))
    chosen = np.pad(rows.astype(np.int32), (0, packing.queries - len(rows)), constant_values=-1)
    seed, bodies, secrets = _splint_rows(key, chosen, packing=packing)
    seed, sent = np.asarray(seed), resize([bodies], like.bodies.shape)
    return dataclasses.replace(like, seed=seed, bodies=sent), secrets


@wide_program
def _read_rows(seed: Array, secrets: Array, reply: LatticeReply, *, packing: Packing) -> Any:
    words = drop_bits(
        phases(secrets, reply.masks, reply.bodies, packing=packing), ring.REPLY_BITS - WORD_BITS
    )
    return words.astype(jnp.int16), is_stray(seed, reply)


def read_rows(grid: Grid, seed: Array, secrets: Array, reply: LatticeReply) -> list[bytes]:
    """The rows that were selected."""
    queries, packing = len(reply.bodies), _padded(grid, len(reply.bodies))
    padded = dataclasses.replace(
        reply, bodies=resize([reply.bodies], (packing.queries, grid.words))
    )
    words, stray = _read_rows(seed, secrets, padded, packing=packing)
    if stray:
        raise ValueError(STRAY)
    return [row.tobytes() for row in np.asarray(words, "<i2")[:queries]]
