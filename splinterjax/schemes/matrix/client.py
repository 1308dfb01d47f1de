"""The client's two steps for a matrix: splint it, then check and reassemble the reply."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_floats, as_real, matmul
from splinterjax.core.checks import raise_if, require_known_shape
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.linalg.dense import invert, minus_product, nan_unless
from splinterjax.kernels.runtime.loops import vary_together
from splinterjax.kernels.runtime.meshes import over_batch
from splinterjax.keys import require_secret_key
from splinterjax.schemes.matrix.masks import Masks, mask
from splinterjax.schemes.matrix.messages import MatrixReply, MatrixSplinters
from splinterjax.schemes.matrix.rotations import rotate
from splinterjax.schemes.matrix.scaling import Scaling
from splinterjax.schemes.matrix.verification import Operator, refine, verify
from splinterjax.schemes.messages import ContentError
from splinterjax.schemes.protocol import Secret


@pytree
class MatrixSecret(Secret):
    """The matrix, its masks, and the splinters that the reply must answer."""

    matrix: Float[Array, "*batch n n"]
    masks: Masks
    splinters: MatrixSplinters

    def unsplint(self, reply: MatrixReply) -> Float[Array, "*batch n n"]:
        """The inverse. It raises, or is NaN under `jit`, unless it passes the check."""
        require_reply(self.splinters, reply)
        inverse, refused = _inverses(self, reply)
        _raise_if_refused(refused, inverse)
        return inverse

    def solve(self, reply: MatrixReply, rhs: ArrayLike) -> Array:
        """Like `unsplint(reply) @ rhs`, but more accurate, and without rotating the inverse."""
        require_reply(self.splinters, reply)
        sides = require_sides(rhs, self.matrix.shape, self.matrix.dtype)
        solution, refused = _solutions(self, reply, sides[:, None] if sides.ndim == 1 else sides)
        _raise_if_refused(refused, solution)
        return solution[..., 0] if sides.ndim == 1 else solution


def splint_matrix(key: Array, matrix: ArrayLike) -> tuple[MatrixSplinters, MatrixSecret]:
    """Split matrices into splinters for an `Inverter` and a secret to keep.

    The splinters are Z₁ = P·R·M·C·Q − U·Z₂·V and a small Z₂, for secret rotations P and Q. R and
    C scale the rows and columns. The splinters show n and the singular values of R·M·C. Use this
    to carry the messages yourself; `inverse` and `solve` take all three steps.

    Args:
        key: From `sj.secret_key()`.
        matrix: Real matrices of shape (..., n, n).

    Returns:
        The splinters to send, and the secret that `unsplint` needs.

    Raises:
        ValueError: If a matrix is not square, or holds NaN or infinity.

    >>> splinters, secret = sj.splint_matrix(sj.secret_key(), [[2.0, 1.0], [1.0, 1.0]])
    >>> reply = sj.respond(sj.secret_key(), sj.Inverter(), splinters)
    >>> sj.unsplint(secret, reply).round(2).tolist()
    [[1.0, -1.0], [-1.0, 2.0]]
    """
    key = require_secret_key(key)
    matrices = as_floats(matrix, "matrix")
    require_square(matrices.shape)
    require_known_shape(matrices, "matrix")
    splinters, masks, not_finite = mask(key, lax.stop_gradient(matrices))
    raise_if(not_finite, f"{_subject(not_finite)} holds NaN or infinity.")
    return splinters, MatrixSecret(matrices, masks, splinters)


def require_square(shape: tuple[int, ...]) -> None:
    """Check the shape of the argument `matrix`."""
    if len(shape) < 2 or not shape[-1] == shape[-2] > 0:
        raise ValueError(f"`matrix` must be square, of shape (..., n, n) with n ≥ 1, not {shape}.")


def require_sides(rhs: ArrayLike, shape: tuple[int, ...], dtype: Any) -> Array:
    """The argument `rhs` as `dtype`, checked against matrices of `shape`."""
    sides, n = jnp.asarray(as_real(rhs, "rhs"), dtype), shape[-1]
    batches = zip(reversed(shape[:-2]), reversed(sides.shape[:-2]), strict=False)
    if sides.shape[-2:][:1] != (n,) or not all(a == b or 1 in (a, b) for a, b in batches):
        raise ValueError(
            f"`rhs` must have shape ({n},) or (..., {n}, m), with leading axes that broadcast "
            f"against {shape[:-2]}, not {sides.shape}. For a batch of vectors, pass rhs[..., None]."
        )
    raise_if(~jnp.isfinite(sides).all(), "`rhs` holds NaN or infinity.")
    return sides


def require_reply(splinters: MatrixSplinters, reply: Any) -> None:
    """Check that `reply` has the splinters' shapes and type."""
    if not isinstance(reply, MatrixReply):
        raise TypeError(f"`reply` must answer these splinters, not be {type(reply).__name__}.")
    sent, got = (
        " and ".join(f"{z.dtype}{list(z.shape)}" for z in (message.large, message.small))
        for message in (splinters, reply)
    )
    if sent != got:
        raise ValueError(f"`reply` is wrong: it holds {got}, but the splinters are {sent}.")


def woodbury(
    splinters: MatrixSplinters, reply: MatrixReply, u: Float[Array, "n k"], v: Float[Array, "k n"]
) -> Float[Array, "n n"]:
    """(Z₁ + U·Z₂·V)⁻¹ = Z₁⁻¹ − Z₁⁻¹U (Z₂⁻¹ + V·Z₁⁻¹U)⁻¹ V·Z₁⁻¹, in O(n²k), for one matrix."""
    # The identity is unstable unless Z₁⁻¹U has a small residual.
    solved, _ = refine(partial(matmul, splinters.large), partial(matmul, reply.large), u)
    capacitance = reply.small + matmul(v, solved)
    return minus_product(reply.large, solved, matmul(invert(capacitance), matmul(v, reply.large)))


def _subject(flags: Array) -> str:
    return "Matrix {index}" if flags.ndim else "The matrix"


def _raise_if_refused(refused: Array, result: Array) -> None:
    wider = ", or use float64" if result.dtype == jnp.float32 else ""
    try:
        raise_if(
            refused,
            f"{_subject(refused)} is singular to {result.dtype} precision, or the server's reply "
            "is wrong: the result failed its check. If the server is sound, regularise the "
            f"matrix{wider}.",
        )
    except ValueError as error:
        raise ContentError(*error.args) from None


@jax.jit
def _inverses(secret: MatrixSecret, reply: MatrixReply) -> tuple[Array, Array]:
    def restore(secret: MatrixSecret, reply: MatrixReply) -> tuple[Array, Array]:
        masks, scaling = secret.masks, secret.masks.scaling
        rotated = woodbury(secret.splinters, reply, masks.u, masks.v)
        inverse = scaling.transpose()(rotate(masks.q, rotated, masks.p))
        passed, _ = verify(
            Operator.of(secret.matrix).scaled(scaling.rows, scaling.columns),
            Operator.of(inverse).scaled(1 / scaling.columns, 1 / scaling.rows),
            masks.probes,
        )
        return nan_unless(passed, inverse), ~passed

    inverses, refused = over_batch(restore, secret.matrix.ndim - 2)(
        *lax.stop_gradient((secret, reply))
    )
    return _as_inverse_of(secret.matrix, inverses), refused


@jax.custom_jvp
def _as_inverse_of(matrix: Array, inverse: Array) -> Array:
    """`inverse`, with the derivative of a matrix inverse."""
    return inverse


@_as_inverse_of.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = _as_inverse_of(*primals)
    return inverse, -matmul(inverse, matmul(tangents[0], inverse))


@jax.jit
def _solutions(secret: MatrixSecret, reply: MatrixReply, rhs: Array) -> tuple[Array, Array]:
    *batch, n, _ = secret.matrix.shape
    full = jnp.broadcast_shapes(tuple(batch), rhs.shape[:-2])
    # Right-hand sides that share a matrix become more columns of one system.
    shared = [axis for axis, size in enumerate([1] * (len(full) - len(batch)) + batch) if size == 1]
    last = range(-len(shared), 0)
    moved = jnp.moveaxis(jnp.broadcast_to(rhs, (*full, *rhs.shape[-2:])), shared, last)
    columns = moved.reshape(*batch, n, math.prod(moved.shape[-len(shared) - 1 :]))
    solutions, refused = over_batch(_solve_one, len(batch))(secret, reply, columns)
    return jnp.moveaxis(solutions.reshape(moved.shape), last, shared), refused


def _solve_one(secret: MatrixSecret, reply: MatrixReply, rhs: Array) -> tuple[Array, Array]:
    secret, reply, rhs = vary_together((secret, reply, rhs))
    fixed, reply = lax.stop_gradient((secret, reply))
    masks, scaling = fixed.masks, fixed.masks.scaling
    matrix = Operator.of(fixed.matrix).scaled(scaling.rows, scaling.columns)
    rotated = Operator.of(woodbury(fixed.splinters, reply, masks.u, masks.v))
    p_transposed, q_transposed = masks.p.transpose(), masks.q.transpose()
    inverse = Operator(
        lambda x: masks.q @ rotated.times(masks.p @ x),
        lambda x: p_transposed @ rotated.transposed_times(q_transposed @ x),
    )
    passed, allowance = verify(matrix, inverse, masks.probes)

    def solver(matrix: Operator, inverse: Operator, scaling: Scaling, _: Any, rhs: Array) -> Array:
        solution, error = refine(matrix.times, inverse.times, scaling.rows[:, None] * rhs)
        accepted = passed & (error <= allowance)
        return jnp.where(accepted[None], scaling.columns[:, None] * solution, jnp.nan)

    solution = lax.custom_linear_solve(
        partial(matmul, secret.matrix),
        rhs,
        partial(solver, matrix, inverse, scaling),
        partial(solver, matrix.transpose(), inverse.transpose(), scaling.transpose()),
    )
    return solution, ~(passed & jnp.isfinite(solution).all())
