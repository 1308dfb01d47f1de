"""Mixture formulas in NumPy float64, for the baselines and for judging every method."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

EM_WEIGHT = 100.0
WORST = 1e30  # the objective of a decoy that is no mixture
_COUPLING_ROUNDS = 24  # as in `kl_coupled`
_BLOCK_ROWS = 1024  # whose offsets from every mean stay in the cache


class Mixture64(NamedTuple):
    """A mixture with full covariances, in arrays that may be changed in place."""

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray


def to_numpy(mixture: Any) -> Mixture64:
    """A copy of the mixture in float64, with full covariances."""
    f = Mixture64(*(np.array(getattr(mixture, name), np.float64) for name in Mixture64._fields))
    if f.covariances.ndim > f.means.ndim:
        return f
    return f._replace(covariances=f.covariances[..., None] * np.eye(f.means.shape[-1]))


def log_sum(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """log Σ weights·exp(terms), along the last axis."""
    with np.errstate(divide="ignore"):
        terms = terms + np.log(weights)
    peak = terms.max(axis=-1, keepdims=True)
    return np.log(np.exp(terms - peak).sum(axis=-1)) + peak[..., 0]


def _whitened_blocks(f: Mixture64, x: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows whitened by each component, as (k, dim, rows), and each weighted log density."""
    (count, dim), factors = f.means.shape, np.linalg.cholesky(f.covariances)
    whiteners, logdets = np.linalg.inv(factors), np.log(np.diagonal(factors, 0, 1, 2)).sum(axis=1)
    with np.errstate(divide="ignore"):
        constants = np.log(f.weights) - logdets - dim * np.log(2 * np.pi) / 2
    shifts = whiteners @ f.means[..., None]
    for start in range(0, len(x), _BLOCK_ROWS):
        block = whiteners.reshape(-1, dim) @ x[start : start + _BLOCK_ROWS].T
        whitened = block.reshape(count, dim, -1)
        whitened -= shifts
        yield whitened, constants[:, None] - np.einsum("kin,kin->kn", whitened, whitened) / 2


def _normalised(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log density, and each component's share of it."""
    peaks = terms.max(axis=0)
    shares = np.exp(np.maximum(terms - peaks, -200))  # subnormal numbers would be slow
    totals = shares.sum(axis=0)
    return np.log(totals) + peaks, shares / totals


def log_prob(f: Mixture64, x: np.ndarray) -> np.ndarray:
    """The log density at each row."""
    return np.concatenate([_normalised(terms)[0] for _, terms in _whitened_blocks(f, x)])


def responsibilities(f: Mixture64, x: np.ndarray) -> np.ndarray:
    """Each component's share of each row."""
    return np.hstack([_normalised(terms)[1] for _, terms in _whitened_blocks(f, x)]).T


def expectation(f: Mixture64, x: np.ndarray) -> tuple[float, Mixture64]:
    """The rows' mean log density, and the moments of each component's share of them."""
    total, counts, sums, squares = 0.0, *map(np.zeros_like, f)
    for whitened, terms in _whitened_blocks(f, x):
        densities, shares = _normalised(terms)
        weighted = whitened * shares[:, None]
        total, counts = total + densities.sum(), counts + shares.sum(axis=1)
        sums, squares = sums + weighted.sum(axis=2), squares + weighted @ whitened.mT
    factors, centres = np.linalg.cholesky(f.covariances), (sums / counts[:, None])[..., None]
    spreads = squares / counts[:, None, None] - centres * centres.mT + 1e-9 * np.eye(x.shape[1])
    means = f.means + (factors @ centres)[..., 0]
    return total / len(x), Mixture64(counts / len(x), means, factors @ spreads @ factors.mT)


def sample(f: Mixture64, rng: np.random.Generator, n: int) -> np.ndarray:
    """`n` draws, in the order of their components."""
    counts = rng.multinomial(n, f.weights / f.weights.sum())
    parts = zip(counts, f.means, np.linalg.cholesky(f.covariances), strict=True)
    return np.vstack([m + rng.standard_normal((c, len(m))) @ factor.T for c, m, factor in parts])


def _shortfalls(f: Mixture64, g: Mixture64, rng: np.random.Generator, draws: int) -> np.ndarray:
    x = sample(f, rng, draws)
    return 1 - np.exp(np.minimum(log_prob(g, x) - log_prob(f, x), 0))


def total_variation(
    f: Mixture64, g: Mixture64, rng: np.random.Generator, draws: int = 50_000
) -> float:
    """An estimate from draws of f."""
    return float(_shortfalls(f, g, rng, draws).mean())


def bound_from_draws(f: Mixture64, g: Mixture64, rng: np.random.Generator, draws: int) -> float:
    """The library's certificate: a bound on total variation that fails once in a million."""
    stakes = np.geomspace(0.01, 0.98, 8)
    growth = np.log1p(-stakes[:, None] * _shortfalls(f, g, rng, draws)).mean(axis=1)
    return float(np.min(-np.expm1(growth - np.log(len(stakes) / 1e-6) / draws) / stakes))


def kl_table(f: Mixture64, g: Mixture64) -> np.ndarray:
    """KL(f_a‖g_b) for each pair of components."""
    precisions, offsets = np.linalg.inv(g.covariances), f.means - g.means[:, None]
    logdets = np.linalg.slogdet(g.covariances)[1] - np.linalg.slogdet(f.covariances)[1][:, None]
    squares = (offsets @ precisions * offsets).sum(axis=2).T
    traces = trace_table(f, g._replace(covariances=precisions))
    return (logdets + traces + squares - f.means.shape[1]) / 2


def coupling(f: Mixture64, g: Mixture64, kl: np.ndarray) -> tuple[float, list[np.ndarray]]:
    """Hershey and Olsen's bound on KL, and the shares that it finds in each round.

    Entry (a, b) of a round is the weight that f's component a passes to g's component b.
    """
    least = kl.min(axis=1, keepdims=True)
    u, v = f.weights[:, None], np.maximum(g.weights, 1e-100)
    closeness, shares, rounds = np.exp(least - kl) + 1e-100, u * v, []
    for _ in range(_COUPLING_ROUNDS + 1):
        shares = closeness * (v / shares.sum(axis=0)) * shares
        scales = u / shares.sum(axis=1, keepdims=True)
        shares *= scales
        rounds.append(shares)
    return float(np.sum(u * (least + np.log(scales)))), rounds


def overlap_table(f: Mixture64, g: Mixture64) -> np.ndarray:
    """log N(μ_a; μ_b, Σ_a + Σ_b) for each pair of components."""
    sums, offsets = f.covariances[:, None] + g.covariances, f.means[:, None] - g.means
    squares = (np.linalg.solve(sums, offsets[..., None])[..., 0] * offsets).sum(axis=-1)
    return -(np.linalg.slogdet(2 * np.pi * sums)[1] + squares) / 2


def trace_table(f: Mixture64, g: Mixture64, kind: str = "dcov") -> np.ndarray:
    """tr(Σ_a·Σ_b) for each pair of components, which "dcor" divides by both norms."""
    first, second = (m.covariances.reshape(len(m.means), -1) for m in (f, g))
    if kind == "dcor":
        first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (first, second))
    return first @ second.T


def gap(f: Mixture64, g: Mixture64, within: np.ndarray, across: np.ndarray) -> float:
    """How much closer f's components are to f than to g, by two tables of log closeness."""
    return f.weights @ (log_sum(within, f.weights) - log_sum(across, g.weights))
