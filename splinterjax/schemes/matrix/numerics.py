"""Linear algebra that the client and the server share."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.kernels.linalg.dense import iterate

Linear = Callable[[Array], Array]

_MAX_REFINEMENTS = 30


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
