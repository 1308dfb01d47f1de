"""What training returns: the decoy with its certificate, its history, and why it stopped."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from splinterjax.core.pytrees import pytree, static
from splinterjax.stats.mixture import Mixture


class Stop(enum.IntEnum):
    """Why a run ended. `Stop(int(run.stop)).cause` says it in a sentence.

    Attributes:
        CERTIFIED: The decoy is within τ of the target.
        OUT_OF_STEPS: `max_steps` came first.
        DIVERGED: Steps kept ending in NaN or in a far higher objective.
        TOO_FEW_COMPONENTS: A decoy that is smaller than its target stopped improving.
        MALFORMED: The target or the start is not a valid mixture.
        LABELS_SHOW: In the modified EM, the samples still depend on the labels.
        WRONG_OBJECTIVE: Training found a lower objective than the target itself has.
    """

    CERTIFIED = 0
    OUT_OF_STEPS = 1
    DIVERGED = 2
    TOO_FEW_COMPONENTS = 3
    MALFORMED = 4
    LABELS_SHOW = 5
    WRONG_OBJECTIVE = 6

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
            "This objective is not least at the target: the decoy already scores lower than the "
            "target does, so more steps will not help. Use the default objective, or add the EM "
            "loss on many draws of the target.",
        )[self]


def unmeasured(dtype: Any) -> Any:
    """What an empty slot of a history holds. NaN would stop a healthy run under `debug_nans`."""
    return jnp.finfo(dtype).min


@jax.jit(static_argnums=1)
def _with_nan(slots: Array, count: int) -> Array:
    used = slots[..., :count]
    return jnp.where(used == unmeasured(used.dtype), jnp.nan, used)


@pytree
class History:
    """What was measured at each step of one call. Read it through `objective` and `tv`.

    Attributes:
        objective_slots: The storage behind `objective`. It has spare slots, so that calls with
            nearby values of `max_steps` share one compiled program.
        tv_slots: The storage behind `tv`.
        max_steps: The length of `objective` and `tv`.
    """

    objective_slots: Array
    tv_slots: Array
    max_steps: int = static(default=0)

    def __repr__(self) -> str:
        return f"History(max_steps={self.max_steps})"

    @property
    def objective(self) -> Array:
        """The objective before each step, of shape (..., max_steps), and NaN after the last."""
        with jax.debug_nans(False):
            return _with_nan(self.objective_slots, self.max_steps)

    @property
    def tv(self) -> Array:
        """The estimated total variation after every tenth step and the last, and otherwise NaN."""
        with jax.debug_nans(False):
            return _with_nan(self.tv_slots, self.max_steps)


class DecoyRun(NamedTuple):
    """A trained decoy with its certificate. Under `vmap`, every field gains the batch's axes.

    Attributes:
        mixture: The decoy. It is diagonal if the target is.
        tv_bound: An upper bound on its total variation from the target.
        converged: Whether that bound is at most τ.
        steps: The steps taken, including those of earlier calls that led to `state`.
        state: What is needed to take more steps.
        history: The objective and the estimated distance at each step of this call.
        stop: Why the run ended, as the number of a `Stop`.
    """

    mixture: Mixture
    tv_bound: Array
    converged: Array
    steps: Array
    state: Any
    history: History
    stop: Array
