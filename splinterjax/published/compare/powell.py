"""The paper's CPU method: SciPy's Powell, on one component at a time.

A trainer shows its decoy to `visit` after each component, and goes on until that raises. It
minimises a `Divergence`, which is told the component that has moved, and recomputes only its terms.
"""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.optimize import minimize

from splinterjax.decoys.start import start_draws
from splinterjax.published.compare import formulas
from splinterjax.published.compare.baselines import Visit
from splinterjax.published.compare.formulas import Mixture64, gap, kl_table, overlap_table

Divergence = Callable[[Mixture64, int], float]

_PAPER_OPTIONS = {"ftol": 1e-3, "xtol": 1e-3, "maxfev": 4000}


def _one(mixture: Mixture64, b: int) -> Mixture64:
    return Mixture64(*(leaf[b : b + 1] for leaf in mixture))


def kl_coupled(target: Mixture64, start: Mixture64) -> Divergence:
    """Hershey and Olsen's upper bound."""
    kl = kl_table(target, start)

    def divergence(decoy: Mixture64, b: int) -> float:
        kl[:, b] = kl_table(target, _one(decoy, b))[:, 0]
        return formulas.coupling(target, decoy, kl)[0]

    return divergence


def kl_symmetric(target: Mixture64, start: Mixture64) -> Divergence:
    """D_avg both ways."""
    split = len(target.weights)
    both = Mixture64(*map(np.concatenate, zip(target, start, strict=True)))
    kl, overlap = kl_table(both, both), overlap_table(both, both)
    f, g = slice(split), slice(split, None)

    def divergence(decoy: Mixture64, b: int) -> float:
        moving, at = _one(decoy, b), split + b
        both.means[at], both.covariances[at] = decoy.means[b], decoy.covariances[b]
        kl[at], kl[:, at] = kl_table(moving, both)[0], kl_table(both, moving)[:, 0]
        overlap[at] = overlap[:, at] = overlap_table(moving, both)[0]
        forth = (gap(target, decoy, table[f, f], table[f, g]) for table in (-kl, overlap))
        back = (gap(decoy, target, table[g, g], table[g, f]) for table in (-kl, overlap))
        return (sum(forth) + sum(back)) / 2

    return divergence


def kl_surrogate(target: Mixture64, start: Mixture64) -> Divergence:
    """The paper's surrogate, with DCov."""
    kinds = formulas.trace_table, overlap_table
    tables = [(kind(target, target), kind(target, start)) for kind in kinds]

    def divergence(decoy: Mixture64, b: int) -> float:
        for kind, (_, across) in zip(kinds, tables, strict=True):
            across[:, b] = kind(target, _one(decoy, b))[:, 0]
        return sum(gap(target, decoy, *pair) for pair in tables) / 2

    return divergence


def _minimum(function: Callable[[np.ndarray], float], start: np.ndarray) -> np.ndarray:
    def guarded(x: np.ndarray) -> float:
        try:
            return value if np.isfinite(value := function(x)) else formulas.WORST
        except np.linalg.LinAlgError:
            return formulas.WORST

    with np.errstate(all="ignore"):
        best = minimize(guarded, start, method="Powell", options=_PAPER_OPTIONS).x
    function(best)  # leaves the decoy and the tables at the best point
    return best


def by_component(divergence: Divergence, start: Mixture64, visit: Visit) -> None:
    """Move each weight, mean and Cholesky factor, in `fit_decoy`'s kind of parameters."""
    decoy, (count, dim) = formulas.to_numpy(start), start.means.shape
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
        visit(decoy)


def modified_em(divergence: Divergence, rows: np.ndarray, start: Mixture64, visit: Visit) -> None:
    """§6.3: take EM's weights, then move each mean and each matrix of samples."""
    decoy, dim = formulas.to_numpy(start), rows.shape[1]
    noise = np.random.default_rng(0).standard_normal((start_draws(dim), dim))
    white = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.sqrt(len(noise) - 1)
    samples = white @ np.linalg.cholesky(start.covariances).mT

    def objective(
        b: int, centre: np.ndarray, spread: np.ndarray, mean: np.ndarray, matrix: np.ndarray
    ) -> float:
        decoy.means[b], samples[b] = mean, matrix.reshape(samples[b].shape)
        covariance = decoy.covariances[b] = np.atleast_2d(np.cov(samples[b].T))
        second = spread + np.outer(centre - mean, centre - mean)
        loss = np.linalg.slogdet(covariance)[1] + np.trace(np.linalg.solve(covariance, second))
        return divergence(decoy, b) + formulas.EM_WEIGHT * decoy.weights[b] * loss / 2

    while True:
        decoy.weights[:], centres, spreads = formulas.expectation(decoy, rows)[1]
        for b, (centre, spread) in enumerate(zip(centres, spreads, strict=True)):
            of_both = partial(objective, b, centre, spread)
            mean = _minimum(partial(of_both, matrix=samples[b].copy()), decoy.means[b].copy())
            _minimum(partial(of_both, mean), samples[b].flatten())
            visit(decoy)
