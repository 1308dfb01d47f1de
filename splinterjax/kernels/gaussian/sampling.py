"""Drawing from a mixture's moments: noise, the choice of components, and their covariances."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.core.numerics import ceil_div, round_up
from splinterjax.kernels.gaussian import formulas
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.dispatch import each_item, per_device
from splinterjax.kernels.runtime.references import tuned_form_of
from splinterjax.kernels.runtime.tiles import LANES, map_tiles, materialise, tile_length

_TILE_VALUES = 2**14  # the same on every device, so that a key gives the same draws
_FEW_COMPONENTS = 24
# From this many multiplications to a draw, sorting the draws by component saves time.
_MIN_GROUPED_WORK = 2**13
_GROUP_ROWS = 128


def draw_noise(key: Array, n: int, like: Array, uniforms: int = 1) -> tuple[Array, Array]:
    """From one call of the generator, `n` rows of uniforms and `n` of normals `like` a mean."""
    dtype, dim, split = like.dtype, like.shape[-1], n * uniforms
    # Kept flat and stored: over a short last axis, XLA compiles for seconds and does not vectorise.
    signed = jax.random.uniform(key, (split + n * dim,), dtype, jnp.finfo(dtype).epsneg - 1, 1)
    signed = materialise(signed)
    normals = materialise(math.sqrt(2) * lax.erf_inv(signed[split:]))
    return (signed[:split].reshape(n, uniforms) + 1) / 2, normals.reshape(n, dim)


def draw_normals(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """`jax.random.normal`. Fused into a loop over a short last axis, it is three times slower."""
    return materialise(jax.random.normal(key, (math.prod(shape),), dtype)).reshape(shape)


def choose_components(weights: Array, uniform: Array) -> Array:
    """Invert the weights' distribution function."""
    ends = jnp.cumsum(weights)
    method = "compare_all" if len(weights) <= 64 else "scan"
    return jnp.searchsorted(ends, uniform * ends[-1], side="right", method=method).clip(
        max=len(weights) - 1
    )


def _in_groups(factors: Array, chosen: Array, normals: Array) -> Array:
    """Each row times its factor, by padding the rows of each component to whole products."""
    (n, dim), k = normals.shape, len(factors)
    length = ceil_div(n, 2 * k)
    counts = jnp.bincount(chosen, length=k)
    spare = -counts % length
    order = jnp.argsort(chosen)
    places = jnp.arange(n) + (jnp.cumsum(spare) - spare)[chosen[order]]
    starts = length * jnp.arange(n // length + k)
    owners = jnp.searchsorted(jnp.cumsum(counts + spare), starts, "right", method="compare_all")
    sources = jnp.zeros_like(order, shape=len(starts) * length).at[places].set(order)
    products = matmul(normals[sources].reshape(-1, length, dim), factors[owners.clip(max=k - 1)].mT)
    return products.reshape(-1, dim)[jnp.zeros_like(places).at[order].set(places)]


def _is_grouped(k: int, dim: int) -> bool:
    return k > 2 and min(k, _FEW_COMPONENTS) * dim**2 >= _MIN_GROUPED_WORK


@tuned_form_of(formulas.colour)
@per_device
def colour(
    means: Array, factors: Array, chosen: Array, normals: Float[Array, "n dim"]
) -> Float[Array, "n dim"]:
    """`formulas.colour`, by whichever products are cheapest."""
    if factors.ndim == 2:
        return formulas.colour(means, factors, chosen, normals)
    k, dim = means.shape
    grouped, few = _is_grouped(k, dim) and len(chosen) >= 8 * k, k <= _FEW_COMPONENTS

    @jax.checkpoint
    def tile(items: tuple[Array, Array]) -> Array:
        index, rows = items
        if grouped:
            return means[index] + _in_groups(factors, index, rows)
        # A product with every factor beats gathering one per row, until the factors are many.
        if few:
            every = matmul(rows, factors.reshape(k * dim, dim).T).reshape(-1, dim)
            return means[index] + every[k * jnp.arange(len(rows)) + index]
        return formulas.colour(means, factors, index, rows)

    item_bytes = dim * (k if few else dim) * means.itemsize
    length = tile_length(len(chosen), item_bytes, k * _GROUP_ROWS if grouped else LANES)
    return map_tiles(tile, (chosen, normals), length)


@per_device
def draw(key: Array, weights: Array, means: Array, factors: Array, n: int) -> Float[Array, "n dim"]:
    """`n` draws from a mixture, a tile at a time."""
    k, dim = means.shape
    length = round_up(ceil_div(_TILE_VALUES, dim), k * _GROUP_ROWS if _is_grouped(k, dim) else 64)

    def tile(key: Array) -> Array:
        uniform, normals = draw_noise(key, min(length, n), means)
        return colour(means, factors, choose_components(weights, uniform[:, 0]), normals)

    if n <= length:
        return tile(key)
    keys = jax.random.split(key, ceil_div(n, length))
    together = 1 if on_cpu() else tile_length(len(keys), length * means.nbytes, multiple=1)
    return map_tiles(partial(each_item, tile), keys, together).reshape(-1, dim)[:n]
