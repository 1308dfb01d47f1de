"""The penalty that makes rows independent of their class labels, in time linear in the rows.

Along one direction, the squared distance covariance of rows and classes is proportional to
Σ_c π_c² ∫ (F_c − F)², for class shares π and distribution functions F. Its mean over directions
is the multivariate statistic. The penalty has π_c for π_c², so that rare classes move as fast as
common ones. It bounds the distance covariance, and is proportional to it for two classes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from splinterjax.core.arrays import as_host_array, matmul
from splinterjax.core.checks import is_concrete
from splinterjax.kernels.linalg.covariances import factor_and_whitener
from splinterjax.kernels.runtime import loops

_BINS = 256
_WIDTH = 0.04  # of a bin, in deviations
# Well below the null, since one direction, or a stretched Z_b, can show more than the mean.
_GOAL = 0.4
_MAX_STEPS = 1000


class Classes(NamedTuple):
    """Each row's class as an index, and each class's share of the rows."""

    codes: Int[Any, " rows"]
    shares: Float[Any, " classes"]


def as_classes(labels: Any, rows: int) -> Classes:
    """Number the distinct values of `labels`, which may be numbers or text."""
    if not is_concrete(labels):
        raise TypeError("`labels` fix the number of classes; close over them under jit.")
    labels = as_host_array(labels, "labels")
    if labels.shape != (rows,):
        raise ValueError(f"`labels` must have shape ({rows},), one a row, not {labels.shape}.")
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if not 2 <= len(counts) <= rows / 2:
        raise ValueError(
            f"`labels` must name at least two classes, of two rows or more on average, but "
            f"{rows} rows have {len(counts)} distinct labels. Put a continuous label into bins."
        )
    return Classes(codes.astype(np.int32), counts / rows)


def less_mean(columns: Array) -> Array:
    """Rows that are stored by column, less their mean."""
    return columns - columns.mean(axis=-1, keepdims=True)


def sample_covariance(columns: Array) -> Array:
    """The covariance of rows that are stored by column."""
    offsets = less_mean(columns)
    return matmul(offsets, offsets.mT) / (columns.shape[-1] - 1)


def whiten(columns: Float[Array, "dim rows"]) -> Float[Array, "dim rows"]:
    """The rows, moved and stretched to have mean 0 and covariance I."""
    return matmul(factor_and_whitener(sample_covariance(columns))[1], less_mean(columns))


def _directions(key: Array, dim: int, dtype: Any) -> Float[Array, "dim dim"]:
    """Random rows that are nearly orthonormal."""
    normals = jax.random.normal(key, (dim, dim), dtype)
    gram = matmul(normals, normals.T) + 1e-4 * dim * jnp.eye(dim, dtype=dtype)
    return matmul(factor_and_whitener(gram)[1], normals)


def _newton_step(columns: Array, classes: Classes, directions: Array) -> tuple[Array, Array]:
    """The rows after a step along each direction, and the penalty over its null mean before it."""
    (dim, rows), count = columns.shape, len(classes.shares)
    places = (matmul(directions, columns) + _BINS * _WIDTH / 2) / _WIDTH
    tables = jnp.arange(dim)[:, None] * count + classes.codes[None]
    cells = tables * _BINS + places.clip(0, _BINS - 1).astype(jnp.int32)
    counts = jnp.zeros(dim * count * _BINS, jnp.int32).at[cells].add(1)
    masses = counts.reshape(dim, count, _BINS).astype(columns.dtype) / rows
    shares = classes.shares.astype(columns.dtype)[None, :, None]
    own, pooled = masses / shares, masses.sum(axis=1, keepdims=True)
    own_below, below = (mass.cumsum(axis=2) - mass / 2 for mass in (own, pooled))
    # A row's gradient is its class's gap, and the curvature is the density. The rest is damping.
    gaps = own_below - below
    moves = gaps / ((own + pooled) / (2 * _WIDTH) + jnp.abs(gaps) + 0.01)
    null_mean = (count - 1) / rows * jnp.sum(below * (1 - below))
    moved = columns + matmul(directions.T, moves.reshape(-1)[cells])
    return moved, jnp.sum(shares * gaps**2) / null_mean


def hide_labels(
    key: Array, columns: Float[Array, "dim rows"], classes: Classes
) -> tuple[Float[Array, "dim rows"], Array]:
    """Lower the penalty for whitened rows, which stay so. Also returns it, over its null mean."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        columns, level, steps = carry
        directions = _directions(jax.random.fold_in(key, steps), len(columns), columns.dtype)
        moved, penalty = _newton_step(columns, classes, directions)
        # One set of directions is a noisy measure, so recent ones are averaged.
        return whiten(moved), 0.8 * level + 0.2 * penalty, steps + 1

    def still_shows(carry: tuple[Array, Array, Array]) -> Array:
        _, level, steps = carry
        return (level > _GOAL) & (steps < _MAX_STEPS)

    start = columns, jnp.array(2, columns.dtype), jnp.array(0)
    return loops.while_loop(still_shows, step, start)[:2]
