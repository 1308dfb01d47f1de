"""What EM learns of each column from a sample of the rows, in that column's own units."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.kernels.gaussian.sampling import choose_components
from splinterjax.kernels.linalg.sorting import positive_median, sort_rows
from splinterjax.kernels.runtime.shards import replicated

COLUMN_ROWS = 2**10
_QUANTILES = 16


class Columns(NamedTuple):
    """Each column's resolution and quantiles, after its `offsets` were taken out."""

    offsets: Float[Array, " dim"]
    gaps: Float[Array, " dim"]
    quantiles: Float[Array, "dim quantiles"]


def sample_rows(count: int, weights: Array | None, size: int) -> tuple[Array | np.ndarray, Array]:
    """The indices of at most `size` rows that stand for all `count`, and their weights."""
    weights = None if weights is None else replicated(weights)
    if count <= size:
        return np.arange(count), jnp.ones(count) if weights is None else weights
    # Multiples of the golden ratio are evenly spread, and fall in step with no period of the data.
    spots = np.sort(np.arange(1, size + 1) * (math.sqrt(5) - 1) / 2 % 1)
    if weights is None:
        return (spots * count).astype(int), jnp.ones(size)
    indices = choose_components(weights, jnp.asarray(spots, weights.dtype))
    return indices, (weights[indices] > 0).astype(weights.dtype)


@jax.jit
def describe(rows: Array, weights: Array, offsets: Array) -> Columns:
    """The columns of the rows that have positive weight.

    A gap is the median step between distinct values. A constant column takes its magnitude, and a
    column of zeros the other columns' median.
    """
    ordered = sort_rows(jnp.where(weights[None] > 0, rows.T, jnp.inf))
    gaps = positive_median(jnp.diff(ordered, prepend=ordered[:, :1]))
    gaps = jnp.where(jnp.isfinite(gaps), gaps, jnp.abs(ordered[:, 0] + offsets))
    typical = positive_median(gaps)
    gaps = jnp.where(gaps > 0, gaps, jnp.where(jnp.isfinite(typical), typical, 1))
    places = jnp.arange(_QUANTILES + 1) * (jnp.sum(weights > 0) - 1) // _QUANTILES
    return Columns(offsets, gaps, ordered[:, places])


def without_units(rows: Float[Array, "n dim"], columns: Columns) -> Float[Array, "n dim"]:
    """Each column over the length that its values cover, with its outer tails drawn in.

    That length leaves out the empty space between clusters, which a deviation would count.
    """
    steps = jnp.diff(columns.quantiles)
    lengths = positive_median(steps) * jnp.sum(steps > 0, axis=1).clip(1)
    low, middle, high = (columns.quantiles[None, :, j] for j in (1, _QUANTILES // 2, -2))
    body = rows.clip(low, high)
    return (body - middle) / lengths[None] + jnp.arcsinh((rows - body) / lengths[None])
