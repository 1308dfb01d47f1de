"""The client's first step for queries against a database."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.runtime.float64 import read_float64
from splinterjax.keys import require_secret_key
from splinterjax.schemes.database import DatabaseInfo, by_index, require_queries
from splinterjax.schemes.lattice.encoding import REMOVED
from splinterjax.schemes.lattice.scheme import Lattice
from splinterjax.schemes.metrics import orient, within_range
from splinterjax.schemes.protocol import Secret, select_info


class Scheme(Protocol):
    """A way to split queries into splinters."""

    def splint(self, key: Array, queries: Array, info: DatabaseInfo) -> tuple[Any, Secret]:
        """Split float queries that are oriented for the metric; refuse non-finite ones."""


@pytree
class _PublicSecret(Secret):
    """A secret for real-valued splinters, whose products still lack what `info` publishes."""

    products: Secret
    info: DatabaseInfo

    def unsplint(self, reply: Any) -> Array:
        """The scores."""
        return _finish(self.products.unsplint(reply), self.info)


@jax.jit
def _finish(scores: Array, info: DatabaseInfo) -> Array:
    # An older `info` gets scores for the records that it knew.
    scores = scores[..., : info.rows]
    if info.bias_bits is not None:
        scores += jnp.broadcast_to(read_float64(info.bias_bits).astype(scores.dtype), scores.shape)
    # Clipping mends only rounding, so it must not change the gradient.
    scores += jax.lax.stop_gradient(within_range(scores, info.metric) - scores)
    scores = jnp.where(jnp.broadcast_to(info.exponents == REMOVED, scores.shape), -jnp.inf, scores)
    return by_index(scores, info.indices, info.count, -np.inf)


def require_scheme(scheme: Scheme | None) -> Scheme:
    """`scheme`, or lattice splinters for None."""
    if scheme is None:
        return Lattice()
    if isinstance(scheme, type) or not hasattr(scheme, "splint"):
        raise TypeError(f"`scheme` must be a scheme, such as Lattice(), not {scheme!r}.")
    return scheme


def splint_oriented(
    key: Array, queries: Array, info: DatabaseInfo, scheme: Scheme
) -> tuple[Any, Secret]:
    """Real-valued splinters of queries that are oriented for the metric."""
    splinters, secret = scheme.splint(key, queries, info)
    if info.generation:
        splinters = dataclasses.replace(splinters, generation=info.generation)
    is_whole = info.metric != "cosine" and info.bias_bits is None and not info.has_removals
    return splinters, secret if is_whole else _PublicSecret(secret, info)


def splint(
    key: Array, queries: ArrayLike, info: Any, scheme: Scheme | None = None
) -> tuple[Any, Secret]:
    """The client's first step: split queries into splinters to send and a secret to keep.

    Use it with `respond` and `unsplint` when you carry the messages yourself. `inner_products`
    takes all three steps.

    Args:
        key: A `secret_key`.
        queries: The private vectors, of shape (..., dim).
        info: The server's `info`.
        scheme: How the queries are hidden. The default is `Lattice()`.

    Returns:
        The splinters and the secret.

    Raises:
        ValueError: A query holds NaN or infinity. Under `jit` it is sent as zeros, and scores NaN.

    >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]])
    >>> splinters, secret = sj.splint(sj.secret_key(), [1, -1], database.info)
    >>> print(sj.unsplint(secret, sj.respond(sj.secret_key(), database, splinters)).round(2))
    [-1. -1.]
    """
    key, info = require_secret_key(key), select_info(info, DatabaseInfo)
    scheme = require_scheme(scheme)
    if isinstance(scheme, Lattice):
        return scheme.splint(key, queries, info)
    oriented = orient(require_queries(queries, info), info.metric, info.centre)
    return splint_oriented(key, oriented, info, scheme)
