"""What EM reads from a sample of the rows: a k-means++ start, and each column's resolution."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.shards import replicated
from splinterjax.kernels.tiles import materialise
from splinterjax.stats.distance_tiles import squared_distances
from splinterjax.stats.mixture import Mixture
from splinterjax.stats.moments import maximise, weighted_sums
from splinterjax.stats.sampling import choose_components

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


def _sorted(values: Array) -> Array:
    """Each row in order. XLA sorts integers several times faster than floats."""

    def flip(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    bits = lax.bitcast_convert_type(values, f"int{8 * values.itemsize}")
    return lax.bitcast_convert_type(flip(lax.sort(flip(bits), is_stable=False)), values.dtype)


def _positive_median(values: Array) -> Array:
    """The median of each row's positive, finite entries; infinite if it has none."""
    usable = (values > 0) & jnp.isfinite(values)
    width = 8 * values.itemsize
    bits = lax.bitcast_convert_type(jnp.where(usable, values, jnp.inf), f"int{width}")
    middle = (usable.sum(axis=-1, keepdims=True) - 1).clip(0) // 2

    # Positive floats are ordered as their bits, which are found one by one, faster than by a sort.
    def add_bit(found: Array, bit: Array) -> tuple[Array, None]:
        below = jnp.sum(bits < (found | bit), axis=-1, keepdims=True, dtype=jnp.float32)
        return jnp.where(below <= middle, found | bit, found), None

    powers = 1 << jnp.arange(width - 2, -1, -1, dtype=bits.dtype)
    found, _ = lax.scan(add_bit, jnp.zeros_like(middle, bits.dtype), powers)
    return lax.bitcast_convert_type(found[..., 0], values.dtype)


@jax.jit
def column_gaps(rows: Array, weights: Array, centre: Array) -> Float[Array, " dim"]:
    """The median gap between each column's distinct values, among rows of positive weight.

    A constant column takes its magnitude, and a column of zeros the other columns' median.
    """
    ordered = _sorted(jnp.where(weights[None] > 0, rows.T, jnp.inf))
    gaps = _positive_median(jnp.diff(ordered, prepend=ordered[:, :1]))
    gaps = jnp.where(jnp.isfinite(gaps), gaps, jnp.abs(ordered[:, 0] + centre))
    typical = _positive_median(gaps)
    return jnp.where(gaps > 0, gaps, jnp.where(jnp.isfinite(typical), typical, 1))


def _plus_plus(key: Array, rows: Array, columns: Array, weights: Array, components: int) -> Array:
    """Greedy k-means++: each centre is the best of a few rows drawn by squared distance."""
    spots = jax.random.uniform(key, (components, 2 + int(math.log(components))), rows.dtype)

    def add_centre(nearest: Array, trial_spots: Array) -> tuple[Array, Array]:
        chances = weights * nearest
        candidates = rows[
            choose_components(jnp.where(chances.any(), chances, weights), trial_spots)
        ]
        after = jnp.minimum(nearest[None], squared_distances(materialise(candidates.T), columns))
        best = jnp.argmin(matmul(after, weights))
        return after[best], candidates[best]

    first = rows[choose_components(weights, spots[0, :1])]
    _, others = lax.scan(add_centre, squared_distances(first.T, columns)[0], spots[1:])
    return jnp.concatenate([first, others])


@partial(jax.jit, static_argnums=4)
def kmeans_start(key: Array, rows: Array, weights: Array, gaps: Array, components: int) -> Mixture:
    """The moments of the clusters that Lloyd's steps find from k-means++ centres."""
    weights, columns = weights.astype(rows.dtype), materialise(rows.T)
    labels = jnp.arange(components, dtype=rows.dtype)[:, None]

    def lloyd(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        centres = carry[0]
        squares = materialise(squared_distances(centres.T, columns))
        # Two plain minima are vectorised, and `argmin` is not.
        closest = jnp.where(squares == squares.min(axis=0, keepdims=True), labels, components)
        shares = (closest.min(axis=0, keepdims=True) == labels) * weights[None]
        totals = shares.sum(axis=1, keepdims=True)
        means = matmul(shares, rows) / jnp.where(totals > 0, totals, 1)
        return (jnp.where(totals > 0, means, centres), shares), None

    start = (
        _plus_plus(key, rows, columns, weights, components),
        jnp.zeros((components, len(rows)), rows.dtype),
    )
    (centres, shares), _ = lax.scan(lloyd, start, length=_LLOYD_STEPS)

    def one_cluster(cluster: tuple[Array, Array]) -> tuple[Array, Array]:
        totals, scatter = weighted_sums((columns - cluster[0][:, None])[None], cluster[1][None])
        return totals[0], scatter[0]

    return maximise(centres, *lax.map(one_cluster, (centres, shares)), gaps)
