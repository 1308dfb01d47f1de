"""A small mixture's log density at one point, for `vmap` over many mixtures and their points.

The batch goes last, where it fills the vector lanes, and the gradient comes in the same pass.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.logs import LOG_2PI, log_weighted_sum
from splinterjax.kernels.batching import batch_in_tiles
from splinterjax.kernels.dispatch import batch_length, kernel
from splinterjax.kernels.lane_algebra import total
from splinterjax.kernels.tiles import SHARED_CACHE, materialise

_MAX_DIM, _MAX_ENTRIES = 12, 2**11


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
    terms -= dim * LOG_2PI / 2
    if weights is not None:
        return log_weighted_sum(terms, weights, axis=0)
    assert logits is not None
    return jax.nn.logsumexp(terms + logits, axis=0) - jax.nn.logsumexp(logits, axis=0)


def _with_slopes(point: Point) -> tuple[Array, Point]:
    value, pull_back = jax.vjp(plain_point_density, point)
    return value, pull_back(jnp.ones_like(value))[0]


def _batch_last(function: Any, point: Point) -> Any:
    def of_tile(point: Point) -> Any:
        count = batch_length(point)
        whole = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape[1:])), point)
        last = materialise(jax.tree.map(lambda x: x.reshape(count, -1).T.ravel(), whole))
        found = function(jax.tree.map(lambda x, y: x.reshape(*y.shape[1:], count), last, whole))
        flat = materialise(jax.tree.map(lambda x: x.reshape(-1, count), found))
        first = materialise(jax.tree.map(lambda x: x.T.ravel(), flat))
        return jax.tree.map(lambda x, y: x.reshape(count, *y.shape[:-1]), first, found)

    return batch_in_tiles(of_tile, (point,), point.factors[0].nbytes, SHARED_CACHE)


_value = kernel(plain_point_density)(lambda point: _batch_last(plain_point_density, point))
_value_and_slopes = kernel(_with_slopes)(lambda point: _batch_last(_with_slopes, point))


@jax.custom_jvp
def point_density(point: Point) -> Array:
    """`plain_point_density`."""
    return _value(point)


@point_density.defjvp
def _point_density_jvp(primals: tuple[Point], tangents: tuple[Point]) -> tuple[Array, Array]:
    value, slopes = _value_and_slopes(*primals)
    return value, total(
        jax.tree.leaves(jax.tree.map(lambda a, b: jnp.sum(a * b), slopes, *tangents))
    )
