"""EM's start: k-means on a sample of the rows, with the columns' units taken out."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.gaussian.moments import cluster_scatter
from splinterjax.kernels.gaussian.sampling import choose_components
from splinterjax.kernels.linalg.dense import eigh
from splinterjax.kernels.linalg.distances import distances_to
from splinterjax.kernels.linalg.sorting import is_least
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.batching import bounded_under_vmap
from splinterjax.stats.covariances import DIAGONAL_TYPES, inverse_and_logdet
from splinterjax.stats.em.columns import without_units
from splinterjax.stats.em.moments import Constraints, maximise
from splinterjax.stats.mixture import Mixture

_LLOYD_STEPS = 12
_MOST_WHITENED_DIM = 32  # in more, whitening drowns clusters in noise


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
        shares = jnp.where(is_least(distances(carry[0])), weights[None], 0)
        return (_means(shares, points, carry[0]), shares), None

    _, centres = loops.scan(add_centre, jnp.full_like(weights, jnp.inf), spots)
    start = centres, jnp.zeros((len(centres), len(points)), points.dtype)
    return loops.scan(lloyd, start, length=_LLOYD_STEPS)[0][1]


def _whitened(rows: Float[Array, "n dim"], weights: Array) -> Float[Array, "n dim"]:
    """The rows with a covariance of about the identity, where thin, tilted clusters stand apart."""
    shares = weights / weights.sum()
    offsets = rows - matmul(shares, rows)[None]
    squares = matmul(shares, offsets**2)
    offsets *= lax.rsqrt(jnp.where(squares > 0, squares, 1))[None]
    spreads, axes = eigh(matmul(offsets.T * shares[None], offsets))
    return matmul(offsets, axes * lax.rsqrt(spreads.clip(1e3 * jnp.finfo(rows.dtype).eps))[None])


def _likeliest_start(
    key: Array, rows: Array, weights: Array, constraints: Constraints, components: int
) -> Mixture:
    """The moments of the likeliest of a few clusterings, which weigh the columns differently."""
    columns, covariance = constraints.columns, constraints.covariance
    weights, points = weights.astype(rows.dtype), without_units(rows, columns)
    middle = columns.quantiles[None, :, columns.quantiles.shape[1] // 2]
    # A column of far-apart clusters outweighs the others in the first view, and less in the second.
    deviations = jnp.sqrt(matmul(weights, points**2) / weights.sum())
    second = points * jnp.where(deviations > 0, lax.rsqrt(deviations), 0)[None]
    views = [points, rows - middle if covariance == "spherical" else second]
    if covariance not in DIAGONAL_TYPES and 1 < rows.shape[1] <= _MOST_WHITENED_DIM:
        views.append(_whitened(rows - middle, weights))

    def cluster(view: tuple[Array, Array]) -> tuple[Mixture, Array]:
        shares = _kmeans(*view, weights)
        centres = middle + _means(shares, rows - middle, jnp.zeros_like(middle))
        scatter = cluster_scatter(centres, shares, rows, covariance in DIAGONAL_TYPES)
        start = maximise(centres, shares.sum(axis=1), scatter, constraints)
        logs = jnp.log(start.weights) - inverse_and_logdet(start.covariances)[1] / 2
        return start, jnp.sum(jnp.where(start.weights > 0, start.weights * logs, 0))

    trials = 2 + int(math.log(components))
    spots = jax.random.uniform(key, (len(views), components, trials), rows.dtype)
    starts, scores = lax.map(cluster, (spots, jnp.stack(views)))
    return starts[jnp.argmax(jnp.where(jnp.isnan(scores), -jnp.inf, scores))]


@jax.jit(static_argnums=0)
def kmeans_start(
    components: int, key: Array, rows: Array, weights: Array, constraints: Constraints
) -> Mixture:
    """A start for EM from k-means. A `vmap` takes its tables in bounded memory."""
    start = bounded_under_vmap(partial(_likeliest_start, components=components))
    return start(key, rows, weights, constraints)
