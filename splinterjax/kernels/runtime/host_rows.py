"""Rows that stay in host memory or in a mapped file, and visit the devices in blocks."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from splinterjax.core.numerics import ceil_div, centred
from splinterjax.kernels.runtime.devices import on_cpu

T = TypeVar("T")

_WHOLE_BYTES = 2**28  # a table of up to this size goes to the device in one piece
_CPU_BLOCK_BYTES = 2**24
_WORKING_BYTES = 2**32  # that the kernels may need on an accelerator, beside the rows


def python_while(go_on: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, for steps that are several programs each."""
    while go_on(state):
        state = step(state)
    return state


def _spare_bytes(device: Any) -> int:
    """The room for rows on an accelerator. A CPU reports none, and a copy would gain it little."""
    memory = device.memory_stats() or {}
    return memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0) - _WORKING_BYTES


class HostRows:
    """A NumPy table, less its `offsets`. They go first, so that `dtype` keeps the rows' digits."""

    def __init__(
        self, rows: np.ndarray, weights: Array | None, offsets: np.ndarray, dtype: np.dtype
    ) -> None:
        self.rows, self.weights, self.offsets, self.dtype = rows, weights, offsets, dtype
        self.is_large = rows.size * dtype.itemsize > _WHOLE_BYTES
        self._kept: dict[int, tuple[Array, Array | None]] = {}

    def take(self, indices: Any, device: Any = None) -> Array:
        """Those rows, centred, on the device."""
        rows = self.rows[indices if isinstance(indices, slice) else np.asarray(indices)]
        if not self.offsets.any():
            return jax.device_put(np.asarray(rows, self.dtype), device)
        return jax.device_put(centred(rows, self.offsets, self.dtype), device)

    def _block(self, start: int, length: int, device: Any) -> tuple[Array, Array | None]:
        """A block stays on its device while there is room, and so is sent only once."""
        if start in self._kept:
            return self._kept[start]
        span = slice(start, start + length)
        weights = None if self.weights is None else jax.device_put(self.weights[span], device)
        block = self.take(span, device), weights
        if _spare_bytes(device) > 0:
            self._kept[start] = block
        return block

    def total(self, sums: Callable[..., Any], shared: Any) -> Any:
        """`sums(shared, rows, weights)`, added over blocks that go to the devices in turn."""
        devices, block_bytes = jax.local_devices(), _CPU_BLOCK_BYTES if on_cpu() else _WHOLE_BYTES
        length = ceil_div(len(self.rows), ceil_div(self.rows.nbytes, block_bytes))
        total, waiting = None, []

        def add(part: Any) -> Any:
            part = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), part)
            return part if total is None else jax.tree.map(np.add, total, part)

        for index, start in enumerate(range(0, len(self.rows), length)):
            device = devices[index % len(devices)]
            block = self._block(start, length, device)
            waiting.append(sums(jax.device_put(shared, device), *block))
            if len(waiting) > len(devices):  # few blocks are in flight at once
                total = add(waiting.pop(0))
        for part in waiting:
            total = add(part)
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), total)
