"""Taking training steps until the certificate holds.

The loop goes in turns. A turn takes up to ten steps and then checks the certificate. If those steps
made things worse, they are undone. That is a setback, and it shortens all later steps.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from splinterjax.core.checks import is_concrete, refuse_gradient, require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.decoys.certificate import CHECK_EVERY, check, require_tau
from splinterjax.decoys.results import DecoyRun, History, Stop, unmeasured
from splinterjax.kernels.runtime import loops
from splinterjax.kernels.runtime.pooled_loop import pooled_loop
from splinterjax.stats.mixture import Mixture

_MAX_SETBACKS = 8
_LEAST_SLOTS = 512


@pytree
class StopRule:
    """When to stop. Only `slots`, the room in the history, shapes the compiled program."""

    tau: Any
    max_steps: Any
    slots: int = static()


@pytree
class Recipe:
    """How to train a state that has a `mixture`, `steps` and `setbacks`.

    Attributes:
        step: Maps a state to the next state and the objective before the step.
        is_closer: If given, a turn's steps are kept only if `is_closer(after, before)`.
        has_users_code: Whether `step` calls a user's objective or optimiser, which JAX must trace
            in the ordinary way. Otherwise finished members of a `vmap` batch drop out.
    """

    step: Partial
    is_closer: Partial | None = None
    has_users_code: bool = static(default=False)


class _Task(NamedTuple):
    """What stays the same in every turn."""

    key: Array
    target: Mixture
    recipe: Recipe
    tau: Array
    first_step: Array
    last_step: Array


class _Training(NamedTuple):
    """What one turn hands to the next."""

    state: Any
    checked: Mixture  # the decoy to which `tv_bound` belongs
    tv_bound: Array
    history: History
    next_check: Array  # the count of steps at which the next turn ends
    last_setback: Array  # the `Stop` to report if the setbacks run out


def without_gradient(inputs: Any) -> Any:
    """The inputs of a run, which raise an error if they are differentiated."""
    return refuse_gradient(
        inputs,
        "Training until certified has no gradient. Wrap its inputs in jax.lax.stop_gradient to "
        "treat the decoy as a constant, or differentiate your own loop over its steps.",
    )


def run_within(train: Callable[[StopRule], DecoyRun], tau: Any, max_steps: int) -> DecoyRun:
    """Check a user's limits, and call a compiled `train` so that nearby ones share a program."""
    tau, max_steps = require_tau(tau), require_count(max_steps, "max_steps", 0)
    slots = _LEAST_SLOTS << (max(max_steps - 1, 0) // _LEAST_SLOTS).bit_length()
    tau = np.float64(tau) if is_concrete(tau) else without_gradient(tau)
    run = train(StopRule(tau, np.int32(max_steps), slots))
    return run._replace(history=dataclasses.replace(run.history, max_steps=max_steps))


def _code(stop: Stop) -> Array:
    return jnp.int32(stop.value)


def _check_after(steps: Array, task: _Task) -> Array:
    return jnp.minimum((steps // CHECK_EVERY + 1) * CHECK_EVERY, task.last_step)


def _take_steps(task: _Task, start: Any, end: Array) -> tuple[Any, Array]:
    """The state at step `end`, and the objective before each of the steps there."""
    dtype = task.target.means.dtype

    def step(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        state, objectives = carry
        is_now = jnp.arange(CHECK_EVERY, dtype=jnp.int32) == state.steps - start.steps
        state, objective = task.recipe.step(state)
        return state, jnp.where(is_now, objective.astype(dtype), objectives)

    empty = jnp.full(CHECK_EVERY, unmeasured(dtype))
    return loops.while_loop(
        lambda carry: carry[0].steps < end, step, (start, empty), expected=CHECK_EVERY
    )


def _recorded(history: History, start: Array, end: Array, objectives: Array, tv: Array) -> History:
    slots = jnp.arange(len(history.tv_slots), dtype=jnp.int32)
    is_new = (start <= slots) & (slots < end)
    return History(
        jnp.where(is_new, objectives[(slots - start) % CHECK_EVERY], history.objective_slots),
        jnp.where(slots == end - 1, tv, history.tv_slots),
    )


def _turn(task: _Task, training: _Training) -> tuple[_Training, Array]:
    """Take steps and check them. Also returns whether another turn is needed."""
    before, end = training.state, training.next_check
    after, objectives = _take_steps(task, before, end)
    decoy = after.mixture
    tv = check(task.key, task.target, decoy, task.tau, end)
    span = before.steps - task.first_step, end - task.first_step
    history = _recorded(training.history, *span, objectives, tv.estimate)

    first, last = objectives[0], objectives[end - before.steps - 1]
    has_diverged = ~(jnp.isfinite(tv.bound) & (last - first <= 1 + abs(first)))
    is_worse = has_diverged
    if task.recipe.is_closer is not None:
        is_worse |= ~task.recipe.is_closer(after, before)
    is_undone = is_worse & (end > before.steps)
    cause = jnp.where(has_diverged, _code(Stop.DIVERGED), _code(Stop.TOO_FEW_COMPONENTS))

    # A restored decoy is checked by a turn of no steps. A bound of NaN there ends the run.
    restored = dataclasses.replace(before, steps=end, setbacks=before.setbacks + 1)
    state, next_check, last_setback = loops.cond(
        is_undone,
        lambda: (restored, end, cause),
        lambda: (after, _check_after(end, task), training.last_setback),
    )
    may_go_on = (end < task.last_step) & (state.setbacks < _MAX_SETBACKS)
    needs_another = is_undone | (may_go_on & (tv.bound > task.tau))
    return _Training(state, decoy, tv.bound, history, next_check, last_setback), needs_another


def _why_stopped(training: _Training, tau: Array) -> Array:
    has_given_up = training.state.setbacks >= _MAX_SETBACKS
    stop = jnp.where(has_given_up, training.last_setback, _code(Stop.OUT_OF_STEPS))
    stop = jnp.where(jnp.isnan(training.tv_bound), _code(Stop.MALFORMED), stop)
    return jnp.where(training.tv_bound <= tau, _code(Stop.CERTIFIED), stop)


def train_until_certified(
    key: Array, target: Mixture, state: Any, recipe: Recipe, rule: StopRule
) -> DecoyRun:
    """Follow `recipe` from `state` until the decoy is within τ of `target`, or must stop."""
    dtype, first = target.means.dtype, state.steps
    task = _Task(key, target, recipe, jnp.asarray(rule.tau, dtype), first, first + rule.max_steps)
    empty = jnp.full(rule.slots, unmeasured(dtype))
    training = _Training(
        state,
        checked=jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda x: x.mixture, state)),
        tv_bound=jnp.ones((), dtype),
        history=History(empty, empty),
        # A state that has been trained may be certified already, so it is checked first.
        next_check=jnp.where(first > 0, first, _check_after(first, task)),
        last_setback=_code(Stop.DIVERGED if recipe.is_closer is None else Stop.TOO_FEW_COMPONENTS),
    )
    if recipe.has_users_code:
        turn, start = partial(_turn, task), (training, jnp.array(True))
        training, _ = loops.while_loop(lambda last: last[1], lambda last: turn(last[0]), start)
    else:
        training = pooled_loop(_turn, task, training)
    stop = _why_stopped(training, task.tau)
    state, converged = training.state, stop == _code(Stop.CERTIFIED)
    return DecoyRun(
        training.checked, training.tv_bound, converged, state.steps, state, training.history, stop
    )


def blame_objective(run: DecoyRun, at_target: Callable[[], Array]) -> DecoyRun:
    """Change a failed run's `stop` if it found a lower objective than the target's own."""

    def judged() -> Array:
        slots = run.history.objective_slots
        own = at_target().astype(slots.dtype)
        is_lower = (slots != unmeasured(slots.dtype)) & (slots < own - 1e-3 - 1e-5 * abs(own))
        return jnp.where(is_lower.any(), _code(Stop.WRONG_OBJECTIVE), run.stop)

    is_in_doubt = (run.stop == _code(Stop.OUT_OF_STEPS)) | (run.stop == _code(Stop.DIVERGED))
    return run._replace(stop=loops.cond(is_in_doubt, judged, lambda: run.stop))
