"""Ciphertexts times a table of polynomials, frequency by frequency.

The table has a polynomial for each block of records and each chunk of `width` columns.
The reference sums the exact products over the chunks, and keeps the top 32 of each 48 bits.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Integer, UInt32

from splinterjax.core.pytrees import batch_size
from splinterjax.kernels.crypto.ring import (
    by_frequency,
    from_spectrum,
    map_polynomials,
    map_rows,
    sum_of_products,
    to_spectrum,
    top_words,
)
from splinterjax.kernels.linalg.sums import fused_sums
from splinterjax.kernels.runtime.meshes import on_shards
from splinterjax.kernels.runtime.tiles import SHARED_CACHE, materialise

_GROUP_POLYNOMIALS = 256

# A complex128 array as the upper and lower words of its real and imaginary parts.
Planes = tuple[Array, ...]
# Each block's whole first product, and the other products' coefficients that hold scores.
Products = tuple[UInt32[Array, "blocks n"], UInt32[Array, "blocks queries block"]]


def _to_planes(spectra: Array) -> Planes:
    parts = [lax.bitcast_convert_type(part, jnp.uint64) for part in (spectra.real, spectra.imag)]
    return tuple(word.astype(jnp.uint32) for bits in parts for word in (bits >> 32, bits))


def _from_planes(upper: Array, lower: Array) -> Array:
    return lax.bitcast_convert_type(upper.astype(jnp.uint64) << 32 | lower, jnp.float64)


def _each_shard(function: Callable[..., Any], shards: int, items: Any, shared: Any = ()) -> Any:
    """`function(items, shared)` where the items lie. Their leading axis counts the shards."""
    return on_shards(function, items, shared) if shards > 1 else function(items, shared)


def _reshaped(blocks: Any, *leading: int, replacing: int = 1) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(*leading, *leaf.shape[replacing:]), blocks)


def transform_table(blocks: Any, polynomials: Callable[[Any], Array], shards: int) -> Planes:
    """The spectra of `polynomials(blocks)`: (shards, groups, frequencies, blocks, chunks).

    `blocks` is a pytree of arrays with a row for each block. A group's few blocks are written in
    one piece, and share each read of the ciphertexts.
    """
    count, chunks, degree = jax.eval_shape(polynomials, blocks).shape
    together = math.gcd(count // shards, 1 << (_GROUP_POLYNOMIALS // chunks).bit_length())

    def of_groups(groups: Any) -> Planes:
        spectra = to_spectrum(polynomials(_reshaped(groups, -1, replacing=2)))
        spectra = spectra.reshape(batch_size(groups), together, chunks, -1)
        return _to_planes(materialise(spectra.transpose(0, 3, 1, 2)))

    def of_device(parts: Any, _: Any) -> Planes:
        groups, group_bytes = _reshaped(parts, -1, together, replacing=2), 8 * together * chunks
        planes = map_rows(of_groups, groups, row_bytes=group_bytes * degree, fit=SHARED_CACHE)
        return _reshaped(planes, batch_size(parts), -1)

    return _each_shard(of_device, shards, _reshaped(blocks, shards, -1))


def transform_ciphertexts(
    words: Integer[Array, "polynomials chunks _"],
    unpack: Callable[[Array], Array],
    width: int,
    is_stored: bool,
) -> tuple[Array, ...]:
    """The operands for `multiply_table`: the masks in `words[0]`, and then each query's bodies.

    `is_stored` says whether `transform_table` was given this width.
    """
    count, chunks, _ = words.shape
    half = jax.eval_shape(unpack, words[0]).shape[1] // 2
    rows = words.reshape(count * chunks, -1)
    spectra = map_polynomials(lambda tile: to_spectrum(unpack(tile)), rows, degree=half)
    spectra = spectra.reshape(count, chunks, half)
    if is_stored:
        return (materialise(jnp.stack([spectra.real, spectra.imag], axis=1).swapaxes(2, 3)),)
    aliases = min(width, half)
    bodies = by_frequency(spectra[1:] * (1 / aliases), aliases)
    return spectra[0], bodies.swapaxes(1, 2)


def _multiply_planes(table: Planes, ciphertexts: Array, width: int) -> Products:
    """A few queries: the time goes to reading the table, which one loop does once."""
    re, im, terms = _from_planes(*table[:2]), _from_planes(*table[2:]), []
    for other_re, other_im in ciphertexts[:, :, None, None, :, None]:
        terms += [re * other_re - im * other_im, re * other_im + im * other_re]
    half = re.shape[2]
    parts = [part.swapaxes(2, 3).reshape(-1, half) for part in fused_sums(terms, (4,))]

    def coefficients(*parts: Array) -> Products:
        mask, *bodies = map(lax.complex, parts[::2], parts[1::2])
        scores = from_spectrum(jnp.stack(bodies, axis=1), width)
        return top_words(from_spectrum(mask)), top_words(scores)

    return map_polynomials(coefficients, *parts, degree=half)


def _multiply_afresh(
    blocks: Any, polynomials: Callable[[Any], Array], operands: tuple[Array, ...], width: int
) -> Products:
    """A batch: the table is transformed a tile at a time, in the batch's own packing."""
    masks, bodies = operands
    chunks, half = masks.shape
    aliases = half // len(bodies)

    def tile(blocks: Any) -> Products:
        spectra = to_spectrum(polynomials(blocks))
        mask = from_spectrum(materialise((spectra * masks[None]).sum(axis=1)))
        summed = sum_of_products(by_frequency(spectra, aliases), bodies)
        scores = from_spectrum(summed, width // aliases)
        return top_words(mask), top_words(scores)

    block_bytes = 16 * max(half * chunks, len(bodies) * bodies.shape[2])
    return map_rows(tile, blocks, row_bytes=block_bytes, fit=max(2 * SHARED_CACHE, 4 * block_bytes))


def multiply_table(
    blocks: Any,
    polynomials: Callable[[Any], Array],
    stored: Planes,
    operands: tuple[Array, ...],
    width: int,
) -> Products:
    """Each block's sums of products with the ciphertexts. Only the results leave a device."""
    shards = len(stored[0])
    if len(operands) == 1:
        return _each_shard(partial(_multiply_planes, width=width), shards, stored, operands[0])

    def of_device(parts: Any, operands: tuple[Array, ...]) -> Products:
        return _multiply_afresh(_reshaped(parts, -1, replacing=2), polynomials, operands, width)

    return _each_shard(of_device, shards, _reshaped(blocks, shards, -1), operands)
