"""EM's two steps: the weighted moments of rows under a mixture, and the mixture that they give."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import einsum
from splinterjax.kernels.gaussian.densities import row_likelihood
from splinterjax.kernels.gaussian.moments import Moments, row_moments
from splinterjax.stats.covariances import (
    from_variances,
    inner,
    inverse_and_logdet,
    outer,
    symmetric,
    variances,
)
from splinterjax.stats.em.columns import Columns
from splinterjax.stats.mixture import Mixture, whitened

COVARIANCE_TYPES = "full", "diag", "tied", "spherical"
DIAGONAL_TYPES = "diag", "spherical"
LEAST_DEVIATION = 4  # in units of a mean's rounding error
_GAP_FLOOR = 1e-3  # the least deviation, in gaps between a column's values


@jax.jit
def moments(mixture: Mixture, rows: Float[Array, "n dim"], weights: Array | None) -> Moments:
    """The E-step, in one pass and bounded memory. Sharded rows stay on their devices."""
    return row_moments(whitened(mixture), rows, weights)


@jax.jit
def likelihood(mixture: Mixture, rows: Float[Array, "n dim"], weights: Array | None) -> Array:
    """The rows' summed log-likelihood and their summed weight, without the E-step's moments."""
    return row_likelihood(whitened(mixture), rows, weights)


def _about_own_means(totals: Array, scatter: Array, is_diagonal: bool) -> tuple[Array, Array]:
    """The step to each component's new mean, and its covariance about that."""
    scaled = scatter / jnp.where(totals > 0, totals, 1)[:, None, None]
    steps, second = scaled[:, -1], scaled[:, 0] if is_diagonal else scaled[:, :-1]
    return steps, symmetric(second) - outer(steps, second)


def _floors(variances: Array, means: Array, steps: Array, columns: Columns) -> Array:
    """What to add to the variances. Every term follows its column's units."""
    eps, dim = jnp.finfo(means.dtype).eps, means.shape[1]
    rounding = eps * jnp.abs(means + columns.offsets[None])
    least = jnp.maximum(_GAP_FLOOR * columns.gaps[None], LEAST_DEVIATION * rounding) ** 2
    # These cover the rounding of the matrix, of the mean and of its step, and no more.
    margin = max(128, 2 * dim) * eps * jnp.abs(variances) + rounding**2 + 16 * dim * eps * steps**2
    return jnp.maximum(least - variances, 0) + margin


@jax.jit(static_argnums=4)
def maximise(
    means: Array, totals: Array, scatter: Array, columns: Columns, covariance: str
) -> Mixture:
    """The M-step, from `weighted_sums` about `means`."""
    steps, spreads = _about_own_means(totals, scatter, covariance in DIAGONAL_TYPES)
    weights, means = totals / totals.sum(), means + steps
    spreads += from_variances(_floors(variances(spreads), means, steps, columns), spreads)
    if covariance == "tied":
        spreads = jnp.broadcast_to(einsum("k,kij->ij", weights, spreads), spreads.shape)
    elif covariance == "spherical":
        spreads = jnp.broadcast_to(spreads.mean(axis=1, keepdims=True), spreads.shape)
    return Mixture(weights, means, spreads)


def em_loss(mixture: Mixture, rows: Float[Array, "n dim"]) -> Array:
    """Minus the mean log-likelihood, with the gradient of EM's bound, which is its own.

    That gradient comes from the E-step's sums, so it needs no second pass over the rows.
    """
    fixed = lax.stop_gradient(mixture)
    sums = moments(fixed, lax.stop_gradient(rows), None)
    totals, (steps, spreads) = (
        sums.totals,
        _about_own_means(sums.totals, sums.scatter, fixed.is_diagonal),
    )
    offsets = (fixed.means - mixture.means) + steps
    precisions, logdets = inverse_and_logdet(mixture.covariances)
    squares = inner(precisions, spreads + outer(offsets, spreads))
    log_weights = jnp.log(jnp.where(totals > 0, mixture.weights, 1))
    bound = jnp.sum(totals * (log_weights - (logdets + squares) / 2)) / sums.weight
    return -sums.mean_log_likelihood - (bound - lax.stop_gradient(bound))
