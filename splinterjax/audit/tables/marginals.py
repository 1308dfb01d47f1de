"""The errors of 1-, 2- and 3-way tables, on bins that the real rows set."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from splinterjax.audit.tables.scales import Scale

_MOST_TABLES = {1: math.inf, 2: 5000, 3: 500}


class Binned(NamedTuple):
    """The bin of each cell, of shape (columns, rows), and each column's number of bins."""

    bins: np.ndarray
    sizes: list[int]

    def shares(self, columns: tuple[int, ...]) -> np.ndarray:
        """The share of the rows in each cell of these columns' table."""
        cells = self.bins[columns[0]]
        for column in columns[1:]:
            cells = cells * self.sizes[column] + self.bins[column]
        shape = [self.sizes[column] for column in columns]
        return np.bincount(cells, minlength=math.prod(shape)).reshape(shape) / len(cells)


def find_edges(values: np.ndarray, scale: Scale) -> np.ndarray:
    """Edges at the deciles, and around each value that a tenth of the rows share.

    Where such values leave under 30% of the rows, those are also cut at their own quartiles.
    """
    if scale.kind == "category":
        return np.arange(len(scale.categories)) + 0.5
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) == 1:
        return np.nextafter(distinct, [-np.inf, np.inf])

    def quantiles(weights: np.ndarray, parts: int) -> np.ndarray:
        ranks = np.arange(1, parts) * (weights.sum() - 1) // parts
        return np.searchsorted(weights.cumsum(), ranks, side="right")

    is_common = counts >= counts.sum() / 10
    ends_bin = is_common | np.roll(is_common, -1)
    ends_bin[quantiles(counts, 10)] = True
    if 0 < counts[~is_common].sum() < 0.3 * len(values):
        ends_bin[quantiles(counts * ~is_common, 4)] = True
    return (distinct[:-1] / 2 + distinct[1:] / 2)[ends_bin[:-1]]


def bin_rows(rows: np.ndarray, edges: list[np.ndarray]) -> Binned:
    """Each column's last bin holds its missing cells."""
    bins = np.empty(rows.shape[::-1], np.int32)
    for place, cuts in enumerate(edges):
        values = rows[:, place]
        bins[place] = np.where(np.isnan(values), len(cuts) + 1, np.searchsorted(cuts, values))
    return Binned(bins, [len(cuts) + 2 for cuts in edges])


def column_sets(columns: int, way: int, rng: np.random.Generator) -> list[tuple[int, ...]]:
    """Every set of `way` columns, or a random sample of them if they are too many."""
    if math.comb(columns, way) <= _MOST_TABLES[way]:
        return list(itertools.combinations(range(columns), way))
    found: set[tuple[int, ...]] = set()
    while len(found) < _MOST_TABLES[way]:
        found.add(tuple(sorted(rng.choice(columns, way, replace=False).tolist())))
    return sorted(found)


def table_errors(real: Binned, others: list[Binned], columns: tuple[int, ...]) -> list[float]:
    """The total variation of each of `others` from the real table of these columns."""
    shares = real.shares(columns)
    return [float(abs(other.shares(columns) - shares).sum() / 2) for other in others]


def mean_error(real: np.ndarray, other: np.ndarray) -> float:
    """The distance between two columns' means, in deviations of the real one, or NaN."""
    real, other = real[~np.isnan(real)], other[~np.isnan(other)]
    if not len(other) or real.min() == real.max():
        return math.nan
    return float(abs(other.mean() - real.mean()) / real.std())


def dependence(binned: Binned, pair: tuple[int, ...]) -> float:
    """The total variation of a pair's table from the one that independent columns would have."""
    shares = binned.shares(pair)
    return float(abs(shares - np.outer(shares.sum(axis=1), shares.sum(axis=0))).sum() / 2)
