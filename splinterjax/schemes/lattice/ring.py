"""The ring Z_q[X]/(X^N + 1), with N = 2048 and q = 2^48: how it travels, and its random elements.

The parameters are constants: no message can change them. `kernels.crypto` has the arithmetic.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, UInt32

from splinterjax.kernels.crypto.ring import MODULUS_BITS
from splinterjax.keys.secret import Use, stream

DEGREE = 2048
REPLY_BITS = 32
PACKED_WORDS = DEGREE * MODULUS_BITS // 32
NOISE_COINS = 21
# Words this wide, times a random ternary polynomial, stay near 2^44. The FFT has that to 2^-5.
EXACT_BITS = 40


def pack(words: Int[Array, "rows n"]) -> UInt32[Array, "rows packed"]:
    """48 bits for each coefficient: all the upper 32, and then the lower 16 in pairs."""
    first, second = jnp.split(words.astype(jnp.uint32) & 0xFFFF, 2, axis=1)
    return jnp.hstack([(words >> 16).astype(jnp.uint32), first | second << 16])


def halves(pairs: UInt32[Array, "rows half"]) -> UInt32[Array, "rows n"]:
    """Every word's lower 16 bits, and then every word's upper 16."""
    return jnp.hstack([pairs & 0xFFFF, pairs >> 16])


def unpack(packed: UInt32[Array, "rows packed"]) -> Int[Array, "rows n"]:
    """The inverse of `pack`, nearest zero. Random bits give a uniform polynomial."""
    upper = lax.bitcast_convert_type(packed[:, :DEGREE], jnp.int32)
    return upper.astype(jnp.int64) << 16 | halves(packed[:, DEGREE:])


def random_words(
    seed: UInt32[Array, " 8"], numbers: Array, count: int = PACKED_WORDS
) -> UInt32[Array, "n count"]:
    """The start of each numbered ChaCha20 stream. Every polynomial has a stream of its own."""
    return jax.vmap(lambda number: stream(seed, Use.BITS, count, number))(numbers)


def uniform(seed: UInt32[Array, " 8"], numbers: Array) -> Int[Array, "polynomials n"]:
    """Uniform polynomials."""
    return unpack(random_words(seed, numbers))


def ternary(bits: UInt32[Array, "..."], width: int) -> Array:
    """-1, 0 or 1, with chances within 2^-width of a third, from each word's lowest bits."""
    return (3 * (bits & ((1 << width) - 1)) >> width).astype(jnp.int8) - 1


def binomial_noise(packed: UInt32[Array, "rows packed"]) -> Int[Array, "rows n"]:
    """The difference of two counts of 21 coins, with deviation 3.24, from random words."""
    # Heads minus heads is distributed as all 42 coins' heads, less 21.
    rest = halves(packed[:, DEGREE:]) & ((1 << 2 * NOISE_COINS - 32) - 1)
    heads = lax.population_count(packed[:, :DEGREE]) + lax.population_count(rest)
    return heads.astype(jnp.int32) - NOISE_COINS
