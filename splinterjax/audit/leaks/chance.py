"""Scores beside what chance gives, by shuffling which estimate or label goes with which row."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from splinterjax.audit.inputs import as_matrix
from splinterjax.audit.leaks.reconstruction import unit_rows
from splinterjax.core.arrays import as_host_array
from splinterjax.core.checks import require_count
from splinterjax.kernels.linalg.distances import shuffled_statistics
from splinterjax.stats.distance import correlation_from

LEVEL = 0.001
PERMUTATIONS = 1999
_FEW_CLASSES = 32


class PermutationTest(NamedTuple):
    """A score beside its values when the rows are shuffled.

    Attributes:
        score: The score with the rows in their own order.
        chance: Its mean over the shuffles.
        p_value: The share of the orders that score as high.
        conclusive: False if the rows or shuffles were too few for any score to count as broken.
    """

    score: float
    chance: float
    p_value: float
    conclusive: bool = True

    @property
    def broken(self) -> bool:
        """Whether chance would score this high at most once in a thousand times."""
        if not self.conclusive:
            raise ValueError(
                f"This test could not have reached a p-value of {LEVEL}, whatever leaked. It needs "
                "999 `permutations`, and rows or labels with 1,000 distinct orders."
            )
        return self.p_value <= LEVEL


def _log_factorials(*counts: int) -> float:
    return sum(math.lgamma(count + 1) for count in counts)


def _against(scores: np.ndarray, rounding: float, log_orders: float) -> PermutationTest:
    """The first score against the rest, given the log of the number of orders that differ."""
    # A tie that rounding has broken is still a tie.
    as_high = int(np.sum(scores >= scores[0] - rounding))
    conclusive = 1 / len(scores) <= LEVEL and math.exp(-log_orders) <= LEVEL
    found = float(scores[0]), float(scores[1:].mean())
    return PermutationTest(*found, as_high / len(scores), conclusive)


def _orders(count: int, permutations: int, seed: int) -> np.ndarray:
    """The given order, then the shuffles."""
    shuffles = require_count(permutations, "permutations")
    orders = np.tile(np.arange(count, dtype=np.int32), (1 + shuffles, 1))
    np.random.default_rng(seed).permuted(orders[1:], axis=1, out=orders[1:])
    return orders


def pairing_test(
    agreement: ArrayLike, *, permutations: int = PERMUTATIONS, seed: int = 0
) -> PermutationTest:
    """Test a table of how well estimate i agrees with truth j. The score is its diagonal's mean.

    Rows that all look alike give a high score to any estimate, and so a high chance level too.
    """
    table = as_matrix(agreement, "agreement")
    if not (count := len(table)) == table.shape[1] > 1:
        raise ValueError(f"`agreement` must be square, with two rows or more, not {table.shape}.")
    scores = table[np.arange(count), _orders(count, permutations, seed)].mean(axis=1)
    return _against(scores, 1e-14 * np.abs(table).max(), _log_factorials(count))


def cosine_test(estimates: ArrayLike, truths: ArrayLike, **options: Any) -> PermutationTest:
    """`pairing_test` on the size of the cosine between estimates and truths of any one shape.

    >>> truths = np.random.default_rng(0).standard_normal((20, 50))
    >>> cosine_test(-3 * truths, truths).broken, cosine_test(truths[::-1], truths).broken
    (True, False)
    """
    if np.shape(estimates) != np.shape(truths):
        raise ValueError(
            f"`estimates` is {np.shape(estimates)}, but `truths` is {np.shape(truths)}."
        )
    first, second = unit_rows(_flat(estimates, "estimates")), unit_rows(_flat(truths, "truths"))
    return pairing_test(np.abs(first @ second.T), **options)


def _flat(values: ArrayLike, name: str) -> np.ndarray:
    array = as_host_array(values, name)
    return as_matrix(array.reshape(*array.shape[:1], math.prod(array.shape[1:])), name)


def _near_origin(rows: np.ndarray) -> np.ndarray:
    """Distance correlation ignores an offset and a scale, but float32 would not."""
    offsets = rows - np.median(rows, axis=0)
    return offsets / (np.abs(offsets).max() or 1)


def label_test(
    rows: ArrayLike, labels: ArrayLike, *, permutations: int = PERMUTATIONS, seed: int = 0
) -> PermutationTest:
    """Test whether rows depend on their labels, by distance correlation.

    Its time is quadratic in the rows.

    Args:
        rows: Numbers of shape (n, ...).
        labels: One class for each row, of shape (n,), or floats of shape (n, ...).
        permutations: How many shuffles of the labels to compare with.
        seed: Seeds the shuffles.

    Returns:
        The correlation, and how it compares with chance.

    >>> rows = np.random.default_rng(0).standard_normal((64, 2))
    >>> label_test(rows, rows[:, 0] > 0).broken
    True
    """
    values, marks = _flat(rows, "rows"), as_host_array(labels, "labels")
    classes = marks.dtype.kind != "f"
    if marks.shape[:1] != values.shape[:1] or (classes and marks.size != len(values)):
        raise ValueError(
            f"`rows` is {values.shape} and `labels` {marks.shape}; they must pair up, with one "
            "class or some floats to a row."
        )
    marks = marks.reshape(-1) if classes else _flat(marks, "labels")
    _, codes, sizes = np.unique(
        marks, return_inverse=True, return_counts=True, axis=None if classes else 0
    )
    log_orders = _log_factorials(len(values)) - _log_factorials(*sizes)
    if classes:
        if len(sizes) > max(len(values) / 2, _FEW_CLASSES):
            raise ValueError(
                f"`labels` name {len(sizes)} classes in {len(values)} rows. Pass numbers as floats."
            )
        # Classes of one size can also trade places.
        log_orders -= _log_factorials(*np.bincount(sizes))
    marks = np.eye(len(sizes))[codes] if classes else _near_origin(marks)
    orders = _orders(len(values), permutations, seed)
    scores = np.asarray(
        shuffled_statistics(correlation_from, _near_origin(values), marks, orders, classes)
    )
    return _against(scores, 1e-6 * scores[0], log_orders)
