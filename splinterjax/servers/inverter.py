"""The server that inverts matrix splinters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import float_type, matmul
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.linalg.dense import invert
from splinterjax.kernels.runtime.loops import iterate
from splinterjax.kernels.runtime.meshes import over_batch
from splinterjax.schemes.matrix.messages import InverterInfo, MatrixReply, MatrixSplinters

_MAX_NEWTON_STEPS = 4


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
        """The server's step: invert both splinters.

        Args:
            key: Unused, since nothing here is random.
            splinters: From `splint_matrix`.
        """
        self.info.reply_like(splinters)
        if splinters.large.dtype != float_type(splinters.large):
            raise TypeError("`splinters` may be float64 only where jax_enable_x64 is on.")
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

    return iterate(lambda state: state[1], step, (start, jnp.array(True), 0))[0]
