"""The server's rows of integers, transformed once so that answers are matrix products.

They are kept in segments of a fixed length, so that a change rebuilds only those that it touches.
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

from splinterjax.core.integers import round_up
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.crypto.ring_table import Planes, transform_table
from splinterjax.kernels.linalg.sums import checksum
from splinterjax.kernels.runtime.float64 import wide_program
from splinterjax.kernels.runtime.padding import as_result, on_host, resize_rows
from splinterjax.kernels.runtime.threads import side_by_side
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
    """Consecutive rows, padded with zeros, and their spectra in the packing of a single query."""

    rows: Rows
    spectrum: Planes
    digest: UInt32[Array, " 2"]

    def __repr__(self) -> str:
        return "Segment(<hidden>)"


@pytree
class Table:
    """Rows that answer lattice splinters. Each value's last `fraction` bits are not multiplied.

    `digest` changes with any row, and `origin` is the digest that the table was made with.
    """

    segments: tuple[Segment, ...]
    digest: UInt32[Array, " 2"]
    origin: UInt32[Array, " 2"]
    layout: Layout = static()
    fraction: int = static()

    def __repr__(self) -> str:
        return f"Table({self.layout})"

    @property
    def is_sharded(self) -> bool:
        """Whether it was made for several devices, in which case it has one segment."""
        return len(self.segments[0].spectrum[0]) > 1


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


def record_polynomials(packing: Packing, fraction: int, blocks: Array) -> Array:
    """The polynomials that blocks of a table's values stand for."""
    return packing.record_polynomials(blocks >> fraction)


@wide_program
def _transform(
    rows: Rows, first: Array, *, packing: Packing, fraction: int, shards: int
) -> tuple[Planes, Array]:
    blocks = rows.values.reshape(-1, packing.block, packing.dim)
    spectrum = transform_table(blocks, partial(record_polynomials, packing, fraction), shards)
    of_labels = checksum(rows.labels[:, None], first, packing.dim)
    return spectrum, checksum(rows.values.astype(jnp.uint32), first) + of_labels


def _segment(rows: Rows, first: int, layout: Layout, fraction: int, shards: int = 1) -> Segment:
    rows = jax.tree.map(as_result, rows)
    packing = dataclasses.replace(layout.packing(1), count=len(rows.labels))
    prepared = _transform(rows, np.int32(first), packing=packing, fraction=fraction, shards=shards)
    return Segment(rows, *prepared)


def _table(segments: Sequence[Segment], layout: Layout, fraction: int, origin: Any = None) -> Table:
    digest = as_result(sum(on_host(segment.digest) for segment in segments))
    return Table(tuple(segments), digest, digest if origin is None else origin, layout, fraction)


def table_of(layout: Layout, parts: Sequence[Rows], fraction: int = 0, shards: int = 1) -> Table:
    """A table of the rows in `parts`, of which the last may end with padding."""

    def segment(parts: Sequence[Rows], first: int, room: int) -> Segment:
        return _segment(resize_rows(parts, room, first), first, layout, fraction, shards)

    sizes = segment_sizes(layout, shards).items()
    return _table(side_by_side(segment, [(parts, *size) for size in sizes]), layout, fraction)


def make_table(operation: str, rows: Int[Any, "count dim"]) -> Table:
    """A table of integer rows, whose norms are at most 2^RECORD_BITS."""
    labels: Any = np.ones(len(rows), np.uint32)
    return table_of(Layout(operation, *rows.shape), [Rows(rows, labels)])


def append_rows(table: Table, parts: Sequence[Rows], added: int) -> Table:
    """`table` with the first `added` rows of `parts` after its own."""
    layout = dataclasses.replace(table.layout, count=table.layout.count + added)
    length = segment_length(layout.dim)
    # Each time that a table has grown about fourfold, a narrower packing moves fewer bytes.
    is_packed_alike = layout.packing(1).width == table.layout.packing(1).width
    kept = table.layout.count // length if is_packed_alike else 0
    starts = range(kept * length, table.layout.count, length)
    own = [
        resize_rows([table.segments[first // length].rows], min(length, table.layout.count - first))
        for first in starts
    ]
    rebuilt = [
        _segment(
            resize_rows([*own, *parts], room, first - starts.start), first, layout, table.fraction
        )
        for first, room in list(segment_sizes(layout).items())[kept:]
    ]
    return _table([*table.segments[:kept], *rebuilt], layout, table.fraction, table.origin)


def replace_rows(table: Table, indices: Int[np.ndarray, " n"], values: np.ndarray | None) -> Table:
    """`table` with other `values` in the rows at `indices`, or for None without those rows."""
    segments = list(table.segments)
    length = segment_length(table.layout.dim)
    numbers, places = np.divmod(indices, length)
    for number in np.unique(numbers).tolist():
        rows, here = jax.tree.map(np.array, segments[number].rows), numbers == number
        if values is None:
            for leaf in jax.tree.leaves(rows):
                leaf[places[here]] = 0
        else:
            rows.values[places[here]] = values[here]
        segments[number] = _segment(rows, number * length, table.layout, table.fraction)
    return _table(segments, table.layout, table.fraction, table.origin)


def read_values(table: Table, indices: Int[np.ndarray, " n"]) -> Int[np.ndarray, "n dim"]:
    """The values of the rows at sorted `indices`."""
    numbers, places = np.divmod(indices, len(table.segments[0].rows.labels))
    held = enumerate(np.asarray(segment.rows.values) for segment in table.segments)
    return np.concatenate([values[places[numbers == number]] for number, values in held])
