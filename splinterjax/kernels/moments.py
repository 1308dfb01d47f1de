"""The weighted moments of rows under a mixture, which are EM's expectation step."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import einsum
from splinterjax.core.pytrees import pytree
from splinterjax.kernels import diagonal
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
    component's mean. For a diagonal mixture, the first `dim` rows of `scatter` shrink to their
    diagonal. Moments about one common centre would cancel for a tight, distant component.
    """

    totals: Float[Array, " k"]
    scatter: Float[Array, "k _ dim"]
    log_likelihood: Float[Array, ""]
    weight: Float[Array, ""]

    def __add__(self, other: "Moments") -> "Moments":
        return jax.tree.map(jnp.add, self, other)

    @property
    def mean_log_likelihood(self) -> Array:
        """Per row, or per unit of sample weight."""
        return self.log_likelihood / self.weight


def weighted_sums(
    offsets: Float[Array, "k dim n"], shares: Float[Array, "k n"], is_diagonal: bool = False
) -> tuple[Array, Array]:
    """The `totals` and `scatter` of `Moments`."""
    weighted = shares[:, None] * offsets
    if is_diagonal:
        second = jnp.sum(weighted * offsets, axis=2)[:, None]
    else:
        second = einsum("kin,kjn->kij", weighted, offsets)
    return shares.sum(axis=1), jnp.concatenate([second, weighted.sum(axis=2)[:, None]], axis=1)


def _shares(mixture: Whitened, log_probs: Array, weights: Array) -> tuple[Array, Array]:
    """Each row's weight, shared out by its responsibilities, and the summed log-likelihood."""
    terms = log_probs + jnp.log(mixture.weights)[:, None]
    peak = terms.max(axis=0, keepdims=True)
    scaled = jnp.exp(terms - peak)
    density = scaled.sum(axis=0, keepdims=True)
    return scaled * (weights[None] / density), jnp.sum(weights[None] * (peak + jnp.log(density)))


def plain_moments(
    mixture: Whitened, columns: Float[Array, "dim n"], weights: Float[Array, " n"]
) -> Moments:
    """The sums over the columns, each counted with its weight."""
    offsets = columns[None] - mixture.means[:, :, None]
    shares, log_likelihood = _shares(mixture, component_log_probs(mixture, offsets), weights)
    sums = weighted_sums(offsets, shares, mixture.is_diagonal)
    return Moments(*sums, log_likelihood, weights.sum())


def _by_products(
    mixture: Whitened, expansion: diagonal.Expansion, rows: Array, weights: Array
) -> Moments:
    log_probs = mixture.log_scales[:, None] - diagonal.squares(expansion, rows) / 2
    shares, log_likelihood = _shares(mixture, log_probs, weights)
    scatter = diagonal.scatter(expansion, rows, shares)
    return Moments(shares.sum(axis=1), scatter, log_likelihood, weights.sum())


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
    in_lanes = suits_lanes(mixture, rows, batch_length(args))
    form = _in_lanes if in_lanes else partial(each_item, plain_moments)
    return batch_in_tiles(form, args, rows * row_bytes(mixture, in_lanes))


@per_device
def _local_moments(items: tuple[Array, Array | None], mixture: Whitened) -> Moments:
    (count, dim), k, dtype = items[0].shape, len(mixture.means), items[0].dtype
    # A tile must be long beside the dim × dim sums that it adds to.
    length = min(row_tile_length(mixture, count, 128 if dim < 64 else 512), count)
    expansion = diagonal.expand(*mixture[:3]) if mixture.suits_products else None

    def of_tile(rows: Array, weights: Array) -> Moments:
        if expansion:
            return _by_products(mixture, expansion, rows, weights)
        # Stored flat, or XLA would fuse a strided slice into the arithmetic.
        flat, weights = materialise((rows.T.ravel(), weights))
        return _tile_moments(mixture, flat.reshape(dim, length), weights)

    def add_tile(sums: tuple[Moments, Moments], first: Array, _: None) -> tuple[tuple, None]:
        (total, lost), (rows, weights) = sums, take_tile(items, first, length)
        counted = is_new(first, length, count).astype(dtype)
        # Kahan's summation: thousands of tiles would otherwise cost float32 several digits.
        new = of_tile(rows, counted * (1 if weights is None else weights)) + lost
        return (total + new, jax.tree.map(lambda a, b: b - ((a + b) - a), total, new)), None

    shapes = k, (k, 2 if mixture.is_diagonal else dim + 1, dim), (), ()
    empty = Moments(*(jnp.zeros(shape, dtype) for shape in shapes))
    (total, _), _ = scan_tiles(add_tile, (empty, empty), count, length)
    return jax.tree.map(lambda leaf: leaf[None], total)


def row_moments(mixture: Whitened, rows: Float[Array, "n dim"], weights: Array | None) -> Moments:
    """`plain_moments` of the rows, in bounded memory. Sharded rows stay on their devices."""
    parts = on_shards(_local_moments, (rows, weights), mixture)
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), parts)
