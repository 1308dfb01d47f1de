"""From noisy counts of intervals to a smooth spread of values, with tails."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri

from splinterjax.tables.columns.column import Pieces

CERTAIN = 4.0  # the deviations that a count needs where a false one would do much harm
_PIECES = 256
_REACH = 10  # how far an uncertain interval may lie, in widths of all the certain ones
_SHOWS = 2.0  # the deviations by which a count in a tail must stand out
_HEAVINESS = 0.2  # the shape of a tail's Pareto distribution
_TAIL_KNOTS = np.arange(9) / 2  # how far a tail goes on, in its own scale


class Count(NamedTuple):
    """One noisy count or an array of them, and the deviation of the noise."""

    count: Any
    deviation: float


def pooled(counts: Sequence[Count]) -> Count:
    """The best mean of several noisy counts of the same rows."""
    weights = np.array([each.deviation for each in counts]) ** -2.0
    total = sum(weight * each.count for weight, each in zip(weights, counts, strict=True))
    return Count(total / weights.sum(), weights.sum() ** -0.5)


class Spread(NamedTuple):
    """The count of rows between each two edges."""

    edges: np.ndarray
    counts: np.ndarray

    @property
    def borders(self) -> np.ndarray:
        """The edges at which rows begin or end."""
        return self.edges[np.diff(self.counts > 0, prepend=False, append=False)]

    def trimmed(self) -> "Spread":
        """The same, without the empty intervals at either end."""
        first, last = np.flatnonzero(self.counts)[[0, -1]]
        return Spread(self.edges[first : last + 2], self.counts[first : last + 1])

    def heaviest_run(self) -> "Spread":
        """Only the run of occupied intervals that holds most rows."""
        runs = np.cumsum(self.counts == 0)
        is_heaviest = runs == np.bincount(runs, self.counts).argmax()
        return Spread(self.edges, self.counts * is_heaviest).trimmed()

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """The values below which these shares of the rows lie."""
        return np.interp(shares * self.counts.sum(), np.append(0, self.counts.cumsum()), self.edges)

    def finer_edges(self, shares: np.ndarray, step: float) -> np.ndarray:
        """Edges at these quantiles and around every gap, halfway between multiples of `step`."""
        return between_steps(np.append(self.borders, self.quantiles(shares)), step)


def between_steps(edges: np.ndarray, step: float) -> np.ndarray:
    """Distinct edges that part the multiples of `step` as `edges` do."""
    return np.unique((np.ceil(edges / step - 1e-6) - 0.5) * step if step else edges)


def occupied(counts: np.ndarray, deviation: float) -> np.ndarray:
    """Noisy counts of intervals, with zero for those that may well be empty."""
    if not len(counts):
        return counts
    threshold = -ndtri(0.002 / len(counts)) * deviation
    threes = np.convolve(counts, np.ones(3))[1:-1] / np.sqrt(3)
    is_sure = (counts > threshold) | ((threes > threshold) & (counts > deviation))
    for _ in range(8):
        is_sure |= (np.convolve(is_sure, np.ones(3))[1:-1] > 0) & (counts > 1.5 * deviation)
    return np.where(is_sure, counts, 0)


def _tail(edges: np.ndarray, counts: np.ndarray, last: int, deviation: float) -> Spread:
    """What lies above the edge at `last`. Each count is of the rows just above one edge."""
    kept_edges, kept = list(edges[: last + 1]), list(counts[:last])
    # Thin intervals may show together what none shows alone.
    end = last + 1
    while end < min(len(edges), last + 5):
        total = counts[last:end].sum()
        if counts[end - 1] > 0 and total > _SHOWS * deviation * np.sqrt(end - last):
            kept_edges, kept, last = [*kept_edges, edges[end]], [*kept, total], end
        end += 1
    found = Spread(np.array(kept_edges), np.array(kept))
    if len(kept) < 3 or kept[-2] < deviation:
        return found
    # Further out, the counts are mostly noise, so the last two intervals' decay is the guide.
    inner, outer = np.diff(kept_edges[-3:])
    expected = kept[-1] * min((1 + kept[-2] / kept[-1]) ** (-outer / inner), 0.5)
    beyond = counts[last : last + 2]
    trust = expected**2 / (expected**2 + len(beyond) * deviation**2)
    count = (
        beyond.sum()
        if beyond.sum() > 4 * deviation
        else expected + trust * (beyond.sum() - expected)
    )
    if count <= 0:
        return found
    scale = outer * min(1 / np.log1p(kept[-1] / count), 3)
    further = kept_edges[-1] + scale * np.expm1(_HEAVINESS * _TAIL_KNOTS[1:]) / _HEAVINESS
    return Spread(
        np.append(kept_edges, further), np.append(kept, -count * np.diff(np.exp(-_TAIL_KNOTS)))
    )


def with_tails(edges: np.ndarray, counts: np.ndarray, deviation: float) -> Spread | None:
    """The spread that noisy counts show. `counts` has one more at each end, beyond the edges."""
    inner, widths = counts[1:-1], np.diff(edges)
    if not len(inner) or max(inner.max(), inner.sum() / np.sqrt(len(inner))) < CERTAIN * deviation:
        return None
    # A few false rows far from the others would spoil the column's mean.
    is_certain = inner >= min(CERTAIN * deviation, inner.max())
    low, high = edges[:-1][is_certain][0], edges[1:][is_certain][-1]
    reach = _REACH * widths[is_certain].sum()
    is_far = (edges[1:] > high + reach) | (edges[:-1] < low - reach) | (widths > reach)
    counts = np.where(np.pad(is_far & ~is_certain, 1), 0, counts)
    sure = np.flatnonzero(is_certain | (counts[1:-1] > 2.5 * deviation))
    first, last = int(sure[0]), int(sure[-1]) + 1
    core = last - first
    upper = _tail(edges[first:], counts[first + 1 :], core, deviation)
    lower = _tail(-edges[last::-1], counts[last::-1], core, deviation)
    inner = np.where(upper.counts[:core] > deviation, upper.counts[:core], 0)
    return Spread(
        np.append(-lower.edges[:core:-1], upper.edges),
        np.concatenate([lower.counts[core:][::-1], inner, upper.counts[core:]]),
    )


def cut_pieces(
    spread: Spread, exact: np.ndarray, step: float, bounds: tuple[float, float]
) -> Pieces:
    """`spread` in fine pieces, which leave out the `exact` values and all beyond the bounds.

    Within an interval the log-odds of lying below a value rise evenly, so a wide interval at
    either end thins out as a tail does.
    """
    edges, counts = spread
    parts = max(_PIECES // len(counts), 2)
    cuts = np.interp(np.arange(parts * len(counts) + 1) / parts, np.arange(len(edges)), edges)
    limits = bounds[0] - step / 2, bounds[1] + step / 2
    cuts = between_steps(
        np.concatenate([cuts, exact, exact + step]).clip(edges[0], edges[-1]), step
    )
    cuts = np.unique(cuts.clip(*limits))
    margin = 0.1 * min(counts[0], counts[-1]) + 1e-9 * counts.sum()
    below = (margin + np.append(0, counts.cumsum())) / (counts.sum() + 2 * margin)
    masses = np.diff(expit(np.interp(cuts, edges, logit(below))))
    lower, upper = cuts[:-1], cuts[1:]
    if step:
        masses[np.searchsorted(exact, lower) < np.searchsorted(exact, upper)] = 0
    # Each interval keeps its count, whatever was left out of it.
    owners = (np.searchsorted(edges, (lower + upper) / 2) - 1).clip(0, len(counts) - 1)
    totals = np.bincount(owners, masses, len(counts))
    masses *= (counts / totals.clip(1e-300))[owners] * (totals > 0)[owners]
    return Pieces(lower[masses > 0], upper[masses > 0], masses[masses > 0])
