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

from splinterjax.core.tiles import ceil_div, on_cpu

DEGREE = 2048
MODULUS_BITS = 48
REPLY_BITS = 32
PACKED_WORDS = DEGREE * MODULUS_BITS // 32
NOISE_COINS = 21

_LIMB_BITS = 24
# From twice this size XLA's FFT waits on its own thread pool, and two at once can deadlock.
_CPU_FFT_VALUES = 2**14


def wide(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with 64-bit types, whatever the caller's setting and transforms."""

    # Batching replays a trace outside the scope that made it, so it has to be a loop.
    @jax.custom_batching.sequential_vmap
    def scoped(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return function(*arguments)

    return scoped(*arguments)


def in_tiles(function: Callable[[Array], Array], count: int, length: int, axis: int) -> Array:
    """Join `function(start)`, which gives `length` of `count` slices. The last may overlap."""
    if count == length:
        return function(jnp.int32(0))
    tile = jax.eval_shape(function, jnp.int32(0))
    shape = list(tile.shape)
    shape[axis] = count

    def step(index: Array, joined: Array) -> Array:
        start = jnp.minimum(index * length, count - length).astype(jnp.int32)
        return lax.dynamic_update_slice_in_dim(joined, function(start), start, axis)

    return lax.fori_loop(0, ceil_div(count, length), step, jnp.empty(shape, tile.dtype))


def _by_rows(transform: Callable[[Array], Array], array: Array, fft_length: int) -> Array:
    rows = array.reshape(-1, array.shape[-1])
    tiles = ceil_div(len(rows) * fft_length, _CPU_FFT_VALUES) if on_cpu() else 1
    length = ceil_div(len(rows), tiles)
    result = in_tiles(
        lambda start: transform(lax.dynamic_slice_in_dim(rows, start, length)), len(rows), length, 0
    )
    return result.reshape(*array.shape[:-1], -1)


def _twist(half: int) -> np.ndarray:
    return np.exp(0.5j * np.pi * np.arange(half) / half)[None]


def to_spectrum(coefficients: Array) -> Complex[Array, "... half"]:
    """Values at half the roots of X^n + 1, where products are pointwise. The rest are conjugate."""
    half = coefficients.shape[-1] // 2

    def transform(rows: Array) -> Array:
        rows = rows.astype(jnp.float64)
        return jnp.fft.fft(lax.complex(rows[:, :half], rows[:, half:]) * _twist(half))

    return _by_rows(transform, coefficients, half)


def from_spectrum(spectrum: Complex[Array, "... half"]) -> Int[Array, "... n"]:
    """The nearest integer coefficients, modulo q."""
    half = spectrum.shape[-1]

    def transform(rows: Array) -> Array:
        folded = jnp.fft.ifft(rows) * _twist(half).conj()
        return _reduce(jnp.concatenate([folded.real, folded.imag], axis=1))

    return _by_rows(transform, spectrum, half)


def _reduce(values: Float[Array, "..."]) -> Array:
    multiples = jnp.floor(values * 2.0**-MODULUS_BITS) * 2.0**MODULUS_BITS
    return (values - multiples + 0.5).astype(jnp.int64)


def centred(words: Array, bits: int = MODULUS_BITS) -> Array:
    """The representatives nearest zero, modulo 2^bits."""
    return (words << (64 - bits)) >> (64 - bits)


def times_ternary(words: Array, ternary: Array, bits: int = MODULUS_BITS) -> Array:
    """The exact ring product modulo 2^bits, for 32 or 48 bits. Leading axes broadcast.

    Limbs of at most 32 bits give coefficients below 2^43, which the FFT has to within 2^-6.
    """
    if bits <= REPLY_BITS:
        return from_spectrum(to_spectrum(centred(words, bits)) * to_spectrum(ternary))
    low = centred(words, _LIMB_BITS)
    limbs = jnp.stack([low, centred(words - low) >> _LIMB_BITS])
    low, high = from_spectrum(to_spectrum(limbs) * to_spectrum(ternary)[None])
    return low + (high << _LIMB_BITS)


def pack(words: Int[Array, "... n"]) -> UInt32[Array, "... packed"]:
    """48 bits for each coefficient: all the upper 32, and then the lower 16 in pairs."""
    first, second = jnp.split(words & 0xFFFF, 2, axis=-1)
    return jnp.concatenate([words >> 16, first | second << 16], axis=-1).astype(jnp.uint32)


def unpack(packed: UInt32[Array, "... packed"]) -> Int[Array, "... n"]:
    """The inverse of `pack`. Random bits give a uniform polynomial."""
    high, pairs = jnp.split(packed.astype(jnp.int64), [DEGREE], axis=-1)
    return high << 16 | jnp.concatenate([pairs & 0xFFFF, pairs >> 16], axis=-1)


def top_bits(words: Array) -> UInt32[Array, "..."]:
    """Coefficients rounded from modulo q to modulo 2^32."""
    dropped = MODULUS_BITS - REPLY_BITS
    return ((words + (1 << (dropped - 1))) >> dropped).astype(jnp.uint32)


def ternary(bits: UInt32[Array, "..."]) -> Array:
    """-1, 0 or 1 with equal chance, from the upper half of each random word."""
    return (3 * (bits >> 16) >> 16).astype(jnp.int8) - 1


def binomial_noise(uniform: Array) -> Array:
    """The difference of two counts of 21 coins, with deviation 3.24, from uniform coefficients."""
    coins = (1 << NOISE_COINS) - 1
    heads = lax.population_count(uniform & coins)
    return heads - lax.population_count(uniform >> NOISE_COINS & coins)
