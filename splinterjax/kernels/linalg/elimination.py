"""Gaussian elimination by XLA, on many symmetric matrices with the batch in the vector lanes.

It calls no LAPACK, whose threads fight XLA's, and of which two batched calls in one program can
deadlock jax 0.10.2. A matrix that is not positive definite gives NaN.
"""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.core.numerics import ceil_div, round_up
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.devices import on_gpu
from splinterjax.kernels.runtime.tiles import (
    SHARED_CACHE,
    in_tiles,
    materialise,
    take_tile,
    tile_length,
)

Matrices = Float[Array, "*batch p p"]

SWEEP_DIM = 28  # up to this, the parts are computed with the batch last
_BLOCK_DIM = 16
_MAX_BLOCKS = 16  # each takes a pass over the whole matrix
# Unrolled columns compile slowly. They repay it on many matrices of moderate size.
_MIN_UNROLLED_COUNT, _MAX_UNROLLED_DIM = 1000, 33
_GPU_PIVOTS = 5
_MIN_PAIRED_DIM, _MIN_PAIRED_ENTRIES = 8, 2**16  # from which a CPU takes two pivots at a time


class _Parts(NamedTuple):
    factor: Matrices
    whitener: Matrices
    inverse: Matrices
    pivots: Float[Array, "*batch p"]


def _swept(entries: Array, kept: Array, products: Iterable[tuple[Array, Array]]) -> Array:
    return reduce(lambda rest, pair: rest - pair[0] * pair[1], products, entries * kept)


def _sweep(matrices: Matrices) -> _Parts:
    """Symmetric Gauss-Jordan elimination, as one small loop.

    A large batch waits on memory, so it takes several pivots in each pass over the matrices.
    """
    dim = matrices.shape[-1]
    is_large = dim >= _MIN_PAIRED_DIM and matrices.size >= _MIN_PAIRED_ENTRIES
    passes = ceil_div(dim, _GPU_PIVOTS if on_gpu() else 2 if is_large else 1)
    axis, width = jnp.arange(dim), ceil_div(dim, passes)
    at = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    # Each step picks the next pivot rows. In the update's own loop nest, a dynamic index would
    # stop XLA from vectorising it, which costs a factor of 20.
    def pick(table: Array, first: Array) -> list[tuple[Array, Array, Array]]:
        rows = [(at(table, first + i), first + i) for i in range(width)]
        return [(row, at(row, i), (axis != i).astype(table.dtype)[:, None]) for row, i in rows]

    def step(carry: tuple, first: Array) -> tuple[Any, Any]:
        table, picked = carry
        kept, found = jnp.ones((dim, 1), table.dtype), []
        updates: list[Array] = []
        for i, (row, pivot, others) in enumerate(picked):
            if updates:  # this row has not yet met the pass's earlier pivots
                row = _swept(row, kept, ((x, at(x, first + i)[None]) for x in updates))
                pivot = at(row, first + i)
            scaled = (row * others + (others - 1)) * lax.rsqrt(pivot)[None]
            scaled = jnp.where(first + i < dim, scaled, 0) if dim % width else scaled
            found.append((scaled, pivot))
            kept, updates = kept * others, [*(x * others for x in updates), scaled]
        if width > 1:
            kept, updates = materialise((kept, updates))
        table = _swept(table, kept[:, None] * kept[None], ((x[:, None], x[None]) for x in updates))
        return (table, pick(table, first + width)), jax.tree.map(lambda *x: jnp.stack(x), *found)

    table = jnp.moveaxis(matrices, 0, -1)
    (table, _), found = loops.scan(step, (table, pick(table, axis[0])), axis[::width])
    rows, pivots = (lax.collapse(part, 0, 2)[:dim] for part in found)
    # Row j holds column j of the factor after the diagonal, and minus the whitener's row up to it.
    rows = jnp.moveaxis(rows, -1, 0)
    factor = jnp.where(jnp.eye(dim, dtype=bool)[None], -1 / rows, jnp.tril(rows.mT))
    return _Parts(factor, -jnp.tril(rows), -jnp.moveaxis(table, -1, 0), pivots.T)


def _block_sweep(matrices: Matrices) -> _Parts:
    """The same elimination by blocks, so that most of its work is matrix products."""
    count, dim, _ = matrices.shape
    blocks = min(ceil_div(dim, _BLOCK_DIM), _MAX_BLOCKS)
    width = round_up(ceil_div(dim, blocks), 4)  # odd widths slow the products
    blocks = ceil_div(dim, width)
    axis, spare = jnp.arange(blocks * width), blocks * width - dim
    identity = jnp.eye(width, dtype=matrices.dtype)[None].repeat(count, axis=0)
    put = partial(lax.dynamic_update_slice_in_dim, axis=2)

    def pick(table: Array, start: Array) -> tuple[Array, Array, Array]:
        row = lax.dynamic_slice_in_dim(table, start, width, axis=1)
        others = ((axis < start) | (axis >= start + width)).astype(table.dtype)
        return row, lax.dynamic_slice_in_dim(row, start, width, axis=2), others

    def step(carry: tuple, start: Array) -> tuple[tuple, tuple[Array, ...]]:
        table, (row, pivot, others) = carry
        pivot = _sweep(pivot)
        scaled = matmul(pivot.whitener, put(row, -identity, start))
        # A block's last rows are its smallest. Added first, they are not rounded away.
        flipped = scaled[:, ::-1]
        left = materialise(flipped.mT)  # a CPU has its fast product only for a stored left side
        table = table * jnp.outer(others, others)[None] - matmul(left, flipped)
        rows = put(scaled, pivot.factor.mT, start), -scaled, pivot.pivots
        return (table, pick(table, start + width)), rows

    table = jnp.pad(matrices, ((0, 0), (0, spare), (0, spare)))
    table = jnp.where(jnp.diag(axis >= dim)[None], 1, table) if spare else table
    (table, _), rows = loops.scan(step, (table, pick(table, axis[0])), axis[::width])
    upper, lower, pivots = (
        part.swapaxes(0, 1).reshape(count, len(axis), *part.shape[3:])[:, :dim] for part in rows
    )
    squares = jnp.tril(upper[..., :dim].mT), jnp.tril(lower[..., :dim]), -table[:, :dim, :dim]
    return _Parts(*squares, pivots)


@jax.jit
def _parts(matrices: Matrices) -> _Parts:
    return _sweep(matrices) if matrices.shape[-1] <= SWEEP_DIM else _block_sweep(matrices)


@jax.jit
def _unrolled_pivots(matrices: Matrices) -> Float[Array, "n p"]:
    """The pivots alone, by Cholesky's method, in a sixth of a sweep's arithmetic."""
    count, dim, _ = matrices.shape
    table = materialise(matrices.reshape(count, -1).T).reshape(dim, dim, count)
    pivots: list[Array] = []
    columns: list[Array] = []  # of the factor, from the diagonal down
    for j in range(dim):
        column = table[j, j:]
        for k, earlier in enumerate(columns):
            column -= earlier[j - k :] * earlier[j - k : j - k + 1]
        column = materialise(column)
        pivots.append(column[:1])
        columns.append(column * lax.rsqrt(column[:1]))
    return materialise(jnp.concatenate(pivots)).T


def suits_unrolling(count: int, dim: int) -> bool:
    """Whether `eliminate` has its fast way to the pivots alone for so many such matrices."""
    return count >= _MIN_UNROLLED_COUNT and dim <= _MAX_UNROLLED_DIM and not on_gpu()


def eliminate(matrices: Float[Array, "n p p"], wanted: tuple[str, ...]) -> list[Array]:
    """The named fields of `_Parts`. Work that only the others need is dropped."""
    count, dim, _ = matrices.shape
    is_unrolled = wanted == ("pivots",) and suits_unrolling(count, dim)

    def of_tile(start: Array, length: int) -> list[Array]:
        tile = matrices if length == count else take_tile(matrices, start, length)
        if is_unrolled:
            return [_unrolled_pivots(tile)]
        parts = _parts(tile)
        found = [getattr(parts, name) for name in wanted]
        return found if length == count else materialise(found)

    item_bytes = dim * min(dim, _BLOCK_DIM) * matrices.itemsize
    # Tiles cost a copy, which a batch that fits the shared cache does not repay.
    length = tile_length(count, item_bytes, fit=SHARED_CACHE)
    if length < count:
        # Cholesky's passes are too short to share between cores.
        length = tile_length(count, item_bytes * (3 if is_unrolled else 1))
    return in_tiles(of_tile, count, length)


def sum_of_logs(pivots: Float[Array, "n p"]) -> Float[Array, " n"]:
    """Over so short a last axis, a product is vectorised and a sum is not."""
    return matmul(jnp.log(pivots), jnp.ones(pivots.shape[-1], pivots.dtype))
