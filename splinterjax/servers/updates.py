"""Adding and removing a database's records, while every index keeps its meaning.

Most changes rebuild only the segments that they touch, and leave a removed record's row empty. Once
too many rows are empty they are reclaimed, and records that have come to need another precision are
encoded again. Either begins a new generation, for which clients need the new `info`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from splinterjax.kernels.runtime.float64 import float64_bits
from splinterjax.kernels.runtime.padding import resize_rows
from splinterjax.schemes.database import DatabaseInfo, live_rows
from splinterjax.schemes.lattice.encoding import MOST_RADII, REMOVED, Encoding
from splinterjax.schemes.lattice.table import IntegerRows, Table, change_rows, table_of
from splinterjax.schemes.metrics import find_centre
from splinterjax.servers.precision import judge, spread_sample
from splinterjax.servers.preparation import (
    Parts,
    assemble,
    encode_added,
    encode_finely_enough,
    to_plain,
)

# Rows are reclaimed once there is an empty one for every three records, and this many in all.
_RECORDS_PER_EMPTY_ROW, _FEWEST_EMPTY_ROWS = 3, 16
# A change of less than one row in 2 to this power cannot alter what 1% of the records need.
_JUDGED_BITS = 10
# Records whose own centre lies this many of their radii from the table's are centred again.
_MOST_DRIFT = 16
_CENTRING_SAMPLE = 512


class StoredRecords(NamedTuple):
    """A table's records as floats, with any `added` ones after them, which keep all digits."""

    info: DatabaseInfo
    parts: list[IntegerRows]
    added: Float[np.ndarray, "n columns"]

    @classmethod
    def of(cls, info: DatabaseInfo, table: Table, added: Any = None) -> "StoredRecords":
        """The records of `table`. A bias is the column after a record's last."""
        columns = info.dim + info.has_bias
        return cls(info, table.parts, np.empty((0, columns)) if added is None else added)

    def read(self, rows: Int[np.ndarray, " n"], columns: Any = slice(None)) -> np.ndarray:
        """Some `columns` of the records in sorted `rows`."""
        columns, exponents = np.arange(self.added.shape[1])[columns], self.info.exponents
        found, first = np.empty((len(rows), len(columns))), 0
        for part in self.parts:
            here = slice(*np.searchsorted(rows, [first, first + len(part.labels)]))
            own = np.asarray(exponents)[first : first + len(part.labels)]
            found[here] = self.info.encoding.decode(part.values, own, rows[here] - first, columns)
            first += len(part.labels)
        here = slice(np.searchsorted(rows, first), None)
        found[here] = self.added[np.ix_(rows[here] - first, columns)]
        return found

    def with_bias(self, rows: Int[np.ndarray, " n"]) -> tuple[np.ndarray, np.ndarray | None]:
        """The records in sorted `rows`, and their bias if they have one."""
        found, dim = self.read(rows), self.info.dim
        return found[:, :dim], found[:, dim] if self.info.has_bias else None


def indices_of(info: DatabaseInfo) -> Int[np.ndarray, " rows"]:
    """Each row's index."""
    return np.arange(info.rows, dtype=np.int32) if info.indices is None else np.array(info.indices)


def apply_changes(
    parts: Parts, follows_records: bool, values: np.ndarray, bias: Any, removed: np.ndarray
) -> Parts | None:
    """A database's parts with `values` added and then `removed` gone, or None for no change."""
    before, plain, forward, _ = parts
    info, plain, added = _appended(before, plain, values, bias)
    is_gone = np.isin(indices_of(info), removed) & (np.asarray(info.exponents) != REMOVED)
    emptied = np.flatnonzero(is_gone)
    if not (len(values) or len(emptied)):
        return None
    info, plain = _erased(info, plain, emptied)
    live = live_rows(info)
    empty = info.rows - len(live)
    is_sparse = empty > max(len(live) // _RECORDS_PER_EMPTY_ROW, _FEWEST_EMPTY_ROWS)
    step = max(info.rows.bit_length() - 1 - _JUDGED_BITS, 0)
    if follows_records and len(live) and (is_sparse or info.count >> step > before.count >> step):
        given = values if bias is None else np.column_stack([values, bias])
        records = StoredRecords.of(before, forward, given)
        if _needs_encoding(info, records, live, may_fall=is_sparse):
            return _encoded_again(info, plain, records, live)
    if is_sparse:
        # A table always has a row, if only an empty one.
        return _reclaimed(info, plain, [*forward.parts, *added], live if len(live) else emptied[:1])
    return assemble(info, plain, change_rows(forward, added, emptied))


def _row_arrays(info: DatabaseInfo, plain: Any) -> tuple[Any, ...]:
    return info.exponents, info.offsets, info.bias_bits, plain


def _with_row_arrays(info: DatabaseInfo, arrays: Any, **others: Any) -> tuple[DatabaseInfo, Any]:
    exponents, offsets, bias_bits, plain = arrays
    fields = {"exponents": exponents, "offsets": offsets, "bias_bits": bias_bits}
    return dataclasses.replace(info, **fields, **others), plain


def _appended(
    info: DatabaseInfo, plain: Any, values: np.ndarray, bias: Any
) -> tuple[DatabaseInfo, Any, list[IntegerRows]]:
    """`info` and the plain records with rows for `values`, and those rows for the table."""
    if not len(values):
        return info, plain, []
    added, count = encode_added(info.encoding, values, bias), info.count + len(values)
    new_plain = None if plain is None else to_plain(values, info, like=plain)
    bias_bits = None if info.bias_bits is None else float64_bits(bias)
    new = added.exponents, added.offsets, bias_bits, new_plain
    arrays = resize_rows([_row_arrays(info, plain), new], info.rows + len(values))
    new_indices = np.arange(info.count, count, dtype=np.int32)
    indices = None if info.indices is None else np.hstack([info.indices, new_indices])
    return *_with_row_arrays(info, arrays, indices=indices, count=count), added.parts


def _erased(info: DatabaseInfo, plain: Any, rows: np.ndarray) -> tuple[DatabaseInfo, Any]:
    arrays = jax.tree.map(np.array, _row_arrays(info, plain))
    for array in jax.tree.leaves(arrays):
        array[rows] = 0
    arrays[0][rows] = REMOVED
    return _with_row_arrays(info, arrays, has_removals=info.has_removals or bool(len(rows)))


def renumbered(info: DatabaseInfo, indices: np.ndarray, count: int, generation: int) -> Any:
    """`info` for a new generation, in which its rows have these `indices` out of `count`."""
    is_whole = len(indices) == count
    return dataclasses.replace(
        info,
        indices=None if is_whole else indices.astype(np.int32),  # type: ignore[arg-type]
        count=count,
        generation=generation,
        first_rows=len(indices),
        has_removals=info.has_removals or not is_whole,
    )


def _keeping(info: DatabaseInfo, plain: Any, rows: np.ndarray) -> tuple[DatabaseInfo, Any]:
    """`info` and the plain records for the next generation, which has only these `rows`."""
    arrays = jax.tree.map(lambda array: array[rows], _row_arrays(info, plain))
    info = renumbered(info, indices_of(info)[rows], info.count, info.generation + 1)
    return _with_row_arrays(info, arrays)


def _reclaimed(info: DatabaseInfo, plain: Any, parts: list[IntegerRows], kept: np.ndarray) -> Parts:
    ends = np.cumsum([len(part.labels) for part in parts])[:-1]
    parts = [
        jax.tree.map(lambda leaf, chosen=chosen: np.asarray(leaf)[chosen], part)
        for part, chosen in zip(parts, np.split(info.exponents != REMOVED, ends), strict=True)
    ]
    info, plain = _keeping(info, plain, kept)
    return assemble(info, plain, table_of(info.layout("scores"), parts))


def _needs_encoding(
    info: DatabaseInfo, records: StoredRecords, live: np.ndarray, may_fall: bool
) -> bool:
    """Whether other passes, or another centre, would now suit the live records better."""

    def read(positions: np.ndarray, columns: Any) -> np.ndarray:
        return records.read(live[positions], np.arange(info.dim)[columns])

    exponents = np.asarray(info.exponents)[live]
    passes, is_hopeless = judge(info.encoding, read, exponents, is_decoded=True)
    if passes > info.passes or (may_fall and passes < info.passes):
        return True
    if info.centre is None or not (passes == 1 or may_fall or is_hopeless):
        return False
    centre, radius = find_centre(read(spread_sample(len(live), _CENTRING_SAMPLE), slice(None)))
    drift = np.linalg.norm(centre - info.centre)
    if passes == 1:
        # Seen from far enough, records look like copies, for which one pass would do. A record
        # that is still near the old centre would lose its digits to a new one.
        return bool(_MOST_DRIFT * radius < drift < np.ldexp(4.0, exponents.min()))
    return bool(np.maximum(drift, np.asarray(info.radius)) > _MOST_DRIFT * radius)


def _encoded_again(
    info: DatabaseInfo, plain: Any, records: StoredRecords, live: np.ndarray
) -> Parts:
    (values, bias), encoding = records.with_bias(live), info.encoding
    if encoding.metric == "l2":
        centre, radius = find_centre(values)
        # Every record that the table has taken must still fit.
        farthest = np.ptp(np.vstack([values.min(0), values.max(0), centre]), axis=0).sum()
        radius = max(radius, 2.0 ** np.ceil(np.log2(farthest / MOST_RADII + radius / 2)))
        encoding = Encoding(float64_bits(centre), float64_bits(radius), "l2", 1, encoding.noise)
    encoded, _ = encode_finely_enough(encoding, values, bias, is_decoded=True)
    info, plain = _keeping(info, plain, live)
    info = dataclasses.replace(
        info, encoding=encoded.encoding, exponents=encoded.exponents, offsets=encoded.offsets
    )
    if plain is not None and encoding.metric == "l2":
        plain = to_plain(values, info, like=plain)
    return assemble(info, plain, encoded.table("scores"))
