"""Tables over pairs of Gaussian components, from which every divergence is built."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.tiles import LANES, SHARED_CACHE, map_tiles, tile_length
from splinterjax.stats.elimination import SWEEP_DIM
from splinterjax.stats.linalg import inverse_and_logdet, logdet_plus_mahalanobis, product
from splinterjax.stats.mixture import LOG_2PI, Mixture

Table = Float[Array, "rows components"]

_MAX_KEPT_BYTES = 2**26  # past this, pairs are taken in tiles, and a gradient recomputes them
_MAX_SELECTED = 64


def traces(a: Float[Array, "m p p"], b: Float[Array, "n p p"]) -> Float[Array, "m n"]:
    """tr(a_i b_j) for symmetric matrices, as one product."""
    return matmul(a.reshape(len(a), -1), b.reshape(len(b), -1).T)


def kl_table(mixture: Mixture, rows: int) -> tuple[Table, Float[Array, " rows"]]:
    """KL from each of the first `rows` components to every component, and their entropies."""
    precisions, logdets = inverse_and_logdet(mixture.covariances)
    offsets = mixture.means[None, :rows] - mixture.means[:, None]
    squares = jnp.sum(product(offsets, precisions) * offsets, axis=-1).T
    spread = traces(mixture.covariances[:rows], precisions) - mixture.dim
    table = (spread + squares + (logdets[None] - logdets[:rows, None])) / 2
    entropies = (logdets[:rows] + mixture.dim * (LOG_2PI + 1)) / 2
    return jnp.where(jnp.eye(rows, mixture.components, dtype=bool), 0, table), entropies


def overlap_table(mixture: Mixture, rows: int) -> Table:
    """log ∫ f_a f_b for each of the first `rows` components against every component."""
    k, dim = mixture.means.shape
    means, covariances = mixture.means, mixture.covariances
    # The table is symmetric, so each unordered pair is worked out once.
    first, second = np.triu_indices(rows, m=k)
    position = np.empty((k, k), np.int32)
    position[first, second] = position[second, first] = np.arange(len(first))

    def tile(pairs: tuple[Array, Array]) -> Array:
        a, b = pairs
        if k > _MAX_SELECTED or dim > SWEEP_DIM:
            return logdet_plus_mahalanobis(covariances[a] + covariances[b], means[a] - means[b])
        # Selecting by a product is faster than a gather, and leaves the pairs in the vector lanes.
        from_a, from_b = ((jnp.arange(k)[:, None] == i[None]).astype(means.dtype) for i in pairs)
        sums = matmul(covariances.reshape(k, -1).T, from_a + from_b).reshape(dim, dim, -1)
        offsets = matmul(means.T, from_a - from_b)
        return logdet_plus_mahalanobis(jnp.moveaxis(sums, -1, 0), offsets.T)

    spare = -len(first) % LANES if dim <= 2 * SWEEP_DIM else 0  # whole lanes, where they count
    a, b = (jnp.asarray(np.pad(index, (0, spare))) for index in (first, second))
    if len(a) * covariances[0].nbytes <= _MAX_KEPT_BYTES:
        values = tile((a, b))
    else:
        length = max(tile_length(len(a), covariances[0].nbytes // SHARED_CACHE), k)
        values = map_tiles(jax.checkpoint(tile), (a, b), length)
    return -(dim * LOG_2PI + values[position[:rows]]) / 2
