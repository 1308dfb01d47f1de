"""Tables over pairs of Gaussian components, from which every divergence is built."""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import einsum, matmul
from splinterjax.core.numerics import LOG_2PI
from splinterjax.kernels.linalg.covariances import (
    inverse_and_logdet,
    logdet_plus_mahalanobis,
    product,
    traces,
)
from splinterjax.kernels.linalg.elimination import SWEEP_DIM
from splinterjax.kernels.runtime.devices import on_cpu
from splinterjax.kernels.runtime.dispatch import per_device
from splinterjax.kernels.runtime.references import needs_reference
from splinterjax.kernels.runtime.tiles import LANES, SHARED_CACHE, map_tiles, tile_length

PairTable = Float[Array, "rows components"]

_MAX_KEPT_BYTES = 2**26  # past this, pairs are taken in tiles, and a gradient recomputes them
_MAX_SELECTED = 64


class Gaussians(Protocol):
    """The components of a mixture."""

    @property
    def means(self) -> Array:
        """Of shape (k, p)."""

    @property
    def covariances(self) -> Array:
        """Of shape (k, p, p), or the diagonals (k, p)."""


class ComponentPairs:
    """The reference. Its columns are the components of all the `parts`, and its rows the first."""

    def __init__(self, *parts: Gaussians) -> None:
        self.means = jnp.concatenate([part.means for part in parts])
        self.covariances = jnp.concatenate([part.covariances for part in parts])
        self.components, self.dim = self.means.shape

    def cross_entropies(self, rows: int) -> PairTable:
        """−∫ f_a log f_b, which is KL(f_a‖f_b) plus the entropy of f_a."""
        return (self.dim * LOG_2PI + self._crossed(rows)) / 2

    def log_overlaps(self, rows: int) -> PairTable:
        """log ∫ f_a f_b, which is log N(μ_a; μ_b, Σ_a + Σ_b)."""
        return -(self.dim * LOG_2PI + self._convolved(rows)) / 2

    def _crossed(self, rows: int) -> PairTable:
        """log|Σ_b| + tr(Σ_b⁻¹Σ_a) + dᵀΣ_b⁻¹d for d = μ_a − μ_b."""
        precisions, logdets = inverse_and_logdet(self.covariances)
        d = self.means[:rows, None] - self.means[None]
        seconds = self.covariances[:rows, None] + d[..., None] * d[..., None, :]
        return logdets[None] + einsum("bij,abij->ab", precisions, seconds)

    def _convolved(self, rows: int) -> PairTable:
        """log|S| + dᵀS⁻¹d for S = Σ_a + Σ_b."""
        sums = self.covariances[:rows, None] + self.covariances[None]
        d = self.means[:rows, None] - self.means[None]
        flat = logdet_plus_mahalanobis(lax.collapse(sums, 0, 2), lax.collapse(d, 0, 2))
        return flat.reshape(rows, self.components)


Tabulate = Callable[..., ComponentPairs]


class MatrixPairs(ComponentPairs):
    """Matrix products, and one elimination for each unordered pair. It suits any device."""

    def _crossed(self, rows: int) -> PairTable:
        precisions, logdets = inverse_and_logdet(self.covariances)
        offsets = self.means[None, :rows] - self.means[:, None]
        squares = jnp.sum(product(offsets, precisions) * offsets, axis=-1).T
        return traces(self.covariances[:rows], precisions) + squares + logdets[None]

    def _convolved(self, rows: int) -> PairTable:
        k, dim, matrix_bytes = self.components, self.dim, self.covariances[0].nbytes
        first, second = np.triu_indices(rows, m=k)
        position = np.empty((k, k), np.int32)
        position[first, second] = position[second, first] = np.arange(len(first))
        # Whole lanes, where they count.
        spare = -len(first) % LANES if on_cpu() and dim <= 2 * SWEEP_DIM else 0
        a, b = (jnp.asarray(np.pad(index, (0, spare))) for index in (first, second))
        if len(a) * matrix_bytes <= _MAX_KEPT_BYTES:
            values = self._of_pairs((a, b))
        else:
            length = max(tile_length(len(a), matrix_bytes, fit=SHARED_CACHE), k)
            values = map_tiles(jax.checkpoint(self._of_pairs), (a, b), length)
        return values[position[:rows]]

    def _of_pairs(self, pairs: tuple[Array, Array]) -> Array:
        (a, b), means, covariances = pairs, self.means, self.covariances
        k, dim = means.shape
        if k > _MAX_SELECTED or (dim > SWEEP_DIM and on_cpu()):
            return logdet_plus_mahalanobis(covariances[a] + covariances[b], means[a] - means[b])
        # Selecting by a product is faster than a gather, whose gradient is a scatter.
        from_a, from_b = ((jnp.arange(k)[:, None] == i[None]).astype(means.dtype) for i in pairs)
        flat, offsets = covariances.reshape(k, -1), matmul(means.T, from_a - from_b).T
        if dim > SWEEP_DIM:
            sums = matmul((from_a + from_b).T, flat).reshape(-1, dim, dim)
        else:  # this leaves the pairs in the vector lanes
            sums = jnp.moveaxis(matmul(flat.T, from_a + from_b).reshape(dim, dim, -1), -1, 0)
        return logdet_plus_mahalanobis(sums, offsets)


class DiagonalPairs(ComponentPairs):
    """The same tables for diagonal covariances, with O(p) work for each pair."""

    def _crossed(self, rows: int) -> PairTable:
        precisions, logdets = 1 / self.covariances, jnp.log(self.covariances).sum(axis=1)
        squares = self._summed(lambda offsets, _: offsets**2 * precisions[None], rows)
        return traces(self.covariances[:rows], precisions) + squares + logdets[None]

    def _convolved(self, rows: int) -> PairTable:
        return self._summed(lambda offsets, sums: jnp.log(sums) + offsets**2 / sums, rows)

    def _summed(self, term: Callable[[Array, Array], Array], rows: int) -> PairTable:
        """The sum over the columns of `term(μ_a − μ_b, σ²_a + σ²_b)`, a few rows at a time."""

        def tile(own: tuple[Array, Array]) -> PairTable:
            sums = own[1][:, None] + self.covariances[None]
            return term(own[0][:, None] - self.means[None], sums).sum(axis=2)

        length = tile_length(rows, self.means.nbytes, 1, SHARED_CACHE)
        own = self.means[:rows], self.covariances[:rows]
        return map_tiles(tile if length == rows else jax.checkpoint(tile), own, length)


def general_form(mixture: Gaussians) -> Tabulate:
    """The form of the tables that suits this kind of covariance on any device."""
    if mixture.covariances.ndim == mixture.means.ndim:
        return DiagonalPairs
    return ComponentPairs if needs_reference() else MatrixPairs


@per_device
def log_overlaps(mixture: Gaussians) -> PairTable:
    """log ∫ f_a f_b for every two components of one mixture."""
    return general_form(mixture)(mixture).log_overlaps(len(mixture.means))
