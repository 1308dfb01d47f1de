"""Rows set against wide diagonal components, by matrix products about one common centre.

Expanding (x − μ)² cancels digits for a tight component that lies far from the centre. So each
operation takes such components by themselves, about their own means, as its docstring does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.runtime.loops import when
from splinterjax.kernels.runtime.tiles import materialise

# The most that a mean may lie from the centre, in its own variances: on average over the columns,
# and in any one of them. Rounding errors grow by these factors.
_MAX_REACH, _MAX_COLUMN_REACH = 64.0, 2.0**11


class Expansion(NamedTuple):
    """What the products need of a mixture, which is found once for all its rows."""

    means: Float[Array, "k p"]
    precisions: Float[Array, "k p"]
    centre: Float[Array, " p"]
    cancels: Bool[Array, " k"]


class Powers(NamedTuple):
    """Points, and a table of their squared offsets from the centre beside the offsets."""

    rows: Float[Array, "n p"]
    nudges: Float[Array, "n p"] | None
    table: Float[Array, "n _"]


def expand(weights: Array, means: Array, whiteners: Float[Array, "k p"]) -> Expansion:
    """The expansion about the mixture's overall mean."""
    centre = lax.stop_gradient(matmul(weights, means) / weights.sum())
    reach = ((means - centre[None]) * whiteners) ** 2
    cancels = (reach.mean(axis=1) > _MAX_REACH) | (reach.max(axis=1) > _MAX_COLUMN_REACH)
    return Expansion(means, whiteners**2, centre, cancels)


def mended(cancels: Array, exact: Callable[..., Any], found: Array, *parts: Array) -> Array:
    """`found`, with `exact` of a component's `parts` in the place of each row that `cancels`."""

    @jax.checkpoint
    def mend(own: tuple[Array, ...]) -> Array:
        return when(own[0], partial(exact, *own[2:]), own[1])

    return when(cancels.any(), lambda: lax.map(mend, (cancels, found, *parts)), found)


def _offsets(rows: Array, nudges: Array | None, origin: Array) -> Array:
    return rows - origin[None] if nudges is None else (rows - origin[None]) + nudges


def powers(expansion: Expansion, rows: Float[Array, "n p"], nudges: Array | None = None) -> Powers:
    """The points `rows + nudges`, with their offsets from the centre and the squares of those."""
    offsets = _offsets(rows, nudges, expansion.centre)[:, None]
    both = offsets * jnp.where(jnp.arange(2)[None, :, None] == 0, offsets, 1)
    return Powers(rows, nudges, materialise(both).reshape(len(rows), -1))


def squares(expansion: Expansion, points: Powers) -> Float[Array, "k n"]:
    """`(((rows - means[:, None]) + nudges) ** 2 * precisions[:, None]).sum(axis=2)`."""
    means, precisions, centre, cancels = expansion

    def exact(mean: Array, precision: Array) -> Array:
        return matmul(_offsets(points.rows, points.nudges, mean) ** 2, precision)

    reaches = means - centre[None]
    pulls = reaches * precisions
    found = matmul(points.table, jnp.hstack([precisions, -2 * pulls]).T).T
    return mended(cancels, exact, found + (reaches * pulls).sum(1)[:, None], means, precisions)


def scatter(
    expansion: Expansion, points: Powers, shares: Float[Array, "k n"]
) -> Float[Array, "k 2 p"]:
    """`einsum("kn,ckni->kci", shares, [d**2, d])`, for `d = rows - means[:, None]`."""
    means, _, centre, cancels = expansion

    def exact(mean: Array, shares: Array) -> Array:
        offsets = points.rows - mean[None]
        return jnp.stack([matmul(shares, offsets**2), matmul(shares, offsets)])

    second, first = jnp.split(matmul(shares, points.table), 2, axis=1)
    reaches = means - centre[None]
    steps = first - shares.sum(axis=1, keepdims=True) * reaches
    found = jnp.stack([second - reaches * (first + steps), steps], axis=1)
    return mended(cancels, exact, found, means, shares)
