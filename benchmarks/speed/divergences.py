"""Divergences against the same formulas in textbook JAX."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  (loads the LAPACK that JAX calls)
import threadpoolctl
from jax.scipy.linalg import solve_triangular

import splinterjax as sj
from benchmarks.harness import race

# Dimension, and pairs of mixtures.
SIZES = [(4, 256), (14, 64), (32, 16), (64, 4)]
COMPONENTS = 16


def half_logdet(factor):
    return jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)


def _table(entry, f, g):
    columns = jax.vmap(entry, (None, None, 0, 0))
    return jax.vmap(columns, (0, 0, None, None))(f.means, f.covariances, g.means, g.covariances)


def minus_kl(mean_a, covariance_a, mean_b, covariance_b):
    factor_a, factor_b = jnp.linalg.cholesky(covariance_a), jnp.linalg.cholesky(covariance_b)
    solved = solve_triangular(factor_b, jnp.column_stack([factor_a, mean_a - mean_b]), lower=True)
    return half_logdet(factor_a) - half_logdet(factor_b) - (jnp.sum(solved**2) - len(mean_a)) / 2


def _log_overlap(mean_a, covariance_a, mean_b, covariance_b):
    factor = jnp.linalg.cholesky(covariance_a + covariance_b)
    solved = solve_triangular(factor, mean_a - mean_b, lower=True)
    return -half_logdet(factor) - jnp.sum(solved**2) / 2


def _trace(mean_a, covariance_a, mean_b, covariance_b):
    return jnp.sum(covariance_a * covariance_b)


def textbook(closeness, f, g):
    def log_sums(entry, other):
        return jax.nn.logsumexp(_table(entry, f, other) + jnp.log(other.weights), axis=1)

    gaps = [log_sums(entry, f) - log_sums(entry, g) for entry in (closeness, _log_overlap)]
    return jnp.sum(f.weights * sum(gaps)) / 2


def agree(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-3 * np.abs(b).max())


def limit_blas():
    """XLA shares out the peer's batch. Threads within each LAPACK call would slow it tenfold."""
    threadpoolctl.threadpool_limits(1, "blas")


def pairs(dim, count):
    keys = jax.random.split(jax.random.key(0), (2, count))
    return [jax.vmap(partial(sj.random_mixture, dim=dim, components=COMPONENTS))(k) for k in keys]


def allow_batched_lapack(programs=1):
    """With few threads it deadlocks jax 0.10. Call this before JAX first computes."""
    if jax.__version_info__ < (0, 11):
        os.environ.setdefault("PJRT_NPROC", str(max(16 * programs, os.cpu_count())))


def rows(options):
    allow_batched_lapack()
    limit_blas()
    for dim, count in SIZES[:2] if options.quick else SIZES:
        f, g = pairs(dim, count)
        for name, ours, closeness in [
            ("D_avg", sj.kl_average, minus_kl),
            ("DCov surrogate", partial(sj.kl_surrogate, kind="dcov"), _trace),
        ]:
            calls = [
                partial(jax.jit(jax.vmap(jax.value_and_grad(function, argnums=1))), f, g)
                for function in (ours, partial(textbook, closeness))
            ]
            work = f"{name} and gradient, {count} pairs, p = {dim}"
            yield race(work, calls[0], {"textbook JAX": calls[1]}, agree=agree)
