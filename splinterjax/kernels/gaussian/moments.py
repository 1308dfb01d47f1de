"""The weighted moments of rows under a mixture: EM's E-step, and the log density's gradient."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import einsum, matmul
from splinterjax.core.numerics import largest_exponent
from splinterjax.kernels.gaussian import banded_products as bands
from splinterjax.kernels.gaussian import diagonal, formulas
from splinterjax.kernels.gaussian.formulas import Moments, Whitened
from splinterjax.kernels.gaussian.row_tiles import (
    as_columns,
    offset_squares,
    row_bytes,
    row_tile_length,
    suits_bands,
    suits_lanes,
    suits_products,
)
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.batching import batch_in_tiles, map_items
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel, per_device
from splinterjax.kernels.runtime.meshes import sum_on_shards
from splinterjax.kernels.runtime.references import tuned_form_of
from splinterjax.kernels.runtime.tiles import (
    SHARED_CACHE,
    materialise,
    stack_tiles,
    sum_tiles,
    tile_length,
)

Rows = tuple[Array, Array | None]  # with their weights, if they have any

_MAX_SPARSE_FRACTION, _SPELT_DIM = 0.5, 16


def _summed(
    mixture: Whitened, squares: Array, weights: Array, scatter: Callable[[Array], Array]
) -> Moments:
    """A tile's sums, given `scatter` as a function of each component's share of each row.

    A component of weight zero gets the shares of a unit of weight, which the gradient needs.
    """
    is_used = mixture.weights[:, None] != 0
    terms = mixture.log_terms(squares) + jnp.log(jnp.where(is_used, mixture.weights[:, None], 1))
    peak = jnp.where(is_used, terms, -jnp.inf).max(axis=0, keepdims=True)
    scaled = jnp.exp(jnp.minimum(terms - peak, largest_exponent(terms.dtype)))
    density = jnp.where(is_used, scaled, 0).sum(axis=0, keepdims=True)
    shares = scaled * (weights[None] / density)
    log_likelihood = jnp.sum(weights[None] * (peak + jnp.log(density)))
    return Moments(shares.sum(axis=1), scatter(shares), log_likelihood, weights.sum())


def _by_products(
    mixture: Whitened, expansion: diagonal.Expansion, rows: Array, weights: Array
) -> Moments:
    points = diagonal.powers(expansion, rows)
    scatter = partial(diagonal.scatter, expansion, points)
    return _summed(mixture, diagonal.squares(expansion, points), weights, scatter)


def _in_bands(mixture: Whitened, cut: bands.Bands, rows: Array, weights: Array) -> Moments:
    def dense_tile(rows: Array, shares: Array) -> Array:
        return formulas.scatter(mixture.offsets(as_columns(rows)), materialise(shares).T)

    def scatter(shares: Array) -> Array:
        return loops.cond(
            bands.is_significant(shares).mean() < _MAX_SPARSE_FRACTION,
            lambda: bands.sparse_scatter(mixture.means, rows, shares),
            lambda: sum_tiles(dense_tile, rows, shares.T, bands.TILE_ROWS),
        )

    return _summed(mixture, bands.squares(cut, rows), weights, scatter)


def _by_offsets(whiten: bool, mixture: Whitened, columns: Array, weights: Array) -> Moments:
    offsets = mixture.offsets(columns)
    scatter = partial(formulas.scatter, offsets, is_diagonal=mixture.is_diagonal)
    if whiten and not mixture.is_diagonal:
        whitened = mixture.whiten(offsets)
        squares, scatter = jnp.sum(whitened**2, axis=1), partial(scatter, whitened=whitened)
    else:
        squares = offset_squares(mixture, offsets, _SPELT_DIM)
    return _summed(mixture, squares, weights, scatter)


@kernel(_by_offsets)
def tile_moments(whiten: bool, mixture: Whitened, columns: Array, weights: Array) -> Moments:
    """One tile's sums. `whiten` whitens a full `scatter`, of which it needs the lower half."""
    args, rows = (mixture, columns, weights), columns.shape[-1]
    if suits_lanes(mixture, rows, batch_length(args)):
        from splinterjax.kernels.mosaic import row_kernels

        item_bytes = max(rows * row_bytes(mixture, True), row_kernels.partial_sum_bytes(mixture))
        return batch_in_tiles(partial(row_kernels.moments, whiten), args, item_bytes)
    form = partial(each_item, partial(_by_offsets, whiten))
    return batch_in_tiles(form, args, rows * row_bytes(mixture))


def _directly(whiten: bool, mixture: Whitened, rows: Array, weights: Array) -> Moments:
    return tile_moments(whiten, mixture, as_columns(rows), materialise(weights))


@per_device
def _tuned_sums(whiten: bool, mixture: Whitened, items: Rows) -> Moments:
    def local(items: Rows, mixture: Whitened) -> Moments:
        form: Callable[..., Moments] = partial(_directly, whiten, mixture)
        in_bands = suits_bands(mixture) and not whiten
        if suits_products(mixture):
            form = partial(_by_products, mixture, diagonal.expand(*mixture[:3]))
        elif in_bands:
            form = partial(_in_bands, mixture, bands.cut_bands(*mixture[:3]))
        return sum_tiles(form, *items, row_tile_length(mixture, len(items[0]), in_bands))

    return sum_on_shards(local, items, mixture)


def _plain_sums(items: Rows, mixture: Whitened) -> Moments:
    """The same sums by a loop that can be transposed, and whose gradient recomputes each tile."""
    rows, weights = items
    count, length = len(rows), tile_length(len(rows), mixture.means.nbytes, fit=SHARED_CACHE)
    weights = jnp.ones(count, rows.dtype) if weights is None else weights
    tiles = stack_tiles(rows, length), jnp.pad(weights, (0, -count % length)).reshape(-1, length)
    of_tile = jax.checkpoint(lambda tile: formulas.moments(mixture, *tile))

    def add(total: Moments, tile: tuple[Array, Array]) -> tuple[Moments, None]:
        return jax.tree.map(jnp.add, total, of_tile(tile)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_tile, (tiles[0][0], tiles[1][0])))
    return loops.scan(add, zeros, tiles)[0]


def _of_used(mixture: Whitened, sums: Array) -> Array:
    return jnp.where(jnp.expand_dims(mixture.weights != 0, range(1, sums.ndim)), sums, 0)


@jax.custom_jvp
def _row_moments(items: Rows, mixture: Whitened) -> Moments:
    sums = _tuned_sums(False, mixture, items)
    own = _of_used(mixture, sums.totals), _of_used(mixture, sums.scatter)
    return Moments(*own, sums.log_likelihood, sums.weight)


_row_moments.defjvp(partial(jax.jvp, partial(sum_on_shards, _plain_sums)))


@tuned_form_of(formulas.moments)
def row_moments(mixture: Whitened, rows: Float[Array, "n p"], weights: Array | None) -> Moments:
    """`formulas.moments`, in bounded memory. Sharded rows stay on their devices."""
    return _row_moments(*loops.vary_together(((rows, weights), mixture)))


def density_slopes(mixture: Whitened, rows: Float[Array, "n p"], weights: Array) -> Whitened:
    """The gradient in `mixture` of Σ weights · log density, for weights of either sign.

    Full matrices use Σ r·z·dᵀ. In Σ r·d·dᵀ, a thin direction would be rounded away.
    """
    sums = _tuned_sums(True, mixture, (rows, weights))
    totals, scatter = _of_used(mixture, sums.totals), _of_used(mixture, sums.scatter)
    whiteners, first = mixture.whiteners, scatter[:, -1]
    if mixture.is_diagonal:
        in_means = whiteners * (whiteners * first)
        in_whiteners = totals[:, None] / whiteners - whiteners * scatter[:, 0]
    else:
        diagonals = jax.vmap(jnp.diag)(totals[:, None] / mixture.pivots)
        in_means = einsum("kij,ki->kj", whiteners, first)
        in_whiteners = diagonals - jnp.tril(scatter[:, :-1])
    in_weights = sums.totals / jnp.where(mixture.weights != 0, mixture.weights, 1)
    return Whitened(in_weights, in_means, in_whiteners, None if mixture.logits is None else totals)


def _matrix_sums(cluster: tuple[Array, Array], columns: Array) -> Array:
    return formulas.scatter((columns - cluster[0][:, None])[None], cluster[1][None])[0]


def cluster_scatter(
    centres: Float[Array, "k dim"], shares: Float[Array, "k n"], rows: Array, is_diagonal: bool
) -> Array:
    """The `scatter` of `Moments` about the centres, where a row has a share in one cluster."""
    if not is_diagonal:
        return map_items(_matrix_sums, (centres, shares), rows.T)
    offsets = rows - matmul((shares.T > 0).astype(rows.dtype), centres)
    return jnp.stack([matmul(shares, offsets**2), matmul(shares, offsets)], axis=1)
