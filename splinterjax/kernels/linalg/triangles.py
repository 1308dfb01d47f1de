"""Operations on many lower triangular factors. They can be differentiated."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.kernels.linalg.covariances import product
from splinterjax.kernels.linalg.decompositions import inverse_by_library
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.dispatch import either


def _by_substitution(factors: Float[Array, "*batch p p"]) -> Float[Array, "*batch p p"]:
    dim = factors.shape[-1]
    flat = factors.reshape(-1, dim, dim)
    pivots = jnp.diagonal(flat, axis1=1, axis2=2)
    columns = jnp.tril(flat, -1).transpose(2, 1, 0) / pivots.T[:, None]

    def eliminate(table: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        index, column = step
        return table - column[:, None] * table[index][None], None

    identity = jnp.broadcast_to(jnp.eye(dim, dtype=factors.dtype)[:, :, None], columns.shape)
    table, _ = loops.scan(eliminate, identity, (jnp.arange(dim), columns))
    return (jnp.moveaxis(table, 2, 0) / pivots[:, :, None]).reshape(factors.shape)


@jax.custom_jvp
def invert_lower(factors: Float[Array, "*batch p p"]) -> Float[Array, "*batch p p"]:
    """Each inverse. Entries above the diagonal are not read."""
    return either(_by_substitution, inverse_by_library, factors)


@invert_lower.defjvp
def _invert_lower_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = invert_lower(*primals)
    return inverse, -product(product(inverse, jnp.tril(tangents[0])), inverse)


def lower_factor(roots: Float[Array, "k m p"]) -> Float[Array, "k m m"]:
    """The Cholesky factor of each A·Aᵀ, by modified Gram-Schmidt, which does not form it."""

    def project(rest: Array, index: Array) -> tuple[Array, Array]:
        unit = rest[:, index] / jnp.linalg.norm(rest[:, index], axis=1, keepdims=True)
        column = jnp.sum(rest * unit[:, None], axis=2)
        return rest - column[:, :, None] * unit[:, None], column

    _, columns = loops.scan(project, roots, jnp.arange(roots.shape[1]))
    return jnp.tril(jnp.moveaxis(columns, 0, 2))
