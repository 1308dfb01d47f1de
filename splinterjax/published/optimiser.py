"""The modified EM's default optimiser."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

_MEMORY = 0.9


def _scale_by_shared_rms() -> optax.GradientTransformation:
    """Adam's scaling, with one second moment along each leaf's last axis."""

    def init(parameters: Any) -> tuple[Array, Any]:
        return jnp.zeros((), jnp.int32), jax.tree.map(lambda x: 0 * x[..., :1], parameters)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = state[0] + 1
        squares = jax.tree.map(lambda x: jnp.mean(x**2, axis=-1, keepdims=True), gradient)
        squares = optax.tree.update_moment(squares, state[1], _MEMORY, order=1)
        unbiased = optax.tree.bias_correction(squares, _MEMORY, count)
        scaled = jax.tree.map(lambda x, s: x / (jnp.sqrt(s) + 1e-15), gradient, unbiased)
        return scaled, (count, squares)

    return optax.GradientTransformation(init, update)


# Plain Adam moves each entry by about its sign, which piles rows up and lets labels show again.
# A shared moment keeps each step a linear map of the rows.
SAMPLE_OPTIMIZER = optax.chain(
    _scale_by_shared_rms(),
    optax.ema(0.5),
    optax.scale_by_learning_rate(optax.cosine_decay_schedule(0.1, 60, alpha=0.02)),
)
