"""Sums of terms that are known by their logarithms."""

import math

import jax.numpy as jnp
from jax import Array, lax

LOG_2PI = math.log(2 * math.pi)


def scaled_terms(log_terms: Array, weights: Array, axis: int) -> tuple[Array, Array]:
    """weights·exp(log_terms − shift), and the shift that makes the largest of them 1."""
    shift = lax.stop_gradient(jnp.max(log_terms + jnp.log(weights), axis, keepdims=True))
    shift = jnp.where(jnp.isfinite(shift), shift, 0)
    # Only a term of negligible weight can reach the cap, which keeps 0 × exp finite.
    cap = 0.9 * math.log(jnp.finfo(log_terms.dtype).max)
    scaled = jnp.exp(jnp.where(log_terms - shift > cap, cap, log_terms - shift))
    return weights * scaled, shift.squeeze(axis)


def log_weighted_sum(log_terms: Array, weights: Array, axis: int) -> Array:
    """log Σ weights·exp(log_terms), with the right finite gradient at a weight of zero."""
    scaled, shift = scaled_terms(log_terms, weights, axis)
    return jnp.log(jnp.sum(scaled, axis)) + shift
