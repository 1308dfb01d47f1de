"""Cutting work into tiles that fit a CPU's cache or bound an accelerator's memory.

`scan_tiles` is the one loop. Lengths depend on the device, so choose them inside a function that
`dispatch` traces for its device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.numerics import ceil_div, round_up
from splinterjax.core.pytrees import batch_size
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.dispatch import per_device
from splinterjax.kernels.runtime.references import needs_reference, tuned_form_of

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


def scan_tiles(
    step: Callable[[Any, Array, Any], tuple[Any, Any]],
    carry: Any,
    count: int,
    length: int,
    per_tile: Any = None,
) -> tuple[Any, Any]:
    """`lax.scan` of `step(carry, first, part)` over the tiles of `count` items.

    `first` is the tile's first item, and `part` is its row of `per_tile`.
    """
    if count <= length:
        carry, result = step(carry, jnp.int32(0), jax.tree.map(lambda leaf: leaf[0], per_tile))
        return carry, jax.tree.map(lambda leaf: leaf[None], result)

    def advance(state: tuple[Any, Array], part: Any) -> tuple[tuple[Any, Array], Any]:
        carry, result = step(*state, part)
        return (carry, state[1] + length), result

    (carry, _), results = loops.scan(
        advance, (carry, jnp.int32(0)), per_tile, ceil_div(count, length)
    )
    return carry, results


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

    def step(joined: Any, first: Array, _: None) -> tuple[Any, None]:
        start = jnp.minimum(first, count - length)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
        return jax.tree.map(put, joined, tile(start)), None

    def whole(part: Any) -> Array:
        empty = lax.empty((*part.shape[:axis], count, *part.shape[axis + 1 :]), part.dtype)
        if not part.sharding.mesh.explicit_axes:
            return empty
        # It must name the tiles' mesh, even where no mesh is set and only an input has one.
        with jax.sharding.use_abstract_mesh(part.sharding.mesh):
            return loops.on_mesh(empty)

    traced, shapes = jax.make_jaxpr(tile, return_shape=True)(jnp.int32(0))
    empty = jax.tree.unflatten(jax.tree.structure(shapes), map(whole, traced.out_avals))
    return scan_tiles(step, empty, count, length)[0]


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

    def add(sums: tuple[Any, Any], first: Array, _: None) -> tuple[tuple, None]:
        # Kahan's summation: thousands of tiles would otherwise cost float32 several digits.
        total, new = sums[0], jax.tree.map(jnp.add, tile(first), sums[1])
        lost = jax.tree.map(lambda a, b: b - ((a + b) - a), total, new)
        return (jax.tree.map(jnp.add, total, new), lost), None

    if count == length:
        return tile(jnp.int32(0))
    zeros = jax.tree.map(jnp.zeros_like, tile.eval_shape(jnp.int32(0)))
    return scan_tiles(add, (zeros, zeros), count, length)[0][0]


def map_tiles(function: Callable[[Any], Any], items: Any, length: int) -> Any:
    """Apply a batched `function` to `length` items at a time. It can be differentiated."""
    count = batch_size(items)
    if count <= length:
        return function(items)
    spare = -count % length

    def cut(leaf: Array) -> Array:
        # Real items fill the last tile, since zeros could put NaN into a gradient.
        whole = jnp.concatenate([leaf, leaf[:spare]]) if spare else leaf
        return whole.reshape((count + spare) // length, length, *leaf.shape[1:])

    def step(_: None, first: Array, tile: Any) -> tuple[None, Any]:
        # Fused into the store of its result, a tile's last step would not be vectorised.
        return None, materialise(function(tile))

    _, tiles = scan_tiles(step, None, count, length, jax.tree.map(cut, items))
    return jax.tree.map(lambda leaf: leaf.reshape(count + spare, *leaf.shape[2:])[:count], tiles)


@jax.jit
def through_idle_loop(tree: Any) -> Any:
    """The same arrays. On a CPU a barrier alone does not stop fusion, but even this loop does."""
    never = lax.optimization_barrier(np.False_)
    blank = partial(jax.tree.map, jnp.zeros_like)
    return lax.optimization_barrier(loops.while_loop(lambda now: now[0], blank, (never, tree))[1])


@per_device
def _materialise(tree: Any) -> Any:
    return through_idle_loop(tree) if on_cpu() else tree


_stored = jax.custom_jvp(lambda tree: _materialise(tree))
_stored.defjvp(lambda primals, tangents: (_stored(*primals), *tangents))


@tuned_form_of(lambda tree: tree)
def materialise(tree: Any) -> Any:
    """The same arrays. A CPU stores them here, where fusing would stop XLA from vectorising."""
    return _stored(loops.vary_together(tree))
