"""The paper's figures of merit, with its slips mended. None of them bounds what a server learns."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from splinterjax.core.arrays import ArrayLike, as_floats
from splinterjax.core.checks import raise_if, require_count
from splinterjax.kernels.gaussian.pairs import log_overlaps
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.batching import map_items
from splinterjax.keys import require_key
from splinterjax.stats.covariances import inverse_and_logdet
from splinterjax.stats.linalg import logdet
from splinterjax.stats.mixture import Mixture, require_mixture
from splinterjax.stats.variation import total_variation

_SLACK = 1e-3  # for rounding in a closed-form bound


@jax.jit(static_argnums=2)
def _condition_number(key: Array, mixture: Mixture, draws: int) -> Array:
    def component(index: Array) -> Mixture:
        means, covariances = mixture.means[index][None], mixture.covariances[index][None]
        return Mixture(jnp.ones_like(mixture.weights[:1]), means, covariances)

    def lower(least: Array, pair: tuple[Array, Array, Array]) -> tuple[Array, None]:
        a, b, floor = pair

        def estimate() -> Array:
            distance = total_variation(key, component(a), component(b), draws=draws)
            return jnp.minimum(least, distance.estimate)

        return loops.cond(floor > least, lambda: least, estimate), None

    # Total variation is at least 1 − ∫√(fg), which spares most pairs their draws.
    k, dim = mixture.means.shape
    halves = inverse_and_logdet(mixture.covariances)[1] / 4 + dim * math.log(8 * math.pi) / 4
    roots = Mixture(mixture.weights, mixture.means, 2 * mixture.covariances)
    floors = -jnp.expm1(log_overlaps(roots) + halves[:, None] + halves[None])
    a, b = map(jnp.asarray, np.triu_indices(k, 1))
    return 1 / loops.scan(lower, mixture.weights.min(), (a, b, floors[a, b] - _SLACK))[0]


def condition_number(key: Array, mixture: Mixture, *, draws: int = 2**14) -> Array:
    """κ of §4.1: one over the least weight or total variation between two components.

    Args:
        key: A random key.
        mixture: The mixture to measure.
        draws: How many draws estimate each distance, since those have no closed form.

    Returns:
        The condition number, as a scalar.

    >>> f = sj.Mixture.from_moments([0.9, 0.1], [[0.0], [9.0]], [[[1.0]], [[1.0]]])
    >>> round(float(condition_number(jax.random.key(0), f)))
    10
    """
    mixture, draws = require_mixture(mixture, "mixture"), require_count(draws, "draws")
    return _condition_number(require_key(key), mixture, draws)


def log10_sample_bound(
    condition: ArrayLike, dim: int, epsilon: float, delta: float, exponent: float
) -> Array:
    """log₁₀ of §4.1's bound (κ·p / (ε·δ))^c on the draws that give a mixture away.

    That many draws are enough for one algorithm to learn the mixture. The paper reads it as the
    number needed, but fewer may do.

    Args:
        condition: κ, from `condition_number`.
        dim: The dimension p.
        epsilon: The accuracy to which the mixture is learned.
        delta: The chance that it is not.
        exponent: c, which grows with the components. The paper gives no value for it.

    Returns:
        The logarithm, in the shape of `condition`.

    >>> round(float(log10_sample_bound(10, dim=10, epsilon=0.1, delta=0.1, exponent=2)))
    8
    """
    if not (0 < epsilon < 1 and 0 < delta < 1 and exponent > 0):
        raise ValueError("`epsilon` and `delta` must lie in (0, 1), and `exponent` be positive.")
    rest = math.log10(require_count(dim, "dim")) - math.log10(epsilon) - math.log10(delta)
    kappa = as_floats(condition, "condition")
    raise_if(~(kappa >= 1), "`condition` must be at least 1.")
    return jnp.where(kappa >= 1, exponent * (jnp.log10(kappa) + rest), jnp.nan)


def log2_guessing_odds(splinters: int, decoys: int, bits: int) -> float:
    """log₂ of §5.1's chance of guessing the real splinters and every bit of their coefficients.

    There are 2^(b·d) × C(q, d) guesses, where the paper prints a tower 2^(b^d).

    Args:
        splinters: The count d of real splinters.
        decoys: The count q − d of decoys among them.
        bits: The bits b of each coefficient.

    Returns:
        The logarithm, which is negative.

    >>> log2_guessing_odds(splinters=1, decoys=3, bits=16)
    -18.0
    """
    real, fake = require_count(splinters, "splinters"), require_count(decoys, "decoys", 0)
    return -(require_count(bits, "bits") * real + math.log2(math.comb(real + fake, real)))


def pinsker_bound(kl: ArrayLike) -> Array:
    """§5.2's bound on total variation, min(1, √(KL/2)). The paper prints √(2·KL).

    Args:
        kl: A true upper bound on KL, such as `kl_coupled` gives, and not the estimate `kl_average`.
            A value that rounding has put just below zero counts as zero.

    Returns:
        The bound, in the shape of `kl`.

    >>> float(pinsker_bound(0.5))
    0.5
    """
    kl = as_floats(kl, "kl")
    is_bound = kl >= -1e-4
    raise_if(~is_bound, "`kl` is negative or NaN, so it bounds no divergence. Use kl_coupled.")
    return jnp.where(is_bound, jnp.sqrt(jnp.clip(kl / 2, 0, 1)), jnp.nan)


def mixture_moments(mixture: Mixture) -> tuple[Float[Array, " dim"], Float[Array, "dim dim"]]:
    """§5.2's mean and covariance of a whole mixture, with the weights that the paper omits.

    Args:
        mixture: The mixture to summarise.

    Returns:
        The mean of shape (dim,), and the covariance of shape (dim, dim).
    """
    return require_mixture(mixture, "mixture").mean(), mixture.covariance()


class Convexity(NamedTuple):
    """Where §6.1's condition holds, for each target component a and decoy component b.

    Attributes:
        determinant: Whether √det(Σ_a + Σ_b) ≤ ω_b, with shape (a, b).
        trace: Whether tr(Σ_a + Σ_b) ≤ p·ω_b^(2/p), which implies that.
    """

    determinant: Bool[Array, "a b"]
    trace: Bool[Array, "a b"]


def convexity_condition(target: Mixture, decoy: Mixture) -> Convexity:
    """§6.1's condition for log Σ_b ω_b / √|Σ_a + Σ_b| to be convex in the decoy's covariances.

    The paper's trace form has ω^(1/p), which drops the square root and so is not sufficient.
    The term is in fact always convex, and enters the objective with a minus sign.

    Args:
        target: The mixture with components a.
        decoy: The mixture with components b and weights ω.

    Returns:
        Both forms of the condition, for each pair of components.
    """
    require_mixture(decoy, "decoy", require_mixture(target, "target").dim)
    return _convexity(target.as_full(), decoy.as_full())


def _convexity_with(covariance: Array, decoy: Mixture) -> Convexity:
    sums = covariance[None] + decoy.covariances
    return Convexity(
        logdet(sums) / 2 <= jnp.log(decoy.weights),
        jnp.trace(sums, axis1=1, axis2=2) <= decoy.dim * decoy.weights ** (2 / decoy.dim),
    )


@jax.jit
def _convexity(target: Mixture, decoy: Mixture) -> Convexity:
    return map_items(_convexity_with, target.covariances, decoy)
