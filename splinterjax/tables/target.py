"""The Gaussian target, which carries the tight relations between a table's continuous columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from splinterjax.tables.columns.column import Column

_SCORES = np.linspace(-6, 6, 121)
_KNOTS = np.array([-2.3, -1.2, 0, 1.2, 2.3])
_LARGEST_SHARE = 0.3  # of rows with one value, and of rows with a missing one
_THIN = 0.3  # the deviation below which bins blur a relation
_BLUR = 0.03  # about the variance that they add


class GaussianTarget(NamedTuple):
    """A Gaussian mixture over the scores of some columns.

    Attributes:
        places: The columns' positions in the table.
        scales: For each column, its values at evenly spaced scores from −6 to 6.
        weights: The components' weights.
        means: Their means.
        covariances: Their covariance matrices.
    """

    places: np.ndarray
    scales: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray


def continuous_places(columns: Sequence[Column]) -> list[int]:
    """The columns for which a Gaussian could stand in, and in which most rows miss nothing."""
    missing = {}
    for place, column in enumerate(columns):
        (lower, upper, counts), rows = column.pieces, column.bin_counts.sum()
        is_spread = counts[lower == upper].max(initial=0) < _LARGEST_SHARE * rows
        if column.is_ordered and column.value_bins >= 3 and is_spread:
            missing[place] = column.missing / rows
    fullest = sorted(missing, key=missing.__getitem__)
    return sorted(fullest[: np.searchsorted(np.cumsum(sorted(missing.values())), _LARGEST_SHARE)])


def scale_of(column: Column) -> np.ndarray:
    """The column's value at each score, on a scale that makes it roughly normal.

    The scale is smooth, so that it keeps a smooth relation between columns smooth.
    """
    lower, upper, counts = column.pieces
    below = ndtri((counts.cumsum() - counts / 2) / counts.sum())
    knots = np.interp(_KNOTS, below, (lower + upper) / 2)
    slopes = np.diff(knots).clip(1e-3 * np.ptp([lower[0], upper[-1]]) / len(_SCORES)) / np.diff(
        _KNOTS
    )
    slopes = np.exp(np.interp(_SCORES, (_KNOTS[1:] + _KNOTS[:-1]) / 2, np.log(slopes)))
    # Tails may be far heavier than a normal's.
    values = np.cumsum(slopes * np.cosh((abs(_SCORES) - _KNOTS[-1]).clip(0))) * (
        _SCORES[1] - _SCORES[0]
    )
    return values - values[len(values) // 2] + knots[len(knots) // 2]


def scores(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Each value's score on a column's scale. NaN stays NaN."""
    return np.interp(values, scale, _SCORES)


def draw_scores(generator: np.random.Generator, target: GaussianTarget, count: int) -> np.ndarray:
    """Draws of the target, with each component's exact share of them."""
    sizes = np.diff(np.rint(count * np.append(0, target.weights.cumsum()) / target.weights.sum()))
    factors = np.linalg.cholesky(target.covariances)
    return np.concatenate(
        [
            mean + generator.standard_normal((int(size), len(mean))) @ factor.T
            for size, mean, factor in zip(sizes, target.means, factors, strict=True)
        ]
    )


def tightened(target: GaussianTarget, values: np.ndarray) -> np.ndarray:
    """The `values` of the target's columns, exchanged between rows to restore tight relations.

    Bins blur a relation that is thinner than they are. So where the target is thin and the rows
    are thicker, their scores are drawn in, and each column's values go to the rows in that order.
    """
    variances, turns = np.linalg.eigh(target.covariances)
    if variances.min() >= _THIN**2:
        return values
    whole = np.flatnonzero(~np.isnan(values).any(axis=0))
    points = np.stack(list(map(scores, values[:, whole], target.scales)), axis=1)
    components = list(zip(target.weights.clip(1e-30), target.means, variances, turns, strict=True))
    distances = [
        ((points - mean) @ turn) ** 2 @ (1 / (variance + _BLUR))
        + np.log(variance + _BLUR).sum()
        - 2 * np.log(weight)
        for weight, mean, variance, turn in components
    ]
    owners = np.argmin(distances, axis=0)
    for owner, (_, mean, variance, turn) in enumerate(components):
        offsets = (points[owners == owner] - mean) @ turn
        if len(offsets) > 30:
            kept = np.sqrt(variance / np.maximum((offsets**2).mean(axis=0), variance))
            points[owners == owner] = (
                mean + offsets * np.where(variance < _THIN**2, kept, 1) @ turn.T
            )
    values = values.copy()
    for column, moved in zip(values, points.T, strict=True):
        column[whole[moved.argsort()]] = np.sort(column[whole])
    return values
