"""The public shape of a table of entries, and the bytes that fetching its rows moves.

Entry i lies in row i modulo the number of rows. So a client can find it from the shape alone,
whatever else has been added or removed.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np
from jaxtyping import Int

from splinterjax.core.checks import require_count
from splinterjax.core.numerics import ceil_div
from splinterjax.core.pytrees import pytree, static
from splinterjax.keys.secret import KEY_WORDS
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.packing import WIDTHS, Packing
from splinterjax.schemes.lookup.entries import LENGTH_BYTES, MOST_BYTES
from splinterjax.schemes.messages import Limits, Message, Traffic

# Noise grows with the root of a query's chunks. docs/schemes.md derives the chance of failure.
MOST_CHUNKS = 512
# A word of 16 bits needs only the top 24 of each coefficient of its mask.
MASK_WORDS = ring.DEGREE * 24 // 32
RECEIPT_BYTES = 4

# The stored packing suits this batch best, and so serves one item or ten nearly as well.
_TYPICAL_BATCH = 4
# Another packing costs the server a new transform of the table, so it must halve the bytes.
_SAVING_TO_REPACK = 2
# A word of table costs the server about as much time as a tenth of a byte of traffic.
_BYTES_PER_TABLE_WORD = 0.1
# A batch is asked in slices whose queries and replies have about this many words each.
_SLICE_WORDS = 2**24
# An entry's position and length take about this many bytes of its row.
_ENTRY_BYTES = 4


def _traffic(packing: Packing) -> Traffic:
    sent = KEY_WORDS + packing.queries * packing.chunks * ring.PACKED_WORDS
    returned = packing.blocks * MASK_WORDS + packing.queries * packing.count
    return Traffic(4 * sent, 4 * returned + RECEIPT_BYTES)


@functools.lru_cache(maxsize=4096)
def _cheapest_packing(words: int, rows: int, queries: int, least_width: int) -> Packing:
    packings = [Packing(words, rows, queries, width) for width in WIDTHS if width >= least_width]
    return min(packings, key=lambda each: (each.chunks > MOST_CHUNKS, _traffic(each).total))


@pytree
class Grid(Message):
    """The public shape of a table.

    Attributes:
        operation: "items" for an item table, or "members" for a set.
        rows: How many rows a query chooses among.
        words: How many 16-bit words each row has.
    """

    operation: str = static()
    rows: int = static()
    words: int = static()

    @property
    def size(self) -> int:
        """The bytes of the whole table."""
        return 2 * self.rows * self.words

    def packing(self, queries: int) -> Packing:
        """How a batch is packed. The lattice scheme's records are the words of a row."""
        width = _cheapest_packing(self.words, self.rows, _TYPICAL_BATCH, 1).width
        stored = Packing(self.words, self.rows, queries, width)
        wider = _cheapest_packing(self.words, self.rows, queries, width)
        saving = _traffic(stored).total / _traffic(wider).total
        return wider if saving >= _SAVING_TO_REPACK else stored

    def require_valid(self) -> None:
        """Refuse a shape that no real table has."""
        require_count(self.rows, "rows")
        require_count(self.words, "words")
        if self.packing(1).chunks > MOST_CHUNKS:
            raise ValueError(f"A query cannot choose among {self.rows:,} rows.")

    def slices(self, queries: int, limits: Limits | None = None) -> list[range]:
        """The parts of a batch that travel together."""
        length = 2 ** (_SLICE_WORDS // max(self.words, self.rows, 2**14) // 2).bit_length()
        if limits is not None:
            length = limits.longest_batch(min(length, limits.batch), self._traffic_of_slice)
        return [range(queries)[start : start + length] for start in range(0, queries, length)]

    def _traffic_of_slice(self, queries: int) -> Traffic:
        return _traffic(self.packing(queries))

    def traffic(self, queries: int) -> Traffic:
        """The bytes that privately fetching a batch of rows moves."""
        parts = [self._traffic_of_slice(len(part)) for part in self.slices(queries)]
        return Traffic(sum(part.up for part in parts), sum(part.down for part in parts))


def choose_grid(
    operation: str, indices: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"]
) -> Grid:
    """About the grid that makes a fetch and the table itself cheapest together.

    It is for entries of these `indices` and `lengths`. Its words are an estimate.
    """
    sizes = lengths + float(_ENTRY_BYTES)
    if sizes.sum() > MOST_BYTES:
        raise ValueError(f"A table holds at most {MOST_BYTES >> 30} GiB; split these items.")

    total, typical = sizes.sum(), int(sizes.sum() / max(len(sizes), 1))

    def grid(rows: int, fullest: float) -> Grid:
        return Grid(operation, rows, ceil_div(LENGTH_BYTES + 1 + int(fullest), 2))

    def cost(grid: Grid) -> float:
        # Rows of only a few entries would be outgrown by the first additions.
        packing = dataclasses.replace(grid, words=grid.words + typical).packing(_TYPICAL_BATCH)
        if packing.chunks > MOST_CHUNKS:
            return math.inf
        padded = packing.chunks * packing.blocks * ring.DEGREE
        return _traffic(packing).total + _BYTES_PER_TABLE_WORD * padded

    # Tables of nearby sizes choose among the same numbers, and so share compiled programs.
    ladder = (round(2 ** (step / 6.5)) for step in itertools.count())
    options = set(itertools.takewhile(lambda rows: rows <= max(len(sizes), 1), ladder))
    best = grid(1, total)
    # Evenly filled rows bound the cost from below, which spares counting most of the options.
    for least, rows in sorted((cost(grid(rows, total / rows)), rows) for rows in options):
        if least < cost(best):
            best = min(best, grid(rows, np.bincount(indices % rows, sizes).max()), key=cost)
    return best
