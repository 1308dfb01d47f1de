"""The inverse of §2.8: M = α₁·Z₁ + U·Z₂·V, with no rotations. Z₁ shows M."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.numpy.linalg import norm
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_floats, matmul
from splinterjax.core.checks import raise_if, require_count
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.runtime.meshes import over_batch
from splinterjax.keys import bind_key, require_secret_key
from splinterjax.published.vectors import draw_coefficients
from splinterjax.schemes.matrix import MatrixReply, MatrixSplinters, woodbury
from splinterjax.schemes.matrix.client import require_reply, require_square
from splinterjax.schemes.matrix.verification import PROBES, probes_from
from splinterjax.schemes.protocol import Secret

_MAX_ERROR = 0.01


@pytree
class WoodburySecret(Secret):
    """α₁, U and V, and the matrix and probes that check the reply."""

    alpha: Float[Array, "*batch"]
    u: Float[Array, "*batch n k"]
    v: Float[Array, "*batch k n"]
    splinters: MatrixSplinters
    matrix: Float[Array, "*batch n n"]
    probes: Float[Array, "*batch n _"]

    def unsplint(self, reply: MatrixReply) -> Float[Array, "*batch n n"]:
        """The inverse. It raises, or is NaN under `jit`, unless it is right to about 1%."""
        require_reply(self.splinters, reply)
        inverse, refused = _inverses(self, reply)
        raise_if(
            refused,
            "The inverse failed its check: the matrix is nearly singular, the reply is wrong, or "
            "the mask cost too many digits. Lower `deviation`, or use float64.",
        )
        return inverse


@jax.jit
def _inverses(secret: WoodburySecret, reply: MatrixReply) -> tuple[Array, Array]:
    def restore(secret: WoodburySecret, reply: MatrixReply) -> tuple[Array, Array]:
        alpha, probes = secret.alpha, secret.probes
        inverse = woodbury(secret.splinters, reply, secret.u / alpha, secret.v) / alpha
        # The default's check allows for M's conditioning alone. Here the mask costs digits too.
        residual = matmul(secret.matrix, matmul(inverse, probes)) - probes
        error = matmul(inverse, residual)
        passed = norm(error) <= _MAX_ERROR * norm(inverse)
        # An inverse that drops a direction shows no error, but leaves that direction twice over.
        passed &= norm(matmul(secret.matrix, error) - residual) <= 0.25
        return jnp.where(passed, inverse, jnp.nan), ~passed

    return over_batch(restore, secret.alpha.ndim)(secret, reply)


@jax.jit(static_argnames=("k", "bits"))
def _splint(
    key: Array, matrices: Array, deviation: Array, dense: Array, k: int, bits: int
) -> tuple:
    def one(matrix: Array, normals: Array, alphas: Array) -> WoodburySecret:
        small, sides, probes = normals[:k, :k], normals[k:, : 2 * k], normals[k:, 2 * k :]
        corners = jnp.tile(jnp.eye(n, k, dtype=matrix.dtype), 2)
        u, v = jnp.split(jnp.where(dense, sides * k**-0.5, corners), 2, axis=1)
        u, v = alphas[1] * u, alphas[2] * v.T
        small = small * deviation * jnp.sqrt(jnp.mean(matrix**2))
        splinters = MatrixSplinters((matrix - matmul(u, matmul(small, v))) / alphas[0], small)
        return WoodburySecret(alphas[0], u, v, splinters, matrix, probes_from(probes))

    (*batch, n, _), dtype = matrices.shape, matrices.dtype
    bound = bind_key(key, f"published inverse {k} {bits}", matrices, deviation, dense)
    for_normals, for_coefficients = jax.random.split(bound)
    normals = jax.random.normal(for_normals, (*batch, k + n, 2 * k + PROBES), dtype)
    alphas = draw_coefficients(for_coefficients, (*batch, 3), bits, dtype)
    secret = over_batch(one, len(batch))(matrices, normals, alphas)
    return secret, ~jnp.isfinite(secret.splinters.large).all()


def splint_matrix(
    key: Array,
    matrix: ArrayLike,
    rank: int | None = None,
    *,
    dense: bool = False,
    deviation: float = 1.0,
    bits: int = 32,
) -> tuple[MatrixSplinters, WoodburySecret]:
    """Split a matrix M into Z₁ and Z₂ as §2.8 does, for an `Inverter` to answer. Z₁ shows M.

    Args:
        key: A secret key.
        matrix: M, or a batch, of shape (..., n, n).
        rank: The size of the Gaussian matrix Z₂. By default it is 16, or n if that is less.
        dense: Whether U and V are Gaussian. As printed, they are multiples of the identity's first
            columns, and so mask only one corner of M.
        deviation: That of Z₂'s entries, over M's root-mean-square entry.
        bits: The precision of the coefficients: 16, 32 or 64.

    Returns:
        The splinters to send, and the secret for `sj.unsplint`.

    >>> splinters, secret = splint_matrix(sj.secret_key(bytes(32)), [[2.0, 1.0], [1.0, 1.0]])
    >>> reply = sj.respond(sj.secret_key(), sj.Inverter(), splinters)
    >>> sj.unsplint(secret, reply).round(2).tolist()
    [[1.0, -1.0], [-1.0, 2.0]]
    """
    key, matrices = require_secret_key(key), lax.stop_gradient(as_floats(matrix, "matrix"))
    require_square(matrices.shape)
    n = matrices.shape[-1]
    k = min(16, n) if rank is None else require_count(rank, "rank")
    if k > n:
        raise ValueError(f"`rank` must be at most the matrix's size {n}, not {k}.")
    scale = jnp.asarray(deviation, matrices.dtype)
    raise_if(~(scale > 0), "`deviation` must be above zero.")
    secret, not_finite = _splint(key, matrices, scale, np.int32(bool(dense)), k, bits)
    raise_if(not_finite, "`matrix` holds NaN or infinity, or its mask overflows.")
    return secret.splinters, secret
