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
from splinterjax.stats.private.rounds import Frame, Sums

# The share of the whole signal for each round that looks for the rows, and for all of those.
_FINDING_SHARE, _MOST_FOR_FINDING = 0.035, 0.8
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


def schedule(classes: int, components: int, finds_rows: bool = True) -> Schedule:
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
        np.int32([1] * finding + sizes),
        np.float32([_FINDING_SHARE] * finding + list(shares)),
        places < finding,
        places < finding - 1,
    )


class Progress(NamedTuple):
    """Each class's estimate so far, and what is left of the schedule and of the signal."""

    key: Array
    estimates: Mixture
    frames: Frame
    counts: Float[Array, " classes"]
    mean_counts: Float[Array, " classes"]  # over the rounds, weighted by their `evidence`
    evidence: Float[Array, ""]
    place: Int[Array, ""]
    signal: Float[Array, ""]
    signal_left: Float[Array, ""]


def _pooled_release(key: Array, exact: Sums, noise: Sums, is_pooled: Array) -> Sums:
    """If the classes are pooled, the first holds all the rows, and the others copy its release."""

    def pool(digits: Array) -> Array:
        total = carried(digits.sum(axis=1, dtype=digits.dtype))
        return jnp.where(is_pooled, jnp.zeros_like(digits).at[:, 0].set(total), digits)

    if exact.counts.shape[1] == 1:
        return release(key, exact, noise)
    sums = release(key, jax.tree.map(pool, exact), noise)
    return jax.tree.map(lambda x: jnp.where(is_pooled, x[:1], x), sums)


@jax.jit(static_argnums=0)
def advance(covariance: str, plan: Schedule, state: Progress, exact: Sums) -> Progress:
    """Release one round's sums, and update the estimates from them."""
    (_, components, dim), dtype = state.estimates.means.shape, state.counts.dtype
    size, share, is_finding, is_pooled = (part[state.place] for part in plan)
    is_last = state.place == len(plan.shares) - 1
    signal = share.astype(dtype) * jnp.where(is_finding, state.signal, state.signal_left)
    overflow = jnp.where(is_finding, *_OVERFLOW_SHARES).astype(dtype)
    shares = rounds.signal_shares(
        covariance, dim, overflow / (3 if covariance == "spherical" else 1)
    )
    noise = Sums(*(ROUNDING_MARGIN * lax.rsqrt(signal * part) for part in shares))
    key, subkey = jax.random.split(state.key)
    sums = _pooled_release(subkey, exact, noise, is_pooled)

    # Every round counts the same rows of a class, so their counts are averaged.
    in_use, news = (jnp.arange(components) < size)[None], noise.counts**-2 / size.astype(dtype)
    found, evidence = jnp.where(in_use, sums.counts, 0).sum(axis=1), state.evidence + news
    mean_counts = state.mean_counts + news / evidence * (found - state.mean_counts)
    counts = rounds.denoised_counts(mean_counts, lax.rsqrt(evidence))
    next_weights = partial(rounds.next_weights, deviation=noise.counts)
    weights = jax.vmap(next_weights)(state.estimates.weights, sums.counts, counts)
    update = partial(
        rounds.updated, covariance, noise=noise, is_finding=is_finding, is_last=is_last
    )
    estimates = jax.vmap(update)(state.frames, weights * counts[:, None], sums)
    wanted = jax.vmap(partial(rounds.widened, noise=noise))(state.frames.radii, sums)

    def affordable(estimates: Mixture) -> Array:
        shares = jnp.ones_like(weights) if covariance == "tied" else estimates.weights
        return jax.vmap(rounds.affordable)(wanted, shares * counts[:, None] / noise.second)

    before, after = (variances(each.covariances[:, 0]) for each in (state.estimates, estimates))
    is_moving = (after > _SETTLED_RATIO * before) | (before > _SETTLED_RATIO * after)
    is_moving |= rounds.overflows(sums, noise) & (
        affordable(estimates)[:, 0] > 1.25 * state.frames.radii[:, 0]
    )
    # Of many classes, noise alone moves a few.
    goes_on = is_moving.any(axis=1).sum() > len(counts) // 6
    signal_left = state.signal_left - signal
    can_pay = signal_left - 2 * signal > (1 - _MOST_FOR_FINDING) * state.signal
    place = jnp.where(is_finding & goes_on & can_pay, state.place, state.place + 1)
    evidence = jnp.where(is_pooled & (place > state.place), 0, evidence)

    if components > 1:
        more = plan.components[jnp.minimum(place, len(plan.shares) - 1)]
        split = jax.vmap(partial(rounds.split, covariance, before=size, after=more))
        estimates = loops.cond(more > size, partial(split, estimates, wanted), lambda: estimates)
    radii = affordable(estimates)
    frames = jax.vmap(rounds.frame_of)(state.frames.region, state.frames.units, estimates, radii)
    return Progress(
        key, estimates, frames, counts, mean_counts, evidence, place, state.signal, signal_left
    )
