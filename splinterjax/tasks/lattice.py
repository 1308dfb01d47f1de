"""Asking with lattice splinters, and the gradient, which is a private query of its own."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from splinterjax.core.checks import is_concrete, refuse_gradient
from splinterjax.schemes.database import NO_RECORD_GRADIENT, DatabaseInfo
from splinterjax.schemes.lattice.encoding import REMOVED
from splinterjax.schemes.lattice.scheme import splint_vectors
from splinterjax.schemes.metrics import orient
from splinterjax.tasks.batches import Exchange, for_each_query


def _forward_steps(k: int | None, key: Array, queries: Any, exchange: Exchange) -> Any:
    splinters, secret = exchange.scheme.splint(key, queries, exchange.info)
    reply = exchange.ask(key, splinters)
    return secret.unsplint(reply) if k is None else secret.best(reply, k)


def _scores(k: int | None, most: int, key: Array, queries: Any, exchange: Exchange) -> Any:
    step = partial(_forward_steps, k)
    return for_each_query(step, key, queries, exchange, most, exchange.longest(most))


def _forward(k: int | None, most: int, *given: Any) -> tuple[Any, Any]:
    found = _scores(k, most, *given)
    return found, (*given, None if k is None else found[0])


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
    splinters, secret = splint_vectors(key, cotangents, exchange.info, "gradients", also)
    return secret.unsplint(exchange.ask(key, splinters)), cotangents.sum(axis=-1, keepdims=True)


def _backward(k: int | None, most: int, kept: Any, cotangents: Any) -> tuple[None, Array, None]:
    """The queries' cotangents, from those of all their scores or of the best `k`."""
    key, queries, exchange, indices = kept
    info, packed = exchange.info, exchange.longest(most, backward=True)
    given = cotangents if k is None else cotangents[1], indices, queries
    gradients, totals = for_each_query(_backward_steps, key, given, exchange, most, packed)
    if (sharding := jax.typeof(queries).sharding).mesh.explicit_axes:
        gradients = jax.sharding.reshard(gradients, sharding)
    oriented, unorient = jax.vjp(lambda x: orient(x, info.metric, info.centre), queries)
    if info.metric == "l2":
        gradients = 2 * (gradients - oriented * totals)
    return None, unorient(gradients)[0], None


_layer = jax.custom_vjp(_scores, nondiff_argnums=(0, 1))
_layer.defvjp(_forward, _backward)


def lattice_scores(
    key: Array, queries: Any, exchange: Exchange, k: int | None = None, most: int = 2**31
) -> Any:
    """All the scores, or the best `k` indices, scores and ties, for `most` queries at a time."""
    if exchange.info.gradients and not is_concrete(queries):
        return _layer(k, most, key, queries, refuse_gradient(exchange, NO_RECORD_GRADIENT))
    return _scores(k, most, key, queries, exchange)
