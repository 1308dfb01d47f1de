"""The paper's CPU method: SciPy's Powell, on one component at a time.

A trainer yields its decoy after each component. It minimises a `Divergence`, which is told the
component that has moved, so that in NumPy it recomputes only that component's table entries.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.optimize import minimize

from splinterjax.published.compare.formulas import (
    Moments,
    gap,
    kl_table,
    overlap_table,
    responsibilities,
    to_numpy,
    trace_table,
)

Divergence = Callable[[Moments, int], float]

_PAPER_OPTIONS = {"ftol": 1e-3, "xtol": 1e-3, "maxfev": 4000}
_EM_WEIGHT = 100
_COUPLING_ROUNDS = 25
_TINY, _WORST = 1e-100, 1e30


def _one(mixture: Moments, b: int) -> Moments:
    return Moments(*(leaf[b : b + 1] for leaf in mixture))


def kl_coupled(target: Moments, start: Moments) -> Divergence:
    """Hershey and Olsen's upper bound."""
    kl, weights = kl_table(target, start), target.weights[:, None]

    def divergence(decoy: Moments, b: int) -> float:
        kl[:, b] = kl_table(target, _one(decoy, b))[:, 0]
        least = kl.min(axis=1, keepdims=True)
        closeness, coupling = np.exp(least - kl) + _TINY, weights * decoy.weights
        for _ in range(_COUPLING_ROUNDS):
            coupling *= closeness * (decoy.weights / coupling.sum(axis=0))
            scales = weights / coupling.sum(axis=1, keepdims=True)
            coupling *= scales
        return float(np.sum(weights * (least + np.log(scales))))

    return divergence


def kl_symmetric(target: Moments, start: Moments) -> Divergence:
    """D_avg both ways."""
    split = len(target.weights)
    both = Moments(*map(np.concatenate, zip(target, start, strict=True)))
    kl, overlap = kl_table(both, both), overlap_table(both, both)
    f, g = slice(split), slice(split, None)

    def divergence(decoy: Moments, b: int) -> float:
        moving, at = _one(decoy, b), split + b
        both.means[at], both.covariances[at] = decoy.means[b], decoy.covariances[b]
        kl[at], kl[:, at] = kl_table(moving, both)[0], kl_table(both, moving)[:, 0]
        overlap[at] = overlap[:, at] = overlap_table(moving, both)[0]
        forth = (gap(target, decoy, table[f, f], table[f, g]) for table in (-kl, overlap))
        back = (gap(decoy, target, table[g, g], table[g, f]) for table in (-kl, overlap))
        return (sum(forth) + sum(back)) / 2

    return divergence


def kl_surrogate(target: Moments, start: Moments) -> Divergence:
    """The paper's surrogate, with distance correlation."""
    kinds = trace_table, overlap_table
    tables = [(kind(target, target), kind(target, start)) for kind in kinds]

    def divergence(decoy: Moments, b: int) -> float:
        for kind, (_, across) in zip(kinds, tables, strict=True):
            across[:, b] = kind(target, _one(decoy, b))[:, 0]
        return sum(gap(target, decoy, *pair) for pair in tables) / 2

    return divergence


def _minimum(function: Callable[[np.ndarray], float], start: np.ndarray) -> np.ndarray:
    def guarded(x: np.ndarray) -> float:
        try:
            return value if np.isfinite(value := function(x)) else _WORST
        except np.linalg.LinAlgError:
            return _WORST

    with np.errstate(all="ignore"):
        best = minimize(guarded, start, method="Powell", options=_PAPER_OPTIONS).x
    function(best)  # leaves the decoy and the tables at the best point
    return best


def descend(divergence: Divergence, start: Moments) -> Iterator[Moments]:
    """Move each weight, mean and Cholesky factor, in `fit_decoy`'s kind of parameters."""
    decoy, (count, dim) = to_numpy(start), start.means.shape
    logits, factors = np.log(start.weights), np.linalg.cholesky(start.covariances)
    below = np.tril_indices(dim, -1)

    def objective(b: int, x: np.ndarray) -> float:
        change = np.diag(np.exp(x[1 + dim : 1 + 2 * dim]))
        change[below] = x[1 + 2 * dim :] / np.sqrt(dim)
        factor, logits[b] = factors[b] @ change, np.log(start.weights[b]) + x[0]
        decoy.weights[:] = np.exp(logits) / np.exp(logits).sum()
        decoy.means[b] = start.means[b] + factors[b] @ x[1 : 1 + dim]
        decoy.covariances[b] = factor @ factor.T
        return divergence(decoy, b)

    parameters = np.zeros((count, 1 + dim + dim * (dim + 1) // 2))
    for b in itertools.cycle(range(count)):
        parameters[b] = _minimum(partial(objective, b), parameters[b])
        yield decoy


def modified_em(
    divergence: Divergence, start: Moments, samples: np.ndarray, rows: np.ndarray
) -> Iterator[Moments]:
    """§6.3: take EM's weights, then move each mean and each matrix of samples."""
    decoy, samples = to_numpy(start), np.array(samples, np.float64)

    def objective(
        b: int, centre: np.ndarray, spread: np.ndarray, mean: np.ndarray, matrix: np.ndarray
    ) -> float:
        decoy.means[b], samples[b] = mean, matrix.reshape(samples[b].shape)
        covariance = decoy.covariances[b] = np.atleast_2d(np.cov(samples[b].T))
        second = spread + np.outer(centre - mean, centre - mean)
        loss = np.linalg.slogdet(covariance)[1] + np.trace(np.linalg.solve(covariance, second))
        return divergence(decoy, b) + _EM_WEIGHT * decoy.weights[b] * loss / 2

    while True:
        shares = responsibilities(decoy, rows).T + _TINY
        decoy.weights[:] = shares.mean(axis=1)
        for b, share in enumerate(shares):
            centre = np.average(rows, axis=0, weights=share)
            of_both = partial(objective, b, centre, np.cov(rows.T, aweights=share, ddof=0))
            mean = _minimum(partial(of_both, matrix=samples[b].copy()), decoy.means[b].copy())
            _minimum(partial(of_both, mean), samples[b].flatten())
            yield decoy
