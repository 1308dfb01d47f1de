"""One round of private EM: clipped sums over the rows, and the mixture that noisy ones give.

Only `RowSums` sees a row. An estimate is a mixture in units of the region's radii, in which
components that are not yet split off have no weight.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from splinterjax.core.arrays import matmul
from splinterjax.kernels.linalg.dense import eigh
from splinterjax.kernels.linalg.exact_sums import exact_gram, exact_sum
from splinterjax.stats.covariances import as_matrices, outer, variances
from splinterjax.stats.em.columns import LEAST_DEVIATION
from splinterjax.stats.mixture import Mixture
from splinterjax.stats.private.region import Region

# Half of a Gaussian has its mean this many deviations from the middle.
_SPLIT_OFFSET = math.sqrt(2 / math.pi)
# While finding, a variance may fall to this share of its noise. Overflow undoes a fall too far.
_FINDING_MARGIN = 0.5
_FINEST = 2.0**-27  # in radii of the region
_GROSS_NOISE = 0.5  # in a whitened variance; no bias is worth more


class Sums(NamedTuple):
    """Σr, Σr·y and Σr·yyᵀ, for responsibility r and offset y, which is whitened and clipped.

    `second` keeps only what the type of covariance needs: the diagonal, its sum, or the sum over
    the components. `overflow` counts the rows that were clipped, shared among the columns in which
    they stuck out. The same tuple also holds a number for each of the four.
    """

    counts: Any
    first: Any
    second: Any
    overflow: Any


class Whitening(NamedTuple):
    """One class's estimate, as the rows are measured against it.

    Whitened offsets are clipped to an ellipsoid, which has its component's `radii`.
    """

    region: Region
    units: Float[Array, " dim"]
    log_scales: Float[Array, " k"]
    means: Float[Array, "k dim"]
    factors: Float[Array, "k ..."]
    whiteners: Float[Array, "k ..."]
    radii: Float[Array, "k dim"]


def usual_radius(dim: int) -> float:
    """A little more than the typical norm of a whitened offset."""
    return math.sqrt(dim) + 1


def _free_entries(covariance: str, dim: int) -> float:
    return {"spherical": 1, "diag": dim}.get(covariance, dim * (dim + 1) / 2)


def signal_shares(covariance: str, dim: int, overflow: Any) -> Sums:
    """How the sums share a round's signal, so that their errors cost the least likelihood.

    One row moves each of them by at most 1. Its responsibilities sum to 1, so that holds for all
    the components at once.
    """
    radius = usual_radius(dim)
    second = 1 / dim if covariance == "spherical" else _free_entries(covariance, dim)
    costs = math.sqrt(2 * dim), radius * math.sqrt(dim), radius**2 * math.sqrt(second / 2)
    return Sums._make([*((1 - overflow) * cost / sum(costs) for cost in costs), overflow])


def whitening_by(region: Region, units: Array, estimate: Mixture, radii: Array) -> Whitening:
    """Factorise the covariances."""
    factors, whiteners = estimate.factorise()
    log_scales = jnp.log(estimate.weights) - jnp.log(variances(factors)).sum(axis=1)
    return Whitening(region, units, log_scales, estimate.means, factors, whiteners, radii)


def _times(matrices: Array, columns: Float[Array, "k dim n"]) -> Float[Array, "k dim n"]:
    return matrices[:, :, None] * columns if matrices.ndim == 2 else matmul(matrices, columns)


@dataclasses.dataclass(frozen=True)
class RowSums:
    """The exact `Sums` over a run of rows, for one type of covariance."""

    covariance: str

    def __call__(self, whitening: Whitening, columns: Array, counted: Bool[Array, " n"]) -> Sums:
        """A row that gives NaN is left out, since NaN would show it."""
        points = whitening.region.clipped(columns) * (1 / whitening.units[:, None])
        offsets = _times(whitening.whiteners, points[None] - whitening.means[:, :, None])
        logs = whitening.log_scales[:, None] - jnp.sum(offsets**2, axis=1) / 2
        shares = jax.nn.softmax(logs, axis=0)
        offsets = offsets * (1 / whitening.radii[:, :, None])
        lengths = jnp.sqrt(jnp.sum(offsets**2, axis=1))
        counted = counted[None] & jnp.isfinite(shares + lengths)
        shares = jnp.where(counted, shares, 0)
        clipped = jnp.where(counted[:, None], offsets * (1 / lengths.clip(1))[:, None], 0)

        squares = clipped**2
        if self.covariance == "spherical":
            squares = squares.sum(axis=1, keepdims=True)
        if whitening.whiteners.ndim == 2:
            counts, first = exact_sum(shares), exact_sum(shares[:, None] * clipped)
            second = exact_sum(shares[:, None] * squares)
        else:
            # With a 1 after each offset, one product gives all three sums.
            extended = jnp.pad(clipped, [(0, 0), (0, 1), (0, 0)], constant_values=1)
            gram = exact_gram(jnp.sqrt(shares)[:, None] * extended)
            counts, first, second = gram[..., -1, -1], gram[..., -1, :-1], gram[..., :-1, :-1]
        if self.covariance == "tied":
            second = second.sum(axis=1, keepdims=True, dtype=second.dtype)
        # A row counts in full once it lies half as far again as the ellipsoid reaches.
        beyond = jnp.where(counted, shares * (2 * lengths - 2).clip(0, 1), 0)
        overflow = exact_sum(jnp.sum(beyond[:, None] * squares, axis=0))
        return Sums(counts, first, second, overflow)


def denoised_counts(counts: Float[Array, " classes"], deviation: Array) -> Float[Array, " classes"]:
    """The classes' counts, no further apart than their noise allows, and above zero."""
    differences = (counts - counts.mean())[None]
    kept = _gains(differences, jnp.full_like(differences, deviation), len(counts), jnp.inf)
    return (counts.mean() + kept[0] * differences[0]).clip(deviation)


def _gains(changes: Array, deviations: Array, entries: float, most: float = 1) -> Array:
    """The share of each noisy change to keep, after James and Stein. That also averages rounds.

    Each row's entries are taken to have one variance, of at most `most`. An entry that stands far
    out of the noise is taken by itself.
    """
    within = tuple(range(1, changes.ndim))
    excess = jnp.sum((changes / deviations) ** 2, within, keepdims=True) - (entries + 3)
    common = excess / jnp.sum(deviations**-2, within, keepdims=True)
    own = changes**2 - (9 + 2 * math.log(entries)) * deviations**2
    likely = jnp.maximum(common.clip(0, most), own)
    return likely / (likely + deviations**2)


def overflows(sums: Sums, noise: Sums) -> Bool[Array, "..."]:
    """In which columns more rows were clipped than the noise explains."""
    return sums.overflow > 2.5 * noise.overflow


def widened(radii: Float[Array, "k dim"], sums: Sums, noise: Sums) -> Float[Array, " dim"]:
    """The radii that a class's rows ask for: wider where they overflowed, or slowly narrower."""
    change = (sums.overflow / noise.overflow - 1.5) / 2
    return radii.max(axis=0) * jnp.exp2(change.clip(-0.15, 1))


def affordable(wanted: Float[Array, " dim"], rows_over_noise: Float[Array, " k"]) -> Array:
    """Each component's radii. Clipping trades noise for bias, so they grow as the noise falls."""
    usual = usual_radius(len(wanted))
    least = (rows_over_noise**0.25 / 2).clip(usual, 8 * usual)
    most = jnp.sqrt(_GROSS_NOISE * rows_over_noise).clip(usual, 256 * usual)
    return wanted[None].clip(least[:, None], most[:, None])


def next_weights(before: Array, counts: Array, total: Array, deviation: Array) -> Array:
    """The weights from noisy `counts`. Changes within the noise are averaged over the rounds."""
    changes = counts - total * before
    gains = (changes**2 / (changes**2 + 4 * deviation**2)).clip(1 / 3)
    sizes = jnp.where(before > 0, (total * before + gains * changes).clip(deviation / 2), 0)
    return sizes / sizes.sum()


def noisy_m_step(
    covariance: str,
    whitening: Whitening,
    counts: Array,
    sums: Sums,
    noise: Sums,
    is_finding: Array,
    is_last: Array,
) -> Mixture:
    """The M-step from noisy `sums`, whose deviations are `noise`, and counts of rows."""
    dim, eps = whitening.means.shape[1], float(jnp.finfo(counts.dtype).eps)
    radii, sizes = whitening.radii, jnp.where(counts > 0, counts, 1)[:, None]
    steps = sums.first * radii / sizes
    steps *= _gains(steps, noise.first * radii / sizes, dim)
    moves = _times(whitening.factors, steps[:, :, None])[:, :, 0]
    region, units = whitening.region, whitening.units[None]
    means = (whitening.means + moves).clip(region.lower[None] / units, region.upper[None] / units)

    like, entries = whitening.factors, _free_entries(covariance, dim)
    scales, sizes = outer(radii, like), jnp.expand_dims(sizes, range(2, like.ndim))
    # A clipped step falls short. Part of it stays in the covariance, or that would collapse first.
    stepped = outer(steps, like) * jnp.where(is_last, 1, 8 / 9).astype(steps.dtype)
    if covariance == "spherical":
        scales, stepped = scales[:, :1] / dim, stepped.mean(axis=1, keepdims=True)
    elif covariance == "tied":
        scales, radii, sizes = scales[:1], radii[:1], counts.sum(keepdims=True)[:, None, None]
        stepped = jnp.sum(counts[:, None, None] * stepped, axis=0, keepdims=True) / sizes
    second, deviations = sums.second * scales / sizes, noise.second * scales / sizes

    # A variance below the noise's level cannot be told from zero, and stays at that level.
    margin = jnp.where(is_finding, _FINDING_MARGIN, math.sqrt(max(entries / dim, 1)))
    least = (margin.astype(steps.dtype) * variances(deviations)).clip(eps, 0.5)
    least = jnp.where(is_finding & overflows(sums, noise)[None], 1, least)
    resolution = (LEAST_DEVIATION * eps * means) ** 2 + _FINEST**2
    if like.ndim == 2:
        changes = second - stepped - 1
        ratios = 1 + _gains(changes, deviations, entries) * changes
        if covariance == "spherical":
            resolution = resolution.max(axis=1, keepdims=True)
        covariances = (like**2 * ratios.clip(least, radii**2)).clip(resolution)
    else:
        identity = jnp.eye(dim, dtype=counts.dtype)[None]
        changes = (second + second.mT) / 2 - stepped - identity
        # Variances alone need far fewer rows, so correlations wait until the rows are found.
        alone = _gains(variances(changes), variances(deviations), dim)
        gains = jnp.where(is_finding, as_matrices(alone), _gains(changes, deviations, entries))
        ratios = identity + gains * changes
        floors = jnp.sqrt(least)
        spreads, axes = jax.vmap(eigh)(ratios / outer(floors, like))
        spreads = spreads.clip(1, jnp.max(radii**2 / least, axis=1, keepdims=True))
        factors = matmul(like, floors[:, :, None] * axes * jnp.sqrt(spreads)[:, None])
        covariances = matmul(factors, factors.mT)
        if covariance == "tied":
            resolution = resolution.max(axis=0, keepdims=True)
        # Columns that depend on each other must leave the matrix positive definite as rounded.
        covariances += as_matrices(16 * math.sqrt(dim) * eps * variances(covariances) + resolution)
    return Mixture(counts / counts.sum(), means, covariances)


def split_components(
    covariance: str, estimate: Mixture, radii: Array, before: Array, after: Array
) -> Mixture:
    """Halve the heaviest of `before` components along their main axes, to make `after`.

    A column whose rows ask for wide `radii` has long tails, and so is split sooner.
    """
    (count, dim), covariances = estimate.means.shape, estimate.covariances
    slots, ranking = jnp.arange(count), jnp.argsort(-estimate.weights)
    is_new = (slots >= before) & (slots < after)
    sides = jnp.where(is_new, 1, jnp.where(jnp.argsort(ranking) < after - before, -1, 0))

    # Columns are compared by their overall spread. The bounds may be loose, so they only tip ties.
    offsets = estimate.means - matmul(estimate.weights, estimate.means)[None]
    overall = matmul(estimate.weights, variances(covariances) + offsets**2)[None]
    tails = (radii[None] / usual_radius(dim)).clip(1, 3)
    scales = jnp.sqrt(overall / (tails + overall / overall.max()))
    relative = covariances / outer(scales, covariances)
    if estimate.is_diagonal:
        # Equal variances take turns.
        favoured = jax.nn.one_hot((slots + before) % dim, dim, dtype=covariances.dtype)
        widest = jnp.argmax(relative * (1 + favoured / 100), axis=1)
        axes = jnp.sqrt(covariances) * jax.nn.one_hot(widest, dim, dtype=covariances.dtype)
    else:
        spreads, directions = jax.vmap(eigh)(relative)
        axes = scales * directions[:, :, -1] * jnp.sqrt(spreads[:, -1:])
    parents = jnp.where(is_new, ranking[slots - before], slots)
    weights, means, covariances = (leaf[parents] for leaf in jax.tree.leaves(estimate))
    offsets = _SPLIT_OFFSET * sides.astype(means.dtype)[:, None] * axes[parents]
    if covariance in ("full", "diag"):
        covariances -= outer(offsets, covariances)
    return Mixture(jnp.where(sides == 0, weights, weights / 2), means + offsets, covariances)
