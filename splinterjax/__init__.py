"""Private computation by splintering, in JAX."""

from splinterjax.keys import secret_key
from splinterjax.schemes.database import Database
from splinterjax.schemes.protocol import Server, respond, unsplint
from splinterjax.schemes.splint import splint
from splinterjax.tasks.products import inner_products

__all__ = [
    "Database",
    "Server",
    "inner_products",
    "respond",
    "secret_key",
    "splint",
    "unsplint",
]
