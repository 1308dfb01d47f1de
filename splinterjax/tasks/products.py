"""Scores of private queries against a server's records, and their private gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import is_concrete
from splinterjax.core.gradients import refuse_gradient
from splinterjax.kernels.batching import tiled_under_vmap
from splinterjax.keys import bind_key, require_secret_key
from splinterjax.schemes.database import NO_RECORD_GRADIENT, DatabaseInfo
from splinterjax.schemes.lattice.scheme import Lattice, splint_rows
from splinterjax.schemes.protocol import Server, ask, server_info, unsplint
from splinterjax.schemes.splint import Scheme, prepare_queries, require_scheme
from splinterjax.schemes.statistical import Statistical


def _three_steps(key: Array, queries: Array, server: Server, scheme: Scheme) -> Array:
    splinters, secret = scheme.splint(key, queries, server_info(server, DatabaseInfo))
    return unsplint(secret, ask(key, server, splinters))


def _forward(key: Array, queries: Array, held: Callable[[], Server]) -> tuple[Array, Any]:
    server = held()
    splinters, secret = Lattice().splint(key, queries, server_info(server, DatabaseInfo))
    return unsplint(secret, ask(key, server, splinters)), (key, queries, held, splinters.seed)


def _backward(residuals: Any, cotangents: Array) -> tuple[None, Array, None]:
    """The same protocol, on the transposed records."""
    key, queries, held, forward_seed = residuals
    server = held()
    info = server_info(server, DatabaseInfo)
    assert info.column_exponents is not None
    # Bound to the forward message, so equal cotangents of different queries look unrelated.
    key = bind_key(key, "backward", forward_seed)
    layout = info.layout("gradients")
    splinters, secret = splint_rows(key, cotangents, layout, info.column_exponents)
    gradients = unsplint(secret, ask(key, server, splinters))
    if (sharding := jax.typeof(queries).sharding).mesh.explicit_axes:
        gradients = jax.sharding.reshard(gradients, sharding)
    if info.metric == "l2":
        gradients = 2 * (gradients - queries * jnp.sum(cotangents, axis=-1, keepdims=True))
    return None, gradients, None


@jax.custom_vjp
def _layer(key: Array, queries: Array, held: Callable[[], Server]) -> Array:
    return _forward(key, queries, held)[0]


_layer.defvjp(_forward, _backward)


def _identity(server: Server) -> Server:
    return server


def _hold(server: Server) -> Partial:
    """A pytree that returns `server`: traced if it is made of arrays, and closed over if not."""
    if all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(server)):
        return Partial(_identity, refuse_gradient(server, NO_RECORD_GRADIENT))
    return Partial(lambda: server)


def inner_products(
    key: Array, queries: ArrayLike, database: Server, scheme: Scheme | None = None
) -> Array:
    """Score queries (..., dim) against every record, (..., records), without showing them.

    Scores are `queries @ records.T`, cosines, or minus the squared distances, by the database's
    metric. As a layer it works under `jit`, `vmap`, `scan` and `checkpoint`. With lattice
    splinters, the default, `grad` sends a private query of its own and needs `gradients=True`.

    >>> database = sj.Database.from_records([[1.0, 2.0], [3.0, 4.0]])
    >>> print(sj.inner_products(sj.secret_key(), [1, 0], database).round(2))
    [1. 3.]
    """
    key, scheme = require_secret_key(key), require_scheme(scheme)
    info = server_info(database, DatabaseInfo)
    vectors = prepare_queries(queries, info)
    if isinstance(scheme, Lattice) and info.gradients and not is_concrete(vectors):
        return _layer(key, vectors, _hold(database))
    is_local = getattr(database, "on_one_device", False)
    if isinstance(scheme, Statistical) and is_local and not is_concrete(key):
        # A reply is 2p+8 times the size of its scores, so `vmap` must not hold every key's.
        set_bytes = (2 * info.dim + 8) * (info.dim + info.count) * vectors.itemsize
        return tiled_under_vmap(_three_steps, set_bytes)(key, vectors, database, scheme)
    return _three_steps(key, vectors, database, scheme)
