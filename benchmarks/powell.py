"""The paper's CPU method: NumPy float64 and SciPy's Powell, one component at a time.

Each trainer is a generator of decoys, one per call of Powell. Only the moving component's table
entries are recomputed, so that the baseline is a fair one.
"""

import itertools
import time
from functools import partial

import numpy as np
from scipy.optimize import minimize

from benchmarks import reference
from benchmarks.reference import Moments, gap, kl_table, overlap_table, trace_table

PAPER_OPTIONS = {"ftol": 1e-3, "xtol": 1e-3, "maxfev": 4000}
EM_WEIGHT = 100


def _powell(function, start):
    def guarded(x):
        try:
            return np.nan_to_num(function(x), nan=1e30, posinf=1e30, neginf=1e30)
        except np.linalg.LinAlgError:
            return 1e30

    with np.errstate(all="ignore"):
        best = minimize(guarded, start, method="Powell", options=PAPER_OPTIONS).x
    function(best)  # leaves the tables at the best point
    return best


def _one(mixture, b):
    return Moments(*(leaf[b : b + 1] for leaf in mixture))


def default_objective(target, start):
    """D_avg both ways, with `fit_decoy`'s kind of parameters."""
    split, dim = target.means.shape
    both = Moments(*map(np.concatenate, zip(target, start, strict=True)))
    decoy = Moments(*(leaf[split:] for leaf in both))
    kl, overlap = kl_table(both, both), overlap_table(both, both)
    logits, factors = np.log(start.weights), np.linalg.cholesky(start.covariances)
    below, f, g = np.tril_indices(dim, -1), slice(split), slice(split, None)

    def objective(b, x):
        change = np.diag(np.exp(x[1 + dim : 1 + 2 * dim]))
        change[below] = x[1 + 2 * dim :] / np.sqrt(dim)
        factor, logits[b] = factors[b] @ change, np.log(start.weights[b]) + x[0]
        decoy.weights[:] = np.exp(logits) / np.exp(logits).sum()
        decoy.means[b] = start.means[b] + factors[b] @ x[1 : 1 + dim]
        decoy.covariances[b] = factor @ factor.T
        moving, at = _one(decoy, b), split + b
        kl[at], kl[:, at] = kl_table(moving, both)[0], kl_table(both, moving)[:, 0]
        overlap[at] = overlap[:, at] = overlap_table(moving, both)[0]
        return sum(
            gap(target, decoy, t[f, f], t[f, g]) + gap(decoy, target, t[g, g], t[g, f])
            for t in (-kl, overlap)
        ) / 2  # fmt: skip

    parameters = np.zeros((len(logits), 1 + dim + dim * (dim + 1) // 2))
    for b in itertools.cycle(range(len(logits))):
        parameters[b] = _powell(partial(objective, b), parameters[b])
        yield decoy


def modified_em(target, start, samples, rows):
    """§6.3: EM's weights, then Powell on each mean and on each sample matrix."""
    decoy, samples = Moments(*map(np.copy, start)), np.array(samples, np.float64)
    tables = [trace_table(target, decoy, "dcor"), overlap_table(target, decoy)]
    own = [trace_table(target, target, "dcor"), overlap_table(target, target)]

    def objective(b, centre, spread, mean, matrix):
        decoy.means[b], samples[b] = mean, matrix.reshape(samples[b].shape)
        covariance = decoy.covariances[b] = np.atleast_2d(np.cov(samples[b].T))
        tables[0][:, b] = trace_table(target, _one(decoy, b), "dcor")[:, 0]
        tables[1][:, b] = overlap_table(target, _one(decoy, b))[:, 0]
        second = spread + np.outer(centre - mean, centre - mean)
        loss = np.linalg.slogdet(covariance)[1] + np.trace(np.linalg.solve(covariance, second))
        surrogate = sum(gap(target, decoy, *pair) for pair in zip(own, tables, strict=True))
        return (surrogate + EM_WEIGHT * decoy.weights[b] * loss) / 2

    while True:
        terms = np.stack([reference.log_prob(_one(decoy, b), rows) for b in range(len(samples))])
        shares = np.exp(terms - reference.log_prob(decoy, rows)) + 1e-300
        decoy.weights[:] = shares.mean(axis=1)
        for b, share in enumerate(shares):
            centre = np.average(rows, axis=0, weights=share)
            of_both = partial(objective, b, centre, np.cov(rows.T, aweights=share, ddof=0))
            mean = _powell(partial(of_both, matrix=samples[b].copy()), decoy.means[b].copy())
            _powell(partial(of_both, mean), samples[b].flatten())
            yield decoy


def distance(target, decoy):
    """The float64 estimate of total variation by which every method is judged."""
    return reference.total_variation(target, decoy, np.random.default_rng(0), 20_000)


def run(trainer, target, tau, seconds):
    """The least distance that `trainer` reaches, and when. Judging is off the clock."""
    elapsed, best = 0.0, (np.inf, 0.0)
    while elapsed < seconds and best[0] > tau:
        start = time.perf_counter()
        decoy = next(trainer)
        elapsed += time.perf_counter() - start
        best = min(best, (distance(target, decoy), elapsed))
    return best
