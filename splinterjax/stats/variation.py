"""Total variation between mixtures, with an upper confidence bound."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.checks import is_concrete, require_count
from splinterjax.kernels.gaussian.densities import Whitened, log_ratios
from splinterjax.kernels.gaussian.sampling import choose_components, draw_noise
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.batching import bounded_under_vmap
from splinterjax.keys import require_key
from splinterjax.stats.faults import Faults, hidden_faults, poison, raise_faults
from splinterjax.stats.mixture import Mixture, join, require_mixture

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


def upper_confidence(values: Array, failure_probability: Array | float) -> Array:
    """A bound on the mean μ of independent `values` in [0, 1]. Small values give a tight one.

    For a stake λ, ∏(1 − λx)/(1 − λμ) has mean 1, so by Markov's inequality it exceeds 1/δ with
    probability at most δ. This solves that for μ, sharing δ among several stakes.
    """
    return _bound(_growth(values), len(values), failure_probability)


def _growth(values: Array) -> Array:
    """The mean of log(1 − λx) for each stake λ."""
    return jnp.mean(jnp.log1p(-_STAKES.astype(values.dtype)[:, None] * values[None]), axis=1)


def _bound(growth: Array, count: Array | int, failure_probability: Array | float) -> Array:
    stakes = _STAKES.astype(growth.dtype)
    margin = jnp.log(len(stakes) / failure_probability).astype(growth.dtype) / count
    bound = jnp.min(-jnp.expm1(growth - margin) / stakes).clip(max=1)
    # On a CPU, `min` may drop NaN.
    return jnp.where(jnp.isfinite(growth).all(), bound, jnp.nan)


def _whitened_pair(f: Mixture, g: Mixture) -> tuple[Whitened, Whitened, Array]:
    """Both mixtures as the density kernels take them, and f's factors."""
    if type(f) is type(g) is Mixture:
        # One elimination compiles and runs faster than two.
        factors, whiteners = join(f, g).factorise()
        factors, own, other = factors[: f.components], *jnp.split(whiteners, [f.components])
    else:
        (factors, own), (_, other) = f.factorise(), g.factorise()
    return Whitened(f.weights, f.means, own), Whitened(g.weights, g.means, other), factors


def _shortfalls(key: Array, f: Mixture, g: Mixture, draws: int) -> Array:
    """(1 − g/f)₊ at fresh draws of f, or NaN if either mixture is not finite."""
    own, other, factors = _whitened_pair(f, g)
    uniform, normals = draw_noise(key, draws, f.means)
    chosen = choose_components(own.weights, uniform[:, 0])
    ratios = log_ratios(own, other, factors, chosen, normals)
    # This factor is 1. It carries the gradient of the chance of each choice.
    chance = own.weights[chosen] / lax.stop_gradient(own.weights[chosen])
    values = -jnp.expm1(jnp.where(ratios > 0, 0, ratios)) * chance
    sound = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((own, other))]).all()
    return jnp.where(sound, values, jnp.nan)


def _estimate(
    key: Array, f: Mixture, g: Mixture, failure_probability: Array, draws: int
) -> TotalVariation:
    values = _shortfalls(key, f, g, draws)
    return TotalVariation(values.mean(), upper_confidence(values, failure_probability))


def variation_in_batches(
    key: Array, f: Mixture, g: Mixture, failure_probability: Array, batches: Array, draws: int
) -> TotalVariation:
    """`total_variation` on a traced number of `batches` of `draws` each. It has no gradient."""
    measure = bounded_under_vmap(partial(_shortfalls, draws=draws))

    def add(batch: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        values = measure(jax.random.fold_in(key, batch), f, g)
        return sums[0] + values.mean(), sums[1] + _growth(values)

    dtype = jnp.result_type(f.means, g.means)
    total, growth = loops.fori_loop(
        0, batches, add, (jnp.zeros((), dtype), _STAKES.astype(dtype) * 0)
    )
    faults = hidden_faults("f", f.weights, f.covariances)
    faults |= hidden_faults("g", g.weights, g.covariances)
    count = batches.astype(dtype) * poison(faults)
    return TotalVariation(total / count, _bound(growth / count, count * draws, failure_probability))


@partial(jax.jit, static_argnums=3)
def _total_variation(
    key: Array, f: Mixture, g: Mixture, draws: int, failure_probability: Array | float
) -> tuple[TotalVariation, Faults]:
    faults = hidden_faults("f", f.weights, f.covariances)
    faults |= hidden_faults("g", g.weights, g.covariances)
    estimate = bounded_under_vmap(partial(_estimate, draws=draws))
    if f.is_diagonal != g.is_diagonal:
        f, g = f.as_full(), g.as_full()
    found = estimate(key, f, g, failure_probability)
    return jax.tree.map(lambda value: value * poison(faults), found), faults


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
    found, faults = _total_variation(require_key(key), f, g, draws, failure_probability)
    raise_faults(faults)
    return found
