"""Finding a column of numbers, dates or times from noisy counts.

Its common values are found first, and are kept exactly. For the rest, further looks find their
range, the steps that they are rounded to, and their spread.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from splinterjax.tables.columns import rounding
from splinterjax.tables.columns.column import DAY, Column, Kind, Pieces
from splinterjax.tables.columns.declared import Declared
from splinterjax.tables.columns.spread import (
    CERTAIN,
    Count,
    Spread,
    between_steps,
    cut_pieces,
    occupied,
    pooled,
    with_tails,
)
from splinterjax.tables.privacy.curator import Curator, Judge

_MOST_EXACT = 256
_MOST_INTERVALS = 64
_MOST_ZOOMS = 14
_CLEAR_PARTS = 8  # a zoom is always worth it if it can tell so many parts apart
_INTERVAL = 8.0  # the deviations of noise that an interval should hold
_POWERS = 2.0 ** np.arange(-100, 101)
_DECADES = np.arange(-37, 34) * 10.0  # from 1600 to 2300
_COARSEST = {"date": DAY, "time": 3600.0}
_FIRST_EDGES = {
    "number": np.concatenate([-_POWERS[::-1], _POWERS]),
    "date": _DECADES * 365.25 * DAY,
    "month": _DECADES * 12,
    "time": np.linspace(0, DAY, 9),
}


class Weights(NamedTuple):
    """The signal of each look at a column. One that must zoom again takes more."""

    common: float = 1.0
    range: float = 0.9
    steps: float = 0.3
    zoom: float = 0.3
    spread: float = 1.2


WEIGHTS = Weights()


def _round_numbers(kind: Kind, declared: Declared) -> list[np.ndarray]:
    """Lists of public guesses at common values, the likeliest first."""
    bounds = [bound for bound in declared.bounds if math.isfinite(bound)]
    if kind != "number":
        return [np.array(bounds)]
    leads = np.array([[float(f"{lead}e{e}") for e in range(-3, 7)] for lead in range(10, 100)])
    nines = 10.0 ** np.arange(1, 8) - 1  # as in 999 for "or more", and −99 for "unknown"
    lists = [
        np.r_[0, 1, bounds, nines, -nines],
        np.r_[-1:101, 1950:2051, leads[::10].ravel()],
        leads.ravel(),
    ]
    allowed = (rounding.rounded(each, declared.step or 0).clip(*declared.bounds) for each in lists)
    return [each[each == near] for each, near in zip(lists, allowed, strict=True)]


class Looks:
    """The looks at one column. `unit` is the deviation of a look whose weight is 1."""

    def __init__(
        self, curator: Curator, place: int, kind: Kind, declared: Declared, unit: float
    ) -> None:
        self._curator, self._place, self._kind, self._unit = curator, place, kind, unit
        self._bounds, self._finest = declared.bounds, 1.0 if kind == "month" else declared.step
        # A public guess needs to pass no high threshold, since later counts will test it.
        guesses, deviation = _round_numbers(kind, declared), unit / math.sqrt(WEIGHTS.common)
        values, seen = curator.common_values(place, np.unique(np.concatenate(guesses)), deviation)
        thresholds = np.zeros(len(values))
        for each in reversed(guesses):
            thresholds[np.isin(values, each)] = -ndtri(0.1 / max(len(each), 10)) * deviation
        counts = np.where(seen.counts > thresholds, seen.counts, 0)
        kept = np.sort(np.argsort(-counts)[: min(_MOST_EXACT, np.count_nonzero(counts))])
        self._exact = values[kept]
        self._exact_counts = [Count(counts[kept], deviation)]
        self.missing = [Count(seen.missing, deviation)]

    def count(self, judge: Judge, size: int, weight: float) -> Count:
        """One more histogram. Each also counts the missing cells."""
        deviation = self._unit / math.sqrt(weight)
        counts, missing, _ = self._curator.count_values(self._place, judge, size, deviation)
        self.missing.append(Count(missing, deviation))
        return Count(counts, deviation)

    def _count_rest(self, judge: Judge, size: int, weight: float) -> Count:
        """A histogram of the values that are not exact ones, which are counted again beside it."""

        def classes(values: np.ndarray) -> np.ndarray:
            places = np.searchsorted(self._exact, values)
            is_exact = np.append(self._exact, np.nan)[places] == values
            return np.where(is_exact, size + places, judge(values))

        counts, deviation = self.count(classes, size + len(self._exact), weight)
        self._exact_counts.append(Count(counts[size:], deviation))
        return Count(counts[:size], deviation)

    def _between(self, edges: np.ndarray, weight: float) -> Count:
        """The rest's counts below, between and above the edges."""
        return self._count_rest(
            lambda x: np.searchsorted(edges, x, "right"), len(edges) + 1, weight
        )

    def _range(self, rows: float) -> Spread | None:
        """Roughly where the rest lie, if there are any."""
        (lower, upper), step = self._bounds, self._finest or 0
        ends = np.array([lower, np.nextafter(upper, np.inf) + step / 2])
        edges = np.append(_FIRST_EDGES[self._kind].clip(*ends), ends[np.isfinite(ends)])
        edges = between_steps(edges, step)
        counts, deviation = self._between(edges, WEIGHTS.range)
        found = occupied(counts[1:-1], deviation)
        unexplained = rows - pooled(self._exact_counts).count.sum() - pooled(self.missing).count
        if not found.any() and unexplained > deviation:
            found = self._thinly_spread(edges)
        return Spread(edges, found).trimmed() if found.any() else None

    def _thinly_spread(self, edges: np.ndarray) -> np.ndarray:
        """Counts for the intervals, from a look at a few at a time where values are usual."""
        sizes = abs(edges[1:] + edges[:-1]) / 2
        is_usual = (sizes > 2**-8) & (sizes < 2**32) & ((edges[1:] > 0) | (sizes < 2**8))
        groups = np.where(is_usual, is_usual.cumsum() // 3, -1)
        padded = np.pad(groups, 1, constant_values=-1)
        counts, deviation = self._count_rest(
            lambda x: padded[np.searchsorted(edges, x, "right")], groups.max() + 1, WEIGHTS.spread
        )
        return np.append(counts * (counts > 2.3 * deviation), 0)[groups] / 3

    def _steps(self, rough: Spread | None) -> dict[float, float]:
        """The share of the rest that is rounded to each step. The first step divides all values."""
        steps, shares = rounding.ladder(self._kind), {}
        if rough:
            size = (
                abs(rough.quantiles(np.array([0.1, 0.9]))).max() if self._kind == "number" else DAY
            )
            last = int(np.sum(steps <= max(size, self._finest or 0, steps[1]))) - 1
            seen = self._count_rest(
                lambda x: rounding.rungs(x, self._kind).clip(max=last), last + 1, WEIGHTS.steps
            )
            least = self._finest or rounding.finest_step(steps[: last + 1], *seen, size)
            shares = rounding.likely_steps(steps[: last + 1], *seen, least)
        counts, deviation = pooled(self._exact_counts[1:])
        exact = steps[rounding.rungs(self._exact[counts > 3 * deviation], self._kind)]
        finest = self._finest or min([*shares, *exact, _COARSEST.get(self._kind, 1.0)])
        if self._kind == "number" and 0 < finest < 1:
            finest = float(f"1e{math.floor(math.log10(finest) + 1e-9)}")
        return {float(finest): 0.0} | {
            step: share for step, share in shares.items() if step >= finest
        }

    def _zoomed(self, spread: Spread, step: float, reserve: float) -> Spread:
        """Look closer once, and again for as long as one interval holds much of the rest."""
        deviation = self._unit / math.sqrt(WEIGHTS.zoom)
        for zooms in range(_MOST_ZOOMS):
            total, largest = spread.counts.sum(), spread.counts.argmax()
            parts = int(np.clip(total / (3 * deviation), 4, 32))
            is_wide = np.diff(spread.edges)[largest] > 4 * step
            is_heavy = spread.counts[largest] > max(0.3, 2.5 / parts) * total
            if not (is_wide and is_heavy) and (zooms or parts < _CLEAR_PARTS):
                break
            if self._curator.accountant.left < reserve:
                break
            edges = spread.finer_edges(np.arange(1, parts) / parts, step)
            counts = occupied(self._between(edges, WEIGHTS.zoom).count[1:-1], deviation)
            if not counts.any():
                break
            spread = Spread(edges, counts)
        return spread

    def _spread(self, rough: Spread, close: Spread, step: float) -> Spread | None:
        """Count intervals that stand clear of the noise, with narrower ones in the tails."""
        strength = close.counts.sum() / self._unit * math.sqrt(WEIGHTS.spread)
        if strength < _INTERVAL:
            edges, shape = close.heaviest_run()
            (_, count, _), deviation = self._between(edges[[0, -1]], WEIGHTS.spread)
            return (
                Spread(edges, shape * count / shape.sum()) if count > CERTAIN * deviation else None
            )
        parts = int(np.clip(strength / _INTERVAL, 2, _MOST_INTERVALS))
        tails = 1 / parts / 2.5 ** np.arange(1, 6)
        tails = tails[tails * strength > 2]
        edges = close.finer_edges(np.r_[np.arange(1, parts) / parts, tails, 1 - tails], step)
        # The first look had less noise than a zoom, and may have seen further into a tail.
        is_near = abs(rough.borders - rough.borders.clip(edges[0], edges[-1])) < 2 * np.ptp(edges)
        edges = np.union1d(edges, between_steps(rough.borders[is_near], step))
        return with_tails(edges, *self._between(edges, WEIGHTS.spread))

    def _confirmed(self, spread: Spread | None, step: float) -> Pieces:
        """The exact values that all counts together bear out. A far one needs more."""
        values, (counts, deviation) = self._exact, pooled(self._exact_counts)
        sure = np.append(values[counts > 5 * deviation], spread.edges if spread else [])
        is_near = abs(values - values.clip(sure.min(), sure.max())) <= step if len(sure) else False
        is_kept = counts > np.where(is_near, 2.5, 5) * deviation
        is_kept &= rounding.rounded(values, step) == values
        return Pieces(values[is_kept], values[is_kept], counts[is_kept])

    def _limits(self, rough: Spread, step: float) -> tuple[float, float]:
        """The least and greatest value to draw. A tail crosses zero only if values do."""
        lower, upper = self._bounds
        if self._kind == "time":
            lower, upper = max(lower, 0), min(upper, DAY - step)
        elif self._kind == "number" and rough.borders[0] >= -step:
            lower = max(lower, 0)
        elif self._kind == "number" and rough.borders[-1] <= step:
            upper = min(upper, 0)
        return rounding.inner_bounds(lower, upper, step)

    def column(self, rows: float, reserve: float) -> Column:
        """The column, all in one bin.

        `rows` is the noisy count of rows, and `reserve` the signal that zooming must leave.
        """
        rough = self._range(rows)
        shares = self._steps(rough)
        step = min(shares)
        spread = rough and self._spread(rough, self._zoomed(rough, step, reserve), step)
        if not spread:  # there is no rest after all, so its steps were noise
            shares = self._steps(None)
            step = min(shares)
        pieces = self._confirmed(spread, step)
        if rough and spread:
            rest = cut_pieces(spread, pieces.lower, step, self._limits(rough, step))
            pieces = Pieces(*map(np.append, pieces, rest))
        order = np.lexsort([pieces.upper, pieces.lower])
        pieces = Pieces(*(each[order] for each in pieces))
        name, bins = self._curator.names[self._place], np.zeros(len(order), int)
        return Column(
            name, self._kind, pieces, bins, 0.0, (), tuple(shares), tuple(shares.values())
        )
