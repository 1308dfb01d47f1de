"""Training a mixture of products on noisy tables. It is pure JAX, and sees no row.

Each component has one distribution over the bins of each column. With P the matrix of all those
probabilities, one for each bin and component, every 2-way table is a block of P·Pᵀ / components.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float, Int

from splinterjax.core.arrays import matmul
from splinterjax.kernels.linalg.sums import mean_cubes, mean_square

_RATE = 0.5
_DECAYS = 0.7, 0.9  # a short memory suits so few steps
_LARGEST_LOGIT = 30.0  # so that no exponential overflows

Logits = Float[Array, "bins components"]


class MeasuredPairs(NamedTuple):
    """The measured 1- and 2-way tables.

    Each entry of P·Pᵀ, times its sign, adds to one measured cell, or to none if that is −1.
    """

    cells: Int[Any, "bins bins"]
    signs: Float[Any, "bins bins"]
    shares: Float[Any, " cells"]
    weights: Float[Any, " cells"]


class MeasuredTriples(NamedTuple):
    """The measured 3-way tables. `groups` says which bins make up each place on each axis."""

    groups: Float[Any, "tables 3 places bins"]
    shares: Float[Any, "tables places places places"]
    weights: Float[Any, " tables"]


class Problem(NamedTuple):
    """All that training fits. `pull` weighs the components' mean KL divergence from their start."""

    columns: Float[Any, "columns bins"]  # 1 where the bin is the column's
    start: Float[Any, "bins components"]
    pull: Float[Any, ""]
    pairs: MeasuredPairs
    triples: MeasuredTriples | None


class Trained(NamedTuple):
    """The mixture's logits, the probabilities that they stand for, and all its 2-way tables."""

    logits: Logits
    probabilities: Float[Array, "bins components"]
    tables: Float[Array, "bins bins"]


def _normalised(logits: Logits, columns: Array) -> tuple[Array, Array]:
    """Each component's probabilities, and the total that they were divided by in each column."""
    odds = jnp.exp(logits)
    totals = matmul(columns, odds)
    return odds * matmul(columns.T, 1 / totals), totals


def loss(logits: Logits, problem: Problem) -> Float[Array, ""]:
    """The noisy tables' negative log-likelihood, plus the pull towards the start."""
    probabilities, totals = _normalised(logits, problem.columns)
    components, (cells, signs, shares, weights) = logits.shape[1], problem.pairs
    terms = signs * mean_square(probabilities)
    fitted = jax.ops.segment_sum(terms.ravel(), cells.ravel(), len(shares))
    misfit = jnp.sum(weights * (fitted - shares) ** 2)
    if problem.triples is not None:
        groups, shares, weights = problem.triples
        factors = matmul(groups.reshape(-1, len(logits)), probabilities)
        fitted = mean_cubes(factors.reshape(*groups.shape[:3], components))
        misfit += jnp.sum(weights[:, None, None, None] * (fitted - shares) ** 2)
    divergence = jnp.sum(probabilities * (logits - problem.start)) - jnp.sum(jnp.log(totals))
    return misfit + problem.pull * divergence / components


@jax.jit
def train(logits: Logits, problem: Problem, steps: Int[Array, ""]) -> Trained:
    """Take `steps` of Adam, whose rate falls to zero over their second half."""
    optimiser = optax.adam(lambda step: _RATE * jnp.minimum(1, 2 * (1 - step / steps)), *_DECAYS)

    def step(_: Array, state: tuple) -> tuple:
        logits, moments = state
        slopes = jax.grad(loss)(logits, problem)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its count with floats
            updates, moments = optimiser.update(slopes, moments)
        return (logits + updates).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT), moments

    logits, _ = lax.fori_loop(0, steps, step, (logits, optimiser.init(logits)))
    probabilities, _ = _normalised(logits, problem.columns)
    return Trained(logits, probabilities, mean_square(probabilities))
