"""Mixture replies to fresh queries: fit all records together by sparse EM."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.audit.recovery.labelled import refit_largest, run_with_x64, signs
from splinterjax.audit.recovery.oracle import Client

_STARTS, _ROUNDS, _PRUNED_ROUNDS = 10, 120, 30
# The true records score about -1/2 per reply.
_GOOD_SCORE = -0.6


def joint_fit(client: Client, queries: int) -> np.ndarray:
    """Send each ±1 query once, and keep the best of several fits. It has no guarantee."""
    prior = client.prior
    rows = signs(client, queries)
    replies = client.ask(rows)
    # Each score of a shuffled reply serves as one reply from the mixture.
    rows, replies = np.repeat(rows, replies.shape[1], axis=0), replies.ravel()
    fits, floor = [], max(prior.noise, 0.1)
    for _ in range(_STARTS):
        start = client.rng.normal(0, replies.std() / prior.dim**0.5, (prior.count, prior.dim))
        fits.append(run_with_x64(_fit, rows, replies, start, floor, prior.sparsity))
        if fits[-1][0] > _GOOD_SCORE:
            break
    return max(fits, key=lambda fit: fit[0])[1]


@jax.jit(static_argnums=4)
def _fit(
    rows: Array, replies: Array, start: Array, floor: float, sparsity: int
) -> tuple[Array, Array]:
    columns = rows.T

    def rounds(count: int, keep: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        def step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            estimates, residuals, spread = state
            weights = jax.nn.softmax(-0.5 * (residuals / spread) ** 2, axis=0)
            spread = jnp.maximum(jnp.sqrt((weights * residuals**2).sum(0).mean()), floor)
            moves = (weights * residuals) @ rows / (weights.sum(1, keepdims=True) + 1e-30)
            refit = jax.vmap(lambda w, merit: refit_largest(columns, replies, w, merit, keep))
            return *refit(weights, estimates + moves), spread

        return jax.lax.fori_loop(0, count, step, state)

    state = start, replies[None] - start @ columns, jnp.maximum(replies.std(), floor)
    wide = rounds(_ROUNDS - _PRUNED_ROUNDS, min(2 * sparsity, len(columns)), state)
    estimates, residuals, _ = rounds(_PRUNED_ROUNDS, sparsity, wide)
    return jax.nn.logsumexp(-0.5 * (residuals / floor) ** 2, axis=0).mean(), estimates
