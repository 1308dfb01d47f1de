"""EM's two products for wide covariance matrices on a CPU, without the parts that are zero."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from splinterjax.core.arrays import einsum, matmul
from splinterjax.core.numerics import ceil_div, round_up
from splinterjax.kernels.gaussian.diagonal import mended
from splinterjax.kernels.linalg.sums import total
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.tiles import map_tiles, materialise

TILE_ROWS = 512
_CHUNK_ROWS = 256
_MAX_BANDS, _MIN_BAND_ROWS = 6, 32
_MAX_REACH = 2.0**11  # whitened points err by this many roundings


class Bands(NamedTuple):
    """All the whiteners, stacked in bands of rows that stop at the diagonal, and one centre."""

    means: Float[Array, "k p"]
    whiteners: Float[Array, "k p p"]
    centre: Float[Array, " p"]
    bands: list[Array]
    whitened_means: list[Array]
    cancels: Bool[Array, " k"]


def cut_bands(weights: Array, means: Array, whiteners: Float[Array, "k p p"]) -> Bands:
    """What `squares` needs of a mixture, which is found once for all its rows."""
    dim, centre = means.shape[1], matmul(weights, means) / weights.sum()
    width = max(round_up(ceil_div(dim, _MAX_BANDS), 16), _MIN_BAND_ROWS)
    edges = list(itertools.pairwise([*range(0, dim - width // 2, width), dim]))
    terms = whiteners * (means - centre[None])[:, None]
    shifts, cancels = terms.sum(axis=2), jnp.abs(terms).sum(axis=2).max(axis=1) > _MAX_REACH
    bands = [whiteners[:, a:b, :b].reshape(-1, b) for a, b in edges]
    return Bands(means, whiteners, centre, bands, [shifts[:, a:b] for a, b in edges], cancels)


def squares(cut: Bands, rows: Float[Array, "n p"]) -> Float[Array, "k n"]:
    """`((whiteners @ (rows - means[:, None]).mT) ** 2).sum(axis=1)`."""

    def of_tile(rows: Array) -> Array:
        flat = materialise((rows - cut.centre[None]).T.ravel())
        columns = flat.reshape(rows.shape[::-1])

        def of_band(band: Array, shifts: Array) -> Array:
            whitened = matmul(band, columns[: band.shape[1]]).reshape(*shifts.shape, -1)
            return jnp.sum((whitened - shifts[:, :, None]) ** 2, axis=1)

        return total(map(of_band, cut.bands, cut.whitened_means)).T

    def exact(mean: Array, whitener: Array) -> Array:
        return jnp.sum(einsum("ij,nj->ni", whitener, rows - mean[None]) ** 2, axis=1)

    found = map_tiles(of_tile, rows, TILE_ROWS).T
    return mended(cut.cancels, exact, found, cut.means, cut.whiteners)


def is_significant(shares: Float[Array, "k n"]) -> Bool[Array, "k n"]:
    """All but the shares that together are less than the rounding of their component's total."""
    return ~(shares <= jnp.finfo(shares.dtype).eps * shares.mean(axis=1, keepdims=True))


def sparse_scatter(
    means: Float[Array, "k p"], rows: Float[Array, "n p"], shares: Float[Array, "k n"]
) -> Float[Array, "k p+1 p"]:
    """The `scatter` of `Moments` about the means, from the significant shares alone."""
    count, dim = rows.shape
    length = min(_CHUNK_ROWS, count)
    ranks = jnp.cumsum(is_significant(shares), axis=1, dtype=jnp.int32)

    def of_component(own: tuple[Array, Array, Array]) -> Array:
        mean, shares, ranks = own

        def add_chunk(number: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            places = jnp.searchsorted(ranks, number * length + jnp.arange(length), side="right")
            chosen = jnp.where(places < count, shares[places], 0)
            offsets = materialise(rows[places] - mean[None])
            weighted = materialise(chosen[:, None] * offsets)
            return sums[0] + matmul(weighted.T, offsets), sums[1] + matmul(chosen, offsets)

        zeros = jnp.zeros((dim, dim), rows.dtype), jnp.zeros(dim, rows.dtype)
        return jnp.vstack(loops.fori_loop(0, -(-ranks[-1] // length), add_chunk, zeros))

    return lax.map(of_component, (means, shares, ranks))
