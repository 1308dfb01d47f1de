"""A decoy's training state, and the kinds of step that move it."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from splinterjax.core.pytrees import pytree, static
from splinterjax.decoys.matching import Goal, natural_gradient
from splinterjax.decoys.optimisers import NATURAL_OPTIMIZER, Optimizer, descend, shortened
from splinterjax.decoys.parameters import Frame, Parameters, as_mixture, moved
from splinterjax.stats.em.moments import em_loss
from splinterjax.stats.mixture import Mixture

Objective = Callable[[Mixture, Mixture], Array]

_STEP_DRAWS, _COMPARISON_DRAWS = 2**12, 2**14
_CORNER = 0.1


class EmTerm(NamedTuple):
    """The rows whose mean negative log-likelihood is added to the objective, and its weight."""

    rows: Array
    weight: Array


@pytree
class DecoyState:
    """All that training needs in order to go on. `save` and `load` keep it.

    Attributes:
        frame: The mixture from which `parameters` are measured, as logits, means and factors.
        parameters: What the optimiser moves: changes to `frame`, in units of its deviations.
        optimizer_state: The optimiser's own state, so `optax.tree.get` and `optax.tree.set` work
            on it. The default's natural-gradient steps need none, and leave it as it is.
        steps: How many steps have been taken.
        setbacks: How often `fit_decoy` has undone steps. Each makes later ones a quarter as long.
        seed: The seed of the draws on which a decoy with fewer components is trained.
        is_cold: Whether it began from the cold start.
    """

    frame: Frame
    parameters: Parameters
    optimizer_state: optax.OptState
    steps: Array
    setbacks: Array
    seed: Array | None = None
    is_cold: bool = static(default=False)

    @property
    def mixture(self) -> Mixture:
        """The decoy as it stands."""
        return as_mixture(self.frame, self.parameters)


def natural_step(state: DecoyState, goal: Goal) -> tuple[DecoyState, Array]:
    """A step along the coupled bound's natural gradient, in a frame that follows the decoy."""
    frame = moved(state.frame, state.parameters)
    bound, gradient = natural_gradient(goal, frame)
    updates, _ = NATURAL_OPTIMIZER.update(gradient, NATURAL_OPTIMIZER.init(gradient))
    change = shortened(updates, state.setbacks)
    return dataclasses.replace(state, frame=frame, parameters=change, steps=state.steps + 1), bound


def full_loss(objective: Objective, em: EmTerm | None, target: Mixture, decoy: Mixture) -> Array:
    """The objective, plus the weighted EM loss if there is one."""
    value = objective(target, decoy)
    return value if em is None else value + em.weight * em_loss(decoy, em.rows)


def gradient_step(
    state: DecoyState,
    target: Mixture,
    em: EmTerm | None,
    objective: Objective | None,
    optimizer: Optimizer,
) -> tuple[DecoyState, Array]:
    """A step on `objective`, or with None on the total variation over fresh draws."""
    function = objective or partial(_smooth_variation, _step_key(state, 0))

    def loss(parameters: Parameters) -> Array:
        return full_loss(function, em, target, as_mixture(state.frame, parameters))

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
    rows = target.sample(key, _STEP_DRAWS)
    shortfalls = _shortfalls(rows, target.log_prob(rows), decoy)
    return jnp.mean(shortfalls**2 / (shortfalls + _CORNER))


def is_closer(target: Mixture, after: DecoyState, before: DecoyState) -> Array:
    """Whether total variation fell by two standard errors, judged on the same draws for both."""
    rows = target.sample(_step_key(after, 1), _COMPARISON_DRAWS)
    of_decoy = partial(_shortfalls, rows, target.log_prob(rows))
    gains = of_decoy(before.mixture) - of_decoy(after.mixture)
    return gains.mean() > 2 * gains.std() / _COMPARISON_DRAWS**0.5
