"""Mixtures that may be published: EM with differential privacy."""

from splinterjax.stats.private.fit import (
    PrivateClasses,
    fit_private_classes,
    fit_private_mixture,
    fit_standardised,
)

__all__ = ["PrivateClasses", "fit_private_classes", "fit_private_mixture", "fit_standardised"]
