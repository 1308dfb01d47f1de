"""EM's start: k-means on a sample of the rows, with the columns' units taken out."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.gaussian.clusters import cluster_scatter, distances_to
from splinterjax.kernels.gaussian.sampling import choose_components
from splinterjax.kernels.linalg.sorting import is_least
from splinterjax.stats.covariances import inverse_and_logdet
from splinterjax.stats.em.columns import Columns, without_units
from splinterjax.stats.em.moments import DIAGONAL_TYPES, maximise
from splinterjax.stats.mixture import Mixture

_LLOYD_STEPS = 12


def start_rows(components: int) -> int:
    """How many rows the start reads."""
    return max(2**13, 32 * components)


def _means(shares: Array, rows: Array, otherwise: Array) -> Array:
    totals = shares.sum(axis=1, keepdims=True)
    return jnp.where(totals > 0, matmul(shares, rows) / jnp.where(totals > 0, totals, 1), otherwise)


def _kmeans(spots: Array, points: Float[Array, "n dim"], weights: Array) -> Float[Array, "k n"]:
    """Each point's weight, placed in its cluster's row. `spots` are uniform draws."""
    distances = partial(distances_to, columns=points.T, norms=jnp.sum(points**2, axis=1))

    def add_centre(nearest: Array, trials: Array) -> tuple[Array, Array]:
        """Greedy k-means++: the best of a few points that are drawn by squared distance."""
        chances = weights * jnp.where(jnp.isfinite(nearest), nearest, 0)
        candidates = points[choose_components(jnp.where(chances.any(), chances, weights), trials)]
        after = jnp.minimum(nearest[None], distances(candidates))
        best = jnp.argmin(matmul(after, weights))
        return after[best], candidates[best]

    def lloyd(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        shares = is_least(distances(carry[0])) * weights[None]
        return (_means(shares, points, carry[0]), shares), None

    _, centres = lax.scan(add_centre, jnp.full_like(weights, jnp.inf), spots)
    start = centres, jnp.zeros((len(centres), len(points)), points.dtype)
    return lax.scan(lloyd, start, length=_LLOYD_STEPS)[0][1]


@partial(jax.jit, static_argnums=(4, 5))
def kmeans_start(
    key: Array, rows: Array, weights: Array, columns: Columns, components: int, covariance: str
) -> Mixture:
    """The moments of the likelier of two clusterings, which weigh the columns differently."""
    weights, points = weights.astype(rows.dtype), without_units(rows, columns)
    middle = columns.quantiles[None, :, columns.quantiles.shape[1] // 2]
    # A column of far-apart clusters outweighs the others in the first view, and less in the second.
    deviations = jnp.sqrt(matmul(weights, points**2) / weights.sum())
    second = points * jnp.where(deviations > 0, lax.rsqrt(deviations), 0)[None]
    views = jnp.stack([points, rows - middle if covariance == "spherical" else second])

    def cluster(view: tuple[Array, Array]) -> tuple[Mixture, Array]:
        shares = _kmeans(*view, weights)
        centres = middle + _means(shares, rows - middle, jnp.zeros_like(middle))
        scatter = cluster_scatter(centres, shares, rows, covariance in DIAGONAL_TYPES)
        start = maximise(centres, shares.sum(axis=1), scatter, columns, covariance)
        logs = jnp.log(start.weights) - inverse_and_logdet(start.covariances)[1] / 2
        return start, jnp.sum(jnp.where(start.weights > 0, start.weights * logs, 0))

    spots = jax.random.uniform(key, (2, components, 2 + int(math.log(components))), rows.dtype)
    starts, scores = lax.map(cluster, (spots, views))
    return starts[(scores[1] > scores[0]).astype(int)]
