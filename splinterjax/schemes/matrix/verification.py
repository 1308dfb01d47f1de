"""Checking a claimed inverse with secret random probes, and refining its solutions, in O(n²)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from splinterjax.kernels.linalg.dense import thin_product, transposed_product
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.loops import iterate

Linear = Callable[[Array], Array]

PROBES = 32
_MAX_ERROR = 0.1
_MAX_SQUARED_RESIDUAL = 0.25
_SAMPLING_MARGIN = 0.75
_MAX_REFINEMENTS = 30


class Operator(NamedTuple):
    """A matrix A, known by the products A·x and Aᵀ·x."""

    times: Linear
    transposed_times: Linear

    @classmethod
    def of(cls, matrix: Float[Array, "n n"]) -> "Operator":
        """A stored matrix."""
        return cls(partial(thin_product, matrix), partial(transposed_product, matrix))

    def transpose(self) -> "Operator":
        """Aᵀ."""
        return Operator(self.transposed_times, self.times)

    def scaled(self, rows: Float[Array, " n"], columns: Float[Array, " n"]) -> "Operator":
        """This matrix between two diagonal ones, with no copy made of it."""
        left, right = rows[:, None], columns[:, None]
        return Operator(
            lambda x: left * self.times(right * x),
            lambda x: right * self.transposed_times(left * x),
        )


def probes_from(normals: Float[Array, "n probes"]) -> Float[Array, "n _"]:
    """Columns S for which ‖A·S‖ estimates ‖A‖, in the Frobenius norm. Exact for small n."""
    n = len(normals)
    if n <= PROBES:
        return jnp.eye(n, dtype=normals.dtype)
    # Probes of one size would round alike against many equal entries, and those errors add up.
    return normals * PROBES**-0.5


def verify(
    matrix: Operator, inverse: Operator, probes: Float[Array, "n _"]
) -> tuple[Bool[Array, ""], Float[Array, ""]]:
    """Whether X is the inverse of M, and the allowance for relative error that it was held to.

    With R = MX − I, the error of X is exactly (XR − XR²)(I − R²)⁻¹. So R² must be small too:
    XR alone is zero for a pseudo-inverse that drops a direction, and R is then only 1/√n of I.
    """

    def power(columns: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        solved = inverse.times(columns)
        return matrix.times(solved) - columns, (columns, solved)

    _, (residuals, solved) = loops.scan(power, probes, length=3)
    squared_residual = jnp.linalg.norm(residuals[2])
    error = jnp.linalg.norm(solved[1] - solved[2]) / jnp.linalg.norm(solved[0])

    condition = _norm_at_least(matrix, matrix.times(probes)) * _norm_at_least(inverse, solved[0])
    allowance = jnp.maximum(10 * condition, 100) * jnp.finfo(probes.dtype).eps
    allowance = jnp.minimum(allowance, _MAX_ERROR)
    accurate = error <= _SAMPLING_MARGIN * allowance * (1 - squared_residual)
    return accurate & (squared_residual <= _MAX_SQUARED_RESIDUAL), allowance


def _norm_at_least(operator: Operator, images: Array) -> Array:
    """A lower bound on the spectral norm: one step of power iteration from A·S."""
    return jnp.linalg.norm(operator.transposed_times(images / jnp.linalg.norm(images)))


def refine(
    times_matrix: Linear, times_inverse: Linear, rhs: Float[Array, "n m"]
) -> tuple[Float[Array, "n m"], Float[Array, " m"]]:
    """Solve by iterative refinement, until rounding stops each column from improving.

    A rounded inverse alone can err by ε·cond², where this errs by ε·cond. Also returns the
    relative size of each column's last correction, which estimates its error.
    """
    limits = jnp.finfo(rhs.dtype)
    lengths = partial(jnp.linalg.norm, axis=0)
    # Scaling each column keeps its residuals and their squares in range.
    peaks = jnp.maximum(jnp.abs(rhs).max(axis=0, keepdims=True), limits.tiny)
    rhs = rhs / peaks

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, previous, active, steps = state
        correction = jnp.where(active[None], times_inverse(rhs - times_matrix(solution)), 0)
        solution = solution + correction
        moved = jnp.where(active, lengths(correction), previous)
        active &= (moved > limits.eps * lengths(solution)) & ((moved < previous / 2) | (steps < 2))
        return solution, moved, active, steps + 1

    def unfinished(state: tuple[Array, ...]) -> Array:
        return state[2].any() & (state[3] < _MAX_REFINEMENTS)

    rough = times_inverse(rhs)
    start: tuple[Array, ...] = (rough, lengths(rough), lengths(rough) > 0, jnp.array(1))
    solution, moved, _, _ = iterate(unfinished, step, start)
    return solution * peaks, moved / jnp.maximum(lengths(solution), limits.tiny)
