"""Factors, inverses and log-determinants of many covariances, by the best way on each device.

These give values. `linalg` adds their derivatives.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.linalg import lane_algebra
from splinterjax.kernels.linalg.elimination import Matrices, eliminate, sum_of_logs
from splinterjax.kernels.linalg.lane_algebra import as_symmetric, lower_entries, sweep, triangle
from splinterjax.kernels.runtime.batching import batch_in_tiles
from splinterjax.kernels.runtime.devices import on_gpu
from splinterjax.kernels.runtime.dispatch import batch_length, kernel
from splinterjax.kernels.runtime.lanes import Lanes, has_mosaic, lanewise

# The most dimensions and the fewest matrices for a lane program. Past 20 dimensions a matrix
# does not fit a thread's registers, and on fewer matrices cuSOLVER is done before one compiles.
_MOSAIC_LIMITS, _XLA_LIMITS = (20, 2**10), (16, 2**14)


def _suits_lanes(matrices: Float[Array, "n p p"]) -> bool:
    most_dim, least_count = _MOSAIC_LIMITS if has_mosaic(matrices) else _XLA_LIMITS
    return matrices.shape[-1] <= most_dim and len(matrices) >= least_count


def _solve_lower(factor: Array, sides: Array) -> Array:
    return lax.linalg.triangular_solve(factor, sides, left_side=True, lower=True)


def plain_decompose(matrices: Matrices, wanted: tuple[str, ...]) -> list[Array]:
    """Any of the lower Cholesky "factor", its inverse the "whitener", "inverse" and "logdet".

    A matrix that is not positive definite gives NaN.
    """
    factor = lax.linalg.cholesky(matrices, symmetrize_input=False)
    identity = jnp.eye(matrices.shape[-1], dtype=matrices.dtype)
    whitener = _solve_lower(factor, jnp.broadcast_to(identity, factor.shape))
    parts = {
        "factor": factor,
        "whitener": whitener,
        "inverse": matmul(whitener.mT, whitener),
        "logdet": 2 * jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1),
    }
    return [parts[name] for name in wanted]


def _decompose_in_lanes(matrices: Float[Array, "n p p"], wanted: tuple[str, ...]) -> list[Array]:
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
    """`plain_decompose`, which on a GPU is cuSOLVER and is kept for few or wide matrices."""
    *batch, dim, _ = matrices.shape
    flat = matrices.reshape(-1, dim, dim)
    if on_gpu():
        form = _decompose_in_lanes if _suits_lanes(flat) else plain_decompose
        parts = batch_in_tiles(lambda tile: form(tile, wanted), (flat,), dim**2 * flat.itemsize)
    else:
        parts = eliminate(flat, tuple("pivots" if name == "logdet" else name for name in wanted))
        parts = [sum_of_logs(part) if part.ndim == 2 else part for part in parts]
    return [part.reshape((*batch, *part.shape[1:])) for part in parts]


def plain_gaussian_terms(covariances: Matrices, offsets: Float[Array, "*batch p"]) -> Array:
    """log|Σ| + dᵀΣ⁻¹d, the part of a Gaussian's log density that varies."""
    factor, logdet = plain_decompose(covariances, ("factor", "logdet"))
    return logdet + jnp.sum(_solve_lower(factor, offsets[..., None]) ** 2, axis=(-2, -1))


@kernel(plain_gaussian_terms)
def gaussian_terms(covariances: Array, offsets: Array) -> Array:
    """`plain_gaussian_terms`, from the pivots of [[Σ, d], [dᵀ, 0]]. The last is −dᵀΣ⁻¹d."""
    dim = offsets.shape[-1]
    batch = batch_length(covariances, offsets), *offsets.shape[1:-1]
    covariances = jnp.broadcast_to(covariances, (*batch, dim, dim)).reshape(-1, dim, dim)
    offsets = jnp.broadcast_to(offsets, (*batch, dim)).reshape(-1, dim)
    if not on_gpu():
        column, corner = offsets[:, :, None], jnp.zeros_like(offsets[:, :1, None])
        (pivots,) = eliminate(jnp.block([[covariances, column], [column.mT, corner]]), ("pivots",))
        return (sum_of_logs(pivots[:, :-1]) - pivots[:, -1]).reshape(batch)
    if not _suits_lanes(covariances):
        return plain_gaussian_terms(covariances, offsets).reshape(batch)
    gaussians = jnp.hstack([lower_entries(covariances), offsets]).T
    return lanewise(lambda x: [lane_algebra.logdet_plus_mahalanobis(x)], 1, gaussians).reshape(
        batch
    )
