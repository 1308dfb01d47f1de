"""A small mixture's log density at one point, for `vmap` over many mixtures and their points.

The batch is laid out to fill the vector lanes, and the gradient comes in the same pass.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.core.numerics import LOG_2PI, log_weighted_sum
from splinterjax.kernels.linalg.sums import total
from splinterjax.kernels.runtime.batching import batch_in_tiles
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel
from splinterjax.kernels.runtime.pullbacks import Moving, value_and_slopes, with_slopes
from splinterjax.kernels.runtime.tiles import SHARED_CACHE, materialise

_MAX_DIM, _MAX_ENTRIES = 12, 2**11
_MAX_FLAT_SIDE = 32


class Point(NamedTuple):
    """One point and its mixture, which has either weights or logits. Any batch axis is last."""

    weights: Float[Array, " k"] | None
    logits: Float[Array, " k"] | None
    means: Float[Array, "k p"]
    factors: Float[Array, "k ..."]
    x: Float[Array, " p"]


def suits_points(spreads: Array) -> bool:
    """Whether a mixture with covariances or factors of this shape is small enough."""
    return spreads.size <= _MAX_ENTRIES and (spreads.ndim == 2 or spreads.shape[1] <= _MAX_DIM)


def _mixed(terms: Array, weights: Array | None, logits: Array | None, dim: int) -> Array:
    terms -= dim * LOG_2PI / 2
    if weights is not None:
        return log_weighted_sum(terms, weights, axis=0)
    assert logits is not None
    return jax.nn.logsumexp(terms + logits, axis=0) - jax.nn.logsumexp(logits, axis=0)


def plain_point_density(point: Point) -> Array:
    """log Σ_k w_k N(x; μ_k, L_k·L_kᵀ), by forward substitution."""
    weights, logits, means, factors, x = point
    dim, offsets = len(x), x[None] - means
    if factors.ndim == means.ndim:
        terms = -jnp.sum((offsets / factors) ** 2 / 2 + jnp.log(factors), axis=1)
    else:
        rows = [jnp.unstack(row, axis=1) for row in jnp.unstack(factors, axis=1)]
        solved: list[Array] = []
        for i, offset in enumerate(jnp.unstack(offsets, axis=1)):
            rest = offset - sum(map(jnp.multiply, rows[i], solved))
            solved.append(rest / rows[i][i])
        terms = -total(z**2 / 2 + jnp.log(rows[i][i]) for i, z in enumerate(solved))
    return _mixed(terms, weights, logits, dim)


def _flat_diagonals(point: Point) -> Array:
    """For a batch that is first. Products repeat and sum, where transposing would cost more."""
    count, k, dim = point.means.shape
    means, factors = point.means.reshape(count, -1), point.factors.reshape(count, -1)
    repeat = np.tile(np.eye(dim, dtype=means.dtype), k)
    add = np.repeat(np.eye(k, dtype=means.dtype), dim, axis=1)
    squares = ((matmul(point.x, repeat) - means) / factors) ** 2
    # Infinity would turn the product's zeros into NaN.
    squares = squares.clip(max=jnp.finfo(means.dtype).max)
    terms = -matmul(add, (squares / 2 + jnp.log(factors)).T)
    weights, logits = materialise(jax.tree.map(jnp.transpose, point[:2]))
    return _mixed(terms, weights, logits, dim)


def _of_tile(moving: Moving, point: Point) -> Any:
    count, is_diagonal = batch_length(point), point.factors.ndim == 3
    if is_diagonal and point.factors.shape[2] > _MAX_FLAT_SIDE:  # its columns fill the lanes
        return each_item(partial(value_and_slopes, plain_point_density, moving), point)
    point = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape[1:])), point)
    if is_diagonal and point.factors.shape[1] <= _MAX_FLAT_SIDE:
        return value_and_slopes(_flat_diagonals, moving, point)
    last = materialise(jax.tree.map(lambda x: x.reshape(count, -1).T.ravel(), point))
    last = jax.tree.map(lambda x, y: x.reshape(*y.shape[1:], count), last, point)
    found = value_and_slopes(plain_point_density, moving, last)
    flat = materialise(jax.tree.map(lambda x: x.reshape(-1, count), found))
    first = materialise(jax.tree.map(lambda x: x.T.ravel(), flat))
    return jax.tree.map(lambda x, y: x.reshape(count, *y.shape[:-1]), first, found)


@kernel(partial(value_and_slopes, plain_point_density))
def _tuned(moving: Moving, point: Point) -> Any:
    item_bytes = point.factors[0].nbytes
    return batch_in_tiles(partial(_of_tile, moving), (point,), item_bytes, SHARED_CACHE)


def point_density(point: Point) -> Array:
    """`plain_point_density`."""
    return with_slopes(_tuned, point)
