"""A decoy's starting point: warm, from the target's components, or cold, from its draws."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from splinterjax.core.arrays import matmul
from splinterjax.decoys.parameters import LOGIT_GAIN, Frame, Parameters, frame_at, moved
from splinterjax.kernels.gaussian.sampling import draw_normals
from splinterjax.kernels.runtime import loops
from splinterjax.stats.covariances import from_variances, inverse_and_logdet, outer
from splinterjax.stats.mixture import Mixture, alike

# No component starts at more than e^(2·this) times its weight, however rare it is.
_LOGIT_JITTER = 0.25


def start_draws(dim: int) -> int:
    """A component starts with the errors of a fit to this many draws."""
    return 4 * dim + 8


def sources(target: Mixture, components: int) -> Int[Array, " components"]:
    """The target's component from which each of the decoy's starts: all in turn, heaviest first."""
    return jnp.argsort(-target.weights)[np.arange(components) % target.components]


def _sampling_errors(key: Array, frame: Frame) -> Parameters:
    """The errors of moments that are fitted to `start_draws` draws, by Bartlett's decomposition.

    Its χ² variables are taken as log-normal. No rows are drawn, so this suits any width.
    """
    (components, dim), dtype = frame.means.shape, frame.means.dtype
    normals = draw_normals(key, (components, 1 + dim + frame.factors[0].size), dtype)
    logits, means, factors = jnp.split(normals, [1, 1 + dim], axis=1)
    draws, factors = start_draws(dim), factors.reshape(frame.factors.shape)
    if frame.is_diagonal:
        factors /= math.sqrt(2 * draws)
    else:
        freedom = draws - 1 - jnp.arange(dim, dtype=dtype)[None, None]
        pivots = jnp.log((freedom - 1) / (draws - 1)) / 2 + factors / jnp.sqrt(2 * freedom)
        on_diagonal = jnp.eye(dim, dtype=bool)[None]
        factors = jnp.where(on_diagonal, pivots, factors * math.sqrt(dim / draws))
    logits = _LOGIT_JITTER / LOGIT_GAIN * jnp.tanh(logits[:, 0])
    return Parameters(logits, means / math.sqrt(draws), factors)


def copied_frame(target: Mixture, components: int) -> Frame:
    """The target itself with more components. The copies of a source share its weight."""
    chosen, ranks = sources(target, components), np.arange(components) % target.components
    frame = jax.tree.map(lambda leaf: leaf[chosen], frame_at(target))
    copies = np.bincount(ranks)[ranks].astype(frame.logits.dtype)
    return frame._replace(logits=frame.logits - np.log(copies))


def _merged_with(mixture: Mixture, index: Array) -> Mixture:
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


def _merging_costs(mixture: Mixture, logdets: Array, index: Array) -> tuple[Array, Array]:
    """Runnalls' bound on the KL that each merge with `index` adds, and that one's own logdet."""
    merged = inverse_and_logdet(_merged_with(mixture, index).covariances)[1]
    own = merged[index]
    costs = mixture.weights * (merged - logdets) + mixture.weights[index] * (merged - own)
    return costs.at[index].set(jnp.inf), own


def _merged_down(target: Mixture, components: int) -> Mixture:
    """Runnalls' (2007) greedy merging of pairs, which keeps the overall mean and covariance."""
    (target,), count = alike(target), target.components

    def merge(_: Array, carry: tuple[Mixture, Array, Array, Array]) -> tuple:
        mixture, logdets, costs, is_left = carry
        best = jnp.argmin(jnp.where(is_left[:, None] & is_left[None], costs, jnp.inf))
        kept, gone = jnp.divmod(best, count)
        merged = _merged_with(mixture, gone)
        mixture = jax.tree.map(lambda old, new: old.at[kept].set(new[kept]), mixture, merged)
        row, own = _merging_costs(mixture, logdets, kept)
        costs = costs.at[kept].set(row).at[:, kept].set(row)
        return mixture, logdets.at[kept].set(own), costs, is_left.at[gone].set(False)

    logdets = inverse_and_logdet(target.covariances)[1]
    costs = lax.map(lambda index: _merging_costs(target, logdets, index)[0], jnp.arange(count))
    start = target, logdets, costs, jnp.ones(count, bool)
    mixture, _, _, is_left = loops.fori_loop(0, count - components, merge, start)
    (left,) = jnp.nonzero(is_left, size=components)
    return jax.tree.map(lambda leaf: leaf[left], mixture)


def warm_frame(key: Array, target: Mixture, components: int) -> Frame:
    """A copy of the target in which each component has errors of its own.

    With too few components for a copy, it is Runnalls' merging of the target's.
    """
    if components < target.components:
        return frame_at(_merged_down(target, components))
    frame = copied_frame(target, components)
    return moved(frame, _sampling_errors(key, frame))


def cold_frame(key: Array, target: Mixture, components: int) -> Frame:
    """Equal weights, draws of the target as means, and its overall covariance for each."""
    if target.is_diagonal:
        offsets = target.means - target.mean()[None]
        overall = matmul(target.weights, target.covariances + offsets**2)
    else:
        overall = target.covariance()
        # Between very distant components, rounding could leave a matrix that is not definite.
        overall += jnp.diag(4 * target.dim * jnp.finfo(overall.dtype).eps * jnp.diag(overall))
    one = frame_at(Mixture(jnp.ones(1, overall.dtype), target.mean()[None], overall[None]))
    frame = jax.tree.map(lambda leaf: jnp.repeat(leaf, components, axis=0), one)
    return frame._replace(means=lax.stop_gradient(target).sample(key, components))


STARTS = {"warm": warm_frame, "cold": cold_frame}
