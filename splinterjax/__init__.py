"""Private computation by splintering, in JAX."""

from splinterjax.keys import secret_key
from splinterjax.schemes.database import Database
from splinterjax.schemes.lattice import Lattice
from splinterjax.schemes.matrix import Inverter, splint_matrix
from splinterjax.schemes.protocol import Server, respond, unsplint
from splinterjax.schemes.splint import splint
from splinterjax.service import connect
from splinterjax.stats import (
    Mixture,
    MixtureFit,
    TotalVariation,
    distance_correlation,
    distance_covariance,
    fit_mixture,
    kl_average,
    kl_coupled,
    kl_lower,
    kl_surrogate,
    kl_symmetric,
    kl_upper,
    logdet,
    random_mixture,
    total_variation,
)
from splinterjax.tasks.inverse import inverse, solve
from splinterjax.tasks.nearest import nearest
from splinterjax.tasks.products import inner_products
from splinterjax.tasks.retrieval import ItemTable, retrieve
from splinterjax.tasks.sets import ItemSet, contains

__all__ = [
    "Database",
    "Inverter",
    "ItemSet",
    "ItemTable",
    "Lattice",
    "Mixture",
    "MixtureFit",
    "Server",
    "TotalVariation",
    "connect",
    "contains",
    "distance_correlation",
    "distance_covariance",
    "fit_mixture",
    "inner_products",
    "inverse",
    "kl_average",
    "kl_coupled",
    "kl_lower",
    "kl_surrogate",
    "kl_symmetric",
    "kl_upper",
    "logdet",
    "nearest",
    "random_mixture",
    "respond",
    "retrieve",
    "secret_key",
    "solve",
    "splint",
    "splint_matrix",
    "total_variation",
    "unsplint",
]
