"""The modified EM of §6.3, whose parameters are matrices of samples."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float

from splinterjax.core.arrays import ArrayLike, matmul
from splinterjax.core.checks import require_choice, require_count
from splinterjax.core.numerics import ceil_div
from splinterjax.core.pytrees import pytree
from splinterjax.decoys.loop import (
    Limits,
    Recipe,
    blame_objective,
    run_within,
    train_until_certified,
    without_gradient,
)
from splinterjax.decoys.optimisers import Optimizer, descend, fresh_state, own_state
from splinterjax.decoys.parameters import Frame
from splinterjax.decoys.results import DecoyRun, Stop
from splinterjax.decoys.start import warm_frame
from splinterjax.decoys.steps import EmTerm, full_loss
from splinterjax.decoys.training import checked_em_term, checked_rows
from splinterjax.keys import require_key
from splinterjax.published.labels import (
    Classes,
    as_classes,
    centred,
    covariance,
    hide_labels,
    whiten,
)
from splinterjax.published.optimiser import SAMPLE_OPTIMIZER
from splinterjax.stats.divergences import kl_surrogate
from splinterjax.stats.em.moments import em_loss
from splinterjax.stats.mixture import Mixture, require_mixture

# Without its own component, a rare and distant one of the target's drags all the others.
_LEAST_WEIGHT = 1e-9
_EM_WEIGHT = 100.0


class Samples(NamedTuple):
    """Each μ_b and each (Z_b − μ_b)ᵀ, whitened by the frame of component b's start."""

    means: Float[Array, "k dim"]
    offsets: Float[Array, "k dim rows"]


@jax.jit
def _as_mixture(frame: Frame, weights: Array, parameters: Samples) -> Mixture:
    means = frame.means + jnp.sum(frame.factors * parameters.means[..., None, :], axis=-1)
    covariances = matmul(matmul(frame.factors, covariance(parameters.offsets)), frame.factors.mT)
    return Mixture(weights, means, (covariances + covariances.mT) / 2)


@pytree
class SampleState:
    """The modified EM as it stands.

    Attributes:
        frame: The starting mixture, in whose units `parameters` are measured.
        weights: The components' weights, of shape (k,), which EM sets.
        parameters: What the optimiser moves: each component's mean and its matrix of samples.
        optimizer_state: The optimiser's own state.
        label_dependence: The label penalty over its mean under shuffled labels. It is 1 or less
            once the labels are hidden, and 0 if there are none.
        steps: How many steps have been taken.
        setbacks: How often `modified_em` has undone steps.
    """

    frame: Frame
    weights: Float[Array, " k"]
    parameters: Samples
    optimizer_state: optax.OptState
    label_dependence: Array
    steps: Array
    setbacks: Array

    @property
    def mixture(self) -> Mixture:
        """The decoy: each component has the mean and covariance of its sample matrix."""
        return _as_mixture(self.frame, self.weights, self.parameters)

    @property
    def samples(self) -> Float[Array, "*batch k rows dim"]:
        """The sample matrices Z_b. Row i of each began as row i of the data."""
        coloured = matmul(self.frame.factors, centred(self.parameters.offsets))
        return (self.mixture.means[..., None] + coloured).mT


def _whitened(key: Array, data: Array) -> Float[Array, "dim rows"]:
    """The data with covariance I. Outliers are drawn in, and jitter parts repeated rows."""
    spaced = data[:: ceil_div(len(data), 2048)]
    low, high = jnp.quantile(spaced, jnp.array([0.01, 0.99], data.dtype), axis=0)[:, :, None]
    columns = (data.T.clip(low, high) - low) / jnp.where(high > low, high - low, 1)
    return whiten(columns + 0.02 * jax.random.normal(key, columns.shape, columns.dtype))


@partial(jax.jit, static_argnums=(4, 5))
def _init(
    key: Array,
    target: Mixture,
    data: Array,
    classes: Classes | None,
    components: int,
    optimizer: Optimizer,
) -> SampleState:
    for_frame, for_jitter, for_labels = jax.random.split(jax.random.fold_in(key, 0), 3)
    frame = warm_frame(for_frame, target.as_full(), components)
    columns, dependence = _whitened(for_jitter, data), jnp.zeros((), data.dtype)
    if classes is not None:
        # The objective sees only each Z_b's mean and covariance, and the penalty is lowered with
        # those held fixed. So it needs no weight, and is minimised once for all components.
        columns, dependence = hide_labels(for_labels, columns, classes)
    parameters = Samples(jnp.zeros_like(frame.means), jnp.stack([columns] * components))
    weights, zero = jax.nn.softmax(frame.logits), jnp.zeros((), jnp.int32)
    optimizer_state = fresh_state(optimizer, parameters)
    return SampleState(frame, weights, parameters, optimizer_state, dependence, zero, zero)


@partial(jax.jit, static_argnames=("kind", "optimizer"))
def _step(
    state: SampleState,
    target: Mixture,
    em: EmTerm,
    kind: str,
    optimizer: Optimizer,
) -> tuple[SampleState, Array]:
    as_mixture = partial(_as_mixture, state.frame, state.weights)
    surrogate = partial(kl_surrogate, kind=kind)

    def loss(parameters: Samples) -> Array:
        return full_loss(surrogate, em, target, as_mixture(parameters))

    decoy, pull_back = jax.vjp(as_mixture, state.parameters)
    of_rows = jax.value_and_grad(em_loss)(decoy, em.rows)
    of_target = jax.value_and_grad(surrogate, 1)(target, decoy)
    value, slope = optax.tree.add_scale(of_target, em.weight, of_rows)
    # EM's new weights n_b/N, read off the slope so that the rows are passed over once.
    weights = jnp.maximum(-state.weights * of_rows[1].weights, _LEAST_WEIGHT)
    own = own_state(optimizer, state.parameters, state.optimizer_state)
    state = dataclasses.replace(state, optimizer_state=own, weights=weights / weights.sum())
    changes = descend(optimizer, state, (value, *pull_back(slope)), loss)
    return dataclasses.replace(state, **changes), value


@partial(jax.jit, static_argnames=("kind", "optimizer"))
def _train(
    key: Array,
    target: Mixture,
    state: SampleState,
    limits: Limits,
    em: EmTerm,
    kind: str,
    optimizer: Optimizer,
) -> DecoyRun:
    step = Partial(partial(_step, kind=kind, optimizer=optimizer), target=target, em=em)
    recipe = Recipe(step, has_users_code=optimizer is not SAMPLE_OPTIMIZER)
    run = train_until_certified(key, target, state, recipe, limits)
    surrogate = partial(kl_surrogate, kind=kind)
    run = blame_objective(run, partial(full_loss, surrogate, em, target, target))
    shows_labels = run.converged & ~(state.label_dependence <= 1)
    stop = jnp.where(shows_labels, Stop.LABELS_SHOW.value, run.stop)
    return run._replace(converged=run.converged & ~shows_labels, stop=stop)


def _recipe(
    target: Mixture,
    rows: ArrayLike,
    name: str,
    kind: str,
    em_weight: float,
    optimizer: Optimizer | None,
) -> dict[str, Any]:
    require_choice(kind, "kind", ("dcor", "dcov"))
    em = checked_em_term(rows, em_weight, target, name)
    return {"em": em, "kind": kind, "optimizer": optimizer or SAMPLE_OPTIMIZER}


def init_modified_em(
    key: Array,
    target: Mixture,
    data: ArrayLike,
    components: int | None = None,
    *,
    labels: Any = None,
    optimizer: Optimizer | None = None,
) -> SampleState:
    """The state from which `modified_em` starts, for your own loop over `step_modified_em`.

    Args:
        key: A random key.
        target: The mixture to imitate.
        data: Rows of shape (n, dim), from which each matrix of samples starts.
        components: The decoy's count of components. By default it is the target's.
        labels: A class for each row of `data`. The state's samples already hide them.
        optimizer: The optax optimiser that later steps will use.

    Returns:
        The state at step 0.
    """
    rows = checked_rows(data, target := require_mixture(target, "target"))
    if len(rows) < target.dim + 2:
        raise ValueError(f"`data` needs {target.dim + 2} rows for a covariance, not {len(rows)}.")
    count = require_count(target.components if components is None else components, "components")
    classes = None if labels is None else as_classes(labels, len(rows))
    target, rows = without_gradient((target, rows))
    return _init(require_key(key), target, rows, classes, count, optimizer or SAMPLE_OPTIMIZER)


def step_modified_em(
    state: SampleState,
    target: Mixture,
    em_data: ArrayLike,
    *,
    kind: str = "dcor",
    em_weight: float = _EM_WEIGHT,
    optimizer: Optimizer | None = None,
) -> tuple[SampleState, Array]:
    """Take one of `modified_em`'s steps, with no certificate.

    Args:
        state: From `init_modified_em`, or from an earlier step.
        target: The mixture to imitate.
        em_data: Rows of shape (n, dim) on which the EM loss is taken.
        kind: The surrogate, "dcor" or "dcov".
        em_weight: The weight of the EM loss.
        optimizer: The optimiser with which `state` was made.

    Returns:
        The next state, and the objective before the step.
    """
    if not isinstance(state, SampleState):
        raise TypeError(f"`state` must come from the modified EM, not be {type(state).__name__}.")
    target = require_mixture(target, "target", state.frame.means.shape[-1])
    return _step(state, target, **_recipe(target, em_data, "em_data", kind, em_weight, optimizer))


def modified_em(
    key: Array,
    target: Mixture,
    data: ArrayLike,
    components: int | None = None,
    tau: float = 0.05,
    *,
    labels: Any = None,
    kind: str = "dcor",
    em_data: ArrayLike | None = None,
    em_weight: float = _EM_WEIGHT,
    optimizer: Optimizer | None = None,
    max_steps: int = 500,
) -> DecoyRun:
    """Train a decoy as §6.3 does, to compare with `fit_decoy`, under the same certificate.

    Each component is a matrix Z_b of samples. A step takes the weights from EM, and then moves each
    mean and Z_b to lower the paper's surrogate plus the weighted EM loss.

    Args:
        key: A random key.
        target: The mixture to imitate.
        data: Rows of shape (n, dim), from which each Z_b starts.
        components: The decoy's count of components. By default it is the target's.
        tau: The total variation to certify.
        labels: A class for each row of `data`. The rows of each Z_b are then moved until their
            distance covariance with the labels is below its mean under shuffling, and `converged`
            requires that too.
        kind: The surrogate, "dcor" or "dcov", as in `kl_surrogate`.
        em_data: Rows on which the EM loss is taken, in place of `data`. Draws of the target
            work best.
        em_weight: The weight of the EM loss.
        optimizer: Any optax optimiser.
        max_steps: The most steps to take.

    Returns:
        A run as `fit_decoy` gives. Its `state.samples` are the matrices Z_b.

    >>> target = sj.random_mixture(jax.random.key(0), dim=3, components=2)
    >>> data = target.sample(jax.random.key(1), 4000)
    >>> run = modified_em(jax.random.key(2), target, data)
    >>> bool(run.converged), run.state.samples.shape
    (True, (2, 4000, 3))
    """
    target = require_mixture(target, "target")
    rows, name = (data, "data") if em_data is None else (em_data, "em_data")
    recipe = _recipe(target, rows, name, kind, em_weight, optimizer)
    state = init_modified_em(key, target, data, components, labels=labels, optimizer=optimizer)
    recipe["em"] = without_gradient(recipe["em"])
    return run_within(partial(_train, require_key(key), target, state, **recipe), tau, max_steps)
