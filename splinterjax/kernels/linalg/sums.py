"""Sums that read their input once and store nothing but their results."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, UInt32

_WORD, _ROW, _COLUMN = np.array([0x9E3779B1, 0x85EBCA6A, 0xC2B2AE36], np.uint32)
# Any float64 norm has squares that are in range as they are, or scaled up or down by this.
_RESCALE = 2.0**600


def total(terms: Iterable[Array]) -> Array:
    """`sum`, without its first zero."""
    return reduce(operator.add, terms)


def sums(terms: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
    """`[term.sum(axes) for term in terms]`.

    XLA fuses a reduction of several arrays with what feeds it, but would store a single one first.
    """
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(operator.add, a, b)), axes)


def norms(rows: Float[Array, "n dim"]) -> Float[Array, " n"]:
    """The Euclidean norms of float64 rows, even where their squares would leave its range."""
    scaled = rows, rows * _RESCALE, rows * (1 / _RESCALE)
    plain, up, down = sums([each * each for each in scaled], (1,))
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
    return jnp.stack(sums([mixed, mixed * mixed], (0, 1)))
