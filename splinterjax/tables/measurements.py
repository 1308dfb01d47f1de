"""Choosing which tables to measure, and laying the noisy ones out for training."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from splinterjax.core.numerics import ceil_div
from splinterjax.tables.columns.column import bin_spans, merge_neighbours
from splinterjax.tables.columns.survey import Surveyed
from splinterjax.tables.privacy.curator import Axes, Curator, grouped
from splinterjax.tables.training import MeasuredPairs, MeasuredTriples

Places = tuple[int, ...]

_CHOOSING = 0.13  # the share of a round's signal that chooses its tables
_TRIPLE_SIDE = 6
# Tables are compared at these sizes, and then measured in more detail where they are worse.
_COMPARED_CELLS = {2: 64, 3: 125}
_FEWEST_CELLS = {2: 9, 3: 27}
_PENALTY = 0.4  # the deviations of misfit that each cell of a table must make up for
_SHORTLIST = 4  # triples that are compared, for each that may be measured


class Measurements:
    """The noisy tables so far. `rows` is the noisy count of rows, and `room` the most triples."""

    def __init__(
        self, curator: Curator, surveyed: Sequence[Surveyed], rows: float, room: int
    ) -> None:
        self._curator, self._rows = curator, rows
        self._columns = [each.column for each in surveyed]
        self._spans = bin_spans(self._columns)
        self._varied = [j for j, span in enumerate(self._spans) if span.stop - span.start > 1]
        self._measured: Counter[Places] = Counter()
        self._axis = cache(self._make_axis)
        self._axes = cache(self._make_axes)
        self._cells_used = 0
        # Rounding up lets the fits of one table share a compiled program.
        size = 64 * ceil_div(self._spans[-1].stop, 64)
        self.membership = np.zeros((len(surveyed), size), np.float32)
        cells, signs = np.full((size, size), -1, np.int32), np.ones((size, size), np.float32)
        self.pairs = MeasuredPairs(cells, signs, *np.zeros((2, size**2), np.float32))
        self.triples = MeasuredTriples(
            np.zeros((room, 3, _TRIPLE_SIDE, size), np.float32),
            np.zeros((room, *[_TRIPLE_SIDE] * 3), np.float32),
            np.zeros(room, np.float32),
        )
        for place, (column, deviations) in enumerate(surveyed):
            self.membership[place, self._spans[place]] = 1
            # A column's own table is the sum along each row of its own block of P·Pᵀ.
            bins = np.arange(len(deviations))
            axes = (place, bins), (place, np.zeros_like(bins))
            self._enter_pair(axes, column.bin_counts[:, None], deviations[:, None])

    def _make_axis(self, place: int, size: int) -> tuple[int, np.ndarray]:
        """A column's bins in at most `size` groups. Missing cells stay apart if there is room."""
        column = self._columns[place]
        if not column.missing or size < 4:
            return place, merge_neighbours(column.bin_counts, size)
        groups = merge_neighbours(column.bin_counts[:-1], size - 1)
        return place, np.append(groups, groups[-1] + 1)

    def _make_axes(self, places: Places, cells: float) -> Axes:
        """Axes for a table of about so many cells. A column with few bins leaves more to others."""
        axes, most = {}, _TRIPLE_SIDE if len(places) == 3 else max(cells / 4, 4)
        narrowest_first = sorted(places, key=lambda j: self._spans[j].stop - self._spans[j].start)
        for done, place in enumerate(narrowest_first):
            size = min(max(cells ** (1 / (len(places) - done)), 2), most)
            axes[place] = self._axis(place, round(size))
            cells /= int(axes[place][1][-1]) + 1
        return tuple(axes[place] for place in places)

    def _enter_pair(self, axes: Axes, counts: np.ndarray, deviation: np.ndarray | float) -> None:
        (first, down), (second, across) = axes
        cells = self._cells_used + np.arange(counts.size).reshape(counts.shape)
        self._cells_used += counts.size
        block, entries, signs = (
            (self._spans[first], self._spans[second]),
            self.pairs.cells,
            self.pairs.signs,
        )
        if entries[block].max() >= 0:
            entries, signs = entries.T, signs.T  # a pair's second table takes its other block
        entries[block] = cells[np.ix_(down, across.clip(max=counts.shape[1] - 1))]
        if across[-1] == counts.shape[1]:
            signs[block] = 2 * across - 1
        self.pairs.shares[cells] = counts / self._rows
        self.pairs.weights[cells] = (self._rows / deviation) ** 2 / 2

    def _enter_triple(self, axes: Axes, counts: np.ndarray, deviation: float) -> None:
        slot = np.count_nonzero(self.triples.weights)
        for side, (place, groups) in enumerate(axes):
            self.triples.groups[slot, side, groups, np.flatnonzero(self.membership[place])] = 1
        self.triples.shares[slot][tuple(map(slice, counts.shape))] = counts / self._rows
        self.triples.weights[slot] = (self._rows / deviation) ** 2 / 2

    def _expected(self, axes: Axes, probabilities: np.ndarray, tables: np.ndarray) -> np.ndarray:
        """The model's counts for a table."""
        spans = tuple(self._spans[place] for place, _ in axes)
        if len(axes) == 2:
            return self._rows * grouped(tables[spans], axes)
        a, b, c = (grouped(probabilities[s], (axis,)) for s, axis in zip(spans, axes, strict=True))
        return self._rows / probabilities.shape[1] * (a[:, None] * b[None]) @ c.T

    def _likely_triples(self, tables: np.ndarray) -> list[Places]:
        """The triples whose columns depend most on each other in the model."""
        shares = tables @ self.membership[0]
        ties = self.membership @ abs(tables - np.outer(shares, shares)) @ self.membership.T
        np.fill_diagonal(ties, 0)
        triples = {
            tuple(sorted((middle, *others)))
            for middle in self._varied
            for others in itertools.combinations(np.argsort(-ties[middle])[:8].tolist(), 2)
            if middle not in others and set(others) <= set(self._varied)
        }

        def strength(triple: Places) -> float:
            weakest, *others = sorted(ties[pair] for pair in itertools.combinations(triple, 2))
            return weakest**0.5 * math.prod(others)

        return sorted(triples, key=strength, reverse=True)[: _SHORTLIST * len(self.triples.weights)]

    def _measure_table(self, axes: Axes, deviation: float) -> None:
        if len(axes) == 3:
            return self._enter_triple(axes, self._curator.count_table(axes, deviation), deviation)
        axes = tuple(sorted(axes, key=lambda axis: -axis[1][-1]))
        # The sum of two groups is known from the column's own table. Measuring just their
        # difference halves its variance.
        is_split = axes[1][1][-1] == 1
        count = self._curator.count_contrast if is_split else self._curator.count_table
        return self._enter_pair(axes, count(axes, deviation), deviation)

    def measure(
        self,
        probabilities: np.ndarray,
        tables: np.ndarray,
        count: int,
        signal: float,
        triples: bool,
    ) -> None:
        """Spend `signal` on up to `count` tables that the model fits worst."""
        # A pair has two blocks of P·Pᵀ, so it can be measured twice.
        pairs = itertools.combinations(self._varied, 2)
        candidates: list[Places] = [pair for pair in pairs if self._measured[pair] < 2]
        candidates += self._likely_triples(tables) if triples else []
        if not candidates:
            return
        compared = [self._axes(each, _COMPARED_CELLS[len(each)]) for each in candidates]
        expected = [self._expected(axes, probabilities, tables) for axes in compared]
        blur = math.sqrt(len(candidates) / (_CHOOSING * signal))
        misfits = self._curator.misfits(compared, expected, blur).clip(blur)

        # Measuring a table mends its misfit, but puts noise in each of its cells.
        signal *= 1 - _CHOOSING
        noise = _PENALTY * math.sqrt(count / signal) * np.array([each.size for each in expected])
        ranked = np.argsort(noise - misfits, kind="stable")
        is_triple = np.array([len(candidates[each]) == 3 for each in ranked])
        chosen = ranked[~is_triple | (is_triple.cumsum() <= len(self.triples.weights))][:count]
        deviation = math.sqrt(len(chosen) / signal)
        for each in chosen:
            places = candidates[each]
            cells = max(misfits[each] / deviation, _FEWEST_CELLS[len(places)])
            axes = self._axes(places, cells)
            self._measure_table(axes, deviation)
            self._measured[places] += 1
