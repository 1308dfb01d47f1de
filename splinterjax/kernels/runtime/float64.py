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
from jax.experimental import compute_on
from jaxtyping import UInt32

from splinterjax.core.checks import is_concrete
from splinterjax.kernels.runtime.devices import Device, device, tracing_for
from splinterjax.kernels.runtime.dispatch import as_written, per_device
from splinterjax.kernels.runtime.meshes import jit_on_any_mesh

# jax 0.10 has this form under another name.
_compute_on: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)


@per_device
def _on_its_device(function: Callable[..., Any], arguments: Any, static: dict[str, Any]) -> Any:
    if device() is not Device.TPU:
        return function(*arguments, **static)
    # A TPU has no float64 or complex128, so its host's CPU does this part of the program.
    on_host = _compute_on(
        functools.partial(function, **static),
        compute_type="device_host",
        out_memory_spaces=jax.memory.Space.Device,
    )
    with tracing_for(Device.CPU):
        return on_host(*arguments)


def _run_on_host(function: Callable[..., Any], arguments: Any, static: dict[str, Any]) -> Any:
    """Results stay on the CPU, uncommitted, so that a table never moves and scores may."""
    cpu = jax.local_devices(backend="cpu")[0]

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Array) or leaf.devices() == {cpu}:
            return leaf
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return np.asarray(leaf)
        return jax.random.wrap_key_data(
            moved(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf)
        )

    with jax.default_device(cpu), tracing_for(None):
        return function(*jax.tree.map(moved, arguments), **static)


def in_float64(function: Callable[..., Any], *arguments: Any, **static: Any) -> Any:
    """Call `function` with 64-bit types. Its arguments and results are of the caller's types."""

    # Each item of a `vmap` is already a large batch of polynomials, so they take turns.
    @jax.custom_batching.sequential_vmap
    def scoped(*arguments: Any) -> Any:
        with as_written(x64=True):
            return _on_its_device(function, arguments, static)

    return scoped(*arguments)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def program(*arguments: Any, static: tuple[tuple[str, Any], ...]) -> Any:
        return in_float64(function, *arguments, **dict(static))

    program.__name__ = function.__name__
    compiled = jit_on_any_mesh(program, static_argnames="static")
    return lambda *arguments, **static: compiled(*arguments, static=tuple(static.items()))


def _eager_or_traced(
    function: Callable[..., Any], eager: Callable[..., Any], traced: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        if not is_concrete(arguments):
            return traced(*arguments, **static)
        if device() is Device.TPU:
            return _run_on_host(eager, arguments, static)
        return eager(*arguments, **static)

    return call


def float64_program(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one compiled call of `in_float64`. Its keyword arguments are static."""
    compiled = _compiled(function)
    return _eager_or_traced(function, compiled, compiled)


def float64_steps(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which calls several float64 programs and may pass float64 between them.

    They are compiled apart, so that shapes which recur share programs. A trace makes them one.
    """
    return _eager_or_traced(function, function, _compiled(function))


def to_bits(floats: Any) -> Any:
    """A float32 as one word, or a float64 as a last axis of two. NumPy arrays stay on the host."""
    if not isinstance(floats, np.ndarray | np.generic):
        return lax.bitcast_convert_type(floats, jnp.uint32)
    pair = (2,) * (floats.dtype == np.float64)
    return np.ascontiguousarray(floats).view(np.uint32).reshape(floats.shape + pair)


def from_bits(bits: UInt32[Array | np.ndarray, "..."], dtype: Any = np.float64) -> Any:
    """The inverse of `to_bits`. A traced float64 needs `in_float64` or x64."""
    if not isinstance(bits, np.ndarray):
        return lax.bitcast_convert_type(bits, dtype)
    shape = bits.shape[:-1] if dtype == np.float64 else bits.shape
    return np.ascontiguousarray(bits).view(dtype).reshape(shape)


def keep_digits(rows: Any) -> Any:
    """Real rows in a form that reaches a float64 program with all of its digits."""
    if isinstance(rows, np.ndarray) and rows.dtype != np.float32:
        return to_bits(rows.astype(np.float64, copy=False))
    return rows


def widen(rows: Array) -> Array:
    """The float64 rows that `keep_digits` was given."""
    return from_bits(rows) if rows.ndim == 3 else rows.astype(jnp.float64)


@float64_program
def _narrowed(bits: Array, *, dtype: Any) -> Array:
    return from_bits(bits).astype(dtype)


@float64_program
def _widened(values: Array) -> Array:
    return to_bits(values.astype(jnp.float64))


def float64_bits(values: Any) -> Any:
    """The bits of any real array as float64, inside `in_float64` or not."""
    if is_concrete(values):
        return to_bits(np.array(values, np.float64))
    return _widened(lax.stop_gradient(values))


def read_float64(bits: Any) -> Any:
    """The inverse of `float64_bits`: whole on the host, or traced in the caller's widest type."""
    if bits is None or is_concrete(bits):
        return None if bits is None else from_bits(np.asarray(bits))
    return _narrowed(bits, dtype=jax.dtypes.canonicalize_dtype(np.float64))
