"""`lax`'s control flow, made to work inside `jax.shard_map` and to spare work under `jax.vmap`.

Inside `shard_map` an array's type says along which mesh axes it varies, and a loop's carry must
keep its type. A carry that starts as a constant does not vary until the first step, so these cast
it beforehand.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from splinterjax.core.pytrees import select

T = TypeVar("T")
Axes = frozenset[Any]


def _varying(tree: Any) -> list[Axes]:
    return [jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)]


def _cast(tree: T, wanted: list[Axes]) -> T:
    leaves, structure = jax.tree.flatten(tree)
    # JAX's own error is clearer for a step whose result has the wrong structure.
    for index, (axes, own) in enumerate(zip(wanted, _varying(leaves), strict=False)):
        leaves[index] = lax.pcast(leaves[index], tuple(axes - own), to="varying")
    return jax.tree.unflatten(structure, leaves)


def _is_tracked() -> bool:
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes) and any(_varying(lax.pcast(0, axes, to="varying")))


def _varying_results(function: Callable[..., Any], *args: Any) -> list[Axes]:
    return [kind.manual_axis_type.varying for kind in jax.make_jaxpr(function)(*args).out_avals]


def on_mesh(tree: T) -> T:
    """The same arrays, with any explicit mesh in their types, or `vmap` could not batch them."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return tree
    return jax.tree.map(
        lambda x: jax.sharding.reshard(x, jax.P()) if jax.typeof(x).sharding.mesh.empty else x, tree
    )


def _settled(step: Callable[[T], T], carry: T) -> T:
    """`carry`, with the types that it has after any number of steps."""
    before, carry = None, on_mesh(carry)
    while _is_tracked() and before != (before := _varying(carry)):
        carry = _cast(carry, _varying_results(step, carry))
    return carry


def vary_together(tree: T) -> T:
    """The same arrays, each marked as varying along every mesh axis that any of them does."""
    own = _varying(tree)
    return _cast(tree, [frozenset().union(*own)] * len(own))


def _expecting(steps: int | None) -> Any:
    """Name a loop in the compiled program, where a count of its launches can find the name."""
    return jax.named_scope(f"expected_{steps}_steps") if steps else contextlib.nullcontext()


def while_loop(
    go_on: Callable[[T], Any], step: Callable[[T], T], start: T, expected: int | None = None
) -> T:
    """`lax.while_loop`. The `expected` number of steps is only for counting its cost."""
    start = _settled(step, start)
    with _expecting(expected):
        return lax.while_loop(go_on, lambda now: _cast(step(now), _varying(now)), start)


def fori_loop(
    lower: Any, upper: Any, step: Callable[[Any, T], T], start: T, expected: int | None = None
) -> T:
    """`lax.fori_loop`. `expected` is as in `while_loop`, for bounds that are traced."""
    lower, upper = vary_together((lower, upper))
    if isinstance(upper, jax.core.Tracer):
        lower = on_mesh(lower)
    start = _settled(lambda now: step(jnp.asarray(lower), now), start)
    with _expecting(expected):
        return lax.fori_loop(lower, upper, lambda i, now: _cast(step(i, now), _varying(now)), start)


def scan(
    step: Callable[[T, Any], tuple[T, Any]],
    start: T,
    items: Any = None,
    length: int | None = None,
    **options: Any,
) -> tuple[T, Any]:
    """`lax.scan`."""

    def advance(now: T, item: Any) -> tuple[T, Any]:
        after, result = step(now, item)
        return _cast(after, _varying(now)), result

    def first_step(now: T) -> T:
        return step(now, jax.tree.map(lambda x: lax.index_in_dim(x, 0, keepdims=False), items))[0]

    return lax.scan(advance, _settled(first_step, start), items, length, **options)


def cond(condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, whose branches must also agree on how their results vary."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        # There JAX cannot batch a branch that closes over an array with no mesh.
        return select(condition, if_true(), if_false())
    if not _is_tracked():
        return lax.cond(condition, if_true, if_false)
    both = zip(_varying_results(if_true), _varying_results(if_false), strict=True)
    wanted = [a | b | _varying(condition)[0] for a, b in both]
    return lax.cond(condition, lambda: _cast(if_true(), wanted), lambda: _cast(if_false(), wanted))


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Array) -> Array:
    return flag


_any_in_batch.def_vmap(lambda _, __, flags: (_any_in_batch(flags.any()), False))


def when(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `condition`. Under `vmap` it is skipped unless some member needs it."""
    return select(condition, cond(_any_in_batch(condition), compute, lambda: otherwise), otherwise)


def iterate(go_on: Callable[[T], Array], step: Callable[[T], T], start: T) -> T:
    """`lax.while_loop(go_on, step, start)`, in a form that `checkify` accepts under `vmap`."""

    def step_if_unfinished(now: T) -> T:
        return select(go_on(now), step(now), now)

    return while_loop(lambda now: _any_in_batch(go_on(now)), step_if_unfinished, start)
