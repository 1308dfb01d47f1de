"""The paper's figures of merit, with its slips mended. None of them bounds what a server learns."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from splinterjax.core.arrays import ArrayLike, as_floats, matmul
from splinterjax.core.checks import raise_if, require_count
from splinterjax.keys import require_key
from splinterjax.stats.linalg import logdet
from splinterjax.stats.mixture import Mixture, require_mixture
from splinterjax.stats.variation import total_variation


@jax.jit(static_argnums=2)
def _condition_number(key: Array, mixture: Mixture, draws: int) -> Array:
    def distance(pair: Array) -> Array:
        one = jnp.ones_like(mixture.weights[:1])
        f, g = (Mixture(one, mixture.means[i][None], mixture.covariances[i][None]) for i in pair)
        return total_variation(key, f, g, draws=draws).estimate

    pairs = np.column_stack(np.triu_indices(mixture.components, 1))
    return 1 / jnp.concatenate([mixture.weights, lax.map(distance, pairs)]).min()


def condition_number(key: Array, mixture: Mixture, *, draws: int = 2**14) -> Array:
    """κ of §4.1: one over the least weight or total variation between two components.

    Those distances have no closed form, so each is estimated from `draws` draws.

    >>> f = sj.Mixture.from_moments([0.9, 0.1], [[0.0], [9.0]], [[[1.0]], [[1.0]]])
    >>> round(float(condition_number(jax.random.key(0), f)))
    10
    """
    return _condition_number(require_key(key), require_mixture(mixture, "mixture"), draws)


def log10_sample_bound(
    condition: ArrayLike, dim: int, epsilon: float, delta: float, exponent: float
) -> Array:
    """log₁₀ of §4.1's (κ·p / (ε·δ))^c, for an `exponent` c that grows with the components.

    That many draws are enough for one algorithm to learn the mixture to ε with probability
    1 − δ. The paper reads it as the number needed, but fewer may do. It gives no value for c.

    >>> round(float(log10_sample_bound(10, dim=10, epsilon=0.1, delta=0.1, exponent=2)))
    8
    """
    kappa = as_floats(condition, "condition")
    raise_if(~(kappa >= 1), "`condition` must be at least 1.")
    if not (0 < epsilon < 1 and 0 < delta < 1 and exponent > 0):
        raise ValueError("`epsilon` and `delta` must lie in (0, 1), and `exponent` be positive.")
    rest = math.log10(require_count(dim, "dim")) - math.log10(epsilon) - math.log10(delta)
    return exponent * (jnp.log10(kappa) + rest)


def log2_guessing_odds(splinters: int, decoys: int, bits: int) -> float:
    """log₂ of §5.1's chance of guessing the real splinters and every bit of their coefficients.

    There are 2^(b·d) × C(q, d) guesses, where the paper prints a tower 2^(b^d).

    >>> log2_guessing_odds(splinters=1, decoys=3, bits=16)
    -18.0
    """
    real, fake = require_count(splinters, "splinters"), require_count(decoys, "decoys", 0)
    return -(require_count(bits, "bits") * real + math.log2(math.comb(real + fake, real)))


def pinsker_bound(kl: ArrayLike) -> Array:
    """§5.2's bound on total variation, min(1, √(KL/2)). The paper prints √(2·KL).

    Pass a true upper bound such as `kl_coupled`, not the estimate `kl_average`. Values that
    rounding has put just below zero count as zero.

    >>> float(pinsker_bound(0.5))
    0.5
    """
    divergence = as_floats(kl, "kl")
    bad = ~(divergence >= -1e-4)
    raise_if(bad, "`kl` is negative or NaN, so it bounds no divergence. Use kl_coupled.")
    return jnp.where(bad, jnp.nan, jnp.sqrt(jnp.clip(divergence / 2, 0, 1)))


def mixture_moments(mixture: Mixture) -> tuple[Float[Array, " dim"], Float[Array, "dim dim"]]:
    """§5.2's mean and covariance of a whole mixture, with the weights that the paper omits."""
    weights = require_mixture(mixture, "mixture").weights
    mean = matmul(weights, mixture.means)
    offsets = mixture.means - mean[None]
    spreads = mixture.covariances + offsets[:, :, None] * offsets[:, None]
    return mean, jnp.sum(weights[:, None, None] * spreads, axis=0)


class Convexity(NamedTuple):
    """Where §6.1's condition holds, for each target component a and decoy component b."""

    determinant: Bool[Array, "a b"]  # √|Σ_a + Σ_b| ≤ ω_b
    trace: Bool[Array, "a b"]  # tr(Σ_a + Σ_b) ≤ p·ω_b^(2/p), which implies it


def convexity_condition(target: Mixture, decoy: Mixture) -> Convexity:
    """§6.1's condition for log Σ_b ω_b / √|Σ_a + Σ_b| to be convex in the decoy's covariances.

    The paper's trace form has ω^(1/p), which drops the square root and so is not sufficient.
    The term is in fact always convex, and enters the objective with a minus sign.
    """
    dim = require_mixture(decoy, "decoy", require_mixture(target, "target").dim).dim
    sums, weights = target.covariances[:, None] + decoy.covariances[None], decoy.weights[None]
    return Convexity(
        logdet(sums) / 2 <= jnp.log(weights),
        jnp.trace(sums, axis1=2, axis2=3) <= dim * weights ** (2 / dim),
    )
