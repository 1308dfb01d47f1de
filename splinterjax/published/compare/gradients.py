"""The objectives with their exact gradients in NumPy, as a careful user would derive them."""

from collections.abc import Callable

import numpy as np

from splinterjax.published.compare.formulas import (
    COUPLING_ROUNDS,
    EM_WEIGHT,
    Moments,
    expectation,
    kl_table,
    log_sum,
    overlap_table,
    trace_table,
)

# The value for a decoy, and its slopes in the log weights, the means and the covariances.
WithGradient = Callable[[Moments], tuple[float, Moments]]
Slopes = tuple[np.ndarray, np.ndarray]


def _kl_in_second(f: Moments, g: Moments, pull: np.ndarray) -> Slopes:
    """The slopes of Σ pull_ab·KL(f_a‖g_b) in g's means and covariances."""
    precisions, offsets = np.linalg.inv(g.covariances), f.means - g.means[:, None]
    weighted = pull.T[..., None] * offsets
    spreads = np.tensordot(pull.T, f.covariances, 1) + weighted.mT @ offsets
    totals = pull.sum(axis=0)[:, None, None]
    means = -(precisions @ weighted.sum(axis=1)[..., None])[..., 0]
    return means, (totals * precisions - precisions @ spreads @ precisions) / 2


def _kl_in_first(g: Moments, f: Moments, pull: np.ndarray) -> Slopes:
    """The slopes of Σ pull_ba·KL(g_b‖f_a) in g's means and covariances."""
    precisions, offsets = np.linalg.inv(f.covariances), g.means - f.means[:, None]
    own = pull.sum(axis=1)[:, None, None] * np.linalg.inv(g.covariances)
    means = (pull.T[..., None] * offsets @ precisions).sum(axis=0)
    return means, (np.tensordot(pull, precisions, 1) - own) / 2


def _overlap_in_second(f: Moments, g: Moments, pull: np.ndarray) -> Slopes:
    """The slopes of Σ pull_ab·log N(μ_a; μ_b, Σ_a + Σ_b) in g's means and covariances."""
    inverses = np.linalg.inv(f.covariances[:, None] + g.covariances)
    solved = inverses @ (f.means[:, None] - g.means)[..., None]
    covariances = np.einsum("ab,abij->bij", pull, solved * solved.mT - inverses) / 2
    return np.einsum("ab,abi->bi", pull, solved[..., 0]), covariances


def _closeness(f: Moments, g: Moments, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """u_a·log Σ_b v_b·exp(table_ab) for each a, and the slopes of their sum in the table."""
    sums = log_sum(table, g.weights)
    shares = np.exp(table + np.log(g.weights) - sums[:, None])
    return f.weights * sums, f.weights[:, None] * shares


def kl_coupled(target: Moments) -> WithGradient:
    """Hershey and Olsen's upper bound, differentiated back through every round."""
    u = target.weights[:, None]

    def objective(decoy: Moments) -> tuple[float, Moments]:
        kl, v, rounds = kl_table(target, decoy), decoy.weights, []
        least = kl.min(axis=1, keepdims=True)
        closeness, psi = np.exp(least - kl) + 1e-100, u * v
        for _ in range(COUPLING_ROUNDS + 1):
            sums = (shares := psi * closeness).sum(axis=1, keepdims=True)
            by_row = shares / sums + 1e-200
            by_column = u * by_row / (u * by_row).sum(axis=0)
            rounds.append((by_row, by_column))
            psi = v * by_column
        in_psi = -u * rounds.pop()[0]
        in_kl, in_weights = -in_psi, in_psi.sum(axis=0)
        for by_row, by_column in reversed(rounds):
            in_phi = in_psi - by_column * in_psi.sum(axis=0)
            in_psi = in_phi - by_row * in_phi.sum(axis=1, keepdims=True)
            in_kl, in_weights = in_kl - in_psi, in_weights + in_psi.sum(axis=0)
        value = np.sum(u * (least + np.log(u / sums)))
        return float(value), Moments(in_weights, *_kl_in_second(target, decoy, in_kl))

    return objective


def kl_symmetric(target: Moments) -> WithGradient:
    """D_avg both ways."""
    f = target
    constant = sum(_closeness(f, f, x)[0].sum() for x in (-kl_table(f, f), overlap_table(f, f)))

    def objective(g: Moments) -> tuple[float, Moments]:
        overlaps, value, in_weights = overlap_table(f, g), constant, np.zeros_like(g.weights)
        pulls = []
        for first, second, sign, tables in (
            (f, g, -1, (-kl_table(f, g), overlaps)),
            (g, f, -1, (-kl_table(g, f), overlaps.T)),
            (g, g, 1, (-kl_table(g, g), overlap_table(g, g))),
        ):
            for table in tables:
                terms, pull = _closeness(first, second, table)
                value += sign * terms.sum()
                in_weights += sign * (terms if first is g else 0)
                in_weights += sign * (pull.sum(axis=0) if second is g else 0)
                pulls.append(sign * pull)
        kl_fg, overlap_fg, kl_gf, overlap_gf, kl_gg, overlap_gg = pulls
        parts = (
            _kl_in_second(f, g, -kl_fg),
            _kl_in_first(g, f, -kl_gf),
            _kl_in_second(g, g, -kl_gg),
            _kl_in_first(g, g, -kl_gg),
            _overlap_in_second(f, g, overlap_fg + overlap_gf.T),
            _overlap_in_second(g, g, overlap_gg + overlap_gg.T),
        )
        means, covariances = (np.sum(each, axis=0) for each in zip(*parts, strict=True))
        return value / 2, Moments(in_weights / 2, means / 2, covariances / 2)

    return objective


def surrogate_and_em(target: Moments, rows: np.ndarray) -> WithGradient:
    """The paper's surrogate with DCov, plus the weighted mean negative log-likelihood of `rows`."""
    f = target
    constant = sum(_closeness(f, f, x)[0].sum() for x in (trace_table(f, f), overlap_table(f, f)))

    def objective(g: Moments) -> tuple[float, Moments]:
        of_traces, trace_pull = _closeness(f, g, trace_table(f, g))
        of_overlaps, overlap_pull = _closeness(f, g, overlap_table(f, g))
        means, covariances = _overlap_in_second(f, g, -overlap_pull / 2)
        covariances -= np.tensordot(trace_pull.T, f.covariances, 1) / 2
        # The EM loss has the slopes of each component's KL from its share of the rows.
        log_likelihood, shares = expectation(g, rows)
        em_means, em_covariances = _kl_in_second(shares, g, EM_WEIGHT * np.diag(shares.weights))
        value = (constant - of_traces.sum() - of_overlaps.sum()) / 2 - EM_WEIGHT * log_likelihood
        in_weights = -(trace_pull + overlap_pull).sum(axis=0) / 2 - EM_WEIGHT * shares.weights
        return value, Moments(in_weights, means + em_means, covariances + em_covariances)

    return objective
