"""The course of a private fit: which round comes next, and how much of the signal it spends.

Nothing here sees a row. `advance` gets exact sums, and passes them through `release` at once.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from splinterjax.kernels.linalg.exact_sums import carried
from splinterjax.kernels.runtime import loops
from splinterjax.stats.covariances import variances
from splinterjax.stats.mixture import Mixture
from splinterjax.stats.private import rounds
from splinterjax.stats.private.mechanism import ROUNDING_MARGIN, release
from splinterjax.stats.private.rounds import Sums, Whitening

# The share of the whole signal for each round that looks for the rows, and for all of those.
_FINDING_SHARE, _MOST_FOR_FINDING = 0.035, 0.8
# Such a round works at this noise in a whitened variance. For that, its share may grow so much.
_FINDING_NOISE, _MOST_BOOST = 0.38, 4
# Rounds that follow each split, and that end the fit.
_AFTER_SPLIT, _SETTLING = 2, 8
_SETTLED_RATIO = 1.8  # a variance that changes by less has been found
# The share of a round that counts the clipped rows, while finding and afterwards.
_OVERFLOW_SHARES = 0.3, 0.1


class Schedule(NamedTuple):
    """The rounds of a fit. One that is finding the rows repeats until the estimate settles.

    Any other round spends its share of the signal that is still left.
    """

    components: Int[np.ndarray, " rounds"]
    shares: Float[np.ndarray, " rounds"]
    is_finding: Bool[np.ndarray, " rounds"]
    is_pooled: Bool[np.ndarray, " rounds"]


def plan_rounds(classes: int, components: int, finds_rows: bool = True) -> Schedule:
    """Find all the rows and then each class's. Then split the components, and let them settle."""
    sizes = [1] * _AFTER_SPLIT
    while sizes[-1] < components:
        sizes += [min(2 * sizes[-1], components)] * _AFTER_SPLIT
    sizes += [components] * (_SETTLING if components > 1 else 1)
    weights = np.sqrt(sizes)
    if components == 1:
        # Nothing is left to iterate, so the last round is a precise one.
        weights[-1] = 3 if classes == 1 else 30
    shares = weights / np.cumsum(weights[::-1])[::-1]
    finding = finds_rows * min(classes, 2)
    places = np.arange(finding + len(sizes))
    return Schedule(
        np.array([1] * finding + sizes, np.int32),
        np.array([_FINDING_SHARE] * finding + list(shares), np.float32),
        places < finding,
        places < finding - 1,
    )


class FitState(NamedTuple):
    """Each class's estimate so far, and what is left of the schedule and of the signal."""

    key: Array
    estimates: Mixture
    whitenings: Whitening
    counts: Float[Array, " classes"]
    mean_counts: Float[Array, " classes"]  # over the rounds, weighted by their `evidence`
    evidence: Float[Array, ""]
    place: Int[Array, ""]
    signal: Float[Array, ""]
    signal_left: Float[Array, ""]
    boost: Float[Array, ""]  # of the next finding round's share


def _pooled_release(key: Array, exact: Sums, noise: Sums, is_pooled: Array) -> Sums:
    """If the classes are pooled, the first holds all the rows, and the others copy its release."""

    def pool(digits: Array) -> Array:
        total = carried(digits.sum(axis=1, dtype=digits.dtype))
        return jnp.where(is_pooled, jnp.zeros_like(digits).at[:, 0].set(total), digits)

    if exact.counts.shape[1] == 1:
        return release(key, exact, noise)
    sums = release(key, jax.tree.map(pool, exact), noise)
    return jax.tree.map(lambda x: jnp.where(is_pooled, x[:1], x), sums)


def _noise(covariance: str, dim: int, signal: Array, is_finding: Array) -> Sums:
    """The deviations at which a round's sums together spend `signal`."""
    overflow = jnp.where(is_finding, *_OVERFLOW_SHARES).astype(signal.dtype)
    if covariance == "spherical":  # it has no column of its own to widen
        overflow /= 3
    shares = rounds.signal_shares(covariance, dim, overflow)
    return Sums(*(ROUNDING_MARGIN * lax.rsqrt(signal * share) for share in shares))


def _counted(state: FitState, sums: Sums, noise: Sums, size: Array) -> FitState:
    """Every round counts the same rows of a class, so their counts are averaged."""
    in_use = jnp.arange(sums.counts.shape[1]) < size
    found = jnp.where(in_use[None], sums.counts, 0).sum(axis=1)
    news = noise.counts**-2 / size.astype(found.dtype)
    evidence = state.evidence + news
    means = state.mean_counts + news / evidence * (found - state.mean_counts)
    counts = rounds.denoised_counts(means, lax.rsqrt(evidence))
    return state._replace(counts=counts, mean_counts=means, evidence=evidence)


def _next_boost(covariance: str, state: FitState, noise: Sums) -> Array:
    """By how much to raise a finding round's signal, so that few rows can still be seen."""
    dim = state.estimates.dim
    scale = rounds.usual_radius(dim) ** 2 / (dim if covariance == "spherical" else 1)
    needed = state.boost * (scale * noise.second / state.counts[0] / _FINDING_NOISE) ** 2
    # Where even the most would show too little, the signal is better kept for the last rounds.
    return jnp.where(needed < 2 * _MOST_BOOST, needed.clip(1, _MOST_BOOST), 1)


def _is_moving(state: FitState, estimates: Mixture, is_widened: Array) -> Array:
    """Whether a finding round changed the estimates. Of many classes, noise alone moves a few."""
    before, after = (variances(each.covariances[:, 0]) for each in (state.estimates, estimates))
    moved = (after > _SETTLED_RATIO * before) | (before > _SETTLED_RATIO * after) | is_widened
    return moved.any(axis=1).sum() > len(moved) // 6


@jax.jit(static_argnums=0)
def advance(covariance: str, plan: Schedule, state: FitState, exact: Sums) -> FitState:
    """Release one round's sums, and update the estimates from them."""
    (classes, components, dim), whitenings = state.estimates.means.shape, state.whitenings
    size, share, is_finding, is_pooled = (part[state.place] for part in plan)
    last, share = len(plan.shares) - 1, share.astype(state.signal.dtype)
    signal = share * jnp.where(is_finding, state.boost * state.signal, state.signal_left)
    noise, (key, subkey) = _noise(covariance, dim, signal, is_finding), jax.random.split(state.key)
    sums = _pooled_release(subkey, exact, noise, is_pooled)
    state = state._replace(key=key, signal_left=state.signal_left - signal)
    state = _counted(state, sums, noise, size)

    def update(whitening: Whitening, before: Array, count: Array, sums: Sums) -> tuple:
        counts = count * rounds.next_weights(before, sums.counts, count, noise.counts)
        stage = is_finding, state.place == last
        estimate = rounds.noisy_m_step(covariance, whitening, counts, sums, noise, *stage)
        return estimate, rounds.widened(whitening.radii, sums, noise)

    def radii_for(estimates: Mixture) -> Array:
        shares = jnp.ones_like(estimates.weights) if covariance == "tied" else estimates.weights
        return jax.vmap(rounds.affordable)(wanted, shares * state.counts[:, None] / noise.second)

    estimates, wanted = jax.vmap(update)(whitenings, state.estimates.weights, state.counts, sums)
    is_wider = radii_for(estimates)[:, 0] > 1.25 * whitenings.radii[:, 0]
    goes_on = _is_moving(state, estimates, rounds.overflows(sums, noise) & is_wider)
    boost = jnp.where(is_pooled | (classes == 1), _next_boost(covariance, state, noise), 1)
    goes_on |= boost > 1.5 * state.boost
    can_pay = state.signal_left / state.signal - share * (boost + 1) > 1 - _MOST_FOR_FINDING
    repeats = is_finding & goes_on & can_pay
    state = state._replace(
        place=jnp.where(repeats, state.place, state.place + 1),
        boost=jnp.where(repeats, boost, 1),
        evidence=jnp.where(is_pooled & ~repeats, 0, state.evidence),
    )

    if components > 1:
        more = plan.components[jnp.minimum(state.place, last)]
        split = jax.vmap(partial(rounds.split_components, covariance, before=size, after=more))
        estimates = loops.cond(more > size, partial(split, estimates, wanted), lambda: estimates)
    region, units = whitenings.region, whitenings.units
    whitenings = jax.vmap(rounds.whitening_by)(region, units, estimates, radii_for(estimates))
    return state._replace(estimates=estimates, whitenings=whitenings)
