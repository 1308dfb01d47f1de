"""The default optimisers, and driving any of optax's."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

Optimizer: TypeAlias = optax.GradientTransformation

_DECAY_STEPS = 100


def _learning_rate(step: Array) -> Array:
    """A cosine from 0.1, over a floor that falls slowly enough to finish any longer run."""
    return jnp.maximum(optax.cosine_decay_schedule(0.1, _DECAY_STEPS)(step), 1 / (step + 50))


# These two have states of one structure, so `init_decoy` need not know which will be used.
# Short memories follow gradients that fall by orders of magnitude within a few steps.
DEFAULT_OPTIMIZER = optax.adam(_learning_rate, b1=0.7, b2=0.9)
# A merged start is already close, and gradients from draws are noisy.
POLISHING_OPTIMIZER = optax.adam(lambda step: _learning_rate(step) / 5, b1=0.7, b2=0.9)
# A natural gradient has the right length already, so its steps are only capped.
NATURAL_OPTIMIZER = optax.chain(optax.clip(4.0), optax.sgd(1.0))


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is a typed random key, as the states of some optimisers hold."""
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _strongly_typed(state: optax.OptState) -> optax.OptState:
    """Without weak types, a fresh state and a stepped one share a compiled program."""
    arrays = jax.tree.map(jnp.asarray, state)
    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else leaf.astype(leaf.dtype), arrays)


def fresh_state(optimizer: Optimizer, parameters: Any) -> optax.OptState:
    """`optimizer.init(parameters)`."""
    return _strongly_typed(optimizer.init(parameters))


def own_state(optimizer: Optimizer, parameters: Any, state: Any) -> optax.OptState:
    """`state` in `optimizer`'s own classes, if it fits them.

    From a file it may have stand-ins of the same names, or be a bare tuple of its arrays.
    """
    expected, structure = jax.tree.flatten(jax.eval_shape(optimizer.init, parameters))
    leaves, found = jax.tree.flatten(_strongly_typed(state))
    is_bare = type(state) is tuple and all(isinstance(part, Array) for part in state)
    if is_bare and len(leaves) == len(expected):
        for index, like in enumerate(expected):
            if is_key(like) and not is_key(leaves[index]):
                leaves[index] = jax.random.wrap_key_data(leaves[index], dtype=like.dtype)
    has_same_names = is_bare or str(found) == str(structure)
    if not has_same_names or [x.shape for x in leaves] != [x.shape for x in expected]:
        raise ValueError("`state` was made with another optimiser; pass the same `optimizer`.")
    return jax.tree.unflatten(structure, leaves)


def shortened(updates: Any, setbacks: Array) -> Any:
    """Each setback shortens later updates to a quarter."""
    return jax.tree.map(lambda x: x * 0.25 ** setbacks.astype(x.dtype), updates)


def descend(
    optimizer: Optimizer,
    state: Any,
    value_and_gradient: tuple[Array, Any],
    loss: Callable[[Any], Array],
) -> dict[str, Any]:
    """The fields of a training `state` that one update changes. A line search also calls `loss`."""
    value, gradient = value_and_gradient
    extras = {"value": value, "grad": gradient, "value_fn": loss}
    with jax.numpy_dtype_promotion("standard"):  # optax mixes integer counts with floats
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            gradient, state.optimizer_state, state.parameters, **extras
        )
    return {
        "parameters": optax.apply_updates(state.parameters, shortened(updates, state.setbacks)),
        "optimizer_state": _strongly_typed(optimizer_state),
        "steps": state.steps + 1,
    }
