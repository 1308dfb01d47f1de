"""The Gaussian mechanism: how much noise a guarantee needs, and adding it to exact sums.

A release's *signal* is its squared sensitivity over its noise's variance. Releases compose
exactly, into one whose signal is their sum. That also holds when earlier releases decide the
number and the signals of later ones, within a fixed total (Smith and Thakurta 2022).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.checks import is_concrete
from splinterjax.kernels.linalg.exact_sums import rounded_down, to_digits, to_floats
from splinterjax.kernels.runtime.single_evaluation import evaluated_once

# Rounding while a row is clipped may raise the sensitivity by up to this factor.
ROUNDING_MARGIN = 1.01
# One float32 normal has 23 random bits and ends at 5.3 deviations, so several are averaged.
_DRAWS = 4
_GRID_BITS = 4
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # of a float32


def signal_for(epsilon: Any, delta: Any) -> float:
    """The largest total signal that is (ε, δ)-differentially private."""
    if not is_concrete(epsilon, delta):
        raise TypeError("`epsilon` and `delta` must be Python numbers (static under jit).")
    if not 0 < epsilon < math.inf:
        raise ValueError(f"`epsilon` must be finite and above zero, not {epsilon}.")
    if not 0 < delta < 1:
        raise ValueError(f"`delta` must lie strictly between 0 and 1, not {delta}.")
    low, high = -60.0, 60.0  # logs of μ, the signal's square root
    for _ in range(60):
        middle = (low + high) / 2
        is_private = _delta(float(epsilon), math.exp(middle)) <= delta
        low, high = (middle, high) if is_private else (low, middle)
    return math.exp(2 * low)


def _delta(epsilon: float, mu: float) -> float:
    """Φ(μ/2 − ε/μ) − e^ε·Φ(−μ/2 − ε/μ)."""
    first, second = (math.erfc((epsilon / mu + x) / 2**0.5) / 2 for x in (-mu / 2, mu / 2))
    return first - (math.exp(epsilon + math.log(second)) if second else 0)


def release(key: Array, sums: Any, deviations: Any) -> Any:
    """A pytree of exact sums as floats, each plus Gaussian noise of its deviation, on a grid.

    Noise that is simply added in floating point leaves gaps, through which the sum can be read
    (Mironov 2012). Here it is added exactly, and the result is rounded to a power of two that is
    at most a sixteenth of the deviation. Only then does it become a float.
    """
    exact, structure = jax.tree.flatten(sums)
    shapes, sizes = [x.shape[1:] for x in exact], [x[0].size for x in exact]
    digits = jnp.hstack([x.reshape(len(x), -1) for x in exact])
    scales = jnp.hstack(list(map(jnp.full, sizes, jax.tree.leaves(deviations))))
    dtype, scales = scales.dtype, scales.astype(jnp.float32)
    normals = jax.random.normal(key, (_DRAWS, len(scales)), jnp.float32).sum(0) * _DRAWS**-0.5

    # The grid comes from the deviation's bits, since a GPU's division is only approximate.
    biased = (lax.bitcast_convert_type(scales, jnp.int32) >> _MANTISSA_BITS) - _GRID_BITS
    half_step = lax.bitcast_convert_type((biased - 1) << _MANTISSA_BITS, jnp.float32)
    noise = to_digits(evaluated_once(scales * normals + half_step))
    noisy = to_floats(rounded_down(digits + noise, biased - _EXPONENT_BIAS), dtype)
    parts = jnp.split(noisy, np.cumsum(sizes)[:-1])
    return jax.tree.unflatten(structure, list(map(jnp.reshape, parts, shapes)))
