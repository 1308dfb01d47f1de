"""What can be wrong with a mixture's parameters, as messages and the components that they fit."""

import contextlib
import math
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.arrays import ArrayLike, as_floats, float_type
from splinterjax.core.checks import bad_rows, is_concrete, raise_if
from splinterjax.kernels.linalg.covariances import factor_and_whitener
from splinterjax.stats.covariances import symmetric, variances

Faults = dict[str, Array]

_MAX_ASYMMETRY = 0.01  # as a correlation
_MAX_WEIGHT_ERROR = 1e-4
_MEND = "Build it with Mixture.from_moments, and train it through `unconstrained()`."
_BAD_MEAN = "The mean of component {index} is not finite."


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


def _lopsided(covariances: Array) -> Array:
    if covariances.ndim == 2:
        return jnp.zeros(len(covariances), bool)
    deviations = jnp.sqrt(jnp.abs(variances(covariances)))
    allowed = _MAX_ASYMMETRY * deviations[:, :, None] * deviations[:, None]
    return (jnp.abs(covariances - covariances.mT) > allowed).any(axis=(1, 2))


def moment_faults(weights: Array, means: Array, covariances: Array) -> Faults:
    """Whatever keeps these from being a mixture once the weights are scaled."""
    covariances = lax.stop_gradient(covariances)
    deviations = jnp.sqrt(variances(covariances))
    if covariances.ndim == 2:
        definite = (deviations > 0) & jnp.isfinite(deviations)
    else:
        pivots = variances(factor_and_whitener(symmetric(covariances))[0])
        definite = pivots > math.sqrt(2 * jnp.finfo(pivots.dtype).eps) * deviations
    return {
        "The weight of component {index} is negative or not finite.": ~(
            (weights >= 0) & jnp.isfinite(weights)
        ),
        "All the weights are zero.": (weights == 0).all(),
        _BAD_MEAN: bad_rows(means),
        "The covariance of component {index} is not symmetric positive definite.": (
            _lopsided(covariances) | ~definite.all(axis=1)
        ),
    }


def factor_faults(logits: Array, means: Array, factors: Array) -> Faults:
    """Whatever keeps these from being a mixture. A logit of −∞ is a weight of zero."""
    flat, dim = factors.reshape(len(factors), -1), means.shape[1]
    sound = flat > 0
    if factors.ndim == 3:
        rows, columns = np.indices((dim, dim)).reshape(2, 1, -1)
        is_zero = jnp.abs(flat) <= _MAX_ASYMMETRY * flat[:, :1]
        sound = jnp.where(rows == columns, sound, (rows > columns) | is_zero)
    unsound = ~(sound & jnp.isfinite(flat)).all(axis=1)
    return {
        "The logit of component {index} is NaN or +∞.": ~(logits < jnp.inf),
        "All the logits are −∞.": (logits == -jnp.inf).all(),
        _BAD_MEAN: bad_rows(means),
        "The factor of component {index} must be finite and lower triangular, with a positive "
        "diagonal.": unsound,
    }


def weight_faults(name: str, weights: Array) -> Faults:
    """What is wrong with the weights of a mixture that was built by hand, or by an optimiser."""
    bad = (weights < 0).any() | (jnp.abs(weights.sum() - 1) > _MAX_WEIGHT_ERROR)
    return {f"The weights of `{name}` must be zero or more and sum to 1. {_MEND}": bad}


def hidden_faults(name: str, weights: Array, covariances: Array) -> Faults:
    """The faults of such a mixture that arithmetic on it would not turn into NaN."""
    message = f"Covariance {{index}} of `{name}` is not symmetric. {_MEND}"
    return weight_faults(name, weights) | {message: _lopsided(covariances)}


def poison(faults: Faults) -> Array:
    """NaN if there is any fault, and otherwise 1."""
    return jnp.where(reduce(jnp.logical_or, map(jnp.any, faults.values())), jnp.nan, 1.0)


def raise_faults(faults: Faults) -> None:
    """Name a fault, if the values are concrete. Otherwise `poison` must have marked the result."""
    if is_concrete(faults):
        for message, bad in jax.device_get(faults).items():
            raise_if(bad, message)
