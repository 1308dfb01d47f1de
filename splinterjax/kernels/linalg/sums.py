"""Long sums that store as little as they can: norms, checksums, and means of outer products."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, UInt32

from splinterjax.core.arrays import einsum

Factors = Float[Array, "batch 3 side n"]

_WORD, _ROW, _COLUMN = np.array([0x9E3779B1, 0x85EBCA6A, 0xC2B2AE36], np.uint32)
# Any float64 norm has squares that are in range as they are, or scaled up or down by this.
_RESCALE = 2.0**600


def total(terms: Iterable[Array]) -> Array:
    """`sum`, without its first zero."""
    return reduce(operator.add, terms)


def fused_sums(terms: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
    """`[term.sum(axes) for term in terms]`.

    XLA fuses a reduction of several arrays with what feeds it, but would store a single one first.
    """
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(operator.add, a, b)), axes)


def norms(rows: Float[Array, "n dim"]) -> Float[Array, " n"]:
    """The Euclidean norms of float64 rows, even where their squares would leave its range."""
    scaled = rows, rows * _RESCALE, rows * (1 / _RESCALE)
    plain, up, down = fused_sums([each * each for each in scaled], (1,))
    is_small, is_large = plain < 1 / _RESCALE, plain > _RESCALE
    root = jnp.sqrt(jnp.where(is_small, up, jnp.where(is_large, down, plain)))
    return root * jnp.where(is_small, 1 / _RESCALE, jnp.where(is_large, _RESCALE, 1))


def checksum(
    words: UInt32[Array, "rows columns"], first_row: Array | int = 0, first_column: Array | int = 0
) -> UInt32[Array, " 2"]:
    """The sum of the words, each scrambled with its place, and the sum of their squares.

    Any one changed word changes the first sum. Zeros add nothing, and the checksums of an array's
    parts add up to its own. It has no key, so it catches accidents and proves nothing.
    """
    rows, columns = (
        lax.broadcasted_iota(jnp.uint32, words.shape, axis) + jnp.asarray(first, jnp.uint32)
        for axis, first in enumerate((first_row, first_column))
    )
    mixed = words * _WORD
    mixed = (mixed ^ mixed >> 15) * (rows * _ROW + columns * _COLUMN + 1)
    mixed ^= mixed >> 16
    return jnp.stack(fused_sums([mixed, mixed * mixed], (0, 1)))


def mean_square(columns: Float[Array, "rows n"]) -> Float[Array, "rows rows"]:
    """The mean of each column times its transpose. Its gradient takes one product, and not two."""
    half = einsum("ak,bk->ab", columns, lax.stop_gradient(columns))
    return (half + half.T - lax.stop_gradient(half)) / columns.shape[1]


def _first_two(factors: Array) -> Array:
    batch, _, side, count = factors.shape
    return (factors[:, 0, :, None] * factors[:, 1, None]).reshape(batch, side**2, count)


@jax.custom_vjp
def mean_cubes(factors: Factors) -> Float[Array, "batch side side side"]:
    """For each three matrices, the mean outer product of their columns."""
    batch, _, side, count = factors.shape
    cubes = einsum("tmk,tck->tmc", _first_two(factors), factors[:, 2])
    return cubes.reshape(batch, side, side, side) / count


def _pull_back(factors: Array, slopes: Array) -> tuple[Array]:
    batch, _, side, count = factors.shape
    slopes = slopes.reshape(batch, side**2, side) / count
    pairs = einsum("tmc,tck->tmk", slopes, factors[:, 2]).reshape(batch, side, side, count)
    # These sums are spelt out, since XLA reduces a broadcast product far slower.
    first = sum(pairs[:, :, j] * factors[:, 1, j, None] for j in range(side))
    second = sum(pairs[:, j] * factors[:, 0, j, None] for j in range(side))
    return (jnp.stack([first, second, einsum("tmc,tmk->tck", slopes, _first_two(factors))], 1),)


mean_cubes.defvjp(lambda factors: (mean_cubes(factors), factors), _pull_back)
