"""The objectives with their exact gradients in NumPy, as a careful user would derive them."""

from collections.abc import Callable

import numpy as np

from splinterjax.published.compare import formulas
from splinterjax.published.compare.formulas import (
    Mixture64,
    kl_table,
    overlap_table,
    trace_table,
)

# The value for a decoy, and its slopes in the log weights, the means and the covariances.
WithGradient = Callable[[Mixture64], tuple[float, Mixture64]]
Slopes = tuple[np.ndarray, np.ndarray]


def _kl_in_second(f: Mixture64, g: Mixture64, pull: np.ndarray) -> Slopes:
    """The slopes of Σ pull_ab·KL(f_a‖g_b) in g's means and covariances."""
    precisions, offsets = np.linalg.inv(g.covariances), f.means - g.means[:, None]
    weighted = pull.T[..., None] * offsets
    spreads = np.tensordot(pull.T, f.covariances, 1) + weighted.mT @ offsets
    totals = pull.sum(axis=0)[:, None, None]
    means = -(precisions @ weighted.sum(axis=1)[..., None])[..., 0]
    return means, (totals * precisions - precisions @ spreads @ precisions) / 2


def _kl_in_first(g: Mixture64, f: Mixture64, pull: np.ndarray) -> Slopes:
    """The slopes of Σ pull_ba·KL(g_b‖f_a) in g's means and covariances."""
    precisions, offsets = np.linalg.inv(f.covariances), g.means - f.means[:, None]
    own = pull.sum(axis=1)[:, None, None] * np.linalg.inv(g.covariances)
    means = (pull.T[..., None] * offsets @ precisions).sum(axis=0)
    return means, (np.tensordot(pull, precisions, 1) - own) / 2


def _overlap_in_second(f: Mixture64, g: Mixture64, pull: np.ndarray) -> Slopes:
    """The slopes of Σ pull_ab·log N(μ_a; μ_b, Σ_a + Σ_b) in g's means and covariances."""
    inverses = np.linalg.inv(f.covariances[:, None] + g.covariances)
    solved = inverses @ (f.means[:, None] - g.means)[..., None]
    covariances = np.einsum("ab,abij->bij", pull, solved * solved.mT - inverses) / 2
    return np.einsum("ab,abi->bi", pull, solved[..., 0]), covariances


def _closeness(f: Mixture64, g: Mixture64, *tables: np.ndarray) -> tuple[np.ndarray, ...]:
    """u_a·log Σ_b v_b·exp(table_ab) for each a, added over the tables, and each table's pull.

    A pull is the slope of the whole sum in that table's entries. u and v are the weights.
    """
    stacked = np.stack(tables)
    sums = formulas.log_sum(stacked, g.weights)
    shares = np.exp(stacked + np.log(g.weights) - sums[..., None])
    return f.weights * sums.sum(axis=0), *(f.weights[:, None] * shares)


def kl_coupled(f: Mixture64) -> WithGradient:
    """Hershey and Olsen's upper bound from the target f, differentiated back through each round."""

    def objective(g: Mixture64) -> tuple[float, Mixture64]:
        value, rounds = formulas.coupling(f, g, kl_table(f, g))
        # `slopes` is in the log shares. Each round scaled their rows, and the next their columns.
        slopes = -rounds.pop()
        total = slopes.copy()
        for shares in reversed(rounds):
            slopes -= shares * (slopes.sum(axis=0) / shares.sum(axis=0))
            slopes -= shares * (slopes.sum(axis=1) / f.weights)[:, None]
            total += slopes
        return value, Mixture64(total.sum(axis=0), *_kl_in_second(f, g, -total))

    return objective


def kl_symmetric(f: Mixture64) -> WithGradient:
    """D_avg both ways, between the target f and a decoy."""
    constant = _closeness(f, f, -kl_table(f, f), overlap_table(f, f))[0].sum()

    def objective(g: Mixture64) -> tuple[float, Mixture64]:
        overlaps = overlap_table(f, g)
        forth, kl_fg, overlap_fg = _closeness(f, g, -kl_table(f, g), overlaps)
        back, kl_gf, overlap_gf = _closeness(g, f, -kl_table(g, f), overlaps.T)
        within, kl_gg, overlap_gg = _closeness(g, g, -kl_table(g, g), overlap_table(g, g))
        value = constant - forth.sum() - back.sum() + within.sum()
        weights = (
            within - back + (kl_gg + overlap_gg).sum(axis=0) - (kl_fg + overlap_fg).sum(axis=0)
        )
        parts = (
            _kl_in_second(f, g, kl_fg),
            _kl_in_first(g, f, kl_gf),
            _kl_in_second(g, g, -kl_gg),
            _kl_in_first(g, g, -kl_gg),
            _overlap_in_second(f, g, -overlap_fg - overlap_gf.T),
            _overlap_in_second(g, g, overlap_gg + overlap_gg.T),
        )
        means, covariances = (np.sum(each, axis=0) for each in zip(*parts, strict=True))
        return value / 2, Mixture64(weights / 2, means / 2, covariances / 2)

    return objective


def surrogate_and_em(f: Mixture64, rows: np.ndarray) -> WithGradient:
    """The paper's surrogate with DCov, plus the weighted mean negative log-likelihood of `rows`."""
    constant = _closeness(f, f, trace_table(f, f), overlap_table(f, f))[0].sum()

    def objective(g: Mixture64) -> tuple[float, Mixture64]:
        forth, trace_pull, overlap_pull = _closeness(f, g, trace_table(f, g), overlap_table(f, g))
        means, covariances = _overlap_in_second(f, g, -overlap_pull / 2)
        covariances -= np.tensordot(trace_pull.T, f.covariances, 1) / 2
        # The EM loss has the slopes of each component's KL from its share of the rows.
        log_likelihood, shares = formulas.expectation(g, rows)
        em_pull = formulas.EM_WEIGHT * shares.weights
        em_means, em_covariances = _kl_in_second(shares, g, np.diag(em_pull))
        value = (constant - forth.sum()) / 2 - formulas.EM_WEIGHT * log_likelihood
        weights = -(trace_pull + overlap_pull).sum(axis=0) / 2 - em_pull
        return value, Mixture64(weights, means + em_means, covariances + em_covariances)

    return objective
