"""The inverse of a low-rank update, from the inverses of its parts."""

from functools import partial

from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.linalg.dense import invert, minus_product
from splinterjax.schemes.matrix.messages import MatrixReply, MatrixSplinters
from splinterjax.schemes.matrix.numerics import refine


def woodbury(
    splinters: MatrixSplinters, reply: MatrixReply, u: Float[Array, "n k"], v: Float[Array, "k n"]
) -> Float[Array, "n n"]:
    """(Z₁ + U·Z₂·V)⁻¹ = Z₁⁻¹ − Z₁⁻¹U (Z₂⁻¹ + V·Z₁⁻¹U)⁻¹ V·Z₁⁻¹, in O(n²k), for one matrix."""
    # The identity is unstable unless Z₁⁻¹U has a small residual.
    solved, _ = refine(partial(matmul, splinters.large), partial(matmul, reply.large), u)
    capacitance = reply.small + matmul(v, solved)
    return minus_product(reply.large, solved, matmul(invert(capacitance), matmul(v, reply.large)))
