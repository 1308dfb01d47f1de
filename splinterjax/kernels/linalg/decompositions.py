"""Factors, inverses and log-determinants of many covariances, by the best way on each device.

These give values. `covariances` adds their derivatives.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.linalg import lane_algebra
from splinterjax.kernels.linalg.elimination import (
    SWEEP_DIM,
    Matrices,
    eliminate,
    suits_unrolling,
    sum_of_logs,
)
from splinterjax.kernels.linalg.lane_algebra import (
    Lanes,
    as_symmetric,
    lower_entries,
    sweep,
    triangle,
)
from splinterjax.kernels.runtime.batching import batch_in_tiles
from splinterjax.kernels.runtime.devices import has_mosaic, on_cpu, on_gpu
from splinterjax.kernels.runtime.dispatch import batch_length, kernel

# The most dimensions and the fewest matrices for our own elimination on a GPU. Past 20 dimensions
# a matrix does not fit a thread's registers, and on fewer cuSOLVER is done before one compiles.
_MOSAIC_LIMITS, _XLA_LIMITS = (20, 2**10), (16, 2**14)
_MAX_LAPACK_COUNT = 32  # on a CPU, where only pivots are wanted


def _is_within(limits: tuple[int, int], matrices: Float[Array, "n p p"]) -> bool:
    return matrices.shape[-1] <= limits[0] and len(matrices) >= limits[1]


def _suits_mosaic(matrices: Float[Array, "n p p"]) -> bool:
    return has_mosaic(matrices) and _is_within(_MOSAIC_LIMITS, matrices)


def _suits_library(matrices: Float[Array, "n p p"], pivots: int | None) -> bool:
    """`pivots` says how many of them each matrix needs, if nothing else is wanted."""
    if not on_cpu() or pivots is None:
        return on_gpu() and not _is_within(_XLA_LIMITS, matrices)
    is_wide = pivots > SWEEP_DIM and not suits_unrolling(len(matrices), pivots)
    return is_wide or len(matrices) <= _MAX_LAPACK_COUNT


def _in_turn(formula: Callable[..., Any], matrices: Matrices, *more: Any) -> Any:
    """A CPU takes the matrices one by one, since batched LAPACK can deadlock jax 0.10.2."""
    if not on_cpu() or jax.sharding.get_abstract_mesh().explicit_axes:  # no loop spans such an axis
        return formula(matrices, *more)
    each = jax.custom_batching.sequential_vmap(formula)
    for _ in matrices.shape[:-2]:
        each = jax.vmap(each)
    return each(matrices, *more)


def _solve_lower(factors: Array, sides: Array) -> Array:
    return lax.linalg.triangular_solve(factors, sides, left_side=True, lower=True)


def inverse_by_library(factors: Matrices) -> Matrices:
    """The inverses of lower triangular matrices."""
    identity = jnp.eye(factors.shape[-1], dtype=factors.dtype)
    return _solve_lower(factors, jnp.broadcast_to(identity, factors.shape))


def _by_library(wanted: tuple[str, ...], matrices: Matrices) -> list[Array]:
    # The libraries store a matrix by column, so a symmetric one's transpose needs no copy.
    factor = lax.linalg.cholesky(matrices.mT, symmetrize_input=False)
    whitener = inverse_by_library(factor)
    parts = {
        "factor": factor,
        "whitener": whitener,
        "inverse": matmul(whitener.mT, whitener),
        "logdet": 2 * jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1),
    }
    return [parts[name] for name in wanted]


def plain_decompose(matrices: Matrices, wanted: tuple[str, ...]) -> list[Array]:
    """Any of the lower Cholesky "factor", its inverse the "whitener", "inverse" and "logdet".

    A matrix that is not positive definite gives NaN.
    """
    return _in_turn(partial(_by_library, wanted), matrices)


def _decompose_in_lanes(matrices: Float[Array, "n p p"], wanted: tuple[str, ...]) -> list[Array]:
    from splinterjax.kernels.mosaic.launch import lanewise

    dim = matrices.shape[-1]

    def program(matrix: Lanes) -> Lanes:
        swept = sweep(matrix, dim, invert="whitener" in wanted or "inverse" in wanted)
        parts = swept._asdict() | {"logdet": [swept.logdet]}
        if "inverse" in wanted:
            parts["inverse"] = [-entry for entry in swept.table]
        return [entry for name in wanted for entry in parts[name]]

    sizes = [1 if name == "logdet" else triangle(dim) for name in wanted]
    found = lax.split(lanewise(program, sum(sizes), lower_entries(matrices).T).T, sizes, axis=1)

    def restored(name: str, entries: Array) -> Array:
        if name == "logdet":
            return entries[:, 0]
        return as_symmetric(entries) if name == "inverse" else jnp.tril(as_symmetric(entries))

    return list(map(restored, wanted, found))


@kernel(plain_decompose)
def decompose(matrices: Array, wanted: tuple[str, ...]) -> list[Array]:
    """`plain_decompose`, which is LAPACK or cuSOLVER and is kept where that is faster."""
    *batch, dim, _ = matrices.shape
    flat = matrices.reshape(-1, dim, dim)
    if _suits_mosaic(flat) or _suits_library(flat, dim if wanted == ("logdet",) else None):
        form = _decompose_in_lanes if _suits_mosaic(flat) else plain_decompose
        parts = batch_in_tiles(lambda tile: form(tile, wanted), (flat,), dim**2 * flat.itemsize)
    else:
        parts = eliminate(flat, tuple("pivots" if name == "logdet" else name for name in wanted))
        parts = [sum_of_logs(part) if part.ndim == 2 else part for part in parts]
    return [part.reshape((*batch, *part.shape[1:])) for part in parts]


def plain_gaussian_terms(covariances: Matrices, offsets: Float[Array, "*batch p"]) -> Array:
    """log|Σ| + dᵀΣ⁻¹d, the part of a Gaussian's log density that varies."""

    def of_one(covariance: Array, offset: Array) -> Array:
        factor, logdet = _by_library(("factor", "logdet"), covariance)
        return logdet + jnp.sum(_solve_lower(factor, offset[..., None]) ** 2, axis=(-2, -1))

    return _in_turn(of_one, covariances, offsets)


@kernel(plain_gaussian_terms)
def gaussian_terms(covariances: Array, offsets: Array) -> Array:
    """`plain_gaussian_terms`, from the pivots of [[Σ, d], [dᵀ, 0]]. The last is −dᵀΣ⁻¹d."""
    dim = offsets.shape[-1]
    batch = batch_length(covariances, offsets), *offsets.shape[1:-1]
    covariances = jnp.broadcast_to(covariances, (*batch, dim, dim)).reshape(-1, dim, dim)
    offsets = jnp.broadcast_to(offsets, (*batch, dim)).reshape(-1, dim)
    if _suits_mosaic(covariances):
        from splinterjax.kernels.mosaic.launch import lanewise

        gaussians = jnp.hstack([lower_entries(covariances), offsets]).T
        found = lanewise(lambda x: [lane_algebra.logdet_plus_mahalanobis(x)], 1, gaussians)
    elif _suits_library(covariances, dim + 1):
        found = plain_gaussian_terms(covariances, offsets)
    else:
        column, corner = offsets[:, :, None], jnp.zeros_like(offsets[:, :1, None])
        (pivots,) = eliminate(jnp.block([[covariances, column], [column.mT, corner]]), ("pivots",))
        found = sum_of_logs(pivots[:, :-1]) - pivots[:, -1]
    return found.reshape(batch)
