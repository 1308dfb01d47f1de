"""Hiding a matrix M as Z₁ = P·M·Q/α − U·Z₂·V, beside a small random Z₂."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from splinterjax.core.arrays import matmul
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.tiles import materialise
from splinterjax.keys import bind_key
from splinterjax.schemes.matrix.messages import MatrixSplinters
from splinterjax.schemes.matrix.numerics import minus_product, over_batch
from splinterjax.schemes.matrix.rotations import Rotation, normals_needed, rotate, rotation_from
from splinterjax.schemes.matrix.verification import PROBES, probes_from

# Change it with any change to how draws become masks, or a reused key would give related masks.
_LABEL = "matrix masks 2"
_RANK = 4
# The rotations do the hiding, so the low-rank term is kept small.
_LOW_RANK_NORM = 0.01


@pytree
class Masks:
    """P, Q, U, V and α, and the probes that will check the reply."""

    p: Rotation
    q: Rotation
    u: Float[Array, "*batch n k"]
    v: Float[Array, "*batch k n"]
    scale: Float[Array, "*batch"]
    probes: Float[Array, "*batch n _"]


@jax.jit
def mask(
    key: Array, matrices: Float[Array, "*batch n n"]
) -> tuple[MatrixSplinters, Masks, Bool[Array, "*batch"]]:
    """Hide each matrix under its own masks, and flag those that are not finite."""
    *batch, n, _ = matrices.shape
    shape = (*batch, sum(_draw_sizes(n)))
    normals = jax.random.normal(bind_key(key, _LABEL, matrices), shape, matrices.dtype)
    return over_batch(_mask_one, len(batch))(matrices, normals)


def _draw_sizes(n: int) -> list[int]:
    k = min(n, _RANK)
    return [2 * normals_needed(n), n * k, k * n, k * k, n * PROBES]


def _mask_one(matrix: Array, normals: Array) -> tuple[MatrixSplinters, Masks, Array]:
    n, k = len(matrix), min(len(matrix), _RANK)
    for_rotations, *factors, for_probes = jnp.split(normals, np.cumsum(_draw_sizes(n))[:-1])
    pair = jax.vmap(rotation_from, (0, None))(for_rotations.reshape(2, -1), n)
    p, q = (jax.tree.map(lambda leaf, side=side: leaf[side], pair) for side in range(2))
    directions, v, noise = (factor / jnp.linalg.norm(factor) for factor in factors)
    directions, v = _LOW_RANK_NORM * directions.reshape(n, k), v.reshape(k, n)
    # Singular values between 1/3 and 1.
    small = (2 * jnp.eye(k, dtype=matrix.dtype) + noise.reshape(k, k)) / 3

    scale = _rms_singular_value(matrix)
    rotated = rotate(p, jnp.where(jnp.isfinite(scale) & (scale > 0), matrix / scale, 0), q)
    # With U drawn through the matrix, Z₁ = rotated·(I − directions·Z₂·V) is conditioned like M.
    # An independent U makes it far worse for some keys, once 1/cond(M) is below the term's norm.
    u = materialise(matmul(rotated, directions))  # or XLA would transpose the product, and slow it
    large = minus_product(rotated, u, matmul(small, v))
    masks = Masks(p, q, u, v, scale, probes_from(for_probes.reshape(n, PROBES)))
    return MatrixSplinters(large, small), masks, ~jnp.isfinite(scale)


def _rms_singular_value(matrix: Array) -> Array:
    """α, unrounded: a power of two would leave part of the scale in Z₁."""
    peak = jnp.maximum(jnp.abs(matrix).max(), jnp.finfo(matrix.dtype).tiny)
    return peak * jnp.sqrt(jnp.sum((matrix / peak) ** 2) / len(matrix))
