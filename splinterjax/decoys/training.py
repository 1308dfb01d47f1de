"""Training a decoy: `init_decoy` and `step_decoy`, and `fit_decoy` on top of them."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from splinterjax.core.arrays import ArrayLike, as_floats
from splinterjax.core.checks import raise_if, require_count, require_finite_rows
from splinterjax.decoys.certificate import require_tau
from splinterjax.decoys.loop import DecoyRun, train_until_certified, without_gradient
from splinterjax.decoys.matching import goal_of
from splinterjax.decoys.optimisers import (
    DEFAULT_OPTIMIZER,
    POLISHING_OPTIMIZER,
    Optimizer,
    fresh_state,
    own_state,
)
from splinterjax.decoys.parameters import zero_parameters
from splinterjax.decoys.start import starting_frame
from splinterjax.decoys.steps import (
    STEP_DRAWS,
    DecoyState,
    EmTerm,
    Objective,
    gradient_step,
    is_closer,
    natural_step,
)
from splinterjax.kernels.runtime.batching import bounded_under_vmap, tiled_under_vmap
from splinterjax.keys import require_key
from splinterjax.stats.divergences import kl_coupled
from splinterjax.stats.mixture import Mixture, require_mixture


def pair_bytes(target: Mixture, components: int) -> int:
    """The size of a matrix for each pair of components, which a divergence may hold."""
    return (target.components + components) ** 2 // 2 * target.covariances[0].nbytes


@partial(jax.jit, static_argnums=(2, 3))
def _init(key: Array, target: Mixture, components: int, optimizer: Optimizer | None) -> DecoyState:
    key, start = jax.random.fold_in(key, 0), partial(starting_frame, components=components)
    frame_bytes = max(components, target.components) * target.covariances[0].nbytes
    frame = tiled_under_vmap(start, frame_bytes)(key, target)
    parameters, zero = zero_parameters(frame), jnp.zeros((), jnp.int32)
    optimizer_state = fresh_state(optimizer or DEFAULT_OPTIMIZER, parameters)
    seed = jax.random.bits(key, dtype=jnp.uint32) if components < target.components else None
    return DecoyState(frame, parameters, optimizer_state, zero, zero, seed)


def _resumed(state: DecoyState, optimizer: Optimizer | None) -> DecoyState:
    own = own_state(optimizer or DEFAULT_OPTIMIZER, state.parameters, state.optimizer_state)
    return dataclasses.replace(state, optimizer_state=own)


def _recipe(
    target: Mixture,
    components: int,
    em: EmTerm,
    objective: Objective | None,
    optimizer: Optimizer | None,
) -> dict[str, Any]:
    """The step that these options choose, as `train_until_certified` takes it."""

    def stepping(objective: Objective | None, default: Optimizer) -> Partial:
        step = partial(gradient_step, objective=objective, optimizer=optimizer or default)
        return Partial(step, target=target, em=em)

    if objective is None and em is None and components < target.components:
        return {
            "step": stepping(None, POLISHING_OPTIMIZER),
            "step_bytes": STEP_DRAWS * target.means.nbytes + pair_bytes(target, components),
            "is_closer": Partial(is_closer, target),
        }
    if objective is None and em is None and optimizer is None:
        return {
            "step": Partial(natural_step, goal=goal_of(target, components)),
            "step_bytes": 4 * components * max(target.covariances[0].nbytes, target.means.nbytes),
        }
    step = stepping(objective or kl_coupled, DEFAULT_OPTIMIZER)
    return {"step": step, "step_bytes": pair_bytes(target, components)}


@partial(jax.jit, static_argnames=("objective", "optimizer"))
def _step(
    state: DecoyState,
    target: Mixture,
    em: EmTerm,
    objective: Objective | None,
    optimizer: Optimizer | None,
) -> tuple[DecoyState, Array]:
    recipe = _recipe(target, len(state.frame.means), em, objective, optimizer)
    return recipe["step"](_resumed(state, optimizer))


@partial(jax.jit, static_argnames=("objective", "optimizer", "components", "tau", "max_steps"))
def _fit(
    key: Array,
    target: Mixture,
    state: DecoyState | None,
    em: EmTerm,
    components: int,
    tau: float,
    max_steps: int,
    objective: Objective | None,
    optimizer: Optimizer | None,
) -> DecoyRun:
    def train(key: Array, target: Mixture, state: DecoyState | None, em: EmTerm) -> DecoyRun:
        state = _resumed(state, optimizer) if state else _init(key, target, components, optimizer)
        recipe = _recipe(target, components, em, objective, optimizer)
        return train_until_certified(key, target, state, tau=tau, max_steps=max_steps, **recipe)

    # A run holds a frame, its parameters, two moments and a history.
    run_bytes = 4 * components * target.covariances[0].nbytes + 8 * max_steps
    return bounded_under_vmap(train, run_bytes)(key, target, state, em)


def checked_rows(data: ArrayLike, target: Mixture, name: str = "data") -> Array:
    """`data` as finite rows of the target's dimension and type."""
    rows = as_floats(data, name).astype(target.means.dtype)
    if rows.ndim != 2 or rows.shape[1] != target.dim or not len(rows):
        raise ValueError(f"`{name}` must have shape (rows, {target.dim}), not {rows.shape}.")
    require_finite_rows(rows, name)
    return rows


def _em_term(data: ArrayLike | None, em_weight: float | None, target: Mixture) -> EmTerm:
    if data is None:
        if em_weight is not None and (isinstance(em_weight, jax.core.Tracer) or em_weight):
            raise ValueError("`em_weight` weighs the EM loss on `data`; pass `data` too.")
        return None
    weight = 1.0 if em_weight is None else em_weight
    raise_if(~(jnp.asarray(weight) >= 0), "`em_weight` must be zero or more.")
    return checked_rows(data, target), weight


def _require_state(state: Any, target: Mixture) -> DecoyState:
    if not isinstance(state, DecoyState):
        raise TypeError(f"`state` must be a run's `.state`, not {type(state).__name__}.")
    if state.steps.ndim:
        raise ValueError("`state` is a batch of states; use jax.vmap to map over it.")
    require_mixture(target, "target", state.frame.means.shape[-1])
    if state.frame.is_diagonal != target.is_diagonal:
        raise ValueError("`state` and `target` must both have diagonal covariances, or both full.")
    return state


def _components(target: Mixture, components: int | None) -> int:
    default = 2 * require_mixture(target, "target").components
    return default if components is None else require_count(components, "components")


def init_decoy(
    key: Array,
    target: Mixture,
    components: int | None = None,
    *,
    optimizer: Optimizer | None = None,
) -> DecoyState:
    """The state from which `fit_decoy` starts, for your own loop over `step_decoy`."""
    count = _components(target, components)
    return _init(require_key(key), target, count, optimizer)


def step_decoy(
    state: DecoyState,
    target: Mixture,
    *,
    objective: Objective | None = None,
    optimizer: Optimizer | None = None,
    data: ArrayLike | None = None,
    em_weight: float | None = None,
) -> tuple[DecoyState, Array]:
    """One of `fit_decoy`'s steps: the next state, and the objective before the step."""
    state, em = _require_state(state, target), _em_term(data, em_weight, target)
    return _step(state, target, em, objective, optimizer)


def fit_decoy(
    key: Array,
    target: Mixture,
    components: int | None = None,
    tau: float = 0.05,
    *,
    objective: Objective | None = None,
    optimizer: Optimizer | None = None,
    data: ArrayLike | None = None,
    em_weight: float | None = None,
    max_steps: int = 500,
    state: DecoyState | None = None,
) -> DecoyRun:
    """Train a mixture until it is certified to lie within total variation `tau` of `target`.

    `converged` rests on that certificate alone, which is wrong with probability under 10⁻⁶, and
    `stop` says why the run ended. By default it follows the natural gradient of the coupled bound,
    or with fewer `components` than the target's, merges them and keeps only what improves on that.
    An `objective` is any function of target and decoy. `data` adds `em_weight` (1 unless given)
    times its mean negative log-likelihood. With `state`, this takes up to `max_steps` more steps.
    `jax.vmap` over keys trains many decoys, and each pays only for its own steps. A gradient
    through it is an error.

    >>> target = sj.random_mixture(jax.random.key(0), dim=3, components=4)
    >>> run = sj.fit_decoy(jax.random.key(1), target)
    >>> bool(run.converged), run.mixture.components
    (True, 8)
    """
    count = _components(target, components)
    if state is not None:
        count = len(_require_state(state, target).frame.means)
        if components not in (None, count):
            raise ValueError(f"`state` has {count} components, not {components}.")
    return _fit(
        require_key(key),
        *without_gradient((target, state, _em_term(data, em_weight, target))),
        components=count,
        tau=require_tau(tau),
        max_steps=require_count(max_steps, "max_steps", 0),
        objective=objective,
        optimizer=optimizer,
    )
