"""Where a table's decoy starts: at each column's histogram, and at the Gaussian target."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from splinterjax.tables.columns.column import Column, bin_spans
from splinterjax.tables.target import GaussianTarget, draw_scores

_WIDTH = 0.5  # of a bump, in deviations of its column's scores
_FLOOR = 0.02  # the share of a bump that is spread over the whole column
_LEANING = 1.5  # the scale of the Gumbel noise on the logits of other columns
_BALANCING_ROUNDS = 8


def _bumps(column: Column, drawn: np.ndarray) -> np.ndarray:
    """For each draw of the column's score, probabilities that peak around it."""
    shares = column.bin_counts / column.bin_counts.sum()
    values = shares[: column.value_bins]
    # Going by rank gives the bumps together the column's own histogram.
    centres = ndtri((drawn.argsort().argsort() + 0.5) / len(drawn)) * np.sqrt(1 - _WIDTH**2)
    edges = ndtri((np.append(0, values.cumsum()) / values.sum()).clip(0, 1))
    bumps = np.repeat(shares[:, None], len(drawn), axis=1)
    bumps[: len(values)] *= _FLOOR
    below = ndtr((edges[:, None] - centres) / _WIDTH)
    bumps[: len(values)] += (1 - _FLOOR) * values.sum() * np.diff(below, axis=0)
    return bumps


def _leanings(generator: np.random.Generator, column: Column, components: int) -> np.ndarray:
    """Probabilities that each lean towards some random bins, but add up to the histogram.

    Components that start alike end as a few clusters, which tie columns together in ways that no
    table asked for.
    """
    shares = (column.bin_counts / column.bin_counts.sum()).astype(np.float32)[:, None]
    waits = generator.standard_exponential((len(shares), components), np.float32).clip(3e-4)
    odds = shares * waits**-_LEANING
    for _ in range(_BALANCING_ROUNDS):
        odds /= odds.sum(axis=0)
        odds *= shares / odds.mean(axis=1, keepdims=True)
    return odds / odds.sum(axis=0)


def starting_logits(
    generator: np.random.Generator,
    columns: Sequence[Column],
    target: GaussianTarget | None,
    shape: tuple[int, int],
) -> np.ndarray:
    """Logits of shape (bins, components). Bins past the last column's are padding."""
    logits, components = np.zeros(shape, np.float32), shape[1]
    draws = {}
    if target is not None:
        draws = dict(zip(target.places, draw_scores(generator, target, components).T, strict=True))
    for place, (column, span) in enumerate(zip(columns, bin_spans(columns), strict=True)):
        if place in draws:
            logits[span] = np.log(_bumps(column, draws[place]))
        else:
            logits[span] = np.log(_leanings(generator, column, components).clip(1e-12))
    return logits
