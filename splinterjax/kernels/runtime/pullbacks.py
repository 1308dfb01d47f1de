"""Giving a function a tuned gradient, while its forward and higher derivatives keep working.

`jax.custom_vjp` would refuse forward mode. Here the change in the result is one linear primitive,
which runs as the plain function's `jvp`, and whose transpose is the tuned gradient.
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


class _Linear(NamedTuple):
    """`value(inputs)` gives the type of `forward(inputs, changes)`. `backward` transposes that."""

    split: int  # the number of inputs, which come first among the primitive's operands
    value: Callable[..., Array]
    forward: Callable[..., Array]
    backward: Callable[..., list[Array]]

    def apply(self, *operands: Array) -> Array:
        return self.forward(operands[: self.split], operands[self.split :])


_linear_p = jax.extend.core.Primitive("splinterjax_linear")


def _apply(*operands: Array, linear: _Linear) -> Array:
    return linear.apply(*operands)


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


def jvp_of_moving(function: Callable[..., Any], inputs: Sequence[Array], changes: Any) -> Any:
    """`jax.jvp(function, inputs, changes)`, which does no work for a symbolic zero."""
    moving = [not isinstance(change, ad.Zero) for change in changes]
    fixed = pick(moving, inputs, False)
    free = pick(moving, inputs), pick(moving, changes)
    return jax.jvp(lambda *free: function(*merge(moving, free, fixed)), *free)


_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(_result_type)
ad.primitive_jvps[_linear_p] = lambda *pair, linear: jvp_of_moving(linear.apply, *pair)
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

    def flat(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda inputs, *rest: function(*jax.tree.unflatten(structure, inputs), *rest)

    def derivative(inputs: tuple[Array, ...], changes: tuple[Any, ...]) -> tuple[Array, Array]:
        moving = [not isinstance(change, SymbolicZero) for change in changes]
        wanted = tuple(
            any(jax.tree.leaves(flags)) for flags in jax.tree.unflatten(structure, moving)
        )

        def of_moving(inputs: Sequence[Array]) -> Callable[[list[Array]], Array]:
            return lambda free: flat(plain)(merge(moving, free, pick(moving, inputs, False)))

        def forward(inputs: Sequence[Array], own: Sequence[Array]) -> Array:
            return jax.jvp(of_moving(inputs), [pick(moving, inputs)], [list(own)])[1]

        def plain_backward(inputs: Sequence[Array], weights: Array) -> list[Array]:
            return jax.vjp(of_moving(inputs), pick(moving, inputs))[1](weights)[0]

        @jax.custom_jvp
        def backward(inputs: Sequence[Array], weights: Array) -> list[Array]:
            return pick(moving, jax.tree.leaves(flat(partial(pullback, wanted))(inputs, weights)))

        backward.defjvp(partial(jax.jvp, plain_backward))
        linear = _Linear(len(inputs), flat(tuned), forward, backward)
        return evaluate(*inputs), _linear_p.bind(*inputs, *pick(moving, changes), linear=linear)

    evaluate = jax.custom_jvp(lambda *inputs: flat(tuned)(inputs))
    evaluate.defjvp(derivative, symbolic_zeros=True)
    return evaluate(*vary_together(leaves))
