"""Pair tables and their gradients from `lane_tables`, for a batch of mixtures on a recent GPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import custom_vjp_primal_tree_values

from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels import lane_algebra, lane_tables
from splinterjax.kernels.lane_algebra import as_symmetric, lower_entries, side
from splinterjax.kernels.lane_tables import Components
from splinterjax.kernels.pairs import Gaussians, Pairs, Table

# A gradient holds two triangles in registers, and from here on too much of them spills.
MAX_DIM = 16


@jax.custom_vjp
def _packed(means: Array, covariances: Array) -> Components:
    return jnp.hstack([lower_entries(covariances), means])


def _unpacked(_: None, slopes: Components) -> tuple[Array, Array]:
    dim = side(slopes.shape[1])
    return slopes[:, -dim:], as_symmetric(slopes)


_packed.defvjp(lambda *moments: (_packed(*moments), None), _unpacked)


@jax.custom_vjp
def _inverted(gaussians: Components) -> Components:
    return lane_tables.each(lane_algebra.inverted, gaussians.shape[1] + 1, gaussians)


def _inverted_slopes(inverted: Components, slopes: Components) -> tuple[Components]:
    entries = inverted.shape[1] - 1
    return (lane_tables.each(lane_algebra.inverted_slopes, entries, inverted, slopes),)


_inverted.defvjp(lambda gaussians: (_inverted(gaussians),) * 2, _inverted_slopes)


@pytree
class _Part:
    """One mixture's components, and whether they are being differentiated."""

    value: Components
    perturbed: bool = static()


def _for_moving(parts: list[_Part], slopes_of: Callable[[Array, slice], Array | None]) -> list[Any]:
    """The gradient of each part that is being differentiated, from it and its place."""
    ends = np.cumsum([0] + [len(part.value) for part in parts])
    return [
        slopes_of(part.value, slice(start, end)) if part.perturbed else None
        for part, start, end in zip(parts, ends[:-1], ends[1:], strict=True)
    ]


def _with_slopes(slopes: Callable[..., tuple]) -> Callable[..., Any]:
    """Give a table of lists of parts its gradient, `slopes(weights, *lists)`."""

    def decorate(function: Callable[..., Table]) -> Any:
        def forward(rows: int, *lists: list[Any]) -> tuple[Table, Any]:
            kept = [[_Part(part.value, part.perturbed) for part in parts] for parts in lists]
            return function(rows, *custom_vjp_primal_tree_values(lists)), kept

        table = jax.custom_vjp(function, nondiff_argnums=(0,))
        table.defvjp(forward, lambda _, kept, weights: slopes(weights, *kept), symbolic_zeros=True)
        return table

    return decorate


def _joined(parts: list[_Part]) -> Components:
    return jnp.concatenate([part.value for part in parts])


def _crossed_slopes(weights: Table, left: list[_Part], right: list[_Part]) -> tuple:
    def as_row(part: Array, place: slice) -> Array | None:
        if place.start >= len(weights):
            return None
        return lane_tables.sums(
            lane_algebra.crossed_row_slopes, part, _joined(right), weights[place]
        )

    def as_column(part: Array, place: slice) -> Array:
        return lane_tables.sums(
            lane_algebra.crossed_column_slopes, part, _joined(left), weights[:, place].T
        )

    return _for_moving(left, as_row), _for_moving(right, as_column)


@_with_slopes(_crossed_slopes)
def _crossed(rows: int, left: list[Components], right: list[Components]) -> Table:
    sides = jnp.concatenate(left), jnp.concatenate(right)
    return lane_tables.table(lane_algebra.crossed, rows, *sides)


def _convolved_slopes(weights: Table, parts: list[_Part]) -> tuple:
    rows, components = weights.shape

    def of_part(part: Array, place: slice) -> Array:
        # The table is symmetric, so a component's column and its row share their eliminations.
        own = weights[:, place].T
        if place.start < rows:
            own = jnp.pad(own, ((0, 0), (0, components - rows))) + weights[place]
        return lane_tables.sums(lane_algebra.overlap_slopes, part, _joined(parts), own)

    return (_for_moving(parts, of_part),)


@_with_slopes(_convolved_slopes)
def _convolved(rows: int, parts: list[Components]) -> Table:
    joined = jnp.concatenate(parts)
    return lane_tables.table(lane_algebra.overlap, rows, joined, joined)


class LanePairs(Pairs):
    """The rows must be whole parts, and derivatives are in reverse mode."""

    def __init__(self, *parts: Gaussians) -> None:
        super().__init__(*parts)
        self._packed = [_packed(part.means, part.covariances) for part in parts]

    def _crossed(self, rows: int) -> tuple[Table, Array]:
        inverted = [_inverted(part) for part in self._packed]
        logdets = jnp.concatenate([part[:, -1] for part in inverted])
        return _crossed(rows, self._packed, inverted), logdets

    def _convolved(self, rows: int) -> Table:
        return _convolved(rows, self._packed)
