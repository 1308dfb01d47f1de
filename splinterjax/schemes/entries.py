"""Byte strings laid out in the rows of a table, of which lattice splinters fetch one exactly.

Entry i lies in row i modulo the number of rows, after its length. So new entries go at the ends of
rows, and no other entry moves. A query is 2^32 at one row and zero elsewhere, so rounding the
reply gives that row's 16-bit words.
"""

import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from splinterjax.core.checks import require_count
from splinterjax.core.integers import ceil_div
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.meshes import jit_on_any_mesh
from splinterjax.schemes.lattice import LatticeReply, LatticeSplinters, Layout, Traffic, ring
from splinterjax.schemes.lattice.client import decrypt, encrypt, is_stray
from splinterjax.schemes.messages import Limits, Message

WORD_BITS = 16
# Noise grows with the root of a query's chunks. docs/retrieval.md derives the chance of failure.
MOST_CHUNKS = 1024
MOST_BYTES = 2**31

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


@jit_on_any_mesh
def splint_rows(key: Array, grid: Grid, rows: Array) -> tuple[LatticeSplinters, Array]:
    """Splinters that select `rows`, and their ternary secret."""
    one_hot = jax.nn.one_hot(rows, grid.rows, dtype=jnp.int8)
    return encrypt(key, grid.layout, one_hot, shift=ring.MODULUS_BITS - WORD_BITS)


@jit_on_any_mesh
def read_rows(grid: Grid, seed: Array, secret: Array, reply: LatticeReply) -> tuple[Array, Array]:
    """The words of the selected rows, and whether the reply fails its receipt."""
    words = ring.drop_bits(decrypt(grid.layout, secret, reply), ring.REPLY_BITS - WORD_BITS)
    return words.astype(jnp.int16), is_stray(seed, reply)
