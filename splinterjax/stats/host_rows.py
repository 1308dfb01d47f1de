"""Rows that stay in host memory or in a mapped file, and visit the device in blocks."""

from typing import Any

import jax
import numpy as np
from jax import Array

from splinterjax.core.integers import ceil_div
from splinterjax.kernels.moments import Moments
from splinterjax.stats.mixture import Mixture
from splinterjax.stats.moments import moments

_RESIDENT_BYTES = 2**28
_BLOCK_BYTES = 2**24


class HostRows:
    """A NumPy table, centred before it is narrowed to `dtype` so that it keeps its digits."""

    def __init__(self, rows: np.ndarray, dtype: np.dtype) -> None:
        self.rows, self.dtype = rows, dtype
        self.is_large = rows.size * dtype.itemsize > _RESIDENT_BYTES
        self.centre = np.zeros(rows.shape[1], dtype)
        if not np.can_cast(rows.dtype, dtype):
            sample = np.nan_to_num(rows[:: ceil_div(len(rows), 1024)])
            low, centre, high = np.quantile(sample, [0.01, 0.5, 0.99], axis=0)
            # Only a true offset is removed: values near zero would lose digits to any other.
            self.centre = np.where(high - low < np.abs(centre) / 2, centre, 0).astype(dtype)

    def take(self, indices: Any) -> Array:
        """Those rows, centred, on the device."""
        rows = self.rows[indices if isinstance(indices, slice) else np.asarray(indices)]
        if self.centre.any():
            rows = np.subtract(rows, self.centre, out=np.empty(rows.shape, self.dtype))
        return jax.device_put(np.asarray(rows, self.dtype))

    def moments(self, mixture: Mixture, weights: Array | None) -> Moments:
        """One E-step. Blocks go to the local devices in turn, and few are in flight at once."""
        devices = jax.local_devices()
        length = ceil_div(len(self.rows), ceil_div(self.rows.nbytes, _BLOCK_BYTES))
        parts: list[Moments] = []
        for index, start in enumerate(range(0, len(self.rows), length)):
            block = slice(start, start + length)
            inputs = mixture, self.take(block), None if weights is None else weights[block]
            parts.append(moments(*jax.device_put(inputs, devices[index % len(devices)])))
            if len(parts) > len(devices):
                parts[-len(devices) - 1] = jax.device_get(parts[-len(devices) - 1])
        return jax.tree.map(
            lambda *leaves: np.sum(leaves, axis=0, dtype=np.float64).astype(self.dtype),
            *jax.device_get(parts),
        )
