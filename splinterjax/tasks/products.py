"""Scores of private queries against a server's records, and their private gradient."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import bad_rows, is_concrete, raise_if
from splinterjax.core.gradients import refuse_gradient
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.runtime.batching import tiled_under_vmap
from splinterjax.kernels.runtime.padding import (
    as_result,
    fits_on_host,
    on_host,
    padded_size,
    resize_rows,
)
from splinterjax.kernels.runtime.query_batches import Step, in_slices, packed_under_vmap
from splinterjax.keys import require_secret_key
from splinterjax.schemes.database import NO_RECORD_GRADIENT, DatabaseInfo
from splinterjax.schemes.lattice.scheme import NO_QUERY_GRADIENT, Lattice, splint_rows
from splinterjax.schemes.messages import Limits
from splinterjax.schemes.metrics import orient
from splinterjax.schemes.protocol import Server, ask, limits_of, server_info, unsplint
from splinterjax.schemes.splint import Scheme, require_queries, require_scheme, splint_oriented
from splinterjax.schemes.statistical.scheme import Statistical

_ANY_LENGTH = 2**31


@pytree
class Exchange:
    """A server and one reading of its `info`. Only a server that is made of arrays is traced."""

    info: DatabaseInfo
    scheme: Any
    local: Server | None
    remote: Any = static()
    limits: Limits | None = static()

    @classmethod
    def of(cls, server: Server, scheme: Scheme | None) -> "Exchange":
        """Check the server and the scheme."""
        scheme, info = require_scheme(scheme), server_info(server, DatabaseInfo)
        leaves = jax.tree.leaves(server)
        if leaves and all(isinstance(leaf, Array | np.ndarray) for leaf in leaves):
            return cls(info, scheme, server, None, limits_of(server))
        return cls(info, scheme, None, partial(ask, server=server), limits_of(server))

    def ask(self, key: Array, splinters: Any) -> Any:
        """The server's reply."""
        if self.local is None:
            return self.remote(key, splinters=splinters)
        return ask(key, self.local, splinters)

    def longest(self, most: int = _ANY_LENGTH, backward: bool = False) -> int:
        """A batch of up to `most` queries that the server takes in one request."""
        if self.limits is None:
            return most
        slots = max(self.limits.batch // (1 if backward else self.info.passes), 1)
        return self.limits.longest_batch(
            min(most, slots), partial(self.info.traffic, backward=backward)
        )


def for_each_query(
    step: Step, key: Array, vectors: Any, exchange: Exchange, most: int, packed: int | None = None
) -> Any:
    """`step` of a batch of any shape, `most` queries at a time.

    With `packed`, a `vmap` over the queries joins the batch, and goes that many at a time.
    """
    shape = jax.tree.leaves(vectors)[0].shape[:-1]
    count = math.prod(shape)
    if is_concrete(vectors) and count <= most:
        return step(key, vectors, exchange)
    rows = jax.tree.map(lambda x: on_host(x).reshape(count, x.shape[-1]), vectors)
    raise_if(bad_rows(jax.tree.leaves(rows)[0]), "Query {index} holds NaN or infinity.")
    if packed is None:
        results = in_slices(step, key, rows, exchange, most)
    else:
        rows = refuse_gradient(rows, NO_QUERY_GRADIENT)
        exchange = refuse_gradient(exchange, NO_RECORD_GRADIENT)
        results = packed_under_vmap(step, key, rows, exchange, most, packed)
    return jax.tree.map(lambda x: as_result(x, shape + x.shape[1:]), results)


def _real_valued_steps(key: Array, oriented: Array, exchange: Exchange) -> Array:
    splinters, secret = splint_oriented(key, oriented, exchange.info, exchange.scheme)
    return unsplint(secret, exchange.ask(key, splinters))


def real_valued_scores(key: Array, queries: Any, exchange: Exchange) -> Array:
    """The scores from any scheme but lattice splinters."""
    info, steps = exchange.info, _real_valued_steps
    if isinstance(exchange.scheme, Statistical) and exchange.local and not is_concrete(key):
        # A reply is 2p+8 times the size of its scores, so `vmap` must not hold every key's.
        steps = tiled_under_vmap(steps, 4 * (2 * info.dim + 8) * (info.dim + info.count))
    return steps(key, orient(queries, info.metric, info.centre), exchange)


def with_few_shapes(step: Step, key: Array, queries: Any, exchange: Exchange) -> Any:
    """`step`, on a power of two of queries where more of them cost no more splinters."""
    shape, count = queries.shape[:-1], math.prod(queries.shape[:-1])
    room = padded_size(count, spare=count, finest=1)
    if not (
        isinstance(exchange.scheme, Statistical) and fits_on_host(queries) and 0 < count < room
    ):
        return step(key, queries, exchange)
    results = step(key, np.resize(np.asarray(queries), (room, queries.shape[-1])), exchange)
    return jax.tree.map(lambda x: as_result(x, shape + x.shape[1:]), resize_rows([results], count))


def _lattice_steps(key: Array, queries: Any, exchange: Exchange) -> Array:
    splinters, secret = splint_rows(key, queries, exchange.info, "scores")
    return secret.unsplint(exchange.ask(key, splinters))


def _backward_steps(key: Array, rows: tuple[Array, Array], exchange: Exchange) -> Array:
    """The same protocol, on the transposed records."""
    cotangents, queries = rows
    # Bound to the queries too, so that equal cotangents of different queries look unrelated.
    also = queries.reshape(-1, queries.shape[-1])
    splinters, secret = splint_rows(key, cotangents, exchange.info, "gradients", also)
    return secret.unsplint(exchange.ask(key, splinters))


def _forward(key: Array, queries: Array, exchange: Exchange) -> tuple[Array, Any]:
    scores = for_each_query(_lattice_steps, key, queries, exchange, _ANY_LENGTH, exchange.longest())
    return scores, (key, queries, exchange)


def _backward(residuals: Any, cotangents: Array) -> tuple[None, Array, None]:
    key, queries, exchange = residuals
    info = exchange.info
    if info.has_removals:
        cotangents = jnp.where(jnp.broadcast_to(info.removed, cotangents.shape), 0, cotangents)
    rows, packed = (cotangents, queries), exchange.longest(backward=True)
    gradients = for_each_query(_backward_steps, key, rows, exchange, _ANY_LENGTH, packed)
    if (sharding := jax.typeof(queries).sharding).mesh.explicit_axes:
        gradients = jax.sharding.reshard(gradients, sharding)
    oriented, pull_back = jax.vjp(lambda x: orient(x, info.metric, info.centre), queries)
    if info.metric == "l2":
        gradients = 2 * (gradients - oriented * jnp.sum(cotangents, axis=-1, keepdims=True))
    return None, pull_back(gradients)[0], None


@jax.custom_vjp
def _layer(key: Array, queries: Array, exchange: Exchange) -> Array:
    return _forward(key, queries, exchange)[0]


_layer.defvjp(_forward, _backward)


def lattice_scores(key: Array, queries: Any, exchange: Exchange) -> Array:
    """The scores from lattice splinters, with a gradient if the owner allows one."""
    if exchange.info.gradients and not is_concrete(queries):
        return _layer(key, queries, refuse_gradient(exchange, NO_RECORD_GRADIENT))
    return _forward(key, queries, exchange)[0]


def inner_products(
    key: Array, queries: ArrayLike, database: Server, scheme: Scheme | None = None
) -> Float[Array, "*batch records"]:
    """Score queries (..., dim) against every record, (..., records), without showing them.

    Scores are `queries @ records.T + bias`, cosines, or minus the squared distances, by the
    database's metric. As a layer it works under `jit`, `vmap`, `scan` and `checkpoint`. With
    lattice splinters, the default, `grad` sends a private query of its own and needs
    `gradients=True`, and a `vmap` over the queries sends them as one batch.

    >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]])
    >>> print(sj.inner_products(sj.secret_key(), [1, 0], database).round(2))
    [1. 3.]
    """
    key, exchange = require_secret_key(key), Exchange.of(database, scheme)
    vectors = require_queries(queries, exchange.info)
    if isinstance(exchange.scheme, Lattice):
        return lattice_scores(key, vectors, exchange)
    return with_few_shapes(real_valued_scores, key, vectors, exchange)
