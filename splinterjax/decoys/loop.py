"""Taking training steps until the certificate holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float

from splinterjax.decoys.certificate import LOOK_EVERY, look
from splinterjax.kernels.pool import pooled_loop
from splinterjax.stats.mixture import Mixture


class History(NamedTuple):
    """One slot per step of a call, NaN where nothing was measured.

    `objective` is from before each step. `tv` is an estimate from after every tenth and the last.
    """

    objective: Float[Array, " max_steps"]
    tv: Float[Array, " max_steps"]


class DecoyRun(NamedTuple):
    """A decoy, the bound on its distance from the target, and the state from which to go on."""

    mixture: Mixture
    tv_bound: Array
    converged: Array
    steps: Array  # in all, earlier calls included
    state: Any
    history: History


def train_until_certified(
    key: Array,
    target: Mixture,
    state: Any,
    step: Callable[[Any], tuple[Any, Array]],
    tau: float,
    max_steps: int,
) -> DecoyRun:
    """Run `state, objective = step(state)`, for a state that has `.mixture` and `.steps`.

    Give `step` its arrays by `jax.tree_util.Partial`, not a closure, so that it can be sharded.
    """
    dtype = target.means.dtype

    def turn(inputs: tuple, carry: tuple[Any, History, Array, Array]) -> tuple[tuple, Array]:
        (key, target, step, first), (state, history, _, until) = inputs, carry
        last = first + max_steps

        def one_step(now: tuple[Any, Array]) -> tuple[Any, Array]:
            state, objective = step(now[0])
            return state, now[1].at[now[0].steps - first].set(objective.astype(dtype))

        start = state, history.objective
        state, objectives = lax.while_loop(lambda now: now[0].steps < until, one_step, start)
        tv = look(key, target, state.mixture, tau, state.steps)
        slots = jnp.arange(len(objectives))
        history = History(
            objectives, jnp.where(slots == until - first - 1, tv.estimate, history.tv)
        )
        # A bound of NaN ends the run too.
        again = (tv.bound > tau) & (until < last)
        until = jnp.minimum((until // LOOK_EVERY + 1) * LOOK_EVERY, last)
        return (state, history, tv.bound, until), again

    blank = jnp.full(max(max_steps, 1), jnp.nan, dtype)
    pairs = (target.components + state.mixture.components) ** 2 // 2
    state, history, bound, _ = pooled_loop(
        turn,
        (key, target, step if isinstance(step, Partial) else Partial(step), state.steps),
        (state, History(blank, blank), blank[0], state.steps),
        item_bytes=pairs * target.covariances[0].nbytes,
    )
    history = History(history.objective[:max_steps], history.tv[:max_steps])
    return DecoyRun(state.mixture, bound, bound <= tau, state.steps, state, history)
