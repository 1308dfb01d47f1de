"""Scaling a matrix's rows and columns before it is rotated.

A rotation mixes all the entries, so those of small rows and columns would drown in the rounding
of the large ones.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.pytrees import pytree, select
from splinterjax.kernels.linalg.dense import thin_product, transposed_product
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.loops import iterate

# Leaving the rows and columns as they are may multiply an entry's error by this much.
_MOST_SPREAD = 32
# Squared norms count as equal within this of 1, in logs. A tighter balance would stretch the
# scales of a triangular matrix, which can never be balanced exactly.
_TOLERANCE = 0.3
_MOST_STEPS = 100


@pytree
class Scaling:
    """Two diagonal matrices R and C. The inverse of M is C·(R·M·C)⁻¹·R."""

    rows: Float[Array, "*batch n"]
    columns: Float[Array, "*batch n"]

    def __call__(self, matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
        """R·M·C."""
        return matrix * self.rows[:, None] * self.columns[None]

    def transpose(self) -> "Scaling":
        """C and R: the scaling of Mᵀ, which also turns (R·M·C)⁻¹ into M⁻¹."""
        return Scaling(self.columns, self.rows)

    def log_spread(self) -> Float[Array, ""]:
        """The log of the largest factor that an entry gets, over the smallest."""
        return jnp.ptp(jnp.log(self.rows)) + jnp.ptp(jnp.log(self.columns))


def scaling_for(matrix: Float[Array, "n n"]) -> Scaling:
    """Factors that give the singular values a mean square of 1, or NaN unless `matrix` is finite.

    They are all equal, unless rows or columns differ enough in size to spoil the result.
    """
    peaks = Scaling(jnp.abs(matrix).max(axis=1), jnp.abs(matrix).max(axis=0))
    tiny = jnp.finfo(matrix.dtype).tiny
    equal = jnp.full(len(matrix), lax.rsqrt(jnp.maximum(peaks.rows.max(), tiny)))
    even = Scaling(equal, equal)
    balanced = loops.cond(_is_uneven(peaks), lambda: _balance(matrix, peaks), lambda: even)
    chosen = select(_is_uneven(balanced), balanced, even)
    # Rounding this to a power of two would leave part of the matrix's scale in the splinters.
    share = jnp.maximum(jnp.sum(chosen(matrix) ** 2) / len(matrix), tiny) ** -0.25
    share = jnp.where(share > 0, share, jnp.nan)
    return Scaling(chosen.rows * share, chosen.columns * share)


def _is_uneven(scaling: Scaling) -> Array:
    """False too for a zero row or column, which no scaling would save."""
    return jnp.isfinite(spread := scaling.log_spread()) & (spread > math.log(_MOST_SPREAD))


def _balance(matrix: Array, peaks: Scaling) -> Scaling:
    """Ruiz's iteration towards rows and columns of norm 1.

    It starts three times over, blaming the sizes on both sides, on the rows and on the columns,
    and takes the first to finish. A sparse matrix has many balanced forms, and the nearest one
    best keeps the accuracy of its inverse's small entries. A symmetric matrix stays symmetric.
    """
    first = Scaling(lax.rsqrt(peaks.rows), lax.rsqrt(peaks.columns))
    squares = first(matrix) ** 2
    is_symmetric = jnp.allclose(peaks.rows, peaks.columns, atol=0)
    blame = jnp.where(is_symmetric, 0, jnp.array([[0, 1, -1]], matrix.dtype))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, columns, logs, _, steps = state
        rows, columns = rows * jnp.exp(-logs[0] / 2), columns * jnp.exp(-logs[1] / 2)
        norms = rows * thin_product(squares, columns), columns * transposed_product(squares, rows)
        logs = jnp.log(jnp.maximum(jnp.stack(norms), jnp.finfo(matrix.dtype).tiny))
        imbalance = jnp.nan_to_num(jnp.abs(logs), nan=jnp.inf).max(axis=(0, 1))
        return rows, columns, logs, imbalance, steps + 1

    def unfinished(state: tuple[Array, ...]) -> Array:
        return (state[3].min() > _TOLERANCE) & (state[4] < _MOST_STEPS)

    # `rows` and `columns` hold the squares of further factors, with a column for each start.
    rows, columns = peaks.rows[:, None] ** -blame, peaks.columns[:, None] ** blame
    logs = jnp.zeros((2, *rows.shape), rows.dtype)
    start: tuple[Array, ...] = rows, columns, logs, jnp.ones(3, rows.dtype), jnp.array(0)
    rows, columns, _, imbalance, _ = iterate(unfinished, step, start)
    best = imbalance.argmin()
    return Scaling(first.rows * jnp.sqrt(rows[:, best]), first.columns * jnp.sqrt(columns[:, best]))
