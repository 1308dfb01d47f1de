"""Runnalls' reduction of a mixture: merge the two components that cost least, again and again."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from splinterjax.kernels.runtime import loops
from splinterjax.stats.covariances import from_variances, inverse_and_logdet, outer
from splinterjax.stats.mixture import Mixture, alike


def _merged(mixture: Mixture, index: Array) -> Mixture:
    """Each component merged with the one at `index`, keeping the pair's weight and moments."""
    weights, own = mixture.weights + mixture.weights[index], mixture.covariances
    share = jnp.where(weights > 0, mixture.weights[index] / weights, 0.5)[:, None]
    offsets = mixture.means[index][None] - mixture.means
    between = jnp.sqrt(share * (1 - share)) * offsets
    # Between very distant means, rounding could leave a matrix that is not definite.
    floor = from_variances(4 * mixture.dim * jnp.finfo(own.dtype).eps * between**2, own)
    part = jnp.expand_dims(share, range(2, own.ndim))
    covariances = (1 - part) * own + part * own[index][None] + outer(between, own) + floor
    return Mixture(weights, mixture.means + share * offsets, covariances)


def _costs(mixture: Mixture, logdets: Array, index: Array) -> tuple[Array, Array]:
    """Runnalls' bound on the KL that each merge with `index` adds, and that one's own logdet."""
    merged = inverse_and_logdet(_merged(mixture, index).covariances)[1]
    own = merged[index]
    costs = mixture.weights * (merged - logdets) + mixture.weights[index] * (merged - own)
    return costs.at[index].set(jnp.inf), own


def merge_down(target: Mixture, components: int) -> Mixture:
    """The greedy merging of Runnalls (2007), which keeps the overall mean and covariance."""
    (target,), count = alike(target), target.components

    def merge(_: Array, carry: tuple[Mixture, Array, Array, Array]) -> tuple:
        mixture, logdets, costs, is_left = carry
        best = jnp.argmin(jnp.where(is_left[:, None] & is_left[None], costs, jnp.inf))
        kept, gone = jnp.divmod(best, count)
        merged = _merged(mixture, gone)
        mixture = jax.tree.map(lambda old, new: old.at[kept].set(new[kept]), mixture, merged)
        row, own = _costs(mixture, logdets, kept)
        costs = costs.at[kept].set(row).at[:, kept].set(row)
        return mixture, logdets.at[kept].set(own), costs, is_left.at[gone].set(False)

    logdets = inverse_and_logdet(target.covariances)[1]
    costs = lax.map(lambda index: _costs(target, logdets, index)[0], jnp.arange(count))
    start = target, logdets, costs, jnp.ones(count, bool)
    mixture, _, _, is_left = loops.fori_loop(0, count - components, merge, start)
    (left,) = jnp.nonzero(is_left, size=components)
    return jax.tree.map(lambda leaf: leaf[left], mixture)
