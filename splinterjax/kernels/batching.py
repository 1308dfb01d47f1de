"""Rules for `jax.vmap` that keep a large batch in cache, in bounded memory and on its devices."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from splinterjax.core.checks import is_concrete
from splinterjax.kernels.shards import on_shards
from splinterjax.kernels.tiles import batch_size, map_tiles, tile_length

Leaves = list[Array]
BatchRule = Callable[[Callable[[Leaves], Any], Leaves], Any]


def _merge(chosen: list[bool], first: Leaves, second: Leaves) -> Leaves:
    sources = iter(second), iter(first)
    return [next(sources[pick]) for pick in chosen]


def _pick(chosen: list[bool], leaves: Leaves, wanted: bool = True) -> Leaves:
    return [leaf for leaf, pick in zip(leaves, chosen, strict=True) if pick == wanted]


def flattened(function: Callable[..., Any], *args: Any) -> tuple[Callable[[Leaves], Any], Leaves]:
    """`function` of one flat list, and that list: any traced values in its closure, then `args`.

    A batch rule cannot see into a closure.
    """
    leaves, structure = jax.tree.flatten(args)

    def evaluate(leaves: Leaves) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    traced, shapes = jax.make_jaxpr(evaluate, return_shape=True)(leaves)
    if is_concrete(traced.consts):
        return evaluate, leaves  # a jaxpr is tied to its mesh; a function can be traced again
    split = len(traced.consts)

    def replay(leaves: Leaves) -> Any:
        outputs = jax.core.eval_jaxpr(traced.jaxpr, leaves[:split], *leaves[split:])
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return replay, [*traced.consts, *leaves]


def apply_rule(
    rule: BatchRule, evaluate: Callable[[Leaves], Any], varying: list[bool], leaves: Leaves
) -> tuple[Any, Any]:
    """A `def_vmap` result from `rule(vectorised, items)`, run on each device's own items."""

    def local(items: Leaves, shared: Leaves) -> Any:
        return rule(jax.vmap(lambda item: evaluate(_merge(varying, item, shared))), items)

    result = on_shards(local, _pick(varying, leaves), _pick(varying, leaves, False))
    return result, jax.tree.map(lambda _: True, result)


def with_batch_rule(
    function: Callable[..., Any], args: tuple, rule: BatchRule = operator.call
) -> Any:
    """`function(*args)`. Under `vmap`, each device works on its own items, by `rule` if given."""
    evaluate, leaves = flattened(function, *args)
    ruled = custom_vmap(evaluate)
    ruled.def_vmap(lambda _, varying, batch: apply_rule(rule, evaluate, varying[0], batch))
    return ruled(leaves)


def joining_vmap(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`function` takes any leading axes, and lays them out itself. A `vmap` axis joins them."""
    joined = custom_vmap(function)

    @joined.def_vmap
    def _(size: int, varying: list[bool], batch: Array) -> tuple[Any, Any]:
        result = on_shards(lambda local, _: joined(local), batch)
        return result, jax.tree.map(lambda _: True, result)

    return joined


def tiled_under_vmap(function: Callable[..., Any], item_bytes: int) -> Callable[..., Any]:
    """`function`, made to take a `vmap` batch one tile at a time.

    It must close over no traced value. Its derivatives are not tiled.
    """

    def in_tiles(vectorised: Callable[[Leaves], Any], items: Leaves) -> Any:
        return map_tiles(vectorised, items, tile_length(batch_size(items), item_bytes, multiple=1))

    tiled = jax.custom_jvp(lambda *args: with_batch_rule(function, args, in_tiles))
    tiled.defjvp(partial(jax.jvp, function))
    return tiled


def tiled_scalar(function: Callable[..., Array], item_bytes: int, *args: Any) -> Array:
    """A scalar `function(*args)` whose gradient, too, is finished within each tile of a batch."""
    inputs, structure = jax.tree.flatten(args)

    def flat(leaves: Leaves) -> Array:
        return function(*jax.tree.unflatten(structure, leaves))

    def derivative(primals: tuple[Leaves], tangents: tuple[Leaves]) -> tuple[Array, Array]:
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents[0]]
        both = jax.value_and_grad(lambda free, fixed: flat(_merge(moving, free, fixed)))
        value, slopes = tiled_under_vmap(both, item_bytes)(
            _pick(moving, primals[0]), _pick(moving, primals[0], False)
        )
        changes = zip(slopes, _pick(moving, tangents[0]), strict=True)
        return value, sum((jnp.sum(a * b) for a, b in changes), jnp.zeros_like(value))

    tiled = jax.custom_jvp(lambda leaves: tiled_under_vmap(flat, item_bytes)(leaves))
    tiled.defjvp(derivative, symbolic_zeros=True)
    return tiled(inputs)


@custom_vmap
def any_in_batch(flag: Array) -> Array:
    """`flag`, or whether any member of a `vmap` batch has it. A `cond` on this stays a branch."""
    return flag


@any_in_batch.def_vmap
def _any_in_batch(size: int, varying: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags.any()), False
