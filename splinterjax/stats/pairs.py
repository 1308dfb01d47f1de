"""Tables over pairs of Gaussian components, from which every divergence is built."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.core.tiles import map_tiles, tile_length
from splinterjax.stats.linalg import inverse_and_logdet, logdet_plus_mahalanobis
from splinterjax.stats.mixture import LOG_2PI, Mixture

Table = Float[Array, "rows components"]

_MAX_KEPT_BYTES = 2**28  # past this, a gradient recomputes the pairs' inverses
_MAX_SELECTED = 64


def traces(a: Float[Array, "m p p"], b: Float[Array, "n p p"]) -> Float[Array, "m n"]:
    """tr(a_i b_j) for symmetric matrices, as one product."""
    return matmul(a.reshape(len(a), -1), b.reshape(len(b), -1).T)


def kl_table(mixture: Mixture, rows: int) -> tuple[Table, Float[Array, " rows"]]:
    """KL from each of the first `rows` components to every component, and their entropies."""
    precisions, logdets = inverse_and_logdet(mixture.covariances)
    offsets = mixture.means[None, :rows] - mixture.means[:, None]
    squares = jnp.sum(matmul(offsets, precisions) * offsets, axis=-1).T
    spread = traces(mixture.covariances[:rows], precisions) - mixture.dim
    table = (spread + squares + (logdets[None] - logdets[:rows, None])) / 2
    entropies = (logdets[:rows] + mixture.dim * (LOG_2PI + 1)) / 2
    return jnp.where(jnp.eye(rows, mixture.components, dtype=bool), 0, table), entropies


def overlap_table(mixture: Mixture, rows: int) -> Table:
    """log ∫ f_a f_b for each of the first `rows` components against every component."""
    k, dim = mixture.means.shape
    # The table is symmetric, so each unordered pair is worked out once.
    first, second = np.triu_indices(rows, m=k)
    position = np.empty((k, k), np.int32)
    position[first, second] = position[second, first] = np.arange(len(first))

    def tile(pairs: tuple[Array, Array]) -> Array:
        a, b = pairs
        if k <= _MAX_SELECTED:
            # Selecting by a product leaves the pairs last, as the kernel wants them.
            from_a, from_b = (jax.nn.one_hot(i, k, dtype=mixture.means.dtype).T for i in pairs)
            sums = matmul(mixture.covariances.reshape(k, -1).T, from_a + from_b)
            covariances = sums.T.reshape(-1, dim, dim)
            offsets = matmul(mixture.means.T, from_a - from_b).T
        else:
            covariances = mixture.covariances[a] + mixture.covariances[b]
            offsets = mixture.means[a] - mixture.means[b]
        return logdet_plus_mahalanobis(covariances, offsets)

    pair_bytes = dim * dim * mixture.means.itemsize
    if len(first) * pair_bytes > _MAX_KEPT_BYTES:
        tile = jax.checkpoint(tile)
    length = max(tile_length(len(first), pair_bytes // 4), k)
    values = map_tiles(tile, (jnp.asarray(first), jnp.asarray(second)), length)
    return -(dim * LOG_2PI + values[position[:rows]]) / 2
