"""Linear algebra that the client and the server share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.devices import on_cpu

Linear = Callable[[Array], Array]

_MAX_REFINEMENTS = 30
_MAX_FUSED_RANK = 4


def over_batch(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """`jax.vmap` over each of the first `axes` axes."""
    for _ in range(axes):
        function = jax.vmap(function)
    return function


def invert(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The inverse by LU. A CPU takes a batch in turn: batched LAPACK can deadlock jax 0.10.2."""
    inverse: Any = jnp.linalg.inv
    return (jax.custom_batching.sequential_vmap(inverse) if on_cpu() else inverse)(matrix)


def minus_product(
    matrix: Float[Array, "n n"], left: Float[Array, "n k"], right: Float[Array, "k n"]
) -> Float[Array, "n n"]:
    """`matrix - left @ right`. For small k it is one pass, with no n×n product in memory."""
    if len(right) > _MAX_FUSED_RANK:
        return matrix - matmul(left, right)
    return matrix - sum(jnp.outer(column, row) for column, row in zip(left.T, right, strict=True))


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
    solution, moved, _, _ = lax.while_loop(unfinished, step, start)
    return solution * peaks, moved / jnp.maximum(lengths(solution), limits.tiny)
