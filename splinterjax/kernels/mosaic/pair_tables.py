"""Pair tables and their gradients for a batch of mixtures, from `component_kernels`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.kernels.gaussian.pairs import ComponentPairs, Gaussians, PairTable
from splinterjax.kernels.linalg import lane_algebra
from splinterjax.kernels.linalg.lane_algebra import as_symmetric, lower_entries, side
from splinterjax.kernels.mosaic import component_kernels
from splinterjax.kernels.mosaic.component_kernels import Components

# A gradient holds two triangles in registers, and from here on too much of them spills.
MAX_DIM = 16

# The tables' first two arguments are their rows, and the components that need a gradient.
_table = partial(jax.custom_vjp, nondiff_argnums=(0, 1))


@jax.custom_vjp
def _packed(means: Array, covariances: Array) -> Components:
    return jnp.hstack([lower_entries(covariances), means])


def _unpacked(_: None, slopes: Components) -> tuple[Array, Array]:
    slopes = lax.optimization_barrier(slopes)  # or each half would add up the tables' slopes anew
    return slopes[:, -side(slopes.shape[1]) :], as_symmetric(slopes)


_packed.defvjp(lambda *moments: (_packed(*moments), None), _unpacked)


def _as_rows(weights: PairTable, moving: range) -> Array:
    """The moving components' rows of `weights`, and zeros for those that have none."""
    spare = weights.shape[1] - len(weights)
    return jnp.pad(weights, ((0, spare), (0, 0)))[moving.start : moving.stop]


def _among_all(slopes: Components, moving: range, components: int) -> tuple[Components]:
    return (jnp.pad(slopes, ((moving.start, components - moving.stop), (0, 0))),)


def _crossed_forward(rows: int, moving: range, packed: Components) -> tuple[PairTable, tuple]:
    inverted = component_kernels.each(lane_algebra.inverted, packed.shape[1] + 1, packed)
    return component_kernels.table(lane_algebra.crossed, rows, packed, inverted), (packed, inverted)


def _crossed_slopes(rows: int, moving: range, kept: tuple, weights: PairTable) -> tuple[Components]:
    (packed, inverted), own = kept, slice(moving.start, moving.stop)
    sums = partial(component_kernels.summed_slopes, moving.start)
    slopes = sums(lane_algebra.crossed_column_slopes, inverted, packed, weights[:, own].T)
    slopes = component_kernels.each(
        lane_algebra.inverted_slopes, packed.shape[1], inverted[own], slopes
    )
    if moving.start < rows:
        slopes += sums(lane_algebra.crossed_row_slopes, packed, inverted, _as_rows(weights, moving))
    return _among_all(slopes, moving, len(packed))


_crossed = _table(lambda *arguments: _crossed_forward(*arguments)[0])
_crossed.defvjp(_crossed_forward, _crossed_slopes)


def _convolved_forward(
    rows: int, moving: range, packed: Components
) -> tuple[PairTable, Components]:
    return component_kernels.table(lane_algebra.overlap, rows, packed, packed), packed


def _convolved_slopes(rows: int, moving: range, packed: Components, weights: PairTable) -> tuple:
    own = weights[:, moving.start : moving.stop].T
    # The table is symmetric, so a component's column and its row share their eliminations.
    if moving.start < rows:
        own = jnp.pad(own, ((0, 0), (0, len(packed) - rows))) + _as_rows(weights, moving)
    slopes = component_kernels.summed_slopes(
        moving.start, lane_algebra.overlap_slopes, packed, packed, own
    )
    return _among_all(slopes, moving, len(packed))


_convolved = _table(lambda *arguments: _convolved_forward(*arguments)[0])
_convolved.defvjp(_convolved_forward, _convolved_slopes)


class LanePairs(ComponentPairs):
    """It has gradients in reverse mode alone, and only for the parts that are `moving`."""

    def __init__(self, *parts: Gaussians, moving: tuple[bool, ...]) -> None:
        super().__init__(*parts)
        self._packed = jnp.concatenate([_packed(part.means, part.covariances) for part in parts])
        flags = np.repeat(moving[: len(parts)], [len(part.means) for part in parts])
        places = np.flatnonzero(flags).tolist() or [0]
        self._moving = range(places[0], places[-1] + 1)

    def _crossed(self, rows: int) -> PairTable:
        return _crossed(rows, self._moving, self._packed)

    def _convolved(self, rows: int) -> PairTable:
        return _convolved(rows, self._moving, self._packed)
