"""Linear algebra that the client and the server share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.tiles import on_cpu

Linear = Callable[[Array], Array]

_MAX_REFINEMENTS = 30


def over_batch(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """`jax.vmap` over each of the first `axes` axes."""
    for _ in range(axes):
        function = jax.vmap(function)
    return function


def invert(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The inverse by LU. A CPU takes a batch in turn: batched LAPACK can deadlock jax 0.10.2."""
    inverse: Any = jnp.linalg.inv
    return (jax.custom_batching.sequential_vmap(inverse) if on_cpu() else inverse)(matrix)


def refine(
    times_matrix: Linear, times_inverse: Linear, rhs: Float[Array, "n m"]
) -> tuple[Float[Array, "n m"], Float[Array, " m"]]:
    """Solve by iterative refinement, until rounding stops each column from improving.

    A rounded inverse alone can err by ε·cond², where this errs by ε·cond. Also returns the
    relative size of each column's last correction, which estimates its error.
    """
    limits = jnp.finfo(rhs.dtype)

    def lengths(columns: Array) -> Array:
        # Dividing by the largest entry keeps the squares in range.
        peaks = jnp.maximum(jnp.abs(columns).max(axis=0), limits.tiny)
        return peaks * jnp.linalg.norm(columns / peaks[None], axis=0)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, previous, active, steps = state
        correction = jnp.where(active[None], times_inverse(residual), 0)
        solution = solution + correction
        moved = jnp.where(active, lengths(correction), previous)
        active &= (moved > limits.eps * lengths(solution)) & ((moved < previous / 2) | (steps < 2))
        return solution, rhs - times_matrix(solution), moved, active, steps + 1

    def unfinished(state: tuple[Array, ...]) -> Array:
        return state[3].any() & (state[4] < _MAX_REFINEMENTS)

    ones = jnp.ones(rhs.shape[1], rhs.dtype)
    start: tuple[Array, ...] = (jnp.zeros_like(rhs), rhs, ones, ones > 0, jnp.array(0))
    solution, _, moved, _, _ = lax.while_loop(unfinished, step, start)
    return solution, moved / jnp.maximum(lengths(solution), limits.tiny)
