"""Growing a request's arrays to one of a few shapes, and cutting the reply back, on the host."""

from typing import Any

import jax
import numpy as np


def next_power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def pad_to(array: Any, shape: tuple[int, ...]) -> Any:
    """`array`, followed by zeros along each axis."""
    widths = [(0, new - old) for old, new in zip(array.shape, shape, strict=True)]
    return array if array.shape == shape else np.pad(array, widths)


def crop_to(array: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The leading part of `array` along each axis."""
    return np.asarray(array)[tuple(map(slice, shape))]


def zeros_like(message: Any) -> Any:
    """A message to fill in, from one whose leaves are shapes and types."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), message)
