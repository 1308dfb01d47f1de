"""Reducing cosine similarity and Euclidean distance to dot products."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.core.arrays import as_floats, float_type
from splinterjax.core.checks import is_concrete

METRICS = ("dot", "cosine", "l2")
_CENTRE_SAMPLE = 512
_FAR = 64


def split_norms(rows: Array, floor: Array | float = 0.0) -> tuple[Array, Array]:
    """Each row's norm as two factors that cannot overflow, the first at least `floor`.

    The second is finite exactly when the row is.
    """
    largest = jnp.clip(jnp.max(jnp.abs(rows), axis=1), floor, jnp.finfo(rows.dtype).max / 8)
    return largest, jnp.linalg.norm(rows / jnp.where(largest > 0, largest, 1)[:, None], axis=1)


@jax.jit
def _unit_rows(vectors: Array) -> Array:
    # Dividing by the largest entry first keeps the squares in range.
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(vectors), axis=-1, keepdims=True))
    scaled = vectors / jnp.where(largest > 0, largest, 1)
    squares = jnp.sum(scaled**2, axis=-1, keepdims=True)
    return scaled * jax.lax.rsqrt(jnp.where(squares > 0, squares, 1))


def orient(vectors: Array | np.ndarray, metric: str, centre: Array | np.ndarray | None) -> Array:
    """Queries or records as the schemes multiply them: unit for "cosine", centred for "l2"."""
    if centre is None:
        floats = as_floats(vectors, "vectors")
        return _unit_rows(floats) if metric == "cosine" else floats
    dtype = float_type(vectors)
    # On the host, float64 input is centred before it loses digits.
    if isinstance(vectors, np.ndarray) and is_concrete(centre):
        return jnp.asarray(vectors - np.asarray(centre), dtype)
    high = centre.astype(dtype)
    return _subtract(as_floats(vectors, "vectors"), high, (centre - high).astype(dtype))


@jax.jit
def _subtract(vectors: Array, high: Array, low: Array) -> Array:
    return vectors - jnp.broadcast_to(high, vectors.shape) - jnp.broadcast_to(low, vectors.shape)


def _typical(xp: Any, norms: Any, fallback: Any) -> Any:
    """A power of two near the median of the positive `norms`, which is no record's own figure."""
    positive = xp.sum(norms > 0)
    median = xp.where(positive > 0, xp.sort(norms)[-1 - positive // 2], fallback)
    return xp.ldexp(xp.ones_like(median), xp.frexp(median)[1] - 1)


def find_centre(records: Array | np.ndarray) -> Array | np.ndarray:
    """The columns' medians, on a sample. Distances about it lose no digits to an offset.

    It is published, so it is rounded to the records' spread. A float64 centre stays on the host.
    """
    sample = records[:: max(len(records) // _CENTRE_SAMPLE, 1)]
    xp: Any = np if is_concrete(sample) else jnp
    sample = np.asarray(sample, float) if xp is np else jax.lax.stop_gradient(sample * 1.0)
    # A bad record must not spoil the others, or the error could not name it.
    sample = xp.where(xp.isfinite(sample), sample, 0)
    medians = xp.median(sample, axis=0)
    step = _typical(xp, xp.abs(sample - medians[None]).mean(axis=1), xp.abs(medians).max())
    centre = xp.round(medians / step) * step
    if isinstance(records, np.ndarray) and np.result_type(records, np.float32) == np.float64:
        return centre
    return jnp.asarray(centre, float_type(records))


@jax.jit
def append_norms(records: Array) -> tuple[Array, Array, Array]:
    """Centred records y as (y, −(‖y‖² − offset) / 2r), their typical norm r, and the offsets.

    The product with (x, r) gives the distance. An offset is zero, except for a record so far out
    that its last column would drown the others: then it is the leading bits of ‖y‖².
    """
    largest, rest = split_norms(jax.lax.stop_gradient(records))
    norms = largest * rest
    radius = _typical(jnp, jnp.where(jnp.isfinite(norms), norms, 0), fallback=1.0)
    step = jnp.ldexp(_FAR * radius, jnp.frexp(norms)[1] - 1)
    offsets = jnp.where(norms > _FAR * radius, jnp.floor(norms**2 / step) * step, 0)
    return jnp.column_stack([records, (offsets - norms**2) / (2 * radius)]), radius, offsets
