"""One kernel for the factors, inverses and log-determinants of many small covariances.

It calls no LAPACK, whose threads fight XLA's, and of which two batched calls in one program can
deadlock jax 0.10.2. A matrix that is not positive definite gives NaN.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_floats, matmul
from splinterjax.core.checks import raise_if
from splinterjax.core.shards import on_shards
from splinterjax.core.tiles import SHARED_CACHE, ceil_div, map_tiles, tile_length

Matrices = Float[Array, "*batch p p"]

_TINY_DIM = 6
_SWEEP_DIM = 16
_MAX_SWEEPS = 8  # each is compiled separately


class _Parts(NamedTuple):
    factor: Matrices
    whitener: Matrices
    inverse: Matrices
    logdet: Float[Array, "*batch"]


def _sweep(matrices: Matrices) -> _Parts:
    """Symmetric Gauss-Jordan elimination, with the batch last so that it fills the vector lanes."""
    dim = matrices.shape[-1]
    axis = jnp.arange(dim)

    # Each step picks the next pivot row. In the update's own loop nest, a dynamic index would
    # stop XLA from vectorising it, which costs a factor of 20.
    def pick(table: Array, index: Array) -> tuple[Array, Array, Array]:
        row = lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, index, keepdims=False, allow_negative_indices=False)
        return row, pivot, (axis != index).astype(table.dtype)[:, None]

    def step(carry: tuple, index: Array) -> tuple[tuple, Array]:
        table, logdet, (row, pivot, others) = carry
        scaled = (row * others + (others - 1)) * lax.rsqrt(pivot)[None]
        table = table * (others[:, None] * others[None]) - scaled[:, None] * scaled[None]
        return (table, logdet + jnp.log(pivot), pick(table, index + 1)), scaled

    table = jnp.moveaxis(matrices, 0, -1)
    start = table, jnp.zeros_like(table[0, 0]), pick(table, axis[0])
    (table, logdet, _), rows = lax.scan(step, start, axis)
    # Row j holds column j of the factor after the diagonal, and minus the whitener's row up to it.
    rows = jnp.moveaxis(rows, -1, 0)
    factor = jnp.where(jnp.eye(dim, dtype=bool)[None], -1 / rows, jnp.tril(rows.mT))
    return _Parts(factor, -jnp.tril(rows), -jnp.moveaxis(table, -1, 0), logdet)


def _halve(matrices: Matrices, sweep_dim: int) -> _Parts:
    """Halve large matrices, so that most of their work is matrix products."""
    dim = matrices.shape[-1]
    if dim <= sweep_dim:
        return _sweep(matrices)
    half = dim // 2
    top = _halve(matrices[:, :half, :half], sweep_dim)
    across = matmul(top.whitener, matrices[:, :half, half:])
    bottom = _halve(matrices[:, half:, half:] - matmul(across.mT, across), sweep_dim)
    corner = -matmul(bottom.whitener, matmul(across.mT, top.whitener))
    zeros = jnp.zeros_like(across)
    factor = jnp.block([[top.factor, zeros], [across.mT, bottom.factor]])
    whitener = jnp.block([[top.whitener, zeros], [corner, bottom.whitener]])
    return _Parts(factor, whitener, matmul(whitener.mT, whitener), top.logdet + bottom.logdet)


@partial(jax.jit, static_argnums=1)
def _decompose(matrices: Matrices, wanted: tuple[str, ...]) -> list[Array]:
    """The named parts, for any leading axes. Work that only the others need is dropped."""

    def one_tile(tile: Matrices) -> list[Array]:
        parts = _halve(tile, max(_SWEEP_DIM, ceil_div(tile.shape[-1], _MAX_SWEEPS)))
        return [getattr(parts, name) for name in wanted]

    @custom_vmap
    def flattened(matrices: Matrices) -> list[Array]:
        *batch, dim, _ = matrices.shape
        flat = matrices.reshape(-1, dim, dim)
        length = tile_length(len(flat), dim * min(dim, _SWEEP_DIM) * flat.itemsize // SHARED_CACHE)
        parts = map_tiles(one_tile, flat, length)
        return [part.reshape((*batch, *part.shape[1:])) for part in parts]

    # A vmap axis joins the lanes.
    @flattened.def_vmap
    def _(size: int, varying: list[bool], matrices: Matrices) -> tuple[list[Array], list[bool]]:
        return on_shards(lambda local, _: flattened(local), matrices), [True] * len(wanted)

    return flattened(matrices)


def _contract(a: Array, b: Array) -> Array:
    """Σ_j a[j]·b[j]. Spelt out, since jax 0.10 reduces a broadcast product far slower."""
    return sum(map(jnp.multiply, a, b), jnp.zeros((), a.dtype))


def product(a: Float[Array, "*batch m p"], b: Float[Array, "*batch p n"]) -> Array:
    """`a @ b` for equal leading axes. Tiny matrices share vector lanes, not a call each."""
    if a.shape[-1] > _TINY_DIM:
        return matmul(a, b)
    left, right = (jnp.moveaxis(x, (-2, -1), (0, 1)) for x in (a.mT, b))
    return jnp.moveaxis(_contract(left[:, :, None], right[:, None]), (0, 1), (-2, -1))


def _symmetric(matrices: Matrices) -> Matrices:
    return (matrices + matrices.mT) / 2


def inner(a: Matrices, b: Matrices) -> Float[Array, "*batch"]:
    """The sum of each pair's entrywise products: the trace of a·b for symmetric matrices."""
    return jnp.sum(a * b, axis=(-2, -1))


@jax.custom_jvp
def inverse_and_logdet(covariances: Matrices) -> tuple[Matrices, Array]:
    """Each matrix's inverse and log-determinant."""
    inverse, logdet = _decompose(covariances, ("inverse", "logdet"))
    return inverse, logdet


@inverse_and_logdet.defjvp
def _inverse_and_logdet_jvp(primals: tuple, tangents: tuple) -> tuple:
    (inverse, logdet), (change,) = inverse_and_logdet(*primals), tangents
    return (inverse, logdet), (-product(product(inverse, change), inverse), inner(inverse, change))


@jax.custom_jvp
def factor_and_whitener(covariances: Matrices) -> tuple[Matrices, Matrices]:
    """Each matrix's lower Cholesky factor, and that factor's inverse."""
    factor, whitener = _decompose(covariances, ("factor", "whitener"))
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
    return _logdet_plus_mahalanobis_jvp((covariances, offsets), (covariances, offsets))[0]


@logdet_plus_mahalanobis.defjvp
def _logdet_plus_mahalanobis_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (inverse, logdet), offsets, change = inverse_and_logdet(primals[0]), primals[1], tangents[0]
    if offsets.shape[1] > _SWEEP_DIM:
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
    return _decompose(covariances, ("logdet",))[0]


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
