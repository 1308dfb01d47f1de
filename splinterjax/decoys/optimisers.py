"""Driving any optax optimiser, with its state kept as a flat tuple that can be saved."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

_DECAY_STEPS = 100


def _learning_rate(step: Array) -> Array:
    """A cosine from 0.1, over a floor that falls slowly enough to finish any longer run."""
    return jnp.maximum(optax.cosine_decay_schedule(0.1, _DECAY_STEPS)(step), 1 / (step + 50))


# Short memories follow gradients that fall by orders of magnitude within a few steps.
DEFAULT_OPTIMIZER = optax.adam(_learning_rate, b1=0.7, b2=0.9)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _flat(state: Any) -> tuple[Array, ...]:
    leaves = map(jnp.asarray, jax.tree.leaves(state))
    return tuple(jax.random.key_data(x) if _is_key(x) else x.astype(x.dtype) for x in leaves)


def fresh_state(optimizer: optax.GradientTransformation, parameters: Any) -> tuple[Array, ...]:
    """The leaves of `optimizer.init(parameters)`."""
    return _flat(optimizer.init(parameters))


def descend(
    optimizer: optax.GradientTransformation,
    loss: Callable[[Any], Array],
    parameters: Any,
    leaves: tuple[Array, ...],
    value_and_gradient: tuple[Array, Any],
) -> tuple[Any, tuple[Array, ...]]:
    """One update. Optimisers with a line search, such as L-BFGS, also call `loss`."""
    fresh = optimizer.init(parameters)
    if [leaf.shape for leaf in _flat(fresh)] != [leaf.shape for leaf in leaves]:
        raise ValueError("`state` was made with another optimiser; pass the same `optimizer`.")
    state = jax.tree.map(
        lambda old, leaf: (
            jax.random.wrap_key_data(leaf, dtype=old.dtype) if _is_key(jnp.asarray(old)) else leaf
        ),
        fresh,
        jax.tree.unflatten(jax.tree.structure(fresh), leaves),
    )
    value, gradient = value_and_gradient
    updates, state = optax.with_extra_args_support(optimizer).update(
        gradient, state, parameters, value=value, grad=gradient, value_fn=loss
    )
    return optax.apply_updates(parameters, updates), _flat(state)
