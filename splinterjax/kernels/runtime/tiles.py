"""Cutting work into tiles that fit a CPU's cache or bound an accelerator's memory.

Lengths depend on the device, so choose them inside a function that `dispatch` traces for its
device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from splinterjax.core.numerics import ceil_div, round_up
from splinterjax.core.pytrees import batch_size
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.dispatch import per_device
from splinterjax.kernels.runtime.references import needs_reference, tuned_form_of
from splinterjax.kernels.runtime.single_evaluation import evaluated_once

# The size of a tile's largest array on a CPU. Work that passes over its tile in place is faster
# in the shared cache, and work that is tiled again inside only needs to fit the memory.
CORE_CACHE, SHARED_CACHE, MEMORY = 2**19, 2**21, 2**28
# Work holds up to ten arrays of a tile's size, which stays under 4 GB.
_ACCELERATOR_TILE_BYTES = 3 * 2**27
LANES = 16  # float32 values in a CPU's widest vector register


def tile_length(count: int, item_bytes: int, multiple: int = LANES, fit: int = CORE_CACHE) -> int:
    """How many of `count` items to take at a time; a divisor if one is near, to save padding."""
    if needs_reference() or jax.export.is_symbolic_dim(count * item_bytes):
        return jax.core.max_dim(count, 1)
    budget = fit if on_cpu() else _ACCELERATOR_TILE_BYTES
    longest = max(budget // max(item_bytes, 1) // multiple, 1) * multiple
    if count <= longest:
        return max(count, 1)
    tiles = ceil_div(count, longest)
    even = (count // n for n in range(tiles, 2 * tiles) if count % (n * multiple) == 0)
    return next(even, round_up(ceil_div(count, tiles), multiple))


def fold_tiles(step: Callable[[Any, Array], Any], carry: Any, count: int, length: int) -> Any:
    """Repeat `carry = step(carry, first)` for the first item of each tile of `count` items."""

    def advance(state: tuple[Any, Array], _: None) -> tuple[tuple[Any, Array], None]:
        return (step(*state), state[1] + length), None

    return loops.scan(advance, (carry, jnp.int32(0)), length=ceil_div(count, length))[0][0]


def take_tile(items: Any, first: Array, length: int, axis: int = 0) -> Any:
    """`length` items from `first`, stepping back to fit. `is_new` marks those not repeated."""
    take = partial(lax.dynamic_slice_in_dim, axis=axis, allow_negative_indices=False)
    return jax.tree.map(lambda leaf: take(leaf, first, length), items)


def take_rows_tile(rows: Array, first: Array, length: int) -> Array:
    """`take_tile` of a table, for work that transposes the tile.

    Without the barrier, a GPU's compiler transposes the whole table before the loop.
    """
    if length == len(rows):
        return rows
    tile = take_tile(rows, first, length)
    return tile if on_cpu() else lax.optimization_barrier(tile.ravel()).reshape(tile.shape)


def is_new(first: Array, length: int, count: int) -> Array:
    """Which items of `take_tile`'s were in no earlier tile."""
    return jnp.arange(length) >= first - (count - length)


def in_tiles(function: Callable[[Array, int], Any], count: int, longest: int, axis: int = 0) -> Any:
    """Join the arrays of `function(start, length)` along an axis.

    The last tile overlaps, so unlike `map_tiles` this pads and copies no input. Do not
    differentiate it: each slice's gradient would be as large as the whole.
    """
    if count <= longest:
        return function(jnp.int32(0), count)
    length = ceil_div(count, ceil_div(count, longest))
    length = min(round_up(length, LANES), longest) if length > LANES else length
    tile = jax.jit(lambda start: function(start, length))

    def step(joined: Any, first: Array) -> Any:
        start = jnp.minimum(first, count - length)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
        return jax.tree.map(put, joined, tile(start))

    def whole(part: Any) -> Array:
        empty = lax.empty((*part.shape[:axis], count, *part.shape[axis + 1 :]), part.dtype)
        if not part.sharding.mesh.explicit_axes:
            return empty
        # It must name the tiles' mesh, even where no mesh is set and only an input has one.
        with jax.sharding.use_abstract_mesh(part.sharding.mesh):
            return loops.on_mesh(empty)

    traced, shapes = jax.make_jaxpr(tile, return_shape=True)(jnp.int32(0))
    empty = jax.tree.unflatten(jax.tree.structure(shapes), map(whole, traced.out_avals))
    return fold_tiles(step, empty, count, length)


def sum_tiles(
    of_tile: Callable[[Array, Array], Any], rows: Array, weights: Array | None, length: int
) -> Any:
    """The sum of `of_tile(rows, weights)` over tiles. Rows that two tiles share count in one."""
    count, length = len(rows), min(length, len(rows))

    @jax.jit
    def tile(first: Array) -> Any:
        own = jnp.ones(length, rows.dtype) if weights is None else take_tile(weights, first, length)
        counted = jnp.expand_dims(is_new(first, length, count), range(1, own.ndim))
        return of_tile(take_rows_tile(rows, first, length), jnp.where(counted, own, 0))

    def add(sums: tuple[Any, Any], first: Array) -> tuple[Any, Any]:
        # Kahan's summation: thousands of tiles would otherwise cost float32 several digits.
        total, new = sums[0], jax.tree.map(jnp.add, tile(first), sums[1])
        lost = jax.tree.map(lambda a, b: b - ((a + b) - a), total, new)
        return jax.tree.map(jnp.add, total, new), lost

    if count == length:
        return tile(jnp.int32(0))
    zeros = jax.tree.map(jnp.zeros_like, tile.eval_shape(jnp.int32(0)))
    return fold_tiles(add, (zeros, zeros), count, length)[0]


def stack_tiles(items: Array, length: int) -> Array:
    """A stack of whole tiles. Real items fill the last, since zeros could put NaN in a gradient."""
    spare = -len(items) % length
    whole = jnp.concatenate([items, items[:spare]]) if spare else items
    return whole.reshape(len(whole) // length, length, *items.shape[1:])


def map_tiles(function: Callable[[Any], Any], items: Any, length: int) -> Any:
    """Apply a batched `function` to `length` items at a time. It can be differentiated."""
    count = batch_size(items)
    if count <= length:
        return function(items)
    tiles = jax.tree.map(lambda leaf: stack_tiles(leaf, length), items)
    # Fused into the store of its result, a tile's last step would not be vectorised.
    _, tiles = loops.scan(lambda _, tile: (None, materialise(function(tile))), None, tiles)
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:count], tiles)


@per_device
def _materialise(tree: Any) -> Any:
    return evaluated_once(tree) if on_cpu() else tree


_stored = jax.custom_jvp(lambda tree: _materialise(tree))
_stored.defjvp(lambda primals, tangents: (_stored(*primals), *tangents))


@tuned_form_of(lambda tree: tree)
def materialise(tree: Any) -> Any:
    """The same arrays. A CPU stores them here, where fusing would stop XLA from vectorising."""
    return _stored(loops.vary_together(tree))
