"""The total-variation certificate that decides when training has succeeded."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.core.checks import is_concrete
from splinterjax.stats.mixture import Mixture
from splinterjax.stats.variation import FAILURE_PROBABILITY, TotalVariation, variation_in_batches

CHECK_EVERY = 10
BATCH_DRAWS, _MOST_BATCHES = 2**11, 2**6
_LEAST_TAU = 2e-4  # the bound's margin with that many draws


def require_tau(tau: Any) -> Any:
    """Check a wanted distance, and return it as a Python number unless it is traced."""
    if np.shape(tau):
        raise ValueError("`tau` must be one number. Use jax.vmap to try several.")
    if not is_concrete(tau):
        return tau
    if not 0 < (tau := float(tau)) <= 1:
        raise ValueError(f"`tau` is a total variation, so it must lie in (0, 1], not {tau:g}.")
    if np.float32(tau) < np.float32(_LEAST_TAU):
        raise ValueError(
            f"A `tau` of {tau:g} cannot be certified: the limit is {_LEAST_TAU:g}, which is the "
            f"margin of a certificate with its most draws, {BATCH_DRAWS * _MOST_BATCHES:,}."
        )
    return tau


def batches_for(tau: Array | float) -> Array:
    """The bound's margin is about 24/draws, and this many batches keep it near a quarter of τ."""
    return jnp.clip(jnp.ceil(100 / BATCH_DRAWS / tau), 1, _MOST_BATCHES).astype(jnp.int32)


def check(key: Array, target: Mixture, decoy: Mixture, tau: Array, step: Array) -> TotalVariation:
    """Bound the distance on draws that are fresh for this step.

    The chances of failure sum to one in a million over all steps, even if each is checked three
    times: as trained, after its steps are undone, and when a later call goes on from it.
    """
    count = step.astype(jnp.float32)
    chance = FAILURE_PROBABILITY / (3 * (count + 1) * (count + 2))
    batches, first = batches_for(tau), (step + 1) * _MOST_BATCHES
    return variation_in_batches(key, target, decoy, chance, BATCH_DRAWS, batches, first)[0]
