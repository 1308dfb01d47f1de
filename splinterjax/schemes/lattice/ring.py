"""Arithmetic in Z_q[X]/(X^N + 1), with N = 2048 and q = 2^48, and its random elements.

The parameters are constants: no message can change them. Coefficients are int64, whose wrapping
respects q. Products go through a float64 FFT, so everything here runs inside `wide`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Complex, Float, Int, UInt32

from splinterjax.kernels.devices import on_cpu
from splinterjax.kernels.tiles import in_tiles, materialise
from splinterjax.keys.secret import Use, stream

DEGREE = 2048
MODULUS_BITS = 48
REPLY_BITS = 32
PACKED_WORDS = DEGREE * MODULUS_BITS // 32
NOISE_COINS = 21
# Words this wide, times a random ternary polynomial, stay near 2^44. The FFT has that to 2^-5.
EXACT_BITS = 40

_LIMB_BITS = 24
# These fit a cache. From twice as many XLA's FFT waits on its thread pool, and two can deadlock.
_CPU_POLYNOMIALS = 16
_ACCELERATOR_POLYNOMIALS = 2**13


def wide(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with 64-bit types, whatever the caller's setting and transforms."""

    # Batching replays a trace outside the scope that made it, so it has to be a loop.
    @jax.custom_batching.sequential_vmap
    def scoped(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return function(*arguments)

    return scoped(*arguments)


def tile_polynomials() -> int:
    """How many polynomials to transform at a time."""
    return _CPU_POLYNOMIALS if on_cpu() else _ACCELERATOR_POLYNOMIALS


def _by_rows(transform: Callable[[Array], Array], array: Array, degree: int) -> Array:
    rows = array.reshape(-1, array.shape[-1])
    result = in_tiles(
        lambda start, length: transform(lax.dynamic_slice_in_dim(rows, start, length)),
        len(rows),
        tile_polynomials() * DEGREE // degree,
    )
    return result.reshape(*array.shape[:-1], result.shape[-1])


def _twist(half: int) -> np.ndarray:
    return np.exp(0.5j * np.pi * np.arange(half) / half)[None]


def to_spectrum(coefficients: Array) -> Complex[Array, "... half"]:
    """Values at half the roots of X^n + 1, where products are pointwise. The rest are conjugate."""
    half = coefficients.shape[-1] // 2

    def transform(rows: Array) -> Array:
        rows = rows.astype(jnp.float64)
        return jnp.fft.fft(lax.complex(rows[:, :half], rows[:, half:]) * _twist(half))

    return _by_rows(transform, coefficients, 2 * half)


def from_spectrum(spectrum: Complex[Array, "... half"], every: int = 1) -> Int[Array, "... n"]:
    """The nearest integer coefficients modulo q, or just those of the powers of X^every."""
    aliases = min(every, spectrum.shape[-1])
    half = spectrum.shape[-1] // aliases
    spectrum = spectrum.reshape(*spectrum.shape[:-1], aliases, half).sum(axis=-2) * (1 / aliases)

    def transform(rows: Array) -> Array:
        folded = jnp.fft.ifft(rows) * _twist(half).conj()
        return _reduce(jnp.concatenate([folded.real, folded.imag], axis=1))

    return _by_rows(transform, spectrum, 2 * half)[..., :: every // aliases]


def _reduce(values: Float[Array, "..."]) -> Array:
    multiples = jnp.floor(values * 2.0**-MODULUS_BITS) * 2.0**MODULUS_BITS
    return (values - multiples + 0.5).astype(jnp.int64)


def centred(words: Array, bits: int = MODULUS_BITS) -> Array:
    """The representatives nearest zero, modulo 2^bits."""
    return (words << (64 - bits)) >> (64 - bits)


def times_ternary(words: Int[Array, "rows n"], spectrum: Complex[Array, "1 half"]) -> Array:
    """The exact product with a random ternary polynomial's `spectrum`, in two limbs."""
    low = centred(words, _LIMB_BITS)
    limbs = jnp.stack([low, centred(words - low) >> _LIMB_BITS])
    low, high = from_spectrum(to_spectrum(limbs) * spectrum[None])
    return low + (high << _LIMB_BITS)


def pack(words: Int[Array, "rows n"]) -> UInt32[Array, "rows packed"]:
    """48 bits for each coefficient: all the upper 32, and then the lower 16 in pairs."""
    first, second = jnp.split(words.astype(jnp.uint32) & 0xFFFF, 2, axis=1)
    return jnp.hstack([(words >> 16).astype(jnp.uint32), first | second << 16])


def halves(pairs: UInt32[Array, "rows half"]) -> UInt32[Array, "rows n"]:
    """Every word's lower 16 bits, and then every word's upper 16."""
    return jnp.hstack([pairs & 0xFFFF, pairs >> 16])


def unpack(packed: UInt32[Array, "rows packed"]) -> Int[Array, "rows n"]:
    """The inverse of `pack`. Random bits give a uniform polynomial."""
    return packed[:, :DEGREE].astype(jnp.int64) << 16 | halves(packed[:, DEGREE:])


def drop_bits(words: Array, bits: int) -> Array:
    """The nearest integers to words / 2^bits."""
    return (words + (1 << (bits - 1))) >> bits


def random_words(seed: UInt32[Array, " 8"], numbers: Array, count: int) -> UInt32[Array, "n count"]:
    """The start of each numbered ChaCha20 stream. Every polynomial has a stream of its own."""
    return materialise(jax.vmap(lambda number: stream(seed, Use.BITS, count, number))(numbers))


def uniform(seed: UInt32[Array, " 8"], numbers: Array) -> Int[Array, "polynomials n"]:
    """Uniform polynomials."""
    return unpack(random_words(seed, numbers, PACKED_WORDS))


def ternary(bits: UInt32[Array, "..."], width: int) -> Array:
    """-1, 0 or 1, with chances within 2^-width of a third, from each word's lowest bits."""
    return (3 * (bits & ((1 << width) - 1)) >> width).astype(jnp.int8) - 1


def binomial_noise(words: Array) -> Array:
    """The difference of two counts of 21 coins, with deviation 3.24, from uniform coefficients."""
    coins = (1 << NOISE_COINS) - 1
    first, second = ((part & coins).astype(jnp.int32) for part in (words, words >> NOISE_COINS))
    return lax.population_count(first) - lax.population_count(second)
