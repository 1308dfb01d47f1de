"""A decoy's training state, and the kinds of step that move it."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array

from splinterjax.core.pytrees import pytree
from splinterjax.decoys.matching import Goal, natural_gradient
from splinterjax.decoys.optimisers import NATURAL_OPTIMIZER, Optimizer, descend
from splinterjax.decoys.parameters import Frame, Parameters, as_mixture, moved, zero_parameters
from splinterjax.stats.em.moments import em_loss
from splinterjax.stats.mixture import Mixture

Objective = Callable[[Mixture, Mixture], Array]
EmTerm = tuple[Array, Array | float] | None

STEP_DRAWS, _COMPARISON_DRAWS = 2**12, 2**14
_CORNER = 0.1


@pytree
class DecoyState:
    """All that training needs in order to go on. `save` and `load` keep it.

    `optimizer_state` is the optimiser's own, so `optax.tree.get` and `optax.tree.set` work on it.
    """

    frame: Frame
    parameters: Parameters
    optimizer_state: optax.OptState
    steps: Array
    setbacks: Array  # how often `fit_decoy` has undone steps
    seed: Array | None = None  # of the draws on which a smaller decoy is trained

    @property
    def mixture(self) -> Mixture:
        """The decoy as it stands."""
        return as_mixture(self.frame, self.parameters)


def natural_step(state: DecoyState, goal: Goal) -> tuple[DecoyState, Array]:
    """A step along the coupled bound's natural gradient, in a frame that follows the decoy."""
    frame = moved(state.frame, state.parameters)
    state = dataclasses.replace(state, frame=frame, parameters=zero_parameters(frame))
    both = natural_gradient(goal, frame)
    return dataclasses.replace(state, **descend(NATURAL_OPTIMIZER, state, both)), both[0]


def gradient_step(
    state: DecoyState,
    target: Mixture,
    em: EmTerm,
    objective: Objective | None,
    optimizer: Optimizer,
) -> tuple[DecoyState, Array]:
    """A step on `objective`, or with None on the total variation over fresh draws."""
    function = objective or partial(_smooth_variation, _step_key(state, 0))

    def loss(parameters: Parameters) -> Array:
        decoy = as_mixture(state.frame, parameters)
        value = function(target, decoy)
        return value if em is None else value + em[1] * em_loss(decoy, em[0])

    both = jax.value_and_grad(loss)(state.parameters)
    return dataclasses.replace(state, **descend(optimizer, state, both, loss)), both[0]


def _step_key(state: DecoyState, use: int) -> Array:
    key = jax.random.key(0 if state.seed is None else state.seed)
    return jax.random.fold_in(key, 2 * state.steps + use)


def _shortfalls(rows: Array, log_f: Array, decoy: Mixture) -> Array:
    """(1 − g/f)₊ at draws of f, whose mean is the total variation."""
    return -jnp.expm1(jnp.minimum(decoy.log_prob(rows) - log_f, 0))


def _smooth_variation(key: Array, target: Mixture, decoy: Mixture) -> Array:
    """Total variation with its corner rounded, so that the gradient's noise falls near the end."""
    rows = target.sample(key, STEP_DRAWS)
    shortfalls = _shortfalls(rows, target.log_prob(rows), decoy)
    return jnp.mean(shortfalls**2 / (shortfalls + _CORNER))


def is_closer(target: Mixture, after: DecoyState, before: DecoyState) -> Array:
    """Whether total variation fell by two standard errors, judged on the same draws for both."""
    rows = target.sample(_step_key(after, 1), _COMPARISON_DRAWS)
    of_decoy = partial(_shortfalls, rows, target.log_prob(rows))
    gains = of_decoy(before.mixture) - of_decoy(after.mixture)
    return gains.mean() > 2 * gains.std() / _COMPARISON_DRAWS**0.5
