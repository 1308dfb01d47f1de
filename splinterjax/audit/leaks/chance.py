"""Scores beside what chance gives, by shuffling which estimate or label goes with which row."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from splinterjax.audit.leaks.reconstruction import unit_rows
from splinterjax.core.arrays import as_real
from splinterjax.core.checks import raise_if, require_count
from splinterjax.stats.distance import distance_correlation

LEVEL = 0.001
PERMUTATIONS = 1999


class PermutationTest(NamedTuple):
    """A score, its mean over shuffles, and the chance that a shuffle scores as high."""

    score: float
    chance: float
    p_value: float

    @property
    def broken(self) -> bool:
        """Whether chance would score this high at most once in a thousand times."""
        return self.p_value <= LEVEL


def _against(score: float, null: np.ndarray) -> PermutationTest:
    # A tie that rounding has broken is still a tie.
    as_high = int(np.sum(null >= score - 1e-6 * abs(score)))
    return PermutationTest(float(score), float(null.mean()), (1 + as_high) / (1 + len(null)))


def _orders(count: int, permutations: int, seed: int) -> np.ndarray:
    start = np.tile(
        np.arange(count, dtype=np.int32), (require_count(permutations, "permutations"), 1)
    )
    return np.random.default_rng(seed).permuted(start, axis=1)


def pairing_test(
    agreement: ArrayLike, *, permutations: int = PERMUTATIONS, seed: int = 0
) -> PermutationTest:
    """Test a table of how well estimate i agrees with truth j. The score is its diagonal's mean.

    Rows that all look alike give a high score to any estimate, and so a high chance level too.
    """
    table = np.asarray(agreement, np.float64)
    if table.ndim != 2 or not table.shape[0] == table.shape[1] > 1 or not np.isfinite(table).all():
        raise ValueError(f"`agreement` must be a finite square table, not of shape {table.shape}.")
    orders = _orders(len(table), permutations, seed)
    return _against(np.diagonal(table).mean(), table[np.arange(len(table)), orders].mean(axis=1))


def cosine_test(estimates: ArrayLike, truths: ArrayLike, **options: Any) -> PermutationTest:
    """`pairing_test` on the size of the cosine between estimates and truths of any one shape.

    >>> truths = np.random.default_rng(0).standard_normal((20, 50))
    >>> cosine_test(-3 * truths, truths).broken, cosine_test(truths[::-1], truths).broken
    (True, False)
    """
    pair = [np.asarray(side, np.float64) for side in (estimates, truths)]
    if pair[0].shape != pair[1].shape:
        raise ValueError(f"`estimates` is {pair[0].shape}, but `truths` is {pair[1].shape}.")
    first, second = (unit_rows(side.reshape(len(side), -1)) for side in pair)
    return pairing_test(np.abs(first @ second.T), **options)


@jax.jit
def _correlations(rows: Array, labels: Array, orders: Array) -> Array:
    return lax.map(lambda order: distance_correlation(rows, labels[order]), orders)


def label_test(
    rows: ArrayLike, labels: ArrayLike, *, permutations: int = PERMUTATIONS, seed: int = 0
) -> PermutationTest:
    """The distance correlation of rows and their labels, against its permutation null.

    Float labels are taken as numbers, and any others as classes. Time is quadratic in the rows.

    >>> rows = np.random.default_rng(0).standard_normal((64, 2))
    >>> label_test(rows, rows[:, 0] > 0).broken
    True
    """
    values, marks = np.asarray(as_real(rows, "rows"), np.float64), np.asarray(labels)  # type: ignore[arg-type]
    if not values.ndim or marks.shape[:1] != values.shape[:1]:
        raise ValueError(f"`rows` is {values.shape} and `labels` {marks.shape}; they must pair up.")
    if marks.dtype.kind != "f":
        marks = marks.reshape(len(values), 1) == np.unique(marks)
    sides = [side.reshape(len(side), -1).astype(np.float64) for side in (values, marks)]
    for name, side in zip(("rows", "labels"), sides, strict=True):
        raise_if(~np.isfinite(side).all(axis=1), f"Row {{index}} of `{name}` is not finite.")
    orders = np.vstack([np.arange(len(values)), _orders(len(values), permutations, seed)])
    scores = np.asarray(_correlations(*(side - np.median(side, axis=0) for side in sides), orders))
    return _against(scores[0], scores[1:])
