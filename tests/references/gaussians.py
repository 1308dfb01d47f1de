"""The mixture formulas in NumPy float64, which are the tests' reference."""

import numpy as np
from scipy.special import logsumexp

from splinterjax.published.compare.formulas import (  # noqa: F401
    Mixture64,
    gap,
    kl_table,
    log_prob,
    overlap_table,
    responsibilities,
    sample,
    to_numpy,
    total_variation,
    trace_table,
)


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
