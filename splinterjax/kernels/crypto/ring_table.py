"""Ciphertexts times a table of polynomials, frequency by frequency.

The table has a polynomial in X^stride for each block of records and each chunk of `width` columns.
The reference sums the exact products over the chunks, and keeps the top 32 of each 48 bits.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, Integer, UInt32

from splinterjax.kernels.crypto.ring import (
    MODULUS_BITS,
    by_frequency,
    drop_bits,
    from_spectrum,
    map_polynomials,
    map_rows,
    sum_of_products,
    to_spectrum,
)
from splinterjax.kernels.linalg.sums import sums
from splinterjax.kernels.runtime.shards import on_shards
from splinterjax.kernels.runtime.tiles import SHARED_CACHE, materialise

_GROUP_POLYNOMIALS = 256

# A complex128 array as the upper and lower words of its real and imaginary parts.
Planes = tuple[Array, ...]
# Each block's whole first product, and the other products' coefficients that hold scores.
Products = tuple[UInt32[Array, "blocks n"], UInt32[Array, "blocks rows block"]]


def _split(spectra: Array) -> Planes:
    parts = [lax.bitcast_convert_type(part, jnp.uint64) for part in (spectra.real, spectra.imag)]
    return tuple(word.astype(jnp.uint32) for bits in parts for word in (bits >> 32, bits))


def _join(upper: Array, lower: Array) -> Array:
    return lax.bitcast_convert_type(upper.astype(jnp.uint64) << 32 | lower, jnp.float64)


def _top_words(residues: Array) -> Array:
    return drop_bits(residues, MODULUS_BITS - 32).astype(jnp.uint32)


def _each_shard(function: Callable[..., Any], shards: int, items: Any, shared: Any = ()) -> Any:
    """`function(items, shared)` where the items lie. Their leading axis counts the shards."""
    return on_shards(function, items, shared) if shards > 1 else function(items, shared)


def transform_table(
    blocks: Int[Array, "blocks block dim"], polynomials: Callable[[Array], Array], shards: int
) -> Planes:
    """The spectra of `polynomials(blocks)`: (shards, groups, frequencies, blocks, chunks).

    A group's few blocks are written in one piece, and share each read of the ciphertexts.
    """
    chunks = jax.eval_shape(polynomials, blocks).shape[1]
    together = math.gcd(len(blocks) // shards, 1 << (_GROUP_POLYNOMIALS // chunks).bit_length())

    def of_groups(groups: Array) -> Planes:
        spectra = to_spectrum(polynomials(groups.reshape(-1, *groups.shape[2:])))
        spectra = spectra.reshape(len(groups), together, chunks, -1)
        return _split(materialise(spectra.transpose(0, 3, 1, 2)))

    def of_shard(blocks: Array) -> Planes:
        groups = blocks.reshape(-1, together, *blocks.shape[1:])
        return map_rows(of_groups, groups, row_bytes=8 * groups[0].size, fit=SHARED_CACHE)

    def of_device(parts: Array, _: Any) -> Planes:
        return jax.tree.map(lambda *planes: jnp.stack(planes), *map(of_shard, parts))

    return _each_shard(of_device, shards, blocks.reshape(shards, -1, *blocks.shape[1:]))


def transform_ciphertexts(
    words: Integer[Array, "polynomials chunks _"],
    unpack: Callable[[Array], Array],
    width: int,
    stride: int,
    is_stored: bool,
) -> tuple[Array, ...]:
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
        return (materialise(jnp.stack([spectra.real, spectra.imag], axis=1).swapaxes(2, 3)),)
    aliases = min(width, spectra.shape[2])
    bodies = by_frequency(spectra[stride:] * (1 / aliases), aliases)
    return by_frequency(spectra[:stride]).swapaxes(1, 2), bodies.swapaxes(1, 2)


def _multiply_stored(table: Planes, ciphertexts: Array, width: int) -> Products:
    """A few queries: the time goes to reading the table, which one loop does once."""
    re, im, terms = _join(*table[:2]), _join(*table[2:]), []
    for other_re, other_im in ciphertexts[:, :, None, None, :, None]:
        terms += [re * other_re - im * other_im, re * other_im + im * other_re]
    half = re.shape[2]
    parts = [part.swapaxes(2, 3).reshape(-1, half) for part in sums(terms, (4,))]

    def coefficients(*parts: Array) -> Products:
        mask, *bodies = map(lax.complex, parts[::2], parts[1::2])
        scores = from_spectrum(jnp.stack(bodies, axis=1), width)
        return _top_words(from_spectrum(mask)), _top_words(scores)

    return map_polynomials(coefficients, *parts, degree=half)


def _multiply_afresh(
    blocks: Array, polynomials: Callable[[Array], Array], operands: tuple[Array, ...], width: int
) -> Products:
    """A batch: the table is transformed a tile at a time, in the batch's own packing."""
    masks, bodies = operands
    half, chunks, _ = masks.shape
    aliases = half // len(bodies)

    def tile(blocks: Array) -> Products:
        spectra = to_spectrum(polynomials(blocks))
        parts = from_spectrum(sum_of_products(by_frequency(spectra), masks))
        summed = sum_of_products(by_frequency(spectra, aliases), bodies)
        scores = from_spectrum(summed, width // aliases)
        return _top_words(parts).swapaxes(1, 2).reshape(len(blocks), -1), _top_words(scores)

    block_bytes = 16 * max(half * chunks, len(bodies) * bodies.shape[2], half * masks.shape[2])
    return map_rows(tile, blocks, row_bytes=block_bytes, fit=max(2 * SHARED_CACHE, 4 * block_bytes))


def multiply(
    blocks: Int[Array, "blocks block dim"],
    polynomials: Callable[[Array], Array],
    stored: Planes,
    operands: tuple[Array, ...],
    width: int,
) -> Products:
    """Each block's sums of products with the ciphertexts. Only the results leave a device."""
    shards = len(stored[0])
    if len(operands) == 1:
        return _each_shard(partial(_multiply_stored, width=width), shards, stored, operands[0])

    def of_device(parts: Array, operands: tuple[Array, ...]) -> Products:
        return _multiply_afresh(parts.reshape(-1, *parts.shape[2:]), polynomials, operands, width)

    return _each_shard(of_device, shards, blocks.reshape(shards, -1, *blocks.shape[1:]), operands)
