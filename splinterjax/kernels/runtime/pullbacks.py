"""Giving a function a tuned gradient, while its forward and higher derivatives keep working.

`jax.custom_vjp` would refuse forward mode. A leaf of the arguments is "moving" if the derivative is
taken in it, and no work is done for the others.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching, mlir

from splinterjax.core.pytrees import merge, pick
from splinterjax.kernels.runtime.loops import vary_together

Moving = tuple[bool, ...]  # a flag for each leaf of a function's arguments


def find_moving(changes: Any) -> tuple[Moving, list[Array]]:
    """Which of a derivative rule's `changes` are not symbolic zeros, and those changes."""
    leaves = jax.tree.leaves(changes, is_leaf=lambda x: isinstance(x, ad.Zero))
    moving = tuple(not isinstance(leaf, ad.Zero | SymbolicZero) for leaf in leaves)
    return moving, pick(moving, leaves)


def _of_moving(function: Callable[..., Any], moving: Moving, args: Any) -> tuple[Any, list[Array]]:
    leaves, structure = jax.tree.flatten(args)
    fixed = pick(moving, leaves, False)

    def of_free(free: list[Array]) -> Any:
        return function(*jax.tree.unflatten(structure, merge(moving, free, fixed)))

    return of_free, pick(moving, leaves)


def jvp_of_moving(function: Callable[..., Any], args: Any, moving: Moving, changes: Any) -> Any:
    """`jax.jvp` of `function(*args)`, given the changes in the moving leaves."""
    of_free, free = _of_moving(function, moving, args)
    return jax.jvp(of_free, [free], [list(changes)])


def value_and_slopes(
    function: Callable[..., Array], moving: Moving, *args: Any, weights: Array | None = None
) -> tuple[Array, list[Array]]:
    """`function(*args)`, and the gradient of its weighted sum in each moving leaf."""
    value, pull_back = jax.vjp(*_of_moving(function, moving, args))
    return value, pull_back(jnp.ones_like(value) if weights is None else weights)[0]


def with_slopes(evaluate: Callable[..., tuple[Array, list[Array]]], *args: Any) -> Array:
    """A number whose gradient is found in the same pass, so that nothing is kept for a second.

    `evaluate(moving, *args)` gives the number and its slopes, as `value_and_slopes` does.
    """

    @jax.custom_jvp
    def value(*args: Any) -> Array:
        return evaluate((False,) * len(jax.tree.leaves(args)), *args)[0]

    @partial(value.defjvp, symbolic_zeros=True)
    def _(args: tuple, tangents: tuple) -> tuple[Array, Array]:
        moving, changes = find_moving(tangents)
        result, slopes = evaluate(moving, *args)
        terms = (jnp.sum(slope * change) for slope, change in zip(slopes, changes, strict=True))
        return result, sum(terms, jnp.zeros_like(result))

    return value(*vary_together(args))


class _Linear(NamedTuple):
    """The change in a result, as one linear primitive whose transpose is a tuned gradient.

    `value(inputs)` gives the type of `forward(inputs, changes)`, and `backward` transposes that.
    """

    split: int  # the number of inputs, which come first among the primitive's operands
    value: Callable[..., Array]
    forward: Callable[..., Array]
    backward: Callable[..., list[Array]]


_linear_p = jax.extend.core.Primitive("splinterjax_linear")


def _apply(*operands: Array, linear: _Linear) -> Array:
    return linear.forward(operands[: linear.split], operands[linear.split :])


def _result_type(*types: Any, linear: _Linear) -> Any:
    return jax.make_jaxpr(linear.value)(types[: linear.split]).out_avals[0]


def _transpose(weights: Any, *operands: Any, linear: _Linear) -> list[Array | None]:
    slopes = linear.backward(operands[: linear.split], ad.instantiate_zeros(weights))
    pairs = zip(operands[linear.split :], slopes, strict=True)
    return [None] * linear.split + [x if ad.is_undefined_primal(at) else None for at, x in pairs]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], linear: _Linear) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    own, changing = tuple(axes[: linear.split]), tuple(axes[linear.split :])

    def backward(inputs: tuple[Array, ...], weights: Array) -> list[Array]:
        slopes = zip(jax.vmap(linear.backward, (own, 0))(inputs, weights), changing, strict=True)
        return [x.sum(axis=0) if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in slopes]

    value = jax.vmap(linear.value, (own,), axis_size=size)
    mapped = _Linear(linear.split, value, jax.vmap(linear.forward, (own, changing)), backward)
    return _linear_p.bind(*operands, linear=mapped), 0


def _differentiate(operands: Sequence[Array], changes: Sequence[Any], linear: _Linear) -> Any:
    return jvp_of_moving(partial(_apply, linear=linear), operands, *find_moving(changes))


_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(_result_type)
ad.primitive_jvps[_linear_p] = _differentiate
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))


def with_pullback(
    tuned: Callable[..., Array],
    pullback: Callable[..., Any],
    plain: Callable[..., Array],
    *args: Any,
) -> Array:
    """`tuned(*args)`, whose gradient comes from `pullback` and other derivatives from `plain`.

    `pullback(wanted, *args, weights)` gives the gradient of the weighted sum of the results, for
    each argument. `wanted` has a flag for each, and any value will do where that is false.
    """
    leaves, structure = jax.tree.flatten(args)
    unflatten = partial(jax.tree.unflatten, structure)

    def value(inputs: Sequence[Array]) -> Array:
        return tuned(*unflatten(inputs))

    def derivative(inputs: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        moving, changes = find_moving(tangents)
        wanted = tuple(any(jax.tree.leaves(flags)) for flags in unflatten(moving))

        def forward(inputs: Sequence[Array], changes: Sequence[Array]) -> Array:
            return jvp_of_moving(plain, unflatten(inputs), moving, changes)[1]

        def plain_backward(inputs: Sequence[Array], weights: Array) -> list[Array]:
            return value_and_slopes(plain, moving, *unflatten(inputs), weights=weights)[1]

        @jax.custom_jvp
        def backward(inputs: Sequence[Array], weights: Array) -> list[Array]:
            return pick(moving, jax.tree.leaves(pullback(wanted, *unflatten(inputs), weights)))

        backward.defjvp(partial(jax.jvp, plain_backward))
        linear = _Linear(len(inputs), value, forward, backward)
        return evaluate(*inputs), _linear_p.bind(*inputs, *changes, linear=linear)

    evaluate = jax.custom_jvp(lambda *inputs: value(inputs))
    evaluate.defjvp(derivative, symbolic_zeros=True)
    return evaluate(*vary_together(leaves))
