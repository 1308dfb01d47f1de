"""The derivative of EM's fit, from the fact that one more step leaves it where it is.

If θ = F(θ, x), then (I − ∂F/∂θ)·dθ = ∂F/∂x·dx. Solving that needs none of the steps that led to θ.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from splinterjax.core.arrays import matmul
from splinterjax.kernels.runtime import loops
from splinterjax.stats.covariances import times, transformed
from splinterjax.stats.em.moments import Constraints, maximise, moments
from splinterjax.stats.mixture import Mixture

_KEPT_DIRECTIONS, _MAX_STEPS = 30, 300


class _Search(NamedTuple):
    """A solution so far. The `images` of the latest `directions` are orthonormal."""

    solution: Array
    residual: Array
    directions: Array
    images: Array
    steps: Array


def _least_residual(linear: Callable[[Array], Array], side: Array) -> Array:
    """Solve `linear(x) = side` by generalised conjugate residuals.

    It takes the steps of GMRES, whose version in JAX does not run under `shard_map`.
    """
    size = jnp.abs(side).max()
    side, tol = side / jnp.where(size > 0, size, 1), jnp.finfo(side.dtype).eps ** 0.6

    def step(now: _Search) -> _Search:
        direction, image = now.residual, linear(now.residual)
        for _ in range(2):  # one pass leaves rounding errors behind
            overlaps = matmul(now.images, image)
            direction -= matmul(overlaps, now.directions)
            image -= matmul(overlaps, now.images)
        square = matmul(image, image)
        scale = jnp.where(square > 0, lax.rsqrt(square), 0)
        direction, image, slot = scale * direction, scale * image, now.steps % _KEPT_DIRECTIONS
        length = matmul(image, now.residual)
        return _Search(
            now.solution + length * direction,
            now.residual - length * image,
            now.directions.at[slot].set(direction),
            now.images.at[slot].set(image),
            now.steps + 1,
        )

    def go_on(now: _Search) -> Array:
        is_far = jnp.linalg.norm(now.residual) > tol * jnp.linalg.norm(side)
        return is_far & (now.steps < _MAX_STEPS)

    blank = jnp.zeros((_KEPT_DIRECTIONS, len(side)), side.dtype)
    start = _Search(jnp.zeros_like(side), side, blank, blank, jnp.int32(0))
    return size * loops.while_loop(go_on, step, start).solution


def _scaled(change: Mixture, weights: Array, factors: Array) -> Mixture:
    means = times(factors, change.means[:, None])[:, 0]
    return Mixture(weights * change.weights, means, transformed(factors, change.covariances))


def _solved(fit: Mixture, constraints: Constraints, rows: Array, weights: Array | None) -> Mixture:
    """`fit`, as the root of F(θ) − θ. Changes are whitened, so that units do not matter."""
    fit, columns = lax.stop_gradient((fit, constraints.columns))
    constraints = dataclasses.replace(constraints, columns=columns)
    (factors, whiteners), is_used = fit.factorise(), jnp.sign(fit.weights)
    # A component without rows stays as it is.
    whiteners = whiteners * jnp.expand_dims(is_used, range(1, whiteners.ndim))
    zeros, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, fit))

    def moved(change: Array) -> Mixture:
        return jax.tree.map(jnp.add, fit, _scaled(unravel(change), fit.weights, factors))

    def residual(change: Array) -> Array:
        mixture = moved(change)
        sums = moments(mixture, rows, weights)
        after = maximise(mixture.means, sums.totals, sums.scatter, constraints)
        step = jax.tree.map(jnp.subtract, after, fit)
        scaled = _scaled(step, is_used / jnp.where(fit.weights > 0, fit.weights, 1), whiteners)
        return ravel_pytree(scaled)[0] - change

    solve = partial(lax.custom_linear_solve, solve=_least_residual, transpose_solve=_least_residual)
    return moved(lax.custom_root(residual, zeros, lambda _, root: root, solve))


@jax.custom_jvp
def at_fixed_point(fit: Mixture, constraints: Constraints, rows: Array, weights: Any) -> Mixture:
    """`fit` itself, with the derivative in the rows and weights that a fixed point of EM has."""
    return fit


at_fixed_point.defjvp(lambda primals, tangents: jax.jvp(_solved, primals, tangents))
