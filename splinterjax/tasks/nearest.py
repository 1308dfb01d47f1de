"""The records closest to private queries."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import require_count
from splinterjax.keys import require_secret_key
from splinterjax.schemes.database import require_queries
from splinterjax.schemes.lattice.scheme import Lattice
from splinterjax.schemes.protocol import Server, again_if_outdated
from splinterjax.schemes.splint import Scheme
from splinterjax.tasks.batches import Exchange, for_each_query
from splinterjax.tasks.lattice import lattice_scores
from splinterjax.tasks.products import real_valued_scores, with_few_shapes

# A batch is asked in slices of about this many scores, and never fewer than this many queries.
_SLICE_SCORES = 2**25
_SHORTEST_SLICE = 32


@jax.jit(static_argnames="k")
def _best(scores: Array, k: int) -> tuple[Array, Array]:
    best, indices = lax.top_k(scores, k)
    best = jnp.where(jnp.isnan(scores).any(axis=-1, keepdims=True), jnp.nan, best)
    return jnp.where(best > -jnp.inf, indices, -1), best


def _real_valued_steps(k: int, key: Array, queries: Any, exchange: Exchange) -> tuple[Array, Array]:
    return with_few_shapes(lambda *xs: _best(real_valued_scores(*xs), k), key, queries, exchange)


@again_if_outdated
def nearest(
    key: Array,
    queries: ArrayLike,
    database: Server,
    k: int = 10,
    scheme: Scheme | None = None,
    *,
    return_ties: bool = False,
) -> tuple[Array, ...]:
    """Find each query's closest records. The server learns neither the query nor the result.

    Args:
        key: A `secret_key`.
        queries: The private vectors, of shape (..., dim).
        database: A `Database`, or a server from `connect`. Its metric says what is close.
        k: How many records to find.
        scheme: How the queries are hidden. The default is `Lattice()`.
        return_ties: Also mark the results whose scores lie within the scheme's noise of the one
            before or after. Such records, equal ones among them, come in a random order.

    Returns:
        Indices and scores of shape (..., k), best first, and then the ties if they were asked for.
        For "l2" a score is minus the squared distance. Index -1 stands where no record is left.

    Raises:
        ValueError: A query holds NaN or infinity, or the reply is damaged. Under `jit` the indices
            are -1 and the scores NaN instead.

    >>> database = sj.Database.from_records([[0.0, 0.0], [3.0, 4.0], [9.0, 9.0]], metric="l2")
    >>> indices, scores = sj.nearest(sj.secret_key(), [3, 3], database, k=2)
    >>> print(indices, scores.round(1))
    [1 0] [ -1. -18.]
    """
    key, k = require_secret_key(key), require_count(k, "k")
    exchange = Exchange.of(database, scheme)
    info, is_lattice = exchange.info, isinstance(exchange.scheme, Lattice)
    if k > info.count:
        raise ValueError(f"`k` must be at most the number of records, {info.count}, not {k}.")
    if return_ties and not is_lattice:
        raise ValueError("`return_ties` needs lattice splinters, whose noise is known.")
    # Every slice is checked before the first is sent.
    vectors = require_queries(queries, info)
    most = max(2 ** (_SLICE_SCORES // (info.rows * info.passes)).bit_length() // 2, _SHORTEST_SLICE)
    if not is_lattice:
        return for_each_query(partial(_real_valued_steps, k), key, vectors, exchange, most)
    found = lattice_scores(key, vectors, exchange, k, most)
    return found if return_ties else found[:2]
