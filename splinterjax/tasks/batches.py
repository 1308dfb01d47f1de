"""Sending a batch of queries: gathering those of a `vmap`, and cutting a large one into slices."""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.checks import is_concrete, refuse_gradient
from splinterjax.core.pytrees import batch_size, pytree, static
from splinterjax.kernels.runtime.batching import rows_joined_under_vmap
from splinterjax.kernels.runtime.float64 import keep_digits
from splinterjax.kernels.runtime.padding import as_result, fits_on_host, on_host, resize_rows
from splinterjax.keys import bind_key
from splinterjax.schemes.database import NO_RECORD_GRADIENT, DatabaseInfo
from splinterjax.schemes.lattice.scheme import NO_QUERY_GRADIENT, Lattice
from splinterjax.schemes.messages import ContentError, Limits
from splinterjax.schemes.protocol import Server, ask, limits_of, server_info
from splinterjax.schemes.splint import Scheme, require_scheme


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

    def longest(self, most: int, backward: bool = False) -> int:
        """A batch of up to `most` queries that the server takes in one request."""
        if self.limits is None:
            return most
        slots = max(self.limits.batch // (1 if backward else self.info.passes), 1)
        return self.limits.longest_batch(
            min(most, slots), partial(self.info.traffic, backward=backward)
        )


# `step(key, rows, exchange)` gives results with a row for each of `rows`.
Step = Callable[[Array, Any, Exchange], Any]


def _bound_to(key: Array, rows: Any) -> Array:
    """A key for all the rows. Without it, a reused key would show which slices were unchanged."""
    leaves = jax.tree.leaves(rows)
    if not fits_on_host(*leaves):
        return bind_key(key, "slices", *map(keep_digits, leaves))
    # Hashed here, so that no program is compiled for each size of batch.
    digest = hashlib.sha256(repr([(leaf.shape, leaf.dtype) for leaf in leaves]).encode())
    for leaf in leaves:
        digest.update(np.ascontiguousarray(leaf).view(np.uint8).data)
    return bind_key(key, "slices", np.frombuffer(digest.digest(), "<u4"))


def _in_slices(step: Step, length: int, key: Array, rows: Any, exchange: Exchange) -> Any:
    """`step` of at most `length` rows at a time, each slice under a key of its own."""
    count = batch_size(rows)
    if count <= length:
        return step(key, rows, exchange)
    # Statistical splinters must not depend on the queries at all.
    key = _bound_to(key, rows) if isinstance(exchange.scheme, Lattice) else key

    def of_slice(number: Array | int, part: Any) -> Any:
        return step(jax.random.fold_in(key, number), part, exchange)

    results, looped = [], 0 if is_concrete(key, rows, exchange) else count // length
    if looped:
        whole = jax.tree.map(
            lambda x: x[: looped * length].reshape(looped, length, *x.shape[1:]), rows
        )
        stacked = lax.map(lambda pair: of_slice(*pair), (jnp.arange(looped), whole))
        results.append(jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacked))
    refusal = None
    for start in range(looped * length, count, length):
        part = resize_rows([rows], min(length, count - start), start)
        try:
            results.append(of_slice(start // length, part))
        except ContentError as error:
            # Stopping here would show the server which slice was refused.
            error.query = None if error.query is None else start + error.query
            refusal = refusal or error
    if refusal:
        raise refusal
    return resize_rows(results, count)


def _packed_under_vmap(
    step: Step, length: int, packed_length: int, key: Array, rows: Any, exchange: Exchange
) -> Any:
    """`_in_slices` of `length`. A `vmap` over the rows alone joins them, in slices of its own."""
    plain = partial(_in_slices, step, length)
    packed = partial(_packed_under_vmap, step, packed_length, packed_length)
    send = plain if is_concrete(rows) else rows_joined_under_vmap(plain, packed)
    return send(key, rows, exchange)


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
    if packed is None:
        results = _in_slices(step, most, key, rows, exchange)
    else:
        rows = refuse_gradient(rows, NO_QUERY_GRADIENT)
        exchange = refuse_gradient(exchange, NO_RECORD_GRADIENT)
        results = _packed_under_vmap(step, most, packed, key, rows, exchange)
    return jax.tree.map(lambda x: as_result(x, shape + x.shape[1:]), results)
