"""Finding every column from noisy counts, and cutting it into bins."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.tables.columns import numbers
from splinterjax.tables.columns.column import (
    OTHER,
    Category,
    Column,
    Kind,
    Pieces,
    merge_neighbours,
)
from splinterjax.tables.columns.declared import MOST_CATEGORIES, Declared
from splinterjax.tables.columns.kinds import KindVerdict
from splinterjax.tables.columns.readings import Reading, read
from splinterjax.tables.columns.spread import Count, pooled
from splinterjax.tables.files.spelling import DecimalMark
from splinterjax.tables.plan import FitPlan
from splinterjax.tables.privacy.curator import Common, Curator

# The signal of each look at a column, in the units of `numbers.WEIGHTS`.
_SEARCH, _CATEGORIES, _FLAG, _RECOUNT, _BINS = 3.0, 1.5, 3.0, 0.75, 1.0
_SMALLEST_BINS = 8.0  # two bins together hold this many deviations of noise
_TAIL = 0.3  # how much finer the bins are in the tails
_KEPT = 0.2  # the share of the budget that columns far from zero must leave for training


class Surveyed(NamedTuple):
    """A column, and the deviation of the count in each of its bins."""

    column: Column
    deviations: np.ndarray


def searches(declarations: Sequence[Declared]) -> int:
    """The most searches for common values: one as text and one as numbers, where both may apply."""
    known = (each for each in declarations if not each.categories and each.kind != "boolean")
    return sum(1 if each.kind else 2 for each in known)


def _weight(verdict: KindVerdict, declared: Declared) -> float:
    """The signal that a column usually takes."""
    if declared.categories or verdict.reading.kind == "boolean":
        return _CATEGORIES if len(declared.categories) > 2 else _FLAG
    if verdict.reading.kind == "category":
        return _SEARCH + _RECOUNT
    return sum(numbers.WEIGHTS) + _BINS + _SEARCH * verdict.may_be_text


def _places(
    texts: pa.Array, categories: Sequence[Category], others: float, decimal: DecimalMark
) -> np.ndarray:
    """Each cell's place among the categories, `others` if it is not one, or NaN if it is empty."""
    if categories and not isinstance(categories[0], str):
        kind: Kind = "boolean" if isinstance(categories[0], bool) else "number"
        values = read(texts, Reading(kind, decimal))
        found = pc.index_in(pa.array(values + 0.0), pa.array(np.array(categories, float)))
    else:
        names = pa.array([str(each).strip() for each in categories], pa.string())
        found = pc.index_in(texts, names)
    places = np.asarray(found.cast(pa.float64()).fill_null(others))
    return np.where(np.asarray(pc.equal(texts, "")), np.nan, places)


class Survey:
    """Spends the plan's share of the budget on the columns, and leaves each cell in a bin."""

    def __init__(
        self,
        curator: Curator,
        plan: FitPlan,
        verdicts: list[KindVerdict],
        declarations: list[Declared],
    ) -> None:
        self._curator, self._plan = curator, plan
        self._verdicts, self._declarations = verdicts, declarations
        self._weights = list(map(_weight, verdicts, declarations))
        # This is the deviation of a look whose weight is 1.
        self._unit = math.sqrt(sum(self._weights) / (plan.survey_share * curator.accountant.left))

    def columns(self) -> list[Surveyed]:
        """Survey them all, in order."""
        return [self._column(place) for place in range(len(self._verdicts))]

    def _column(self, place: int) -> Surveyed:
        verdict, declared = self._verdicts[place], self._declarations[place]
        kind = verdict.reading.kind
        if declared.categories or kind == "boolean":
            surveyed = self._listed(place, declared.categories or (False, True))
        elif (kind == "category" or verdict.may_be_text) and (common := self._common(place, kind)):
            surveyed = self._found(place, common)
        else:
            surveyed = self._numbers(place, verdict.reading, declared)
        self._curator.place_in_bins(place, surveyed.column.bin_of)
        return surveyed

    def _common(self, place: int, kind: Kind) -> Common | None:
        """A column's common texts, if it is best read as categories."""
        common = self._curator.common_texts(place, self._unit / math.sqrt(_SEARCH))
        counts, missing, _ = common.histogram
        # So are 2, 3, 4 and "5 or more", but not many numbers beside a word for "unknown".
        covers_all = len(counts) <= 24 and counts.sum() > 0.9 * (self._plan.rows - missing)
        return common if kind == "category" or covers_all else None

    def _finished(self, column: Column, deviations: np.ndarray, missing: Count) -> Surveyed:
        if not column.value_bins:
            return Surveyed(column._replace(missing=self._plan.rows), np.array([self._unit]))
        if missing.count < 3 * missing.deviation:
            return Surveyed(column, deviations)
        column = column._replace(missing=float(missing.count))
        return Surveyed(column, np.append(deviations, missing.deviation))

    def _read_categories(self, place: int, categories: Sequence[Category], others: float) -> None:
        decimal = self._verdicts[place].reading.decimal
        self._curator.read(place, lambda texts: _places(texts, categories, others, decimal))

    def _count(
        self, place: int, listed: Sequence[Category], others: float, weight: float
    ) -> tuple[Count, Count]:
        """The counts of the categories, and that of the missing cells."""
        self._read_categories(place, listed, others)
        deviation = self._unit / math.sqrt(weight)
        counts, missing, _ = self._curator.count_values(place, np.int64, len(listed), deviation)
        return Count(counts, deviation), Count(missing, deviation)

    def _categories(
        self, place: int, listed: Sequence[Category], seen: Count, missing: Count, is_open: bool
    ) -> Surveyed:
        """The categories that have any rows, the commonest first. The rarest share bins."""
        order = np.argsort(-seen.count, kind="stable")[: np.count_nonzero(seen.count > 0)]
        categories, counts = tuple(listed[each] for each in order), seen.count[order]
        least = _SMALLEST_BINS / 4 * self._unit
        bins = merge_neighbours(counts, 2 * self._plan.most_bins, least)
        values = np.arange(len(order), dtype=float)
        kind: Kind = "boolean" if isinstance(listed[0], bool) else "category"
        name, pieces = self._curator.names[place], Pieces(values, values, counts)
        rarest = categories.index(OTHER) if OTHER in categories else len(order) - 1
        self._read_categories(place, categories, rarest if is_open else np.nan)
        deviations = seen.deviation * np.sqrt(np.bincount(bins))
        return self._finished(
            Column(name, kind, pieces, bins, 0.0, categories), deviations, missing
        )

    def _listed(self, place: int, listed: Sequence[Category]) -> Surveyed:
        """A column whose categories are public. Any other value is missing."""
        (counts, deviation), missing = self._count(place, listed, np.nan, self._weights[place])
        # Raising negative counts to zero adds rows, so the doubtful categories give as many back.
        is_doubtful = (counts > 0) & (counts < 3 * deviation)
        counts[is_doubtful] += max(
            counts.clip(max=0).sum() / max(is_doubtful.sum(), 1), -2 * deviation
        )
        return self._categories(place, listed, Count(counts, deviation), missing, is_open=False)

    def _found(self, place: int, common: Common) -> Surveyed:
        """A column of its common texts, and of one category for all the others."""
        texts, (counts, missing, deviation) = common
        kept = np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]
        kept = kept[texts[kept] != OTHER]
        listed = [*texts[kept], OTHER]
        again, missing_again = self._count(place, listed, len(kept), _RECOUNT)
        named = pooled([Count(counts[kept], deviation), again._replace(count=again.count[:-1])])
        # Few columns hold just one value, so a second needs less proof.
        least = again.deviation * (2.5 if len(kept) > 1 else 1)
        others = again.count[-1] if len(kept) and again.count[-1] > least else 0
        seen = named._replace(count=np.append(named.count, others))
        absent = pooled([Count(missing, deviation), missing_again])
        return self._categories(place, listed, seen, absent, is_open=True)

    def _numbers(self, place: int, reading: Reading, declared: Declared) -> Surveyed:
        """A column of numbers, dates or times."""
        self._curator.read(place, lambda texts: read(texts, reading).clip(*declared.bounds))
        looks = numbers.Looks(self._curator, place, reading.kind, declared, self._unit)
        reserve = sum(self._weights[place:]) / self._unit**2 + _KEPT * self._plan.signal
        column = looks.column(self._plan.rows, reserve)
        lower, upper, counts = column.pieces
        if not len(counts):
            return self._finished(column, np.zeros(0), pooled(looks.missing))
        # The tails get narrower bins, since their rows differ most.
        below = (counts.cumsum() - counts / 2) / counts.sum()
        weighted = counts / (4 * below * (1 - below)).clip(0.01) ** _TAIL
        bins = merge_neighbours(weighted, self._plan.most_bins, _SMALLEST_BINS * self._unit)
        column = column._replace(bins=bins)
        seen = looks.count(column.bin_of, column.value_bins, _BINS)

        # What was known of a bin is less sure for each noisy count that it was made from.
        before, is_exact = np.bincount(bins, counts), lower == upper
        sources = np.bincount(bins, is_exact) / 2 + 2 * (np.bincount(bins, ~is_exact) > 0)
        trust = sources / (sources + 1 / _BINS)
        after = (before + trust * (seen.count - before)).clip(before / 8)
        column = column._replace(pieces=Pieces(lower, upper, counts * (after / before)[bins]))
        return self._finished(column, np.sqrt(trust) * seen.deviation, pooled(looks.missing))
