"""Bounds on, and estimates of, the Kullback-Leibler divergence between two mixtures.

The bounds are usually written with KL(f_a‖g_b) and the entropy of f_a. That entropy cancels, and
leaves the cross-entropies.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from splinterjax.core.arrays import matmul
from splinterjax.core.checks import require_choice, require_count
from splinterjax.core.numerics import log_weighted_sum
from splinterjax.kernels.gaussian.divergences import of_pairs
from splinterjax.kernels.gaussian.pairs import PairTable, Tabulate
from splinterjax.kernels.linalg.covariances import traces
from splinterjax.kernels.runtime import loops
from splinterjax.stats.covariances import variances
from splinterjax.stats.faults import poison, raise_faults, weight_faults
from splinterjax.stats.mixture import Mixture, alike, require_mixture

_LOG_ZERO = -1e30


def _log_ratios(f: Mixture, g: Mixture, within: Array, across: Array) -> Array:
    """log Σ_α u_α exp(within_aα) − log Σ_b v_b exp(across_ab) for each row a, with weights u and v.

    A table's columns are f's components and then g's.
    """
    own = log_weighted_sum(within[:, : f.components], f.weights[None], axis=1)
    return own - log_weighted_sum(across[:, f.components :], g.weights[None], axis=1)


def _gap(f: Mixture, g: Mixture, within: Array, across: PairTable) -> Array:
    return jnp.sum(f.weights * _log_ratios(f, g, within, across))


def _average_gap(f: Mixture, g: Mixture, closeness: PairTable, overlap: PairTable) -> Array:
    """The mean of both bounds' gaps. Rows for g's components, if any, add that of KL(g‖f)."""
    signed = jnp.concatenate([f.weights, -g.weights])[: len(overlap)]
    # Two calls of `_gap` would take a GPU half as many launches again.
    tables = jnp.concatenate([closeness, overlap])
    return jnp.sum(jnp.tile(signed, 2) * _log_ratios(f, g, tables, tables)) / 2


def _lower(tabulate: Tabulate, f: Mixture, g: Mixture) -> Array:
    pairs = tabulate(f, g)
    return _gap(f, g, -pairs.cross_entropies(f.components), pairs.log_overlaps(f.components))


def _upper(tabulate: Tabulate, f: Mixture, g: Mixture) -> Array:
    within = tabulate(f).log_overlaps(f.components)
    return _gap(f, g, within, -tabulate(f, g).cross_entropies(f.components))


def _average(tabulate: Tabulate, f: Mixture, g: Mixture, both_ways: bool) -> Array:
    pairs = tabulate(f, g)
    rows = pairs.components if both_ways else f.components
    return _average_gap(f, g, -pairs.cross_entropies(rows), pairs.log_overlaps(rows))


def _surrogate(tabulate: Tabulate, f: Mixture, g: Mixture, kind: str) -> Array:
    matrices = jnp.concatenate([f.covariances, g.covariances])
    flat = matrices.reshape(len(matrices), -1)
    if kind == "dcor":
        # Dividing by the trace first keeps the squares in range.
        flat = flat / variances(matrices).sum(axis=1, keepdims=True)
        flat = flat * lax.rsqrt(jnp.sum(flat**2, axis=1, keepdims=True))
    closeness = traces(flat[: f.components], flat)
    return _average_gap(f, g, closeness, tabulate(f, g).log_overlaps(f.components))


def _coupled(tabulate: Tabulate, f: Mixture, g: Mixture, rounds: int) -> Array:
    crossed = tabulate(f, g).cross_entropies(f.components)
    kl = crossed[:, f.components :] - jnp.diagonal(crossed)[:, None]
    log_u, log_v = (
        jnp.where(w == 0, _LOG_ZERO, jnp.log(jnp.where(w == 0, 1, w)))
        for w in (f.weights, g.weights)
    )

    def improve(log_psi: Array, _: None) -> tuple[Array, None]:
        log_phi = log_u[:, None] + jax.nn.log_softmax(log_psi - kl, axis=1)
        return log_v[None] + jax.nn.log_softmax(log_phi, axis=0), None

    log_psi, _ = loops.scan(improve, log_u[:, None] + log_v[None], length=rounds)
    return matmul(f.weights, log_u - jax.nn.logsumexp(log_psi - kl, axis=1))


@jax.jit(static_argnums=(0, 1))
def _compiled(formula: Callable[..., Array], options: tuple, f: Mixture, g: Mixture) -> tuple:
    f, g = alike(f, g)
    faults = weight_faults("f", f.weights) | weight_faults("g", g.weights)
    return of_pairs(lambda *arguments: formula(*arguments, *options), f, g) * poison(faults), faults


def _evaluate(formula: Callable[..., Array], f: Mixture, g: Mixture, *options: object) -> Array:
    f = require_mixture(f, "f")
    value, faults = _compiled(formula, options, f, require_mixture(g, "g", f.dim))
    raise_faults(faults)
    return value


def kl_lower(f: Mixture, g: Mixture) -> Array:
    """Durrieu's lower bound on KL(f‖g).

    Args:
        f: One mixture.
        g: Another, of the same dimension.

    Returns:
        The bound, in nats. It is −(dim/2)·ln(e/2) for two equal Gaussians.
    """
    return _evaluate(_lower, f, g)


def kl_upper(f: Mixture, g: Mixture) -> Array:
    """Durrieu's upper bound on KL(f‖g).

    Args:
        f: One mixture.
        g: Another, of the same dimension.

    Returns:
        The bound, in nats. It is (dim/2)·ln(e/2) for two equal Gaussians.
    """
    return _evaluate(_upper, f, g)


def kl_average(f: Mixture, g: Mixture) -> Array:
    """D_avg, the mean of `kl_lower` and `kl_upper`.

    Do not train on it. For one Gaussian, its minimiser has the covariance divided by √2.

    Args:
        f: One mixture.
        g: Another, of the same dimension.

    Returns:
        An estimate of KL(f‖g), in nats, which can be negative.
    """
    return _evaluate(_average, f, g, False)


def kl_symmetric(f: Mixture, g: Mixture) -> Array:
    """D_avg(f‖g) + D_avg(g‖f), which is stationary at g = f.

    Args:
        f: One mixture.
        g: Another, of the same dimension.

    Returns:
        An estimate of KL(f‖g) + KL(g‖f), in nats.

    >>> f = sj.random_mixture(jax.random.key(0), dim=3, components=4)
    >>> bool(abs(sj.kl_symmetric(f, f)) < 1e-5)
    True
    """
    return _evaluate(_average, f, g, True)


def kl_coupled(f: Mixture, g: Mixture, *, rounds: int = 24) -> Array:
    """Hershey and Olsen's upper bound on KL(f‖g), from a coupling of the components.

    Args:
        f: One mixture.
        g: Another, of the same dimension.
        rounds: How often the coupling is improved. The bound holds after any number.

    Returns:
        The bound, in nats, which tends to 0 as g becomes f.

    >>> f = sj.Mixture.from_moments([1.0], [[0.0]], [[1.0]])
    >>> g = sj.Mixture.from_moments([1.0], [[1.0]], [[1.0]])
    >>> print(f"{sj.kl_coupled(f, g):.2f}")
    0.50
    """
    return _evaluate(_coupled, f, g, require_count(rounds, "rounds"))


def kl_surrogate(f: Mixture, g: Mixture, kind: str = "dcor") -> Array:
    """The paper's stand-in for D_avg, with −KL(f_a‖g_b) replaced by tr(Σ_a Σ_b).

    It is not least at g = f, so train on it only together with the EM loss.

    Args:
        f: One mixture.
        g: Another, of the same dimension.
        kind: "dcov" takes the trace as it is, and is unbounded below. "dcor" divides it by both
            Frobenius norms.

    Returns:
        The objective, as a scalar.
    """
    require_choice(kind, "kind", ("dcor", "dcov"))
    return _evaluate(_surrogate, f, g, kind)
