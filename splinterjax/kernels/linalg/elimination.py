"""Gaussian elimination by XLA, on many symmetric matrices with the batch in the vector lanes.

It calls no LAPACK, whose threads fight XLA's, and of which two batched calls in one program can
deadlock jax 0.10.2. A matrix that is not positive definite gives NaN.
"""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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
_PANELS = 4  # each is compiled separately
_PANEL_DIM = 8  # where columns are unrolled
# Unrolled columns compile slowly. They repay it on many matrices of moderate size.
_MIN_UNROLLED_COUNT = 1000
_MAX_UNROLLED_DIM = 65
_GPU_PIVOTS = 5


class _Parts(NamedTuple):
    factor: Matrices
    whitener: Matrices
    inverse: Matrices
    pivots: Float[Array, "*batch p"]


def _transposed(matrices: Array) -> Array:
    """`matrices.mT`, stored. A CPU has its fast product only for an untransposed left side."""
    return materialise(matrices.mT)


def _swept(entries: Array, kept: Array, products: Iterable[tuple[Array, Array]]) -> Array:
    return reduce(lambda rest, pair: rest - pair[0] * pair[1], products, entries * kept)


def _sweep(matrices: Matrices) -> _Parts:
    """Symmetric Gauss-Jordan elimination, as one small loop.

    A GPU waits on its memory, so it takes several pivots in each pass over the matrices.
    """
    dim = matrices.shape[-1]
    axis, width = jnp.arange(dim), ceil_div(dim, ceil_div(dim, _GPU_PIVOTS if on_gpu() else 1))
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
        table = table * jnp.outer(others, others)[None] - matmul(_transposed(flipped), flipped)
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
def _cholesky(matrices: Matrices) -> tuple[list[Array], list[Array]]:
    """The pivots, and the factor's columns from the diagonal down. Each takes one pass."""
    count, dim, _ = matrices.shape
    table = materialise(matrices.reshape(count, -1).T).reshape(dim, dim, count)
    pivots: list[Array] = []
    columns: list[Array] = []
    for j in range(dim):
        column = table[j, j:]
        for k, earlier in enumerate(columns):
            column -= earlier[j - k :] * earlier[j - k : j - k + 1]
        column = materialise(column)
        pivots.append(column[:1])
        columns.append(column * lax.rsqrt(column[:1]))
    return pivots, columns


@jax.jit
def _whitener(pivots: list[Array], columns: list[Array]) -> Matrices:
    """The inverse of `_cholesky`'s factor, by forward substitution."""
    rows: list[Array] = []
    for j, row in enumerate(np.eye(len(pivots), dtype=pivots[0].dtype)[:, :, None]):
        for k, earlier in enumerate(rows):
            row = row - earlier * columns[k][j - k : j - k + 1]
        rows.append(row * lax.rsqrt(pivots[j]))
    return materialise(jnp.concatenate(rows).T).reshape(-1, len(rows), len(rows))


def _pivots(matrices: Matrices, unrolled: bool) -> Float[Array, "n p"]:
    """The pivots alone, by shrinking panels, in about a sixth of a sweep's arithmetic."""
    dim, found = matrices.shape[-1], []
    width = _PANEL_DIM if unrolled else max(round_up(dim // _PANELS, 4), _BLOCK_DIM)
    one_panel = 2 * _PANEL_DIM if unrolled else SWEEP_DIM

    def of_panel(block: Matrices) -> tuple[Array, Matrices]:
        if unrolled:
            pivots, columns = _cholesky(block)
            return jnp.concatenate(pivots), _whitener(pivots, columns)
        parts = _parts(block)
        return parts.pivots.T, parts.whitener

    # The last panel takes up to a few columns more, rather than leave them a panel of their own.
    while dim > one_panel and matrices.shape[-1] > width + _PANELS:
        top, rest = jnp.split(matrices, [width], axis=1)
        pivots, whitener = of_panel(top[:, :, :width])
        across = matmul(whitener, top[:, :, width:])
        matrices = rest[:, :, width:] - matmul(_transposed(across), across)
        found.append(pivots)
    return materialise(jnp.concatenate([*found, of_panel(matrices)[0]])).T


def eliminate(matrices: Float[Array, "n p p"], wanted: tuple[str, ...]) -> list[Array]:
    """The named fields of `_Parts`. Work that only the others need is dropped."""
    count, dim, _ = matrices.shape
    many = count >= _MIN_UNROLLED_COUNT and dim <= _MAX_UNROLLED_DIM
    only_pivots = wanted == ("pivots",)

    def of_tile(start: Array, length: int) -> list[Array]:
        tile = matrices if length == count else take_tile(matrices, start, length)
        if only_pivots and not on_gpu():
            return [_pivots(tile, unrolled=many)]
        parts = _parts(tile)
        found = [getattr(parts, name) for name in wanted]
        return found if length == count else materialise(found)

    item_bytes = dim * min(dim, _BLOCK_DIM) * matrices.itemsize
    # Tiles cost a copy, which a batch that fits the shared cache does not repay.
    length = tile_length(count, item_bytes, fit=SHARED_CACHE)
    if length < count:
        # Cholesky's passes are too short to share between cores.
        length = tile_length(count, item_bytes * (3 if only_pivots and many else 1))
    return in_tiles(of_tile, count, length)


def sum_of_logs(pivots: Float[Array, "n p"]) -> Float[Array, " n"]:
    """Over so short a last axis, a product is vectorised and a sum is not."""
    return matmul(jnp.log(pivots), jnp.ones(pivots.shape[-1], pivots.dtype))
