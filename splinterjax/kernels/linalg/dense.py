"""Operations on one large square matrix, which pass over it as few times as they can.

Each docstring opens with the plain expression that the operation computes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.dispatch import per_device
from splinterjax.kernels.runtime.loops import iterate
from splinterjax.kernels.runtime.tiles import (
    SHARED_CACHE,
    fold_tiles,
    is_new,
    materialise,
    take_tile,
    tile_length,
)

_MAX_FUSED_RANK = 4
_MIN_TILE_WIDTH = 64
_TILE_BYTES = 2 * SHARED_CACHE  # all cores work on each tile


@per_device
def _factorised(factorise: Callable[[Array], Any], matrix: Array) -> Any:
    """A CPU takes a `vmap` batch in turn, since batched LAPACK can deadlock jax 0.10.2."""
    in_turn = jax.custom_batching.sequential_vmap(lambda one: factorise(one))
    return in_turn(matrix) if on_cpu() else factorise(matrix)


def invert(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`jnp.linalg.inv(matrix)`."""
    return _factorised(jnp.linalg.inv, matrix)


def qr(matrix: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
    """`jnp.linalg.qr(matrix)`."""
    return _factorised(jnp.linalg.qr, matrix)


def eigh(matrix: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """`jnp.linalg.eigh(matrix)`."""
    return _factorised(jnp.linalg.eigh, matrix)


def thin_product(matrix: Float[Array, "n n"], thin: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`matrix @ thin`. XLA would otherwise transpose `matrix` to suit whatever reads the result."""
    return materialise(matmul(matrix, thin))


def transposed_product(
    matrix: Float[Array, "n n"], thin: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """`matrix.T @ thin`, without transposing `matrix`."""
    return materialise(matmul(materialise(thin.T), matrix)).T


def minus_product(
    matrix: Float[Array, "n n"], left: Float[Array, "n k"], right: Float[Array, "k n"]
) -> Float[Array, "n n"]:
    """`matrix - left @ right`. For small k it is one pass, with no n×n product in memory."""
    if len(right) > _MAX_FUSED_RANK:
        return matrix - matmul(left, right)
    return matrix - sum(jnp.outer(column, row) for column, row in zip(left.T, right, strict=True))


def nan_unless(keep: Bool[Array, ""], matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`jnp.where(keep, matrix, nan)`. A loop of at most one step needs no second n×n buffer."""
    return iterate(lambda now: ~now[0], lambda now: (~now[0], now[1] * jnp.nan), (keep, matrix))[1]


@per_device
def multiply_sides(left: Any, matrix: Float[Array, "n n"], right: Any) -> Float[Array, "n n"]:
    """`left @ (right @ matrix.T).T`, for pytrees whose `@` treats each column by itself."""
    return _multiply_axis(left, _multiply_axis(right, matrix, axis=1), axis=0)


def _multiply_axis(operator: Any, matrix: Array, axis: int) -> Array:
    """Work in place, so that each tile stays in the cache through all of the operator's steps."""
    n, across = len(matrix), 1 - axis
    width = min(n, max(_MIN_TILE_WIDTH, tile_length(n, n * matrix.itemsize, fit=_TILE_BYTES)))
    if width == n:
        return (operator @ matrix.swapaxes(0, axis)).swapaxes(0, axis)

    def step(result: Array, first: Array) -> Array:
        before = take_tile(result, first, width, across).swapaxes(0, axis)
        after = operator @ before
        if n % width:
            after = jnp.where(is_new(first, width, n)[None], after, before)
        after = materialise(after.swapaxes(0, axis))
        return lax.dynamic_update_slice_in_dim(result, after, first, across)

    return fold_tiles(step, matrix, n, width)


def map_loops(function: Callable[[Any], Any], batch: Any) -> Any:
    """`jax.vmap(function)(batch)`. A CPU takes items in turn, so no loop waits for another."""
    return lax.platform_dependent(batch, cpu=partial(lax.map, function), default=jax.vmap(function))
