"""What can be wrong with a mixture's parameters, as messages and the components that they fit."""

import math
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.arrays import ArrayLike, as_floats
from splinterjax.core.checks import bad_rows, is_concrete, raise_if
from splinterjax.kernels.linalg.covariances import factor_and_whitener
from splinterjax.stats.covariances import symmetric, variances

Faults = dict[str, Array]

_MAX_ASYMMETRY = 0.01  # as a correlation
_MAX_WEIGHT_ERROR = 1e-4
_BAD_MEAN = "The mean of component {index} is not finite."


def require_shapes(**given: Any) -> None:
    """Check the shapes of one mixture's weights, means and covariances, under their own names."""
    shapes = [part.shape for part in given.values()]
    k, dim = shapes[1] if len(shapes[1]) == 2 else (0, 0)
    if not k * dim or shapes[0] != (k,) or shapes[2] not in ((k, dim), (k, dim, dim)):
        raise ValueError(
            "`{}`, `{}` and `{}` must have shapes (k,), (k, dim) and either (k, dim) or ".format(
                *given
            )
            + f"(k, dim, dim), not {', '.join(map(str, shapes))}. Use jax.vmap for a batch."
        )


def as_parameters(**given: ArrayLike) -> list[Array]:
    """The three arrays that a user gave for a mixture, in the type of the last two."""
    arrays = {name: as_floats(values, name) for name, values in given.items()}
    require_shapes(**arrays)
    dtype = jnp.result_type(*list(arrays.values())[1:])
    return [array if array.dtype == dtype else array.astype(dtype) for array in arrays.values()]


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


def hidden_faults(name: str, weights: Array, covariances: Array) -> Faults:
    """The faults of a mixture built by hand that arithmetic on it would not turn into NaN."""
    mend = "Build it with Mixture.from_moments."
    return {
        f"The weights of `{name}` must be zero or more and sum to 1. {mend}": (
            (weights < 0).any() | (jnp.abs(weights.sum() - 1) > _MAX_WEIGHT_ERROR)
        ),
        f"Covariance {{index}} of `{name}` is not symmetric. {mend}": _lopsided(covariances),
    }


def poison(faults: Faults) -> Array:
    """NaN if there is any fault, and otherwise 1."""
    return jnp.where(reduce(jnp.logical_or, map(jnp.any, faults.values())), jnp.nan, 1.0)


def raise_faults(faults: Faults) -> None:
    """Name a fault, if the values are concrete. Otherwise `poison` must have marked the result."""
    if is_concrete(faults):
        for message, bad in jax.device_get(faults).items():
            raise_if(bad, message)
