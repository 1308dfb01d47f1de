"""Gaussian mixtures with full covariances."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_floats, matmul
from splinterjax.core.checks import bad_rows, raise_if, require_count
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.densities import Whitened, log_density
from splinterjax.kernels.linalg import factor_and_whitener
from splinterjax.kernels.sampling import draw
from splinterjax.keys import require_key

_MAX_ASYMMETRY = 0.01  # as a correlation


@pytree
class Mixture:
    """A Gaussian mixture. Build one with `from_moments`, and a batch with `jax.vmap`.

    >>> f = sj.Mixture.from_moments([0.5, 0.5], [[0.0], [2.0]], [[[1.0]], [[1.0]]])
    >>> print(f"{f.log_prob([1.0]):.4f}")
    -1.4189
    >>> f.sample(jax.random.key(0), 5).shape
    (5, 1)
    """

    weights: Float[Array, " components"]
    means: Float[Array, "components dim"]
    covariances: Float[Array, "components dim dim"]

    @classmethod
    def from_moments(
        cls, weights: ArrayLike, means: ArrayLike, covariances: ArrayLike
    ) -> "Mixture":
        """Check the moments, and scale the weights to sum to 1. Under `jit`, bad ones give NaN."""
        given = {"weights": weights, "means": means, "covariances": covariances}
        moments = [as_floats(values, name) for name, values in given.items()]
        shapes = [moment.shape for moment in moments]
        k, dim = shapes[1] if len(shapes[1]) == 2 else (0, 0)
        if not k * dim or shapes != [(k,), (k, dim), (k, dim, dim)]:
            raise ValueError(
                "`weights`, `means` and `covariances` must have shapes (k,), (k, dim) and "
                f"(k, dim, dim), not {', '.join(map(str, shapes))}. Use jax.vmap for a batch."
            )
        mixture, faults = _checked(*moments)
        for message, bad in faults.items():
            raise_if(bad, message)
        return mixture

    @property
    def components(self) -> int:
        """The number of components."""
        return self.means.shape[-2]

    @property
    def dim(self) -> int:
        """The dimension of a draw."""
        return self.means.shape[-1]

    def log_prob(self, x: ArrayLike) -> Float[Array, "*batch"]:
        """The log density at points of shape (..., dim)."""
        points = as_floats(x, "x")
        if points.shape[-1:] != (require_mixture(self, "self").dim,):
            raise ValueError(f"`x` must have shape (..., {self.dim}), not {points.shape}.")
        return _log_prob(self, points)

    def sample(self, key: Array, n: int) -> Float[Array, "n dim"]:
        """`n` independent draws."""
        return _sample(require_key(key), require_mixture(self, "self"), require_count(n, "n", 0))


def require_mixture(mixture: Any, name: str, dim: int | None = None) -> Mixture:
    """One mixture, not a batch, and of dimension `dim` if that is given."""
    if not isinstance(mixture, Mixture):
        raise TypeError(f"`{name}` must be a Mixture, not {type(mixture).__name__}.")
    if mixture.weights.ndim != 1:
        raise ValueError(f"`{name}` is a batch of mixtures; use jax.vmap to map over it.")
    if dim not in (None, mixture.dim):
        raise ValueError(f"`{name}` must have dimension {dim}, not {mixture.dim}.")
    return mixture


def join(*mixtures: Mixture) -> Mixture:
    """The components of all the mixtures, in order, with their weights as they are."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *mixtures)


@jax.jit
def _checked(weights: Array, means: Array, covariances: Array) -> tuple[Mixture, dict[str, Array]]:
    dtype = jnp.result_type(means, covariances)
    weights, means, given = (moment.astype(dtype) for moment in (weights, means, covariances))
    covariances = (given + given.mT) / 2
    deviations = jnp.sqrt(jnp.abs(jnp.diagonal(given, axis1=1, axis2=2)))
    allowed = _MAX_ASYMMETRY * deviations[:, :, None] * deviations[:, None]
    pivots = jnp.diagonal(factor_and_whitener(lax.stop_gradient(covariances))[0], axis1=1, axis2=2)
    definite = pivots > math.sqrt(2 * jnp.finfo(dtype).eps) * deviations
    lopsided = (jnp.abs(given - given.mT) > allowed).any(axis=(1, 2))
    faults = {
        "The weight of component {index} is negative or not finite.": ~(
            (weights >= 0) & jnp.isfinite(weights)
        ),
        "All the weights are zero.": (weights == 0).all(),
        "The mean of component {index} is not finite.": bad_rows(means),
        "The covariance of component {index} is not symmetric positive definite.": (
            lopsided | ~definite.all(axis=1)
        ),
    }
    poison = jnp.where(jnp.stack([bad.any() for bad in faults.values()]).any(), jnp.nan, 1.0)
    return Mixture(poison * weights / weights.sum(), poison * means, poison * covariances), faults


def whitened(mixture: Mixture) -> Whitened:
    """The mixture as the density kernels take it."""
    return Whitened(mixture.weights, mixture.means, factor_and_whitener(mixture.covariances)[1])


@jax.jit
def _log_prob(mixture: Mixture, points: Array) -> Array:
    rows = points.reshape(-1, mixture.dim)
    return log_density(whitened(mixture), rows).reshape(points.shape[:-1])


@jax.jit(static_argnums=2)
def _sample(key: Array, mixture: Mixture, n: int) -> Array:
    factors, _ = factor_and_whitener(mixture.covariances)
    return draw(key, mixture.weights, mixture.means, factors, n)


def random_mixture(key: Array, dim: int, components: int) -> Mixture:
    """Overlapping components near the standard normal, with weights from large to tiny.

    It says nothing of any data and is spread in every direction, so it is the usual target for
    statistical splinters.

    >>> sj.random_mixture(jax.random.key(0), dim=3, components=8).covariances.shape
    (8, 3, 3)
    """
    sizes = require_count(dim, "dim"), require_count(components, "components")
    return _random_mixture(require_key(key), *sizes)


@partial(jax.jit, static_argnums=(1, 2))
def _random_mixture(key: Array, dim: int, components: int) -> Mixture:
    normals = jax.random.normal(key, (components * (dim + 2) * dim,)).reshape(components, -1, dim)
    weights = jax.nn.softmax(jnp.linspace(0, -6, components) + normals[:, 0, 0] / 2)
    # These scales keep the divergence between components near 1 in any dimension.
    identity = jnp.eye(dim)[None]
    factors = identity + 1.5 * normals[:, 2:] / dim
    covariances = (identity + matmul(factors, factors.mT)) / 2
    return Mixture(weights, normals[:, 1] / math.sqrt(dim), (covariances + covariances.mT) / 2)
