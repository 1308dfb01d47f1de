"""Fetching rows of a table without showing which: the client's two steps, and the server's.

A query is a lattice ciphertext of 2^32 at one row and zero elsewhere, so rounding its product with
the table gives that row's 16-bit words. Any client may download every row, so unlike a database's
reply this one has nothing to hide, and the server adds no randomness.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, Int16, UInt32

from splinterjax.core.numerics import ceil_div
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.crypto.ring import MODULUS_BITS, drop_bits
from splinterjax.kernels.crypto.stored_products import (
    arrange_ciphertexts,
    arrange_spectra,
    multiply_stored,
)
from splinterjax.kernels.runtime.batching import in_threads
from splinterjax.kernels.runtime.float64 import float64_program
from splinterjax.kernels.runtime.padding import padded_size, resize
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lattice.client import encrypt, phases
from splinterjax.schemes.lattice.packing import Packing
from splinterjax.schemes.lookup.grid import MASK_WORDS, Grid
from splinterjax.schemes.lookup.messages import RowSplinters, RowsReply

WORD_BITS = 16
_STRIP_BLOCKS = 64


def _padded(grid: Grid, queries: int, words: int = 0) -> Packing:
    """A batch's packing for one of the few sizes that are compiled. Padding is never sent."""
    padded = padded_size(queries, 0, finest=4)
    return dataclasses.replace(grid.packing(queries), queries=padded, count=words)


def _pack_masks(masks: UInt32[Array, "blocks n"]) -> UInt32[Array, "blocks packed"]:
    """Round to 24 bits. The last quarter's three bytes fill the low bytes of the other three."""
    *kept, last = jnp.split((masks + 128) >> 8, 4, axis=1)
    return jnp.hstack([part << 8 | last >> 8 * byte & 255 for byte, part in enumerate(kept)])


def _unpack_masks(packed: UInt32[Array, "blocks packed"]) -> UInt32[Array, "blocks n"]:
    first, second, third = jnp.split(packed & 255, 3, axis=1)
    return jnp.hstack([packed >> 8, first | second << 8 | third << 16]) << 8


@float64_program
def _splint_rows(key: Array, rows: Array, *, packing: Packing) -> tuple[Array, Array, Array]:
    one_hot = jax.nn.one_hot(rows, packing.dim, dtype=jnp.int64)
    seed, bodies, secrets = encrypt(key, "rows", packing, one_hot << MODULUS_BITS - WORD_BITS)
    # Each query's last ciphertext is of zero, and only a database needs it.
    return seed, bodies[:, :-1], secrets


def splint_rows(key: Array, grid: Grid, rows: Sequence[int]) -> tuple[RowSplinters, Array]:
    """Splinters that select `rows`, and their secrets."""
    packing = _padded(grid, len(rows))
    chosen = np.array([*rows, *[-1] * (packing.queries - len(rows))], np.int32)
    seed, bodies, secrets = _splint_rows(key, chosen, packing=packing)
    return RowSplinters(np.asarray(seed), np.asarray(bodies)[: len(rows)]), secrets


@float64_program
def _read_rows(secrets: Array, masks: Array, bodies: Array, *, packing: Packing) -> Array:
    noisy = phases(secrets, _unpack_masks(masks), bodies, packing=packing)
    return drop_bits(noisy, ring.REPLY_BITS - WORD_BITS).astype(jnp.int16)


def read_rows(grid: Grid, secrets: Array, reply: RowsReply) -> list[bytes]:
    """The rows that were selected."""
    queries, blocks = len(reply.bodies), padded_size(len(reply.masks), 0, finest=8)
    packing = _padded(grid, queries, blocks * grid.packing(queries).block)
    masks = resize([reply.masks], (blocks, MASK_WORDS))
    bodies = resize([reply.bodies], (packing.queries, packing.count))
    words = np.asarray(_read_rows(secrets, masks, bodies, packing=packing), "<i2")
    return [row.tobytes() for row in words[:queries, : grid.words]]


@float64_program
def _transform_strip(words: Array, *, width: int) -> Array:
    packing = Packing(words.shape[1], len(words), 1, width)
    blocks = words.T.reshape(packing.blocks, packing.block, packing.dim)
    return arrange_spectra(packing.record_polynomials(blocks), width)


@pytree
class Strip:
    """Some consecutive words of every row. A change rebuilds only the strips that it touches."""

    words: Int16[np.ndarray, "rows words"]
    width: int = static()

    @functools.cached_property
    def spectra(self) -> Array:
        """The words' transform, four times their size. It waits for the first private fetch."""
        return _transform_strip(self.words, width=self.width)


def cut_into_strips(grid: Grid, words: Int[np.ndarray, "rows words"]) -> tuple[Strip, ...]:
    """A table's rows as strips of one shape, each of which is whole blocks in any packing."""
    packing = grid.packing(1)
    blocks = ceil_div(packing.blocks, ceil_div(packing.blocks, _STRIP_BLOCKS))
    length = padded_size(blocks, 0, finest=8) * packing.block
    parts = (words[:, start : start + length] for start in range(0, grid.words, length))
    padded = (np.pad(part, ((0, 0), (0, length - part.shape[1]))) for part in parts)
    return tuple(Strip(part, packing.width) for part in padded)


@float64_program
def _receive(seed: Array, bodies: Array, *, width: int) -> tuple[Array, Array | None]:
    queries, chunks, _ = bodies.shape
    masks = ring.uniform(seed, jnp.arange(chunks, dtype=jnp.int32))
    bodies = ring.unpack(bodies.reshape(queries * chunks, -1)).reshape(queries, chunks, -1)
    return arrange_ciphertexts(masks, bodies, width)


@float64_program
def _answer_strip(
    spectra: Array, operands: tuple[Array, Array | None], *, width: int
) -> tuple[Array, ...]:
    masks, scores = multiply_stored(spectra, *operands, width)
    return _pack_masks(masks), scores.swapaxes(0, 1).reshape(scores.shape[1], -1)


def answer_rows(
    grid: Grid, strips: Sequence[Strip], splinters: RowSplinters
) -> tuple[np.ndarray, np.ndarray]:
    """The masks and the bodies of the reply to checked `splinters`."""
    queries, packing = len(splinters.bodies), grid.packing(len(splinters.bodies))
    padded = _padded(grid, queries).queries, *splinters.bodies.shape[1:]
    operands = _receive(splinters.seed, resize([splinters.bodies], padded), width=packing.width)

    def of_strip(strip: Strip) -> tuple[Array, ...]:
        packed = strip if strip.width == packing.width else Strip(strip.words, packing.width)
        return _answer_strip(packed.spectra, operands, width=packing.width)

    masks, bodies = zip(*in_threads(of_strip, [(strip,) for strip in strips]), strict=True)
    return np.vstack(masks)[: packing.blocks], np.hstack(bodies)[:queries, : grid.words]
