"""A column as it is published: its kind, and how its values are spread over pieces and bins."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Kind = Literal["category", "boolean", "number", "date", "month", "time"]
Category = str | int | float | bool

DAY = 86_400.0
OTHER = "(other)"


class Pieces(NamedTuple):
    """Intervals of values, in order, with their counts of rows.

    A piece with `lower == upper` is one exact value. A category's value is its place in the list.
    """

    lower: np.ndarray
    upper: np.ndarray
    counts: np.ndarray


class Column(NamedTuple):
    """What is known of one column. It all comes from noisy counts, or from its declaration.

    Attributes:
        name: The column's name.
        kind: "category", "boolean", "number", "date", "month" or "time".
        pieces: Its values, cut finely. Dates and times are in seconds.
        bins: The bin of each piece. The decoy learns how the bins of the columns go together.
        missing: The count of missing cells. If there are any, they are the last bin.
        categories: The categories, the commonest first.
        steps: The steps to which numbers are rounded, the finest first. 0 keeps all digits.
        step_shares: The share of numbers that are rounded to each step.
    """

    name: str
    kind: Kind
    pieces: Pieces
    bins: np.ndarray
    missing: float
    categories: tuple[Category, ...] = ()
    steps: tuple[float, ...] = (1.0,)
    step_shares: tuple[float, ...] = (1.0,)

    @property
    def is_ordered(self) -> bool:
        """Whether neighbouring bins hold similar values."""
        return self.kind not in ("category", "boolean")

    @property
    def value_bins(self) -> int:
        """The number of bins, without that of missing cells."""
        return int(self.bins.max(initial=-1)) + 1

    @property
    def bin_counts(self) -> np.ndarray:
        """The count of rows in each bin."""
        counts = np.bincount(self.bins.astype(int), self.pieces.counts)
        return np.append(counts, self.missing) if self.missing else counts

    def bin_of(self, values: np.ndarray) -> np.ndarray:
        """Each value's bin. If the column has no missing cells, NaN joins the largest bin."""
        lower, upper, _ = self.pieces
        firsts = np.flatnonzero(np.diff(self.bins)) + 1
        edges = np.maximum(
            (upper[firsts - 1] + lower[firsts]) / 2, np.nextafter(upper, np.inf)[firsts - 1]
        )
        edges = np.where(lower[firsts] == upper[firsts], np.minimum(edges, lower[firsts]), edges)
        if_missing = self.value_bins if self.missing else self.bin_counts.argmax()
        return np.where(np.isnan(values), if_missing, np.searchsorted(edges, values, "right"))


def bin_spans(columns: Sequence[Column]) -> list[slice]:
    """Where each column's bins lie among those of the whole table."""
    ends = itertools.accumulate((len(column.bin_counts) for column in columns), initial=0)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def merge_neighbours(counts: np.ndarray, most: int, least: float = 0.0) -> np.ndarray:
    """The group of each count, after the lightest neighbours are merged into at most `most` groups.

    Neighbours are also merged while they hold less than `least` together.
    """
    sizes, starts = counts.astype(float), np.arange(len(counts))
    while len(sizes) > 1:
        pairs = sizes[:-1] + sizes[1:]
        place = pairs.argmin()
        if len(sizes) <= most and pairs[place] >= least:
            break
        sizes = np.concatenate([sizes[:place], pairs[place : place + 1], sizes[place + 2 :]])
        starts = np.concatenate([starts[: place + 1], starts[place + 2 :]])
    return np.searchsorted(starts, np.arange(len(counts)), "right") - 1
