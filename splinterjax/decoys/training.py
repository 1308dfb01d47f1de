"""Training a decoy: `init_decoy` and `step_decoy`, and `fit_decoy` on top of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import Partial

from splinterjax.core.arrays import ArrayLike, as_floats
from splinterjax.core.checks import raise_if, require_count, require_finite_rows
from splinterjax.core.pytrees import pytree
from splinterjax.decoys.certificate import require_tau
from splinterjax.decoys.loop import DecoyRun, train_until_certified
from splinterjax.decoys.optimisers import DEFAULT_OPTIMIZER, descend, fresh_state
from splinterjax.decoys.parameters import Frame, Parameters, as_mixture, moved, zero_parameters
from splinterjax.decoys.start import starting_frame
from splinterjax.kernels.batching import bounded_under_vmap, tiled_under_vmap, when
from splinterjax.keys import require_key
from splinterjax.stats.divergences import kl_coupled, kl_symmetric
from splinterjax.stats.mixture import Mixture, require_mixture
from splinterjax.stats.moments import em_loss

Objective = Callable[[Mixture, Mixture], Array]
Optimizer: TypeAlias = optax.GradientTransformation
EmTerm = tuple[Array, Array | float] | None

# Most targets are certified by now. Overlapping ones can stall, and the coupled bound ends those.
_SWITCH_STEP = 40


@pytree
class DecoyState:
    """All that training needs in order to go on. `save` and `load` keep it."""

    frame: Frame
    parameters: Parameters
    optimizer_state: tuple[Array, ...]
    steps: Array

    @property
    def mixture(self) -> Mixture:
        """The decoy as it stands."""
        return as_mixture(self.frame, self.parameters)


def _state_at(frame: Frame, optimizer: Optimizer, steps: Array) -> DecoyState:
    parameters = zero_parameters(frame)
    return DecoyState(frame, parameters, fresh_state(optimizer, parameters), steps)


@partial(jax.jit, static_argnums=(2, 3))
def _init(key: Array, target: Mixture, components: int, optimizer: Optimizer) -> DecoyState:
    start = partial(starting_frame, components=components)
    draw_bytes = 4 * components * target.covariances[0].nbytes
    frame = tiled_under_vmap(start, draw_bytes)(jax.random.fold_in(key, 0), target)
    return _state_at(frame, optimizer, jnp.zeros((), jnp.int32))


@partial(jax.jit, static_argnames=("objective", "optimizer"))
def _step(
    state: DecoyState,
    target: Mixture,
    em: EmTerm,
    objective: Objective | None,
    optimizer: Optimizer,
) -> tuple[DecoyState, Array]:
    def slope_of(function: Objective, decoy: Mixture) -> tuple[Array, Mixture]:
        return jax.value_and_grad(function, argnums=1)(target, decoy)

    def slope(decoy: Mixture) -> tuple[Array, Mixture]:
        if objective is None:
            total = jnp.zeros((), decoy.means.dtype), jax.tree.map(jnp.zeros_like, decoy)
            for due, function in ((~stalled, kl_symmetric), (stalled, kl_coupled)):
                total = when(due, partial(slope_of, function, decoy), total)
        else:
            total = slope_of(objective, decoy)
        if em is None:
            return total
        return jax.tree.map(jnp.add, total, slope_of(lambda _, g: em[1] * em_loss(g, em[0]), decoy))

    def loss(parameters: Parameters) -> Array:
        # For a line search. It has the objective's value and first derivative.
        decoy = as_mixture(state.frame, parameters)
        value, slopes = slope(lax.stop_gradient(decoy))
        linear = optax.tree.vdot(slopes, decoy)
        return value + (linear - lax.stop_gradient(linear))

    stalled = state.steps >= _SWITCH_STEP
    decoy, pull_back = jax.vjp(partial(as_mixture, state.frame), state.parameters)
    value, slopes = slope(decoy)
    both = value, pull_back(slopes)[0]
    parameters, moments = descend(optimizer, loss, state.parameters, state.optimizer_state, both)
    after = DecoyState(state.frame, parameters, moments, state.steps + 1)
    if objective is None:

        def restart() -> DecoyState:
            return _state_at(moved(after.frame, after.parameters), optimizer, after.steps)

        after = when(after.steps == _SWITCH_STEP, restart, after)
    return after, value


@partial(jax.jit, static_argnames=("objective", "optimizer", "components", "tau", "max_steps"))
def _fit(
    key: Array,
    target: Mixture,
    state: DecoyState | None,
    em: EmTerm,
    components: int,
    tau: float,
    max_steps: int,
    **recipe: Any,
) -> DecoyRun:
    def train(key: Array, target: Mixture, state: DecoyState | None, em: EmTerm) -> DecoyRun:
        state = state or _init(key, target, components, recipe["optimizer"])
        step = Partial(partial(_step, **recipe), target=target, em=em)
        return train_until_certified(key, target, state, step, tau, max_steps)

    # A run holds a frame, its parameters, two moments and a history.
    run_bytes = 4 * components * target.covariances[0].nbytes + 8 * max_steps
    return bounded_under_vmap(train, run_bytes)(key, *lax.stop_gradient((target, state, em)))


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
    return state


def decoy_components(target: Mixture, components: int | None) -> int:
    """Twice the target's, unless given."""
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
    count = decoy_components(target, components)
    return _init(require_key(key), target, count, optimizer or DEFAULT_OPTIMIZER)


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
    return _step(state, target, em, objective, optimizer or DEFAULT_OPTIMIZER)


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

    `converged` rests on that certificate alone, which is wrong with probability under 10⁻⁶. The
    default objective is `kl_symmetric`, and from step 40 `kl_coupled`; one that you give, a
    function of target and decoy, is never switched. `data` adds `em_weight` (1 unless given)
    times its mean negative log-likelihood. With `state`, this takes up to `max_steps` more steps.
    `jax.vmap` over keys trains many decoys, and each pays only for its own steps. The result is
    a constant to `jax.grad`.

    >>> target = sj.random_mixture(jax.random.key(0), dim=3, components=4)
    >>> run = sj.fit_decoy(jax.random.key(1), target)
    >>> bool(run.converged), run.mixture.components
    (True, 8)
    """
    count = decoy_components(target, components)
    if state is not None:
        held = len(_require_state(state, target).frame.means)
        if components not in (None, held):
            raise ValueError(f"`state` has {held} components, not {components}.")
    return _fit(
        require_key(key),
        target,
        state,
        components=count,
        tau=require_tau(tau),
        max_steps=require_count(max_steps, "max_steps", 0),
        em=_em_term(data, em_weight, target),
        objective=objective,
        optimizer=optimizer or DEFAULT_OPTIMIZER,
    )
