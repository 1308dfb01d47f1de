"""Exact sums over the rows of each group, by programs that do not depend on the number of rows.

The rows are dealt into short runs, each of one group and with a mask. A tile is a fixed number of
runs, so neither a compiled shape nor a cache of programs shows how long a table is.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.numerics import ceil_div, round_up
from splinterjax.core.pytrees import batch_size
from splinterjax.kernels.linalg.exact_sums import MOST_TERMS, carried
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.meshes import on_shards
from splinterjax.kernels.runtime.tiles import SHARED_CACHE, materialise, tile_length

# `function(parameters, columns, counted)` gives a pytree of `Digits` for one run of rows.
RunSums = Callable[[Any, Array, Array], Any]

_MOST_RUNS = 2**11  # in a tile, so that their digits can be added in an int32
_LEAST_ROW_BYTES = 256  # hashing a row takes about this many, however short it is


class Runs(NamedTuple):
    """Runs of rows, with any leading axis for several tiles."""

    columns: Array  # (runs, dim, MOST_TERMS)
    counted: Array  # (runs, MOST_TERMS)
    groups: Array  # (runs,)


def _runs_in_tile(rows: Any, copies: int) -> int:
    dim = rows.shape[1]
    row_bytes = max(copies * dim * rows.dtype.itemsize, _LEAST_ROW_BYTES)
    run_bytes = row_bytes * max(MOST_TERMS, 4 * dim)
    return tile_length(_MOST_RUNS, run_bytes, multiple=1, fit=SHARED_CACHE)


def _deal(xp: Any, groups: Any, count: int, runs: int) -> tuple[Any, Any, Any]:
    """For each place in `runs` runs, its row and whether it counts. Also each run's group."""
    if count == 1:
        order, ends = xp.arange(len(groups)), xp.asarray([0, len(groups)])
    else:
        order = xp.argsort(groups)
        ends = xp.searchsorted(groups[order], xp.arange(count + 1))
    lengths = ceil_div(xp.diff(ends), MOST_TERMS)
    lasts, numbers = xp.cumsum(lengths), xp.arange(runs)
    owners = xp.searchsorted(lasts, numbers, side="right").clip(max=count - 1)
    starts = ends[owners] + (numbers - (lasts - lengths)[owners]) * MOST_TERMS
    places = starts[:, None] + xp.arange(MOST_TERMS)[None]
    chosen = order[places.clip(max=len(groups) - 1)]
    counted = (places < ends[owners + 1][:, None]) & (groups[chosen] == owners[:, None])
    return chosen, counted, owners.astype(np.int32)


def tiles_from_host(rows: np.ndarray, groups: np.ndarray, count: int, copies: int) -> list[Runs]:
    """At least one row in `count` groups, as tiles on the device. Group −1 is not counted.

    The tiles suit work that makes so many `copies` of each row.
    """
    length = _runs_in_tile(rows, copies)
    sizes = [len(rows)] if count == 1 else np.bincount(groups + 1)[1:].tolist()
    runs = sum(ceil_div(size, MOST_TERMS) for size in sizes)
    dealt = _deal(np, groups, count, round_up(max(runs, 1), length))
    return [
        jax.device_put(Runs(rows[chosen].mT, counted, owners))
        for chosen, counted, owners in zip(
            *(np.split(part, len(part) // length) for part in dealt), strict=True
        )
    ]


def _local_tiles(count: int, length: int, own: tuple[Array, Array], _: Any) -> Runs:
    rows, groups = own
    runs = (len(rows) + count * (MOST_TERMS - 1)) // MOST_TERMS
    tiles = ceil_div(runs, length)
    chosen, counted, owners = _deal(jnp, groups, count, round_up(runs, tiles))
    whole = Runs(rows[chosen].mT, counted, owners)
    return jax.tree.map(lambda leaf: leaf.reshape(tiles, -1, *leaf.shape[1:]), whole)


def tiles_in_place(rows: Array, groups: Array, count: int, copies: int) -> Runs:
    """The same for traced rows, as one stack of tiles. Sharded rows stay on their devices."""
    return on_shards(partial(_local_tiles, count, _runs_in_tile(rows, copies)), (rows, groups))


@jax.jit(static_argnums=0)
def _tile_sums(function: RunSums, parameters: Any, tile: Runs) -> Any:
    count = batch_size(parameters)
    own = jax.tree.map(lambda leaf: leaf[0] if count == 1 else leaf[tile.groups], parameters)
    of_runs = jax.vmap(function, (None if count == 1 else 0, 0, 0))
    parts = materialise(of_runs(own, tile.columns, tile.counted))

    def by_group(digits: Array) -> Array:
        if count == 1:
            return digits.sum(axis=0, dtype=jnp.int32)[:, None]
        return jax.ops.segment_sum(digits, tile.groups, count).swapaxes(0, 1)

    return jax.tree.map(by_group, parts)


@jax.jit(static_argnums=0)
def _add_tile(function: RunSums, parameters: Any, sums: Array, tile: Runs) -> Array:
    """The sums lie side by side in one array, so that one operation carries all their digits."""
    parts = jax.tree.leaves(_tile_sums(function, parameters, tile))
    return carried(sums + jnp.hstack([part.reshape(len(part), -1) for part in parts]))


@jax.jit(static_argnums=1)
def _parted(sums: Array, shapes: tuple[tuple[int, ...], ...]) -> list[Array]:
    parts = lax.split(sums, [math.prod(shape[1:]) for shape in shapes], axis=1)
    return list(map(jnp.reshape, parts, shapes))


def _local_sums(function: RunSums, zeros: np.ndarray, tiles: Runs, parameters: Any) -> Array:
    def add(sums: Any, tile: Runs) -> tuple[Array, None]:
        return _add_tile(function, parameters, sums, tile), None

    return loops.scan(add, jnp.asarray(zeros), tiles)[0][None]


def group_sums(function: RunSums, parameters: Any, tiles: list[Runs] | Runs) -> Any:
    """For each group g, the sum of `function(parameters[g], columns, counted)` over its runs.

    The groups lie along the axis after the digits. `function` is compiled once for equal ones.
    """
    is_stack = isinstance(tiles, Runs)
    like = (
        jax.tree.map(lambda x: np.zeros((1, *x.shape[2:]), x.dtype), tiles)
        if is_stack
        else tiles[0]
    )
    leaves, structure = jax.tree.flatten(_tile_sums.eval_shape(function, parameters, like))
    sums: Any = np.zeros((len(leaves[0]), sum(x.size // len(x) for x in leaves)), np.int32)
    if is_stack:
        parts = on_shards(partial(_local_sums, function, sums), tiles, parameters)
        sums = carried(parts.sum(axis=0, dtype=jnp.int32))
    else:
        for tile in tiles:
            sums = _add_tile(function, parameters, sums, tile)
    return jax.tree.unflatten(structure, _parted(sums, tuple(leaf.shape for leaf in leaves)))
