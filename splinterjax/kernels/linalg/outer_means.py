"""Means of outer products over a long last axis, with gradients that a CPU runs twice as fast."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import einsum

Factors = Float[Array, "batch 3 side n"]


def mean_square(columns: Float[Array, "rows n"]) -> Float[Array, "rows rows"]:
    """The mean of each column times its transpose. Its gradient takes one product, and not two."""
    half = einsum("ak,bk->ab", columns, lax.stop_gradient(columns))
    return (half + half.T - lax.stop_gradient(half)) / columns.shape[1]


def _first_two(factors: Array) -> Array:
    batch, _, side, count = factors.shape
    return (factors[:, 0, :, None] * factors[:, 1, None]).reshape(batch, side**2, count)


@jax.custom_vjp
def mean_cubes(factors: Factors) -> Float[Array, "batch side side side"]:
    """For each three matrices, the mean outer product of their columns."""
    batch, _, side, count = factors.shape
    cubes = einsum("tmk,tck->tmc", _first_two(factors), factors[:, 2])
    return cubes.reshape(batch, side, side, side) / count


def _pull_back(factors: Array, slopes: Array) -> tuple[Array]:
    batch, _, side, count = factors.shape
    slopes = slopes.reshape(batch, side**2, side) / count
    pairs = einsum("tmc,tck->tmk", slopes, factors[:, 2]).reshape(batch, side, side, count)
    # These sums are spelt out, since XLA reduces a broadcast product far slower.
    first = sum(pairs[:, :, j] * factors[:, 1, j, None] for j in range(side))
    second = sum(pairs[:, j] * factors[:, 0, j, None] for j in range(side))
    return (jnp.stack([first, second, einsum("tmc,tmk->tck", slopes, _first_two(factors))], 1),)


mean_cubes.defvjp(lambda factors: (mean_cubes(factors), factors), _pull_back)
