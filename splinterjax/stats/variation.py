"""Total variation between mixtures, with an upper confidence bound."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.checks import is_concrete, require_count
from splinterjax.kernels.gaussian.densities import Whitened, log_ratios
from splinterjax.kernels.gaussian.sampling import choose_components, draw_noise
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.batching import tiled_under_vmap
from splinterjax.keys import require_key
from splinterjax.stats.faults import Faults, hidden_faults, poison, raise_faults
from splinterjax.stats.mixture import Mixture, require_mixture

FAILURE_PROBABILITY = 1e-6
_STAKES = np.array([0.98, 0.8, 0.5, 0.25, 0.12, 0.06, 0.03, 0.01])


class TotalVariation(NamedTuple):
    """What `total_variation` found.

    Attributes:
        estimate: An unbiased estimate of the distance.
        bound: A bound that the true distance exceeds only with the failure probability.
    """

    estimate: Array
    bound: Array


def log_growth(values: Array) -> Array:
    """The mean of log(1 − λx) over `values` x in [0, 1], for each stake λ."""
    return jnp.mean(jnp.log1p(-_STAKES.astype(values.dtype)[:, None] * values[None]), axis=1)


def upper_confidence(growth: Array, count: Array | int, failure_probability: Any) -> Array:
    """A bound on the mean μ of `count` independent values, from their `log_growth`.

    For a stake λ, ∏(1 − λx)/(1 − λμ) has mean 1, so by Markov's inequality it exceeds 1/δ with
    probability at most δ. This solves that for μ, sharing δ among several stakes.
    """
    stakes = _STAKES.astype(growth.dtype)
    margin = jnp.log(len(stakes) / failure_probability).astype(growth.dtype) / count
    bound = jnp.min(-jnp.expm1(growth - margin) / stakes).clip(max=1)
    # On a CPU, `min` may drop NaN.
    return jnp.where(jnp.isfinite(growth).all(), bound, jnp.nan)


def _whitened_pair(f: Mixture, g: Mixture) -> tuple[Whitened, Whitened, Array]:
    """Both mixtures as the density kernels take them, and f's factors."""
    if f.is_diagonal != g.is_diagonal:
        f, g = f.as_full(), g.as_full()
    if type(f) is type(g) is Mixture:
        # One elimination compiles and runs faster than two.
        factors, whiteners = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), f, g).factorise()
        factors, own, other = factors[: f.components], *jnp.split(whiteners, [f.components])
    else:
        (factors, own), (_, other) = f.factorise(), g.factorise()
    return Whitened(f.weights, f.means, own), Whitened(g.weights, g.means, other), factors


def _shortfall(key: Array, f: Mixture, g: Mixture, draws: int) -> tuple[Array, Array]:
    """The mean and `log_growth` of (1 − g/f)₊ at draws of f. NaN if a mixture is not finite."""
    own, other, factors = _whitened_pair(f, g)
    uniform, normals = draw_noise(key, draws, f.means)
    chosen = choose_components(own.weights, uniform[:, 0])
    ratios = log_ratios(own, other, factors, chosen, normals)
    # This factor is 1. It carries the gradient of the chance of each choice.
    chance = own.weights[chosen] / lax.stop_gradient(own.weights[chosen])
    values = -jnp.expm1(jnp.where(ratios > 0, 0, ratios)) * chance
    sound = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((own, other))]).all()
    values = jnp.where(sound, values, jnp.nan)
    return values.mean(), log_growth(values)


def variation_in_batches(
    key: Array, f: Mixture, g: Mixture, chance: Any, draws: int, batches: Any = 1, first: Any = 0
) -> tuple[TotalVariation, Faults]:
    """`total_variation` with this `chance` of failure, and the faults that make it NaN.

    It takes so many `batches` of `draws`, and has no gradient if their count is traced. They are
    numbered from `first`, and each number gives its own draws.
    """
    measure = tiled_under_vmap(partial(_shortfall, draws=draws))

    def add(batch: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.tree.map(jnp.add, sums, measure(jax.random.fold_in(key, first + batch), f, g))

    dtype = jnp.result_type(f.means, g.means)
    zeros = jnp.zeros((), dtype), jnp.zeros(len(_STAKES), dtype)
    total, growth = loops.fori_loop(0, batches, add, zeros)
    faults = hidden_faults("f", f.weights, f.covariances)
    faults |= hidden_faults("g", g.weights, g.covariances)
    count = jnp.asarray(batches, dtype) * poison(faults)
    bound = upper_confidence(growth / count, count * draws, chance)
    return TotalVariation(total / count, bound), faults


_variation = jax.jit(variation_in_batches, static_argnames="draws")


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

    Args:
        key: Any JAX key.
        f: The mixture that is drawn from.
        g: The other mixture, of the same dimension.
        draws: The number of draws. The bound is never much below 16/draws.
        failure_probability: The most chance that the true distance exceeds the bound.

    Returns:
        The estimate and the bound.

    Raises:
        ValueError: If a mixture that was built by hand is malformed. Under `jit` it gives NaN.

    >>> f = sj.random_mixture(jax.random.key(0), dim=3, components=4)
    >>> bool(sj.total_variation(jax.random.key(1), f, f).bound < 0.001)
    True
    """
    f = require_mixture(f, "f")
    g = require_mixture(g, "g", f.dim)
    if is_concrete(failure_probability) and not 0 < failure_probability < 1:
        raise ValueError(f"`failure_probability` must lie in (0, 1), not {failure_probability}.")
    draws = require_count(draws, "draws")
    found, faults = _variation(require_key(key), f, g, failure_probability, draws)
    raise_faults(faults)
    return found
