"""The weighted moments of rows under a mixture, which are EM's expectation step."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import einsum
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.batching import batch_in_tiles
from splinterjax.kernels.densities import (
    Whitened,
    component_log_probs,
    packed,
    row_bytes,
    row_tile_length,
    suits_lanes,
)
from splinterjax.kernels.dispatch import batch_length, each_item, kernel, per_device
from splinterjax.kernels.shards import on_shards
from splinterjax.kernels.tiles import is_new, materialise, scan_tiles, take_tile


@pytree
class Moments:
    """Sums over rows, which add across tiles, devices and blocks of a file.

    `totals` is Σ r and `scatter` is Σ r·[d, 1]·dᵀ, for responsibility r and offset d from the
    component's mean. Moments about one common centre are cheaper, but cancel for a tight,
    distant component.
    """

    totals: Float[Array, " k"]
    scatter: Float[Array, "k dim+1 dim"]
    log_likelihood: Float[Array, ""]
    weight: Float[Array, ""]

    def __add__(self, other: "Moments") -> "Moments":
        return jax.tree.map(jnp.add, self, other)

    @property
    def mean_log_likelihood(self) -> Array:
        """Per row, or per unit of sample weight."""
        return self.log_likelihood / self.weight


def weighted_sums(
    offsets: Float[Array, "k dim n"], shares: Float[Array, "k n"]
) -> tuple[Array, Array]:
    """The `totals` and `scatter` of `Moments`."""
    weighted = shares[:, None] * offsets
    scatter = einsum("kin,kjn->kij", weighted, offsets), weighted.sum(axis=2)[:, None]
    return shares.sum(axis=1), jnp.concatenate(scatter, axis=1)


def plain_moments(
    mixture: Whitened, columns: Float[Array, "dim n"], weights: Float[Array, " n"]
) -> Moments:
    """The sums over the columns, each counted with its weight."""
    offsets = columns[None] - mixture.means[:, :, None]
    terms = component_log_probs(mixture.whiteners, offsets) + jnp.log(mixture.weights)[:, None]
    peak = terms.max(axis=0, keepdims=True)
    scaled = jnp.exp(terms - peak)
    density = scaled.sum(axis=0, keepdims=True)
    log_likelihood = jnp.sum(weights[None] * (peak + jnp.log(density)))
    sums = weighted_sums(offsets, scaled * (weights[None] / density))
    return Moments(*sums, log_likelihood, weights.sum())


def _in_lanes(mixture: Whitened, columns: Array, weights: Array) -> Moments:
    from splinterjax.kernels import lane_rows

    weights = jnp.broadcast_to(weights, (batch_length(mixture, columns, weights), weights.shape[1]))
    densities, terms = lane_rows.log_densities(packed(mixture), columns, keep_terms=True)
    scales = jnp.stack(jnp.broadcast_arrays(densities[:, 0], weights), axis=1)
    sums = lane_rows.weighted_sums(mixture.means, columns, terms, scales)
    return Moments(*sums, jnp.sum(weights * densities[:, 0], axis=1), weights.sum(axis=1))


@kernel(plain_moments)
def _tile_moments(mixture: Whitened, columns: Array, weights: Array) -> Moments:
    args, rows = (mixture, columns, weights), columns.shape[-1]
    in_lanes = suits_lanes(mixture.means, rows, batch_length(args))
    form = _in_lanes if in_lanes else partial(each_item, plain_moments)
    return batch_in_tiles(form, args, rows * row_bytes(mixture.means, in_lanes))


@per_device
def _local_moments(items: tuple[Array, Array | None], mixture: Whitened) -> Moments:
    (count, dim), k, dtype = items[0].shape, len(mixture.means), items[0].dtype
    # A tile must be long beside the dim × dim sums that it adds to.
    length = min(row_tile_length(mixture.means, count, 128 if dim < 64 else 512), count)

    def add_tile(sums: tuple[Moments, Moments], first: Array, _: None) -> tuple[tuple, None]:
        (total, lost), (rows, weights) = sums, take_tile(items, first, length)
        counted = is_new(first, length, count).astype(dtype)
        # Stored flat, or XLA would fuse a strided slice into the arithmetic.
        flat, weights = materialise((rows.T.ravel(), counted * (1 if weights is None else weights)))
        # Kahan's summation: thousands of tiles would otherwise cost float32 several digits.
        new = _tile_moments(mixture, flat.reshape(dim, length), weights) + lost
        return (total + new, jax.tree.map(lambda a, b: b - ((a + b) - a), total, new)), None

    empty = Moments(*(jnp.zeros(shape, dtype) for shape in (k, (k, dim + 1, dim), (), ())))
    (total, _), _ = scan_tiles(add_tile, (empty, empty), count, length)
    return jax.tree.map(lambda leaf: leaf[None], total)


def row_moments(mixture: Whitened, rows: Float[Array, "n dim"], weights: Array | None) -> Moments:
    """`plain_moments` of the rows, in bounded memory. Sharded rows stay on their devices."""
    parts = on_shards(_local_moments, (rows, weights), mixture)
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), parts)
