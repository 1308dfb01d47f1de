"""Rows that stay in host memory or in a mapped file, and visit the device in blocks."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from splinterjax.core.centring import centred, median_row
from splinterjax.core.checks import is_concrete, raise_if
from splinterjax.core.integers import ceil_div
from splinterjax.stats.em.columns import COLUMN_ROWS
from splinterjax.stats.em.moments import LEAST_DEVIATION
from splinterjax.stats.mixture import Mixture

_RESIDENT_BYTES = 2**28
_BLOCK_BYTES = 2**24


@np.errstate(all="ignore")
def _offsets(rows: np.ndarray, weights: Array | None, dtype: np.dtype) -> np.ndarray:
    """What to take out of each column, so that `dtype` keeps its digits."""
    present = np.flatnonzero(weights) if weights is not None and is_concrete(weights) else None
    step = ceil_div(len(rows if present is None else present), COLUMN_ROWS)
    sample = np.nan_to_num(rows[::step] if present is None else rows[present[::step]]).astype(float)
    centre = median_row(sample)
    deviations, sizes = (sample - centre).std(axis=0), np.abs(centre)
    # Values that differ only by their own rounding are a constant column, and so are no fault.
    varies = deviations > 2**12 * np.finfo(float).eps * sizes
    varies &= (sample != sample.astype(dtype)).any(axis=0)
    raise_if(
        varies & (deviations < LEAST_DEVIATION * np.finfo(dtype).eps * sizes),
        f"Column {{index}} of `data` varies too little beside its size for a mixture in {dtype}. "
        "Subtract its mean, or turn on jax_enable_x64.",
    )
    # Only a true offset is removed: values near zero would lose digits to any other.
    spans = np.ptp(np.quantile(sample, [0.01, 0.99], axis=0), axis=0)
    return np.where(spans < sizes / 2, centre, 0).astype(dtype)


class HostRows:
    """A NumPy table, centred before it is narrowed to `dtype` so that it keeps its digits."""

    def __init__(self, rows: np.ndarray, weights: Array | None, dtype: np.dtype) -> None:
        self.rows, self.weights, self.dtype = rows, weights, dtype
        self.is_large = rows.size * dtype.itemsize > _RESIDENT_BYTES
        self.offsets = np.zeros(rows.shape[1], dtype)
        if not np.can_cast(rows.dtype, dtype):
            self.offsets = _offsets(rows, weights, dtype)

    def take(self, indices: Any) -> Array:
        """Those rows, centred, on the device."""
        rows = self.rows[indices if isinstance(indices, slice) else np.asarray(indices)]
        if self.offsets.any():
            return centred(rows, self.offsets, self.dtype)
        return jax.device_put(np.asarray(rows, self.dtype))

    def total(self, sums: Callable[..., Any], mixture: Mixture) -> Any:
        """`sums(mixture, rows, weights)`, added over blocks that go to the devices in turn."""
        devices, weights = jax.local_devices(), self.weights
        length = ceil_div(len(self.rows), ceil_div(self.rows.nbytes, _BLOCK_BYTES))
        total, waiting = None, []

        def add(part: Any) -> Any:
            part = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), part)
            return part if total is None else jax.tree.map(np.add, total, part)

        for index, start in enumerate(range(0, len(self.rows), length)):
            block = slice(start, start + length)
            inputs = mixture, self.take(block), None if weights is None else weights[block]
            waiting.append(sums(*jax.device_put(inputs, devices[index % len(devices)])))
            if len(waiting) > len(devices):  # few blocks are in flight at once
                total = add(waiting.pop(0))
        for part in waiting:
            total = add(part)
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), total)
