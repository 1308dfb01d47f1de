"""What EM learns of each column from a sample of the rows, in that column's own units."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.core.checks import is_concrete
from splinterjax.core.numerics import ceil_div, median_row
from splinterjax.kernels.gaussian.sampling import choose_components
from splinterjax.kernels.linalg.sorting import positive_median, sort_rows
from splinterjax.kernels.runtime.meshes import replicated

COLUMN_ROWS = 2**10
LEAST_DEVIATION = 4  # in units of a mean's rounding error
_GAP_FLOOR = 1e-3  # the least deviation, in gaps between a column's values
_QUANTILES = 16


class ColumnError(ValueError):
    """A `column` that cannot be fitted. A caller that knows its name can restate the `cause`."""

    def __init__(self, column: int, cause: str) -> None:
        super().__init__(column, cause)
        self.column, self.cause = column, cause

    def __str__(self) -> str:
        return f"Column {self.column} of `data` {self.cause}"


class Columns(NamedTuple):
    """Each column's least deviation and quantiles, after its `offsets` were taken out."""

    offsets: Float[Array, " dim"]
    floors: Float[Array, " dim"]
    quantiles: Float[Array, "dim quantiles"]


@np.errstate(all="ignore")
def offsets_of(rows: np.ndarray, weights: Array | None, dtype: np.dtype) -> np.ndarray:
    """What to take out of each column of host rows, so that `dtype` keeps its digits."""
    if np.can_cast(rows.dtype, dtype):
        return np.zeros(rows.shape[1], dtype)
    present = np.flatnonzero(weights) if weights is not None and is_concrete(weights) else None
    step = ceil_div(len(rows if present is None else present), COLUMN_ROWS)
    sample = np.nan_to_num(rows[::step] if present is None else rows[present[::step]]).astype(float)
    centre = median_row(sample)
    deviations, sizes = (sample - centre).std(axis=0), np.abs(centre)
    # Values that differ only by their own rounding are a constant column, and so are no fault.
    varies = deviations > 2**12 * np.finfo(float).eps * sizes
    varies &= (sample != sample.astype(dtype)).any(axis=0)
    if (bad := varies & (deviations < LEAST_DEVIATION * np.finfo(dtype).eps * sizes)).any():
        raise ColumnError(
            int(bad.argmax()),
            f"varies too little beside its size for a mixture in {dtype}. "
            "Subtract its mean, or turn on jax_enable_x64.",
        )
    # Only a true offset is removed: values near zero would lose digits to any other.
    spans = np.ptp(np.quantile(sample, [0.01, 0.99], axis=0), axis=0)
    return np.where(spans < sizes / 2, centre, 0).astype(dtype)


def sample_rows(count: int, weights: Array | None, size: int) -> tuple[Array | np.ndarray, Array]:
    """The indices of at most `size` rows that stand for all `count`, and their weights."""
    weights = None if weights is None else replicated(weights)
    if count <= size:
        return np.arange(count), jnp.ones(count) if weights is None else weights
    # Multiples of the golden ratio are evenly spread, and fall in step with no period of the data.
    spots = np.sort(np.arange(1, size + 1) * (math.sqrt(5) - 1) / 2 % 1)
    if weights is None:
        return (spots * count).astype(int), jnp.ones(size)
    indices = choose_components(weights, jnp.asarray(spots, weights.dtype))
    return indices, (weights[indices] > 0).astype(weights.dtype)


@jax.jit
def describe(rows: Array, weights: Array, offsets: Array) -> Columns:
    """The columns of the rows that have positive weight.

    A floor is a share of the median gap between distinct values. A constant column needs none, as
    rounding gives it a deviation. A column of zeros takes the least of those that vary.
    """
    ordered = sort_rows(jnp.where(weights[None] > 0, rows.T, jnp.inf))
    gaps = positive_median(jnp.diff(ordered, prepend=ordered[:, :1]))
    for_zeros = jnp.where(jnp.isfinite(gaps.min()), gaps.min(), 1)
    if_constant = jnp.where(ordered[:, 0] + offsets == 0, for_zeros, 0)
    floors = _GAP_FLOOR * jnp.where(jnp.isfinite(gaps), gaps, if_constant)
    places = jnp.arange(_QUANTILES + 1) * (jnp.sum(weights > 0) - 1) // _QUANTILES
    return Columns(offsets, floors, ordered[:, places])


def without_units(rows: Float[Array, "n dim"], columns: Columns) -> Float[Array, "n dim"]:
    """Each column over the length that its values cover, with its outer tails drawn in.

    That length leaves out the empty space between clusters, which a deviation would count.
    """
    steps = jnp.diff(columns.quantiles)
    lengths = positive_median(steps) * jnp.sum(steps > 0, axis=1, dtype=steps.dtype).clip(1)
    low, middle, high = (columns.quantiles[None, :, j] for j in (1, _QUANTILES // 2, -2))
    body = rows.clip(low, high)
    return (body - middle) / lengths[None] + jnp.arcsinh((rows - body) / lengths[None])
