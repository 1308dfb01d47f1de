"""Running a large batch in cache, in bounded memory, and on all of its devices or cores."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend.core import jaxprs_in_params

from splinterjax.core.checks import is_concrete
from splinterjax.core.pytrees import batch_size, merge, pick
from splinterjax.kernels.runtime.devices import device, on_cpu, tracing_for
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel, per_device
from splinterjax.kernels.runtime.references import needs_reference
from splinterjax.kernels.runtime.tiles import (
    CORE_CACHE,
    MEMORY,
    in_tiles,
    map_tiles,
    materialise,
    take_tile,
    tile_length,
)

R = TypeVar("R")
Leaves = list[Array]


class Flat(NamedTuple):
    """A call as a kernel takes it, which cannot see into a closure.

    `leaves` has any traced values in the function's closure, and then its arguments.
    `item_bytes` is the most that any one of its operations writes.
    """

    function: Callable[[Leaves], Any]
    leaves: Leaves
    item_bytes: int


def _most_written(jaxpr: Any) -> int:
    most = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("broadcast_in_dim", "mul"):
            continue  # a product that is summed at once is never stored
        types = [result.aval for result in equation.outvars]
        written = sum(math.prod(each.shape) * each.dtype.itemsize for each in types)
        most = max(most, written, *map(_most_written, jaxprs_in_params(equation.params)))
    return most


def flattened(function: Callable[..., Any], *args: Any) -> Flat:
    """Trace `function(*args)`, to find what it closes over and how much memory it needs."""
    leaves, structure = jax.tree.flatten(args)
    leaves = [jnp.asarray(leaf) for leaf in leaves]

    @jax.jit
    def evaluate(leaves: Leaves) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    with tracing_for(device()):  # as a kernel will trace it, so that this trace is reused
        traced, shapes = jax.make_jaxpr(evaluate, return_shape=True)(leaves)
    split, item_bytes = len(traced.consts), _most_written(traced.jaxpr)
    if is_concrete(traced.consts):
        return Flat(evaluate, leaves, item_bytes)  # unlike a jaxpr, it is not tied to one mesh

    def replay(leaves: Leaves) -> Any:
        outputs = jax.core.eval_jaxpr(traced.jaxpr, leaves[:split], *leaves[split:])
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return Flat(replay, [*traced.consts, *leaves], item_bytes)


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
    function: Callable[..., Any], item_bytes: int | None = None, fit: int = CORE_CACHE
) -> Callable[..., Any]:
    """`function` of arrays, made to take a `vmap` batch a tile at a time, on each of its devices.

    It must be our own, since it runs inside a kernel. Its derivatives are not tiled. Tiles are
    sized from its trace, so give `item_bytes` only if a batch shares its largest arrays.
    """

    def call(*args: Any) -> Any:
        if needs_reference(args):
            return function(*args)
        flat = flattened(function, *args)
        return _in_tiles(flat.function, item_bytes or flat.item_bytes, fit, flat.leaves)

    return call


def bounded_under_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """`tiled_under_vmap` in tiles as long as memory allows, for work that is tiled again inside."""
    return tiled_under_vmap(function, fit=MEMORY)


@per_device
def map_items(function: Callable[..., Any], items: Any, *shared: Any) -> Any:
    """`jax.vmap` of `function(item, *shared)` over `items`, in bounded memory."""
    one = jax.jit(lambda item: function(item, *shared))
    item_bytes = flattened(one, jax.tree.map(lambda leaf: leaf[0], items)).item_bytes
    return map_tiles(jax.vmap(one), items, tile_length(batch_size(items), item_bytes, multiple=1))


def rows_joined_under_vmap(plain: Callable[..., Any], joined: Callable[..., Any]) -> Any:
    """`plain(key, rows, shared)`. A `vmap` over the rows alone gives all of them to `joined`."""
    ruled = custom_vmap(plain)

    @ruled.def_vmap
    def _(size: int, varying: Any, key: Array, rows: Any, shared: Any) -> tuple[Any, Any]:
        if any(jax.tree.leaves((varying[0], varying[2]))):
            axes = jax.tree.map(lambda varies: 0 if varies else None, tuple(varying))
            result = jax.vmap(plain, axes)(key, rows, shared)
        else:
            rows = jax.tree.map(
                lambda x, varies: x if varies else lax.broadcast(x, [size]), rows, varying[1]
            )
            leading = jax.tree.leaves(rows)[0].shape[:2]
            result = joined(key, jax.tree.map(lambda x: lax.collapse(x, 0, 2), rows), shared)
            result = jax.tree.map(lambda x: jnp.reshape(x, leading + x.shape[1:]), result)
        return result, jax.tree.map(lambda _: True, result)

    return ruled


def in_threads(function: Callable[..., R], calls: Sequence[tuple[Any, ...]]) -> list[R]:
    """`[function(*call) for call in calls]`, for a function that closes over no traced value.

    A CPU runs one thread's programs in turn, and most of their loops on a single core.
    """
    if len(calls) < 2 or needs_reference() or not (is_concrete(calls) and on_cpu()):
        return [function(*call) for call in calls]
    device, x64 = jax.default_device.value, jax.enable_x64.value

    def run(call: tuple[Any, ...]) -> R:
        # Each thread has its own settings.
        with jax.default_device(device), jax.enable_x64(x64):
            return jax.block_until_ready(function(*call))

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        return list(pool.map(run, calls))
    finally:
        pool.shutdown(cancel_futures=True)
