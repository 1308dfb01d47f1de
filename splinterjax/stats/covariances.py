"""Algebra on a mixture's covariances, whether they are matrices (k, p, p) or diagonals (k, p).

Their factors come in the same two forms. Formulas that use these helpers hold for both.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.linalg import covariances as linalg

Covariances = Float[Array, "#k ..."]

COVARIANCE_TYPES = "full", "diag", "tied", "spherical"
DIAGONAL_TYPES = "diag", "spherical"


def variances(covariances: Covariances) -> Float[Array, "k p"]:
    """The diagonals."""
    return covariances if covariances.ndim == 2 else jnp.diagonal(covariances, axis1=1, axis2=2)


def from_variances(diagonals: Float[Array, "k p"], like: Covariances) -> Covariances:
    """Diagonal covariances, in the form of `like`."""
    return diagonals if like.ndim == 2 else as_matrices(diagonals)


def as_matrices(diagonals: Array) -> Array:
    """Diagonal matrices, over any leading axes."""
    identity = jnp.eye(diagonals.shape[-1], dtype=bool)
    return jnp.where(jnp.expand_dims(identity, range(diagonals.ndim - 1)), diagonals[..., None], 0)


def outer(vectors: Float[Array, "#k p"], like: Covariances) -> Covariances:
    """Each v·vᵀ, in the form of `like`."""
    return vectors**2 if like.ndim == 2 else vectors[:, :, None] * vectors[:, None]


def symmetric(covariances: Covariances) -> Covariances:
    """Each matrix's mean with its transpose."""
    return covariances if covariances.ndim == 2 else (covariances + covariances.mT) / 2


def inner(a: Covariances, b: Covariances) -> Float[Array, " k"]:
    """Each tr(a·b)."""
    return jnp.sum(a * b, axis=range(1, a.ndim))


def inverse_and_logdet(covariances: Covariances) -> tuple[Covariances, Float[Array, " k"]]:
    """Each inverse and log-determinant."""
    if covariances.ndim == 2:
        return 1 / covariances, jnp.log(covariances).sum(axis=1)
    return linalg.inverse_and_logdet(covariances)


def times(factors: Covariances, vectors: Float[Array, "k n p"]) -> Float[Array, "k n p"]:
    """Each component's factor times each of its own vectors."""
    return vectors * factors[:, None] if factors.ndim == 2 else matmul(vectors, factors.mT)


def transformed(factors: Covariances, covariances: Covariances) -> Covariances:
    """Each L·Σ·Lᵀ."""
    if factors.ndim == 2:
        return factors * covariances * factors
    return matmul(matmul(factors, covariances), factors.mT)
