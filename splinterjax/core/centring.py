"""Taking an offset out of data, before float32 arithmetic loses the digits that follow it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.core.checks import is_concrete
from splinterjax.core.integers import ceil_div


def median_row(rows: Array | np.ndarray, sample: int = 1024) -> Any:
    """Each column's median over at most `sample` evenly spaced rows. It carries no gradient.

    NumPy rows give float64 on the host. NaN and infinity count as zero, so that one bad row does
    not spoil the others before an error can name it.
    """
    spaced = rows[:: ceil_div(len(rows), sample)]
    if isinstance(spaced, np.ndarray):
        return np.median(np.nan_to_num(spaced.astype(float), posinf=0, neginf=0), axis=0)
    return jnp.median(jnp.where(jnp.isfinite(spaced), jax.lax.stop_gradient(spaced), 0), axis=0)


def centred(rows: Array | np.ndarray, centre: Array | np.ndarray, dtype: Any) -> Array:
    """`rows - centre` on the device, as `dtype`. Neither is narrowed before the subtraction."""
    if isinstance(rows, np.ndarray) and is_concrete(centre):
        return jnp.asarray(np.subtract(rows, np.asarray(centre), out=np.empty(rows.shape, dtype)))
    high = centre.astype(dtype)
    return _subtract(jnp.asarray(rows, dtype), high, (centre - high).astype(dtype))


@jax.jit
def _subtract(rows: Array, high: Array, low: Array) -> Array:
    return rows - jnp.broadcast_to(high, rows.shape) - jnp.broadcast_to(low, rows.shape)
