"""Batches of mixtures, which have leading axes on every leaf: their shapes, and broadcasting."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from splinterjax.core.arrays import ArrayLike, as_floats, float_type
from splinterjax.kernels.runtime.loops import on_mesh


def batch_shape(**given: Any) -> tuple[int, ...]:
    """Check the shapes of weights, means and covariances, under their own names.

    The result is the shape to which their leading axes broadcast.
    """
    weights, means, spreads = shapes = [part.shape for part in given.values()]
    (k, dim), axes = means[-2:] if len(means) > 1 else (0, 0), max(len(means) - 2, 0)
    if k * dim and weights[-1:] == (k,) and spreads[axes:] in ((k, dim), (k, dim, dim)):
        with contextlib.suppress(ValueError, TypeError):
            return jnp.broadcast_shapes(weights[:-1], means[:axes], spreads[:axes])
    raise ValueError(
        "`{}`, `{}` and `{}` must have shapes (k,), (k, dim) and either (k, dim) or ".format(*given)
        + f"(k, dim, dim), not {', '.join(map(str, shapes))}. For a batch, give all three the same "
        "leading axes, of which any may have length 1."
    )


def as_parameters(**given: ArrayLike) -> list[Array]:
    """The three arrays that a user gave, with one batch shape and the type of the last two."""
    arrays = {name: as_floats(values, name) for name, values in given.items()}
    batch, (weights, means, spreads) = batch_shape(**arrays), arrays.values()
    dtype, own_axes = float_type(means, spreads), (1, 2, spreads.ndim - means.ndim + 2)

    def fitted(array: Array, axes: int) -> Array:
        shape = *batch, *array.shape[-axes:]
        array = array if array.shape == shape else jnp.broadcast_to(array, shape)
        return array if array.dtype == dtype else array.astype(dtype)

    return list(map(fitted, (weights, means, spreads), own_axes))


def as_points(x: ArrayLike, batch: tuple[int, ...], dim: int) -> Array:
    """The points that a user gave, if their leading axes broadcast against those of a `batch`."""
    points = as_floats(x, "x")
    if points.shape[-1:] != (dim,):
        raise ValueError(f"`x` must have shape (..., {dim}), not {points.shape}.")
    pairs = zip(points.shape[-2::-1], batch[::-1], strict=False)
    if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in pairs):
        raise ValueError(
            f"The leading axes of `x`, {points.shape[:-1]}, must broadcast against those of "
            f"the batch, {batch}."
        )
    return points


def _broadcast(function: Callable[[Any, Array], Array], mixtures: Any, x: Array) -> Array:
    batch = mixtures.batch_shape
    if not batch:
        return function(mixtures, x)
    x = jnp.expand_dims(x, range(len(batch) + 1 - x.ndim))
    axis, rest = x.ndim - 1 - len(batch), partial(_broadcast, function)
    if batch[0] == 1:
        return rest(jax.tree.map(lambda leaf: leaf[0], mixtures), x)
    if x.shape[axis] == 1:
        return jax.vmap(rest, (0, None), axis)(mixtures, x.squeeze(axis))
    return jax.vmap(rest, (0, axis), axis)(mixtures, x)


@jax.jit(static_argnums=0)
def at_points(function: Callable[[Any, Array], Array], mixtures: Any, x: Array) -> Array:
    """`function(mixture, points)`, where the batch broadcasts against the leading axes of `x`.

    Points that share a mixture stay together, so that it is factorised once for all of them.
    """
    # Under `vmap` over an explicit mesh axis, a mixture with no mesh in its type can get no
    # gradient. This product gives it the mesh, and unlike `on_mesh` itself it can be transposed.
    mixtures = jax.tree.map(lambda leaf: leaf * on_mesh(jnp.ones((), leaf.dtype)), mixtures)
    return _broadcast(function, mixtures, x)
