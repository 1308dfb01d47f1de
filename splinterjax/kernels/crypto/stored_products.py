"""A batch of ciphertexts times stored polynomials, in at most two passes over them.

The reference sums the exact products over the chunks, and keeps the top 32 of each 48 bits. It
all runs in float64.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32

from splinterjax.kernels.crypto.ring import from_spectrum, sum_of_products, to_spectrum, top_words
from splinterjax.kernels.runtime.tiles import in_tiles, materialise, take_tile, tile_length


def arrange_spectra(
    polynomials: Int[Array, "rows chunks n"], width: int
) -> Float[Array, "frequencies aliases chunks parts"]:
    """Each polynomial's spectrum, with every row's real and imaginary part along the last axis.

    A product's coefficients at the powers of X^width depend only on sums over its `aliases`.
    """
    rows, chunks, degree = polynomials.shape
    polynomials = materialise(polynomials.swapaxes(0, 1))

    def of_chunks(start: Array, length: int) -> Array:
        spectra = to_spectrum(take_tile(polynomials, start, length))
        spectra = spectra.reshape(length, rows, min(width, degree // 2), -1).transpose(3, 2, 0, 1)
        parts = jnp.stack([spectra.real, spectra.imag], axis=-1)
        return materialise(parts.reshape(*spectra.shape[:3], 2 * rows))

    return in_tiles(of_chunks, chunks, tile_length(chunks, 8 * rows * degree, multiple=1), axis=2)


def arrange_ciphertexts(
    masks: Int[Array, "chunks n"], bodies: Int[Array, "queries chunks n"], width: int
) -> tuple[Array, Array | None]:
    """The left-hand factors: a matrix for each frequency, and one for each set of aliases.

    The first holds the masks. One query's bodies join them there, which saves the second pass.
    """
    is_single = len(bodies) == 1
    first = arrange_spectra(jnp.vstack([masks[None], bodies]) if is_single else masks[None], width)
    by_frequency = first.reshape(-1, *first.shape[2:]).mT
    if is_single:
        return by_frequency, None
    second = arrange_spectra(bodies, width)
    return by_frequency, (second.reshape(len(second), -1, second.shape[-1]) / second.shape[1]).mT


def multiply_stored(
    table: Array, by_frequency: Array, by_aliases: Array | None, width: int
) -> tuple[UInt32[Array, "blocks n"], UInt32[Array, "blocks queries block"]]:
    """Each block's whole product with the masks, and every `width`-th coefficient of the others.

    The `table` is from `arrange_spectra`. It is the right-hand factor of both matrix products,
    which a CPU then reads in the order that it is stored.
    """
    frequencies, aliases, _, parts = table.shape

    def product(left: Array) -> Array:
        return sum_of_products(left, table.reshape(len(left), -1, parts)).swapaxes(0, 1)

    first = product(by_frequency).reshape(parts // 2, -1, frequencies, aliases)
    summed = first[:, 1:].mean(axis=-1) if by_aliases is None else product(by_aliases)
    masks, summed = map(materialise, (first[:, 0].mT.reshape(len(first), -1), summed))
    return top_words(from_spectrum(masks)), top_words(from_spectrum(summed, width // aliases))
