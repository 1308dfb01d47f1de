"""Scores of private queries against a server's records, and their private gradient."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import is_concrete
from splinterjax.kernels.runtime.batching import tiled_under_vmap
from splinterjax.kernels.runtime.padding import as_result, fits_on_host, padded_size, resize_rows
from splinterjax.keys import require_secret_key
from splinterjax.schemes.database import require_queries
from splinterjax.schemes.lattice.scheme import Lattice
from splinterjax.schemes.metrics import orient
from splinterjax.schemes.protocol import Server, again_if_outdated, unsplint
from splinterjax.schemes.splint import Scheme, splint_oriented
from splinterjax.schemes.statistical.scheme import Statistical
from splinterjax.tasks.batches import Exchange, Step
from splinterjax.tasks.lattice import lattice_scores


def _real_valued_steps(key: Array, oriented: Array, exchange: Exchange) -> Array:
    splinters, secret = splint_oriented(key, oriented, exchange.info, exchange.scheme)
    return unsplint(secret, exchange.ask(key, splinters))


def real_valued_scores(key: Array, queries: Any, exchange: Exchange) -> Array:
    """The scores from any scheme but lattice splinters."""
    info, steps = exchange.info, _real_valued_steps
    if isinstance(exchange.scheme, Statistical) and exchange.local and not is_concrete(key):
        # A reply is 2p+8 times the size of its scores, so `vmap` must not hold every key's.
        steps = tiled_under_vmap(steps, 4 * (2 * info.dim + 8) * (info.dim + info.rows))
    return steps(key, orient(queries, info.metric, info.centre), exchange)


def with_few_shapes(step: Step, key: Array, queries: Any, exchange: Exchange) -> Any:
    """`step`, on a power of two of queries where more of them cost no more splinters."""
    shape, count = queries.shape[:-1], math.prod(queries.shape[:-1])
    room = padded_size(count, spare=count, finest=1)
    is_free = isinstance(exchange.scheme, Statistical) and fits_on_host(queries)
    if not (is_free and 0 < count < room):
        return step(key, queries, exchange)
    results = step(key, np.resize(np.asarray(queries), (room, queries.shape[-1])), exchange)
    return jax.tree.map(lambda x: as_result(x, shape + x.shape[1:]), resize_rows([results], count))


@again_if_outdated
def inner_products(
    key: Array, queries: ArrayLike, database: Server, scheme: Scheme | None = None
) -> Float[Array, "*batch records"]:
    """Score queries against every record of a server, without showing it the queries.

    As a layer it works under `jit`, `vmap`, `scan` and `checkpoint`. With lattice splinters, `grad`
    sends a private query of its own and needs `gradients=True`, and a `vmap` over the queries sends
    them as one batch.

    Args:
        key: A `secret_key`.
        queries: The private vectors, of shape (..., dim).
        database: A `Database`, or a server from `connect`.
        scheme: How the queries are hidden. The default is `Lattice()`.

    Returns:
        Scores of shape (..., count): `queries @ records.T + bias`, cosines, or minus the squared
        distances, by the database's metric. A removed record scores −∞.

    Raises:
        ValueError: A query holds NaN or infinity, or the reply is damaged. Under `jit` the scores
            are NaN instead.

    >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]])
    >>> print(sj.inner_products(sj.secret_key(), [1, 0], database).round(2))
    [1. 3.]
    """
    key, exchange = require_secret_key(key), Exchange.of(database, scheme)
    vectors = require_queries(queries, exchange.info)
    if isinstance(exchange.scheme, Lattice):
        return lattice_scores(key, vectors, exchange)
    return with_few_shapes(real_valued_scores, key, vectors, exchange)
