"""A mixture's densities and moments as plain formulas, which are the kernels' references."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from splinterjax.core.arrays import einsum, matmul
from splinterjax.core.numerics import LOG_2PI, log_weighted_sum, scaled_terms
from splinterjax.core.pytrees import pytree


class Whitened(NamedTuple):
    """A mixture, with the inverse of each covariance's lower Cholesky factor.

    Diagonal `whiteners` have the shape of the means. Any `logits` add to the components' log
    densities, for weights so small that they would underflow.
    """

    weights: Float[Array, " k"]
    means: Float[Array, "k p"]
    whiteners: Float[Array, "k ..."]
    logits: Float[Array, " k"] | None = None

    @property
    def is_diagonal(self) -> bool:
        """Whether the whiteners are diagonals."""
        return self.whiteners.ndim == self.means.ndim

    @property
    def pivots(self) -> Array:
        """The whiteners' diagonals."""
        return self.whiteners if self.is_diagonal else jnp.diagonal(self.whiteners, 0, -2, -1)

    @property
    def log_scales(self) -> Array:
        """Each component's log density at its own mean."""
        logs = jnp.log(self.pivots).sum(axis=-1) - self.means.shape[-1] * LOG_2PI / 2
        return logs if self.logits is None else logs + self.logits

    def offsets(self, columns: Float[Array, "p n"]) -> Float[Array, "k p n"]:
        """d = x − μ, for each component and each column x."""
        return columns[None] - self.means[:, :, None]

    def whiten(self, offsets: Float[Array, "k p n"]) -> Float[Array, "k p n"]:
        """z = W·d."""
        if self.is_diagonal:
            return self.whiteners[:, :, None] * offsets
        return matmul(self.whiteners, offsets)

    def log_terms(self, squares: Float[Array, "k n"]) -> Float[Array, "k n"]:
        """Each component's log density, from ‖z‖²."""
        return self.log_scales[:, None] - squares / 2

    def mix(self, squares: Float[Array, "k n"]) -> Float[Array, " n"]:
        """The mixture's log density, from ‖z‖²."""
        return log_weighted_sum(self.log_terms(squares), self.weights[:, None], axis=0)

    def chances(self, squares: Float[Array, "k n"]) -> Float[Array, "k n"]:
        """The chance that each component drew each point, from ‖z‖²."""
        shares, _ = scaled_terms(self.log_terms(squares), self.weights[:, None], axis=0)
        return shares / shares.sum(axis=0, keepdims=True)


@pytree
class Moments:
    """Sums over rows, which add across tiles, devices and blocks of a file.

    `totals` is Σ r and `scatter` is Σ r·[d, 1]·dᵀ, for responsibility r and offset d from the
    component's mean. For a diagonal mixture, the first `dim` rows of `scatter` shrink to their
    diagonal. Moments about one common centre would cancel for a tight, distant component.
    """

    totals: Float[Array, " k"]
    scatter: Float[Array, "k _ dim"]
    log_likelihood: Float[Array, ""]
    weight: Float[Array, ""]

    @property
    def mean_log_likelihood(self) -> Array:
        """Per row, or per unit of sample weight."""
        return self.log_likelihood / self.weight


def squares(mixture: Whitened, offsets: Float[Array, "k p n"]) -> Float[Array, "k n"]:
    """‖z‖², the squared Mahalanobis distances."""
    return jnp.sum(mixture.whiten(offsets) ** 2, axis=1)


def log_density(mixture: Whitened, rows: Float[Array, "n p"]) -> Float[Array, " n"]:
    """log Σ_k w_k N(x; μ_k, Σ_k) at each row x."""
    return mixture.mix(squares(mixture, mixture.offsets(rows.T)))


def responsibilities(mixture: Whitened, rows: Float[Array, "n p"]) -> Float[Array, "n k"]:
    """The chance that each component drew each row."""
    return mixture.chances(squares(mixture, mixture.offsets(rows.T))).T


def scatter(
    offsets: Float[Array, "k p n"],
    shares: Float[Array, "k n"],
    is_diagonal: bool = False,
    whitened: Float[Array, "k p n"] | None = None,
) -> Float[Array, "k _ p"]:
    """The `scatter` of `Moments`. Given the `whitened` offsets z, it is Σ r·z·dᵀ above Σ r·zᵀ."""
    weighted = shares[:, None] * (offsets if whitened is None else whitened)
    if is_diagonal:
        second = jnp.sum(weighted * offsets, axis=2)[:, None]
    else:
        second = einsum("kin,kjn->kij", weighted, offsets)
    return jnp.concatenate([second, weighted.sum(axis=2)[:, None]], axis=1)


def moments(mixture: Whitened, rows: Float[Array, "n p"], weights: Array | None) -> Moments:
    """The sums over the rows, each counted with its weight."""
    weights = jnp.ones_like(rows[:, 0]) if weights is None else weights
    offsets = mixture.offsets(rows.T)
    distances = squares(mixture, offsets)
    shares = mixture.chances(distances) * weights[None]
    sums = shares.sum(axis=1), scatter(offsets, shares, mixture.is_diagonal)
    return Moments(*sums, jnp.sum(weights * mixture.mix(distances)), weights.sum())


def colour(means: Array, factors: Array, chosen: Array, normals: Array) -> Array:
    """Turn rows of standard normals into draws from the `chosen` components.

    The `factors` are lower triangular (k, dim, dim), or the deviations (k, dim).
    """
    if factors.ndim == 2:
        return means[chosen] + factors[chosen] * normals
    return means[chosen] + jnp.sum(factors[chosen] * normals[:, None], axis=-1)


def log_ratios(
    f: Whitened, g: Whitened, factors: Array, chosen: Int[Array, " n"], normals: Float[Array, "n p"]
) -> Float[Array, " n"]:
    """log g − log f at the draws μ + L·z of f's `chosen` components, for their `factors` L."""
    # Means are subtracted from means, so that a distant, tight component keeps its digits.
    centres, nudges = f.means[chosen].T, colour(jnp.zeros_like(f.means), factors, chosen, normals).T
    log_f, log_g = (
        each.mix(squares(each, each.offsets(centres) + nudges[None])) for each in (f, g)
    )
    return log_g - log_f
