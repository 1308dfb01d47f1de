"""A mixture's parameters in the forms of other libraries, which are imported only when asked."""

from typing import Any

import numpy as np
from jax import Array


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
