"""Scores of private queries against a server's records."""

from jax import Array

from splinterjax.core.arrays import ArrayLike
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.protocol import Server, ask, server_info, unsplint
from splinterjax.schemes.splint import Scheme, splint


def inner_products(key: Array, queries: ArrayLike, database: Server, *, scheme: Scheme) -> Array:
    """Splint, respond and unsplint in one call: (..., dim) to (..., records)."""
    splinters, secret = splint(key, queries, server_info(database, DatabaseInfo), scheme=scheme)
    return unsplint(secret, ask(key, database, splinters))
