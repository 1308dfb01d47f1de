"""Sums of floats that are exact, and so the same in any order and on any device.

Each term is first rounded towards zero on a grid. The sums are fixed-point numbers: int32 arrays
whose first axis holds four digits in base 2¹⁶, of which the first two are the fraction.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from splinterjax.core.arrays import matmul
from splinterjax.kernels.runtime.single_evaluation import evaluated_once

Digits = Int[Array, "4 ..."]

# The most terms that one call may add. More would overflow an int32, or be rounded in a float32.
MOST_TERMS = 256
_BITS, _TERM_BITS = 16, 22
_PLACES = -32, -16, 0, 16  # each digit counts multiples of this power of two


def _shifted(whole: Array, bits: int) -> Digits:
    """The digits of `whole`·2^(bits − 32), for an int32 `whole`."""
    place, shift = divmod(bits, _BITS)
    digits = [jnp.zeros_like(whole)] * len(_PLACES)
    digits[place] = (whole & (2 ** (_BITS - shift) - 1)) << shift
    digits[place + 1] = whole >> (_BITS - shift)
    return jnp.stack(digits)


def exact_sum(terms: Float[Array, "... n"]) -> Digits:
    """`terms.sum(axis=-1)`, for terms in [−1, 1] that are first cut to multiples of 2⁻²²."""
    assert terms.shape[-1] <= MOST_TERMS
    whole = (terms * 2.0**_TERM_BITS).astype(jnp.int32)
    return _shifted(whole.sum(axis=-1, dtype=jnp.int32), 32 - _TERM_BITS)


def exact_gram(columns: Float[Array, "... dim n"]) -> Digits:
    """`columns @ columns.mT`, for entries in [−1, 1] that are first cut to multiples of 2⁻¹⁶.

    Each entry is split into two bytes. Their products, and the sums of those, fit a float32.
    """
    dim, count = columns.shape[-2:]
    assert count <= MOST_TERMS
    # Both bytes must come from the same rounding of an entry.
    whole = evaluated_once((columns * 2.0**_BITS).astype(jnp.int32).astype(jnp.float32))
    upper = jnp.trunc(whole * 2.0**-8)
    halves = jnp.concatenate([upper, whole - upper * 2.0**8], axis=-2)
    products = matmul(halves, halves.mT).astype(jnp.int32)
    high, low = slice(dim), slice(dim, None)
    return (
        _shifted(products[..., high, high], 16)
        + _shifted(products[..., high, low] + products[..., low, high], 8)
        + _shifted(products[..., low, low], 0)
    )


def exact_word_sum(words: UInt32[Array, "... n"]) -> Digits:
    """`words.sum(axis=-1)`, in units of 2⁻³²."""
    halves = jnp.stack([words & (2**_BITS - 1), words >> _BITS, 0 * words, 0 * words])
    return halves.astype(jnp.int32).sum(axis=-1, dtype=jnp.int32)


def carried(digits: Digits) -> Digits:
    """The same numbers, with every digit but the last in [0, 2¹⁶). Thousands can then be added."""
    parts = list(digits)
    for place in range(len(parts) - 1):
        parts[place + 1] += parts[place] >> _BITS
        parts[place] &= 2**_BITS - 1
    return jnp.stack(parts)


def to_digits(values: Array) -> Digits:
    """Floats below 2⁴⁷ in size, cut to multiples of 2⁻³²."""
    digits = []
    for place in reversed(_PLACES):
        digits.append(jnp.trunc(values * 2.0**-place))
        values = values - digits[-1] * 2.0**place
    return jnp.stack(digits[::-1]).astype(jnp.int32)


def rounded_down(digits: Digits, exponents: Int[Array, "..."]) -> Digits:
    """The multiples of 2^`exponents` that are next below the numbers."""
    places = np.expand_dims(np.array(_PLACES, np.int32), tuple(range(1, digits.ndim)))
    dropped = (jnp.broadcast_to(exponents, digits.shape) - places).clip(0, 31)
    return lax.shift_left(lax.shift_right_arithmetic(carried(digits), dropped), dropped)


def to_floats(digits: Digits, dtype: Any) -> Array:
    """The nearest floats, or nearly."""
    parts = [x.astype(dtype) * 2.0**place for x, place in zip(digits, _PLACES, strict=True)]
    # From the top, so that a small negative number cancels before anything is rounded.
    return parts[3] + parts[2] + parts[1] + parts[0]
