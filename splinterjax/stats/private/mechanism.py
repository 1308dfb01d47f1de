"""The Gaussian mechanism: how much noise a guarantee needs, and adding it in floating point.

A release's *signal* is its squared sensitivity over its noise's variance. Releases compose
exactly, into one whose signal is their sum.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.core.checks import is_concrete
from splinterjax.kernels.linalg.group_sums import LongSum

# Rounding in the clipping and in the sums may raise the sensitivity by up to this factor.
ROUNDING_MARGIN = 1.01
# One float32 normal has 23 random bits and ends at 5.3 deviations, so several are averaged.
_DRAWS = 4
_GRID_BITS = 4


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


def release(key: Array, sums: LongSum, deviations: Any) -> Any:
    """Each of the sums plus Gaussian noise of its deviation, rounded to a grid.

    Noise that is simply added in floating point leaves gaps, through which the sum can be read
    (Mironov 2012). Here the sum is split exactly into steps of the grid and a remainder. The noise
    joins the remainder, which is rounded again, to about a sixteenth of the deviation.
    """
    totals, structure = jax.tree.flatten(sums.total)
    sizes = [total.size for total in totals]
    normals = jax.random.normal(key, (_DRAWS, sum(sizes)), totals[0].dtype).sum(0) / _DRAWS**0.5

    def noisy(total: Array, rest: Array, deviation: Array, noise: Array) -> Array:
        mantissa, _ = jnp.frexp(deviation)
        grid = deviation / mantissa / 2**_GRID_BITS  # a power of two
        steps = jnp.round(total / grid)
        remainder = (total / grid - steps) + (rest + deviation * noise.reshape(total.shape)) / grid
        return (steps + jnp.round(remainder)) * grid

    noises = jax.tree.unflatten(structure, jnp.split(normals, np.cumsum(sizes)[:-1]))
    return jax.tree.map(noisy, *sums, deviations, noises)
