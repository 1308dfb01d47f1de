"""A checksum that catches accidents. It has no key, so it proves nothing."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import UInt32

_WORD, _ROW, _COLUMN = np.array([0x9E3779B1, 0x85EBCA6A, 0xC2B2AE36], np.uint32)


def checksum(
    words: UInt32[Array, "rows columns"], first_row: Array | int = 0, first_column: Array | int = 0
) -> UInt32[Array, " 2"]:
    """The sum of the words, each scrambled with its place, and the sum of their squares.

    Any one changed word changes the first sum. Zeros add nothing, and the checksums of an array's
    parts add up to its own.
    """
    rows, columns = (
        lax.broadcasted_iota(jnp.uint32, words.shape, axis) + jnp.asarray(first, jnp.uint32)
        for axis, first in enumerate((first_row, first_column))
    )
    mixed = words * _WORD
    mixed = (mixed ^ mixed >> 15) * (rows * _ROW + columns * _COLUMN + 1)
    mixed ^= mixed >> 16
    # XLA fuses a reduction of two arrays with what feeds it, and would store a single one first.
    zeros = (np.uint32(0),) * 2
    sums = lax.reduce(
        (mixed, mixed * mixed), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 1)
    )
    return jnp.stack(sums)
