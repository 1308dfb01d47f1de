"""Programs that compute with 64-bit types, whatever the caller's setting, transforms and device.

With x64 off, JAX narrows any float64 array that passes through NumPy, and optimisers take any float
for a parameter. So outside these programs such values are kept as their bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import UInt32

from splinterjax.core.checks import is_concrete
from splinterjax.kernels.devices import Device, device, tracing_for
from splinterjax.kernels.dispatch import per_device
from splinterjax.kernels.meshes import jit_on_any_mesh


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(arguments: Any) -> tuple[list[Array], Callable[[Any], Any]]:
    """The arguments as plain arrays, and the function that puts them back together."""
    leaves, structure = jax.tree.flatten(arguments)
    kinds = [jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in leaves]

    def rebuild(arrays: Any) -> Any:
        pairs = zip(arrays, kinds, strict=True)
        wrapped = [jax.random.wrap_key_data(x, impl=kind) if kind else x for x, kind in pairs]
        return jax.tree.unflatten(structure, wrapped)

    return [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in leaves], rebuild


def _run_on_host(function: Callable[..., Any], arguments: Any, static: dict[str, Any]) -> Any:
    """A TPU has no float64 or complex128, so its host's CPU does this work."""
    arrays, rebuild = _without_keys(arguments)
    with jax.default_device(jax.local_devices(backend="cpu")[0]), tracing_for(None):
        return wide_program(function)(*rebuild(map(np.asarray, arrays)), **static)


@per_device
def _on_its_device(function: Callable[..., Any], arguments: Any, static: dict[str, Any]) -> Any:
    if device() is not Device.TPU:
        return function(*arguments, **static)
    arrays, rebuild = _without_keys(arguments)
    with tracing_for(Device.CPU):
        like = jax.eval_shape(functools.partial(function, **static), *arguments)
    return jax.pure_callback(lambda xs: _run_on_host(function, rebuild(xs), static), like, arrays)


def wide(function: Callable[..., Any], *arguments: Any, **static: Any) -> Any:
    """Call `function` with 64-bit types. Its arguments and results are of the caller's types."""

    # Each item of a `vmap` is already a large batch of polynomials, so they take turns.
    @jax.custom_batching.sequential_vmap
    def scoped(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return _on_its_device(function, arguments, static)

    return scoped(*arguments)


@functools.cache
def wide_program(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one compiled call of `wide`. Its keyword arguments are static."""

    def program(*arguments: Any, static: tuple[tuple[str, Any], ...]) -> Any:
        return wide(function, *arguments, **dict(static))

    program.__name__ = function.__name__
    compiled = jit_on_any_mesh(program, static_argnames="static")

    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        if device() is Device.TPU and is_concrete(arguments):
            return _run_on_host(function, arguments, static)
        return compiled(*arguments, static=tuple(static.items()))

    return call


def to_bits(floats: Any) -> Any:
    """A float32 as one word, or a float64 as a last axis of two. NumPy arrays stay on the host."""
    if not isinstance(floats, np.ndarray | np.generic):
        return lax.bitcast_convert_type(floats, jnp.uint32)
    pair = (2,) * (floats.dtype == np.float64)
    return np.ascontiguousarray(floats).view(np.uint32).reshape(floats.shape + pair)


def from_bits(bits: UInt32[Array | np.ndarray, "..."], dtype: Any = np.float64) -> Any:
    """The inverse of `to_bits`. A traced float64 needs `wide` or x64."""
    if not isinstance(bits, np.ndarray):
        return lax.bitcast_convert_type(bits, dtype)
    shape = bits.shape[:-1] if dtype == np.float64 else bits.shape
    return np.ascontiguousarray(bits).view(dtype).reshape(shape)


def keep_digits(rows: Any) -> Any:
    """Real rows in a form that reaches a wide program with all of its digits."""
    if isinstance(rows, np.ndarray) and rows.dtype != np.float32:
        return to_bits(rows.astype(np.float64, copy=False))
    return rows


def widen(rows: Array) -> Array:
    """The float64 rows that `keep_digits` was given."""
    return from_bits(rows) if rows.ndim == 3 else rows.astype(jnp.float64)


@wide_program
def _narrowed(bits: Array, *, dtype: Any) -> Array:
    return from_bits(bits).astype(dtype)


@wide_program
def _widened(values: Array) -> Array:
    return to_bits(values.astype(jnp.float64))


def float64_bits(values: Any) -> Any:
    """The bits of any real array as float64, inside `wide` or not."""
    if is_concrete(values):
        return to_bits(np.array(values, np.float64))
    return _widened(lax.stop_gradient(values))


def read_float64(bits: Any) -> Any:
    """The inverse of `float64_bits`: whole on the host, or traced in the caller's widest type."""
    if bits is None or is_concrete(bits):
        return None if bits is None else from_bits(np.asarray(bits))
    return _narrowed(bits, dtype=jax.dtypes.canonicalize_dtype(np.float64))
