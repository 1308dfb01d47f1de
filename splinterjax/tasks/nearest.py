"""The records closest to private queries."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.core.checks import bad_rows, is_concrete, raise_if, require_count
from splinterjax.keys import require_secret_key
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.protocol import Server, server_info
from splinterjax.schemes.splint import Scheme
from splinterjax.tasks.products import inner_products

# A batch is asked in slices of about this many scores, and never fewer than this many queries.
_SLICE_SCORES = 2**25
_SHORTEST_SLICE = 32


@jax.jit(static_argnames="k")
def _best(scores: Array, k: int) -> tuple[Array, Array]:
    best, indices = lax.top_k(scores, k)
    spoiled = jnp.isnan(scores).any(axis=-1, keepdims=True)
    return jnp.where(spoiled, -1, indices), jnp.where(spoiled, jnp.nan, best)


def nearest(
    key: Array, queries: ArrayLike, database: Server, k: int = 10, scheme: Scheme | None = None
) -> tuple[Int[Array, "*batch k"], Float[Array, "*batch k"]]:
    """The indices and scores of each query's `k` closest records, best first.

    Closeness is the database's metric, and for "l2" a score is minus the squared distance. The
    client ranks, so the server learns neither query nor result. Under `jit`, a query that holds
    NaN gets index -1 and score NaN.

    >>> database = sj.Database.from_records([[0.0, 0.0], [3.0, 4.0], [9.0, 9.0]], metric="l2")
    >>> indices, scores = sj.nearest(sj.secret_key(), [3, 3], database, k=2)
    >>> print(indices, scores.round(1))
    [1 0] [ -1. -18.]
    """
    key, k = require_secret_key(key), require_count(k, "k")
    info = server_info(database, DatabaseInfo)
    if k > info.count:
        raise ValueError(f"`k` must be at most the number of records, {info.count}, not {k}.")
    vectors = as_real(queries, "queries")
    total = math.prod(vectors.shape[:-1])
    length = max(2 ** (_SLICE_SCORES // info.count).bit_length() // 2, _SHORTEST_SLICE)
    if total <= length:
        return _best(inner_products(key, vectors, database, scheme), k)

    def search(number: Array | int, rows: ArrayLike) -> tuple[Array, Array]:
        return _best(inner_products(jax.random.fold_in(key, number), rows, database, scheme), k)

    rows = vectors.reshape(total, -1)
    slices = total // length
    if is_concrete(key, rows, database):
        raise_if(bad_rows(rows), "Query {index} holds NaN or infinity.")
        parts = [search(i, rows[i * length : (i + 1) * length]) for i in range(slices)]
    else:
        whole = rows[: slices * length].reshape(slices, length, -1)
        parts = [lax.map(lambda pair: search(*pair), (jnp.arange(slices), whole))]
    if total % length:
        parts.append(search(slices, rows[slices * length :]))
    indices, scores = (
        jnp.concatenate([part.reshape(-1, k) for part in same]).reshape(*vectors.shape[:-1], k)
        for same in zip(*parts, strict=True)
    )
    return indices, scores
