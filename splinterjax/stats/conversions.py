"""A mixture's parameters in other forms: an optimiser's, scikit-learn's and NumPyro's."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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


def sklearn_moments(model: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights, means and covariances of a fitted `GaussianMixture` of any covariance type."""
    if not hasattr(model, "covariances_"):
        raise TypeError(f"`model` must be a fitted scikit-learn GaussianMixture, not {model!r}.")
    means, covariances = model.means_, model.covariances_
    if model.covariance_type == "tied":
        covariances = np.repeat(covariances[None], len(means), axis=0)
    elif model.covariance_type == "spherical":
        covariances = np.repeat(covariances[:, None], means.shape[1], axis=1)
    return model.weights_, means, covariances


def sklearn_model(weights: Array, means: Array, covariances: Array, whiteners: Array) -> Any:
    """A `GaussianMixture` that behaves as if it had been fitted."""
    from sklearn.mixture import GaussianMixture

    spreads, roots = np.array(covariances, float), np.array(whiteners, float)
    part: Any
    if spreads.ndim == 2:
        is_round = spreads.shape[1] > 1 and (spreads == spreads[:, :1]).all()
        kind, part = ("spherical", np.s_[:, 0]) if is_round else ("diag", np.s_[:, :])
        precisions = roots**2
    else:
        is_shared = len(spreads) > 1 and (spreads == spreads[:1]).all()
        kind, part = ("tied", np.s_[0, :]) if is_shared else ("full", np.s_[:, :])
        roots, precisions = roots.mT, roots.mT @ roots
    model = GaussianMixture(len(weights), covariance_type=kind)
    model.weights_ = np.array(weights, float) / np.sum(np.asarray(weights), dtype=float)
    model.means_, model.covariances_ = np.array(means, float), spreads[part]
    model.precisions_cholesky_, model.precisions_ = roots[part], precisions[part]
    model.n_features_in_ = means.shape[1]
    return model


def numpyro_distribution(weights: Array, means: Array, factors: Array) -> Any:
    """A `MixtureSameFamily`, through which gradients flow."""
    from numpyro import distributions

    if factors.ndim == 2:
        components = distributions.Normal(means, factors).to_event(1)
    else:
        components = distributions.MultivariateNormal(means, scale_tril=factors)
    return distributions.MixtureSameFamily(distributions.Categorical(weights), components)
