"""Closed forms on one mixture's parameters: its moments, its BIC and its conditionals."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import einsum, matmul
from splinterjax.core.checks import is_concrete
from splinterjax.stats.covariances import Covariances, times, variances


def mean(weights: Array, means: Array, _: Covariances) -> Array:
    """The mean of the components' means."""
    return matmul(weights, means)


def covariance(weights: Array, means: Array, covariances: Covariances) -> Array:
    """The covariance within the components, plus that between their means."""
    within = einsum("k,k...->...", weights, covariances)
    offsets = means - matmul(weights, means)[None]
    between = matmul(offsets.T * weights[None], offsets)
    return (jnp.diag(within) if within.ndim == 1 else within) + (between + between.T) / 2


@jax.jit
def bic(log_probs: Array, covariances: Covariances) -> Array:
    """The count of free parameters times log n, less twice the log-likelihood."""
    k, dim = covariances.shape[:2]
    each: Array | int = dim * (dim + 1) // 2
    if covariances.ndim == 2:
        each = jnp.where((covariances == covariances[:, :1]).all(), 1, dim)
    distinct = jnp.where((covariances == covariances[:1]).all(), 1, k)
    parameters = (k - 1 + k * dim + distinct * each).astype(log_probs.dtype)
    return parameters * jnp.log(jnp.asarray(log_probs.size, log_probs.dtype)) - 2 * log_probs.sum()


def require_columns(columns: Sequence[int] | int, dim: int) -> tuple[int, ...]:
    """Distinct column numbers. Negative ones count from the end."""
    if not is_concrete(columns):
        raise TypeError("`columns` must be Python or NumPy integers (static under jit).")
    given = np.atleast_1d(columns)
    is_valid = given.ndim == 1 and given.dtype.kind in "iu" and given.size
    numbers = [j % dim for j in given.tolist() if -dim <= j < dim] if is_valid else []
    if not is_valid or len(set(numbers)) != given.size:
        raise ValueError(f"`columns` must be distinct integers below {dim}, not {columns}.")
    return tuple(numbers)


def conditional(
    means: Array, factors: Covariances, whiteners: Covariances, values: Float[Array, " given"]
) -> tuple[Array, Array, Covariances]:
    """Each component's log density at the first columns' `values`, up to a shared constant.

    Also its means and factors for the other columns. With a factor [[A, 0], [B, C]], those are
    μ + B·z and C, for the z that solves A·z = values − μ.
    """
    n, is_diagonal = len(values), factors.ndim == 2
    whiteners = whiteners[:, :n] if is_diagonal else whiteners[:, :n, :n]
    z = times(whiteners, (values[None] - means[:, :n])[:, None])
    terms = jnp.log(variances(whiteners)).sum(axis=1) - jnp.sum(z**2, axis=(1, 2)) / 2
    if is_diagonal:
        return terms, means[:, n:], factors[:, n:]
    return terms, means[:, n:] + times(factors[:, n:, :n], z)[:, 0], factors[:, n:, n:]
