"""Mosaic kernels over rows, with one row in each lane and the mixture read as scalars.

Arrays have a tuned form's batch axis. Points are stored by column, as (batch, p, n).
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from splinterjax.core.numerics import ceil_div, largest_exponent
from splinterjax.kernels.gaussian.formulas import Moments, Whitened
from splinterjax.kernels.linalg.lane_algebra import (
    Lanes,
    as_symmetric,
    lower_entries,
    lower_times,
    transposed_times,
    triangle,
    whitened_square,
)
from splinterjax.kernels.mosaic import launch as mosaic
from splinterjax.kernels.runtime.dispatch import batch_length

# Two rows to a thread share each load of the mixture.
_WIDTH = 2 * mosaic.THREADS
# Enough blocks to fill a GPU, and few enough that their partial sums are small.
_SUMMING_BLOCKS, _MIN_SUMMED_TILES = 512, 16
_LOWEST, _CAP = float(jnp.finfo(jnp.float32).min), largest_exponent(jnp.float32)


def _pack(matrices: Array, means: Array, *scalars: Array) -> Array:
    """Each component's triangle, its mean and any scalars, in a row of (batch, k, entries)."""
    parts = [lower_entries(matrices), means, *(scalar[..., None] for scalar in scalars)]
    count = batch_length(parts)
    return jnp.concatenate([jnp.broadcast_to(x, (count, *x.shape[1:])) for x in parts], axis=2)


def _pack_mixture(mixture: Whitened) -> Array:
    """A weight of zero is kept apart, so that its component's terms are those of a unit weight."""
    is_used = mixture.weights != 0
    constants = mixture.log_scales + jnp.log(jnp.where(is_used, mixture.weights, 1))
    absences = jnp.where(is_used, jnp.zeros_like(constants), -jnp.inf)
    return _pack(mixture.whiteners, mixture.means, constants, absences)


@dataclasses.dataclass
class _Member:
    """A block's view of one operand: its own member of the batch, or the one that all share."""

    reference: Any
    number: Array

    def __getitem__(self, index: Any) -> Array:
        return self.reference[(self.number if self.reference.shape[0] > 1 else 0, *index)]

    def __setitem__(self, index: Any, value: Array) -> None:
        self.reference[(self.number, *index)] = value

    def scalars(self, row: Array) -> Lanes:
        return [self[row, j] for j in range(self.reference.shape[2])]

    def lanes(self, tile: Any) -> Lanes:
        return [self[j, tile] for j in range(self.reference.shape[1])]


def _launch(body: Callable[..., None], grid: list[int], shapes: list, *operands: Array) -> Lanes:
    """`mosaic.launch` for each member of the batch. The body sees every array as a `_Member`."""

    def block(place: list[Array], *references: Any) -> None:
        body(*place[1:], *(_Member(each, place[0]) for each in references))

    count = batch_length(operands)
    return mosaic.launch(block, [count, *grid], [(count, *shape) for shape in shapes], *operands)


def _at_points(
    body: Callable[..., None], width: int, heights: list[int], mixtures: list, points: list
) -> list[Array]:
    """Run `body(tile, *mixtures, *points, *results)` for each tile of `width` points.

    Each result has so many rows as its height, and a column for each point.
    """
    n = points[0].shape[-1]
    tiles, padded = ceil_div(n, width), [mosaic.pad_lanes(x, width) for x in points]

    def block(number: Array, *members: _Member) -> None:
        body(mosaic.tile(number, width), *members)

    shapes = [(height, tiles * width) for height in heights]
    return [result[..., :n] for result in _launch(block, [tiles], shapes, *mixtures, *padded)]


def _log_density(
    mixture: _Member, dim: int, offsets: Callable[[Lanes], Lanes], keep: Any = None
) -> Array:
    """log Σ exp of the components' terms, in one pass. `keep(component, term)` may store them."""

    def add(component: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        *entries, constant, absence = mixture.scalars(component)
        term = constant - 0.5 * whitened_square(entries[:-dim], offsets(entries[-dim:]))
        if keep:
            keep(component, term)
        term += absence
        peak = jnp.maximum(state[0], term)
        return peak, state[1] * jnp.exp(state[0] - peak) + jnp.exp(term - peak)

    start = mosaic.spread(_LOWEST, _WIDTH), mosaic.spread(0.0, _WIDTH)
    peak, scaled = lax.fori_loop(0, mixture.reference.shape[1], add, start)
    return peak + jnp.log(scaled)


def _less(point: Lanes, mean: Lanes) -> Lanes:
    return [x - centre for x, centre in zip(point, mean, strict=True)]


def log_densities(whitened: Whitened, columns: Array, keep_terms: bool = False) -> list[Array]:
    """The log density of each point as (batch, 1, n), and if asked each component's term."""

    def body(mine: Any, mixture: _Member, points: _Member, *results: _Member) -> None:
        point = points.lanes(mine)

        def keep(component: Array, term: Array) -> None:
            results[1][component, mine] = term

        offsets = partial(_less, point)
        results[0][0, mine] = _log_density(mixture, len(point), offsets, keep_terms and keep)

    heights = [1, whitened.means.shape[1]] if keep_terms else [1]
    return _at_points(body, _WIDTH, heights, [_pack_mixture(whitened)], [columns])


def point_slopes(whitened: Whitened, columns: Array) -> Array:
    """The log density's gradient at each point, −Σ r·Wᵀ·W·d, as (batch, p, n)."""
    densities, terms = log_densities(whitened, columns, keep_terms=True)
    _, k, dim = whitened.means.shape

    def body(mine: Any, *members: _Member) -> None:
        own, points, terms, densities, slopes = members
        point, density = points.lanes(mine), densities[0, mine]

        def add(component: Array, totals: Lanes) -> Lanes:
            *entries, _, absence = own.scalars(component)
            share = jnp.exp(terms[component, mine] + absence - density)
            whitener, offset = entries[:-dim], _less(point, entries[-dim:])
            weighted = [share * z for z in lower_times(whitener, offset)]
            return _less(totals, transposed_times(whitener, weighted))

        zeros = [mosaic.spread(0.0)] * dim
        for j, total in enumerate(lax.fori_loop(0, k, add, zeros)):
            slopes[j, mine] = total

    points = [columns, terms, densities]
    return _at_points(body, mosaic.THREADS, [dim], [_pack_mixture(whitened)], points)[0]


def log_ratios(f: Whitened, g: Whitened, factors: Array, chosen: Array, normals: Array) -> Array:
    """`formulas.log_ratios`."""
    dim = normals.shape[2]

    def body(mine: Any, *members: _Member) -> None:
        f, g, colours, chosen, normals, ratios = members
        (picked,), noise = chosen.lanes(mine), normals.lanes(mine)

        def choose(component: Array, found: Lanes) -> Lanes:
            entries = colours.scalars(component)
            own = lower_times(entries[:-dim], noise) + entries[-dim:]
            is_picked = picked == component
            return [jnp.where(is_picked, new, old) for new, old in zip(own, found, strict=True)]

        zeros = [mosaic.spread(0.0, _WIDTH)] * (2 * dim)
        draw = lax.fori_loop(0, colours.reference.shape[1], choose, zeros)

        def offsets(mean: Lanes) -> Lanes:
            return [x + y for x, y in zip(_less(draw[dim:], mean), draw[:dim], strict=True)]

        ratios[0, mine] = _log_density(g, dim, offsets) - _log_density(f, dim, offsets)

    mixtures = [_pack_mixture(f), _pack_mixture(g), _pack(factors, f.means)]
    draws = [chosen[:, None].astype(jnp.int32), normals.mT]
    return _at_points(body, _WIDTH, [1], mixtures, draws)[0][:, 0]


def _weighted_sums(
    whiten: bool, gaussians: Array, columns: Array, terms: Array, scales: Array
) -> tuple[Array, Array]:
    """`totals` and `scatter`, where `scales` holds s and w of each share w·exp(term − s).

    A block owns one component and a run of tiles, and each thread sums its rows in registers.
    """
    count, (_, dim, n), k = batch_length(terms, scales), columns.shape, terms.shape[1]
    tiles = ceil_div(n, mosaic.THREADS)
    runs = min(ceil_div(_SUMMING_BLOCKS, count * k), ceil_div(tiles, _MIN_SUMMED_TILES))
    run, entries = ceil_div(tiles, runs), triangle(dim) + dim + 1

    def body(number: Array, component: Array, *members: _Member) -> None:
        gaussians, points, terms, scales, sums = members

        def add(step: Array, totals: Lanes) -> Lanes:
            mine = mosaic.tile(jnp.minimum(number * run + step, tiles - 1))
            shift, weight = scales.lanes(mine)
            share = weight * jnp.exp(jnp.minimum(terms[component, mine] - shift, _CAP))
            share = jnp.where(number * run + step < tiles, share, 0.0)
            # These are loaded again each time, since registers are scarcer than cache.
            own = gaussians.scalars(component)
            offset = _less(points.lanes(mine), own[-dim:])
            weighted = [share * x for x in (lower_times(own[:-dim], offset) if whiten else offset)]
            new = [weighted[i] * offset[j] for i in range(dim) for j in range(i + 1)]
            return [a + b for a, b in zip(totals, [*new, *weighted, share], strict=True)]

        for entry, total in enumerate(lax.fori_loop(0, run, add, [mosaic.spread(0.0)] * entries)):
            sums[component, entry, mosaic.tile(number)] = total

    padded = (mosaic.pad_lanes(x) for x in (columns, terms, scales))
    shapes = [(k, entries, runs * mosaic.THREADS)]
    sums = _launch(body, [runs, k], shapes, gaussians, *padded)[0].sum(axis=3)
    scatter = as_symmetric(sums[..., : -dim - 1]), sums[:, :, None, -dim - 1 : -1]
    return sums[..., -1], jnp.concatenate(scatter, axis=2)


def partial_sum_bytes(mixture: Whitened) -> int:
    """The least that `moments` stores for a member of its batch, however few rows that has."""
    _, k, dim = mixture.means.shape
    return k * triangle(dim + 1) * mosaic.THREADS * mixture.means.itemsize


def moments(whiten: bool, mixture: Whitened, columns: Array, weights: Array) -> Moments:
    """`tile_moments`, in one pass for the densities and one for the sums."""
    weights = jnp.broadcast_to(weights, (batch_length(mixture, columns, weights), weights.shape[1]))
    densities, terms = log_densities(mixture, columns, keep_terms=True)
    scales = jnp.stack(jnp.broadcast_arrays(densities[:, 0], weights), axis=1)
    gaussians = _pack(mixture.whiteners, mixture.means) if whiten else mixture.means
    sums = _weighted_sums(whiten, gaussians, columns, terms, scales)
    return Moments(*sums, jnp.sum(weights * densities[:, 0], axis=1), weights.sum(axis=1))
