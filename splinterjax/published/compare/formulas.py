"""Mixture formulas in NumPy float64, which the paper's method minimises and the judge uses."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular


class Moments(NamedTuple):
    """A mixture with full covariances, in arrays that may be changed in place."""

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray


def to_numpy(mixture: Any) -> Moments:
    """A copy of the mixture in float64, with full covariances."""
    f = Moments(*(np.array(getattr(mixture, name), np.float64) for name in Moments._fields))
    if f.covariances.ndim > f.means.ndim:
        return f
    return f._replace(covariances=f.covariances[..., None] * np.eye(f.means.shape[-1]))


def _log_sum(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        terms = terms + np.log(weights)
    peak = terms.max(axis=-1, keepdims=True)
    return np.log(np.exp(terms - peak).sum(axis=-1)) + peak[..., 0]


def _log_terms(f: Moments, x: np.ndarray) -> np.ndarray:
    terms = []
    for mean, factor in zip(f.means, np.linalg.cholesky(f.covariances), strict=True):
        whitened = solve_triangular(factor, (x - mean).T, lower=True)
        log_scale = np.log(np.diag(factor)).sum() + len(mean) * np.log(2 * np.pi) / 2
        terms.append(-(whitened**2).sum(axis=0) / 2 - log_scale)
    return np.stack(terms, axis=-1)


def log_prob(f: Moments, x: np.ndarray) -> np.ndarray:
    """The log density at each row."""
    return _log_sum(_log_terms(f, x), f.weights)


def responsibilities(f: Moments, x: np.ndarray) -> np.ndarray:
    """Each component's share of each row."""
    terms = _log_terms(f, x)
    return np.exp(terms + np.log(f.weights) - _log_sum(terms, f.weights)[:, None])


def sample(f: Moments, rng: np.random.Generator, n: int) -> np.ndarray:
    """`n` draws, in the order of their components."""
    counts = rng.multinomial(n, f.weights / f.weights.sum())
    parts = zip(counts, f.means, np.linalg.cholesky(f.covariances), strict=True)
    return np.vstack([m + rng.standard_normal((c, len(m))) @ factor.T for c, m, factor in parts])


def total_variation(f: Moments, g: Moments, rng: np.random.Generator, draws: int = 50_000) -> float:
    """An estimate from draws of f."""
    x = sample(f, rng, draws)
    return float(np.mean(1 - np.exp(np.minimum(log_prob(g, x) - log_prob(f, x), 0))))


def kl_table(f: Moments, g: Moments) -> np.ndarray:
    """KL(f_a‖g_b) for each pair of components."""
    precisions, offsets = np.linalg.inv(g.covariances), f.means[:, None] - g.means
    logdets = np.linalg.slogdet(g.covariances)[1] - np.linalg.slogdet(f.covariances)[1][:, None]
    traces = np.einsum("aij,bij->ab", f.covariances, precisions)
    squares = np.einsum("abi,bij,abj->ab", offsets, precisions, offsets)
    return (logdets + traces + squares - f.means.shape[1]) / 2


def overlap_table(f: Moments, g: Moments) -> np.ndarray:
    """log N(μ_a; μ_b, Σ_a + Σ_b) for each pair of components."""
    sums, offsets = f.covariances[:, None] + g.covariances, f.means[:, None] - g.means
    squares = (np.linalg.solve(sums, offsets[..., None])[..., 0] * offsets).sum(axis=-1)
    return -(np.linalg.slogdet(2 * np.pi * sums)[1] + squares) / 2


def trace_table(f: Moments, g: Moments, kind: str = "dcor") -> np.ndarray:
    """tr(Σ_a·Σ_b) for each pair of components, which "dcor" divides by both norms."""
    traces = np.einsum("aij,bij->ab", f.covariances, g.covariances)
    norms = [np.linalg.norm(m.covariances, axis=(1, 2)) for m in (f, g)]
    return traces if kind == "dcov" else traces / np.outer(*norms)


def gap(f: Moments, g: Moments, within: np.ndarray, across: np.ndarray) -> float:
    """How much closer f's components are to f than to g, by two tables of log closeness."""
    return f.weights @ (_log_sum(within, f.weights) - _log_sum(across, g.weights))
