"""Cutting work into tiles that fit a CPU's cache or bound an accelerator's memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_CPU_TILE_BYTES = 2**19
_ACCELERATOR_TILE_BYTES = 2**28
# Work that passes over its tile in place is faster on tiles this many times longer.
SHARED_CACHE = 4


def on_cpu() -> bool:
    """Whether programs traced now will run on a CPU by default."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) == "cpu"


def ceil_div(numerator: int, denominator: int) -> int:
    """Integer division, rounding up."""
    return -(-numerator // denominator)


def batch_size(tree: Any) -> int:
    """The length of the leading axis that a pytree's leaves share."""
    return jax.tree.leaves(tree)[0].shape[0]


def tile_length(count: int, item_bytes: int, multiple: int = 16) -> int:
    """How many of `count` items to take at a time; a divisor if one is near, to save padding."""
    budget = _CPU_TILE_BYTES if on_cpu() else _ACCELERATOR_TILE_BYTES
    longest = max(budget // max(item_bytes, 1) // multiple, 1) * multiple
    if count <= longest:
        return max(count, 1)
    tiles = ceil_div(count, longest)
    even = (count // n for n in range(tiles, 2 * tiles) if count % (n * multiple) == 0)
    return next(even, ceil_div(count, tiles * multiple) * multiple)


def map_tiles(function: Callable[[Any], Any], items: Any, length: int) -> Any:
    """Apply a batched `function` to `length` items at a time, compiling it once."""
    count = batch_size(items)
    if count <= length:
        return function(items)
    spare = -count % length

    def cut(leaf: jax.Array) -> jax.Array:
        # Real items fill the last tile, since zeros could put NaN into a gradient.
        whole = jnp.concatenate([leaf, leaf[:spare]]) if spare else leaf
        return whole.reshape((count + spare) // length, length, *leaf.shape[1:])

    tiles = jax.lax.map(function, jax.tree.map(cut, items))
    return jax.tree.map(lambda leaf: leaf.reshape(count + spare, *leaf.shape[2:])[:count], tiles)


def materialise(array: jax.Array) -> jax.Array:
    """`array`, computed once and stored. A barrier alone does not stop jax 0.10 from fusing."""
    return jax.lax.optimization_barrier(jax.lax.fori_loop(0, 2, lambda _, value: -value, array))
