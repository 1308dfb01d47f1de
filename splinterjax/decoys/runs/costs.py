"""What training costs: how much to do between checkpoints, and which jobs cannot fit."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from splinterjax.core.limits import memory_left, require_disk, require_memory
from splinterjax.core.names import counted
from splinterjax.core.numerics import ceil_div

# Multiplications that one device does between checkpoints: ten seconds' worth or so on a CPU.
_WORK = 5 * 10**10
_ACCELERATOR_SPEED = 64
_BATCH_BYTES = 2**25  # of decoys on each device
_MOST_IN_BATCH = 64
_USUAL_STEPS = 100
_COPIES = 24  # of a decoy, in its optimiser, its gradient and its certificate


def _speed() -> int:
    return 1 if jax.default_backend() == "cpu" else _ACCELERATOR_SPEED


class Size(NamedTuple):
    """The shape of a target, and its decoys' count of components if that is not twice its own."""

    components: int
    dim: int
    is_diagonal: bool
    decoy_components: int | None = None

    @property
    def _of_decoy(self) -> int:
        return self.decoy_components or 2 * self.components

    @property
    def _entries(self) -> int:
        return self.dim if self.is_diagonal else self.dim**2

    @property
    def decoy_bytes(self) -> int:
        """The size of one decoy."""
        itemsize = jax.dtypes.canonicalize_dtype(np.float64).itemsize
        return self._of_decoy * (self._entries + self.dim + 1) * itemsize

    @property
    def working_bytes(self) -> int:
        """The memory to train one decoy, whose divergence has tables over pairs of components."""
        return _COPIES * self.decoy_bytes + 64 * (self.components + self._of_decoy) ** 2

    def em_steps(self, rows: int) -> int:
        """How many steps of EM go between checkpoints."""
        per_row = self.components * (self._entries + 100)
        factoring = 0 if self.is_diagonal else self.dim
        return max(1, _speed() * _WORK // ((rows + factoring) * per_row))

    def decoy_steps(self) -> int:
        """How many steps of one decoy go between checkpoints."""
        factoring = 0 if self.is_diagonal else self.dim
        # A component meets the others, is factored, and has its share of the certificate's draws.
        per_entry = self.components + self._of_decoy + factoring + 300
        return max(1, _speed() * _WORK // (self._of_decoy * self._entries * per_entry))

    def batch(self) -> int:
        """How many decoys each device trains between checkpoints. 0 if one takes too long."""
        by_memory = ceil_div(_BATCH_BYTES, self.decoy_bytes)
        return min(self.decoy_steps() // _USUAL_STEPS, by_memory, _speed() * _MOST_IN_BATCH)


def working_limit() -> tuple[int, str]:
    """The memory that training can use."""
    device = jax.local_devices()[0]
    held = (device.memory_stats() or {}).get("bytes_limit")
    return (held, f"the {device.device_kind}") if held else memory_left()


def fits(size: Size) -> bool:
    """Whether a decoy could be trained for such a target."""
    return size.working_bytes <= working_limit()[0]


def require_working_memory(size: Size) -> None:
    """Refuse a target for which no decoy could be trained."""
    job = f"Training for {counted(size.components, 'component')} in {counted(size.dim, 'column')}"
    mend = "Use fewer components" + ("." if size.is_diagonal else ", or diagonal covariances.")
    require_memory(size.working_bytes, job, mend, working_limit())


def require_room(size: Size, decoys: int, folder: Path) -> None:
    """Refuse a job whose training or results could not fit."""
    require_working_memory(size)
    results = decoys * size.decoy_bytes
    require_memory(2 * results, f"Saving {counted(decoys, 'decoy')}", "Train fewer decoys.")
    require_disk(results, folder)
