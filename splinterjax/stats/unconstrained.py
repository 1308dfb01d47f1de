"""Between a mixture's factors and parameters that an optimiser cannot make invalid."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from splinterjax.core.arrays import float_type
from splinterjax.core.checks import raise_if
from splinterjax.stats.covariances import as_matrices


def _log_limit(dtype: Any) -> float:
    """A log deviation within ± this leaves room for a squared, whitened offset."""
    return math.log(jnp.finfo(dtype).max) / 3


@jax.jit
def constrained(logits: Array, means: Array, log_scales: Array, shears: Array | None) -> tuple:
    """The logits, means and factors that the fields of an `UnconstrainedMixture` describe."""
    shapes = [part.shape for part in (logits, means, log_scales, shears) if part is not None]
    wanted = [means.shape[:-1], means.shape, means.shape, means.shape + means.shape[-1:]]
    if means.ndim < 2 or shapes != wanted[: len(shapes)]:
        raise ValueError(
            "`logits`, `means`, `log_scales` and any `shears` must have shapes (..., k), "
            f"(..., k, dim), (..., k, dim) and (..., k, dim, dim), not {shapes}."
        )
    dtype = float_type(means, log_scales)
    factors = jnp.exp(log_scales.astype(dtype).clip(-_log_limit(dtype), _log_limit(dtype)))
    if shears is not None:
        factors = as_matrices(factors) + factors[..., None] * jnp.tril(shears.astype(dtype), -1)
    return logits.astype(dtype), means.astype(dtype), factors


@jax.jit
def _unconstrained(weights: Array, means: Array, factors: Array) -> tuple[tuple, Array]:
    scales, shears = factors, None
    if factors.ndim > means.ndim:
        scales = jnp.diagonal(factors, axis1=-2, axis2=-1)
        shears = jnp.tril(factors, -1) / scales[..., None]
    is_held = jnp.abs(jnp.log(scales)) < _log_limit(scales.dtype)
    # An infinite logit would turn into NaN under weight decay.
    logits = jnp.log(weights.clip(jnp.finfo(weights.dtype).tiny))
    return (logits, means, jnp.where(is_held, jnp.log(scales), jnp.nan), shears), ~is_held.all(-1)


def unconstrained(weights: Array, means: Array, factors: Array) -> tuple:
    """The fields of an `UnconstrainedMixture`, over any leading axes."""
    fields, bad = _unconstrained(weights, means, factors)
    limit = math.exp(_log_limit(fields[2].dtype))
    raise_if(
        bad,
        f"The deviations of component {{index}} must lie between {1 / limit:.0e} and {limit:.0e} "
        "to be trained. Change the columns' units.",
    )
    return fields
