"""The total-variation certificate that decides when training has succeeded."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from splinterjax.stats.mixture import Mixture
from splinterjax.stats.variation import FAILURE_PROBABILITY, TotalVariation, total_variation

CHECK_EVERY = 10
_MAX_DRAWS = 2**17
_LEAST_TAU = 2e-4  # the bound's margin with that many draws


def require_tau(tau: float) -> float:
    """Check a wanted distance. It sets the number of draws, so it is static."""
    if isinstance(tau, jax.core.Tracer):
        raise TypeError("`tau` must be a Python number (static under jit).")
    if not 0 < tau <= 1:
        raise ValueError(f"`tau` is a total variation, so it must lie in (0, 1], not {tau}.")
    if tau < _LEAST_TAU:
        raise ValueError(
            f"A `tau` of {tau:g} cannot be certified: the limit is {_LEAST_TAU:g}, which is the "
            f"margin of a certificate with its most draws, {_MAX_DRAWS:,}."
        )
    return float(tau)


def check(key: Array, target: Mixture, decoy: Mixture, tau: float, step: Array) -> TotalVariation:
    """Bound the distance on draws that are fresh for this step.

    The chances of failure sum to one in a million over all steps, even if each is checked three
    times: as trained, after its steps are undone, and when a later call goes on from it.
    """
    # The bound's margin is about 24/draws, and this keeps it near a quarter of tau.
    draws = min(2 ** max(10, math.ceil(math.log2(100 / tau))), _MAX_DRAWS)
    count = step.astype(jnp.float32)
    chance = FAILURE_PROBABILITY / (3 * (count + 1) * (count + 2))
    fresh = jax.random.fold_in(key, step + 1)
    return total_variation(fresh, target, decoy, draws=draws, failure_probability=chance)
