"""Distances between rows, and sums over all of them that never store an N×N matrix."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from splinterjax.core.arrays import matmul
from splinterjax.core.numerics import ceil_div, round_up
from splinterjax.core.pytrees import pick
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.dispatch import per_device
from splinterjax.kernels.runtime.pullbacks import Moving, with_slopes
from splinterjax.kernels.runtime.references import tuned_form_of
from splinterjax.kernels.runtime.tiles import LANES, materialise

_LANDMARKS = 32
_UNROLLED_COLUMNS = 32
_MAX_DIRECT_DIM = 32

Finish = Callable[[Array], Array]


def plain_squared_statistics(x: Float[Array, "n _"], y: Float[Array, "n _"]) -> Float[Array, " 3"]:
    """The means of A·B, A² and B², for the doubly centred distance matrices of x and y."""

    def centred(rows: Array) -> Array:
        squares = jnp.sum((rows[:, None] - rows[None]) ** 2, axis=-1)
        lengths = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
        return lengths - lengths.mean(0)[None] - lengths.mean(1)[:, None] + lengths.mean()

    a, b = centred(x), centred(y)
    return jnp.stack([jnp.mean(a * b), jnp.mean(a * a), jnp.mean(b * b)])


class _Tiles(NamedTuple):
    """Some rows, stored by column, and what to subtract from each row's distances."""

    columns: Float[Array, "*tiles dim length"]
    shift: Float[Array, "*tiles length"]
    present: Float[Array, "*tiles length"]


def _squared_distances(a: Float[Array, "dim m"], b: Float[Array, "dim n"]) -> Float[Array, "m n"]:
    """From differences: the shortcut by a matrix product cancels for close rows."""

    def add(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        return sum(((u[:, None] - v[None]) ** 2 for u, v in zip(*group, strict=True)), total), None

    total = jnp.zeros((a.shape[1], b.shape[1]), a.dtype)
    whole = len(a) // _UNROLLED_COLUMNS * _UNROLLED_COLUMNS if len(a) > _UNROLLED_COLUMNS else 0
    if whole:
        groups = [side[:whole].reshape(-1, _UNROLLED_COLUMNS, side.shape[1]) for side in (a, b)]
        total, _ = loops.scan(add, total, (groups[0], groups[1]))
    return add(total, (a[whole:], b[whole:]))[0]


def distances_to(
    centres: Float[Array, "k dim"], columns: Float[Array, "dim n"], norms: Float[Array, " n"]
) -> Float[Array, "k n"]:
    """Squared distances. Wide points must be centred: they use a product and squared `norms`."""
    if len(columns) <= _MAX_DIRECT_DIM:
        return materialise(_squared_distances(materialise(centres.T), columns))
    own = jnp.sum(centres**2, axis=1, keepdims=True)
    return jnp.maximum(own + norms[None] - 2 * matmul(centres, columns), 0)


def _distances(a: Float[Array, "dim m"], b: Float[Array, "dim n"]) -> Float[Array, "m n"]:
    """Between every column of `a` and every column of `b`."""
    return jnp.sqrt(_squared_distances(a, b))


def _cut_tiles(rows: Float[Array, "n dim"]) -> _Tiles:
    """Shifts leave the statistics unchanged. These nearly centre them, so that little cancels."""
    n = len(rows)
    probes = _distances(rows[:: ceil_div(n, _LANDMARKS)].T, rows.T)
    means = probes.mean(axis=1, keepdims=True)
    shift = (probes - means).mean(axis=0) + jnp.median(means) / 2
    length = round_up(ceil_div(n, ceil_div(n, 512 if on_cpu() else 8192)), LANES)
    count = ceil_div(n, length)

    def cut(values: Array) -> Array:
        padded = jnp.pad(values, [(0, count * length - n)] + [(0, 0)] * (values.ndim - 1))
        return jnp.moveaxis(padded.reshape(count, length, *values.shape[1:]), 1, -1)

    return _Tiles(cut(rows), cut(shift), cut(jnp.ones_like(shift)))


def _shifted(a: _Tiles, b: _Tiles) -> Array:
    """The distances between two tiles, less both shifts, and zero for absent rows."""
    lengths = _distances(a.columns, b.columns)
    return (lengths - a.shift[:, None] - b.shift[None]) * (a.present[:, None] * b.present[None])


def _block(tiles: _Tiles, i: Array, j: Array) -> Array:
    """The tiles are stored, since XLA does not vectorise a loop that holds a dynamic slice."""
    return _shifted(*(materialise(jax.tree.map(itemgetter(at), tiles)) for at in (i, j)))


def _squared_statistics(x: _Tiles, y: _Tiles, n: int) -> tuple[Float[Array, " 3"], list[_Tiles]]:
    """The squared statistics (xy, xx, yy), and both samples with exactly centring shifts."""
    count, length = x.shift.shape

    def tile_row(sums: Array, i: Array) -> tuple[Array, Array]:
        def block(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, products = carry
            a, b = _block(x, i, j), _block(y, i, j)
            # A block off the diagonal also stands for its mirror image.
            mirrored = (j > i).astype(a.dtype)
            sums = sums.at[i].add(jnp.stack([a.sum(axis=1), b.sum(axis=1)]))
            sums = sums.at[j].add(mirrored * jnp.stack([a.sum(axis=0), b.sum(axis=0)]))
            new = jnp.stack([jnp.sum(u * v, axis=1) for u, v in ((a, b), (a, a), (b, b))])
            return sums, products + (1 + mirrored) * new

        return loops.fori_loop(i, count, block, (sums, jnp.zeros_like(sums, shape=(3, length))))

    start = jnp.zeros((count, 2, length), x.shift.dtype)
    sums, products = loops.scan(tile_row, start, jnp.arange(count))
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


def _gradient(own: _Tiles, other: _Tiles, cross_slope: Array, own_slope: Array, n: int) -> Array:
    """The slope along each row of `own`, given the slopes along its two squared statistics."""

    def tile_row(_: None, rows: tuple) -> tuple[None, Array]:
        def block(total: Array, against: tuple) -> tuple[Array, None]:
            lengths = _distances(rows[0].columns, against[0].columns)
            ours, theirs = map(_shifted, rows, against)
            pull = cross_slope * theirs + 2 * own_slope * ours
            pull = jnp.where(lengths > 0, pull / jnp.where(lengths > 0, lengths, 1), 0)
            towards = matmul(pull, against[0].columns.T)
            return total + pull.sum(axis=1, keepdims=True) * rows[0].columns.T - towards, None

        return None, loops.scan(block, jnp.zeros_like(rows[0].columns.T), (own, other))[0]

    return 2 * lax.collapse(loops.scan(tile_row, None, (own, other))[1], 0, 2)[:n] / n / n


@per_device
def _value_and_slopes(finish: Finish, moving: Moving, x: Array, y: Array) -> tuple:
    squared, sides = _squared_statistics(_cut_tiles(x), _cut_tiles(y), len(x))
    value, slopes = jax.value_and_grad(finish)(squared)
    return value, [
        _gradient(sides[i], sides[1 - i], slopes[0], slopes[1 + i], len(x))
        for i in pick(moving, (0, 1))
    ]


@tuned_form_of(lambda finish, x, y: finish(plain_squared_statistics(x, y)))
def distance_statistic(finish: Finish, x: Array, y: Array) -> Array:
    """`finish(plain_squared_statistics(x, y))`, in memory that is linear for the gradient too."""
    return with_slopes(partial(_value_and_slopes, finish), x, y)


@jax.jit(static_argnames=("finish", "classes"))
@per_device
def shuffled_statistics(
    finish: Finish,
    rows: Float[Array, "n dim"],
    labels: Float[Array, "n width"],
    orders: Int[Array, "shuffles n"],
    classes: bool,
) -> Float[Array, " shuffles"]:
    """`distance_statistic(finish, rows, labels[order])` for each order, on values near the origin.

    With `classes` the labels are one-hot, and a shuffle costs the same however many there are.
    """
    n = len(rows)
    squared, (tiles, others) = _squared_statistics(_cut_tiles(rows), _cut_tiles(labels), n)
    count, length = tiles.shift.shape
    marks = labels.argmax(axis=1, keepdims=True).astype(labels.dtype) if classes else labels
    places = jnp.pad(orders, ((0, 0), (0, count * length - n))).reshape(-1, count, length)
    shuffled = marks[places].transpose(1, 0, 3, 2)
    # The rows' distances are centred, so this changes nothing but the rounding.
    typical = 2 * jnp.sum(others.shift * others.present) / n

    def tile_row(sums: Array, i: Array) -> tuple[Array, None]:
        def block(j: Array, total: Array) -> Array:
            centred = materialise(_block(tiles, i, j))

            def product(pair: tuple[Array, Array]) -> Array:
                a, b = materialise(pair)
                gaps = 2**0.5 * (b != a.T) if classes else _distances(a, b)
                return jnp.sum(centred * (gaps - typical), axis=0).sum()

            # A block off the diagonal also stands for its mirror image.
            return total + (1 + (j > i)) * lax.map(product, (shuffled[i], shuffled[j]))

        return sums + loops.fori_loop(i, count, block, jnp.zeros_like(sums)), None

    crossed = loops.scan(tile_row, jnp.zeros(len(orders), rows.dtype), jnp.arange(count))[0] / n / n
    return jax.vmap(lambda cross: finish(squared.at[0].set(cross)))(crossed)
