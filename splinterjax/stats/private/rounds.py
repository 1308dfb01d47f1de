"""One round of private EM: clipped sums over the rows, and the mixture that noisy ones give.

Only `row_sums` sees a row. An estimate is a mixture in the region's units, in which components
that are not yet split off have no weight.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from splinterjax.core.arrays import einsum, matmul
from splinterjax.kernels.linalg.dense import eigh
from splinterjax.stats.covariances import outer, variances
from splinterjax.stats.mixture import Mixture

# Half of a Gaussian has its mean this many deviations from the middle.
_SPLIT_OFFSET = math.sqrt(2 / math.pi)


class Sums(NamedTuple):
    """Σr, Σr·z and Σr·zzᵀ, for responsibility r and clipped, whitened offset z.

    `second` keeps only what the type of covariance needs: the diagonal, its mean, or the sum over
    the components. The same tuple holds a number for each of the three.
    """

    counts: Any
    first: Any
    second: Any


class Frame(NamedTuple):
    """An estimate as the rows are measured against it."""

    log_scales: Array
    means: Array
    factors: Array
    whiteners: Array


def clip_radius(dim: int) -> float:
    """A little more than the typical norm of a whitened offset."""
    return math.sqrt(dim) + 1


def _free_entries(covariance: str, dim: int) -> float:
    return {"spherical": 1, "diag": dim}.get(covariance, dim * (dim + 1) / 2)


def noise_for_unit_signal(covariance: str, dim: int) -> Sums:
    """Deviations under which one row moves all three sums together by at most 1.

    A row's responsibilities sum to 1, so that holds for all the components at once. The sums
    share the signal so that their errors cost the least likelihood.
    """
    radius, entries = clip_radius(dim), _free_entries(covariance, dim)
    pooled = dim if covariance == "spherical" else 1  # variances in each entry of `second`
    sensitivities = 1, radius, radius**2 / pooled
    costs = 2 * dim, dim, entries * pooled / 2
    shares = [bound * math.sqrt(cost) for bound, cost in zip(sensitivities, costs, strict=True)]
    pairs = zip(sensitivities, shares, strict=True)
    return Sums(*(bound * math.sqrt(sum(shares) / share) for bound, share in pairs))


def frame_of(estimate: Mixture) -> Frame:
    """Factorise the covariances."""
    factors, whiteners = estimate.factorise()
    log_scales = jnp.log(estimate.weights) - jnp.log(variances(factors)).sum(axis=1)
    return Frame(log_scales, estimate.means, factors, whiteners)


def _times(matrices: Array, columns: Float[Array, "k dim n"]) -> Float[Array, "k dim n"]:
    return matrices[:, :, None] * columns if matrices.ndim == 2 else matmul(matrices, columns)


def _products(covariance: str, weighted: Array, columns: Float[Array, "k dim n"]) -> Array:
    """Σ weighted·columnsᵀ, as `Sums.second` keeps it."""
    if covariance in ("full", "tied"):
        products = einsum("kin,kjn->kij", weighted, columns)
        return products.sum(axis=0, keepdims=True) if covariance == "tied" else products
    products = jnp.sum(weighted * columns, axis=2)
    return products.mean(axis=1, keepdims=True) if covariance == "spherical" else products


def row_sums(
    covariance: str, frame: Frame, rows: Float[Array, "n dim"], counted: Bool[Array, " n"]
) -> Sums:
    """The sums over the counted rows. One that gives NaN is left out, since NaN would show it."""
    offsets = _times(frame.whiteners, rows.T[None] - frame.means[:, :, None])
    squares = jnp.sum(offsets**2, axis=1)
    shares = jax.nn.softmax(frame.log_scales[:, None] - squares / 2, axis=0)
    counted = counted[None] & jnp.isfinite(shares + squares)
    shrink = jnp.minimum(1, clip_radius(rows.shape[1]) / jnp.sqrt(squares))
    clipped = jnp.where(counted[:, None], offsets * shrink[:, None], 0)
    shares = jnp.where(counted, shares, 0)
    weighted = shares[:, None] * clipped
    return Sums(shares.sum(axis=1), weighted.sum(axis=2), _products(covariance, weighted, clipped))


def _gain(squares: Array, deviations: Array, entries: float) -> Array:
    """James and Stein's share of a noisy vector to keep. A lone entry must exceed 2 deviations."""
    return jnp.where(squares > 0, 1 - (entries + 3) * deviations**2 / squares, 0).clip(0)


def denoised_counts(counts: Float[Array, " classes"], deviation: Array) -> Float[Array, " classes"]:
    """The classes' counts, no further apart than their noise allows, and above zero."""
    differences = counts - counts.mean()
    gain = _gain(jnp.sum(differences**2), deviation, len(counts))
    return (counts - (1 - gain) * differences).clip(deviation)


def _denoised(changes: Array, deviations: Array, entries: float) -> Array:
    """Each component's likely change. Keeping less of a noisier one also averages the rounds.

    A whitened change is not expected to exceed 1, so noise far above that changes next to nothing.
    """
    gains = _gain(jnp.sum(changes.reshape(len(changes), -1) ** 2, axis=1), deviations, entries)
    return einsum("k,k...->k...", jnp.minimum(gains, 1 / (1 + deviations**2)), changes)


def updated(covariance: str, frame: Frame, counts: Array, sums: Sums, noise: Sums) -> Mixture:
    """The M-step from noisy `sums`, whose deviations are `noise`, and counts of rows."""
    dim, eps = frame.means.shape[1], jnp.finfo(counts.dtype).eps
    sizes = jnp.where(counts > 0, counts, 1)
    steps = _denoised(sums.first / sizes[:, None], noise.first / sizes, dim)[:, :, None]
    means = (frame.means + _times(frame.factors, steps)[:, :, 0]).clip(-1, 1)

    scatter = sums.second - _products(covariance, counts[:, None, None] * steps, steps)
    sizes = counts.sum(keepdims=True) if covariance == "tied" else sizes
    deviations, entries = noise.second / sizes, _free_entries(covariance, dim)
    # A variance below the noise's level cannot be told from zero, and stays at that level.
    least = jnp.minimum(deviations * math.sqrt(max(entries / dim, 1)), 0.5)[:, None]
    most, resolution = clip_radius(dim) ** 2, (16 * eps) ** 2
    if scatter.ndim == 2:
        ratios = 1 + _denoised(scatter / sizes[:, None] - 1, deviations, entries)
        covariances = (frame.factors**2 * ratios.clip(least, most)).clip(resolution)
    else:
        identity = jnp.eye(dim, dtype=counts.dtype)[None]
        changes = (scatter + scatter.mT) / (2 * sizes[:, None, None]) - identity
        ratios, axes = jax.vmap(eigh)(identity + _denoised(changes, deviations, entries))
        factors = matmul(frame.factors, axes * jnp.sqrt(ratios.clip(least, most))[:, None])
        covariances = matmul(factors, factors.mT)
        # Columns that depend on each other must leave the matrix positive definite as rounded.
        covariances += identity * (16 * math.sqrt(dim) * eps * covariances + resolution)
    return Mixture(counts / counts.sum(), means, covariances)


def split(covariance: str, estimate: Mixture, before: Array, after: Array) -> Mixture:
    """Halve the heaviest of `before` components along their main axes, to make `after`."""
    (count, dim), covariances = estimate.means.shape, estimate.covariances
    slots, ranking = jnp.arange(count), jnp.argsort(-estimate.weights)
    is_new = (slots >= before) & (slots < after)
    sides = jnp.where(is_new, 1, jnp.where(jnp.argsort(ranking) < after - before, -1, 0))
    if estimate.is_diagonal:
        # Equal variances take turns.
        favoured = jax.nn.one_hot((slots + before) % dim, dim, dtype=covariances.dtype)
        widest = jnp.argmax(covariances * (1 + favoured / 100), axis=1)
        axes = jnp.sqrt(covariances) * jax.nn.one_hot(widest, dim, dtype=covariances.dtype)
    else:
        spreads, directions = jax.vmap(eigh)(covariances)
        axes = directions[:, :, -1] * jnp.sqrt(spreads[:, -1:])
    parents = jnp.where(is_new, ranking[slots - before], slots)
    weights, means, covariances = (
        x[parents] for x in (estimate.weights, estimate.means, covariances)
    )
    offsets = _SPLIT_OFFSET * sides.astype(means.dtype)[:, None] * axes[parents]
    if covariance in ("full", "diag"):
        covariances -= outer(offsets, covariances)
    return Mixture(jnp.where(sides == 0, weights, weights / 2), means + offsets, covariances)
