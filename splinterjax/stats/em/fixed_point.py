"""The derivative of EM's fit, from the fact that one more step leaves it where it is.

If θ = F(θ, x), then (I − ∂F/∂θ)·dθ = ∂F/∂x·dx. Solving that needs none of the steps that led to θ.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import gmres

from splinterjax.stats.covariances import times, transformed
from splinterjax.stats.em.columns import Columns
from splinterjax.stats.em.moments import Shrinkage, maximise, moments
from splinterjax.stats.mixture import Mixture

_KRYLOV_VECTORS, _MAX_RESTARTS = 30, 10


def _gmres(linear: Callable[[Array], Array], side: Array) -> Array:
    size = jnp.abs(side).max()
    side, tol = side / jnp.where(size > 0, size, 1), jnp.finfo(side.dtype).eps ** 0.6
    limits: dict[str, Any] = {"tol": tol, "restart": _KRYLOV_VECTORS, "maxiter": _MAX_RESTARTS}
    return size * gmres(linear, side, solve_method="incremental", **limits)[0]


def _scaled(change: Mixture, weights: Array, factors: Array) -> Mixture:
    means = times(factors, change.means[:, None])[:, 0]
    return Mixture(weights * change.weights, means, transformed(factors, change.covariances))


def _solved(
    covariance: str,
    fit: Mixture,
    columns: Columns,
    shrinkage: Shrinkage,
    rows: Array,
    weights: Array | None,
) -> Mixture:
    """`fit`, as the root of F(θ) − θ. Changes are whitened, so that units do not matter."""
    fit, columns = lax.stop_gradient((fit, columns))
    (factors, whiteners), is_used = fit.factorise(), jnp.sign(fit.weights)
    # A component without rows stays as it is.
    whiteners = whiteners * jnp.expand_dims(is_used, range(1, whiteners.ndim))
    zeros, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, fit))

    def moved(change: Array) -> Mixture:
        return jax.tree.map(jnp.add, fit, _scaled(unravel(change), fit.weights, factors))

    def residual(change: Array) -> Array:
        mixture = moved(change)
        sums = moments(mixture, rows, weights)
        after = maximise(mixture.means, sums.totals, sums.scatter, columns, shrinkage, covariance)
        step = jax.tree.map(jnp.subtract, after, fit)
        scaled = _scaled(step, is_used / jnp.where(fit.weights > 0, fit.weights, 1), whiteners)
        return ravel_pytree(scaled)[0] - change

    solve = partial(lax.custom_linear_solve, solve=_gmres, transpose_solve=_gmres)
    return moved(lax.custom_root(residual, zeros, lambda _, root: root, solve))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def at_fixed_point(
    covariance: str,
    fit: Mixture,
    columns: Columns,
    shrinkage: Shrinkage,
    rows: Array,
    weights: Array | None,
) -> Mixture:
    """`fit` itself, with the derivative in the rows and weights that a fixed point of EM has."""
    return fit


@at_fixed_point.defjvp
def _at_fixed_point_jvp(covariance: str, primals: tuple, tangents: tuple) -> Any:
    return jax.jvp(partial(_solved, covariance), primals, tangents)
