"""A mixture's log density at rows, and its ratio to another's at its own draws."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from splinterjax.core.arrays import matmul
from splinterjax.core.logs import LOG_2PI, log_weighted_sum, scaled_terms
from splinterjax.kernels.gaussian import diagonal
from splinterjax.kernels.gaussian.sampling import colour
from splinterjax.kernels.linalg.covariances import TINY_DIM
from splinterjax.kernels.linalg.lane_algebra import total, whitened_square
from splinterjax.kernels.runtime.batching import batch_in_tiles
from splinterjax.kernels.runtime.devices import on_gpu
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel, per_device
from splinterjax.kernels.runtime.lanes import has_mosaic
from splinterjax.kernels.runtime.references import needs_reference, tuned_form_of
from splinterjax.kernels.runtime.shards import on_shards
from splinterjax.kernels.runtime.tiles import map_tiles, materialise, tile_length

_LANE_DIM = 20  # a thread's registers hold the moments of one component up to this
# Fewer rows leave lanes idle, and less work is done before a kernel would have compiled.
_MIN_LANE_ROWS, _MIN_LANE_WORK = 256, 2**16
_MIN_PRODUCT_COMPONENTS = 4


class Whitened(NamedTuple):
    """A mixture, with the inverse of each covariance's lower Cholesky factor.

    Diagonal `whiteners` have the shape of the means. Any `logits` add to the components' log
    densities, for weights so small that they would underflow.
    """

    weights: Float[Array, " k"]
    means: Float[Array, "k p"]
    whiteners: Float[Array, "k ..."]
    logits: Float[Array, " k"] | None = None

    @property
    def is_diagonal(self) -> bool:
        """Whether the whiteners are diagonals."""
        return self.whiteners.ndim == self.means.ndim

    @property
    def suits_products(self) -> bool:
        """Whether it is diagonal, and large enough to repay the products in `diagonal`."""
        k, dim = self.means.shape[-2:]
        return self.is_diagonal and k >= _MIN_PRODUCT_COMPONENTS and dim > _LANE_DIM

    @property
    def log_scales(self) -> Array:
        """Each component's log density at its own mean."""
        pivots = self.whiteners if self.is_diagonal else jnp.diagonal(self.whiteners, 0, -2, -1)
        logs = jnp.log(pivots).sum(axis=-1) - self.means.shape[-1] * LOG_2PI / 2
        return logs if self.logits is None else logs + self.logits


def _whitened_squares(whiteners: Array, offsets: Array, spelt_dim: int) -> Float[Array, "k n"]:
    """‖W·d‖². In few dimensions it is spelt out, so that the offsets never reach memory."""
    dim = whiteners.shape[-1]
    if whiteners.ndim == 2:
        if dim > _LANE_DIM:
            return jnp.sum((whiteners[:, :, None] * offsets) ** 2, axis=1)
        return materialise(total((whiteners[:, j, None] * offsets[:, j]) ** 2 for j in range(dim)))
    if needs_reference(offsets) or dim > (
        _LANE_DIM if on_gpu() else spelt_dim if offsets.shape[2] >= 256 else TINY_DIM
    ):
        return jnp.sum(matmul(whiteners, offsets) ** 2, axis=1)
    entries = [whiteners[:, i, j, None] for i in range(dim) for j in range(i + 1)]
    return materialise(whitened_square(entries, list(offsets.swapaxes(0, 1))))


def component_log_probs(
    mixture: Whitened, offsets: Float[Array, "k p n"], spelt_dim: int = 1
) -> Float[Array, "k n"]:
    """Each component's log density, from the points' offsets from its mean.

    For many points a CPU takes a matrix product above `spelt_dim` dimensions. That is the faster
    way, unless the offsets are stored anyway and no gradient is taken.
    """
    squares = _whitened_squares(mixture.whiteners, offsets, spelt_dim)
    return mixture.log_scales[:, None] - squares / 2


def _log_terms(
    mixture: Whitened, columns: Float[Array, "p n"], nudges: Array | None = None
) -> Float[Array, "k n"]:
    """Each component's log density at `columns + nudges.T`, whose sum would lose digits."""
    if mixture.suits_products and not needs_reference(columns):
        expansion = diagonal.expand(*mixture[:3])
        squares = diagonal.squares(expansion, diagonal.powers(expansion, columns.T, nudges))
        return mixture.log_scales[:, None] - squares / 2
    offsets = columns[None] - mixture.means[:, :, None]
    return component_log_probs(mixture, offsets if nudges is None else offsets + nudges.T[None])


def suits_lanes(mixture: Whitened, rows: int, batch: int = 1) -> bool:
    """Whether a Mosaic kernel takes this many `rows` for each member of a batch."""
    is_large = rows >= _MIN_LANE_ROWS and batch * rows >= _MIN_LANE_WORK
    is_small_matrix = not mixture.is_diagonal and mixture.means.shape[-1] <= _LANE_DIM
    return is_large and is_small_matrix and has_mosaic(mixture.means)


def row_bytes(mixture: Whitened, in_lanes: bool) -> int:
    """The bytes for each row in the largest array, when rows are set against all components."""
    (k, dim), size = mixture.means.shape[-2:], mixture.means.itemsize
    if in_lanes or mixture.suits_products:
        return max(k, dim) * size
    # Passes over few columns are too short to share between cores, so their tiles stay small.
    scale = 1 if on_gpu() else 4 if dim <= TINY_DIM else 0.5
    return int(scale * k * dim * size)


def row_tile_length(mixture: Whitened, count: int, multiple: int = 128) -> int:
    """How many points to set against all the components at a time."""
    in_lanes = suits_lanes(mixture, count)
    return tile_length(count, row_bytes(mixture, in_lanes), 256 if in_lanes else multiple)


def packed(mixture: Whitened) -> Array:
    """A batch of mixtures as `row_kernels` reads them."""
    from splinterjax.kernels.mosaic.row_kernels import pack

    constants = mixture.log_scales + jnp.log(mixture.weights)
    return pack(mixture.whiteners, mixture.means, constants)


def plain_log_density(mixture: Whitened, columns: Float[Array, "p n"]) -> Float[Array, " n"]:
    """log Σ_k w_k N(x; μ_k, Σ_k) at each column x."""
    return log_weighted_sum(_log_terms(mixture, columns), mixture.weights[:, None], axis=0)


@kernel(plain_log_density)
def _log_density(mixture: Whitened, columns: Array) -> Array:
    rows = columns.shape[-1]
    if suits_lanes(mixture, rows, batch_length(mixture, columns)):
        from splinterjax.kernels.mosaic import row_kernels

        return row_kernels.log_densities(packed(mixture), columns)[0][:, 0]
    item_bytes = rows * row_bytes(mixture, in_lanes=False)
    return batch_in_tiles(partial(each_item, plain_log_density), (mixture, columns), item_bytes)


def plain_responsibilities(mixture: Whitened, columns: Float[Array, "p n"]) -> Float[Array, "n k"]:
    """The chance that each component drew each column."""
    shares, _ = scaled_terms(_log_terms(mixture, columns), mixture.weights[:, None], axis=0)
    return (shares / shares.sum(axis=0, keepdims=True)).T


@per_device
def _in_row_tiles(function: Callable[..., Array], rows: Array, mixture: Whitened) -> Array:
    tile = jax.checkpoint(lambda rows: function(mixture, rows.T))
    return map_tiles(tile, rows, row_tile_length(mixture, len(rows)))


def _at_rows(function: Callable[..., Array], mixture: Whitened, rows: Array) -> Array:
    dtype = jnp.result_type(mixture.means, rows)
    arguments = jax.tree.map(lambda x: x.astype(dtype), (rows, mixture))
    return on_shards(partial(_in_row_tiles, function), *arguments)


@tuned_form_of(lambda mixture, rows: plain_log_density(mixture, rows.T))
def log_density(mixture: Whitened, rows: Float[Array, "n p"]) -> Float[Array, " n"]:
    """`plain_log_density` at each row, in bounded memory. Sharded rows stay on their devices."""
    return _at_rows(_log_density, mixture, rows)


@tuned_form_of(lambda mixture, rows: plain_responsibilities(mixture, rows.T))
def responsibilities(mixture: Whitened, rows: Float[Array, "n p"]) -> Float[Array, "n k"]:
    """`plain_responsibilities` at each row, in the same way."""
    return _at_rows(plain_responsibilities, mixture, rows)


def _joined(f: Whitened, g: Whitened) -> Whitened:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), f, g)


def plain_log_ratios(
    f: Whitened, g: Whitened, factors: Array, chosen: Int[Array, " n"], normals: Float[Array, "n p"]
) -> Float[Array, " n"]:
    """log g − log f at the draws μ + L·z of f's `chosen` components, for their `factors` L."""
    both, split = _joined(f, g), len(f.weights)
    # Means are subtracted from means, so that a distant, tight component keeps its digits.
    nudges = colour(jnp.zeros_like(f.means), factors, chosen, normals)
    terms = _log_terms(both, f.means[chosen].T, nudges)
    log_f = log_weighted_sum(terms[:split], f.weights[:, None], axis=0)
    return log_weighted_sum(terms[split:], g.weights[:, None], axis=0) - log_f


def _log_ratios_in_tiles(f: Whitened, g: Whitened, factors: Array, *draws: Array) -> Array:
    tile = jax.checkpoint(lambda draws: plain_log_ratios(f, g, factors, *draws))
    item_bytes = row_bytes(f, False) + row_bytes(g, False)
    return map_tiles(tile, draws, tile_length(len(draws[0]), item_bytes, 128))


@kernel(_log_ratios_in_tiles)
def log_ratios(f: Whitened, g: Whitened, factors: Array, chosen: Array, normals: Array) -> Array:
    """`plain_log_ratios`, in bounded memory."""
    args, draws = (f, g, factors, chosen, normals), chosen.shape[1]
    if suits_lanes(f, draws, batch_length(args)):
        from splinterjax.kernels.mosaic import row_kernels

        colours = row_kernels.pack(factors, f.means)
        return row_kernels.log_ratios(packed(f), packed(g), colours, chosen, normals.mT)
    item_bytes = draws * (row_bytes(f, False) + row_bytes(g, False))
    return batch_in_tiles(partial(each_item, _log_ratios_in_tiles), args, item_bytes)
