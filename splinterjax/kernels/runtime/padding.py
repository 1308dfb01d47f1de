"""Padding to one of a few sizes, since XLA compiles and keeps a program for every shape."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.checks import is_concrete
from splinterjax.core.numerics import round_up

# A CPU computes on a NumPy array in place if it starts at a multiple of this many bytes.
_ALIGNMENT = 64
_LARGE = 2**22


def padded_size(count: int, spare: int, finest: int) -> int:
    """The size that stands for `count`: a power of two, unless that wastes over `spare` items.

    Then there are more sizes between two powers, but never more than `finest`.
    """
    if count <= 4:
        return max(count, 1)
    half = 1 << (count - 1).bit_length() - 1
    step = 1 << max(spare, 1).bit_length() - 1
    return round_up(count, min(max(step, half // finest), half))


def fits_on_host(*arrays: Any) -> bool:
    """Whether the arrays have values now, and are not split among devices."""
    return is_concrete(arrays) and all(getattr(x, "is_fully_replicated", True) for x in arrays)


def on_host(array: Any) -> Any:
    """`array` as NumPy's if it `fits_on_host`, so that indexing it compiles nothing."""
    return np.asarray(array) if fits_on_host(array) else array


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def resize(parts: Sequence[Any], shape: tuple[int, ...], axis: int = 0, start: int = 0) -> Any:
    """Join `parts` along `axis` from position `start`, and cut or pad with zeros to `shape`.

    Arrays that have values are handled by NumPy, so that no shape is compiled for this.
    """
    if not fits_on_host(*parts):
        joined = jnp.concatenate(parts, axis) if len(parts) > 1 else parts[0]
        lows = [-start * (each == axis) for each in range(len(shape))]
        edges = [
            (a, new - old - a, 0) for a, old, new in zip(lows, joined.shape, shape, strict=True)
        ]
        return lax.pad(joined, jnp.zeros((), joined.dtype), edges)
    result, offset = None, -start
    for part in parts:
        if offset == 0 and part.shape == shape:
            return part
        places = [slice(min(old, new)) for old, new in zip(part.shape, shape, strict=True)]
        places[axis] = slice(max(-offset, 0), max(shape[axis] - offset, 0))
        piece = np.asarray(part)[tuple(places)]
        if piece.shape == shape and piece.flags.c_contiguous:
            result = piece
            break
        result = _aligned_zeros(shape, part.dtype) if result is None else result
        places[axis] = slice(max(offset, 0), max(offset, 0) + piece.shape[axis])
        result[tuple(places)] = piece
        offset += part.shape[axis]
    is_placed = getattr(parts[0], "committed", False)
    return jax.device_put(result, parts[0].sharding) if is_placed else result


def resize_rows(parts: Sequence[Any], rows: int, start: int = 0) -> Any:
    """`resize` along the leading axis, for each leaf of some pytrees."""
    return jax.tree.map(lambda *xs: resize(xs, (rows, *xs[0].shape[1:]), start=start), *parts)


def as_result(array: Any, shape: tuple[int, ...] | None = None) -> Array:
    """What `resize` gave, as a JAX array of `shape`."""
    array = array if shape in (None, array.shape) else array.reshape(shape)
    if not isinstance(array, np.ndarray):
        return array
    if array.nbytes > _LARGE and (array.ctypes.data % _ALIGNMENT or not array.flags.c_contiguous):
        # JAX would copy it too, but NumPy asks for huge pages, which are far quicker to fill.
        array, source = _aligned_zeros(array.shape, array.dtype), array
        array[...] = source
    return jax.device_put(array)
