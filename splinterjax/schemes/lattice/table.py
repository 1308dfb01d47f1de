"""The server's rows of integers, transformed once so that answers are matrix products.

They are kept in segments of a fixed length, so that a change rebuilds only those that it touches.

A request formed by hand can mix the rows of a block in every word of its reply. Two such replies,
from before and after a change, would differ by the changed row alone, and spell it out. So a
database multiplies each row by a pseudo-random sign that follows from its segment's contents. Any
change draws all of those signs anew, and the other rows no longer cancel.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, UInt32

from splinterjax.core.numerics import round_up
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.crypto.ring_table import Planes, transform_table
from splinterjax.kernels.linalg.sums import checksum
from splinterjax.kernels.runtime.batching import in_threads
from splinterjax.kernels.runtime.float64 import float64_program
from splinterjax.kernels.runtime.padding import as_result, on_host, resize_rows
from splinterjax.keys.secret import KEY_WORDS, Use, stream
from splinterjax.schemes.lattice.messages import LatticeLayout
from splinterjax.schemes.lattice.packing import Packing, padded_count
from splinterjax.schemes.lattice.ring import DEGREE

# A row's norm is at most 2 to this power.
RECORD_BITS = 20
# A table keeps this many more bits than it multiplies, from which more passes can be made later.
FRACTION_BITS = 10
_SEGMENT_VALUES, _SEGMENT_ROWS = 2**25, 2**18


@pytree
class IntegerRows:
    """Rows of a table, and what goes with each.

    A row's label is what `info` says of it, which the receipt covers, or 0 if it is not there.
    `deviations` are the bits of float32 values: the server's own noise, in a reply's last bit.
    """

    values: Int[Array, "rows dim"]
    labels: UInt32[Array, " rows"]
    deviations: UInt32[Array, " rows"] | None = None


@pytree
class Segment:
    """Consecutive rows, padded with zeros, and their spectra in the packing of a single query.

    `is_negated` is 1 for each row that is multiplied with a minus sign, and 0 for the others.
    """

    rows: IntegerRows
    is_negated: UInt32[Array, " rows"]
    spectrum: Planes
    digest: UInt32[Array, " 2"]

    def __repr__(self) -> str:
        return "Segment(<hidden>)"


@pytree
class Table:
    """Rows that answer lattice splinters."""

    segments: tuple[Segment, ...]
    layout: LatticeLayout = static()

    def __repr__(self) -> str:
        return f"Table({self.layout})"

    @property
    def digest(self) -> Any:
        """Two words that change with any row."""
        return sum(on_host(segment.digest) for segment in self.segments)

    @property
    def is_sharded(self) -> bool:
        """Whether it was made for several devices, in which case it has one segment."""
        return len(self.segments[0].spectrum[0]) > 1

    @property
    def parts(self) -> list[IntegerRows]:
        """Each segment's rows, on the host and without their padding."""
        return [self.part(number) for number in range(len(self.segments))]

    def part(self, number: int) -> IntegerRows:
        """One of the `parts`."""
        rows, first = self.segments[number].rows, number * len(self.segments[0].rows.labels)
        return resize_rows([jax.device_get(rows)], min(len(rows.labels), self.layout.count - first))


def segment_length(dim: int) -> int:
    """How many rows of `dim` values a segment holds: whole blocks, in any packing."""
    return max(min(_SEGMENT_VALUES // dim, _SEGMENT_ROWS) // DEGREE, 1) * DEGREE


def segment_sizes(layout: LatticeLayout, shards: int = 1) -> dict[int, int]:
    """Each segment's first row, and how many rows it has room for."""
    block = layout.packing(1).block
    if shards > 1:
        return {0: round_up(layout.count, shards * block)}
    room = round_up(padded_count(layout.count, layout.dim), block)
    length = segment_length(layout.dim)
    return {first: min(length, room - first) for first in range(0, layout.count, length)}


def in_blocks(packing: Packing, *arrays: Array) -> Any:
    """Arrays that have a row for each record, with a leading axis for the blocks."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, packing.block, *leaf.shape[1:]), arrays)


def record_polynomials(packing: Packing, blocks: tuple[Array, Array]) -> Array:
    """The polynomials that a segment's values and signs, `in_blocks`, stand for."""
    values, is_negated = blocks[0] >> FRACTION_BITS, blocks[1]
    return packing.record_polynomials(jnp.where(is_negated[..., None] == 1, -values, values))


def _signs(digest: UInt32[Array, " 2"], count: int) -> UInt32[Array, " count"]:
    return stream(jnp.pad(digest, (0, KEY_WORDS - len(digest))), Use.BITS, count) & 1


@float64_program
def _transform(
    rows: IntegerRows, first: Array, *, packing: Packing, shards: int
) -> tuple[Array, Planes, Array]:
    of_labels = checksum(rows.labels[:, None], first, packing.dim)
    digest = checksum(rows.values.astype(jnp.uint32), first) + of_labels
    is_negated = _signs(digest, packing.count)
    blocks = in_blocks(packing, rows.values, is_negated)
    return is_negated, transform_table(blocks, partial(record_polynomials, packing), shards), digest


def _segment(rows: IntegerRows, first: int, layout: LatticeLayout, shards: int = 1) -> Segment:
    rows = jax.tree.map(as_result, rows)
    packing = dataclasses.replace(layout.packing(1), count=len(rows.labels))
    return Segment(rows, *_transform(rows, np.int32(first), packing=packing, shards=shards))


def table_of(layout: LatticeLayout, parts: Sequence[IntegerRows], shards: int = 1) -> Table:
    """A table of the rows in `parts`, of which the last may end with padding."""

    def segment(parts: Sequence[IntegerRows], first: int, room: int) -> Segment:
        return _segment(resize_rows(parts, room, first), first, layout, shards)

    sizes = segment_sizes(layout, shards).items()
    return Table(tuple(in_threads(segment, [(parts, *size) for size in sizes])), layout)


def change_rows(table: Table, added: Sequence[IntegerRows], erased: Int[np.ndarray, " n"]) -> Table:
    """`table` with `added` after its own rows, and then zeros in the rows at `erased`.

    Each segment that changes is transformed once.
    """
    before, last = table.layout, len(table.segments) - 1
    after = dataclasses.replace(before, count=before.count + sum(len(x.labels) for x in added))
    # Each time that a table has grown about fourfold, a narrower packing moves fewer bytes.
    is_packed_alike = after.packing(1).width == before.packing(1).width

    def segment(number: int, first: int, room: int) -> Segment:
        places = erased[(first <= erased) & (erased < first + room)] - first
        has_grown = min(first + room, after.count) > before.count
        if is_packed_alike and not (has_grown or len(places)):
            return table.segments[number]
        own = min(number, last)
        rows = resize_rows([table.part(own), *added], room, first - own * segment_length(after.dim))
        if len(places):
            rows = jax.tree.map(np.array, rows)
            for leaf in jax.tree.leaves(rows):
                leaf[places] = 0
        return _segment(rows, first, after)

    calls = [(number, *size) for number, size in enumerate(segment_sizes(after).items())]
    return Table(tuple(in_threads(segment, calls)), after)
