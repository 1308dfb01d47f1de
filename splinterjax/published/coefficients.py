"""The secret coefficients α, as floats of 16, 32 or 64 bits (§3.1)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_FRACTION_BITS = {16: 10, 32: 23, 64: 52}


def draw_coefficients(key: Array, shape: tuple[int, ...], bits: int, dtype: Any) -> Array:
    """Floats of `bits` bits, uniform over those with magnitude in [½, 2), held in `dtype`.

    The paper gives no range. A wide one would overflow, or lose the query to rounding.
    """
    if bits not in _FRACTION_BITS:
        raise ValueError(f"`bits` must be 16, 32 or 64, not {bits!r}.")
    if bits > 8 * jnp.dtype(dtype).itemsize:
        raise ValueError("`bits=64` needs float64 input, with jax_enable_x64 on.")
    octave, fraction = jax.random.uniform(key, (2, *shape), dtype)
    steps = 2.0 ** _FRACTION_BITS[bits]
    scale = jnp.where(octave < 0.5, -1, 1) * jnp.where((octave < 0.25) | (octave >= 0.75), 1, 0.5)
    return scale * (1 + jnp.floor(fraction * steps) / steps)
