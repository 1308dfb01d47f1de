"""Székely's distance covariance and correlation, with their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.arrays import ArrayLike, as_floats, float_type
from splinterjax.core.checks import bad_rows, raise_if
from splinterjax.core.numerics import centred, median_row
from splinterjax.kernels.linalg.distances import Finish, distance_statistic
from splinterjax.kernels.runtime.meshes import replicated
from splinterjax.stats.faults import require_rows

_CENTRE_ROWS = 9


def _root(value: Array) -> Array:
    return jnp.where(value > 0, jnp.sqrt(jnp.where(value > 0, value, 1)), 0)


def _covariance(squared: Array) -> Array:
    return _root(squared[0])


def correlation_from(squared: Array) -> Array:
    """The distance correlation, from the squared statistics (xy, xx, yy)."""
    scale = _root(squared[1]) * _root(squared[2])
    return jnp.minimum(_root(squared[0] / jnp.where(scale > 0, scale, jnp.inf)), 1)


def _normalised(rows: Array) -> tuple[Array, Array]:
    """Rows near the origin and within ±2, by an exact scale. Also that scale."""
    rows = rows - median_row(rows, _CENTRE_ROWS)[None]
    exponent = jnp.frexp(lax.stop_gradient(jnp.max(jnp.abs(rows))))[1]
    scale = jnp.ldexp(jnp.ones((), rows.dtype), exponent - 1)
    return rows / scale, scale


@jax.jit(static_argnums=0)
def _compiled(finish: Finish, x: Array, y: Array) -> tuple[Array, list[Array]]:
    dtype = jnp.result_type(x, y)
    samples = [replicated(side).reshape(len(side), -1).astype(dtype) for side in (x, y)]
    (x, x_scale), (y, y_scale) = map(_normalised, samples)
    value = distance_statistic(finish, x, y)
    if finish is _covariance:
        value = value * jnp.sqrt(x_scale) * jnp.sqrt(y_scale)
    bad = [bad_rows(side) for side in samples]
    return jnp.where(bad[0].any() | bad[1].any(), jnp.nan, value), bad


def _sample(values: ArrayLike, name: str) -> Array:
    rows = require_rows(values, name)
    if isinstance(rows, np.ndarray) and (rows.itemsize > 4 or rows.dtype.kind in "iu"):
        # An offset would eat the digits of wide host data when it is narrowed.
        return centred(rows, median_row(rows, _CENTRE_ROWS), float_type(rows))
    return as_floats(rows, name)


def _evaluate(finish: Finish, x: ArrayLike, y: ArrayLike) -> Array:
    first, second = _sample(x, "x"), _sample(y, "y")
    if len(first) != len(second):
        raise ValueError(f"`x` has {len(first)} rows and `y` has {len(second)}; they must pair up.")
    value, bad = _compiled(finish, first, second)
    for name, rows in zip("xy", bad, strict=True):
        raise_if(rows, f"Row {{index}} of `{name}` holds NaN or infinity.")
    return value


def distance_covariance(x: ArrayLike, y: ArrayLike) -> Array:
    """The distance covariance of paired rows: the V-statistic, not squared.

    Time is quadratic in the rows and memory is linear, for the gradient too.

    Args:
        x: Rows of shape (n, dim), or (n,) for one column.
        y: The rows that pair with them, with any number of columns.

    Returns:
        A scalar, which is zero or more.

    Raises:
        ValueError: If the rows do not pair up, or one is not finite. Under `jit` that gives NaN.
    """
    return _evaluate(_covariance, x, y)


def distance_correlation(x: ArrayLike, y: ArrayLike) -> Array:
    """Distance covariance scaled into [0, 1]. It detects any dependence, and is 0 for a constant.

    Args:
        x: Rows of shape (n, dim), or (n,) for one column.
        y: The rows that pair with them, with any number of columns.

    Returns:
        A scalar from 0 to 1.

    Raises:
        ValueError: If the rows do not pair up, or one is not finite. Under `jit` that gives NaN.

    >>> x = np.linspace(-1, 1, 101)
    >>> print(f"{sj.distance_correlation(x, x**2):.2f}")
    0.49
    """
    return _evaluate(correlation_from, x, y)
