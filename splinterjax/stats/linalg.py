"""Factors, inverses and log-determinants of many covariances, with their derivatives."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_floats, matmul
from splinterjax.core.checks import raise_if
from splinterjax.kernels.tiles import materialise
from splinterjax.stats.elimination import SWEEP_DIM, Matrices, decompose

TINY_DIM = 6  # up to this, spelt-out sums beat matrix products


def _contract(a: Array, b: Array) -> Array:
    """Σ_j a[j]·b[j]. Spelt out, since jax 0.10 reduces a broadcast product far slower."""
    return sum(map(jnp.multiply, a, b), jnp.zeros((), a.dtype))


def product(a: Float[Array, "*batch m p"], b: Float[Array, "*batch p n"]) -> Array:
    """`a @ b` for equal leading axes. Tiny matrices share vector lanes, not a call each."""
    if a.shape[-1] > TINY_DIM:
        return matmul(a, b)
    left, right = (jnp.moveaxis(x, (-2, -1), (0, 1)) for x in (a.mT, b))
    return jnp.moveaxis(_contract(left[:, :, None], right[:, None]), (0, 1), (-2, -1))


def whitened_squares(
    whiteners: Float[Array, "k p p"], columns: Float[Array, "k p n"]
) -> Float[Array, "k n"]:
    """‖W·x‖² for each lower triangular W and each of its columns x."""
    dim = whiteners.shape[-1]
    if dim > TINY_DIM:
        return jnp.sum(matmul(whiteners, columns) ** 2, axis=1)
    entries, columns = jnp.moveaxis(whiteners, 0, -1)[..., None], columns.swapaxes(0, 1)
    return materialise(sum(_contract(entries[i, : i + 1], columns) ** 2 for i in range(dim)))


def _symmetric(matrices: Matrices) -> Matrices:
    return (matrices + matrices.mT) / 2


def _sum_of_logs(pivots: Array) -> Array:
    # Over so short a last axis, a product is vectorised and a sum is not.
    return matmul(jnp.log(pivots), jnp.ones(pivots.shape[-1], pivots.dtype))


def inner(a: Matrices, b: Matrices) -> Float[Array, "*batch"]:
    """The sum of each pair's entrywise products: the trace of a·b for symmetric matrices."""
    return jnp.sum(a * b, axis=(-2, -1))


@jax.custom_jvp
def inverse_and_logdet(covariances: Matrices) -> tuple[Matrices, Array]:
    """Each matrix's inverse and log-determinant."""
    inverse, pivots = decompose(covariances, ("inverse", "pivots"))
    return inverse, _sum_of_logs(pivots)


@inverse_and_logdet.defjvp
def _inverse_and_logdet_jvp(primals: tuple, tangents: tuple) -> tuple:
    (inverse, logdet), (change,) = inverse_and_logdet(*primals), tangents
    return (inverse, logdet), (-product(product(inverse, change), inverse), inner(inverse, change))


@jax.custom_jvp
def factor_and_whitener(covariances: Matrices) -> tuple[Matrices, Matrices]:
    """Each matrix's lower Cholesky factor, and that factor's inverse."""
    factor, whitener = decompose(covariances, ("factor", "whitener"))
    return factor, whitener


@factor_and_whitener.defjvp
def _factor_and_whitener_jvp(primals: tuple, tangents: tuple) -> tuple:
    factor, whitener = factor_and_whitener(*primals)
    whitened = matmul(matmul(whitener, _symmetric(tangents[0])), whitener.mT)
    lower = (jnp.tril(whitened) + jnp.tril(whitened, -1)) / 2
    return (factor, whitener), (matmul(factor, lower), -matmul(lower, whitener))


@jax.custom_jvp
def logdet_plus_mahalanobis(covariances: Float[Array, "n p p"], offsets: Array) -> Array:
    """log|Σ| + dᵀΣ⁻¹d, the part of a Gaussian's log density that varies."""
    # The last pivot of [[Σ, d], [dᵀ, 0]] is −dᵀΣ⁻¹d, so the value needs no inverse.
    column, corner = offsets[:, :, None], jnp.zeros_like(offsets[:, :1, None])
    (pivots,) = decompose(jnp.block([[covariances, column], [column.mT, corner]]), ("pivots",))
    return _sum_of_logs(pivots[:, :-1]) - pivots[:, -1]


@logdet_plus_mahalanobis.defjvp
def _logdet_plus_mahalanobis_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (inverse, logdet), offsets, change = inverse_and_logdet(primals[0]), primals[1], tangents[0]
    if offsets.shape[1] > SWEEP_DIM:
        solved = matmul(inverse, offsets[:, :, None])
        along_matrix, solved = inner(inverse - solved * solved.mT, change), solved[:, :, 0].T
    else:
        # The sweep left the batch last, and it is fastest to keep it there.
        inverse, change = jnp.moveaxis(inverse, 0, -1), jnp.moveaxis(change, 0, -1)
        solved = _contract(inverse, offsets.T[:, None])
        along_matrix = jnp.sum((inverse - solved[:, None] * solved[None]) * change, axis=(0, 1))
    value = logdet + jnp.sum(solved * offsets.T, axis=0)
    return value, along_matrix + 2 * jnp.sum(solved * tangents[1].T, axis=0)


@jax.custom_jvp
def _logdet(covariances: Matrices) -> Array:
    return _sum_of_logs(*decompose(covariances, ("pivots",)))


@_logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple:
    inverse, value = inverse_and_logdet(*primals)
    return value, inner(inverse, tangents[0])


@jax.jit
def _checked_logdet(covariances: Matrices) -> tuple[Array, Array]:
    value = _logdet(covariances)
    bad = ~jnp.isfinite(value)
    return jnp.where(bad, jnp.nan, value), bad


def logdet(covariances: ArrayLike) -> Float[Array, "*batch"]:
    """Log-determinants of symmetric positive definite matrices, over any leading axes.

    Symmetry is assumed, not checked.

    >>> print(f"{sj.logdet([[2.0, 1.0], [1.0, 2.0]]):.4f}")
    1.0986
    """
    matrices = as_floats(covariances, "covariances")
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2] or not matrices.shape[-1]:
        raise ValueError(f"`covariances` must have shape (..., p, p), not {matrices.shape}.")
    value, bad = _checked_logdet(matrices)
    raise_if(bad, "Matrix {index} of `covariances` is not positive definite.")
    return value
