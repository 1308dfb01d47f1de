"""Gathering the queries of a `vmap` into one batch, and cutting a large batch into slices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from splinterjax.core.checks import is_concrete
from splinterjax.core.pytrees import batch_size
from splinterjax.kernels.runtime.padding import resize_rows

# `step(key, rows, shared)` gives results with a row for each of `rows`.
Step = Callable[[Array, Any, Any], Any]


def in_slices(step: Step, key: Array, rows: Any, shared: Any, length: int) -> Any:
    """`step` of at most `length` rows at a time, each slice under a key of its own."""
    count = batch_size(rows)
    if count <= length:
        return step(key, rows, shared)

    def of_slice(number: Array | int, part: Any) -> Any:
        return step(jax.random.fold_in(key, number), part, shared)

    results, looped = [], 0 if is_concrete(key, rows, shared) else count // length
    if looped:
        whole = jax.tree.map(
            lambda x: x[: looped * length].reshape(looped, length, *x.shape[1:]), rows
        )
        stacked = lax.map(lambda pair: of_slice(*pair), (jnp.arange(looped), whole))
        results.append(jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacked))
    for start in range(looped * length, count, length):
        part = resize_rows([rows], min(length, count - start), start)
        results.append(of_slice(start // length, part))
    return resize_rows(results, count)


def packed_under_vmap(
    step: Step, key: Array, rows: Any, shared: Any, length: int, packed_length: int
) -> Any:
    """`in_slices` of `length`. A `vmap` over the rows alone joins them, in slices of its own."""

    def plain(key: Array, rows: Any, shared: Any) -> Any:
        return in_slices(step, key, rows, shared, length)

    if is_concrete(rows):
        return plain(key, rows, shared)
    ruled = custom_vmap(plain)

    @ruled.def_vmap
    def _(size: int, varying: Any, key: Array, rows: Any, shared: Any) -> tuple[Any, Any]:
        if any(jax.tree.leaves((varying[0], varying[2]))):
            axes = jax.tree.map(lambda varies: 0 if varies else None, tuple(varying))
            result = jax.vmap(plain, axes)(key, rows, shared)
        else:
            rows = jax.tree.map(
                lambda x, varies: x if varies else lax.broadcast(x, [size]), rows, varying[1]
            )
            leading = jax.tree.leaves(rows)[0].shape[:2]
            joined = jax.tree.map(lambda x: lax.collapse(x, 0, 2), rows)
            result = packed_under_vmap(step, key, joined, shared, packed_length, packed_length)
            result = jax.tree.map(lambda x: jnp.reshape(x, leading + x.shape[1:]), result)
        return result, jax.tree.map(lambda _: True, result)

    return ruled(key, rows, shared)
