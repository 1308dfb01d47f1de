"""The messages of the matrix scheme, and the server that answers them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import float_type, matmul
from splinterjax.core.pytrees import pytree
from splinterjax.schemes.matrix.numerics import invert, over_batch

_MAX_NEWTON_STEPS = 4


@pytree
class MatrixSplinters:
    """Z₁ and Z₂. The private matrix is a secret combination of them."""

    large: Float[Array, "*batch n n"]
    small: Float[Array, "*batch k k"]


@pytree
class MatrixReply:
    """The inverse of each splinter, with its shape and type."""

    large: Float[Array, "*batch n n"]
    small: Float[Array, "*batch k k"]


@pytree
class InverterInfo:
    """Says that a server inverts matrices. A client needs to know nothing more of it."""


@pytree
class Inverter:
    """The server for `splint_matrix`, `inverse` and `solve`. It holds no data.

    >>> splinters, secret = sj.splint_matrix(sj.secret_key(), jnp.eye(3))
    >>> sj.respond(sj.secret_key(), sj.Inverter(), splinters).large.shape
    (3, 3)
    """

    @property
    def info(self) -> InverterInfo:
        """The public description."""
        return InverterInfo()

    def respond(self, key: Array, splinters: Any) -> MatrixReply:
        """Invert both splinters. Nothing here is random, so `key` is unused."""
        if not isinstance(splinters, MatrixSplinters):
            raise TypeError(f"An Inverter cannot answer {type(splinters).__name__}.")
        large, small = splinters.large, splinters.small
        square = all(z.ndim >= 2 and z.shape[-1] == z.shape[-2] > 0 for z in (large, small))
        if not (square and large.shape[:-2] == small.shape[:-2] and small.shape <= large.shape):
            raise ValueError(
                "`splinters` must have shapes (..., n, n) and (..., k, k) with 1 ≤ k ≤ n, "
                f"not {large.shape} and {small.shape}."
            )
        if not large.dtype == small.dtype == float_type(large):
            raise TypeError(
                "`splinters` must both be float32, or float64 where the server has "
                f"jax_enable_x64 on, not {large.dtype} and {small.dtype}."
            )
        return _answer(splinters)


@jax.jit
def _answer(splinters: MatrixSplinters) -> MatrixReply:
    def answer(one: MatrixSplinters) -> MatrixReply:
        return MatrixReply(_polished_inverse(one.large), invert(one.small))

    return over_batch(answer, splinters.large.ndim - 2)(lax.stop_gradient(splinters))


def _polished_inverse(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """LU, then Newton steps: usually one. LU's pivots grow with n on a rotated matrix."""
    n = len(matrix)
    start = invert(matrix)
    rounding = jnp.finfo(matrix.dtype).eps * jnp.linalg.norm(matrix) * jnp.linalg.norm(start) / n

    def step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        inverse, _, steps = state
        residual = jnp.eye(n, dtype=matrix.dtype) - matmul(matrix, inverse)
        left_over = jnp.sum(residual**2) / n  # a step squares the residual
        again = (rounding < left_over) & (left_over < 1) & (steps + 1 < _MAX_NEWTON_STEPS)
        return inverse + matmul(inverse, residual), again, steps + 1

    return lax.while_loop(lambda state: state[1], step, (start, jnp.array(True), 0))[0]
