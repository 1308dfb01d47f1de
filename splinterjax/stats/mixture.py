"""Gaussian mixtures, with full or diagonal covariances."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_floats, einsum, matmul
from splinterjax.core.checks import is_concrete, raise_if, require_count
from splinterjax.core.gradients import refuse_gradient
from splinterjax.core.logs import scaled_terms
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.gaussian.densities import Whitened, log_density, responsibilities
from splinterjax.kernels.gaussian.point_density import Point, point_density, suits_points
from splinterjax.kernels.gaussian.sampling import draw, draw_normals
from splinterjax.kernels.linalg.covariances import factor_and_whitener, gram
from splinterjax.kernels.linalg.triangles import invert_lower, lower_factor
from splinterjax.keys import require_key
from splinterjax.stats import conversions, faults, summaries
from splinterjax.stats.covariances import as_matrices, symmetric, times

_NO_WEIGHT_GRADIENT = (
    "A draw has no gradient in the mixture's weights. Use `Mixture.expectation`, whose gradient "
    "is right in the weights too, or put `jax.lax.stop_gradient` on the weights or logits."
)


@pytree
class Mixture:
    """A Gaussian mixture. Build one with `from_moments` or `from_factors`, a batch with `vmap`.

    The `covariances` are matrices, or for a diagonal mixture the variances, of shape (k, dim).

    >>> f = sj.Mixture.from_moments([0.5, 0.5], [[0.0], [2.0]], [[[1.0]], [[1.0]]])
    >>> print(f"{f.log_prob([1.0]):.4f}")
    -1.4189
    >>> f.sample(jax.random.key(0), 5).shape
    (5, 1)
    """

    weights: Float[Array, " components"]
    means: Float[Array, "components dim"]
    covariances: Float[Array, "components ..."]

    @staticmethod
    def from_moments(weights: ArrayLike, means: ArrayLike, covariances: ArrayLike) -> "Mixture":
        """Check the moments, and scale the weights to sum to 1. Under `jit`, bad ones give NaN."""
        given = faults.as_parameters(weights=weights, means=means, covariances=covariances)
        mixture, found = _from_moments(*given)
        faults.raise_faults(found)
        return mixture

    @staticmethod
    def from_factors(logits: ArrayLike, means: ArrayLike, factors: ArrayLike) -> "Mixture":
        """A mixture from lower Cholesky factors (k, dim, dim), or from deviations (k, dim).

        Its densities and draws never form the covariances, so thin components stay accurate.
        """
        given = faults.as_parameters(logits=logits, means=means, factors=factors)
        mixture, found = _from_factors(*given)
        faults.raise_faults(found)
        return mixture

    @staticmethod
    def from_sklearn(model: Any) -> "Mixture":
        """The mixture of a fitted scikit-learn `GaussianMixture`, of any covariance type."""
        return Mixture.from_moments(*conversions.sklearn_moments(model))

    def to_sklearn(self) -> Any:
        """A scikit-learn `GaussianMixture` that is ready to score, predict and sample."""
        whiteners = require_mixture(self, "self").factorise()[1]
        return conversions.sklearn_model(self.weights, self.means, self.covariances, whiteners)

    def to_numpyro(self) -> Any:
        """A NumPyro `MixtureSameFamily`."""
        factors = require_mixture(self, "self").factorise()[0]
        return conversions.numpyro_distribution(self.weights, self.means, factors)

    @property
    def components(self) -> int:
        """The number of components."""
        return self.means.shape[-2]

    @property
    def dim(self) -> int:
        """The dimension of a draw."""
        return self.means.shape[-1]

    @property
    def is_diagonal(self) -> bool:
        """Whether only the variances are stored."""
        return self._spreads.ndim == self.means.ndim

    @property
    def _spreads(self) -> Array:
        return self.covariances

    def as_full(self) -> "Mixture":
        """The same distribution, or batch, with covariance matrices."""
        if not self.is_diagonal:
            return self
        return Mixture(self.weights, self.means, as_matrices(self.covariances))

    def factorise(self) -> tuple[Array, Array]:
        """The lower Cholesky factors and their inverses, in the shape of the covariances."""
        if self.is_diagonal:
            return jnp.sqrt(self.covariances), lax.rsqrt(self.covariances)
        return factor_and_whitener(self.covariances)

    def __getitem__(self, index: Any) -> "Mixture":
        """Index a batch as NumPy would index an array of its mixtures."""
        batch, index = self.means.shape[:-2], np.index_exp[index]
        if not batch:
            raise TypeError("Only a batch of mixtures can be indexed, and this is one mixture.")
        if is_concrete(index):
            np.broadcast_to(0, batch)[index]  # NumPy refuses an index that JAX would clamp.
        index = tuple(np.asarray(part) if isinstance(part, list) else part for part in index)
        return jax.tree.map(lambda x: x[*index, *[slice(None)] * (x.ndim - len(batch))], self)

    def log_prob(self, x: ArrayLike) -> Float[Array, "*batch"]:
        """The log density at points of shape (..., dim)."""
        points = self._points(x)
        if points.ndim == 1 and suits_points(self._spreads):
            return _at_one_point(self, points)
        return _at_points(log_density, self, points)

    def responsibilities(self, x: ArrayLike) -> Float[Array, "*batch components"]:
        """The chance that each component drew each point, for points of shape (..., dim)."""
        return _at_points(responsibilities, self, self._points(x))

    def bic(self, data: ArrayLike) -> Array:
        """The Bayesian information criterion on rows of shape (n, dim). Lower is better.

        Covariances that are all equal count once, and a spherical one counts as one number.
        """
        return summaries.bic(self.log_prob(data), self.covariances)

    def mean(self) -> Float[Array, " dim"]:
        """The mean of a draw."""
        return matmul(require_mixture(self, "self").weights, self.means)

    def covariance(self) -> Float[Array, "dim dim"]:
        """The covariance of a draw, which is a full matrix even for a diagonal mixture."""
        return summaries.covariance(self.weights, self.means, self.covariances, self.mean())

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Float[Array, "*shape dim"]:
        """Independent draws. They have a gradient in the means and covariances alone."""
        sizes = shape if isinstance(shape, Sequence) else [shape]
        sizes = tuple(require_count(size, "shape", 0) for size in sizes)
        return _sample(require_key(key), require_mixture(self, "self"), sizes)

    def expectation(self, key: Array, function: Callable[[Array], Any], draws: int) -> Any:
        """Estimate the mean of `function(point)` from `draws` draws of each component.

        The gradient is unbiased in the weights too. `function` may return any pytree.
        """
        mixture, draws = require_mixture(self, "self"), require_count(draws, "draws")
        values = jax.vmap(jax.vmap(function))(_sample_each(require_key(key), mixture, draws))
        return jax.tree.map(lambda x: einsum("k,k...->...", self.weights, x.mean(axis=1)), values)

    def marginal(self, columns: Sequence[int] | int) -> "Mixture":
        """The distribution of these columns, in the order given."""
        return self._marginal(summaries.require_columns(columns, require_mixture(self, "self").dim))

    def condition(self, columns: Sequence[int] | int, values: ArrayLike) -> "Mixture":
        """The distribution of the other columns, in order, where `columns` hold `values`."""
        given = summaries.require_columns(columns, require_mixture(self, "self").dim)
        point = jnp.atleast_1d(as_floats(values, "values"))
        if point.shape != (len(given),):
            raise ValueError(f"`values` must have shape ({len(given)},), not {point.shape}.")
        if len(given) == self.dim:
            raise ValueError("`columns` must leave out at least one column.")
        raise_if(~jnp.isfinite(point), "Entry {index} of `values` is not finite.")
        return _condition(self, given, point)

    def _marginal(self, columns: tuple[int, ...]) -> "Mixture":
        rows = self.covariances[:, columns]
        return Mixture(
            self.weights, self.means[:, columns], rows if self.is_diagonal else rows[:, :, columns]
        )

    def _points(self, x: ArrayLike) -> Array:
        points = as_floats(x, "x")
        if points.shape[-1:] != (require_mixture(self, "self").dim,):
            raise ValueError(f"`x` must have shape (..., {self.dim}), not {points.shape}.")
        return points


@pytree
class FactoredMixture(Mixture):
    """What `Mixture.from_factors` returns. It derives its weights and covariances."""

    logits: Float[Array, " components"]
    factors: Float[Array, "components ..."]
    weights: ClassVar = property(lambda self: jax.nn.softmax(self.logits))  # type: ignore[misc]
    covariances: ClassVar = property(  # type: ignore[misc]
        lambda self: self.factors**2 if self.is_diagonal else gram(jnp.tril(self.factors))
    )

    if TYPE_CHECKING:  # mypy does not see that ClassVar takes the two out of the fields

        def __init__(self, *, means: Array, logits: Array, factors: Array) -> None: ...

    @property
    def _spreads(self) -> Array:
        return self.factors

    def factorise(self) -> tuple[Array, Array]:
        """The stored factors, and their inverses."""
        if self.is_diagonal:
            return self.factors, 1 / self.factors
        return jnp.tril(self.factors), invert_lower(self.factors)

    def _marginal(self, columns: tuple[int, ...]) -> Mixture:
        rows = self.factorise()[0][:, columns]
        factors = rows if self.is_diagonal else lower_factor(rows)
        return FactoredMixture(means=self.means[:, columns], logits=self.logits, factors=factors)


def require_mixture(mixture: Any, name: str, dim: int | None = None) -> Mixture:
    """One mixture, not a batch, and of dimension `dim` if that is given."""
    if not isinstance(mixture, Mixture):
        raise TypeError(f"`{name}` must be a Mixture, not {type(mixture).__name__}.")
    if mixture.means.ndim > 2:
        raise ValueError(f"`{name}` is a batch of mixtures; index it, or map it with jax.vmap.")
    if not isinstance(mixture, FactoredMixture):
        faults.require_shapes(
            weights=mixture.weights, means=mixture.means, covariances=mixture.covariances
        )
    if dim not in (None, mixture.dim):
        raise ValueError(f"`{name}` must have dimension {dim}, not {mixture.dim}.")
    return mixture


def alike(*mixtures: Mixture) -> list[Mixture]:
    """The mixtures as plain moments. They stay diagonal only if all of them are."""
    if not all(mixture.is_diagonal for mixture in mixtures):
        mixtures = tuple(mixture.as_full() for mixture in mixtures)
    return [Mixture(each.weights, each.means, each.covariances) for each in mixtures]


def join(*mixtures: Mixture) -> Mixture:
    """The components of all the mixtures, in order, with their weights as they are."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *alike(*mixtures))


def whitened(mixture: Mixture) -> Whitened:
    """The mixture as the density kernels take it."""
    means, whiteners = mixture.means, mixture.factorise()[1]
    if isinstance(mixture, FactoredMixture):
        logits = jax.nn.log_softmax(mixture.logits)
        return Whitened(jnp.ones_like(logits), means, whiteners, logits)
    return Whitened(mixture.weights, means, whiteners)


@jax.jit
def _from_moments(weights: Array, means: Array, spreads: Array) -> tuple[Mixture, faults.Faults]:
    found = faults.moment_faults(weights, means, spreads)
    parts = weights / weights.sum(), means, symmetric(spreads)
    return Mixture(*(faults.poison(found) * part for part in parts)), found


@jax.jit
def _from_factors(logits: Array, means: Array, factors: Array) -> tuple[Mixture, faults.Faults]:
    found = faults.factor_faults(logits, means, factors)
    poison = faults.poison(found)
    return FactoredMixture(means=poison * means, logits=poison * logits, factors=factors), found


@jax.jit(static_argnums=0)
def _at_points(function: Callable[..., Array], mixture: Mixture, points: Array) -> Array:
    values = function(whitened(mixture), points.reshape(-1, mixture.dim))
    return values.reshape(points.shape[:-1] + values.shape[1:])


@jax.jit
def _at_one_point(mixture: Mixture, x: Array) -> Array:
    if isinstance(mixture, FactoredMixture):
        point = Point(None, mixture.logits, mixture.means, mixture.factors, x)
    else:
        point = Point(mixture.weights, None, mixture.means, mixture.factorise()[0], x)
    dtype = jnp.result_type(mixture.means, x)
    return point_density(jax.tree.map(lambda leaf: leaf.astype(dtype), point))


@jax.jit(static_argnums=2)
def _sample(key: Array, mixture: Mixture, shape: tuple[int, ...]) -> Array:
    weights = refuse_gradient(mixture.weights, _NO_WEIGHT_GRADIENT)
    rows = draw(key, weights, mixture.means, mixture.factorise()[0], math.prod(shape))
    return rows.reshape(*shape, mixture.dim)


@jax.jit(static_argnums=2)
def _sample_each(key: Array, mixture: Mixture, draws: int) -> Float[Array, "k draws dim"]:
    normals = draw_normals(key, (mixture.components, draws, mixture.dim), mixture.means.dtype)
    return mixture.means[:, None] + times(mixture.factorise()[0], normals)


@jax.jit(static_argnums=1)
def _condition(mixture: Mixture, given: tuple[int, ...], values: Array) -> Mixture:
    joint = mixture._marginal(given + tuple(j for j in range(mixture.dim) if j not in given))
    terms, means, factors = summaries.conditional(joint.means, *joint.factorise(), values)
    if isinstance(mixture, FactoredMixture):
        return FactoredMixture(means=means, logits=mixture.logits + terms, factors=factors)
    shares, _ = scaled_terms(terms, mixture.weights, axis=0)
    return Mixture(shares / shares.sum(), means, factors**2 if joint.is_diagonal else gram(factors))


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
