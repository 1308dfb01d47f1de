"""Fitting mixtures with differential privacy, after Park, Foulds, Chaudhuri and Welling (2017).

The fit starts as one component that covers the public region. It closes in on the rows, and then
splits that component in later rounds. Every round sees the rows only through `release`.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_real, float_type
from splinterjax.core.checks import (
    refuse_gradient,
    require_choice,
    require_count,
    require_finite_rows,
)
from splinterjax.kernels.linalg.exact_sums import exact_word_sum
from splinterjax.kernels.linalg.group_sums import group_sums, tiles_from_host, tiles_in_place
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.host_rows import python_while
from splinterjax.kernels.runtime.meshes import jit_on_any_mesh
from splinterjax.kernels.runtime.padding import fits_on_host, on_host
from splinterjax.keys import bind_key, key_from_words, require_secret_key
from splinterjax.stats.covariances import (
    COVARIANCE_TYPES,
    DIAGONAL_TYPES,
    as_matrices,
    outer,
    symmetric,
)
from splinterjax.stats.faults import require_rows
from splinterjax.stats.mixture import Mixture
from splinterjax.stats.private.mechanism import signal_for
from splinterjax.stats.private.region import Region, region_from
from splinterjax.stats.private.rounds import RowSums, Whitening, usual_radius
from splinterjax.stats.private.schedule import FitState, advance, plan_rounds

# Beyond these signals, the noise would not fit the digits of an exact sum.
_LEAST_SIGNAL, _MOST_SIGNAL = 1e-18, 1e12
_STANDARD_BOUND = 6.0


class PrivateClasses(NamedTuple):
    """What `fit_private_classes` found.

    Attributes:
        counts: Each class's noisy count of rows, which is above zero, of shape (classes,).
        mixtures: A batch with one mixture for each class.
    """

    counts: Float[Array, " classes"]
    mixtures: Mixture

    @property
    def joint(self) -> Mixture:
        """One mixture of all the components, class by class, weighted by the counts."""
        each = self.mixtures
        parts = self.counts[:, None] * each.weights, each.means, each.covariances
        return Mixture.from_moments(*(part.reshape(-1, *part.shape[2:]) for part in parts))


class _Options(NamedTuple):
    classes: int
    components: int
    covariance: str
    is_standardised: bool = False


def _digest(key_words: Array, columns: Array, counted: Array) -> Array:
    """A secret digest of some rows. As a sum, it does not depend on their order or their tiles."""
    key = key_from_words(key_words)
    keys = jax.vmap(lambda row: bind_key(key, "private mixture's row", row))(columns.T)
    return exact_word_sum(jnp.where(counted[None], jax.random.key_data(keys).T, 0))


@jax.jit(static_argnums=0)
def _start(options: _Options, key: Array, digest: Array, region: Region, signal: Array) -> FitState:
    """One component for each class, with about the variances of a uniform draw from the region."""
    classes, components, covariance, is_standardised = options
    dim, dtype = len(region.lower), signal.dtype
    # Two fits with the same noise could be subtracted, so it depends on everything.
    label = f"private mixture 2 {tuple(options)} {region.is_ball}"
    key = bind_key(key, label, digest, signal, region.lower, region.upper)

    # A spherical component is a sphere in the columns' own units.
    units = jnp.full(dim, region.radii.max()) if covariance == "spherical" else region.radii
    variance = _STANDARD_BOUND**-2 if is_standardised else 1 / dim if region.is_ball else 1 / 3
    shape = classes, components, dim
    means = jnp.broadcast_to(region.centre / units, shape)
    spreads, factors, whiteners = (jnp.full(shape, variance**x, dtype) for x in (1, 0.5, -0.5))
    if covariance not in DIAGONAL_TYPES:
        spreads, factors, whiteners = map(as_matrices, (spreads, factors, whiteners))
    weights = jnp.zeros(shape[:2], dtype).at[:, 0].set(1)
    region, units = jax.tree.map(lambda x: jnp.broadcast_to(x, (classes, dim)), (region, units))
    radii = jnp.full(shape, usual_radius(dim), dtype)
    whitenings = Whitening(region, units, jnp.log(weights), means, factors, whiteners, radii)
    counts, zero = jnp.zeros(classes, dtype), jnp.zeros((), dtype)
    estimates = Mixture(weights, means, spreads)
    spending = jnp.int32(0), signal, signal, jnp.ones((), dtype)
    return FitState(key, estimates, whitenings, counts, counts, zero, *spending)


@jax.jit
def _finish(state: FitState) -> PrivateClasses:
    """The mixtures in the columns' own units."""

    def restored(estimate: Mixture, whitening: Whitening) -> Mixture:
        region, units, like = whitening.region, whitening.units[None], estimate.covariances
        means = (units * estimate.means).clip(region.lower[None], region.upper[None])
        return Mixture(estimate.weights, means, symmetric(like) * outer(units, like))

    return PrivateClasses(state.counts, jax.vmap(restored)(state.estimates, state.whitenings))


def _run(
    key: Array, rows: Any, labels: Any, region: Region, signal: Any, options: _Options
) -> PrivateClasses:
    """All the rounds. For rows on the host, each round is a few programs of fixed shapes."""
    classes, components, covariance, is_standardised = options
    plan = plan_rounds(classes, components, finds_rows=not is_standardised)
    tiles: Any
    if isinstance(rows, np.ndarray):
        tiles, loop = tiles_from_host(rows, labels, classes, components), python_while
    else:
        tiles = tiles_in_place(rows, labels, classes, components)
        loop = partial(loops.while_loop, expected=len(plan.shares) + 3)

    def step(state: FitState) -> FitState:
        exact = group_sums(RowSums(covariance), state.whitenings, tiles)
        return advance(covariance, plan, state, exact)

    words = jax.random.key_data(key)
    digest = group_sums(_digest, jnp.broadcast_to(words, (classes, len(words))), tiles)
    start = _start(options, key, digest, region, signal)
    return _finish(loop(lambda state: on_host(state.place) < len(plan.shares), step, start))


_run_as_one_program = jit_on_any_mesh(_run, static_argnames="options")


def _fit(
    options: _Options, key: Array, rows: Any, labels: Any, region: Region, signal: float
) -> PrivateClasses:
    dtype = region.lower.dtype
    if signal < _LEAST_SIGNAL:
        raise ValueError("`epsilon` and `delta` are too small: the fit would be nothing but noise.")
    budget = np.asarray(min(signal, _MOST_SIGNAL), dtype)
    if not len(rows):  # an error would show that
        rows, labels = np.zeros((1, rows.shape[1])), np.array([-1], np.int32)
    with np.errstate(over="ignore"):
        rows = rows.astype(dtype)
    # Under jit even a new constant is traced, and a Python loop could not stop.
    if fits_on_host(key, rows, labels, *jax.tree.leaves(region), jnp.zeros(())):
        return _run(key, rows, labels, region, budget, options)
    rows, region = refuse_gradient((rows, region), "A private fit has no gradient.")
    return _run_as_one_program(key, jnp.asarray(rows), labels, region, budget, options=options)


def _as_rows(data: ArrayLike) -> Any:
    """The rows, on the host if they can be, where checking them compiles no shape."""
    rows = on_host(require_rows(data, "data", may_be_empty=True))
    return rows[:, None] if rows.ndim == 1 else rows


def fit_private_classes(
    key: Array,
    data: ArrayLike,
    labels: ArrayLike,
    classes: int,
    components: int = 1,
    epsilon: float = 1.0,
    delta: float = 1e-6,
    bounds: Any = None,
    *,
    norm: float | None = None,
    covariance: str = "full",
) -> PrivateClasses:
    """Run `fit_private_mixture` for each class of rows, all within one (ε, δ).

    Args:
        key: A fresh key from `secret_key()`. It makes the noise, so it must stay secret.
        data: The rows, of shape (n, dim), or (n,) for one column.
        labels: Each row's class, as integers of shape (n,). A row whose label is not in
            `range(classes)` is dropped silently.
        classes: The number of classes, which must be public.
        components: The number of components for each class.
        epsilon: The ε of the guarantee.
        delta: The δ of the guarantee.
        bounds: As in `fit_private_mixture`.
        norm: As in `fit_private_mixture`.
        covariance: As in `fit_private_mixture`.

    Returns:
        A noisy count and a mixture for every class, even for one that has no rows.

    >>> labels = np.arange(6000) % 2
    >>> data = np.random.default_rng(0).normal(165 + 12 * labels, 7)
    >>> fit = sj.fit_private_classes(sj.secret_key(), data, labels, 2, bounds=(0, 250))
    >>> bool(abs(fit.mixtures[1].mean()[0] - 177) < 2)
    True
    """
    key, rows = require_secret_key(key), _as_rows(data)
    require_choice(covariance, "covariance", COVARIANCE_TYPES)
    sizes = require_count(classes, "classes"), require_count(components, "components")
    signal = signal_for(epsilon, delta)
    region = region_from(bounds, norm, rows.shape[1], float_type(rows))
    marks = on_host(as_real(labels, "labels"))
    if marks.shape != rows.shape[:1] or (marks.size and jnp.issubdtype(marks.dtype, jnp.floating)):
        raise ValueError(
            f"`labels` must be {len(rows)} integers, not {marks.dtype}{list(marks.shape)}."
        )
    require_finite_rows(rows, "data")
    where = np.where if isinstance(marks, np.ndarray) else jnp.where
    marks = where((marks >= 0) & (marks < classes), marks.astype(np.int32), -1)
    return _fit(_Options(*sizes, covariance), key, rows, marks, region, signal)


def fit_private_mixture(
    key: Array,
    data: ArrayLike,
    components: int,
    epsilon: float = 1.0,
    delta: float = 1e-6,
    bounds: Any = None,
    *,
    norm: float | None = None,
    covariance: str = "full",
) -> Mixture:
    """Fit a mixture that may be published: it is (ε, δ)-differentially private in the rows.

    Args:
        key: A fresh key from `secret_key()`. It makes the noise, so it must stay secret.
        data: The rows, of shape (n, dim), or (n,) for one column.
        components: The number of components.
        epsilon: The ε of the guarantee, for adding or removing one row.
        delta: The δ of the guarantee.
        bounds: `(lower, upper)`, each one number or one for each column. Rows are clipped to
            them. They must not come from the data, and may be far too wide.
        norm: The length to which rows are clipped, in place of `bounds`.
        covariance: "full", "diag", "tied" or "spherical", as in `fit_mixture`.

    Returns:
        The mixture. With too few rows for the noise, it stays close to the bounds.

    Raises:
        TypeError: If `key` is an ordinary key, or not exactly one of `bounds` and `norm` is given.
        ValueError: If a row holds NaN or infinity, or an option is out of range.

    >>> data = np.random.default_rng(0).normal(170, 8, 5000)
    >>> target = sj.fit_private_mixture(sj.secret_key(), data, 1, epsilon=1.0, bounds=(0, 250))
    >>> bool(abs(target.means[0, 0] - 170) < 2)
    True
    """
    rows = _as_rows(data)
    labels = np.zeros(len(rows), np.int32)
    options: dict[str, Any] = {"norm": norm, "covariance": covariance}
    fit = fit_private_classes(key, rows, labels, 1, components, epsilon, delta, bounds, **options)
    return _only(fit.mixtures)


_only = jax.jit(lambda batch: batch[0])


def fit_standardised(key: Array, rows: np.ndarray, components: int, signal: float) -> Mixture:
    """A private fit of rows whose columns are publicly known to be about standard normal.

    It spends `signal`, and none of that on finding the rows.
    """
    region = region_from((-_STANDARD_BOUND, _STANDARD_BOUND), None, rows.shape[1], float_type(rows))
    options, labels = _Options(1, components, "full", True), np.zeros(len(rows), np.int32)
    return _only(_fit(options, require_secret_key(key), rows, labels, region, signal).mixtures)
