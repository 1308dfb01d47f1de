"""Broadcasting a batch of mixtures, which has leading axes on every leaf, against points."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def over_batch_and_points(
    function: Callable[[Any, Array], Array], mixtures: Any, x: Array
) -> Array:
    """`function(mixture, points)`, where the batch broadcasts against the leading axes of `x`.

    Points that share a mixture stay together, so that it is factorised once for all of them.
    """
    batch = mixtures.batch_shape
    if not batch:
        return function(mixtures, x)
    x = jnp.expand_dims(x, range(len(batch) + 1 - x.ndim))
    axis = x.ndim - 1 - len(batch)

    def rest(mixtures: Any, x: Array) -> Array:
        return over_batch_and_points(function, mixtures, x)

    if batch[0] == 1:
        return rest(jax.tree.map(lambda leaf: leaf[0], mixtures), x)
    if x.shape[axis] == 1:
        return jax.vmap(rest, (0, None), axis)(mixtures, x.squeeze(axis))
    return jax.vmap(rest, (0, axis), axis)(mixtures, x)
