"""EM's two steps: the weighted moments of rows under a mixture, and the mixture that they give."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import einsum
from splinterjax.core.pytrees import pytree, static
from splinterjax.kernels.gaussian.densities import log_density
from splinterjax.kernels.gaussian.moments import Moments, row_moments
from splinterjax.stats.covariances import (
    DIAGONAL_TYPES,
    from_variances,
    inner,
    inverse_and_logdet,
    outer,
    symmetric,
    variances,
)
from splinterjax.stats.em.columns import LEAST_DEVIATION, Columns
from splinterjax.stats.mixture import Mixture, whitened

_MOST_SHRINKAGE = 0.75
_AMPLE_ROWS = 3  # for each column; a component that has so many is not shrunk


class Shrinkage(NamedTuple):
    """How far covariances move towards their diagonals: by `share`, or else by their support."""

    share: Array | float | None
    rows: Array | float

    def shares(self, weights: Float[Array, " k"], dim: int) -> Float[Array, " k"]:
        """For components that have these `weights`."""
        if self.share is not None:
            return jnp.full_like(weights, self.share)
        return _MOST_SHRINKAGE * jax.nn.relu(1 - weights * self.rows / (_AMPLE_ROWS * dim))


@pytree
class Constraints:
    """What the M-step holds covariances to: the columns' floors, a shrinkage and a type."""

    columns: Columns
    shrinkage: Shrinkage
    covariance: str = static()


@jax.jit
def moments(mixture: Mixture, rows: Float[Array, "n dim"], weights: Array | None) -> Moments:
    """The E-step, in one pass and bounded memory. Sharded rows stay on their devices."""
    return row_moments(whitened(mixture), rows, weights)


@jax.jit
def likelihood(mixture: Mixture, rows: Array, weights: Array | None) -> tuple[Array, Array]:
    """The rows' summed log-likelihood and their summed weight, without the E-step's moments."""
    densities = log_density(whitened(mixture), rows)
    weights = jnp.ones_like(densities) if weights is None else weights
    return jnp.sum(weights * densities), weights.sum()


def _about_own_means(totals: Array, scatter: Array, is_diagonal: bool) -> tuple[Array, Array]:
    """The step to each component's new mean, and its covariance about that."""
    scaled = scatter / jnp.where(totals > 0, totals, 1)[:, None, None]
    steps, second = scaled[:, -1], scaled[:, 0] if is_diagonal else scaled[:, :-1]
    return steps, symmetric(second) - outer(steps, second)


def _floors(spreads: Array, weights: Array, means: Array, steps: Array, columns: Columns) -> Array:
    """What to add to the variances `spreads`. Every term follows its column's units."""
    eps, dim = jnp.finfo(means.dtype).eps, means.shape[1]
    rounding = eps * jnp.abs(means + columns.offsets[None])
    # The columns' floors come from a sample, which can miss a rare value. No floor may exceed a
    # tenth of the deviation of the whole column, if that varies at all.
    shares = weights[:, None]
    offsets = means - jnp.sum(shares * means, axis=0, keepdims=True)
    most = jnp.sum(shares * (spreads + offsets**2), axis=0, keepdims=True) / 100
    floors = columns.floors[None] ** 2
    least = jnp.where((most > eps**2 * floors) & (most < floors), most, floors)
    least = jnp.maximum(least, (LEAST_DEVIATION * rounding) ** 2)
    # These cover the rounding of the matrix, of the mean and of its step, and no more.
    margin = max(128, 2 * dim) * eps * jnp.abs(spreads) + rounding**2 + 16 * dim * eps * steps**2
    return jnp.maximum(least - spreads, 0) + margin


@jax.jit
def maximise(means: Array, totals: Array, scatter: Array, constraints: Constraints) -> Mixture:
    """The M-step, from the `totals` and `scatter` of `Moments` about `means`."""
    columns, covariance = constraints.columns, constraints.covariance
    steps, spreads = _about_own_means(totals, scatter, covariance in DIAGONAL_TYPES)
    weights, means = totals / totals.sum(), means + steps
    if covariance == "spherical":
        # One column's floor would widen all the others, so the least of them serves.
        spreads = jnp.broadcast_to(spreads.clip(0).mean(axis=1, keepdims=True), spreads.shape)
        floors = _floors(spreads, weights, means, steps, columns)
        return Mixture(weights, means, spreads + floors.min(axis=1, keepdims=True))
    spreads += from_variances(_floors(variances(spreads), weights, means, steps, columns), spreads)
    if covariance == "diag":
        return Mixture(weights, means, spreads)
    support = weights
    if covariance == "tied":
        spreads = jnp.broadcast_to(einsum("k,kij->ij", weights, spreads), spreads.shape)
        support = jnp.ones_like(weights)
    dim = means.shape[1]
    kept = 1 - constraints.shrinkage.shares(support, dim)[:, None, None]
    return Mixture(weights, means, spreads * jnp.where(np.eye(dim, dtype=bool)[None], 1, kept))


def em_loss(mixture: Mixture, rows: Float[Array, "n dim"]) -> Array:
    """Minus the mean log-likelihood, with the gradient of EM's bound, which is its own.

    That gradient comes from the E-step's sums, so it needs no second pass over the rows. The
    weights are not rescaled, so minus each one times its slope is EM's next weight.
    """
    fixed = lax.stop_gradient(mixture)
    sums = moments(fixed, lax.stop_gradient(rows), None)
    totals = sums.totals
    steps, spreads = _about_own_means(totals, sums.scatter, fixed.is_diagonal)
    offsets = (fixed.means - mixture.means) + steps
    precisions, logdets = inverse_and_logdet(mixture.covariances)
    squares = inner(precisions, spreads + outer(offsets, spreads))
    log_weights = jnp.log(jnp.where(totals > 0, mixture.weights, 1))
    bound = jnp.sum(totals * (log_weights - (logdets + squares) / 2)) / sums.weight
    return -sums.mean_log_likelihood - (bound - lax.stop_gradient(bound))
