"""Cutting work into tiles that fit a CPU's cache or bound an accelerator's memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.integers import ceil_div, round_up
from splinterjax.kernels.devices import on_cpu

_CPU_TILE_BYTES = 2**19
_ACCELERATOR_TILE_BYTES = 2**28
# Work that passes over its tile in place is faster on tiles this many times longer.
SHARED_CACHE = 4
LANES = 16  # float32 values in the widest vector register


def batch_size(tree: Any) -> int:
    """The length of the leading axis that a pytree's leaves share."""
    return jax.tree.leaves(tree)[0].shape[0]


def tile_length(count: int, item_bytes: int, multiple: int = LANES) -> int:
    """How many of `count` items to take at a time; a divisor if one is near, to save padding."""
    budget = _CPU_TILE_BYTES if on_cpu() else _ACCELERATOR_TILE_BYTES
    longest = max(budget // max(item_bytes, 1) // multiple, 1) * multiple
    if count <= longest:
        return max(count, 1)
    tiles = ceil_div(count, longest)
    even = (count // n for n in range(tiles, 2 * tiles) if count % (n * multiple) == 0)
    return next(even, round_up(ceil_div(count, tiles), multiple))


def map_tiles(function: Callable[[Any], Any], items: Any, length: int) -> Any:
    """Apply a batched `function` to `length` items at a time, compiling it once."""
    count = batch_size(items)
    if count <= length:
        return function(items)
    spare = -count % length

    def cut(leaf: Array) -> Array:
        # Real items fill the last tile, since zeros could put NaN into a gradient.
        whole = jnp.concatenate([leaf, leaf[:spare]]) if spare else leaf
        return whole.reshape((count + spare) // length, length, *leaf.shape[1:])

    # Fused into the store of its result, a tile's last step would not be vectorised.
    tiles = lax.map(lambda tile: materialise(function(tile)), jax.tree.map(cut, items))
    return jax.tree.map(lambda leaf: leaf.reshape(count + spare, *leaf.shape[2:])[:count], tiles)


def in_tiles(function: Callable[[Array, int], Any], count: int, longest: int, axis: int = 0) -> Any:
    """Join the arrays of `function(start, length)` along an axis.

    The last tile overlaps, so unlike `map_tiles` this pads and copies no input. Do not
    differentiate it: each slice's gradient would be as large as the whole.
    """
    if count <= longest:
        return function(jnp.int32(0), count)
    tiles = ceil_div(count, longest)
    length = ceil_div(count, tiles)
    length = min(round_up(length, LANES), longest) if length > LANES else length
    tile = jax.jit(lambda start: function(start, length))

    def step(index: Array, joined: Any) -> Any:
        start = jnp.minimum(index * length, count - length).astype(jnp.int32)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
        return jax.tree.map(put, joined, tile(start))

    def whole(part: Any) -> Array:
        return lax.empty((*part.shape[:axis], count, *part.shape[axis + 1 :]), part.dtype)

    return lax.fori_loop(0, tiles, step, jax.tree.map(whole, tile.eval_shape(jnp.int32(0))))


@jax.custom_jvp
@jax.jit
def materialise(tree: Any) -> Any:
    """The same arrays, computed once and stored, so that XLA fuses nothing across this point."""
    if on_cpu():
        # A barrier alone does not stop fusion there. A loop does, even one that never runs.
        never = lax.optimization_barrier(np.False_)
        blank = partial(jax.tree.map, jnp.zeros_like)
        tree = lax.while_loop(lambda carry: carry[0], blank, (never, tree))[1]
    return lax.optimization_barrier(tree)


materialise.defjvp(lambda primals, tangents: (materialise(*primals), *tangents))
