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
from splinterjax.core.checks import raise_if, require_choice, require_count
from splinterjax.core.integers import ceil_div
from splinterjax.core.pytrees import pytree
from splinterjax.decoys.certificate import require_tau
from splinterjax.decoys.loop import DecoyRun, Stop, train_until_certified, without_gradient
from splinterjax.decoys.optimisers import Optimizer, descend, fresh_state, own_state
from splinterjax.decoys.parameters import Frame
from splinterjax.decoys.start import starting_frame
from splinterjax.decoys.training import checked_rows, pair_bytes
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

    `label_dependence` is the label penalty over its mean under shuffled labels: 1 or less once
    they are hidden, and 0 if there are none.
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
    frame = starting_frame(for_frame, target.as_full(), components)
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
    rows: Array,
    em_weight: float,
    kind: str,
    optimizer: Optimizer,
) -> tuple[SampleState, Array]:
    as_mixture = partial(_as_mixture, state.frame, state.weights)
    surrogate = partial(kl_surrogate, target, kind=kind)

    def loss(parameters: Samples) -> Array:
        decoy = as_mixture(parameters)
        return surrogate(decoy) + em_weight * em_loss(decoy, rows)

    decoy, pull_back = jax.vjp(as_mixture, state.parameters)
    em = jax.value_and_grad(em_loss)(decoy, rows)
    value, slope = optax.tree.add_scale(jax.value_and_grad(surrogate)(decoy), em_weight, em)
    # EM's new weights n_b/N, read off the slope so that the rows are passed over once.
    weights = jnp.maximum(-state.weights * em[1].weights, _LEAST_WEIGHT)
    own = own_state(optimizer, state.parameters, state.optimizer_state)
    state = dataclasses.replace(state, optimizer_state=own, weights=weights / weights.sum())
    changes = descend(optimizer, state, (value, *pull_back(slope)), loss)
    return dataclasses.replace(state, **changes), value


@partial(jax.jit, static_argnames=("kind", "optimizer", "tau", "max_steps"))
def _train(
    key: Array, target: Mixture, state: SampleState, tau: float, max_steps: int, **recipe: Any
) -> DecoyRun:
    static = {name: recipe.pop(name) for name in ("kind", "optimizer")}
    step = Partial(partial(_step, **static), target=target, **recipe)
    step_bytes = pair_bytes(target, len(state.weights))
    run = train_until_certified(key, target, state, step, tau, max_steps, step_bytes)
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
    raise_if(~(jnp.asarray(em_weight) >= 0), "`em_weight` must be zero or more.")
    return {
        "rows": checked_rows(rows, require_mixture(target, "target"), name),
        "kind": kind,
        "em_weight": em_weight,
        "optimizer": optimizer or SAMPLE_OPTIMIZER,
    }


def init_modified_em(
    key: Array,
    target: Mixture,
    data: ArrayLike,
    components: int | None = None,
    *,
    labels: Any = None,
    optimizer: Optimizer | None = None,
) -> SampleState:
    """The state from which `modified_em` starts, with any `labels` already hidden."""
    rows = checked_rows(data, require_mixture(target, "target"))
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
    """One of `modified_em`'s steps: the next state, and the objective before the step."""
    if not isinstance(state, SampleState):
        raise TypeError(f"`state` must come from the modified EM, not be {type(state).__name__}.")
    require_mixture(target, "target", state.frame.means.shape[-1])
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

    Each component (as many as the target's, unless given) is a matrix Z_b the shape of `data`.
    A step takes the weights from EM, then moves each mean and Z_b by optax to lower
    `kl_surrogate(kind)` + `em_weight` × the EM loss on `em_data`, which defaults to `data`.
    With class `labels`, the rows of each Z_b (`run.state.samples`) are also moved until their
    distance covariance with the labels is below its mean under shuffling; `converged` needs both.

    >>> target = sj.random_mixture(jax.random.key(0), dim=3, components=2)
    >>> data = target.sample(jax.random.key(1), 4000)
    >>> run = modified_em(jax.random.key(2), target, data)
    >>> bool(run.converged), run.state.samples.shape
    (True, (2, 4000, 3))
    """
    rows, name = (data, "data") if em_data is None else (em_data, "em_data")
    recipe = _recipe(target, rows, name, kind, em_weight, optimizer)
    limits = require_tau(tau), require_count(max_steps, "max_steps", 0)
    state = init_modified_em(key, target, data, components, labels=labels, optimizer=optimizer)
    return _train(require_key(key), target, state, *limits, **without_gradient(recipe))
