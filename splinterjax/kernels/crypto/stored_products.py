"""A batch of ciphertexts times stored polynomials, in two passes over them for any batch.

The reference sums the exact products over the chunks, and keeps the top 32 of each 48 bits. It
all runs in float64.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32

from splinterjax.kernels.crypto.ring import (
    MODULUS_BITS,
    drop_bits,
    from_spectrum,
    sum_of_products,
    to_spectrum,
)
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


def multiply_stored(
    table: Array, masks: Array, bodies: Array, width: int
) -> tuple[UInt32[Array, "blocks n"], UInt32[Array, "blocks queries block"]]:
    """Each block's whole product with the masks, and every `width`-th coefficient of the others.

    All three arrays are from `arrange_spectra`. The table is the right-hand factor of both matrix
    products, which a CPU then reads in the order that it is stored.
    """
    frequencies, aliases = table.shape[:2]

    def product(ciphertexts: Array, batch: int) -> Array:
        left, right = (each.reshape(batch, -1, each.shape[-1]) for each in (ciphertexts, table))
        return sum_of_products(materialise(left.mT), right).swapaxes(0, 1)

    def top_words(spectra: Array, every: int) -> Array:
        return drop_bits(from_spectrum(materialise(spectra), every), MODULUS_BITS - 32)

    whole = product(masks, frequencies * aliases).reshape(-1, frequencies, aliases)
    whole = top_words(whole.mT.reshape(len(whole), -1), 1)
    scores = top_words(product(bodies, frequencies) * (1 / aliases), width // aliases)
    return whole.astype(jnp.uint32), scores.astype(jnp.uint32)
