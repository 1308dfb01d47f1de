"""What k-means needs: distances to a few centres, and each cluster's sums."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.gaussian.formulas import scatter
from splinterjax.kernels.linalg.distances import squared_distances_to
from splinterjax.kernels.runtime.batching import map_items

_MAX_DIRECT_DIM = 32


def distances_to(
    centres: Float[Array, "k dim"], columns: Float[Array, "dim n"], norms: Float[Array, " n"]
) -> Float[Array, "k n"]:
    """Squared distances. Wide points must be centred: they use a product and squared `norms`."""
    if len(columns) <= _MAX_DIRECT_DIM:
        return squared_distances_to(centres, columns)
    own = jnp.sum(centres**2, axis=1, keepdims=True)
    return jnp.maximum(own + norms[None] - 2 * matmul(centres, columns), 0)


def _matrix_sums(cluster: tuple[Array, Array], columns: Array) -> Array:
    return scatter((columns - cluster[0][:, None])[None], cluster[1][None])[0]


def cluster_scatter(
    centres: Float[Array, "k dim"], shares: Float[Array, "k n"], rows: Array, is_diagonal: bool
) -> Array:
    """The `scatter` of `Moments` about the centres, where a row has a share in one cluster."""
    if not is_diagonal:
        return map_items(_matrix_sums, (centres, shares), rows.T)
    offsets = rows - matmul((shares.T > 0).astype(rows.dtype), centres)
    return jnp.stack([matmul(shares, offsets**2), matmul(shares, offsets)], axis=1)
