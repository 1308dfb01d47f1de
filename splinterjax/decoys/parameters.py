"""A decoy's free parameters, each component in a frame of its own."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.kernels.linalg.covariances import gram, product
from splinterjax.stats.mixture import Mixture

# Weights may have to fall by orders of magnitude while the rest moves by a fraction of a deviation.
LOGIT_GAIN = 3.0
_NARROW_DIM = 32


class Frame(NamedTuple):
    """The mixture at which the parameters are all zero. It makes training independent of units.

    Its `factors` are lower Cholesky factors, or the deviations of a diagonal mixture.
    """

    logits: Float[Array, " k"]
    means: Float[Array, "k dim"]
    factors: Float[Array, "k ..."]

    @property
    def is_diagonal(self) -> bool:
        """Whether the factors are deviations."""
        return self.factors.ndim == self.means.ndim

    @property
    def mixture(self) -> Mixture:
        """The mixture at the origin, over any leading axes."""
        # A wide factor's last columns are its smallest. Added first, they are not rounded away.
        roots = self.factors[..., ::-1] if self.factors.shape[-1] > _NARROW_DIM else self.factors
        covariances = self.factors**2 if self.is_diagonal else gram(roots)
        return Mixture(jax.nn.softmax(self.logits), self.means, covariances)


class Parameters(NamedTuple):
    """Changes to a frame: whitened means, and factors with a log diagonal."""

    logits: Float[Array, " k"]
    means: Float[Array, "k dim"]
    factors: Float[Array, "k ..."]


def log_weights(mixture: Mixture) -> Array:
    """The logarithms of the weights, finite even where a weight is zero."""
    return jnp.log(jnp.maximum(mixture.weights, 1e-18))


def frame_at(mixture: Mixture) -> Frame:
    """The frame whose origin is `mixture`."""
    return Frame(log_weights(mixture), mixture.means, mixture.factorise()[0])


def zero_parameters(frame: Frame) -> Parameters:
    """No change to the frame."""
    return Parameters(*map(jnp.zeros_like, frame))


def moved(frame: Frame, parameters: Parameters) -> Frame:
    """The frame whose origin is the mixture that `parameters` describe."""
    logits = frame.logits + LOGIT_GAIN * parameters.logits
    if frame.is_diagonal:
        means = frame.means + frame.factors * parameters.means
        return Frame(logits, means, frame.factors * jnp.exp(parameters.factors))
    dim = frame.means.shape[-1]
    on_diagonal = jnp.broadcast_to(jnp.eye(dim, dtype=bool), parameters.factors.shape)
    below = jnp.tril(parameters.factors) / math.sqrt(dim)
    change = jnp.where(on_diagonal, jnp.exp(jnp.where(on_diagonal, parameters.factors, 0)), below)
    means = frame.means + jnp.sum(frame.factors * parameters.means[..., None, :], axis=-1)
    return Frame(logits, means, product(frame.factors, change))


@jax.jit
def as_mixture(frame: Frame, parameters: Parameters) -> Mixture:
    """The mixture that `parameters` describe, over any leading axes."""
    return moved(frame, parameters).mixture
