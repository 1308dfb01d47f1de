"""Gaussian mixtures, with full or diagonal covariances."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, as_floats, einsum, float_type, matmul
from splinterjax.core.checks import is_concrete, raise_if, refuse_gradient, require_count
from splinterjax.core.numerics import scaled_terms
from splinterjax.core.pytrees import pytree
from splinterjax.kernels.gaussian.densities import Whitened, log_density, responsibilities
from splinterjax.kernels.gaussian.point_density import Point, point_density, suits_points
from splinterjax.kernels.gaussian.sampling import draw, draw_normals
from splinterjax.kernels.linalg.covariances import (
    factor_and_whitener,
    gram,
    invert_lower,
    lower_factor,
)
from splinterjax.kernels.runtime.meshes import over_batch
from splinterjax.keys import require_key
from splinterjax.stats import conversions, faults, summaries
from splinterjax.stats.batches import as_points, at_points, batch_shape
from splinterjax.stats.covariances import as_matrices, times

_NO_WEIGHT_GRADIENT = (
    "A draw has no gradient in the mixture's weights. Use `Mixture.expectation`, whose gradient "
    "is right in the weights too, or put `jax.lax.stop_gradient` on the weights or logits."
)


@pytree
class Mixture:
    """A Gaussian mixture, or a batch of them. Build one with `from_moments` or `from_factors`.

    Attributes:
        weights: The components' weights, of shape (..., k). Leading axes make a batch.
        means: Their means, of shape (..., k, dim).
        covariances: Their covariances, of shape (..., k, dim, dim). A diagonal mixture holds only
            the variances, of shape (..., k, dim).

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
        """A mixture from its moments, or a batch if they have leading axes.

        Args:
            weights: Shape (..., k). They are scaled to sum to 1.
            means: Shape (..., k, dim).
            covariances: Matrices (..., k, dim, dim), or variances (..., k, dim).

        Raises:
            ValueError: If a weight is negative, a value is not finite, or a matrix is not
                symmetric positive definite. Under `jit`, that mixture is NaN.
        """
        given = {"weights": weights, "means": means, "covariances": covariances}
        return Mixture(*faults.checked(faults.valid_moments, **given))

    @staticmethod
    def from_factors(logits: ArrayLike, means: ArrayLike, factors: ArrayLike) -> "Mixture":
        """A mixture whose densities and draws never form a covariance, and so stay accurate.

        Args:
            logits: The weights' logarithms, up to a constant, of shape (..., k).
            means: Shape (..., k, dim).
            factors: Lower Cholesky factors (..., k, dim, dim), or deviations (..., k, dim).

        Raises:
            ValueError: If a value is not finite, or a factor is not lower triangular with a
                positive diagonal. Under `jit`, that mixture is NaN.
        """
        given = {"logits": logits, "means": means, "factors": factors}
        logits, means, factors = faults.checked(faults.valid_factors, **given)
        return FactoredMixture(means=means, logits=logits, factors=factors)

    @staticmethod
    def from_sklearn(model: Any) -> "Mixture":
        """The mixture of a fitted scikit-learn `GaussianMixture`, the `model`, of any type."""
        return Mixture.from_moments(*conversions.sklearn_moments(model))

    def to_sklearn(self) -> Any:
        """A fitted scikit-learn `GaussianMixture`, tied or spherical if the covariances are."""
        f = require_mixture(self, "self")
        return conversions.sklearn_model(valid_weights(f), f.means, f.covariances, f.factorise()[1])

    def to_numpyro(self) -> Any:
        """A NumPyro `MixtureSameFamily`."""
        f = require_mixture(self, "self")
        return conversions.numpyro_distribution(valid_weights(f), f.means, f.factorise()[0])

    def unconstrained(self) -> "UnconstrainedMixture":
        """Parameters of this mixture that any optimiser may change freely."""
        f = _checked(self)
        fields = conversions.unconstrained(valid_weights(f), f.means, f.factorise()[0])
        return UnconstrainedMixture(*fields)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of a batch, and () for one mixture."""
        return self.means.shape[:-2]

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
        covariances = _widened(self).covariances
        if self.is_diagonal:
            return jnp.sqrt(covariances), lax.rsqrt(covariances)
        return factor_and_whitener(covariances)

    def __getitem__(self, index: Any) -> "Mixture":
        """Index a batch as NumPy would index an array of its mixtures."""
        batch, index = self.batch_shape, np.index_exp[index]
        if not batch:
            raise TypeError("Only a batch of mixtures can be indexed, and this is one mixture.")
        if is_concrete(index):
            np.broadcast_to(0, batch)[index]  # NumPy refuses an index that JAX would clamp.
        index = tuple(np.asarray(part) if isinstance(part, list) else part for part in index)
        return jax.tree.map(lambda x: x[*index, *[slice(None)] * (x.ndim - len(batch))], self)

    def log_prob(self, x: ArrayLike) -> Array:
        """The log density.

        Args:
            x: Points of shape (..., dim). Their leading axes broadcast against a batch's.

        Returns:
            One value for each point, in the shape to which those axes broadcast.
        """
        return at_points(_log_prob, _checked(self), as_points(x, self.batch_shape, self.dim))

    def responsibilities(self, x: ArrayLike) -> Array:
        """The chance that each component drew each point `x`: `log_prob`'s shape, and then k."""
        return at_points(
            _responsibilities, _checked(self), as_points(x, self.batch_shape, self.dim)
        )

    def bic(self, data: ArrayLike) -> Array:
        """The Bayesian information criterion on `data` of shape (n, dim). Lower is better.

        Covariances that are all equal count once, and a spherical one counts as one number.
        """
        return summaries.bic(self.log_prob(data), require_mixture(self, "self").covariances)

    def mean(self) -> Float[Array, "*batch dim"]:
        """The mean of a draw."""
        return _summary(summaries.mean, _checked(self))

    def covariance(self) -> Float[Array, "*batch dim dim"]:
        """The covariance of a draw, which is a full matrix even for a diagonal mixture."""
        return _summary(summaries.covariance, _checked(self))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Independent draws. They have a gradient in the means and covariances alone.

        Args:
            key: Any JAX key.
            shape: How many draws to take from each mixture.

        Returns:
            An array of shape (*shape, *batch_shape, dim).
        """
        sizes = shape if isinstance(shape, Sequence) else [shape]
        sizes = tuple(require_count(size, "shape", 0) for size in sizes)
        return _sample(require_key(key), _checked(self), sizes)

    def expectation(self, key: Array, function: Callable[[Array], Any], draws: int) -> Any:
        """Estimate a mean under the mixture, with a gradient that is unbiased in the weights too.

        Args:
            key: Any JAX key.
            function: It takes one point of shape (dim,), and may return any pytree.
            draws: The number of draws from each component.
        """
        mixture, draws = require_mixture(self, "self"), require_count(draws, "draws")
        values = jax.vmap(jax.vmap(function))(_sample_each(require_key(key), mixture, draws))
        weights = valid_weights(mixture)
        return jax.tree.map(lambda x: einsum("k,k...->...", weights, x.mean(axis=1)), values)

    def marginal(self, columns: Sequence[int] | int) -> "Mixture":
        """The distribution of these `columns`, in the order given."""
        mixture = require_mixture(self, "self")
        return mixture._marginal(summaries.require_columns(columns, self.dim))

    def condition(self, columns: Sequence[int] | int, values: ArrayLike) -> "Mixture":
        """The distribution of the other columns, in order, where `columns` hold `values`."""
        mixture, given = require_mixture(self, "self"), summaries.require_columns(columns, self.dim)
        point = jnp.atleast_1d(as_floats(values, "values"))
        if point.shape != (len(given),):
            raise ValueError(f"`values` must have shape ({len(given)},), not {point.shape}.")
        if len(given) == self.dim:
            raise ValueError("`columns` must leave out at least one column.")
        raise_if(~jnp.isfinite(point), "Entry {index} of `values` is not finite.")
        return _condition(mixture, given, point)

    def _marginal(self, columns: tuple[int, ...]) -> "Mixture":
        rows = self.covariances[:, columns]
        return Mixture(
            self.weights, self.means[:, columns], rows if self.is_diagonal else rows[:, :, columns]
        )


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
        factors = _widened(self)._spreads
        if self.is_diagonal:
            return factors, 1 / factors
        return jnp.tril(factors), invert_lower(factors)

    def _marginal(self, columns: tuple[int, ...]) -> Mixture:
        rows = self.factorise()[0][:, columns]
        factors = rows if self.is_diagonal else lower_factor(rows)
        return FactoredMixture(means=self.means[:, columns], logits=self.logits, factors=factors)


@pytree
class UnconstrainedMixture:
    """Parameters that describe a valid mixture whatever their values, with any batch axes.

    Get one from `Mixture.unconstrained`, or build one from a network's outputs.

    Attributes:
        logits: The weights' logarithms, up to a constant, of shape (..., k).
        means: The means, of shape (..., k, dim).
        log_scales: The logarithms of the Cholesky factors' diagonals, of shape (..., k, dim). For
            a diagonal mixture those are the deviations. In float32 they count only up to ±29.6.
        shears: Each factor's rows over their diagonal entries, of shape (..., k, dim, dim), or
            None for a diagonal mixture. Only the entries below the diagonal are read.

    >>> free = sj.random_mixture(jax.random.key(0), dim=2, components=3).unconstrained()
    >>> slopes = jax.grad(lambda free: free.log_prob([5.0, 5.0]))(free)
    >>> moved = jax.tree.map(jnp.add, free, slopes)
    >>> print(f"{moved.mixture.weights.sum():.3f}")
    1.000
    """

    logits: Float[Array, "*batch k"]
    means: Float[Array, "*batch k dim"]
    log_scales: Float[Array, "*batch k dim"]
    shears: Float[Array, "*batch k dim dim"] | None = None

    @property
    def mixture(self) -> Mixture:
        """The mixture, or the batch of them, that these parameters describe."""
        # A framework may have wrapped each array in a variable of its own.
        fields = self.logits, self.means, self.log_scales, self.shears
        arrays = (field if field is None else jnp.asarray(field) for field in fields)
        logits, means, factors = conversions.constrained(*arrays)
        return FactoredMixture(means=means, logits=logits, factors=factors)

    def log_prob(self, x: ArrayLike) -> Array:
        """`Mixture.log_prob` of the mixture, at points `x` of shape (..., dim)."""
        return self.mixture.log_prob(x)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """`Mixture.sample` of the mixture: draws of that `shape`, for the random `key`."""
        return self.mixture.sample(key, shape)


def _widened(mixture: Mixture) -> Mixture:
    """The mixture in float32, if it was cast to narrower floats."""
    if all(leaf.dtype.itemsize >= 4 for leaf in jax.tree.leaves(mixture)):
        return mixture
    dtype = float_type(*jax.tree.leaves(mixture))
    wide = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), mixture)
    if isinstance(wide, FactoredMixture):
        return wide
    # Rounded weights no longer sum to 1.
    return dataclasses.replace(wide, weights=wide.weights / wide.weights.sum(-1, keepdims=True))


def _checked(mixtures: Mixture) -> Mixture:
    """A mixture or a batch that may have been built by hand, ready for arithmetic."""
    if not isinstance(mixtures, FactoredMixture):
        batch_shape(
            weights=mixtures.weights, means=mixtures.means, covariances=mixtures.covariances
        )
    return _widened(mixtures)


def require_mixture(mixture: Any, name: str, dim: int | None = None) -> Mixture:
    """One mixture, not a batch, in float32 or wider, and of dimension `dim` if that is given."""
    if not isinstance(mixture, Mixture):
        mend = " Pass its `mixture`." if hasattr(mixture, "mixture") else ""
        raise TypeError(f"`{name}` must be a Mixture, not {type(mixture).__name__}.{mend}")
    if mixture.batch_shape:
        raise ValueError(f"`{name}` is a batch of mixtures; index it, or map it with jax.vmap.")
    mixture = _checked(mixture)
    if dim not in (None, mixture.dim):
        raise ValueError(f"`{name}` must have dimension {dim}, not {mixture.dim}.")
    return mixture


def valid_weights(mixture: Mixture) -> Array:
    """Weights that are not negative and sum to 1, even if an optimiser has moved the leaves."""
    if isinstance(mixture, FactoredMixture):
        return jax.nn.softmax(mixture.logits)
    weights = jnp.where(mixture.weights < 0, 0, mixture.weights)
    return weights / weights.sum(axis=-1, keepdims=True)


def alike(*mixtures: Mixture) -> list[Mixture]:
    """The mixtures as plain moments. They stay diagonal only if all of them are."""
    if not all(mixture.is_diagonal for mixture in mixtures):
        mixtures = tuple(mixture.as_full() for mixture in mixtures)
    return [Mixture(each.weights, each.means, each.covariances) for each in mixtures]


def whitened(mixture: Mixture) -> Whitened:
    """The mixture as the density kernels take it."""
    means, whiteners = mixture.means, mixture.factorise()[1]
    if isinstance(mixture, FactoredMixture):
        logits = jax.nn.log_softmax(mixture.logits)
        return Whitened(jnp.ones_like(logits), means, whiteners, logits)
    return Whitened(valid_weights(mixture), means, whiteners)


def _at_rows(function: Callable[..., Array], mixture: Mixture, points: Array) -> Array:
    values = function(whitened(mixture), points.reshape(-1, mixture.dim))
    return values.reshape(points.shape[:-1] + values.shape[1:])


_responsibilities = partial(_at_rows, responsibilities)


def _log_prob(mixture: Mixture, x: Array) -> Array:
    if x.ndim > 1 or not suits_points(mixture._spreads):
        return _at_rows(log_density, mixture, x)
    if isinstance(mixture, FactoredMixture):
        point = Point(None, mixture.logits, mixture.means, mixture.factors, x)
    else:
        point = Point(valid_weights(mixture), None, mixture.means, mixture.factorise()[0], x)
    dtype = float_type(mixture.means, x)
    return point_density(jax.tree.map(lambda leaf: leaf.astype(dtype), point))


@jax.jit(static_argnums=0)
def _summary(function: Callable[..., Array], mixtures: Mixture) -> Array:
    parts = valid_weights(mixtures), mixtures.means, mixtures.covariances
    return over_batch(function, len(mixtures.batch_shape))(*parts)


@jax.jit(static_argnums=2)
def _sample(key: Array, mixtures: Mixture, shape: tuple[int, ...]) -> Array:
    def of_one(key: Array, mixture: Mixture) -> Array:
        weights = refuse_gradient(valid_weights(mixture), _NO_WEIGHT_GRADIENT)
        return draw(key, weights, mixture.means, mixture.factorise()[0], math.prod(shape))

    batch = mixtures.batch_shape
    rows = over_batch(of_one, len(batch))(jax.random.split(key, batch) if batch else key, mixtures)
    return jnp.moveaxis(rows, -2, 0).reshape(*shape, *batch, mixtures.dim)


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
    shares, _ = scaled_terms(terms, valid_weights(mixture), axis=0)
    return Mixture(shares / shares.sum(), means, factors**2 if joint.is_diagonal else gram(factors))


def random_mixture(key: Array, dim: int, components: int) -> Mixture:
    """Overlapping components near the standard normal, with weights from large to tiny.

    It says nothing of any data and is spread in every direction, so it is the usual target for
    statistical splinters.

    Args:
        key: Any JAX key.
        dim: The dimension of a draw.
        components: The number of components.

    Returns:
        A mixture with full covariances.

    >>> sj.random_mixture(jax.random.key(0), dim=3, components=8).covariances.shape
    (8, 3, 3)
    """
    sizes = require_count(dim, "dim"), require_count(components, "components")
    return _random_mixture(require_key(key), *sizes)


@jax.jit(static_argnums=(1, 2))
def _random_mixture(key: Array, dim: int, components: int) -> Mixture:
    normals = jax.random.normal(key, (components * (dim + 2) * dim,)).reshape(components, -1, dim)
    weights = jax.nn.softmax(jnp.linspace(0, -6, components) + normals[:, 0, 0] / 2)
    # These scales keep the divergence between components near 1 in any dimension.
    identity = jnp.eye(dim)[None]
    factors = identity + 1.5 * normals[:, 2:] / dim
    covariances = (identity + matmul(factors, factors.mT)) / 2
    return Mixture(weights, normals[:, 1] / math.sqrt(dim), (covariances + covariances.mT) / 2)
