"""Products of polynomials modulo X^n + 1 and 2^48, through a float64 FFT.

Their reference is the schoolbook product in exact integers. Coefficients are int64, whose wrapping
respects the modulus, so everything here runs inside `in_float64`.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Complex, Float, Int

from splinterjax.core.arrays import matmul
from splinterjax.core.pytrees import batch_size
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.tiles import CORE_CACHE, in_tiles, take_tile, tile_length

MODULUS_BITS = 48

_LIMB_BITS = 24
# Twice as many values make XLA's FFT wait on its thread pool, and two such FFTs can deadlock.
_CPU_FFT_VALUES = 2**14
# A float64 this large has a last bit of 1, so adding it rounds, and the bits are the integer.
_INTEGER_BIAS = 1.5 * 2.0**52
_FEWEST_MATRIX_ROWS = 8


def map_rows(
    function: Callable[..., Any], *arrays: Any, row_bytes: int, fit: int = CORE_CACHE
) -> Any:
    """`function(*arrays)`, which treats each row alone, on a tile of the rows at a time."""
    count = batch_size(arrays)
    length = tile_length(count, row_bytes, multiple=1, fit=fit)
    return in_tiles(lambda start, n: function(*take_tile(arrays, start, n)), count, length)


def map_polynomials(function: Callable[..., Any], *arrays: Any, degree: int) -> Any:
    """`map_rows` for work on a pair of polynomials in each row."""
    return map_rows(function, *arrays, row_bytes=32 * degree)


def _transform(function: Callable[[Array], Array], array: Array, half: int) -> Array:
    rows = array.reshape(-1, array.shape[-1])
    length = _CPU_FFT_VALUES // half if on_cpu() else len(rows)
    result = in_tiles(lambda start, n: function(take_tile(rows, start, n)), len(rows), length)
    return result.reshape(*array.shape[:-1], result.shape[-1])


def _twist(half: int) -> tuple[np.ndarray, np.ndarray]:
    angles = 0.5 * np.pi * np.arange(half)[None] / half
    return np.cos(angles), np.sin(angles)


def _to_floats(integers: Array) -> Array:
    if integers.dtype != jnp.int64:
        return integers.astype(jnp.float64)
    biased = integers + np.float64(_INTEGER_BIAS).view(np.int64)
    return lax.bitcast_convert_type(biased, jnp.float64) - _INTEGER_BIAS


def _to_residues(values: Array) -> Array:
    reduced = values - jnp.floor(values * 2.0**-MODULUS_BITS) * 2.0**MODULUS_BITS
    return lax.bitcast_convert_type(reduced + _INTEGER_BIAS, jnp.int64)


def to_spectrum(coefficients: Array) -> Complex[Array, "... half"]:
    """Values at half the roots of X^n + 1, where products are pointwise. The rest are conjugate."""
    half = coefficients.shape[-1] // 2
    cosines, sines = _twist(half)

    def transform(rows: Array) -> Array:
        low, high = _to_floats(rows[:, :half]), _to_floats(rows[:, half:])
        return jnp.fft.fft(lax.complex(low * cosines - high * sines, low * sines + high * cosines))

    return _transform(transform, coefficients, half)


def from_spectrum(spectrum: Complex[Array, "... half"], every: int = 1) -> Int[Array, "... n"]:
    """Integers congruent to the rounded coefficients, or to those of the powers of X^every."""
    aliases = min(every, spectrum.shape[-1])
    half = spectrum.shape[-1] // aliases
    if aliases > 1:
        spectrum = spectrum.reshape(*spectrum.shape[:-1], aliases, half).sum(-2) * (1 / aliases)
    cosines, sines = _twist(half)

    def transform(rows: Array) -> Array:
        folded = jnp.fft.ifft(rows)
        re, im = folded.real, folded.imag
        low, high = re * cosines + im * sines, im * cosines - re * sines
        return jnp.hstack([_to_residues(low), _to_residues(high)])

    return _transform(transform, spectrum, half)[..., :: every // aliases]


def signed_residues(words: Array, bits: int = MODULUS_BITS) -> Array:
    """The representatives nearest zero, modulo 2^bits."""
    half = 1 << (bits - 1)
    return ((words + half) & (2 * half - 1)) - half


centred = signed_residues


def drop_bits(words: Array, bits: int) -> Array:
    """The nearest integers to words / 2^bits."""
    return (words + (1 << (bits - 1))) >> bits


def top_words(words: Array, bits: int = MODULUS_BITS) -> Array:
    """The upper 32 bits of residues modulo 2^bits, rounded."""
    return drop_bits(words, bits - 32).astype(jnp.uint32)


def times_ternary(words: Int[Array, "rows n"], spectra: Complex[Array, "#rows half"]) -> Array:
    """The exact products with random ternary polynomials' `spectra`, in two limbs."""
    low = signed_residues(words, _LIMB_BITS).astype(jnp.int32)
    high = signed_residues(lax.shift_right_logical(words - low, np.int64(_LIMB_BITS)), _LIMB_BITS)
    limbs = to_spectrum(jnp.stack([low, high.astype(jnp.int32)]))
    low, high = from_spectrum(limbs * spectra[None])
    return low + (high << _LIMB_BITS)


def by_frequency(spectra: Complex[Array, "rows terms half"], aliases: int = 1) -> Array:
    """For each frequency, a real matrix with each row's real part above its imaginary part.

    A product's coefficients at the powers of X^aliases depend only on sums over that many
    frequencies. So those frequencies join the terms, and a matrix product sums them too.
    """
    rows, terms, half = spectra.shape
    parts = jnp.stack([spectra.real, spectra.imag], axis=1)
    parts = parts.reshape(2 * rows, terms, aliases, half // aliases).transpose(3, 0, 1, 2)
    return parts.reshape(half // aliases, 2 * rows, terms * aliases)


def sum_of_products(
    left: Float[Array, "half _ terms"], right: Float[Array, "half terms _"]
) -> Complex[Array, "left right half"]:
    """One `by_frequency` matrix times the transpose of another, as spectra."""
    parts = matmul(left, right).reshape(len(left), left.shape[1] // 2, 2, -1, 2)
    re = parts[:, :, 0, :, 0] - parts[:, :, 1, :, 1]
    im = parts[:, :, 0, :, 1] + parts[:, :, 1, :, 0]
    return lax.complex(re, im).transpose(1, 2, 0)


def map_products(function: Callable[..., Any], polynomials: Array, every: int, *arrays: Any) -> Any:
    """`function(times, *arrays)`, on a tile of the arrays' rows at a time.

    `times(spectra)` multiplies each of `spectra` by each of `polynomials`, and returns only the
    coefficients of the powers of X^every, in the shape (spectra, polynomials, coefficients).
    """
    rows, degree = polynomials.shape
    spectra = to_spectrum(polynomials)

    def pointwise(others: Array) -> Array:
        return from_spectrum(others[:, None] * spectra[None], every)

    if rows < _FEWEST_MATRIX_ROWS:
        return map_polynomials(lambda *tile: function(pointwise, *tile), *arrays, degree=degree)

    aliases = min(every, degree // 2)
    matrices = by_frequency(spectra[:, None] * (1 / aliases), aliases).swapaxes(1, 2)

    def by_matrices(others: Array) -> Array:
        sums = sum_of_products(by_frequency(others[:, None], aliases), matrices)
        return from_spectrum(sums, every // aliases)

    row_bytes = 8 * degree * (1 + 2 * rows // aliases)
    return map_rows(
        lambda *tile: function(by_matrices, *tile), *arrays, row_bytes=row_bytes, fit=2 * CORE_CACHE
    )
