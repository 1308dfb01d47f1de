"""The records closest to private queries."""

from functools import partial
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import is_concrete, require_count
from splinterjax.kernels.runtime.query_batches import Step
from splinterjax.keys import require_secret_key
from splinterjax.schemes.lattice.scheme import Lattice, splint_rows
from splinterjax.schemes.protocol import Server
from splinterjax.schemes.splint import Scheme, require_queries
from splinterjax.tasks.products import (
    Exchange,
    for_each_query,
    lattice_scores,
    real_valued_scores,
    with_few_shapes,
)

# A batch is asked in slices of about this many scores, and never fewer than this many queries.
_SLICE_SCORES = 2**25
_SHORTEST_SLICE = 32

_Indices = Int[Array, "*batch k"]
_Scores = Float[Array, "*batch k"]
_Ties = Bool[Array, "*batch k"]


@jax.jit(static_argnames="k")
def _best(scores: Array, k: int) -> tuple[Array, Array]:
    best, indices = lax.top_k(scores, k)
    best = jnp.where(jnp.isnan(scores).any(axis=-1, keepdims=True), jnp.nan, best)
    return jnp.where(best > -jnp.inf, indices, -1), best


def _search_scores(
    score: Step, k: int, key: Array, queries: Any, exchange: Exchange
) -> tuple[Array, Array]:
    return with_few_shapes(lambda *given: _best(score(*given), k), key, queries, exchange)


def _search_lattice(k: int, key: Array, queries: Any, exchange: Exchange) -> tuple[Array, ...]:
    splinters, secret = splint_rows(key, queries, exchange.info, "scores")
    return secret.best(exchange.ask(key, splinters), k)


@overload
def nearest(
    key: Array,
    queries: ArrayLike,
    database: Server,
    k: int = ...,
    scheme: Scheme | None = ...,
    *,
    return_ties: Literal[False] = ...,
) -> tuple[_Indices, _Scores]: ...
@overload
def nearest(
    key: Array,
    queries: ArrayLike,
    database: Server,
    k: int = ...,
    scheme: Scheme | None = ...,
    *,
    return_ties: Literal[True],
) -> tuple[_Indices, _Scores, _Ties]: ...
def nearest(
    key: Array,
    queries: ArrayLike,
    database: Server,
    k: int = 10,
    scheme: Scheme | None = None,
    *,
    return_ties: bool = False,
) -> tuple[Array, ...]:
    """The indices and scores of each query's `k` closest records, best first.

    Closeness is the database's metric, and for "l2" a score is minus the squared distance. The
    client ranks, so the server learns neither query nor result. Records whose scores lie within the
    scheme's noise of each other come in a random order, and `return_ties` marks them in a third
    array. Index -1 stands where no record is left, or under `jit` for a query that holds NaN.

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
    vectors = require_queries(queries, info)
    most = max(
        2 ** (_SLICE_SCORES // (info.count * info.passes)).bit_length() // 2, _SHORTEST_SLICE
    )
    may_have_gradient = info.gradients and not is_concrete(vectors) and not return_ties
    if may_have_gradient or not is_lattice:
        search = partial(_search_scores, lattice_scores if is_lattice else real_valued_scores, k)
        return for_each_query(search, key, vectors, exchange, most)
    packed = exchange.longest(most)
    found = for_each_query(partial(_search_lattice, k), key, vectors, exchange, most, packed)
    return found if return_ties else found[:2]
