"""Small batched linear algebra, Gaussian mixtures, EM, divergences and distance covariance."""

from splinterjax.stats.distance import distance_correlation, distance_covariance
from splinterjax.stats.divergences import (
    kl_average,
    kl_coupled,
    kl_lower,
    kl_surrogate,
    kl_symmetric,
    kl_upper,
)
from splinterjax.stats.em import MixtureFit, fit_mixture
from splinterjax.stats.linalg import logdet
from splinterjax.stats.mixture import Mixture, random_mixture
from splinterjax.stats.variation import TotalVariation, total_variation

__all__ = [
    "Mixture",
    "MixtureFit",
    "TotalVariation",
    "distance_correlation",
    "distance_covariance",
    "fit_mixture",
    "kl_average",
    "kl_coupled",
    "kl_lower",
    "kl_surrogate",
    "kl_symmetric",
    "kl_upper",
    "logdet",
    "random_mixture",
    "total_variation",
]
