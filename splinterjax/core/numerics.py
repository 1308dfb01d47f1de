"""Arithmetic that the plain formula gets wrong: rounded sizes, offsets and sums of logarithms."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.checks import is_concrete

LOG_2PI = math.log(2 * math.pi)


def ceil_div(numerator: int, denominator: int) -> int:
    """Integer division, rounding up."""
    return -(-numerator // denominator)


def round_up(count: int, multiple: int) -> int:
    """The least multiple that is at least `count`."""
    return ceil_div(count, multiple) * multiple


def median_row(rows: Array | np.ndarray, sample: int = 1024) -> Any:
    """Each column's median over at most `sample` evenly spaced rows. It carries no gradient.

    NumPy rows give float64 on the host. NaN and infinity count as zero, so that one bad row does
    not spoil the others before an error can name it.
    """
    spaced = rows[:: ceil_div(len(rows), sample)]
    if isinstance(spaced, np.ndarray):
        return np.median(np.nan_to_num(spaced.astype(float), posinf=0, neginf=0), axis=0)
    return jnp.median(jnp.where(jnp.isfinite(spaced), lax.stop_gradient(spaced), 0), axis=0)


def centred(rows: Array | np.ndarray, centre: Array | np.ndarray, dtype: Any) -> Array:
    """`rows - centre` on the device, as `dtype`. Neither is narrowed before the subtraction."""
    if isinstance(rows, np.ndarray) and is_concrete(centre):
        return jnp.asarray(np.subtract(rows, np.asarray(centre), out=np.empty(rows.shape, dtype)))
    high = centre.astype(dtype)
    return _subtract(jnp.asarray(rows, dtype), high, (centre - high).astype(dtype))


@jax.jit
def _subtract(rows: Array, high: Array, low: Array) -> Array:
    return rows - jnp.broadcast_to(high, rows.shape) - jnp.broadcast_to(low, rows.shape)


def largest_exponent(dtype: Any) -> float:
    """A cap that keeps an exponential finite, with room to sum it."""
    return 0.9 * math.log(jnp.finfo(dtype).max)


def scaled_terms(log_terms: Array, weights: Array, axis: int) -> tuple[Array, Array]:
    """weights·exp(log_terms − shift), and the shift that makes the largest of them 1."""
    shift = lax.stop_gradient(jnp.max(log_terms + jnp.log(weights), axis, keepdims=True))
    shift = jnp.where(jnp.isfinite(shift), shift, 0)
    # Only a term of negligible weight can reach the cap, which keeps 0 × exp finite.
    cap = largest_exponent(log_terms.dtype)
    scaled = jnp.exp(jnp.where(log_terms - shift > cap, cap, log_terms - shift))
    return weights * scaled, shift.squeeze(axis)


def log_weighted_sum(log_terms: Array, weights: Array, axis: int) -> Array:
    """log Σ weights·exp(log_terms), with the right finite gradient at a weight of zero."""
    scaled, shift = scaled_terms(log_terms, weights, axis)
    return jnp.log(jnp.sum(scaled, axis)) + shift
