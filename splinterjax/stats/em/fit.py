"""Fitting a mixture to rows by expectation-maximisation."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from splinterjax.core.arrays import ArrayLike, as_floats, as_real, float_type
from splinterjax.core.checks import (
    is_concrete,
    raise_if,
    refuse_gradient,
    require_choice,
    require_count,
    require_finite_rows,
)
from splinterjax.core.pytrees import pytree, select, static
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.host_rows import HostRows, python_while
from splinterjax.kernels.runtime.meshes import take_rows
from splinterjax.kernels.runtime.single_evaluation import evaluated_once
from splinterjax.keys import require_key
from splinterjax.stats.covariances import COVARIANCE_TYPES, DIAGONAL_TYPES, variances
from splinterjax.stats.em.columns import COLUMN_ROWS, describe, offsets_of, sample_rows
from splinterjax.stats.em.fixed_point import at_fixed_point
from splinterjax.stats.em.moments import Constraints, Shrinkage, likelihood, maximise, moments
from splinterjax.stats.em.seeding import kmeans_start, start_rows
from splinterjax.stats.faults import require_rows
from splinterjax.stats.mixture import Mixture, require_mixture


class MixtureFit(NamedTuple):
    """What `fit_mixture` found.

    Attributes:
        mixture: The fitted mixture.
        log_likelihood: Its mean log density over the rows, with their weights.
        steps: The number of EM steps that the run took.
        converged: Whether the log-likelihood is finite, and had stopped changing.
    """

    mixture: Mixture
    log_likelihood: Array
    steps: Array
    converged: Array


class _Run(NamedTuple):
    mixture: Mixture
    previous: Array  # the log-likelihood before the last step
    change: Array
    steps: Array


@pytree
class _Options:
    key: Array
    init: Mixture | None
    max_steps: int
    tol: float
    shrinkage: Shrinkage
    components: int = static()
    covariance: str = static()
    restarts: int = static()


class _Table(NamedTuple):
    """Centred rows, wherever they are held, and the kind of loop that can read them."""

    length: int
    weights: Array | None
    offsets: Array | np.ndarray
    take: Callable[[Any], Array]
    total: Callable[[Callable[..., Any], Mixture], Any]
    loop: Callable[..., Any]

    def sample(self, size: int) -> tuple[Array, Array]:
        indices, weights = sample_rows(self.length, self.weights, size)
        return self.take(indices), weights

    def score(self, mixture: Mixture) -> Array:
        return jnp.divide(*self.total(likelihood, mixture))


def _constraints(table: _Table, options: _Options) -> Constraints:
    columns = describe(*table.sample(COLUMN_ROWS), table.offsets)
    return Constraints(columns, options.shrinkage, options.covariance)


def _start(table: _Table, constraints: Constraints, options: _Options, attempt: Any) -> Mixture:
    if (init := options.init) is None:
        key, count = jax.random.fold_in(options.key, attempt), options.components
        return kmeans_start(count, key, *table.sample(start_rows(count)), constraints)
    is_diagonal = options.covariance in DIAGONAL_TYPES
    spreads = variances(init.covariances) if is_diagonal else init.as_full().covariances
    start = Mixture(init.weights, init.means - constraints.columns.offsets[None], spreads)
    return jax.tree.map(lambda leaf: leaf.astype(table.offsets.dtype), start)


def _iterate(table: _Table, constraints: Constraints, options: _Options, attempt: Any) -> _Run:
    def step(state: _Run) -> _Run:
        sums = table.total(moments, state.mixture)
        mixture = maximise(state.mixture.means, sums.totals, sums.scatter, constraints)
        score = sums.mean_log_likelihood
        return _Run(mixture, score, jnp.abs(score - state.previous), state.steps + 1)

    def go_on(state: _Run) -> Array:
        return (state.steps < options.max_steps) & (state.change >= options.tol)

    never = jnp.array(jnp.inf, table.offsets.dtype)
    start = _start(table, constraints, options, attempt)
    return table.loop(go_on, step, _Run(start, -never, never, jnp.array(0, jnp.int32)))


def _best_run(table: _Table, constraints: Constraints, options: _Options) -> _Run:
    if options.restarts == 1:
        return _iterate(table, constraints, options, 0)

    def attempt(state: tuple) -> tuple:
        number, best = state[0], state[1:]
        run = _iterate(table, constraints, options, number)
        score = table.score(run.mixture)
        return number + 1, *select((score > best[0]) | jnp.isnan(best[0]), (score, run), best)

    # A placeholder of the right shapes, so that the run is compiled once.
    k, dim, nan = options.components, len(table.offsets), jnp.array(jnp.nan, table.offsets.dtype)
    shapes = (k,), (k, dim), (k, dim) if options.covariance in DIAGONAL_TYPES else (k, dim, dim)
    blank = _Run(Mixture(*(jnp.full(s, nan) for s in shapes)), nan, nan, jnp.int32(0))
    return table.loop(lambda state: state[0] < options.restarts, attempt, (0, nan, blank))[2]


def _finish(table: _Table, run: _Run, tol: float) -> MixtureFit:
    """Put the offsets back. That rounds the means, so the score is taken afterwards."""
    offsets, before = table.offsets[None], lax.stop_gradient(run.mixture.means)
    means = run.mixture.means + offsets
    rounding = evaluated_once(before + offsets) - offsets - before
    score = table.score(dataclasses.replace(run.mixture, means=run.mixture.means + rounding))
    is_still = (run.change < tol) | (jnp.abs(score - run.previous) < tol)
    mixture = dataclasses.replace(run.mixture, means=means)
    return MixtureFit(mixture, score, run.steps, is_still & jnp.isfinite(score))


def _fit_in_blocks(host: HostRows, options: _Options) -> MixtureFit:
    table = _Table(len(host.rows), host.weights, host.offsets, host.take, host.total, python_while)
    return _finish(table, _best_run(table, _constraints(table, options), options), options.tol)


@jax.jit
def _fit_on_device(
    rows: Array, weights: Array | None, offsets: Array, options: _Options
) -> MixtureFit:
    def table(rows: Array, weights: Array | None) -> _Table:
        def total(sums: Callable[..., Any], mixture: Mixture) -> Any:
            return sums(mixture, rows, weights)

        return _Table(
            len(rows), weights, offsets, partial(take_rows, rows), total, loops.while_loop
        )

    fixed = table(*lax.stop_gradient((rows, weights)))
    constraints = _constraints(fixed, options)
    run = _best_run(fixed, *lax.stop_gradient((constraints, options)))
    mixture = at_fixed_point(run.mixture, constraints, rows, weights)
    return _finish(table(rows, weights), run._replace(mixture=mixture), options.tol)


@jax.jit(static_argnums=1)
def _relative(weights: Array, dtype: Any) -> tuple[Array, Array]:
    bad = ~((weights >= 0) & jnp.isfinite(weights))
    return jnp.where(bad, jnp.nan, weights / lax.stop_gradient(weights.max())).astype(dtype), bad


def _checked_weights(sample_weights: ArrayLike, count: int, dtype: Any) -> Array:
    weights = as_floats(sample_weights, "sample_weights")
    if weights.shape != (count,):
        raise ValueError(f"`sample_weights` must have shape ({count},), not {weights.shape}.")
    weights, bad = _relative(weights, dtype)
    raise_if(bad, "Entry {index} of `sample_weights` is negative or not finite.")
    raise_if(jnp.isnan(weights).all(), "`sample_weights` are all zero.")
    return weights


def _checked_shrinkage(shrinkage: Any) -> Array | float | None:
    if shrinkage is None:
        return None
    share = as_real(shrinkage, "shrinkage")
    if share.ndim or (is_concrete(share) and not 0 <= share <= 1):
        raise ValueError(f"`shrinkage` must be None or one number from 0 to 1, not {shrinkage}.")
    if is_concrete(share):
        return float(share)
    return jnp.where((share >= 0) & (share <= 1), share, jnp.nan)


def fit_mixture(
    key: Array,
    data: ArrayLike,
    components: int,
    sample_weights: ArrayLike | None = None,
    init: Mixture | None = None,
    max_steps: int = 100,
    tol: float = 1e-3,
    *,
    covariance: str = "full",
    restarts: int = 1,
    shrinkage: float | None = None,
) -> MixtureFit:
    """Fit a mixture to rows by expectation-maximisation (EM).

    Sharded rows stay on their devices, and a large NumPy array or memory map is read in blocks.
    The gradient in `data` and `sample_weights` is that of the fixed point at which EM settles.

    Args:
        key: Any JAX key. It chooses the starts.
        data: The rows, of shape (n, dim), or (n,) for one column.
        components: The number of components.
        sample_weights: Each row's weight, of shape (n,). Only their ratios matter.
        init: A mixture to start from, in place of k-means.
        max_steps: The most steps in a run.
        tol: A run stops when the mean log-likelihood changes by less. Zero runs every step.
        covariance: "full", "diag", "tied" (one matrix for all components) or "spherical".
        restarts: The number of runs from k-means, of which the likeliest is kept.
        shrinkage: The share, from 0 to 1, by which each covariance matrix moves towards its
            diagonal. By default it is ¾·(1 − rows/(3·dim)) for a component with fewer than 3·dim
            rows, and 0 for any other.

    Returns:
        The mixture, with its log-likelihood and how the run ended.

    Raises:
        ValueError: If a row holds NaN or infinity, a column does not fit the float type, or there
            are fewer rows than components. Under `jit`, bad values give `converged=False`.

    >>> data = np.array([0.0, 1.0, 5.0])
    >>> fit = sj.fit_mixture(jax.random.key(0), data, 1, sample_weights=[3, 1, 0])
    >>> print(f"{fit.mixture.means[0, 0]:.2f}")
    0.25
    """
    rows = require_rows(data, "data")
    rows = rows[:, None] if rows.ndim == 1 else rows
    (count, dim), dtype = rows.shape, float_type(rows)
    if require_count(components, "components") > count:
        raise ValueError(f"`components` is {components}, but `data` has only {count} rows.")
    init = None if init is None else require_mixture(init, "init", dim)
    if init is not None and init.components != components:
        raise ValueError(f"`init` has {init.components} components, not {components}.")
    if is_concrete(tol) and not tol >= 0:
        raise ValueError(f"`tol` must be zero or more, not {tol}.")
    weights = None if sample_weights is None else _checked_weights(sample_weights, count, dtype)
    require_choice(covariance, "covariance", COVARIANCE_TYPES)
    if require_count(restarts, "restarts") > 1 and init is not None:
        raise ValueError("Every restart from `init` would be the same. Leave out one of the two.")
    if is_concrete(max_steps) and not require_count(max_steps, "max_steps", 0):
        message = "With `max_steps=0` the fit is no fixed point of EM, so it has no gradient."
        rows, weights, init = refuse_gradient((rows, weights, init), message)
    # Kish's count of equally weighted rows whose mean is as precise.
    effective_rows = float(count) if weights is None else weights.sum() ** 2 / jnp.sum(weights**2)
    shrunk = Shrinkage(_checked_shrinkage(shrinkage), effective_rows)
    key = require_key(key)
    options = _Options(key, init, max_steps, tol, shrunk, components, covariance, restarts)

    host = None
    if isinstance(rows, np.ndarray):
        host = HostRows(rows, weights, offsets_of(rows, weights, dtype), dtype)
    # Under jit even a new constant is traced, and a Python loop could not stop.
    if host and host.is_large and is_concrete(weights, options, jnp.zeros(())):
        fit = _fit_in_blocks(host, options)
    elif host:
        fit = _fit_on_device(host.take(slice(None)), weights, host.offsets, options)
    else:
        fit = _fit_on_device(as_floats(rows, "data"), weights, np.zeros(dim, dtype), options)

    if is_concrete(fit, rows) and not np.isfinite(fit.log_likelihood):
        require_finite_rows(rows, "data")
        raise ValueError(f"The fit left the range of {dtype}. Rescale `data`, or check `init`.")
    return fit
