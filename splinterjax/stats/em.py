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
from splinterjax.core.checks import is_concrete, raise_if, require_count, require_finite_rows
from splinterjax.kernels.moments import Moments
from splinterjax.kernels.shards import take_rows
from splinterjax.keys import require_key
from splinterjax.stats.host_rows import HostRows
from splinterjax.stats.mixture import Mixture, require_mixture
from splinterjax.stats.moments import maximise, moments
from splinterjax.stats.seeding import GAP_ROWS, START_ROWS, column_gaps, kmeans_start, sample_rows


class MixtureFit(NamedTuple):
    """A fitted mixture, and its mean log-likelihood per row."""

    mixture: Mixture
    log_likelihood: Array
    steps: Array
    converged: Array


class _Progress(NamedTuple):
    mixture: Mixture
    previous: Array  # the log-likelihood before the last step
    change: Array
    steps: Array


def _python_while(go_on: Callable, step: Callable, state: Any) -> Any:
    while go_on(state):
        state = step(state)
    return state


def _iterate(
    loop: Callable,
    expect: Callable[[Mixture], Moments],
    start: Mixture,
    gaps: Array,
    max_steps: int,
    tol: float,
) -> MixtureFit:
    def step(state: _Progress) -> _Progress:
        sums = expect(state.mixture)
        score = sums.mean_log_likelihood
        mixture = maximise(state.mixture.means, sums.totals, sums.scatter, gaps)
        return _Progress(mixture, score, jnp.abs(score - state.previous), state.steps + 1)

    never = jnp.array(jnp.inf, gaps.dtype)
    first = _Progress(start, -never, never, jnp.array(0, jnp.int32))
    last = loop(lambda state: (state.steps < max_steps) & (state.change >= tol), step, first)
    score = expect(last.mixture).mean_log_likelihood
    return MixtureFit(last.mixture, score, last.steps, (last.change < tol) & jnp.isfinite(score))


def _fit(
    take: Callable[[Any], Array],
    iterate: Callable[[Mixture, Array], MixtureFit],
    count: int,
    key: Array,
    weights: Array | None,
    init: Mixture | None,
    centre: Array,
    components: int,
) -> MixtureFit:
    """Start, iterate and undo the centring, wherever the rows are held."""
    indices, shares = sample_rows(count, weights, GAP_ROWS)
    gaps = column_gaps(take(indices), shares, centre)
    if init is None:
        indices, shares = sample_rows(count, weights, START_ROWS)
        start = kmeans_start(key, take(indices), shares, gaps, components)
    else:
        start = jax.tree.map(
            lambda leaf: leaf.astype(centre.dtype),
            Mixture(init.weights, init.means, init.as_full().covariances),
        )
        start = dataclasses.replace(start, means=start.means - centre[None])
    fit = iterate(start, gaps)
    means = fit.mixture.means + centre[None]
    return fit._replace(mixture=dataclasses.replace(fit.mixture, means=means))


@partial(jax.jit, static_argnames="components")
def _fit_on_device(
    rows: Array, weights: Array | None, max_steps: int, tol: float, **options: Any
) -> MixtureFit:
    expect = partial(moments, rows=rows, weights=weights)
    iterate = partial(_iterate, lax.while_loop, expect, max_steps=max_steps, tol=tol)
    return _fit(partial(take_rows, rows), iterate, len(rows), weights=weights, **options)


@partial(jax.jit, static_argnums=1)
def _relative(weights: Array, dtype: Any) -> tuple[Array, Array]:
    bad = ~((weights >= 0) & jnp.isfinite(weights))
    return jnp.where(bad, jnp.nan, weights / weights.max()).astype(dtype), bad


def _checked_weights(sample_weights: ArrayLike, count: int, dtype: Any) -> Array:
    weights = as_floats(sample_weights, "sample_weights")
    if weights.shape != (count,):
        raise ValueError(f"`sample_weights` must have shape ({count},), not {weights.shape}.")
    weights, bad = _relative(lax.stop_gradient(weights), dtype)
    raise_if(bad, "Entry {index} of `sample_weights` is negative or not finite.")
    raise_if(jnp.isnan(weights).all(), "`sample_weights` are all zero.")
    return weights


def fit_mixture(
    key: Array,
    data: ArrayLike,
    components: int,
    sample_weights: ArrayLike | None = None,
    init: Mixture | None = None,
    max_steps: int = 100,
    tol: float = 1e-3,
) -> MixtureFit:
    """Fit a mixture with full covariances to the rows of `data`, by EM.

    It starts from `init` or k-means++, and stops when the mean log-likelihood changes by less
    than `tol`; `tol=0` runs every step. Sharded rows stay on their devices, and a large NumPy
    array or memory map is streamed in blocks. The fit is not differentiable.

    >>> data = np.array([0.0, 1.0, 5.0])
    >>> fit = sj.fit_mixture(jax.random.key(0), data, 1, sample_weights=[3, 1, 0])
    >>> print(f"{fit.mixture.means[0, 0]:.2f}")
    0.25
    """
    rows = as_real(data, "data")
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"`data` must have shape (rows, dim), not {rows.shape}.")
    (count, dim), dtype = rows.shape, float_type(rows)
    if require_count(components, "components") > count:
        raise ValueError(f"`components` is {components}, but `data` has only {count} rows.")
    if init is not None and require_mixture(init, "init", dim).components != components:
        raise ValueError(f"`init` has {init.components} components, not {components}.")
    if is_concrete(max_steps, tol) and not (require_count(max_steps, "max_steps", 0) >= 0 <= tol):
        raise ValueError(f"`tol` must be zero or more, not {tol}.")
    weights = None if sample_weights is None else _checked_weights(sample_weights, count, dtype)
    options: dict[str, Any] = {"key": require_key(key), "init": init, "components": components}

    host = HostRows(rows, dtype) if isinstance(rows, np.ndarray) else None
    options["centre"] = host.centre if host else np.zeros(dim, dtype)
    # Under jit even a new constant is traced, and a Python loop could not stop.
    if host and host.is_large and is_concrete(key, weights, init, max_steps, tol, jnp.zeros(())):
        expect = partial(host.moments, weights=weights)
        iterate = partial(_iterate, _python_while, expect, max_steps=max_steps, tol=tol)
        fit = _fit(host.take, iterate, count, weights=weights, **options)
    else:
        floats = host.take(slice(None)) if host else as_floats(rows, "data")
        fit = _fit_on_device(floats, weights, max_steps, tol, **options)

    if is_concrete(fit, rows) and not np.isfinite(fit.log_likelihood):
        require_finite_rows(rows, "data")
        raise ValueError(f"The fit left the range of {dtype}. Rescale `data`, or check `init`.")
    return fit
