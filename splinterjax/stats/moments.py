"""EM's two steps: the weighted moments of rows under a mixture, and the mixture that they give."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import einsum
from splinterjax.core.integers import ceil_div
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.shards import on_shards
from splinterjax.stats.linalg import factor_and_whitener, inner, inverse_and_logdet
from splinterjax.stats.mixture import Mixture, component_log_probs, row_tile_length

_RELATIVE_FLOOR = 1e-4


@pytree
class Moments:
    """Sums over rows, which add across tiles, devices and blocks of a file.

    `totals` is Σ r and `scatter` is Σ r·[d, 1]·dᵀ, for responsibility r and offset d from the
    component's mean. Moments about one common centre are cheaper, but cancel for a tight,
    distant component.
    """

    totals: Float[Array, " k"]
    scatter: Float[Array, "k dim+1 dim"]
    log_likelihood: Float[Array, ""]
    weight: Float[Array, ""]

    def __add__(self, other: "Moments") -> "Moments":
        return jax.tree.map(jnp.add, self, other)

    @property
    def mean_log_likelihood(self) -> Array:
        """Per row, or per unit of sample weight."""
        return self.log_likelihood / self.weight


def weighted_sums(
    offsets: Float[Array, "k dim n"], shares: Float[Array, "k n"]
) -> tuple[Array, Array]:
    """The `totals` and `scatter` of `Moments`."""
    weighted = shares[:, None] * offsets
    scatter = einsum("kin,kjn->kij", weighted, offsets), weighted.sum(axis=2)[:, None]
    return shares.sum(axis=1), jnp.concatenate(scatter, axis=1)


def _local_moments(items: tuple[Array, Array | None], shared: tuple[Mixture, Array]) -> Moments:
    (rows, weights), (mixture, whiteners) = items, shared
    count, (k, dim) = len(rows), mixture.means.shape
    # A tile must be long beside the dim × dim sums that it adds to.
    length = min(row_tile_length(mixture, count, 128 if dim < 64 else 512), count)

    def take(index: Array | int) -> tuple[Array, Array]:
        # The last tile steps back to fit, and gives no weight to the rows that it repeats.
        start = jnp.minimum(index * length, count - length)
        weight = (jnp.arange(length) >= index * length - start).astype(rows.dtype)
        if weights is not None:
            weight = weight * lax.dynamic_slice_in_dim(weights, start, length)
        return lax.dynamic_slice_in_dim(rows, start, length).T.ravel(), weight

    # Each step takes the next tile, flat, or XLA would fuse a strided slice into the arithmetic.
    def add_tile(index: Array, carry: tuple) -> tuple:
        total, lost, (columns, weight) = carry
        offsets = columns.reshape(1, -1, length) - mixture.means[:, :, None]
        terms = component_log_probs(whiteners, offsets) + jnp.log(mixture.weights)[:, None]
        peak = terms.max(axis=0, keepdims=True)
        scaled = jnp.exp(terms - peak)
        density = scaled.sum(axis=0, keepdims=True)
        log_likelihood = jnp.sum(weight[None] * (peak + jnp.log(density)))
        sums = weighted_sums(offsets, scaled * (weight[None] / density))
        new = Moments(*sums, log_likelihood, weight.sum())
        # Kahan's summation: thousands of tiles would otherwise cost float32 several digits.
        new = new + lost
        lost = jax.tree.map(lambda a, b: b - ((a + b) - a), total, new)
        return total + new, lost, take(index + 1)

    empty = Moments(*(jnp.zeros(shape, rows.dtype) for shape in (k, (k, dim + 1, dim), (), ())))
    total = lax.fori_loop(0, ceil_div(count, length), add_tile, (empty, empty, take(0)))[0]
    return jax.tree.map(lambda leaf: leaf[None], total)


@jax.jit
def moments(mixture: Mixture, rows: Float[Array, "n dim"], weights: Array | None) -> Moments:
    """The E-step, in one pass and bounded memory. Sharded rows stay on their devices."""
    _, whiteners = factor_and_whitener(mixture.covariances)
    parts = on_shards(_local_moments, (rows, weights), (mixture, whiteners))
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), parts)


def _about_own_means(totals: Array, scatter: Array) -> tuple[Array, Array]:
    """The step to each component's new mean, and its covariance about that."""
    scaled = scatter / jnp.where(totals > 0, totals, 1)[:, None, None]
    steps, second = scaled[:, -1], scaled[:, :-1]
    return steps, (second + second.mT) / 2 - steps[:, :, None] * steps[:, None]


@jax.jit
def maximise(means: Array, totals: Array, scatter: Array, gaps: Float[Array, " dim"]) -> Mixture:
    """The M-step, from `weighted_sums` about `means`.

    Each variance gets a floor from itself, from the column's `gaps` between values, and from
    the rounding of the mean and of its step. So the fit follows the data's units.
    """
    steps, covariances = _about_own_means(totals, scatter)
    means, eps = means + steps, jnp.finfo(means.dtype).eps
    variances = jnp.abs(jnp.diagonal(covariances, axis1=1, axis2=2))
    floor = jnp.maximum(_RELATIVE_FLOOR * gaps[None] ** 2, (16 * eps * means) ** 2)
    floor = floor + _RELATIVE_FLOOR * variances + 16 * len(gaps) * eps * steps**2
    identity = jnp.eye(len(gaps), dtype=means.dtype)
    return Mixture(totals / totals.sum(), means, covariances + floor[:, None] * identity[None])


def em_loss(mixture: Mixture, rows: Float[Array, "n dim"]) -> Array:
    """Minus the mean log-likelihood, with the gradient of EM's bound, which is its own.

    That gradient comes from the E-step's sums, so it needs no second pass over the rows.
    """
    fixed = lax.stop_gradient(mixture)
    sums = moments(fixed, lax.stop_gradient(rows), None)
    totals, (steps, spreads) = sums.totals, _about_own_means(sums.totals, sums.scatter)
    offsets = (fixed.means - mixture.means) + steps
    precisions, logdets = inverse_and_logdet(mixture.covariances)
    squares = inner(precisions, spreads + offsets[:, :, None] * offsets[:, None])
    log_weights = jnp.log(jnp.where(totals > 0, mixture.weights, 1))
    bound = jnp.sum(totals * (log_weights - (logdets + squares) / 2)) / sums.weight
    return -sums.mean_log_likelihood - (bound - lax.stop_gradient(bound))
