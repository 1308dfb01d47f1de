"""The client's first step for queries against a database."""

from typing import Any, Protocol

from jax import Array

from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.keys import require_secret_key
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.metrics import orient
from splinterjax.schemes.protocol import Secret, select_info


class Scheme(Protocol):
    """A way to split queries into splinters."""

    def splint(self, key: Array, queries: Array, info: DatabaseInfo) -> tuple[Any, Secret]:
        """Split float queries that are oriented for the metric; refuse non-finite ones."""


def splint(key: Array, queries: ArrayLike, info: Any, *, scheme: Scheme) -> tuple[Any, Secret]:
    """Split queries of shape (..., dim) into splinters to send and a secret to keep."""
    key = require_secret_key(key)
    info = select_info(info, DatabaseInfo)
    vectors = as_real(queries, "queries")
    if vectors.shape[-1:] != (info.dim,):
        raise ValueError(f"`queries` must have shape (..., {info.dim}), not {vectors.shape}.")
    return scheme.splint(key, orient(vectors, info.metric, info.centre), info)
