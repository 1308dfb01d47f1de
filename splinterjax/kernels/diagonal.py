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
from splinterjax.kernels.batching import when

# The most that a mean may lie from the centre, in its own variances: on average over the columns,
# and in any one of them. Rounding errors grow by these factors.
_MAX_REACH, _MAX_COLUMN_REACH = 64.0, 2.0**11


class Expansion(NamedTuple):
    """What the products need of a mixture, which is found once for all its rows."""

    means: Float[Array, "k p"]
    precisions: Float[Array, "k p"]
    centre: Float[Array, " p"]
    cancels: Bool[Array, " k"]


def expand(weights: Array, means: Array, whiteners: Float[Array, "k p"]) -> Expansion:
    """The expansion about the mixture's overall mean."""
    centre = lax.stop_gradient(matmul(weights, means) / weights.sum())
    reach = ((means - centre[None]) * whiteners) ** 2
    cancels = (reach.mean(axis=1) > _MAX_REACH) | (reach.max(axis=1) > _MAX_COLUMN_REACH)
    return Expansion(means, whiteners**2, centre, cancels)


def _mended(cancels: Array, exact: Callable[..., Any], found: Array, *parts: Array) -> Array:
    """`found`, with `exact` of a component's `parts` in the place of each row that `cancels`."""

    @jax.checkpoint
    def mend(own: tuple[Array, ...]) -> Array:
        return when(own[0], partial(exact, *own[2:]), own[1])

    return when(cancels.any(), lambda: lax.map(mend, (cancels, found, *parts)), found)


def squares(
    expansion: Expansion, rows: Float[Array, "n p"], nudges: Array | None = None
) -> Float[Array, "k n"]:
    """`(((rows - means[:, None]) + nudges) ** 2 * precisions[:, None]).sum(axis=2)`."""
    means, precisions, centre, cancels = expansion

    def offsets(origin: Array) -> Array:
        return rows - origin[None] if nudges is None else (rows - origin[None]) + nudges

    def exact(mean: Array, precision: Array) -> Array:
        return matmul(offsets(mean) ** 2, precision)

    points, reaches = offsets(centre), means - centre[None]
    pulls = reaches * precisions
    found = matmul(points**2, precisions.T) - 2 * matmul(points, pulls.T)
    return _mended(cancels, exact, found.T + (reaches * pulls).sum(1)[:, None], means, precisions)


def scatter(
    expansion: Expansion, rows: Float[Array, "n p"], shares: Float[Array, "k n"]
) -> Float[Array, "k 2 p"]:
    """`einsum("kn,ckni->kci", shares, [d**2, d])`, for `d = rows - means[:, None]`."""
    means, _, centre, cancels = expansion

    def sums(origin: Array, shares: Array) -> Array:
        offsets = rows - origin[None]
        return jnp.stack([matmul(shares, offsets**2), matmul(shares, offsets)], axis=-2)

    second, first = sums(centre, shares).swapaxes(0, 1)
    reaches = means - centre[None]
    steps = first - shares.sum(axis=1, keepdims=True) * reaches
    found = jnp.stack([second - reaches * (first + steps), steps], axis=1)
    return _mended(cancels, sums, found, means, shares)
