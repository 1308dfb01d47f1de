"""The gradient of scores with respect to their queries, which is a private query of its own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lattice.encoding import REMOVED
from splinterjax.schemes.lattice.scheme import splint_rows
from splinterjax.schemes.metrics import orient
from splinterjax.tasks.batches import ANY_LENGTH, Exchange, for_each_query


def _for_each_row(cotangents: Array, indices: Array | None, info: DatabaseInfo) -> Array:
    """The cotangents of all scores, or of those at `indices`, as one for each row of the table."""
    if indices is not None:
        rows = indices if info.indices is None else jnp.searchsorted(info.indices, indices)
        zeros = jnp.zeros((*cotangents.shape[:-1], info.rows), cotangents.dtype)
        rows = jnp.where(indices < 0, info.rows, rows)
        cotangents = jnp.put_along_axis(zeros, rows, cotangents, -1, inplace=False, mode="drop")
    elif info.indices is not None:
        cotangents = cotangents[..., info.indices]
    if not info.has_removals:
        return cotangents
    return jnp.where(jnp.broadcast_to(info.exponents == REMOVED, cotangents.shape), 0, cotangents)


def _backward_steps(key: Array, given: Any, exchange: Exchange) -> tuple[Array, Array]:
    """The same protocol, on the transposed records. Also the sum of each query's cotangents."""
    cotangents, indices, queries = given
    cotangents = _for_each_row(cotangents, indices, exchange.info)
    # Bound to the queries too, so that equal cotangents of different queries look unrelated.
    also = queries.reshape(-1, queries.shape[-1])
    splinters, secret = splint_rows(key, cotangents, exchange.info, "gradients", also)
    return secret.unsplint(exchange.ask(key, splinters)), cotangents.sum(axis=-1, keepdims=True)


def pull_back(
    key: Array,
    queries: Float[Array, "*batch dim"],
    exchange: Exchange,
    cotangents: Float[Array, "*batch scores"],
    indices: Int[Array, "*batch scores"] | None = None,
    most: int = ANY_LENGTH,
) -> Float[Array, "*batch dim"]:
    """The queries' cotangents, from those of all their scores or of the scores at `indices`.

    A cotangent that is not finite is sent as zeros, and gives NaN.
    """
    info, packed = exchange.info, exchange.longest(most, backward=True)
    given = cotangents, indices, queries
    gradients, totals = for_each_query(_backward_steps, key, given, exchange, most, packed)
    if (sharding := jax.typeof(queries).sharding).mesh.explicit_axes:
        gradients = jax.sharding.reshard(gradients, sharding)
    oriented, unorient = jax.vjp(lambda x: orient(x, info.metric, info.centre), queries)
    if info.metric == "l2":
        gradients = 2 * (gradients - oriented * totals)
    return unorient(gradients)[0]
