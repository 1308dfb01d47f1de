"""A mixture's log density at rows, and its ratio to another's at its own draws."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.kernels.gaussian import banded_products as bands
from splinterjax.kernels.gaussian import formulas
from splinterjax.kernels.gaussian.formulas import Whitened
from splinterjax.kernels.gaussian.moments import density_slopes
from splinterjax.kernels.gaussian.row_tiles import (
    column_squares,
    row_bytes,
    row_tile_length,
    suits_bands,
    suits_lanes,
)
from splinterjax.kernels.gaussian.sampling import colour
from splinterjax.kernels.runtime.batching import batch_in_tiles
from splinterjax.kernels.runtime.dispatch import batch_length, each_item, kernel, per_device
from splinterjax.kernels.runtime.meshes import on_shards
from splinterjax.kernels.runtime.pullbacks import with_pullback
from splinterjax.kernels.runtime.references import tuned_form_of
from splinterjax.kernels.runtime.tiles import (
    in_tiles,
    map_tiles,
    materialise,
    take_rows_tile,
    take_tile,
    tile_length,
)


def _mixed(mixture: Whitened, columns: Float[Array, "p n"]) -> Float[Array, " n"]:
    return mixture.mix(column_squares(mixture, columns))


def _chances(mixture: Whitened, columns: Float[Array, "p n"]) -> Float[Array, "n k"]:
    return mixture.chances(column_squares(mixture, columns)).T


@kernel(_mixed)
def tile_log_density(mixture: Whitened, columns: Array) -> Array:
    """The log density at each column of one tile."""
    rows = columns.shape[-1]
    if suits_lanes(mixture, rows, batch_length(mixture, columns)):
        from splinterjax.kernels.mosaic import row_kernels

        return row_kernels.log_densities(mixture, columns)[0][:, 0]
    return batch_in_tiles(partial(each_item, _mixed), (mixture, columns), rows * row_bytes(mixture))


@per_device
def _tuned_log_density(mixture: Whitened, rows: Array) -> Array:
    def local(rows: Array, mixture: Whitened) -> Array:
        cut = bands.cut_bands(*mixture[:3]) if suits_bands(mixture) else None

        def tile(start: Array, length: int) -> Array:
            own = take_rows_tile(rows, start, length)
            if cut:
                return mixture.mix(bands.squares(cut, own))
            return materialise(tile_log_density(mixture, materialise(own).T))

        return in_tiles(tile, len(rows), row_tile_length(mixture, len(rows), bool(cut)))

    return on_shards(local, rows, mixture)


@per_device
def _differentiable(function: Callable[..., Array], mixture: Whitened, rows: Array) -> Array:
    """`function(mixture, rows.T)`, by a loop whose gradient recomputes each tile."""

    def local(rows: Array, mixture: Whitened) -> Array:
        tile = jax.checkpoint(lambda rows: function(mixture, rows.T))
        return map_tiles(tile, rows, tile_length(len(rows), row_bytes(mixture), 128))

    return on_shards(local, rows, mixture)


def _plain_point_slopes(mixture: Whitened, columns: Float[Array, "p n"]) -> Float[Array, "p n"]:
    return jax.grad(lambda columns: _mixed(mixture, columns).sum())(columns)


@kernel(_plain_point_slopes)
def tile_point_slopes(mixture: Whitened, columns: Array) -> Array:
    """The gradient of the log density at each column of one tile."""
    if suits_lanes(mixture, columns.shape[-1], batch_length(mixture, columns)):
        from splinterjax.kernels.mosaic import row_kernels

        return row_kernels.point_slopes(mixture, columns)
    return each_item(_plain_point_slopes, mixture, columns)


@per_device
def _slopes(
    wanted: tuple[bool, bool], mixture: Whitened, rows: Array, weights: Array
) -> tuple[Whitened, Array]:
    """The gradient of Σ weights · log density, in the mixture and in the rows."""
    in_mixture, in_rows = wanted
    if in_rows and not suits_lanes(mixture, len(rows)):  # one pass of autodiff finds both

        def density(own: Whitened, rows: Array) -> Array:
            return _differentiable(_mixed, own if in_mixture else mixture, rows)

        return jax.vjp(density, mixture, rows)[1](weights)

    def tile(start: Array, length: int) -> Array:
        slopes = tile_point_slopes(mixture, take_rows_tile(rows, start, length).T)
        return slopes.T * take_tile(weights, start, length)[:, None]

    return (
        density_slopes(mixture, rows, weights) if in_mixture else mixture,
        in_tiles(tile, len(rows), row_tile_length(mixture, len(rows))) if in_rows else rows,
    )


def _of_one_type(mixture: Whitened, rows: Array) -> tuple[Whitened, Array]:
    dtype = max(mixture.means.dtype, rows.dtype, key=lambda each: each.itemsize)
    return jax.tree.map(lambda x: x.astype(dtype), (mixture, rows))


@tuned_form_of(formulas.log_density)
def log_density(mixture: Whitened, rows: Float[Array, "n p"]) -> Float[Array, " n"]:
    """`formulas.log_density`, in bounded memory. Sharded rows stay on their devices."""
    if not len(rows):
        return formulas.log_density(mixture, rows)
    forms = _tuned_log_density, _slopes, partial(_differentiable, _mixed)
    return with_pullback(*forms, *_of_one_type(mixture, rows))


@tuned_form_of(formulas.responsibilities)
def responsibilities(mixture: Whitened, rows: Float[Array, "n p"]) -> Float[Array, "n k"]:
    """`formulas.responsibilities`, in the same way."""
    return _differentiable(_chances, *_of_one_type(mixture, rows))


def _log_ratios_in_tiles(f: Whitened, g: Whitened, factors: Array, *draws: Array) -> Array:
    both, split = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), f, g), len(f.weights)

    @jax.checkpoint
    def tile(draws: tuple[Array, Array]) -> Array:
        nudges = colour(jnp.zeros_like(f.means), factors, *draws)
        squares = column_squares(both, f.means[draws[0]].T, nudges)
        return g.mix(squares[split:]) - f.mix(squares[:split])

    return map_tiles(tile, draws, tile_length(len(draws[0]), row_bytes(f) + row_bytes(g), 128))


@tuned_form_of(formulas.log_ratios)
@kernel(_log_ratios_in_tiles)
def log_ratios(f: Whitened, g: Whitened, factors: Array, chosen: Array, normals: Array) -> Array:
    """`formulas.log_ratios`, in bounded memory."""
    args, draws = (f, g, factors, chosen, normals), chosen.shape[1]
    if suits_lanes(f, draws, batch_length(args)):
        from splinterjax.kernels.mosaic import row_kernels

        return row_kernels.log_ratios(*args)
    item_bytes = draws * (row_bytes(f) + row_bytes(g))
    return batch_in_tiles(partial(each_item, _log_ratios_in_tiles), args, item_bytes)
