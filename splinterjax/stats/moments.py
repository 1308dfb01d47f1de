"""EM's two steps: the weighted moments of rows under a mixture, and the mixture that they give."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.kernels.moments import Moments, row_moments
from splinterjax.stats.covariances import (
    from_variances,
    inner,
    inverse_and_logdet,
    outer,
    symmetric,
    variances,
)
from splinterjax.stats.mixture import Mixture, whitened

_RELATIVE_FLOOR = 1e-4


@jax.jit
def moments(mixture: Mixture, rows: Float[Array, "n dim"], weights: Array | None) -> Moments:
    """The E-step, in one pass and bounded memory. Sharded rows stay on their devices."""
    return row_moments(whitened(mixture), rows, weights)


def _about_own_means(totals: Array, scatter: Array, like: Array) -> tuple[Array, Array]:
    """The step to each component's new mean, and its covariance about that."""
    scaled = scatter / jnp.where(totals > 0, totals, 1)[:, None, None]
    steps, second = scaled[:, -1], scaled[:, 0] if like.ndim == 2 else scaled[:, :-1]
    return steps, symmetric(second) - outer(steps, like)


@jax.jit
def maximise(means: Array, totals: Array, scatter: Array, gaps: Float[Array, " dim"]) -> Mixture:
    """The M-step, from `weighted_sums` about `means`.

    Each variance gets a floor from itself, from the column's `gaps` between values, and from
    the rounding of the mean and of its step. So the fit follows the data's units.
    """
    steps, covariances = _about_own_means(totals, scatter, scatter[:, :-1])
    means, eps = means + steps, jnp.finfo(means.dtype).eps
    floor = jnp.maximum(_RELATIVE_FLOOR * gaps[None] ** 2, (16 * eps * means) ** 2)
    floor = (
        floor + _RELATIVE_FLOOR * jnp.abs(variances(covariances)) + 16 * len(gaps) * eps * steps**2
    )
    return Mixture(totals / totals.sum(), means, covariances + from_variances(floor, covariances))


def em_loss(mixture: Mixture, rows: Float[Array, "n dim"]) -> Array:
    """Minus the mean log-likelihood, with the gradient of EM's bound, which is its own.

    That gradient comes from the E-step's sums, so it needs no second pass over the rows.
    """
    fixed = lax.stop_gradient(mixture)
    sums = moments(fixed, lax.stop_gradient(rows), None)
    totals, (steps, spreads) = (
        sums.totals,
        _about_own_means(sums.totals, sums.scatter, fixed.covariances),
    )
    offsets = (fixed.means - mixture.means) + steps
    precisions, logdets = inverse_and_logdet(mixture.covariances)
    squares = inner(precisions, spreads + outer(offsets, spreads))
    log_weights = jnp.log(jnp.where(totals > 0, mixture.weights, 1))
    bound = jnp.sum(totals * (log_weights - (logdets + squares) / 2)) / sums.weight
    return -sums.mean_log_likelihood - (bound - lax.stop_gradient(bound))
