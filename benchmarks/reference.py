"""The mixture formulas in NumPy float64: the CPU baseline, and the tests' reference."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import logsumexp, softmax


class Moments(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray


def to_numpy(mixture):
    """The mixture in float64, with full covariances."""
    f = Moments(*(np.array(getattr(mixture, name), np.float64) for name in Moments._fields))
    if f.covariances.ndim > f.means.ndim:
        return f
    return f._replace(covariances=f.covariances[..., None] * np.eye(f.means.shape[-1]))


def _log_sum(terms, weights):
    with np.errstate(divide="ignore"):
        terms = terms + np.log(weights)
    peak = terms.max(axis=-1, keepdims=True)
    return np.log(np.exp(terms - peak).sum(axis=-1)) + peak[..., 0]


def _log_terms(f, x):
    terms = []
    for mean, factor in zip(f.means, np.linalg.cholesky(f.covariances), strict=True):
        whitened = solve_triangular(factor, (x - mean).T, lower=True)
        log_scale = np.log(np.diag(factor)).sum() + len(mean) * np.log(2 * np.pi) / 2
        terms.append(-(whitened**2).sum(axis=0) / 2 - log_scale)
    return np.stack(terms, axis=-1)


def log_prob(f, x):
    return _log_sum(_log_terms(f, x), f.weights)


def responsibilities(f, x):
    return softmax(_log_terms(f, x) + np.log(f.weights), axis=1)


def sample(f, rng, n):
    counts = rng.multinomial(n, f.weights / f.weights.sum())
    parts = zip(counts, f.means, np.linalg.cholesky(f.covariances), strict=True)
    return np.vstack([m + rng.standard_normal((c, len(m))) @ factor.T for c, m, factor in parts])


def total_variation(f, g, rng, draws=50_000):
    x = sample(f, rng, draws)
    return float(np.mean(1 - np.exp(np.minimum(log_prob(g, x) - log_prob(f, x), 0))))


def kl_table(f, g):
    precisions, offsets = np.linalg.inv(g.covariances), f.means[:, None] - g.means
    logdets = np.linalg.slogdet(g.covariances)[1] - np.linalg.slogdet(f.covariances)[1][:, None]
    traces = np.einsum("aij,bij->ab", f.covariances, precisions)
    squares = np.einsum("abi,bij,abj->ab", offsets, precisions, offsets)
    return (logdets + traces + squares - f.means.shape[1]) / 2


def overlap_table(f, g):
    sums, offsets = f.covariances[:, None] + g.covariances, f.means[:, None] - g.means
    squares = (np.linalg.solve(sums, offsets[..., None])[..., 0] * offsets).sum(axis=-1)
    return -(np.linalg.slogdet(2 * np.pi * sums)[1] + squares) / 2


def trace_table(f, g, kind):
    traces = np.einsum("aij,bij->ab", f.covariances, g.covariances)
    norms = [np.linalg.norm(m.covariances, axis=(1, 2)) for m in (f, g)]
    return traces if kind == "dcov" else traces / np.outer(*norms)


def gap(f, g, within, across):
    return f.weights @ (_log_sum(within, f.weights) - _log_sum(across, g.weights))


def _entropy(f):
    return f.weights @ np.linalg.slogdet(2 * np.pi * np.e * f.covariances)[1] / 2


def kl_lower(f, g):
    return gap(f, g, -kl_table(f, f), overlap_table(f, g)) - _entropy(f)


def kl_upper(f, g):
    return gap(f, g, overlap_table(f, f), -kl_table(f, g)) + _entropy(f)


def kl_average(f, g):
    return (kl_lower(f, g) + kl_upper(f, g)) / 2


def kl_symmetric(f, g):
    return kl_average(f, g) + kl_average(g, f)


def kl_surrogate(f, g, kind="dcor"):
    closeness = gap(f, g, trace_table(f, f, kind), trace_table(f, g, kind))
    return (closeness + gap(f, g, overlap_table(f, f), overlap_table(f, g))) / 2


def kl_coupled(f, g, rounds=24):
    kl, log_u, log_v = kl_table(f, g), np.log(f.weights)[:, None], np.log(g.weights)
    log_phi = log_u + log_v
    for _ in range(rounds + 1):
        log_psi = log_v + log_phi - logsumexp(log_phi, axis=0)
        log_phi = log_u + log_psi - kl - logsumexp(log_psi - kl, axis=1, keepdims=True)
    return np.sum(np.exp(log_phi) * (kl + log_phi - log_psi))


def distance_statistics(x, y):
    """Distance covariance and correlation, from the whole N×N matrices."""

    def centred(rows):
        rows = np.asarray(rows, np.float64).reshape(len(rows), -1)
        table = np.sqrt(sum((column[:, None] - column) ** 2 for column in rows.T))
        return table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()

    a, b = centred(x), centred(y)
    covariance = np.sqrt(np.mean(a * b))
    return covariance, covariance / (np.mean(a * a) * np.mean(b * b)) ** 0.25
