"""A decoy's free parameters, each component in the frame of its own start."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from splinterjax.kernels.linalg import factor_and_whitener, gram, product
from splinterjax.stats.mixture import Mixture

# Weights may have to fall by orders of magnitude while the rest moves by a fraction of a deviation.
_LOGIT_GAIN = 3.0


class Frame(NamedTuple):
    """The mixture at which the parameters are all zero. It makes training independent of units."""

    logits: Float[Array, " k"]
    means: Float[Array, "k dim"]
    factors: Float[Array, "k dim dim"]


class Parameters(NamedTuple):
    """Changes to a frame: whitened means, and Cholesky factors with a log diagonal."""

    logits: Float[Array, " k"]
    means: Float[Array, "k dim"]
    factors: Float[Array, "k dim dim"]


def frame_at(mixture: Mixture) -> Frame:
    """The frame whose origin is `mixture`."""
    logits = jnp.log(jnp.maximum(mixture.weights, 1e-12))
    return Frame(logits, mixture.means, factor_and_whitener(mixture.covariances)[0])


def zero_parameters(frame: Frame) -> Parameters:
    """No change to the frame."""
    return Parameters(*map(jnp.zeros_like, frame))


def moved(frame: Frame, parameters: Parameters) -> Frame:
    """The frame whose origin is the mixture that `parameters` describe."""
    dim = frame.means.shape[-1]
    on_diagonal = jnp.broadcast_to(jnp.eye(dim, dtype=bool), parameters.factors.shape)
    below = jnp.tril(parameters.factors) / math.sqrt(dim)
    change = jnp.where(on_diagonal, jnp.exp(jnp.where(on_diagonal, parameters.factors, 0)), below)
    return Frame(
        frame.logits + _LOGIT_GAIN * parameters.logits,
        frame.means + jnp.sum(frame.factors * parameters.means[..., None, :], axis=-1),
        product(frame.factors, change),
    )


@jax.jit
def as_mixture(frame: Frame, parameters: Parameters) -> Mixture:
    """The mixture that `parameters` describe, over any leading axes."""
    logits, means, factors = moved(frame, parameters)
    return Mixture(jax.nn.softmax(logits), means, gram(factors))
