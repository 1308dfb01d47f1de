"""Sorting, medians and ranks, in forms that a CPU vectorises."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.dispatch import per_device


def sort_rows(values: Array) -> Array:
    """`jnp.sort` along the last axis. XLA sorts integers several times faster than floats."""

    def flip(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    bits = lax.bitcast_convert_type(values, f"int{8 * values.itemsize}")
    return lax.bitcast_convert_type(flip(lax.sort(flip(bits), is_stable=False)), values.dtype)


@per_device
def positive_median(values: Array) -> Array:
    """The lower median of each row's positive, finite entries; infinite if it has none."""
    usable = (values > 0) & jnp.isfinite(values)
    values = jnp.where(usable, values, jnp.inf)
    middle = (usable.sum(axis=-1, keepdims=True) - 1).clip(0) // 2
    if not on_cpu():
        return jnp.take_along_axis(sort_rows(values), middle, axis=-1)[..., 0]
    width = 8 * values.itemsize
    bits = lax.bitcast_convert_type(values, f"int{width}")

    # Positive floats are ordered as their bits, which are found one by one, faster than by a sort.
    def add_bit(found: Array, bit: Array) -> tuple[Array, None]:
        below = jnp.sum(bits < (found | bit), axis=-1, keepdims=True, dtype=jnp.float32)
        return jnp.where(below <= middle, found | bit, found), None

    powers = 1 << jnp.arange(width - 2, -1, -1, dtype=bits.dtype)
    found, _ = lax.scan(add_bit, jnp.zeros_like(middle, bits.dtype), powers)
    return lax.bitcast_convert_type(found[..., 0], values.dtype)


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
