"""Sums over the doubly centred distances between rows, by tiles and never an N×N matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.integers import ceil_div, round_up
from splinterjax.kernels.devices import on_cpu
from splinterjax.kernels.tiles import LANES, materialise

_LANDMARKS = 32
_UNROLLED_COLUMNS = 32


class Tile(NamedTuple):
    """Some rows, stored by column, and what to subtract from each row's distances."""

    columns: Float[Array, "*tiles dim length"]
    shift: Float[Array, "*tiles length"]
    present: Float[Array, "*tiles length"]


def squared_distances(a: Float[Array, "dim m"], b: Float[Array, "dim n"]) -> Float[Array, "m n"]:
    """From differences: the shortcut by a matrix product cancels for close rows."""

    def add(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        return sum(((u[:, None] - v[None]) ** 2 for u, v in zip(*group, strict=True)), total), None

    total = jnp.zeros((a.shape[1], b.shape[1]), a.dtype)
    whole = len(a) // _UNROLLED_COLUMNS * _UNROLLED_COLUMNS if len(a) > _UNROLLED_COLUMNS else 0
    if whole:
        groups = [side[:whole].reshape(-1, _UNROLLED_COLUMNS, side.shape[1]) for side in (a, b)]
        total, _ = lax.scan(add, total, (groups[0], groups[1]))
    return add(total, (a[whole:], b[whole:]))[0]


def distances(a: Float[Array, "dim m"], b: Float[Array, "dim n"]) -> Float[Array, "m n"]:
    """Between every column of `a` and every column of `b`."""
    return jnp.sqrt(squared_distances(a, b))


def cut_tiles(rows: Float[Array, "n dim"]) -> Tile:
    """Shifts leave the statistics unchanged. These nearly centre them, so that little cancels."""
    n = len(rows)
    probes = distances(rows[:: ceil_div(n, _LANDMARKS)].T, rows.T)
    means = probes.mean(axis=1, keepdims=True)
    shift = (probes - means).mean(axis=0) + jnp.median(means) / 2
    count = ceil_div(n, 512 if on_cpu() else 8192)
    length = round_up(ceil_div(n, count), LANES)

    def cut(values: Array) -> Array:
        padded = jnp.pad(values, [(0, count * length - n)] + [(0, 0)] * (values.ndim - 1))
        return jnp.moveaxis(padded.reshape(count, length, *values.shape[1:]), 1, -1)

    return Tile(cut(rows), cut(shift), cut(jnp.ones_like(shift)))


def take_tile(tiles: Tile, index: Array) -> Tile:
    """Stored, because XLA does not vectorise a loop into which it has fused a dynamic slice."""
    return materialise(jax.tree.map(lambda leaf: leaf[index], tiles))


def shifted(lengths: Array, a: Tile, b: Tile) -> Array:
    """The distances between two tiles, less both shifts, and zero for absent rows."""
    return (lengths - a.shift[:, None] - b.shift[None]) * (a.present[:, None] * b.present[None])


def squared_statistics(x: Tile, y: Tile, n: int) -> tuple[Float[Array, " 3"], list[Tile]]:
    """The squared statistics (xy, xx, yy), and both samples with exactly centring shifts."""
    count = len(x.shift)

    def tile_row(sums: Array, i: Array) -> tuple[Array, Array]:
        def block(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, products = carry
            pairs = [(take_tile(side, i), take_tile(side, j)) for side in (x, y)]
            a, b = (shifted(distances(u.columns, v.columns), u, v) for u, v in pairs)
            # A block off the diagonal also stands for its mirror image.
            mirrored = (j > i).astype(a.dtype)
            sums = sums.at[i].add(jnp.stack([a.sum(axis=1), b.sum(axis=1)]))
            sums = sums.at[j].add(mirrored * jnp.stack([a.sum(axis=0), b.sum(axis=0)]))
            new = jnp.stack([jnp.sum(u * v, axis=1) for u, v in ((a, b), (a, a), (b, b))])
            return sums, products + (1 + mirrored) * new

        return lax.fori_loop(i, count, block, (sums, jnp.zeros_like(sums, shape=(3, length))))

    length = x.shift.shape[1]
    start = jnp.zeros((count, 2, length), x.shift.dtype)
    sums, products = lax.scan(tile_row, start, jnp.arange(count))
    means = jnp.moveaxis(sums, 1, 0) / n
    grand = means.sum(axis=(1, 2)) / n
    left, right = np.array([0, 0, 1]), np.array([1, 0, 1])
    squared = (
        products.sum(axis=(0, 2)) / n / n
        - 2 * jnp.sum(means[left] * means[right], axis=(1, 2)) / n
        + grand[left] * grand[right]
    )
    sides = zip((x, y), means, grand, strict=True)
    return squared, [side._replace(shift=side.shift + m - g / 2) for side, m, g in sides]
