"""Reducing cosine similarity and Euclidean distance to dot products."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.core.arrays import as_floats, float_type
from splinterjax.core.checks import is_concrete
from splinterjax.core.numerics import centred, median_row
from splinterjax.kernels.runtime.padding import on_host

METRICS = ("dot", "cosine", "l2")
_SAMPLE = 512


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
    return centred(vectors, centre, float_type(vectors))


def within_range(scores: Array, metric: str) -> Array:
    """Cosines within [−1, 1], and no distance below zero. A removed record's −∞ stays."""
    if metric == "cosine":
        return jnp.where(jnp.isfinite(scores), jnp.clip(scores, -1, 1), scores)
    return jnp.minimum(scores, 0) if metric == "l2" else scores


def _sample(values: Array | np.ndarray) -> tuple[Any, Any]:
    """Evenly spaced rows, on the host if they have values, and the module that computes on them."""
    step = max(len(values) // _SAMPLE, 1)
    if is_concrete(values):
        return np.asarray(on_host(values)[::step], float), np
    return jax.lax.stop_gradient(values[::step] * 1.0), jnp


def _typical(xp: Any, sizes: Any, fallback: Any = 1.0) -> Any:
    """A power of two near the median of the positive `sizes`, which is no record's own figure."""
    sizes = xp.where(xp.isfinite(sizes), sizes, 0)
    positive = xp.sum(sizes > 0)
    median = xp.where(positive > 0, xp.sort(sizes)[-1 - positive // 2], fallback)
    return xp.ldexp(xp.ones_like(median), xp.frexp(median)[1] - 1)


@np.errstate(all="ignore")
def _typical_norm(xp: Any, rows: Any) -> Any:
    largest = _typical(xp, xp.abs(rows).max(axis=1))
    return largest * _typical(xp, xp.linalg.norm(rows / largest, axis=1))


def find_centre(records: Array | np.ndarray) -> tuple[Any, Any]:
    """The columns' medians on a sample, and the radius: a typical distance from them.

    Distances about the centre lose no digits to an offset. It is published, so it is rounded to the
    records' spread.
    """
    sample, xp = _sample(records)
    medians = median_row(sample, len(sample))
    step = _typical(xp, xp.abs(sample - medians[None]).mean(axis=1), xp.abs(medians).max())
    centre = xp.round(medians / step) * step
    return centre, _typical_norm(xp, sample - centre[None])


def bias_radius(records: Array | np.ndarray, bias: Array | np.ndarray) -> Any:
    """The power of two that, divided into a bias, leaves it about the size of a record."""
    (rows, rows_xp), (shifts, xp) = _sample(records), _sample(bias)
    norm = _typical_norm(rows_xp, rows)
    xp = xp if rows_xp is np else jnp
    return _typical(xp, xp.abs(shifts), norm) / norm
