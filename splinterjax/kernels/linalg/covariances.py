"""Linear algebra on many small covariances and their factors, with derivatives that reuse work."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.linalg.decompositions import decompose, gaussian_terms, inverse_by_library
from splinterjax.kernels.linalg.elimination import SWEEP_DIM, Matrices
from splinterjax.kernels.linalg.sums import total
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.dispatch import either
from splinterjax.kernels.runtime.meshes import on_shards

TINY_DIM = 6  # up to this, spelt-out sums beat matrix products on a CPU
_FUSED_DIM = 16  # and up to this elsewhere


def _contract(a: Array, b: Array) -> Array:
    """Σ_j a[j]·b[j]. Spelt out, since jax 0.10 reduces a broadcast product far slower."""
    return total(map(jnp.multiply, a, b))


def _spelt_out(a: Array, b: Array) -> Array:
    left, right = (jnp.moveaxis(x, (-2, -1), (0, 1)) for x in (a.mT, b))
    return jnp.moveaxis(_contract(left[:, :, None], right[:, None]), (0, 1), (-2, -1))


def _fused(a: Array, b: Array) -> Array:
    return jnp.sum(a[..., None] * b[..., None, :, :], axis=-2)


def product(a: Float[Array, "*batch m p"], b: Float[Array, "*batch p n"]) -> Array:
    """`a @ b` for equal leading axes. Small matrices share lanes, not a library call each."""
    if a.shape[-1] > _FUSED_DIM:
        return matmul(a, b)
    return either(_spelt_out if a.shape[-1] <= TINY_DIM else matmul, _fused, a, b)


@jax.custom_jvp
def gram(factors: Matrices) -> Matrices:
    """L·Lᵀ, whose derivative takes one product where autodiff would take two."""
    return product(factors, factors.mT)


@gram.defjvp
def _gram_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    half = product(tangents[0], primals[0].mT)
    return gram(*primals), half + half.mT


def inner(a: Matrices, b: Matrices) -> Float[Array, "*batch"]:
    """The sum of each pair's entrywise products: the trace of a·b for symmetric matrices."""
    return jnp.sum(a * b, axis=(-2, -1))


def traces(a: Float[Array, "m p *q"], b: Float[Array, "n p *q"]) -> Float[Array, "m n"]:
    """tr(a_i b_j) for symmetric matrices or for diagonals, as one product."""
    return matmul(a.reshape(len(a), -1), b.reshape(len(b), -1).T)


@jax.custom_jvp
def inverse_and_logdet(covariances: Matrices) -> tuple[Matrices, Array]:
    """Each matrix's inverse and log-determinant."""
    inverse, logdet = decompose(covariances, ("inverse", "logdet"))
    return inverse, logdet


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
    (factor, whitener), (change,) = factor_and_whitener(*primals), tangents
    whitened = matmul(matmul(whitener, (change + change.mT) / 2), whitener.mT)
    lower = (jnp.tril(whitened) + jnp.tril(whitened, -1)) / 2
    return (factor, whitener), (matmul(factor, lower), -matmul(lower, whitener))


@jax.custom_jvp
def logdet_plus_mahalanobis(covariances: Float[Array, "n p p"], offsets: Array) -> Array:
    """log|Σ| + dᵀΣ⁻¹d, the part of a Gaussian's log density that varies."""
    return gaussian_terms(covariances, offsets)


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
def _logdets(covariances: Matrices) -> Array:
    return decompose(covariances, ("logdet",))[0]


@_logdets.defjvp
def _logdets_jvp(primals: tuple, tangents: tuple) -> tuple:
    inverse, value = inverse_and_logdet(*primals)
    return value, inner(inverse, tangents[0])


def logdets(covariances: Matrices) -> Float[Array, "*batch"]:
    """Each matrix's log-determinant. A sharded batch stays on its devices."""
    if covariances.ndim == 2:
        return _logdets(covariances)
    return on_shards(lambda own, _: _logdets(own), covariances)


def _by_substitution(factors: Float[Array, "*batch p p"]) -> Float[Array, "*batch p p"]:
    dim = factors.shape[-1]
    flat = factors.reshape(-1, dim, dim)
    pivots = jnp.diagonal(flat, axis1=1, axis2=2)
    columns = jnp.tril(flat, -1).transpose(2, 1, 0) / pivots.T[:, None]

    def eliminate(table: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        index, column = step
        return table - column[:, None] * table[index][None], None

    identity = jnp.broadcast_to(jnp.eye(dim, dtype=factors.dtype)[:, :, None], columns.shape)
    table, _ = loops.scan(eliminate, identity, (jnp.arange(dim), columns))
    return (jnp.moveaxis(table, 2, 0) / pivots[:, :, None]).reshape(factors.shape)


@jax.custom_jvp
def invert_lower(factors: Float[Array, "*batch p p"]) -> Float[Array, "*batch p p"]:
    """Each inverse. Entries above the diagonal are not read."""
    return either(_by_substitution, inverse_by_library, factors)


@invert_lower.defjvp
def _invert_lower_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = invert_lower(*primals)
    return inverse, -product(product(inverse, jnp.tril(tangents[0])), inverse)


def lower_factor(roots: Float[Array, "k m p"]) -> Float[Array, "k m m"]:
    """The Cholesky factor of each A·Aᵀ, by modified Gram-Schmidt, which does not form it."""

    def project(rest: Array, index: Array) -> tuple[Array, Array]:
        unit = rest[:, index] / jnp.linalg.norm(rest[:, index], axis=1, keepdims=True)
        column = jnp.sum(rest * unit[:, None], axis=2)
        return rest - column[:, :, None] * unit[:, None], column

    _, columns = loops.scan(project, roots, jnp.arange(roots.shape[1]))
    return jnp.tril(jnp.moveaxis(columns, 0, 2))
