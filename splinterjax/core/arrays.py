"""Turning what users pass into arrays, and multiplying them at a stated precision."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ArrayLike = jax.Array | np.ndarray | Sequence[Any] | float

# GPUs and TPUs otherwise multiply float32 with about three digits.
matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def as_real(values: ArrayLike, name: str) -> jax.Array | np.ndarray:
    """Check that `values` are real numbers. Host data stays on the host, with all its digits."""
    if not isinstance(values, jax.Array | np.ndarray):
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
        try:
            values = jnp.asarray(values) if traced else np.asarray(values)
        except ValueError as error:
            raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from None
    if not any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"`{name}` must hold real numbers, not {values.dtype}.")
    return values


def float_type(*arrays: jax.Array | np.ndarray) -> np.dtype:
    """The type of results: the widest input float that JAX allows, and at least float32."""
    floats = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    wide = not floats or any(dtype.itemsize > 4 for dtype in floats)
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def as_floats(values: ArrayLike, name: str) -> jax.Array:
    """`values` as a JAX array of their `float_type`."""
    array = as_real(values, name)
    dtype = float_type(array)
    if isinstance(array, jax.Array) and array.dtype == dtype:
        return array
    return jnp.asarray(array, dtype)
