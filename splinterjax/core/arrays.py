"""Turning what users pass into arrays, and multiplying them at a stated precision."""

import reprlib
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


def as_host_array(values: Any, name: str) -> np.ndarray:
    """`values` as a plain NumPy array of any type. NumPy alone would drop a mask."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"`{name}` has masked values, the first at {np.argwhere(values.mask)[0].tolist()}. "
            "Drop their rows, or choose their value with `.filled`."
        )
    parts = jax.tree.leaves(values) if isinstance(values, list | tuple) else ()
    if any(isinstance(part, np.ma.MaskedArray) and part.mask.any() for part in parts):
        raise ValueError(f"`{name}` has masked values. Drop them, or fill them with `.filled`.")
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"`{name}` must be a rectangular array: {error}") from None


def _require_real(array: Any, name: str) -> Any:
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        found = array.dtype
        if found == np.object_:
            odd = (each for each in array.flat if not isinstance(each, int | float | np.number))
            found = reprlib.repr(next(odd, "integers beyond 64 bits"))
        raise TypeError(f"`{name}` must hold real numbers, not {found}.")
    return array


def _host_reals(values: Any, name: str) -> np.ndarray:
    is_frame = hasattr(values, "columns") and hasattr(values, "iloc")
    if is_frame and np.asarray(values.iloc[:1]).dtype == object:
        # As a whole, such a frame becomes Python objects. Its columns become numbers.
        columns = [as_real(column, f"{name}[{title!r}]") for title, column in values.items()]
        return np.column_stack(columns)
    array = as_host_array(values, name)
    return as_host_array(array.tolist(), name) if array.dtype == object else array


def as_real(values: ArrayLike, name: str) -> jax.Array | np.ndarray:
    """Check that `values` are real numbers. Host data stays on the host, with all its digits.

    Every array that a user passes comes in here: lists, masked arrays and data frames too.
    """
    if isinstance(values, jax.Array):
        return _require_real(values, name)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return _require_real(jnp.asarray(values), name)
    return _require_real(_host_reals(values, name), name)


def float_type(*arrays: jax.Array | np.ndarray) -> np.dtype:
    """The type of results: the widest input float that JAX allows, and at least float32."""
    floats = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    needs_float64 = not floats or any(dtype.itemsize > 4 for dtype in floats)
    return jax.dtypes.canonicalize_dtype(np.float64 if needs_float64 else np.float32)


def as_floats(values: ArrayLike, name: str) -> jax.Array:
    """`values` as a JAX array of their `float_type`."""
    array = as_real(values, name)
    dtype = float_type(array)
    if isinstance(array, jax.Array) and array.dtype == dtype:
        return array
    return jnp.asarray(array, dtype)
