"""Reducing cosine similarity and Euclidean distance to dot products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.core.arrays import as_floats
from splinterjax.core.checks import is_concrete
from splinterjax.schemes.lattice.scheme import split_norms

METRICS = ("dot", "cosine", "l2")
_CENTRE_SAMPLE = 512
_FAR = 64


@jax.jit
def _unit_rows(vectors: Array) -> Array:
    # Dividing by the largest entry first keeps the squares in range.
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(vectors), axis=-1, keepdims=True))
    scaled = vectors / jnp.where(largest > 0, largest, 1)
    squares = jnp.sum(scaled**2, axis=-1, keepdims=True)
    return scaled * jax.lax.rsqrt(jnp.where(squares > 0, squares, 1))


def orient(vectors: Array | np.ndarray, metric: str, centre: Array | None) -> Array:
    """Queries or records as the schemes multiply them: unit for "cosine", centred for "l2"."""
    if centre is not None:
        # On the host, float64 input is centred before it loses digits.
        if isinstance(vectors, np.ndarray) and is_concrete(centre):
            return as_floats(vectors - np.asarray(centre), "vectors")
        return as_floats(vectors, "vectors") - jnp.broadcast_to(centre, vectors.shape)
    floats = as_floats(vectors, "vectors")
    return _unit_rows(floats) if metric == "cosine" else floats


def find_centre(records: Array | np.ndarray) -> Array:
    """The columns' medians, on a sample. Distances about it lose no digits to an offset."""
    sample = records[:: max(len(records) // _CENTRE_SAMPLE, 1)]
    return _finite_median(jax.lax.stop_gradient(as_floats(sample, "records")))


@jax.jit
def _finite_median(sample: Array) -> Array:
    # A bad record must not spoil the others, or the error could not name it.
    return jnp.median(jnp.nan_to_num(sample), axis=0)


@jax.jit
def append_norms(records: Array) -> tuple[Array, Array, Array]:
    """Centred records y as (y, −(‖y‖² − offset) / 2r), their median norm r, and the offsets.

    The product with (x, r) gives the distance. An offset is zero, except for a record so far out
    that its last column would drown the others: then it is the leading bits of ‖y‖².
    """
    largest, rest = split_norms(jax.lax.stop_gradient(records))
    norms = largest * rest
    radius = jnp.nanmedian(jnp.where(norms > 0, norms, jnp.nan))
    radius = jnp.where(radius > 0, radius, 1)
    step = jnp.ldexp(_FAR * radius, jnp.frexp(norms)[1] - 1)
    offsets = jnp.where(norms > _FAR * radius, jnp.floor(norms**2 / step) * step, 0)
    return jnp.column_stack([records, (offsets - norms**2) / (2 * radius)]), radius, offsets
