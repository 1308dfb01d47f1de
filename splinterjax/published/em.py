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
from splinterjax.core.pytrees import pytree, static
from splinterjax.decoys import loop
from splinterjax.decoys.optimisers import Optimizer, descend, fresh_state, own_state
from splinterjax.decoys.parameters import Frame
from splinterjax.decoys.results import DecoyRun, Stop
from splinterjax.decoys.start import warm_frame
from splinterjax.decoys.steps import EmTerm, full_loss
from splinterjax.decoys.training import checked_em_term, checked_rows
from splinterjax.keys import require_key
from splinterjax.published import labels as penalty
from splinterjax.stats.divergences import kl_surrogate
from splinterjax.stats.em.moments import em_loss
from splinterjax.stats.mixture import Mixture, require_mixture

# Without its own component, a rare and distant one of the target's drags all the others.
_LEAST_WEIGHT = 1e-9
_EM_WEIGHT = 100.0
_KINDS = ("dcor", "dcov")
_MEMORY = 0.9  # of the optimiser's second moment


def _scale_by_shared_rms() -> optax.GradientTransformation:
    """Adam's scaling, with one second moment along each leaf's last axis."""

    def init(parameters: Any) -> tuple[Array, Any]:
        return jnp.zeros((), jnp.int32), jax.tree.map(lambda x: 0 * x[..., :1], parameters)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = state[0] + 1
        squares = jax.tree.map(lambda x: jnp.mean(x**2, axis=-1, keepdims=True), gradient)
        squares = optax.tree.update_moment(squares, state[1], _MEMORY, order=1)
        unbiased = optax.tree.bias_correction(squares, _MEMORY, count)
        scaled = jax.tree.map(lambda x, s: x / (jnp.sqrt(s) + 1e-15), gradient, unbiased)
        return scaled, (count, squares)

    return optax.GradientTransformation(init, update)


# Plain Adam moves each entry by about its sign, which piles rows up and lets labels show again.
# A shared moment keeps each step a linear map of the rows.
_OPTIMIZER = optax.chain(
    _scale_by_shared_rms(),
    optax.ema(0.5),
    optax.scale_by_learning_rate(optax.cosine_decay_schedule(0.1, 60, alpha=0.02)),
)


class Samples(NamedTuple):
    """Each μ_b and each (Z_b − μ_b)ᵀ, whitened by the frame of component b's start."""

    means: Float[Array, "k dim"]
    offsets: Float[Array, "k dim rows"]


@jax.jit
def _as_mixture(frame: Frame, weights: Array, parameters: Samples) -> Mixture:
    means = frame.means + jnp.sum(frame.factors * parameters.means[..., None, :], axis=-1)
    whitened = penalty.sample_covariance(parameters.offsets)
    covariances = matmul(matmul(frame.factors, whitened), frame.factors.mT)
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
    @jax.jit
    def samples(self) -> Float[Array, "*batch k rows dim"]:
        """The sample matrices Z_b. Row i of each began as row i of the data."""
        coloured = matmul(self.frame.factors, penalty.less_mean(self.parameters.offsets))
        return (self.mixture.means[..., None] + coloured).mT


def _whitened(key: Array, data: Array) -> Float[Array, "dim rows"]:
    """The data with covariance I. Outliers are drawn in, and jitter parts repeated rows."""
    spaced = data[:: ceil_div(len(data), 2048)]
    low, high = jnp.quantile(spaced, jnp.array([0.01, 0.99], data.dtype), axis=0)[:, :, None]
    columns = (data.T.clip(low, high) - low) / jnp.where(high > low, high - low, 1)
    return penalty.whiten(columns + 0.02 * jax.random.normal(key, columns.shape, columns.dtype))


@partial(jax.jit, static_argnums=(4, 5))
def _init(
    key: Array,
    target: Mixture,
    data: Array,
    classes: penalty.Classes | None,
    components: int,
    optimizer: Optimizer,
) -> SampleState:
    for_frame, for_jitter, for_labels = jax.random.split(jax.random.fold_in(key, 0), 3)
    frame = warm_frame(for_frame, target.as_full(), components)
    columns, dependence = _whitened(for_jitter, data), jnp.zeros((), data.dtype)
    if classes is not None:
        # The objective sees only each Z_b's mean and covariance, and the penalty is lowered with
        # those held fixed. So it needs no weight, and is minimised once for all components.
        columns, dependence = penalty.hide_labels(for_labels, columns, classes)
    parameters = Samples(jnp.zeros_like(frame.means), jnp.stack([columns] * components))
    weights, zero = jax.nn.softmax(frame.logits), jnp.zeros((), jnp.int32)
    optimizer_state = fresh_state(optimizer, parameters)
    return SampleState(frame, weights, parameters, optimizer_state, dependence, zero, zero)


@pytree
class _Method:
    """What stays the same in every step."""

    target: Mixture
    em: EmTerm
    kind: str = static()
    optimizer: Optimizer = static()

    def loss(self, decoy: Mixture) -> Array:
        return full_loss(partial(kl_surrogate, kind=self.kind), self.em, self.target, decoy)


@jax.jit
def _step(method: _Method, state: SampleState) -> tuple[SampleState, Array]:
    as_mixture = partial(_as_mixture, state.frame, state.weights)
    decoy, pull_back = jax.vjp(as_mixture, state.parameters)
    of_rows = jax.value_and_grad(em_loss)(decoy, method.em.rows)
    of_target = jax.value_and_grad(kl_surrogate, 1)(method.target, decoy, kind=method.kind)
    value, slope = optax.tree.add_scale(of_target, method.em.weight, of_rows)
    # EM's new weights n_b/N, read off the slope so that the rows are passed over once.
    weights = jnp.maximum(-state.weights * of_rows[1].weights, _LEAST_WEIGHT)
    own = own_state(method.optimizer, state.parameters, state.optimizer_state)
    state = dataclasses.replace(state, optimizer_state=own, weights=weights / weights.sum())
    (gradient,) = pull_back(slope)
    changes = descend(
        method.optimizer, state, (value, gradient), lambda each: method.loss(as_mixture(each))
    )
    return dataclasses.replace(state, **changes), value


@jax.jit
def _train(key: Array, method: _Method, state: SampleState, rule: loop.StopRule) -> DecoyRun:
    recipe = loop.Recipe(Partial(_step, method), has_users_code=method.optimizer is not _OPTIMIZER)
    run = loop.train_until_certified(key, method.target, state, recipe, rule)
    run = loop.blame_objective(run, lambda: method.loss(method.target))
    shows_labels = run.converged & ~(state.label_dependence <= 1)
    stop = jnp.where(shows_labels, Stop.LABELS_SHOW.value, run.stop)
    return run._replace(converged=run.converged & ~shows_labels, stop=stop)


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
    target = require_mixture(target, "target")
    rows = checked_rows(data, target)
    if len(rows) < target.dim + 2:
        raise ValueError(f"`data` needs {target.dim + 2} rows for a covariance, not {len(rows)}.")
    count = require_count(target.components if components is None else components, "components")
    classes = None if labels is None else penalty.as_classes(labels, len(rows))
    target, rows = loop.without_gradient((target, rows))
    return _init(require_key(key), target, rows, classes, count, optimizer or _OPTIMIZER)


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
    require_choice(kind, "kind", _KINDS)
    em = checked_em_term(em_data, em_weight, target, "em_data")
    return _step(_Method(target, em, kind, optimizer or _OPTIMIZER), state)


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
    require_choice(kind, "kind", _KINDS)
    rows, name = (data, "data") if em_data is None else (em_data, "em_data")
    em = loop.without_gradient(checked_em_term(rows, em_weight, target, name))
    method = _Method(target, em, kind, optimizer or _OPTIMIZER)
    state = init_modified_em(key, target, data, components, labels=labels, optimizer=optimizer)
    return loop.run_within(partial(_train, require_key(key), method, state), tau, max_steps)
