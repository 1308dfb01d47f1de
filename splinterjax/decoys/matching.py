"""The natural gradient of the coupled bound, which leads each component to matched moments.

A coupling φ shares each of the target's components a among the decoy's components b. With φ held
fixed, the bound is least where b has the weight, mean and covariance of the shares that it gets.
The way there is whitened by b itself, so one rate suits any weight, units and conditioning.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import matmul
from splinterjax.decoys.parameters import LOGIT_GAIN, Frame, Parameters, log_weights
from splinterjax.decoys.start import sources, start_draws
from splinterjax.kernels.linalg.covariances import gram, product, traces
from splinterjax.kernels.runtime import loops
from splinterjax.stats.covariances import times, variances
from splinterjax.stats.mixture import Mixture, alike

_SHARPNESS = 32  # how strongly the coupling starts at each b's nearest a
_ROUNDS = 24


class Goal(NamedTuple):
    """The target, with what every step needs of it."""

    target: Mixture
    logdets: Float[Array, " a"]
    is_source: Float[Array, "b a"] | None  # from a cold start, no component has a source


def _logdets(whiteners: Array) -> Array:
    return -2 * jnp.log(variances(whiteners)).sum(axis=1)


def goal_of(target: Mixture, components: int, is_cold: bool) -> Goal:
    """The goal for a decoy of so many components."""
    is_source = jax.nn.one_hot(
        sources(target, components), target.components, dtype=target.means.dtype
    )
    return Goal(alike(target)[0], _logdets(target.factorise()[1]), None if is_cold else is_source)


def _rate(target: Mixture) -> float:
    """The part of the way that a step takes, so that ten leave a total variation near 0.01."""
    start = math.sqrt(max(1, target.covariances[0].size / start_draws(target.dim))) / 4
    return 1 - (0.01 / start) ** 0.1


def _coupling(goal: Goal, kl: Float[Array, "b a"], log_v: Array) -> tuple[Array, Array]:
    """log φ and its bound, by `kl_coupled`'s rounds. Knowing the sources spares all but one.

    A component leaves its source only for one that is nearer by a KL of 1. Otherwise similar
    components of the target would be merged, and a small τ could not be reached.
    """
    log_u = log_weights(goal.target)

    def coupled(preferences: Array) -> tuple[Array, Array]:
        log_psi = log_v[:, None] + jax.nn.log_softmax(preferences, axis=1)
        log_scales = log_u - jax.nn.logsumexp(log_psi - kl, axis=0)
        return log_psi - kl + log_scales[None], jnp.sum(goal.target.weights * log_scales)

    if goal.is_source is not None:
        return coupled(_SHARPNESS * (goal.is_source - kl))
    even = jnp.broadcast_to(log_u, kl.shape)
    return coupled(loops.fori_loop(0, _ROUNDS, lambda _, log_phi: coupled(log_phi)[0], even))


def _redirect_spare(goal: Goal, kl: Float[Array, "b a"], shares: Array) -> Array:
    """Aim the component that would be missed least at the target's worst-served component.

    From a cold start, two components often settle on one of the target's while a third covers two.
    No gradient leads out of that.
    """
    nearest = kl.min(axis=0)
    is_nearest = jnp.arange(len(kl))[:, None] == kl.argmin(axis=0)[None]
    gaps = jnp.where(is_nearest, jnp.inf, kl).min(axis=0) - nearest
    missed = jnp.where(is_nearest, (goal.target.weights * gaps)[None], 0).sum(axis=1)
    worst = jax.nn.one_hot(jnp.argmax(goal.target.weights * nearest), len(nearest), dtype=kl.dtype)
    return shares.at[missed.argmin()].set(worst)


def _covariance_step(whiteners: Array, change: Array, offsets: Float[Array, "b a dim"]) -> Array:
    """The factors' parameters that add `change`, and the scatter of whitened `offsets`."""
    if whiteners.ndim == 2:
        return (whiteners**2 * change + jnp.sum(offsets**2, axis=1)) / 2
    dim = offsets.shape[-1]
    excess = product(product(whiteners, change), whiteners.mT) + product(offsets.mT, offsets)
    return jnp.tril(excess) * jnp.where(jnp.eye(dim, dtype=bool), 0.5, math.sqrt(dim))[None]


def _mean_step(frame: Frame, whiteners: Array, way: Float[Array, "b dim"], rate: float) -> Array:
    """A part of the whitened `way`, but all of it in a column where a part would round away."""
    moves = times(frame.factors, way[:, None])
    is_lost = frame.means[:, None] + rate * moves == frame.means[:, None]
    return rate * way + (1 - rate) * times(whiteners, jnp.where(is_lost, moves, 0))[:, 0]


def natural_gradient(goal: Goal, frame: Frame) -> tuple[Array, Parameters]:
    """The bound on KL(target‖decoy) at the frame's origin, and minus one step from there."""
    target, decoy, rate = goal.target, frame.mixture, _rate(goal.target)
    whiteners = decoy.factorise()[1]
    precisions = whiteners**2 if decoy.is_diagonal else gram(whiteners.mT)
    offsets = times(whiteners, target.means[None] - decoy.means[:, None])
    spreads = traces(precisions, target.covariances) - target.dim
    logdets = _logdets(whiteners)[:, None] - goal.logdets[None]
    kl = (spreads + jnp.sum(offsets**2, axis=2) + logdets) / 2

    log_v = jax.nn.log_softmax(frame.logits)
    log_phi, bound = _coupling(goal, kl, log_v)
    log_totals = jax.nn.logsumexp(log_phi, axis=1)
    shares = jnp.exp(log_phi - log_totals[:, None])
    if goal.is_source is None and decoy.components > target.components:
        shares = _redirect_spare(goal, kl, shares)

    logits = jnp.logaddexp(math.log(1 - rate), math.log(rate) + log_totals - log_v) / LOGIT_GAIN
    means = jnp.sum(shares[:, :, None] * offsets, axis=1)
    within = matmul(shares, target.covariances.reshape(target.components, -1))
    # Subtracting before whitening keeps the digits of an ill-conditioned covariance.
    change = within.reshape(whiteners.shape) - decoy.covariances
    between = jnp.sqrt(shares)[:, :, None] * (offsets - means[:, None])
    factors = _covariance_step(whiteners, change, between)
    return bound, Parameters(-logits, -_mean_step(frame, whiteners, means, rate), -rate * factors)
