"""Rules for `jax.vmap` that keep a large batch in cache, in bounded memory and on its devices."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from splinterjax.core.checks import is_concrete
from splinterjax.core.pytrees import batch_size, merge, pick, select
from splinterjax.kernels.runtime.devices import device, tracing_for
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel, per_device
from splinterjax.kernels.runtime.tiles import (
    CORE_CACHE,
    MEMORY,
    in_tiles,
    map_tiles,
    materialise,
    take_tile,
    tile_length,
)

Leaves = list[Array]


def flattened(function: Callable[..., Any], *args: Any) -> tuple[Callable[[Leaves], Any], Leaves]:
    """`function` of one flat list, and that list: any traced values in its closure, then `args`.

    A kernel cannot see into a closure.
    """
    leaves, structure = jax.tree.flatten(args)
    leaves = [jnp.asarray(leaf) for leaf in leaves]

    @jax.jit
    def evaluate(leaves: Leaves) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    with tracing_for(device()):  # as a kernel will trace it, so that this trace is reused
        traced, shapes = jax.make_jaxpr(evaluate, return_shape=True)(leaves)
    if is_concrete(traced.consts):
        return evaluate, leaves  # a jaxpr is tied to its mesh; a function can be traced again
    split = len(traced.consts)

    def replay(leaves: Leaves) -> Any:
        outputs = jax.core.eval_jaxpr(traced.jaxpr, leaves[:split], *leaves[split:])
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return replay, [*traced.consts, *leaves]


def batch_in_tiles(
    function: Callable[..., Any], args: tuple, item_bytes: int, fit: int = CORE_CACHE
) -> Any:
    """`function(*args)` for a tuned form's batch, one tile of its items at a time."""
    count = batch_length(args)
    longest = tile_length(count, item_bytes, 1, fit)
    if count <= longest:
        return function(*args)
    leaves, structure = jax.tree.flatten(args)
    varies = [len(leaf) > 1 for leaf in leaves]

    def tile(start: Array, length: int) -> Any:
        own = materialise(take_tile(pick(varies, leaves), start, length))
        parts = merge(varies, own, pick(varies, leaves, False))
        return materialise(function(*jax.tree.unflatten(structure, parts)))

    return in_tiles(tile, count, longest)


@kernel(lambda function, item_bytes, fit, leaves: function(leaves))
def _in_tiles(function: Callable[[Leaves], Any], item_bytes: int, fit: int, leaves: Leaves) -> Any:
    return batch_in_tiles(partial(each_item, function), (leaves,), item_bytes, fit)


def tiled_under_vmap(
    function: Callable[..., Any], item_bytes: int, fit: int = CORE_CACHE
) -> Callable[..., Any]:
    """`function` of arrays, made to take a `vmap` batch a tile at a time, on each of its devices.

    `item_bytes` is the size of one item's largest array. Its derivatives are not tiled.
    """

    def call(*args: Any) -> Any:
        evaluate, leaves = flattened(function, *args)
        return _in_tiles(evaluate, item_bytes, fit, leaves)

    return call


def bounded_under_vmap(function: Callable[..., Any], item_bytes: int) -> Callable[..., Any]:
    """`tiled_under_vmap` in tiles as long as memory allows, for work that is tiled again inside."""
    return tiled_under_vmap(function, item_bytes, MEMORY)


@per_device
def map_items(function: Callable[..., Any], item_bytes: int, items: Any, *shared: Any) -> Any:
    """`jax.vmap` of `function(item, *shared)` over `items`, in bounded memory."""
    length = tile_length(batch_size(items), item_bytes, multiple=1)
    return map_tiles(jax.vmap(lambda item: function(item, *shared)), items, length)


@custom_vmap
def _any_in_batch(flag: Array) -> Array:
    return flag


@_any_in_batch.def_vmap
def _(size: int, varying: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(flags.any()), False


def when(condition: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if `condition`. Under `vmap` it is skipped unless some member needs it."""
    computed = lax.cond(_any_in_batch(condition), compute, lambda: otherwise)
    return select(condition, computed, otherwise)
