"""Taking training steps until the certificate holds."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float

from splinterjax.core.gradients import refuse_gradient
from splinterjax.core.pytrees import select
from splinterjax.decoys.certificate import CHECK_EVERY, check
from splinterjax.kernels.runtime.pooled_loop import pooled_loop
from splinterjax.stats.mixture import Mixture

_MAX_SETBACKS = 8


class Stop(enum.IntEnum):
    """Why a run ended. `Stop(int(run.stop)).cause` says it in a sentence."""

    CERTIFIED = 0
    OUT_OF_STEPS = 1
    DIVERGED = 2
    TOO_FEW_COMPONENTS = 3
    MALFORMED = 4
    LABELS_SHOW = 5  # only in the modified EM

    @property
    def cause(self) -> str:
        """What happened, and what to try."""
        return (
            "The decoy is certified.",
            "The steps ran out before the decoy was certified. Allow more steps, or a larger τ.",
            "Training diverged, even with much shorter steps. Try another objective or optimiser.",
            "The decoy has too few components to come any closer. Give it more, or a larger τ.",
            "The target or the start is not a valid mixture: its weights must sum to 1, and its "
            "moments must be finite and positive definite in its own float type.",
            "The decoy is close enough, but its samples still depend on the labels.",
        )[self]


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
    stop: Array  # the number of a `Stop`


def without_gradient(inputs: Any) -> Any:
    """The inputs of a run, which raise an error if they are differentiated."""
    return refuse_gradient(
        inputs,
        "Training until certified has no gradient. Wrap its inputs in jax.lax.stop_gradient to "
        "treat the decoy as a constant, or differentiate your own loop over its steps.",
    )


def train_until_certified(
    key: Array,
    target: Mixture,
    state: Any,
    step: Partial,
    tau: float,
    max_steps: int,
    step_bytes: int,
    is_closer: Partial | None = None,
) -> DecoyRun:
    """Run `state, objective = step(state)`, for a state with `mixture`, `steps` and `setbacks`.

    The steps between two checks are undone if they end in NaN, more than double the objective, or
    fail `is_closer(after, before)`. That is a setback, which shortens later steps. `step_bytes` is
    the size of a step's largest array. The functions close over no array, so they can be sharded.
    """
    dtype = target.means.dtype

    def next_check(steps: Array, first: Array) -> Array:
        return jnp.minimum((steps // CHECK_EVERY + 1) * CHECK_EVERY, first + max_steps)

    def turn(inputs: tuple, carry: tuple) -> tuple[tuple, Array]:
        key, target, step, is_closer, first = inputs
        before, history, _, until, has_diverged = carry

        def one_step(now: tuple[Any, Array]) -> tuple[Any, Array]:
            state, objective = step(now[0])
            return state, now[1].at[now[0].steps - first].set(objective.astype(dtype))

        start = before, history.objective
        state, objectives = lax.while_loop(lambda now: now[0].steps < until, one_step, start)
        tv = check(key, target, state.mixture, tau, until)
        is_last = jnp.arange(len(objectives)) == until - first - 1
        history = History(objectives, jnp.where(is_last, tv.estimate, history.tv))

        old, new = objectives[before.steps - first], objectives[until - first - 1]
        is_sound = jnp.isfinite(tv.bound) & (new - old <= 1 + abs(old))
        is_kept = is_sound if is_closer is None else is_sound & is_closer(state, before)
        is_undone = ~is_kept & (until > before.steps)
        restored = dataclasses.replace(before, steps=until, setbacks=before.setbacks + 1)
        state = select(is_undone, restored, state)
        # A restored decoy is checked in a turn of no steps. A bound of NaN there ends the run.
        can_go_on = (until < first + max_steps) & (state.setbacks < _MAX_SETBACKS)
        again = is_undone | (can_go_on & (tv.bound > tau))
        until = jnp.where(is_undone, until, next_check(until, first))
        return (state, history, tv.bound, until, select(is_undone, ~is_sound, has_diverged)), again

    # A state that has been trained may be certified already, so it is checked first.
    first = state.steps
    until = jnp.where(first > 0, first, next_check(first, first))
    blank = jnp.full(max(max_steps, 1), jnp.nan, dtype)
    state, history, bound, _, has_diverged = pooled_loop(
        turn,
        (key, target, step, is_closer, first),
        (state, History(blank, blank), blank[0], until, jnp.array(is_closer is None)),
        step_bytes,
    )
    history = History(history.objective[:max_steps], history.tv[:max_steps])
    stop = jnp.where(has_diverged, Stop.DIVERGED.value, Stop.TOO_FEW_COMPONENTS.value)
    stop = jnp.where(state.setbacks < _MAX_SETBACKS, Stop.OUT_OF_STEPS.value, stop)
    stop = jnp.where(jnp.isnan(bound), Stop.MALFORMED.value, stop)
    stop = jnp.where(bound <= tau, Stop.CERTIFIED.value, stop).astype(jnp.int32)
    return DecoyRun(state.mixture, bound, bound <= tau, state.steps, state, history, stop)
