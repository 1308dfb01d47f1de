"""The client's first step for queries against a database."""

from typing import Any, Protocol

from jax import Array

from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.keys import require_secret_key
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lattice.scheme import Lattice
from splinterjax.schemes.metrics import orient
from splinterjax.schemes.protocol import Secret, select_info


class Scheme(Protocol):
    """A way to split queries into splinters."""

    def splint(self, key: Array, queries: Array, info: DatabaseInfo) -> tuple[Any, Secret]:
        """Split float queries that are oriented for the metric; refuse non-finite ones."""


def prepare_queries(queries: ArrayLike, info: DatabaseInfo) -> Array:
    """Check the queries, and orient them for the metric."""
    vectors = as_real(queries, "queries")
    if vectors.shape[-1:] != (info.dim,):
        raise ValueError(f"`queries` must have shape (..., {info.dim}), not {vectors.shape}.")
    return orient(vectors, info.metric, info.centre)


def require_scheme(scheme: Scheme | None) -> Scheme:
    """`scheme`, or lattice splinters for None."""
    if scheme is None:
        return Lattice()
    if isinstance(scheme, type) or not hasattr(scheme, "splint"):
        raise TypeError(f"`scheme` must be a scheme, such as Lattice(), not {scheme!r}.")
    return scheme


def splint(
    key: Array, queries: ArrayLike, info: Any, scheme: Scheme | None = None
) -> tuple[Any, Secret]:
    """Split queries of shape (..., dim) into splinters to send and a secret to keep.

    This is the first of three steps, for when you carry the messages yourself; `inner_products`
    takes all three. `info` is the server's, and the scheme is `Lattice()` unless given.

    >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]])
    >>> splinters, secret = sj.splint(sj.secret_key(), [1, -1], database.info)
    >>> print(sj.unsplint(secret, sj.respond(sj.secret_key(), database, splinters)).round(2))
    [-1. -1.]
    """
    key = require_secret_key(key)
    info = select_info(info, DatabaseInfo)
    return require_scheme(scheme).splint(key, prepare_queries(queries, info), info)
