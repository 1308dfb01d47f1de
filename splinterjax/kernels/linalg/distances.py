"""Sums over the doubly centred distances between rows, by tiles and never an N×N matrix."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.core.numerics import ceil_div, round_up
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.dispatch import per_device
from splinterjax.kernels.runtime.references import tuned_form_of
from splinterjax.kernels.runtime.tiles import LANES, materialise, scan_tiles

_LANDMARKS = 32
_UNROLLED_COLUMNS = 32


Finish = Callable[[Array], Array]


def plain_squared_statistics(x: Float[Array, "n _"], y: Float[Array, "n _"]) -> Float[Array, " 3"]:
    """The means of A·B, A² and B², for the doubly centred distance matrices of x and y."""

    def centred(rows: Array) -> Array:
        squares = jnp.sum((rows[:, None] - rows[None]) ** 2, axis=-1)
        lengths = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
        return lengths - lengths.mean(0)[None] - lengths.mean(1)[:, None] + lengths.mean()

    a, b = centred(x), centred(y)
    return jnp.stack([jnp.mean(a * b), jnp.mean(a * a), jnp.mean(b * b)])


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
        total, _ = loops.scan(add, total, (groups[0], groups[1]))
    return add(total, (a[whole:], b[whole:]))[0]


def squared_distances_to(
    centres: Float[Array, "k dim"], columns: Float[Array, "dim n"]
) -> Float[Array, "k n"]:
    """From each centre to each column."""
    return materialise(squared_distances(materialise(centres.T), columns))


def distances(a: Float[Array, "dim m"], b: Float[Array, "dim n"]) -> Float[Array, "m n"]:
    """Between every column of `a` and every column of `b`."""
    return jnp.sqrt(squared_distances(a, b))


def cut_tiles(rows: Float[Array, "n dim"]) -> Tile:
    """Shifts leave the statistics unchanged. These nearly centre them, so that little cancels."""
    n = len(rows)
    probes = distances(rows[:: ceil_div(n, _LANDMARKS)].T, rows.T)
    means = probes.mean(axis=1, keepdims=True)
    shift = (probes - means).mean(axis=0) + jnp.median(means) / 2
    length = round_up(ceil_div(n, ceil_div(n, 512 if on_cpu() else 8192)), LANES)
    count = ceil_div(n, length)

    def cut(values: Array) -> Array:
        padded = jnp.pad(values, [(0, count * length - n)] + [(0, 0)] * (values.ndim - 1))
        return jnp.moveaxis(padded.reshape(count, length, *values.shape[1:]), 1, -1)

    return Tile(cut(rows), cut(shift), cut(jnp.ones_like(shift)))


def tile_at(tiles: Tile, index: Array) -> Tile:
    """Stored, because XLA does not vectorise a loop into which it has fused a dynamic slice."""
    return materialise(jax.tree.map(lambda leaf: leaf[index], tiles))


def shifted(lengths: Array, a: Tile, b: Tile) -> Array:
    """The distances between two tiles, less both shifts, and zero for absent rows."""
    return (lengths - a.shift[:, None] - b.shift[None]) * (a.present[:, None] * b.present[None])


def squared_statistics(x: Tile, y: Tile, n: int) -> tuple[Float[Array, " 3"], list[Tile]]:
    """The squared statistics (xy, xx, yy), and both samples with exactly centring shifts."""
    count = len(x.shift)

    def tile_row(sums: Array, first: Array, _: None) -> tuple[Array, Array]:
        i = first // length

        def block(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, products = carry
            pairs = [(tile_at(side, i), tile_at(side, j)) for side in (x, y)]
            a, b = (shifted(distances(u.columns, v.columns), u, v) for u, v in pairs)
            # A block off the diagonal also stands for its mirror image.
            mirrored = (j > i).astype(a.dtype)
            sums = sums.at[i].add(jnp.stack([a.sum(axis=1), b.sum(axis=1)]))
            sums = sums.at[j].add(mirrored * jnp.stack([a.sum(axis=0), b.sum(axis=0)]))
            new = jnp.stack([jnp.sum(u * v, axis=1) for u, v in ((a, b), (a, a), (b, b))])
            return sums, products + (1 + mirrored) * new

        return loops.fori_loop(i, count, block, (sums, jnp.zeros_like(sums, shape=(3, length))))

    length = x.shift.shape[1]
    start = jnp.zeros((count, 2, length), x.shift.dtype)
    sums, products = scan_tiles(tile_row, start, n, length)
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


def _gradient(own: Tile, other: Tile, cross_slope: Array, own_slope: Array, n: int) -> Array:
    """The slope along each row of `own`, given the slopes along its two squared statistics."""
    over_tiles = partial(scan_tiles, count=n, length=own.shift.shape[1], per_tile=(own, other))

    def tile_row(_: None, first: Array, rows: tuple[Tile, Tile]) -> tuple[None, Array]:
        def block(total: Array, first: Array, against: tuple[Tile, Tile]) -> tuple[Array, None]:
            lengths = distances(rows[0].columns, against[0].columns)
            theirs = shifted(distances(rows[1].columns, against[1].columns), rows[1], against[1])
            pull = cross_slope * theirs + 2 * own_slope * shifted(lengths, rows[0], against[0])
            pull = jnp.where(lengths > 0, pull / jnp.where(lengths > 0, lengths, 1), 0)
            towards = matmul(pull, against[0].columns.T)
            return total + pull.sum(axis=1, keepdims=True) * rows[0].columns.T - towards, None

        return None, over_tiles(block, jnp.zeros_like(rows[0].columns.T))[0]

    return 2 * over_tiles(tile_row, None)[1].reshape(-1, own.columns.shape[1])[:n] / n / n


@per_device
def _value_and_gradients(finish: Finish, x: Array, y: Array, wanted: list[int]) -> tuple:
    squared, sides = squared_statistics(cut_tiles(x), cut_tiles(y), len(x))
    value, slopes = jax.value_and_grad(finish)(squared)
    return value, [
        _gradient(sides[i], sides[1 - i], slopes[0], slopes[1 + i], len(x)) for i in wanted
    ]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _statistic(finish: Finish, x: Array, y: Array) -> Array:
    return _value_and_gradients(finish, x, y, [])[0]


@partial(_statistic.defjvp, symbolic_zeros=True)
def _statistic_jvp(finish: Finish, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    wanted = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    value, gradients = _value_and_gradients(finish, primals[0], primals[1], wanted)
    changes = (
        jnp.sum(gradient * tangents[i]) for i, gradient in zip(wanted, gradients, strict=True)
    )
    return value, sum(changes, jnp.zeros_like(value))


@tuned_form_of(lambda finish, x, y: finish(plain_squared_statistics(x, y)))
def distance_statistic(finish: Finish, x: Array, y: Array) -> Array:
    """`finish(plain_squared_statistics(x, y))`, in memory that is linear for the gradient too."""
    return _statistic(finish, *loops.vary_together((x, y)))
