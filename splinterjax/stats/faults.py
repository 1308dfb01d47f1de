"""What can be wrong with rows, or with a mixture's parameters.

`Faults` maps each message to flags that say which components it fits.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.core.checks import bad_rows, is_concrete, raise_if, require_known_shape
from splinterjax.kernels.linalg.covariances import factor_and_whitener
from splinterjax.kernels.runtime.meshes import over_batch
from splinterjax.stats.batches import as_parameters
from splinterjax.stats.covariances import symmetric, variances

Faults = dict[str, Array]

_MAX_ASYMMETRY = 0.01  # as a correlation
_MAX_WEIGHT_ERROR = 1e-4
_MEND = "Build it with Mixture.from_moments, and train it through `unconstrained()`."
_BAD_MEAN = "The mean of component {index} is not finite."


def require_rows(values: ArrayLike, name: str, may_be_empty: bool = False) -> Any:
    """A user's real numbers, of shape (rows, dim) or (rows,). Host data stays on the host."""
    rows = as_real(values, name)
    require_known_shape(rows, name)
    if rows.ndim not in (1, 2) or 0 in rows.shape[1:] or not (may_be_empty or len(rows)):
        raise ValueError(f"`{name}` must have shape (rows, dim) or (rows,), not {rows.shape}.")
    return rows


def _lopsided(covariances: Array) -> Array:
    if covariances.ndim == 2:
        return jnp.zeros(len(covariances), bool)
    deviations = jnp.sqrt(jnp.abs(variances(covariances)))
    allowed = _MAX_ASYMMETRY * deviations[:, :, None] * deviations[:, None]
    return (jnp.abs(covariances - covariances.mT) > allowed).any(axis=(1, 2))


def valid_moments(weights: Array, means: Array, covariances: Array) -> tuple[list[Array], Faults]:
    """The moments of one mixture, with weights that sum to 1, and whatever is wrong with them."""
    fixed = lax.stop_gradient(covariances)
    deviations = jnp.sqrt(variances(fixed))
    if fixed.ndim == 2:
        is_definite = (deviations > 0) & jnp.isfinite(deviations)
    else:
        pivots = variances(factor_and_whitener(symmetric(fixed))[0])
        is_definite = pivots > math.sqrt(2 * jnp.finfo(pivots.dtype).eps) * deviations
    is_weight = (weights >= 0) & jnp.isfinite(weights)
    faults = {
        "The weight of component {index} is negative or not finite.": ~is_weight,
        "All the weights are zero.": (weights == 0).all(),
        _BAD_MEAN: bad_rows(means),
        "The covariance of component {index} is not symmetric positive definite.": (
            _lopsided(fixed) | ~is_definite.all(axis=1)
        ),
    }
    moments = weights / weights.sum(), means, symmetric(covariances)
    return [poison(faults) * moment for moment in moments], faults


def valid_factors(logits: Array, means: Array, factors: Array) -> tuple[list[Array], Faults]:
    """The same for the factored form. A logit of −∞ is a weight of zero."""
    flat, dim = factors.reshape(len(factors), -1), means.shape[1]
    sound = flat > 0
    if factors.ndim == 3:
        rows, columns = np.indices((dim, dim)).reshape(2, 1, -1)
        is_zero = jnp.abs(flat) <= _MAX_ASYMMETRY * flat[:, :1]
        sound = jnp.where(rows == columns, sound, (rows > columns) | is_zero)
    faults = {
        "The logit of component {index} is NaN or +∞.": ~(logits < jnp.inf),
        "All the logits are −∞.": (logits == -jnp.inf).all(),
        _BAD_MEAN: bad_rows(means),
        "The factor of component {index} must be finite and lower triangular, with a positive "
        "diagonal.": ~(sound & jnp.isfinite(flat)).all(axis=1),
    }
    return [poison(faults) * logits, poison(faults) * means, factors], faults


@jax.jit(static_argnums=0)
def _check_each(check: Callable[..., Any], *parameters: Array) -> tuple[list[Array], Faults]:
    return over_batch(check, parameters[0].ndim - 1)(*parameters)


def checked(check: Callable[..., Any], **given: ArrayLike) -> list[Array]:
    """A user's parameters, after `valid_moments` or `valid_factors` of each mixture of a batch."""
    parameters, faults = _check_each(check, *as_parameters(**given))
    raise_faults(faults)
    return parameters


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
