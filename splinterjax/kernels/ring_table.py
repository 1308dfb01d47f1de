"""Ciphertexts times a table of polynomials, as one matrix product for each frequency.

The table has a polynomial in X^stride for each block of records and each chunk of `width` columns.
The reference sums the exact products over the chunks, and keeps the top 32 of each 48 bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, Integer, UInt32

from splinterjax.kernels.ring import (
    MODULUS_BITS,
    as_spectra,
    by_frequency,
    drop_bits,
    from_spectrum,
    map_polynomials,
    map_rows,
    sum_of_products,
    to_spectrum,
)
from splinterjax.kernels.shards import on_shards
from splinterjax.kernels.tiles import CORE_CACHE, SHARED_CACHE, in_tiles, take_tile, tile_length

# A float64 array as its upper and its lower words. Joining them costs less than reading them.
Halves = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]
# Each block's whole first product, and the other products' coefficients that hold scores.
Products = tuple[UInt32[Array, "blocks n"], UInt32[Array, "blocks rows block"]]


def _split(floats: Array) -> Halves:
    bits = lax.bitcast_convert_type(floats, jnp.uint64)
    return (bits >> 32).astype(jnp.uint32), bits.astype(jnp.uint32)


def _join(halves: Halves) -> Array:
    return lax.bitcast_convert_type(halves[0].astype(jnp.uint64) << 32 | halves[1], jnp.float64)


def _top_words(residues: Array) -> Array:
    return drop_bits(residues, MODULUS_BITS - 32).astype(jnp.uint32)


def _each_shard(function: Callable[..., Any], shards: int, items: Any, shared: Any = ()) -> Any:
    """`function(items, shared)` where the items lie. Their leading axis counts the shards."""
    return on_shards(function, items, shared) if shards > 1 else function(items, shared)


def transform_table(
    blocks: Int[Array, "blocks block dim"], polynomials: Callable[[Array], Array], shards: int
) -> Halves:
    """The spectra of `polynomials(blocks)`, of shape (shards, frequencies, 2 × blocks, chunks)."""

    def of_shard(blocks: Array) -> Halves:
        def tile(start: Array, length: int) -> Halves:
            matrices = by_frequency(to_spectrum(polynomials(take_tile(blocks, start, length))))
            return _split(matrices.reshape(len(matrices), length, 2, -1))

        longest = tile_length(len(blocks), 8 * blocks[0].size, multiple=1, fit=SHARED_CACHE)
        halves = in_tiles(tile, len(blocks), longest, axis=1)
        return jax.tree.map(lambda half: half.reshape(len(half), 2 * len(blocks), -1), halves)

    def of_device(parts: Array, _: Any) -> Halves:
        return jax.tree.map(lambda *halves: jnp.stack(halves), *map(of_shard, parts))

    return _each_shard(of_device, shards, blocks.reshape(shards, -1, *blocks.shape[1:]))


def transform_ciphertexts(
    words: Integer[Array, "polynomials chunks _"],
    unpack: Callable[[Array], Array],
    width: int,
    stride: int,
    is_stored: bool,
) -> tuple[Halves, ...]:
    """The operands for `multiply`: the masks in `words[0]`, and each group's bodies after them.

    `is_stored` says whether `transform_table` was given this width and stride.
    """
    count, chunks, _ = words.shape
    degree = jax.eval_shape(unpack, words[0]).shape[1]

    # A polynomial in X^stride acts separately on each of the interleaved parts.
    def parts(words: Array) -> Array:
        return to_spectrum(unpack(words).reshape(len(words), -1, stride).swapaxes(1, 2))

    spectra = map_polynomials(parts, words.reshape(count * chunks, -1), degree=degree // 2)
    spectra = spectra.reshape(count, chunks, stride, -1).swapaxes(1, 2)
    spectra = spectra.reshape(count * stride, chunks, -1)
    if is_stored:
        return (_split(by_frequency(spectra).swapaxes(1, 2)),)
    aliases = min(width, spectra.shape[2])
    masks, bodies = (
        by_frequency(spectra[:stride]),
        by_frequency(spectra[stride:] / aliases, aliases),
    )
    return _split(masks.swapaxes(1, 2)), _split(bodies.swapaxes(1, 2))


def _multiply_stored(table: Halves, operand: Halves, width: int) -> Products:
    """A few queries: the time goes to reading the table, so each frequency is read once."""
    shards, half, height, chunks = table[0].shape
    table = jax.tree.map(lambda part: part.reshape(shards * half, height, chunks), table)
    operand = jax.tree.map(lambda part: jnp.tile(part, (shards, 1, 1)), operand)

    def product(table: Halves, operand: Halves) -> tuple[Array, Array]:
        return sum_of_products(_join(table), _join(operand))

    sums = map_rows(product, table, operand, row_bytes=8 * height * chunks, fit=CORE_CACHE // 2)
    spectra = as_spectra(*sums).reshape(height // 2, -1, shards, half).transpose(2, 0, 1, 3)

    def coefficients(spectra: Array) -> Products:
        masks, scores = from_spectrum(spectra[:, 0]), from_spectrum(spectra[:, 1:], width)
        return _top_words(masks), _top_words(scores)

    return map_polynomials(coefficients, spectra.reshape(-1, *spectra.shape[2:]), degree=2 * half)


def _multiply_afresh(
    blocks: Array, polynomials: Callable[[Array], Array], operands: tuple[Halves, ...], width: int
) -> Products:
    """A batch: the table is transformed a tile at a time, in the batch's own packing."""
    masks, bodies = map(_join, operands)
    half, chunks, _ = masks.shape
    aliases = half // len(bodies)

    def tile(blocks: Array) -> Products:
        spectra = to_spectrum(polynomials(blocks))
        parts = from_spectrum(as_spectra(*sum_of_products(by_frequency(spectra), masks)))
        sums = sum_of_products(by_frequency(spectra, aliases), bodies)
        scores = from_spectrum(as_spectra(*sums), width // aliases)
        return _top_words(parts).swapaxes(1, 2).reshape(len(blocks), -1), _top_words(scores)

    block_bytes = 16 * max(half * chunks, len(bodies) * bodies.shape[2], half * masks.shape[2])
    return map_rows(tile, blocks, row_bytes=block_bytes, fit=max(4 * SHARED_CACHE, 4 * block_bytes))


def multiply(
    blocks: Int[Array, "blocks block dim"],
    polynomials: Callable[[Array], Array],
    stored: Halves,
    operands: tuple[Halves, ...],
    width: int,
) -> Products:
    """Each block's sums of products with the ciphertexts. Only the results leave a device."""
    shards = len(stored[0])
    if len(operands) == 1:
        return _each_shard(partial(_multiply_stored, width=width), shards, stored, operands[0])

    def of_device(parts: Array, operands: tuple[Halves, ...]) -> Products:
        return _multiply_afresh(parts.reshape(-1, *parts.shape[2:]), polynomials, operands, width)

    return _each_shard(of_device, shards, blocks.reshape(shards, -1, *blocks.shape[1:]), operands)
