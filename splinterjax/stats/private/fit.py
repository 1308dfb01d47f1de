"""Fitting mixtures with differential privacy, after Park, Foulds, Chaudhuri and Welling (2017).

The fit starts as one component that covers the public region, and splits it in later rounds. The
rounds are fixed by the options alone, and each sees the rows only through `release`.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_real, float_type
from splinterjax.core.checks import require_choice, require_count, require_finite_rows
from splinterjax.core.gradients import refuse_gradient
from splinterjax.kernels.linalg.group_sums import group_sums
from splinterjax.kernels.runtime.meshes import jit_on_any_mesh
from splinterjax.keys import bind_key, key_from_words, require_secret_key
from splinterjax.stats.covariances import as_matrices, from_variances, outer
from splinterjax.stats.mixture import Mixture
from splinterjax.stats.private import rounds
from splinterjax.stats.private.mechanism import ROUNDING_MARGIN, release, signal_for
from splinterjax.stats.private.region import Region, region_from
from splinterjax.stats.private.rounds import Sums

_COVARIANCES = ("full", "diag", "tied", "spherical")
# Rounds that find the rows within the region, that follow each split, and that end the fit.
_FINDING, _AFTER_SPLIT, _SETTLING = 5, 2, 8


class PrivateClasses(NamedTuple):
    """Each class's noisy count of rows, which is above zero, and a batch of their mixtures."""

    counts: Float[Array, " classes"]
    mixtures: Mixture

    @property
    def joint(self) -> Mixture:
        """One mixture of all the components, class by class, weighted by the counts."""
        each = self.mixtures
        parts = self.counts[:, None] * each.weights, each.means, each.covariances
        return Mixture.from_moments(*(part.reshape(-1, *part.shape[2:]) for part in parts))


def schedule(classes: int, components: int) -> tuple[np.ndarray, np.ndarray]:
    """Each round's number of components, and its share of the signal.

    The first `_FINDING` rounds pool the classes. Rounds that divide the rows further get more.
    """
    sizes = [1] * (_FINDING + _AFTER_SPLIT * (classes > 1))
    while sizes[-1] < components:
        sizes += [min(2 * sizes[-1], components)] * _AFTER_SPLIT
    sizes += [components] * (_SETTLING if components > 1 else _AFTER_SPLIT)
    shares = np.sqrt(sizes) * np.where(np.arange(len(sizes)) < _FINDING, 1, classes**0.9)
    if classes > 1 == components:
        # Nothing is left to iterate, and small classes are best served by one precise round.
        shares[_FINDING:] *= 0.1, 0.1, 0.1, 4
    return np.array(sizes, np.int32), shares / shares.sum()


def _run(
    covariance: str, start: Mixture, rows: Array, labels: Array, plan: tuple[Array, Array, Array]
) -> tuple[Mixture, Array]:
    """Each class's estimate and count of rows after the rounds of `plan`."""
    classes, components, dim = start.means.shape
    unit_noise = rounds.noise_for_unit_signal(covariance, dim)

    def step(state: tuple, this_round: tuple[Array, Array, Array]) -> tuple[tuple, Array]:
        (estimates, before, totals, evidence), (key, size, signal) = state, this_round
        if components > 1:
            split = jax.vmap(lambda one: rounds.split(covariance, one, before, size))
            estimates = lax.cond(size > before, split, lambda same: same, estimates)
        frames = jax.vmap(rounds.frame_of)(estimates)
        row_bytes = components * dim * rows.itemsize
        exact = group_sums(partial(rounds.row_sums, covariance), frames, rows, labels, row_bytes)
        noise = Sums(*(ROUNDING_MARGIN * unit * lax.rsqrt(signal) for unit in unit_noise))
        sums = release(key, exact, noise)

        # Every round counts the same rows of a class, so their counts are averaged.
        in_use, news = (jnp.arange(components) < size)[None], signal / size
        found = jnp.sum(sums.counts * in_use, axis=1)
        totals, evidence = totals + news / (evidence + news) * (found - totals), evidence + news
        counted = rounds.denoised_counts(totals, unit_noise.counts * lax.rsqrt(evidence))
        weights = jnp.where(in_use, sums.counts.clip(noise.counts), 0)
        weights = weights / weights.sum(axis=1, keepdims=True)
        update = jax.vmap(partial(rounds.updated, covariance, noise=noise))
        estimates = update(frames, weights * counted[:, None], sums)
        return (estimates, size, totals, evidence), counted

    state = start, jnp.int32(1), jnp.zeros(classes, rows.dtype), jnp.zeros((), rows.dtype)
    (estimates, *_), counts = lax.scan(step, state, plan)
    return estimates, counts[-1]


def _digest(key: Array, rows: Array, labels: Array) -> Array:
    """A secret digest of the table. As a sum over numbered rows, it needs none of them gathered."""

    def digest_rows(key_data: Array, items: tuple[Array, ...], counted: Array) -> Array:
        bind = partial(bind_key, key_from_words(key_data), "private mixture's row")
        words = jax.random.key_data(jax.vmap(bind)(*items))
        return jnp.sum(words * counted[:, None], axis=0, dtype=jnp.uint32)

    items, row_bytes = (rows, labels, jnp.arange(len(rows))), 256 + 8 * rows.shape[1]
    shared = jax.random.key_data(key)[None]
    return group_sums(digest_rows, shared, items, jnp.zeros_like(labels), row_bytes).total


@partial(jit_on_any_mesh, static_argnames=("classes", "components", "covariance"))
def _fit(
    key: Array,
    rows: Array,
    labels: Array,
    region: Region,
    signal: Array,
    classes: int,
    components: int,
    covariance: str,
) -> PrivateClasses:
    dim, dtype = rows.shape[1], rows.dtype
    # Two fits with the same noise could be subtracted, so it depends on everything.
    label = f"private mixture 1 {classes} {components} {covariance} {region.is_ball}"
    key = bind_key(key, label, _digest(key, rows, labels), signal, region.centre, region.radii)
    sizes, shares = schedule(classes, components)
    plan: Any = jax.random.split(key, len(sizes)), sizes, signal * shares.astype(dtype)

    if covariance == "spherical":  # it is a sphere in the columns' own units
        units = jnp.full(dim, region.radii.max())
        rows = rows * (region.radii / units)[None]
    else:
        units = region.radii

    # These are about the variances of a point drawn uniformly from the region.
    variances = jnp.full((1, 1, dim), 1 / dim if region.is_ball else 1 / 3, dtype)
    spread = variances if covariance in ("diag", "spherical") else as_matrices(variances)
    start = Mixture(jnp.ones((1, 1), dtype), jnp.zeros_like(variances), spread)
    if classes > 1:
        pooled = jnp.minimum(labels, 0)
        start, _ = _run(covariance, start, rows, pooled, tuple(part[:_FINDING] for part in plan))
        plan = tuple(part[_FINDING:] for part in plan)
    start = jax.tree.map(lambda x: jnp.broadcast_to(x, (classes, components, *x.shape[2:])), start)
    start = Mixture(start.weights.at[:, 1:].set(0), start.means, start.covariances)
    estimates, counts = _run(covariance, start, rows, labels, plan)
    return PrivateClasses(
        counts, jax.vmap(partial(_restored, covariance, region, units))(estimates)
    )


def _restored(covariance: str, region: Region, units: Array, estimate: Mixture) -> Mixture:
    """The mixture in the columns' own units, and no narrower than its means' rounding."""
    per_column = region.centre, region.radii, units
    centre, radii, units = (jnp.broadcast_to(x, estimate.means.shape) for x in per_column)
    means = centre + (units * estimate.means).clip(-radii, radii)
    rounding = (jnp.finfo(means.dtype).eps * centre) ** 2
    floor = jnp.full_like(rounding, rounding.max()) if covariance == "spherical" else rounding
    like = estimate.covariances
    covariances = like * outer(units, like) + from_variances(floor, like)
    return Mixture.from_moments(estimate.weights, means, covariances)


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
    """`fit_private_mixture` for each class of rows, with noisy counts, all within one (ε, δ).

    `labels` are integers. The number of `classes` must be public, and a row whose label is not in
    `range(classes)` is dropped silently. Every class gets a mixture, even if it has no rows.
    """
    key, rows = require_secret_key(key), _as_rows(data)
    require_choice(covariance, "covariance", _COVARIANCES)
    sizes = {"classes": classes, "components": components}
    sizes = {name: require_count(count, name) for name, count in sizes.items()}
    dtype, signal = float_type(rows), signal_for(epsilon, delta)
    region = region_from(bounds, norm, rows.shape[1], dtype)
    marks = as_real(labels, "labels")
    if marks.shape != rows.shape[:1] or (marks.size and jnp.issubdtype(marks.dtype, jnp.floating)):
        raise ValueError(
            f"`labels` must be {len(rows)} integers, not {marks.dtype}{list(marks.shape)}."
        )
    require_finite_rows(rows, "data")
    where = np.where if isinstance(marks, np.ndarray) else jnp.where
    marks = where((marks >= 0) & (marks < classes), marks.astype(np.int32), -1)
    if not len(rows):  # an error would show that
        rows, marks = np.zeros((1, rows.shape[1])), np.array([-1], np.int32)
    floats = jax.tree.map(lambda x: jnp.asarray(x, dtype), (region.clipped(rows), region, signal))
    rows, region, signal = refuse_gradient(floats, "A private fit has no gradient.")
    return _fit(key, rows, marks, region, signal, covariance=covariance, **sizes)


def _as_rows(data: ArrayLike) -> Any:
    rows = as_real(data, "data")
    if rows.ndim not in (1, 2) or 0 in rows.shape[1:]:
        raise ValueError(f"`data` must have shape (rows, dim), not {rows.shape}.")
    return rows[:, None] if rows.ndim == 1 else rows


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

    Rows are clipped to `bounds=(lower, upper)`, each one number or one for each column, or else
    to a length of `norm`. Those must not come from the data. `key` makes the noise, so it must
    come from `secret_key()` and stay secret. `covariance` is as in `fit_mixture`.

    >>> data = np.random.default_rng(0).normal(170, 8, 5000)
    >>> target = sj.fit_private_mixture(sj.secret_key(), data, 1, epsilon=1.0, bounds=(0, 250))
    >>> bool(abs(target.means[0, 0] - 170) < 2)
    True
    """
    rows = _as_rows(data)
    labels = np.zeros(len(rows), np.int32)
    options: dict[str, Any] = {"norm": norm, "covariance": covariance}
    fit = fit_private_classes(key, rows, labels, 1, components, epsilon, delta, bounds, **options)
    return fit.mixtures[0]
