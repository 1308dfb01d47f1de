"""Log-determinants of covariances."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_floats
from splinterjax.core.checks import raise_if
from splinterjax.kernels.linalg.covariances import logdets


@jax.jit
def _checked_logdet(covariances: Array) -> tuple[Array, Array]:
    value = logdets(covariances)
    bad = ~jnp.isfinite(value)
    return jnp.where(bad, jnp.nan, value), bad


def logdet(covariances: ArrayLike) -> Float[Array, "*batch"]:
    """Log-determinants of symmetric positive definite matrices, over any leading axes.

    Args:
        covariances: Matrices of shape (..., dim, dim). Their symmetry is assumed, not checked.

    Returns:
        One value for each matrix, of shape (...).

    Raises:
        ValueError: If a matrix is not positive definite. Under `jit` it gives NaN.

    >>> print(f"{sj.logdet([[2.0, 1.0], [1.0, 2.0]]):.4f}")
    1.0986
    """
    matrices = as_floats(covariances, "covariances")
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2] or not matrices.shape[-1]:
        raise ValueError(f"`covariances` must have shape (..., p, p), not {matrices.shape}.")
    value, bad = _checked_logdet(matrices)
    raise_if(bad, "Matrix {index} of `covariances` is not positive definite.")
    return value
