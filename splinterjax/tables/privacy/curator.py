"""The keeper of a table's rows, who answers only with noise.

Callers pass functions that judge each cell by itself and keep nothing. So one row adds 1 to one
count of a histogram, whatever the other rows hold.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jax import Array

from splinterjax.keys import secret_key
from splinterjax.stats.mixture import Mixture
from splinterjax.stats.private import fit_standardised
from splinterjax.tables.files.spelling import DecimalMark, as_text
from splinterjax.tables.privacy.accountant import Accountant

Judge = Callable[[Any], Any]
# A table of counts has one axis for each of its columns, given with the group of each bin.
Axes = tuple[tuple[int, np.ndarray], ...]


class Histogram(NamedTuple):
    """Noisy counts, with that of the missing cells apart."""

    counts: np.ndarray
    missing: float
    deviation: float


class Common(NamedTuple):
    """Values in order, and their noisy counts."""

    values: np.ndarray
    histogram: Histogram


class _Cells:
    """One column, as its distinct cells and each row's place among them."""

    def __init__(self, column: pa.ChunkedArray, decimal: DecimalMark) -> None:
        # One cell can change a column's stored type, so every cell is judged as text.
        distinct = column.combine_chunks().dictionary_encode("encode")
        self.texts = as_text(distinct.dictionary, decimal).fill_null("")
        self.places = np.asarray(distinct.indices)
        self.repeats = np.bincount(self.places, minlength=len(self.texts))
        self.values = np.zeros(0)
        self.bins = np.zeros(0, np.uint8)

    def count(self, classes: np.ndarray, size: int) -> np.ndarray:
        return np.bincount(classes, self.repeats, size).astype(np.int64)


def _seed(key: Array, columns: list[_Cells], options: str) -> bytes:
    """Two fits with the same noise could be subtracted, so the noise depends on everything."""
    digest = hashlib.blake2b(key=np.asarray(jax.random.key_data(key)).tobytes(), digest_size=32)
    digest.update(hashlib.sha256(options.encode()).digest())
    for cells in columns:
        lengths, letters = np.asarray(pc.binary_length(cells.texts)), cells.texts.buffers()[2]
        for part in (cells.places.data, lengths.data, letters[: lengths.sum()] if letters else b""):
            digest.update(hashlib.sha256(part).digest())
    return digest.digest()


class Curator:
    """Holds the rows of `table`, and releases noisy facts about them within one (ε, δ).

    `table` is what `read_private` gave, and `decimal` the mark that it was read with. `options`
    names every other public choice of the fit, and `searches` is as for `Accountant`.
    """

    def __init__(
        self,
        key: Array,
        table: pa.Table,
        decimal: DecimalMark,
        epsilon: float,
        delta: float,
        searches: int,
        options: str,
    ) -> None:
        self.names: list[str] = table.column_names
        self._columns = [_Cells(column, decimal) for column in table.columns]
        seed = _seed(key, self._columns, repr((self.names, epsilon, delta, options)))
        self.accountant = Accountant(seed, epsilon, delta, searches)
        self._pairs: dict[tuple[int, ...], np.ndarray] = {}

    def count_rows(self, deviation: float) -> float:
        """The noisy number of rows."""
        rows = np.array([len(self._columns[0].places)])
        return float(self.accountant.release("the count of rows", rows, deviation)[0])

    def count_texts(self, column: int, judge: Judge, size: int, deviation: float) -> np.ndarray:
        """How many cells `judge` puts in each of `size` classes, from their text."""
        cells, purpose = self._columns[column], f"the kinds of cell in {self.names[column]}"
        return self.accountant.release(purpose, cells.count(judge(cells.texts), size), deviation)

    def _search(
        self, purpose: str, cells: _Cells, listed: pa.Array, values: pa.Array, deviation: float
    ) -> Common:
        """The `listed` values, whose first stands for missing, and the common ones of `values`."""
        distinct = pa.concat_arrays([listed, values]).dictionary_encode("encode")
        counts = cells.count(np.asarray(distinct.indices)[len(listed) :], len(distinct.dictionary))
        places, noisy = self.accountant.search(purpose, counts, len(listed), deviation)
        found = distinct.dictionary.take(places[1:]).to_numpy(zero_copy_only=False)
        order = np.argsort(found)  # the order in which values first appear is private
        return Common(found[order], Histogram(noisy[1:][order], noisy[0], deviation))

    def common_texts(self, column: int, deviation: float) -> Common:
        """The texts that many cells hold."""
        cells, purpose = self._columns[column], f"the categories of {self.names[column]}"
        return self._search(purpose, cells, pa.array([""]), cells.texts, deviation)

    def read(self, column: int, judge: Judge) -> None:
        """From now on, each cell has the value that `judge` gives its text. NaN is missing."""
        cells = self._columns[column]
        cells.values = judge(cells.texts) + 0.0  # which turns −0 into 0

    def common_values(self, column: int, listed: np.ndarray, deviation: float) -> Common:
        """All the `listed` values, which are in order, and any others that many cells hold."""
        cells, purpose = self._columns[column], f"the common values of {self.names[column]}"
        known = pa.array(np.append(np.nan, listed), from_pandas=True)
        values = pa.array(cells.values, from_pandas=True)
        return self._search(purpose, cells, known, values, deviation)

    def count_values(self, column: int, judge: Judge, size: int, deviation: float) -> Histogram:
        """How many values `judge` puts in each of `size` classes. The class −1 is not counted."""
        cells, purpose = self._columns[column], f"a histogram of {self.names[column]}"
        is_there = ~np.isnan(cells.values)
        classes = np.full(len(is_there), size + 1)
        classes[is_there] = judge(cells.values[is_there]) + 1
        noisy = self.accountant.release(purpose, cells.count(classes, size + 2)[1:], deviation)
        return Histogram(noisy[:-1], noisy[-1], deviation)

    def place_in_bins(self, column: int, judge: Judge) -> None:
        """From now on, each row has the bin that `judge` gives its value."""
        cells = self._columns[column]
        cells.bins = judge(cells.values).astype(np.uint8)[cells.places]

    def _table(self, axes: Axes) -> np.ndarray:
        columns, sizes = tuple(column for column, _ in axes), [len(groups) for _, groups in axes]
        if (counts := self._pairs.get(columns)) is None:
            cells = np.zeros(len(self._columns[0].places), np.int32)
            for column, size in zip(columns, sizes, strict=True):
                cells *= size
                cells += self._columns[column].bins
            counts = np.bincount(cells, minlength=math.prod(sizes)).reshape(sizes)
            if len(axes) == 2:
                self._pairs[columns] = counts
        return grouped(counts, axes)

    def count_table(self, axes: Axes, deviation: float) -> np.ndarray:
        """The noisy count of rows in each cell of a table."""
        purpose = "the table of " + " × ".join(self.names[column] for column, _ in axes)
        return self.accountant.release(purpose, self._table(axes), deviation)

    def count_contrast(self, axes: Axes, deviation: float) -> np.ndarray:
        """For a table of two columns, the second in two groups: the noisy counts of the second
        group, less those of the first."""
        purpose = "the contrast of " + " × ".join(self.names[column] for column, _ in axes)
        return self.accountant.release(purpose, np.diff(self._table(axes), axis=1), deviation)

    def misfits(
        self, tables: Sequence[Axes], expected: Sequence[np.ndarray], deviation: float
    ) -> np.ndarray:
        """For each table, the noisy sum of its counts' distances from those that are expected."""
        pairs = zip(tables, expected, strict=True)
        sums = [abs(self._table(axes) - np.rint(each).astype(int)).sum() for axes, each in pairs]
        return self.accountant.release("the tables' misfits", np.array(sums), deviation, len(sums))

    def fit_target(
        self, scores: Mapping[int, Judge], chance: float, components: int, signal: float
    ) -> Mixture:
        """A Gaussian mixture of the columns' scores.

        Each row is used with the given `chance`, unless it has a score of NaN.
        """
        self.accountant.spend("the Gaussian target", signal)
        is_used = self.accountant.generator().random(len(self._columns[0].places)) < chance
        columns = ((self._columns[column], judge) for column, judge in scores.items())
        rows = np.stack([judge(c.values[c.places[is_used]]) for c, judge in columns], 1, dtype="f4")
        key = secret_key(self.accountant.secret_bytes(32))
        return fit_standardised(key, rows[~np.isnan(rows).any(axis=1)], components, signal)


def grouped(counts: np.ndarray, axes: Axes) -> np.ndarray:
    """A table over bins, summed into the groups of `axes`, which are runs of neighbouring bins."""
    for axis, (_, groups) in enumerate(axes):
        counts = np.add.reduceat(counts, np.flatnonzero(np.diff(groups, prepend=-1)), axis)
    return counts
