"""What EM reads from a sample of the rows: a k-means++ start, and each column's resolution."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.batching import map_items
from splinterjax.kernels.distances import squared_distances_to
from splinterjax.kernels.moments import weighted_sums
from splinterjax.kernels.order import is_least, positive_median, sort_rows
from splinterjax.kernels.sampling import choose_components
from splinterjax.kernels.shards import replicated
from splinterjax.stats.mixture import Mixture
from splinterjax.stats.moments import maximise

START_ROWS = 2**14
GAP_ROWS = 2**10
_LLOYD_STEPS = 12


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
def column_gaps(rows: Array, weights: Array, centre: Array) -> Float[Array, " dim"]:
    """The median gap between each column's distinct values, among rows of positive weight.

    A constant column takes its magnitude, and a column of zeros the other columns' median.
    """
    ordered = sort_rows(jnp.where(weights[None] > 0, rows.T, jnp.inf))
    gaps = positive_median(jnp.diff(ordered, prepend=ordered[:, :1]))
    gaps = jnp.where(jnp.isfinite(gaps), gaps, jnp.abs(ordered[:, 0] + centre))
    typical = positive_median(gaps)
    return jnp.where(gaps > 0, gaps, jnp.where(jnp.isfinite(typical), typical, 1))


def _plus_plus(key: Array, rows: Array, columns: Array, weights: Array, components: int) -> Array:
    """Greedy k-means++: each centre is the best of a few rows drawn by squared distance."""
    spots = jax.random.uniform(key, (components, 2 + int(math.log(components))), rows.dtype)

    def add_centre(nearest: Array, trial_spots: Array) -> tuple[Array, Array]:
        chances = weights * nearest
        candidates = rows[
            choose_components(jnp.where(chances.any(), chances, weights), trial_spots)
        ]
        after = jnp.minimum(nearest[None], squared_distances_to(candidates, columns))
        best = jnp.argmin(matmul(after, weights))
        return after[best], candidates[best]

    first = rows[choose_components(weights, spots[0, :1])]
    _, others = lax.scan(add_centre, squared_distances_to(first, columns)[0], spots[1:])
    return jnp.concatenate([first, others])


def _cluster_sums(cluster: tuple[Array, Array], columns: Array) -> tuple[Array, Array]:
    totals, scatter = weighted_sums((columns - cluster[0][:, None])[None], cluster[1][None])
    return totals[0], scatter[0]


@partial(jax.jit, static_argnums=4)
def kmeans_start(key: Array, rows: Array, weights: Array, gaps: Array, components: int) -> Mixture:
    """The moments of the clusters that Lloyd's steps find from k-means++ centres."""
    weights, columns = weights.astype(rows.dtype), rows.T

    def lloyd(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        centres = carry[0]
        shares = is_least(squared_distances_to(centres, columns)) * weights[None]
        totals = shares.sum(axis=1, keepdims=True)
        means = matmul(shares, rows) / jnp.where(totals > 0, totals, 1)
        return (jnp.where(totals > 0, means, centres), shares), None

    start = (
        _plus_plus(key, rows, columns, weights, components),
        jnp.zeros((components, len(rows)), rows.dtype),
    )
    (centres, shares), _ = lax.scan(lloyd, start, length=_LLOYD_STEPS)
    sums = map_items(_cluster_sums, columns.nbytes, (centres, shares), columns)
    return maximise(centres, *sums, gaps)
