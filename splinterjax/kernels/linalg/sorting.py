"""Sorting, medians and ranks, in forms that a CPU vectorises."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float


def sort_rows(values: Array) -> Array:
    """`jnp.sort` along the last axis. XLA sorts integers several times faster than floats."""

    def flip(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    bits = lax.bitcast_convert_type(values, f"int{8 * values.itemsize}")
    return lax.bitcast_convert_type(flip(lax.sort(flip(bits), is_stable=False)), values.dtype)


def positive_median(values: Array) -> Array:
    """The lower median of each row's positive, finite entries; infinite if it has none."""
    usable = (values > 0) & jnp.isfinite(values)
    values = jnp.where(usable, values, jnp.inf)
    middle = (usable.sum(axis=-1, keepdims=True) - 1).clip(0) // 2
    return jnp.take_along_axis(sort_rows(values), middle, axis=-1)[..., 0]


def is_least(values: Float[Array, "k n"]) -> Bool[Array, "k n"]:
    """One-hot `argmin` of each column. Two plain minima are vectorised, and `argmin` is not."""
    labels = jnp.arange(len(values), dtype=values.dtype)[:, None]
    least = jnp.where(values == values.min(axis=0, keepdims=True), labels, len(values))
    return least.min(axis=0, keepdims=True) == labels


def random_order(scores: Float[Array, " n"]) -> Array:
    """A random permutation from uniform draws. For few, counting ranks beats XLA's sort."""
    if len(scores) > 256:
        return jnp.argsort(scores)
    # A float32 uniform has 24 bits, which leaves 8 for the place that breaks a tie.
    distinct = (scores * 2**24).astype(jnp.uint32) << 8 | jnp.arange(len(scores), dtype=jnp.uint32)
    return (distinct[:, None] < distinct[None]).sum(axis=0, dtype=jnp.float32).astype(jnp.int32)
