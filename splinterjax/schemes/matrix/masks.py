"""Hiding a matrix M as Z₁ = P·R·M·C·Q − U·Z₂·V, beside a small random Z₂."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from splinterjax.core.arrays import matmul
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.linalg.dense import minus_product, thin_product
from splinterjax.kernels.runtime.meshes import over_batch
from splinterjax.keys import bind_key
from splinterjax.schemes.matrix.messages import MatrixSplinters
from splinterjax.schemes.matrix.rotations import Rotation, normals_needed, rotate, rotation_from
from splinterjax.schemes.matrix.scaling import Scaling, scaling_for
from splinterjax.schemes.matrix.verification import PROBES, probes_from

# Change it with any change to how draws become masks, or a reused key would give related masks.
_LABEL = "matrix masks 5"
_RANK = 4
# The rotations do the hiding, so the low-rank term is kept small.
_LOW_RANK_NORM = 0.01


@pytree
class Masks:
    """P, Q, U, V and the scaling R and C, and the probes that will check the reply."""

    p: Rotation
    q: Rotation
    u: Float[Array, "*batch n k"]
    v: Float[Array, "*batch k n"]
    scaling: Scaling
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

    scaling = scaling_for(matrix)
    is_finite = jnp.isfinite(scaling.rows).all()
    rotated = rotate(p, jnp.where(is_finite, scaling(matrix), 0), q)
    # With U drawn through the matrix, Z₁ = rotated·(I − directions·Z₂·V) is conditioned like M.
    # An independent U makes it far worse for some keys, once 1/cond(M) is below the term's norm.
    u = thin_product(rotated, directions)
    large = minus_product(rotated, u, matmul(small, v))
    masks = Masks(p, q, u, v, scaling, probes_from(for_probes.reshape(n, PROBES)))
    return MatrixSplinters(large, small), masks, ~is_finite
