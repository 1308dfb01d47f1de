"""Székely's distance covariance and correlation, by tiles and never an N×N matrix."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_floats, as_real, matmul
from splinterjax.core.checks import bad_rows, raise_if
from splinterjax.core.shards import replicated
from splinterjax.core.tiles import LANES, ceil_div, materialise, on_cpu

_LANDMARKS = 32
_UNROLLED_COLUMNS = 32


class _Tile(NamedTuple):
    """Some rows, stored by column, and what to subtract from each row's distances."""

    columns: Float[Array, "*tiles dim length"]
    shift: Float[Array, "*tiles length"]
    present: Float[Array, "*tiles length"]


def _distances(a: Float[Array, "dim m"], b: Float[Array, "dim n"]) -> Float[Array, "m n"]:
    """From differences: the shortcut by a matrix product cancels for close rows."""

    def add(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        return sum(((u[:, None] - v[None]) ** 2 for u, v in zip(*group, strict=True)), total), None

    total = jnp.zeros((a.shape[1], b.shape[1]), a.dtype)
    whole = len(a) // _UNROLLED_COLUMNS * _UNROLLED_COLUMNS if len(a) > _UNROLLED_COLUMNS else 0
    if whole:
        groups = [side[:whole].reshape(-1, _UNROLLED_COLUMNS, side.shape[1]) for side in (a, b)]
        total, _ = lax.scan(add, total, (groups[0], groups[1]))
    return jnp.sqrt(add(total, (a[whole:], b[whole:]))[0])


def _tiles(rows: Float[Array, "n dim"]) -> _Tile:
    """Shifts leave the statistics unchanged. These nearly centre them, so that little cancels."""
    n = len(rows)
    probes = _distances(rows[:: ceil_div(n, _LANDMARKS)].T, rows.T)
    means = probes.mean(axis=1, keepdims=True)
    shift = (probes - means).mean(axis=0) + jnp.median(means) / 2
    count = ceil_div(n, 512 if on_cpu() else 8192)
    length = LANES * ceil_div(n, LANES * count)

    def cut(values: Array) -> Array:
        padded = jnp.pad(values, [(0, count * length - n)] + [(0, 0)] * (values.ndim - 1))
        return jnp.moveaxis(padded.reshape(count, length, *values.shape[1:]), 1, -1)

    return _Tile(cut(rows), cut(shift), cut(jnp.ones_like(shift)))


def _take(tiles: _Tile, index: Array) -> _Tile:
    # Stored, because XLA does not vectorise a loop into which it has fused a dynamic slice.
    return materialise(jax.tree.map(lambda leaf: leaf[index], tiles))


def _shifted(distances: Array, a: _Tile, b: _Tile) -> Array:
    return (distances - a.shift[:, None] - b.shift[None]) * (a.present[:, None] * b.present[None])


def _moments(x: _Tile, y: _Tile, n: int) -> tuple[Float[Array, " 3"], list[_Tile]]:
    """The squared statistics (xy, xx, yy), and both samples with exactly centring shifts."""
    count = len(x.shift)

    def tile_row(sums: Array, i: Array) -> tuple[Array, Array]:
        def block(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, products = carry
            pairs = [(_take(side, i), _take(side, j)) for side in (x, y)]
            a, b = (_shifted(_distances(u.columns, v.columns), u, v) for u, v in pairs)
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


def _gradient(own: _Tile, other: _Tile, cross_slope: Array, own_slope: Array, n: int) -> Array:
    """The slope along each row of `own`, given the slopes along its two squared statistics."""

    def tile_row(rows: tuple[_Tile, _Tile]) -> Array:
        def block(total: Array, against: tuple[_Tile, _Tile]) -> tuple[Array, None]:
            lengths = _distances(rows[0].columns, against[0].columns)
            theirs = _shifted(_distances(rows[1].columns, against[1].columns), rows[1], against[1])
            pull = cross_slope * theirs + 2 * own_slope * _shifted(lengths, rows[0], against[0])
            pull = jnp.where(lengths > 0, pull / jnp.where(lengths > 0, lengths, 1), 0)
            towards = matmul(pull, against[0].columns.T)
            return total + pull.sum(axis=1, keepdims=True) * rows[0].columns.T - towards, None

        return lax.scan(block, jnp.zeros_like(rows[0].columns.T), (own, other))[0]

    return 2 * lax.map(tile_row, (own, other)).reshape(-1, own.columns.shape[1])[:n] / n / n


Finish = Callable[[Array], Array]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _statistic(finish: Finish, x: Array, y: Array) -> Array:
    return finish(_moments(_tiles(x), _tiles(y), len(x))[0])


@partial(_statistic.defjvp, symbolic_zeros=True)
def _statistic_jvp(finish: Finish, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    n = len(primals[0])
    squared, sides = _moments(_tiles(primals[0]), _tiles(primals[1]), n)
    value, slopes = jax.value_and_grad(finish)(squared)
    change = jnp.zeros_like(value)
    for index, tangent in enumerate(tangents):
        if not isinstance(tangent, SymbolicZero):
            gradient = _gradient(sides[index], sides[1 - index], slopes[0], slopes[1 + index], n)
            change = change + jnp.sum(gradient * tangent)
    return value, change


def _root(value: Array) -> Array:
    return jnp.where(value > 0, jnp.sqrt(jnp.where(value > 0, value, 1)), 0)


def _covariance(squared: Array) -> Array:
    return _root(squared[0])


def _correlation(squared: Array) -> Array:
    scale = _root(squared[1]) * _root(squared[2])
    return jnp.minimum(_root(squared[0] / jnp.where(scale > 0, scale, jnp.inf)), 1)


def _normalised(rows: Array) -> tuple[Array, Array]:
    """Rows near the origin and within ±2, by an exact scale. Also that scale."""
    rows = rows - lax.stop_gradient(jnp.median(rows[:: ceil_div(len(rows), 9)], axis=0))[None]
    exponent = jnp.frexp(lax.stop_gradient(jnp.max(jnp.abs(rows))))[1]
    scale = jnp.ldexp(jnp.ones((), rows.dtype), exponent - 1)
    return rows / scale, scale


@partial(jax.jit, static_argnums=0)
def _compiled(finish: Finish, x: Array, y: Array) -> tuple[Array, list[Array]]:
    dtype = jnp.result_type(x, y)
    samples = [replicated(side).reshape(len(side), -1).astype(dtype) for side in (x, y)]
    (x, x_scale), (y, y_scale) = map(_normalised, samples)
    value = _statistic(finish, x, y)
    if finish is _covariance:
        value = value * jnp.sqrt(x_scale) * jnp.sqrt(y_scale)
    bad = [bad_rows(side) for side in samples]
    return jnp.where(bad[0].any() | bad[1].any(), jnp.nan, value), bad


def _sample(values: ArrayLike, name: str) -> Array:
    rows = as_real(values, name)
    if rows.ndim not in (1, 2) or not rows.size:
        raise ValueError(f"`{name}` must have shape (rows,) or (rows, dim), not {rows.shape}.")
    if isinstance(rows, np.ndarray) and (rows.itemsize > 4 or rows.dtype.kind in "iu"):
        # An offset would eat the digits of wide host data when it is narrowed.
        rows = rows - np.nan_to_num(np.median(rows[:: ceil_div(len(rows), 9)], axis=0))
    return as_floats(rows, name)


def _evaluate(finish: Finish, x: ArrayLike, y: ArrayLike) -> Array:
    first, second = _sample(x, "x"), _sample(y, "y")
    if len(first) != len(second):
        raise ValueError(f"`x` has {len(first)} rows and `y` has {len(second)}; they must pair up.")
    value, bad = _compiled(finish, first, second)
    for name, rows in zip("xy", bad, strict=True):
        raise_if(rows, f"Row {{index}} of `{name}` holds NaN or infinity.")
    return value


def distance_covariance(x: ArrayLike, y: ArrayLike) -> Array:
    """The distance covariance of paired rows: the V-statistic, not squared.

    Time is quadratic in the rows and memory is linear, for the gradient too.
    """
    return _evaluate(_covariance, x, y)


def distance_correlation(x: ArrayLike, y: ArrayLike) -> Array:
    """Distance covariance scaled into [0, 1]. It detects any dependence, and is 0 for a constant.

    >>> x = np.linspace(-1, 1, 101)
    >>> print(f"{sj.distance_correlation(x, x**2):.2f}")
    0.49
    """
    return _evaluate(_correlation, x, y)
