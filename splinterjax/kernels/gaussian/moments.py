"""The weighted moments of rows under a mixture, which are EM's expectation step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import einsum
from splinterjax.core.integers import ceil_div, round_up
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.gaussian import banded_products as bands
from splinterjax.kernels.gaussian import diagonal
from splinterjax.kernels.gaussian.densities import (
    Whitened,
    component_log_probs,
    log_density,
    packed,
    plain_log_density,
    row_bytes,
    row_tile_length,
    suits_lanes,
)
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.batching import batch_in_tiles
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel, per_device
from splinterjax.kernels.runtime.shards import on_shards
from splinterjax.kernels.runtime.tiles import (
    SHARED_CACHE,
    is_new,
    materialise,
    scan_tiles,
    take_tile,
    tile_length,
)

Rows = tuple[Array, Array | None]  # with their weights, if they have any

_MIN_BAND_DIM, _LONG_TILE_ROWS = 80, 4096
_MAX_SPARSE_FRACTION = 0.5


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
    first = weighted.sum(axis=2)[:, None]
    return shares.sum(axis=1), jnp.concatenate([second, first], axis=1)


def _shares(mixture: Whitened, log_probs: Array, weights: Array) -> tuple[Array, Array]:
    """Each row's weight, shared out by its responsibilities, and the summed log-likelihood."""
    is_used = mixture.weights[:, None] > 0
    logs = jnp.log(jnp.where(is_used, mixture.weights[:, None], 1))
    terms = log_probs + jnp.where(is_used, logs, -jnp.inf)
    peak = lax.stop_gradient(terms.max(axis=0, keepdims=True))
    scaled = jnp.exp(terms - peak)
    density = scaled.sum(axis=0, keepdims=True)
    return scaled * (weights[None] / density), jnp.sum(weights[None] * (peak + jnp.log(density)))


def plain_moments(
    mixture: Whitened,
    columns: Float[Array, "dim n"],
    weights: Float[Array, " n"],
    spelt_dim: int = 1,
) -> Moments:
    """The sums over the columns, each counted with its weight."""
    offsets = columns[None] - mixture.means[:, :, None]
    log_probs = component_log_probs(mixture, offsets, spelt_dim)
    shares, log_likelihood = _shares(mixture, log_probs, weights)
    sums = weighted_sums(offsets, shares, mixture.is_diagonal)
    return Moments(*sums, log_likelihood, weights.sum())


def _by_products(
    mixture: Whitened, expansion: diagonal.Expansion, rows: Array, weights: Array
) -> Moments:
    points = diagonal.powers(expansion, rows)
    log_probs = mixture.log_scales[:, None] - diagonal.squares(expansion, points) / 2
    shares, log_likelihood = _shares(mixture, log_probs, weights)
    scatter = diagonal.scatter(expansion, points, shares)
    return Moments(shares.sum(axis=1), scatter, log_likelihood, weights.sum())


def _in_bands(mixture: Whitened, cut: bands.Bands, rows: Array, weights: Array) -> Moments:
    log_probs = mixture.log_scales[:, None] - bands.squares(cut, rows) / 2
    shares, log_likelihood = _shares(mixture, log_probs, weights)

    def dense_tile(rows: Array, shares: Array) -> Array:
        columns, shares = _as_columns(rows, shares.T)
        return weighted_sums(columns[None] - mixture.means[:, :, None], shares)[1]

    scatter = loops.cond(
        bands.counted(shares).mean() < _MAX_SPARSE_FRACTION,
        lambda: bands.sparse_scatter(mixture.means, rows, shares),
        lambda: _add_tiles(dense_tile, (rows, shares.T), bands.TILE_ROWS)[0],
    )
    return Moments(shares.sum(axis=1), scatter, log_likelihood, weights.sum())


def _in_lanes(mixture: Whitened, columns: Array, weights: Array) -> Moments:
    from splinterjax.kernels.mosaic import row_kernels

    weights = jnp.broadcast_to(weights, (batch_length(mixture, columns, weights), weights.shape[1]))
    densities, terms = row_kernels.log_densities(packed(mixture), columns, keep_terms=True)
    scales = jnp.stack(jnp.broadcast_arrays(densities[:, 0], weights), axis=1)
    sums = row_kernels.weighted_sums(mixture.means, columns, terms, scales)
    return Moments(*sums, jnp.sum(weights * densities[:, 0], axis=1), weights.sum(axis=1))


@kernel(plain_moments)
def _tile_moments(mixture: Whitened, columns: Array, weights: Array) -> Moments:
    args, rows = (mixture, columns, weights), columns.shape[-1]
    in_lanes = suits_lanes(mixture, rows, batch_length(args))
    form = _in_lanes if in_lanes else partial(each_item, partial(plain_moments, spelt_dim=16))
    return batch_in_tiles(form, args, rows * row_bytes(mixture, in_lanes))


def _as_columns(rows: Array, weights: Array) -> tuple[Array, Array]:
    """Stored flat, or XLA would fuse a strided slice into the arithmetic."""
    flat, weights = materialise((rows.T.ravel(), weights))
    return flat.reshape(rows.shape[::-1]), weights


def _add_tiles(of_tile: Callable[[Array, Array], Any], items: Rows, length: int) -> Any:
    """The sum of `of_tile(rows, weights)` over tiles, with a leading axis of length 1."""
    count, length = len(items[0]), min(length, len(items[0]))

    def tile(first: Array) -> Any:
        rows, weights = take_tile(items, first, length)
        counted = is_new(first, length, count).astype(rows.dtype)
        return of_tile(
            rows,
            counted
            if weights is None
            else (jnp.broadcast_to(counted, weights.T.shape) * weights.T).T,
        )

    def add(sums: tuple[Any, Any], first: Array, _: None) -> tuple[tuple, None]:
        # Kahan's summation: thousands of tiles would otherwise cost float32 several digits.
        total, new = sums[0], jax.tree.map(jnp.add, tile(first), sums[1])
        lost = jax.tree.map(lambda a, b: b - ((a + b) - a), total, new)
        return (jax.tree.map(jnp.add, total, new), lost), None

    tile = jax.jit(tile)
    zeros = jax.tree.map(jnp.zeros_like, tile.eval_shape(jnp.int32(0)))
    (total, _), _ = scan_tiles(add, (zeros, zeros), count, length)
    return jax.tree.map(lambda leaf: leaf[None], total)


def _tile_form(mixture: Whitened, count: int) -> tuple[Callable[[Array, Array], Moments], int]:
    """The E-step on one tile of rows and weights, and the length of a tile."""
    k, dim = mixture.means.shape
    long = round_up(ceil_div(count, ceil_div(count, _LONG_TILE_ROWS)), bands.TILE_ROWS)
    if mixture.suits_products:
        length = long // 2 if on_cpu() else row_tile_length(mixture, count)
        return partial(_by_products, mixture, diagonal.expand(*mixture[:3])), length
    if on_cpu() and not mixture.is_diagonal and dim >= _MIN_BAND_DIM and k > 1:
        return partial(_in_bands, mixture, bands.cut_bands(*mixture[:3])), long
    # A tile must be long beside the dim × dim sums that it adds to.
    length = row_tile_length(mixture, count, 128 if dim < 64 else 512)
    return lambda *tile: _tile_moments(mixture, *_as_columns(*tile)), length


@per_device
def _local_moments(items: Rows, mixture: Whitened) -> Moments:
    of_tile, length = _tile_form(mixture, len(items[0]))
    return _add_tiles(of_tile, items, length)


def _plain_likelihood(mixture: Whitened, columns: Array, weights: Array) -> Array:
    return jnp.stack([jnp.sum(weights * plain_log_density(mixture, columns)), weights.sum()])


@per_device
def _local_likelihood(items: Rows, mixture: Whitened) -> Array:
    form, length = _tile_form(mixture, len(items[0]))

    def of_tile(rows: Array, weights: Array) -> Array:
        if suits_lanes(mixture, len(rows)):  # XLA cannot drop the unused part of a Mosaic kernel
            return jnp.stack([jnp.sum(weights * log_density(mixture, rows)), weights.sum()])
        sums = form(rows, weights)
        return jnp.stack([sums.log_likelihood, sums.weight])

    return _add_tiles(of_tile, items, length)


def _plain_sums(plain: Callable[..., Any], items: Rows, mixture: Whitened) -> Any:
    """The same sums by a loop that can be transposed, and whose gradient recomputes each tile."""
    rows, weights = items
    count, length = len(rows), tile_length(len(rows), mixture.means.nbytes, fit=SHARED_CACHE)
    spare = -count % length
    weights = jnp.pad(jnp.ones(count, rows.dtype) if weights is None else weights, (0, spare))
    rows = jnp.concatenate([rows, rows[:spare]]).reshape(-1, length, rows.shape[1])
    of_tile = jax.checkpoint(lambda rows, weights: plain(mixture, rows.T, weights))

    def add(total: Any, _: Array, tile: tuple[Array, Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, of_tile(*tile)), None

    tiles = rows, weights.reshape(-1, length)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_tile, rows[0], tiles[1][0]))
    return jax.tree.map(lambda x: x[None], scan_tiles(add, zeros, count, length, tiles)[0])


def _over_rows(tuned: Callable[..., Any], plain: Callable[..., Any], *arguments: Any) -> Any:
    local = jax.custom_jvp(lambda items, mixture: tuned(items, mixture))
    local.defjvp(partial(jax.jvp, partial(_plain_sums, plain)))
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), on_shards(local, *arguments))


def row_moments(mixture: Whitened, rows: Float[Array, "n dim"], weights: Array | None) -> Moments:
    """`plain_moments` of the rows, in bounded memory. Sharded rows stay on their devices."""
    return _over_rows(_local_moments, plain_moments, (rows, weights), mixture)


def row_likelihood(mixture: Whitened, rows: Array, weights: Array | None) -> Float[Array, " 2"]:
    """The `log_likelihood` and `weight` of `row_moments`, alone."""
    return _over_rows(_local_likelihood, _plain_likelihood, (rows, weights), mixture)
