"""Reducing cosine similarity and Euclidean distance to dot products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.core.arrays import as_floats
from splinterjax.core.checks import is_concrete

METRICS = ("dot", "cosine", "l2")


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
