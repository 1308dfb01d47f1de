"""Training a decoy: `init_decoy` and `step_decoy`, and `fit_decoy` on top of them."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from splinterjax.core.arrays import ArrayLike, as_floats
from splinterjax.core.checks import (
    is_concrete,
    raise_if,
    require_choice,
    require_count,
    require_finite_rows,
)
from splinterjax.decoys import loop
from splinterjax.decoys.matching import goal_of
from splinterjax.decoys.optimisers import (
    DEFAULT_OPTIMIZER,
    POLISHING_OPTIMIZER,
    Optimizer,
    fresh_state,
    own_state,
)
from splinterjax.decoys.parameters import zero_parameters
from splinterjax.decoys.results import DecoyRun
from splinterjax.decoys.schema import without_schema
from splinterjax.decoys.start import STARTS, copied_frame
from splinterjax.decoys.steps import (
    DecoyState,
    EmTerm,
    Objective,
    full_loss,
    gradient_step,
    is_closer,
    natural_step,
)
from splinterjax.kernels.runtime.batching import bounded_under_vmap, tiled_under_vmap
from splinterjax.keys import require_key
from splinterjax.stats import divergences
from splinterjax.stats.mixture import Mixture, require_mixture

OBJECTIVES = {
    name: getattr(divergences, name)
    for name in ("kl_symmetric", "kl_coupled", "kl_upper", "kl_average", "kl_surrogate")
}


class _Method(NamedTuple):
    """The functions that a user chose. None is the default."""

    objective: Objective | None
    optimizer: Optimizer | None

    @property
    def has_users_code(self) -> bool:
        is_ours = any(self.objective is each for each in (None, *OBJECTIVES.values()))
        return not is_ours or self.optimizer is not None


@jax.jit(static_argnums=(2, 3, 4))
def _init(
    key: Array, target: Mixture, components: int, start: str, optimizer: Optimizer | None
) -> DecoyState:
    key, is_cold = jax.random.fold_in(key, 0), start == "cold"
    frame = tiled_under_vmap(partial(STARTS[start], components=components))(key, target)
    parameters, zero = zero_parameters(frame), jnp.zeros((), jnp.int32)
    optimizer_state = fresh_state(optimizer or DEFAULT_OPTIMIZER, parameters)
    is_merged = components < target.components and not is_cold
    seed = jax.random.bits(key, dtype=jnp.uint32) if is_merged else None
    return DecoyState(frame, parameters, optimizer_state, zero, zero, seed, is_cold)


def _resumed(state: DecoyState, optimizer: Optimizer | None) -> DecoyState:
    own = own_state(optimizer or DEFAULT_OPTIMIZER, state.parameters, state.optimizer_state)
    return dataclasses.replace(state, optimizer_state=own)


def _recipe(state: DecoyState, target: Mixture, em: EmTerm | None, method: _Method) -> loop.Recipe:
    """The kind of step that suits these options."""
    components, (objective, optimizer) = len(state.frame.means), method
    recipe = partial(loop.Recipe, has_users_code=method.has_users_code)

    def descending(objective: Objective | None, default: Optimizer) -> Partial:
        step = partial(gradient_step, objective=objective, optimizer=optimizer or default)
        return Partial(step, target=target, em=em)

    if objective is None and em is None:
        if components < target.components and not state.is_cold:
            return recipe(descending(None, POLISHING_OPTIMIZER), Partial(is_closer, target))
        if optimizer is None:
            return recipe(Partial(natural_step, goal=goal_of(target, components, state.is_cold)))
    return recipe(descending(objective or divergences.kl_coupled, DEFAULT_OPTIMIZER))


@jax.jit(static_argnums=3)
def _step(
    state: DecoyState, target: Mixture, em: EmTerm | None, method: _Method
) -> tuple[DecoyState, Array]:
    return _recipe(state, target, em, method).step(_resumed(state, method.optimizer))


def _train(
    method: _Method, rule: loop.StopRule, key: Array, target: Mixture, state: DecoyState, em: Any
) -> DecoyRun:
    state, recipe = _resumed(state, method.optimizer), _recipe(state, target, em, method)
    run = loop.train_until_certified(key, target, state, recipe, rule)
    objective, components = method.objective or divergences.kl_coupled, len(state.frame.means)
    if (objective is divergences.kl_coupled and em is None) or components < target.components:
        return run
    copy = copied_frame(target, components).mixture
    return loop.blame_objective(run, partial(full_loss, objective, em, target, copy))


@jax.jit(static_argnames=("components", "start", "method"))
def _fit(
    inputs: tuple, rule: loop.StopRule, components: int, start: str, method: _Method
) -> DecoyRun:
    def fit(rule: Any, key: Array, target: Mixture, state: Any, em: EmTerm | None) -> DecoyRun:
        state = state or _init(key, target, components, start, method.optimizer)
        return _train(method, rule, key, target, state, em)

    return (fit if method.has_users_code else bounded_under_vmap(fit))(rule, *inputs)


def checked_rows(data: ArrayLike, target: Mixture, name: str = "data") -> Array:
    """`data` as finite rows of the target's dimension and type."""
    rows = as_floats(data, name).astype(target.means.dtype)
    if rows.ndim != 2 or rows.shape[1] != target.dim or not len(rows):
        raise ValueError(f"`{name}` must have shape (rows, {target.dim}), not {rows.shape}.")
    require_finite_rows(rows, name)
    return rows


def checked_em_term(data: ArrayLike, weight: Any, target: Mixture, name: str = "data") -> EmTerm:
    """A user's rows and their weight, in the target's type."""
    weight = jnp.asarray(weight, target.means.dtype)
    raise_if(~(weight >= 0), "`em_weight` must be zero or more.")
    return EmTerm(checked_rows(data, target, name), weight)


def _em_term(data: ArrayLike | None, weight: float | None, target: Mixture) -> EmTerm | None:
    if data is not None:
        return checked_em_term(data, 1.0 if weight is None else weight, target)
    if not is_concrete(weight) or weight:
        raise ValueError("`em_weight` weighs the EM loss on `data`; pass `data` too.")
    return None


def _require_state(state: Any, target: Mixture) -> DecoyState:
    if not isinstance(state, DecoyState):
        raise TypeError(f"`state` must be a run's `.state`, not {type(state).__name__}.")
    if state.steps.ndim:
        raise ValueError("`state` is a batch of states; use jax.vmap to map over it.")
    require_mixture(target, "target", state.frame.means.shape[-1])
    if state.frame.is_diagonal != target.is_diagonal:
        raise ValueError("`state` and `target` must both have diagonal covariances, or both full.")
    return state


def _checked_target(target: Mixture) -> Mixture:
    return require_mixture(without_schema(target), "target")


def _decoy_components(target: Mixture, components: int | None) -> int:
    """The count that a user gave, or twice the target's."""
    return 2 * target.components if components is None else require_count(components, "components")


def init_decoy(
    key: Array,
    target: Mixture,
    components: int | None = None,
    *,
    optimizer: Optimizer | None = None,
    start: str = "warm",
) -> DecoyState:
    """The state from which `fit_decoy` starts, for your own loop over `step_decoy`.

    Args:
        key: A random key.
        target: The mixture to imitate.
        components: The decoy's count of components. By default it is twice the target's.
        optimizer: The optax optimiser that later steps will use.
        start: "warm" or "cold", as in `fit_decoy`.

    Returns:
        The state at step 0. Its `mixture` is the untrained decoy.
    """
    target = _checked_target(target)
    require_choice(start, "start", STARTS)
    return _init(require_key(key), target, _decoy_components(target, components), start, optimizer)


def step_decoy(
    state: DecoyState,
    target: Mixture,
    *,
    objective: Objective | None = None,
    optimizer: Optimizer | None = None,
    data: ArrayLike | None = None,
    em_weight: float | None = None,
) -> tuple[DecoyState, Array]:
    """Take one of `fit_decoy`'s steps. It certifies nothing, and undoes nothing.

    Args:
        state: From `init_decoy`, an earlier step or a run.
        target: The mixture to imitate.
        objective: As in `fit_decoy`.
        optimizer: The optimiser with which `state` was made.
        data: As in `fit_decoy`.
        em_weight: As in `fit_decoy`.

    Returns:
        The next state, and the objective before the step.
    """
    target = _checked_target(target)
    state, em = _require_state(state, target), _em_term(data, em_weight, target)
    return _step(state, target, em, _Method(objective, optimizer))


def fit_decoy(
    key: Array,
    target: Mixture,
    components: int | None = None,
    tau: float | Array = 0.05,
    *,
    objective: Objective | None = None,
    optimizer: Optimizer | None = None,
    data: ArrayLike | None = None,
    em_weight: float | None = None,
    max_steps: int = 500,
    state: DecoyState | None = None,
    start: str = "warm",
) -> DecoyRun:
    """Train a mixture until it is certified to lie within total variation `tau` of `target`.

    Map it with `jax.vmap` over keys, targets or `tau` to train many decoys. It has no gradient.

    Args:
        key: A random key, for the start and for the certificate's draws.
        target: The mixture to imitate.
        components: The decoy's count of components. By default it is twice the target's. With
            fewer than the target's, `tau` may be out of reach.
        tau: The distance to certify, from 0.0002 to 1. It may be traced.
        objective: A function of the target and the decoy, to minimise. By default, training lowers
            the coupled bound on KL.
        optimizer: Any optax optimiser. By default, steps follow the natural gradient. With an
            `objective` or `data`, or from a merged start, the default is Adam.
        data: Rows of shape (n, dim), whose mean negative log-likelihood is added to the objective.
        em_weight: The weight of that term, which is 1 unless given.
        max_steps: The most steps that this call takes, as a Python integer.
        state: An earlier run's `state`, from which to go on.
        start: "warm" starts from the target's components, each with random errors. "cold" starts
            from draws of the target, each with its overall covariance.

    Returns:
        The run. Its `converged` rests on the certificate alone, which is wrong with probability
        under 10⁻⁶, and its `stop` says why it ended.

    >>> target = sj.random_mixture(jax.random.key(0), dim=3, components=4)
    >>> run = sj.fit_decoy(jax.random.key(1), target)
    >>> bool(run.converged), run.mixture.components
    (True, 8)
    """
    target = _checked_target(target)
    count = _decoy_components(target, components)
    require_choice(start, "start", STARTS)
    if state is not None:
        count = len(_require_state(state, target).frame.means)
        if components not in (None, count):
            raise ValueError(f"`state` has {count} components, not {components}.")
    given = loop.without_gradient((target, state, _em_term(data, em_weight, target)))
    method = _Method(objective, optimizer)
    fit = partial(_fit, (require_key(key), *given), components=count, start=start, method=method)
    return loop.run_within(fit, tau, max_steps)
