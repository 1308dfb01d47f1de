"""The server's rows of integers, transformed once so that answers are matrix products.

They are kept in segments of a fixed length, so that a change rebuilds only those that it touches.

A request formed by hand can mix the rows of a block in every word of its reply. Two such replies,
from before and after a change, would differ by the changed row alone, and spell it out. So a
database multiplies each row by a pseudo-random sign that follows from its segment's contents. Any
change draws all of those signs anew, and the other rows no longer cancel.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, UInt32

from splinterjax.core.integers import round_up
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.crypto.ring_table import Planes, transform_table
from splinterjax.kernels.linalg.sums import checksum
from splinterjax.kernels.runtime.float64 import float64_program
from splinterjax.kernels.runtime.padding import as_result, on_host, resize_rows
from splinterjax.kernels.runtime.threads import side_by_side
from splinterjax.keys.secret import KEY_WORDS, Use, stream
from splinterjax.schemes.lattice.messages import Layout
from splinterjax.schemes.lattice.packing import Packing, padded_count
from splinterjax.schemes.lattice.ring import DEGREE

# A row's norm is at most 2 to this power.
RECORD_BITS = 20
_SEGMENT_VALUES, _SEGMENT_ROWS = 2**25, 2**18


@pytree
class Rows:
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

    rows: Rows
    is_negated: UInt32[Array, " rows"] | None
    spectrum: Planes
    digest: UInt32[Array, " 2"]

    def __repr__(self) -> str:
        return "Segment(<hidden>)"


@pytree
class Table:
    """Rows that answer lattice splinters. Each value's last `fraction` bits are not multiplied.

    `digest` changes with any row.
    """

    segments: tuple[Segment, ...]
    digest: UInt32[Array, " 2"]
    layout: Layout = static()
    fraction: int = static()

    def __repr__(self) -> str:
        return f"Table({self.layout})"

    @property
    def is_sharded(self) -> bool:
        """Whether it was made for several devices, in which case it has one segment."""
        return len(self.segments[0].spectrum[0]) > 1

    @property
    def has_signs(self) -> bool:
        """Whether it negates some rows. A table whose rows any client may read has no need to."""
        return self.segments[0].is_negated is not None

    @property
    def parts(self) -> list[Rows]:
        """Each segment's rows, on the host and without their padding."""
        length = len(self.segments[0].rows.labels)
        return [
            resize_rows([jax.device_get(segment.rows)], min(length, self.layout.count - first))
            for segment, first in zip(self.segments, itertools.count(0, length))
        ]


def segment_length(dim: int) -> int:
    """How many rows of `dim` values a segment holds: whole blocks, in any packing."""
    return max(min(_SEGMENT_VALUES // dim, _SEGMENT_ROWS) // DEGREE, 1) * DEGREE


def segment_sizes(layout: Layout, shards: int = 1) -> dict[int, int]:
    """Each segment's first row, and how many rows it has room for."""
    block = layout.packing(1).block
    if shards > 1:
        return {0: round_up(layout.count, shards * block)}
    room, length = (
        round_up(padded_count(layout.count, layout.dim), block),
        segment_length(layout.dim),
    )
    return {first: min(length, room - first) for first in range(0, layout.count, length)}


def in_blocks(packing: Packing, *arrays: Array | None) -> Any:
    """Arrays that have a row for each record, with a leading axis for the blocks."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, packing.block, *leaf.shape[1:]), arrays)


def record_polynomials(packing: Packing, fraction: int, blocks: Any) -> Array:
    """The polynomials that a segment's values and signs, `in_blocks`, stand for."""
    values, is_negated = blocks
    values = values >> fraction
    if is_negated is not None:
        values = jnp.where(is_negated[..., None] == 1, -values, values)
    return packing.record_polynomials(values)


def _signs(digest: UInt32[Array, " 2"], count: int) -> UInt32[Array, " count"]:
    return stream(jnp.pad(digest, (0, KEY_WORDS - len(digest))), Use.BITS, count) & 1


@float64_program
def _transform(
    rows: Rows, first: Array, *, packing: Packing, fraction: int, has_signs: bool, shards: int
) -> tuple[Array | None, Planes, Array]:
    of_labels = checksum(rows.labels[:, None], first, packing.dim)
    digest = checksum(rows.values.astype(jnp.uint32), first) + of_labels
    is_negated = _signs(digest, packing.count) if has_signs else None
    blocks = in_blocks(packing, rows.values, is_negated)
    spectrum = transform_table(blocks, partial(record_polynomials, packing, fraction), shards)
    return is_negated, spectrum, digest


def _segment(
    rows: Rows, first: int, layout: Layout, fraction: int, has_signs: bool, shards: int = 1
) -> Segment:
    rows = jax.tree.map(as_result, rows)
    packing = dataclasses.replace(layout.packing(1), count=len(rows.labels))
    options = {"packing": packing, "fraction": fraction, "has_signs": has_signs, "shards": shards}
    return Segment(rows, *_transform(rows, np.int32(first), **options))


def _table(segments: Sequence[Segment], layout: Layout, fraction: int) -> Table:
    digest = as_result(sum(on_host(segment.digest) for segment in segments))
    return Table(tuple(segments), digest, layout, fraction)


def table_of(
    layout: Layout, parts: Sequence[Rows], fraction: int, shards: int = 1, has_signs: bool = True
) -> Table:
    """A table of the rows in `parts`, of which the last may end with padding."""

    def segment(parts: Sequence[Rows], first: int, room: int) -> Segment:
        return _segment(resize_rows(parts, room, first), first, layout, fraction, has_signs, shards)

    sizes = segment_sizes(layout, shards).items()
    return _table(side_by_side(segment, [(parts, *size) for size in sizes]), layout, fraction)


def make_table(operation: str, rows: Int[Any, "count dim"]) -> Table:
    """A table of integer rows that any client may read. Their norms are at most 2^RECORD_BITS."""
    labels: Any = np.ones(len(rows), np.uint32)
    return table_of(Layout(operation, *rows.shape), [Rows(rows, labels)], 0, has_signs=False)


def change_rows(
    table: Table,
    places: Int[np.ndarray, " n"],
    values: Int[np.ndarray, "n dim"] | None = None,
    added: Sequence[Rows] = (),
) -> Table:
    """`table` with `added` after its own rows, and then other `values` in the rows at `places`.

    Without `values`, those rows are erased. Each segment that changes is transformed once.
    """
    before = table.layout
    after = dataclasses.replace(before, count=before.count + sum(len(x.labels) for x in added))
    # Each time that a table has grown about fourfold, a narrower packing moves fewer bytes.
    is_packed_alike = after.packing(1).width == before.packing(1).width
    parts = [*table.parts, *added]

    def segment(number: int, first: int, room: int) -> Segment:
        is_here = (first <= places) & (places < first + room)
        has_grown = min(first + room, after.count) > before.count
        if is_packed_alike and not (has_grown or is_here.any()):
            return table.segments[number]
        rows = resize_rows(parts, room, first)
        if is_here.any():
            rows = jax.tree.map(np.array, rows)
            for leaf in jax.tree.leaves(rows) if values is None else [rows.values]:
                leaf[places[is_here] - first] = 0 if values is None else values[is_here]
        return _segment(rows, first, after, table.fraction, table.has_signs)

    calls = [(number, *size) for number, size in enumerate(segment_sizes(after).items())]
    return _table(side_by_side(segment, calls), after, table.fraction)


replace_rows = change_rows
