"""Byte strings laid out as the rows of a table, of which lattice splinters fetch one exactly.

A row holds the lengths of `per_row` consecutive entries, then their bytes, then zeros. The query
is 2^32 at one row and zero elsewhere, so rounding the reply gives that row's 16-bit words.
"""

import math
from collections.abc import Sequence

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
from splinterjax.schemes.lattice.table import RECORD_BITS, Table, make_table
from splinterjax.schemes.messages import (
    Message,
    require_like,
)
from splinterjax.schemes.protocol import Server, ask

WORD_BITS = 16
# Noise grows with the root of a query's chunks. docs/retrieval.md derives the chance of failure.
MOST_CHUNKS = 1024
MOST_BYTES = 2**31

_LENGTH = np.dtype("<u4")
_TYPICAL_BATCH = 64
# A word of table costs the server about as much time as a fiftieth of a byte of traffic.
_BYTES_PER_TABLE_WORD = 0.02
# A batch is asked in slices whose queries and replies have about this many words each.
_SLICE_WORDS = 2**24


@pytree
class Grid(Message):
    """The public shape of `count` entries, in rows of `words` 16-bit words."""

    operation: str = static()
    count: int = static()
    per_row: int = static()
    words: int = static()

    @property
    def rows(self) -> int:
        """How many rows a query chooses among."""
        return ceil_div(self.count, self.per_row)

    @property
    def layout(self) -> Layout:
        """The table as the server multiplies it: one record for each word of a row."""
        return Layout(self.operation, self.words, self.rows)

    def require_valid(self) -> None:
        """Refuse a shape that no real table has."""
        require_count(self.count, "count")
        # A row starts with two words for the length of each entry.
        require_count(self.words, "words", minimum=2 * require_count(self.per_row, "per_row"))
        if self.layout.packing(1).chunks > MOST_CHUNKS:
            raise ValueError(f"A query cannot choose among {self.rows:,} rows.")

    def slices(self, queries: int) -> list[range]:
        """The parts of a batch that travel together."""
        length = 2 ** (_SLICE_WORDS // max(self.words, self.rows, 2**14) // 2).bit_length()
        return [range(queries)[start : start + length] for start in range(0, queries, length)]

    def traffic(self, queries: int) -> Traffic:
        """The bytes that fetching a batch moves."""
        parts = [self.layout.traffic(len(part)) for part in self.slices(queries)]
        return Traffic(sum(part.up for part in parts), sum(part.down for part in parts))

    def entry(self, row: Int[np.ndarray, " words"], index: int) -> bytes:
        """Entry `index`, out of the row that holds it."""
        data = row.astype("<i2", order="C", copy=False).view(np.uint8)
        header, position = self.per_row * _LENGTH.itemsize, index % self.per_row
        lengths = data[:header].view(_LENGTH).astype(np.int64)
        if header + lengths.sum() > len(data):
            raise ValueError("The reply does not hold a row of the table that `info` describes.")
        start = header + lengths[:position].sum()
        return data[start : start + lengths[position]].tobytes()


def choose_grid(operation: str, lengths: Int[np.ndarray, " count"]) -> Grid:
    """The rows that make a single query, a batch and the table itself cheapest together."""
    ends = np.concatenate([[0], np.cumsum(lengths)])
    if ends[-1] + _LENGTH.itemsize * len(lengths) > MOST_BYTES:
        raise ValueError(f"A table holds at most {MOST_BYTES >> 30} GiB; split these items.")

    def grid(per_row: int) -> Grid:
        longest = np.diff(ends[::per_row], append=ends[-1]).max()
        words = ceil_div(int(longest) + per_row * _LENGTH.itemsize, 2)
        return Grid(operation, len(lengths), per_row, words)

    def cost(grid: Grid) -> float:
        single, batch = grid.layout.packing(1), grid.layout.packing(_TYPICAL_BATCH)
        if single.chunks > MOST_CHUNKS:
            return math.inf
        padded = single.chunks * single.blocks * ring.DEGREE
        return 4 * (single.words + batch.words / _TYPICAL_BATCH) + _BYTES_PER_TABLE_WORD * padded

    return min(map(grid, {round(k) for k in np.geomspace(1, len(lengths), 128)}), key=cost)


def build(operation: str, entries: Sequence[bytes]) -> tuple[Grid, Table]:
    """Lay out at least one entry, and prepare the table."""
    lengths = np.fromiter(map(len, entries), np.int64, len(entries))
    grid = choose_grid(operation, lengths)
    headers = np.pad(lengths, (0, -len(lengths) % grid.per_row)).reshape(grid.rows, -1)
    rows = np.zeros((grid.rows, 2 * grid.words), np.uint8)
    for number, (row, header) in enumerate(zip(rows, headers.astype(_LENGTH), strict=True)):
        held = entries[number * grid.per_row : (number + 1) * grid.per_row]
        data = b"".join([header.tobytes(), *held])
        row[: len(data)] = np.frombuffer(data, np.uint8)
    unscaled = jnp.full(grid.words, RECORD_BITS, jnp.int16)
    return grid, make_table(operation, jnp.asarray(rows.view("<i2")).T, unscaled)


@jit_on_any_mesh
def _splint_rows(
    key: Array, grid: Grid, rows: Array, *also: Array
) -> tuple[LatticeSplinters, Array]:
    """Splinters that select `rows`, and their ternary secret."""
    one_hot = jax.nn.one_hot(rows, grid.rows, dtype=jnp.int8)
    return encrypt(key, grid.layout, one_hot, *also, shift=ring.MODULUS_BITS - WORD_BITS)


@jit_on_any_mesh
def _read_rows(grid: Grid, seed: Array, secret: Array, reply: LatticeReply) -> tuple[Array, Array]:
    words = ring.drop_bits(decrypt(grid.layout, secret, reply), ring.REPLY_BITS - WORD_BITS)
    return words.astype(jnp.int16), is_stray(seed, reply)


def fetch(key: Array, grid: Grid, indices: Int[np.ndarray, " n"], server: Server) -> list[bytes]:
    """The entries at `indices`, which the server does not learn."""
    entries: list[bytes] = []
    for part in grid.slices(len(indices)):
        wanted = indices[part.start : part.stop].astype(np.uint32)
        # Bound to more than the rows, so that a reused key does not show neighbours as equal.
        also = wanted, np.uint32(part.start)
        splinters, secret = _splint_rows(key, grid, wanted // grid.per_row, *also)
        reply = ask(key, server, splinters)
        require_like(reply, grid.layout.reply_like(len(part)), "reply")
        rows, stray = _read_rows(grid, splinters.seed, secret, reply)
        if stray:
            raise ValueError("The reply answers other splinters than were sent.")
        entries += map(grid.entry, np.asarray(rows), wanted.tolist())
    return entries
