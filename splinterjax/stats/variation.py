"""Total variation between mixtures, with an upper confidence bound."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.checks import is_concrete, require_count
from splinterjax.kernels.tiles import map_tiles
from splinterjax.keys import require_key
from splinterjax.stats.linalg import factor_and_whitener
from splinterjax.stats.mixture import (
    Mixture,
    component_log_probs,
    join,
    log_weighted_sum,
    require_mixture,
    row_tile_length,
)
from splinterjax.stats.sampling import choose_components, colour, draw_noise

FAILURE_PROBABILITY = 1e-6
_STAKES = np.array([0.98, 0.8, 0.5, 0.25, 0.12, 0.06, 0.03, 0.01])


class TotalVariation(NamedTuple):
    """An unbiased estimate, and a bound that the true distance exceeds only by rare chance."""

    estimate: Array
    bound: Array


def upper_confidence(values: Array, failure_probability: Array | float) -> Array:
    """A bound on the mean μ of independent `values` in [0, 1]. Small values give a tight one.

    For a stake λ, ∏(1 − λx)/(1 − λμ) has mean 1, so by Markov's inequality it exceeds 1/δ with
    probability at most δ. This solves that for μ, sharing δ among several stakes.
    """
    stakes = _STAKES.astype(values.dtype)
    growth = jnp.mean(jnp.log1p(-stakes[:, None] * values[None]), axis=1)
    margin = jnp.log(len(stakes) / failure_probability).astype(values.dtype) / len(values)
    bound = jnp.min(-jnp.expm1(growth - margin) / stakes).clip(max=1)
    # On a CPU, `min` may drop NaN.
    return jnp.where(jnp.isfinite(growth).all(), bound, jnp.nan)


@partial(jax.jit, static_argnums=3)
def _total_variation(
    key: Array, f: Mixture, g: Mixture, draws: int, failure_probability: Array | float
) -> TotalVariation:
    both, split = join(f, g), f.components
    factors, whiteners = factor_and_whitener(both.covariances)

    @jax.checkpoint
    def shortfall(noise: tuple[Array, Array]) -> Array:
        chosen = choose_components(f.weights, noise[0][:, 0])
        # Means are subtracted from means, so that a distant, tight component keeps its digits.
        spread = colour(jnp.zeros_like(f.means), factors[:split], chosen, noise[1])
        offsets = (f.means[chosen].T[None] - both.means[:, :, None]) + spread.T[None]
        terms, weights = component_log_probs(whiteners, offsets), both.weights[:, None]
        log_f = log_weighted_sum(terms[:split], weights[:split], axis=0)
        log_g = log_weighted_sum(terms[split:], weights[split:], axis=0)
        # This factor is 1. It carries the gradient of the chance of each choice.
        chance = f.weights[chosen] / lax.stop_gradient(f.weights[chosen])
        return -jnp.expm1(jnp.where(log_g > log_f, 0, log_g - log_f)) * chance

    values = map_tiles(shortfall, draw_noise(key, draws, both.means), row_tile_length(both, draws))
    sound = jnp.stack([jnp.isfinite(x).all() for x in (both.weights, both.means, whiteners)]).all()
    values = jnp.where(sound, values, jnp.nan)
    return TotalVariation(values.mean(), upper_confidence(values, failure_probability))


def total_variation(
    key: Array,
    f: Mixture,
    g: Mixture,
    *,
    draws: int = 2**15,
    failure_probability: Array | float = FAILURE_PROBABILITY,
) -> TotalVariation:
    """Estimate and bound TV(f, g) = E_f[(1 − g/f)₊] from fresh draws of f.

    No test tells one draw of f from one of g with accuracy above (1 + TV)/2. The bound holds
    provided that g was not fitted to this key's draws.

    >>> f = sj.random_mixture(jax.random.key(0), dim=3, components=4)
    >>> bool(sj.total_variation(jax.random.key(1), f, f).bound < 0.001)
    True
    """
    require_mixture(g, "g", require_mixture(f, "f").dim)
    if is_concrete(failure_probability) and not 0 < failure_probability < 1:
        raise ValueError(f"`failure_probability` must lie in (0, 1), not {failure_probability}.")
    draws = require_count(draws, "draws")
    return _total_variation(require_key(key), f, g, draws, failure_probability)
