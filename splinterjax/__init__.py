"""Private computation by splintering, in JAX."""

from splinterjax.keys import secret_key
from splinterjax.schemes.database import Database
from splinterjax.schemes.lattice import Lattice
from splinterjax.schemes.matrix import Inverter, splint_matrix
from splinterjax.schemes.protocol import Server, respond, unsplint
from splinterjax.schemes.splint import splint
from splinterjax.service import connect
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
    "Server",
    "connect",
    "contains",
    "inner_products",
    "inverse",
    "nearest",
    "respond",
    "retrieve",
    "secret_key",
    "solve",
    "splint",
    "splint_matrix",
    "unsplint",
]
