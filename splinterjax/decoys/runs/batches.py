"""Training the decoys that a run's folder lacks, with a checkpoint every few seconds."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from splinterjax.core.checks import require_choice, require_count
from splinterjax.core.numerics import ceil_div
from splinterjax.decoys.certificate import CHECK_EVERY, require_tau
from splinterjax.decoys.optimisers import Optimizer
from splinterjax.decoys.results import Stop
from splinterjax.decoys.runs.costs import Size, require_room
from splinterjax.decoys.runs.folder import RunFolder, locked, moments_of
from splinterjax.decoys.runs.hosts import gathered, on_first_host
from splinterjax.decoys.runs.progress import Progress, Report
from splinterjax.decoys.runs.trained import TrainedDecoys, causes_of_misses, certified
from splinterjax.decoys.schema import without_schema
from splinterjax.decoys.start import STARTS
from splinterjax.decoys.steps import DecoyState, Objective
from splinterjax.decoys.storage import Tensors, restore, to_tensors
from splinterjax.decoys.training import fit_decoy, init_decoy
from splinterjax.stats.mixture import Mixture, require_mixture


class DecoyOptions(NamedTuple):
    """How each decoy of a run is trained. The fields are `train_decoys`'s arguments."""

    tau: float = 0.05
    seed: int = 0
    max_steps: int = 500
    objective: Objective | None = None
    optimizer: Optimizer | None = None
    components: int | None = None
    start: str = "warm"

    def stored(self) -> dict[str, Any]:
        """What the folder remembers. Of a function it keeps only the name."""
        function: Any = getattr(self.objective, "func", self.objective)
        return {
            "tau": self.tau,
            "seed": self.seed,
            "max_steps": self.max_steps,
            "objective": function and getattr(function, "__name__", type(function).__name__),
            "optimizer": self.optimizer and "custom",
            "decoy_components": self.components,
            "start": None if self.start == "warm" else self.start,
        }


def _keys(seed: Array, numbers: Array) -> Array:
    """Decoy n depends only on the seed and n. The other half of the split fits a target."""
    return jax.vmap(partial(jax.random.fold_in, jax.random.split(jax.random.key(seed))[1]))(numbers)


@jax.jit(static_argnames=("components", "optimizer", "start"))
def _start_batch(numbers: Array, target: Mixture, seed: Array, **options: Any) -> DecoyState:
    return jax.vmap(lambda key: init_decoy(key, target, **options))(_keys(seed, numbers))


@jax.jit(static_argnames=("components", "optimizer", "start", "objective", "max_steps"))
def _train_batch(
    numbers: Array, states: DecoyState | None, target: Mixture, seed: Array, **options: Any
) -> tuple[dict[str, Array], DecoyState | None]:
    def train(key: Array, state: DecoyState | None) -> Any:
        return fit_decoy(key, target, state=state, **options)

    run = jax.vmap(train)(_keys(seed, numbers), states)
    results = {name: getattr(run, name) for name in ("converged", "tv_bound", "steps", "stop")}
    return results | moments_of(run.mixture), None if states is None else run.state


def _on_host(arrays: dict[str, Any]) -> Tensors:
    return {name: np.asarray(gathered(array)) for name, array in arrays.items()}


def _starting_states(
    folder: RunFolder, first: int, numbers: Array, target: Mixture, options: DecoyOptions
) -> DecoyState:
    """The batch's checkpoint, if it has one for as many devices as there now are."""
    kept = on_first_host(partial(folder.kept, "state", first))
    if kept and kept["steps"].size == len(numbers):
        states = restore(folder.path, "decoy state", kept)
        # Version 0.3 kept one decoy's state, with no batch axis.
        return states if states.steps.ndim else jax.tree.map(lambda leaf: leaf[None], states)
    chosen = {name: getattr(options, name) for name in ("seed", "components", "optimizer", "start")}
    return _start_batch(numbers, target, **chosen)


def _train_in_legs(
    folder: RunFolder,
    first: int,
    numbers: Array,
    target: Mixture,
    options: DecoyOptions,
    leg: int,
    report: Callable[[], object],
) -> Tensors:
    """Train decoys so large that their states need a checkpoint after every `leg` steps."""
    states: Any = _starting_states(folder, first, numbers, target, options)
    while True:
        left = options.max_steps - int(np.max(gathered(states.steps)))
        settings = options._replace(max_steps=min(leg, left))._asdict()
        states = jax.device_put(states, numbers.sharding)
        found, states = _train_batch(numbers, states, target, **settings)
        may_improve = np.isin(gathered(found["stop"]), (Stop.OUT_OF_STEPS, Stop.WRONG_OBJECTIVE))
        if left <= leg or not may_improve.any():
            return _on_host(found)
        on_first_host(partial(folder.keep, "state", first, _on_host(to_tensors(states)[1])))
        report()


def _devices(count: int, is_large: bool) -> list[Any]:
    """Those that share each batch. One large decoy already keeps a host's whole CPU busy."""
    devices = jax.devices()
    if is_large and jax.default_backend() == "cpu":
        hosts = [device.process_index for device in devices]
        devices = [devices[hosts.index(host)] for host in sorted(set(hosts))]
    return devices[:count] if jax.process_count() == 1 else devices


def fill_folder(
    folder: RunFolder, target: Mixture, count: int, options: DecoyOptions, progress: Report | None
) -> Tensors:
    """Train the decoys that a locked folder lacks, and return all its results."""
    size = Size(target.components, target.dim, target.is_diagonal, options.components)
    kind, target_arrays = to_tensors(without_schema(target))

    def claim() -> dict[str, Any]:
        if folder.finished_count() < count:
            require_room(size, count, folder.path)
        folder.claim_for_decoys(target, count, options.stored())
        return target_arrays | {"done": folder.trained(count)}

    # Every process takes the first one's target, so that all decoys are certified against it.
    arrays = on_first_host(claim)
    done = arrays.pop("done").copy()
    shared = jax.device_get(restore(folder.path, kind, arrays))

    def report() -> None:
        if progress:
            progress(Progress("Training decoys", int(done.sum()), count))

    def keep(first: int, results: Tensors) -> None:
        folder.keep("decoys", first, {name: x[: count - first] for name, x in results.items()})
        if not size.batch():
            folder.discard("state")

    devices = _devices(count, is_large=not size.batch())
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("decoys",)), jax.P("decoys"))
    batches = ceil_div(count, max(size.batch(), 1) * len(devices))
    length = len(devices) * ceil_div(count, batches * len(devices))
    leg = size.decoy_steps()
    leg -= leg % CHECK_EVERY if leg > CHECK_EVERY else 0
    report()
    for first in range(0, count, length):
        if done[first : first + length].all():
            continue
        wanted = np.arange(first, first + length, dtype=np.int32)
        numbers = jax.make_array_from_callback(wanted.shape, sharding, wanted.__getitem__)
        if size.batch():
            results = _on_host(_train_batch(numbers, None, shared, **options._asdict())[0])
        else:
            results = _train_in_legs(folder, first, numbers, shared, options, leg, report)
        on_first_host(partial(keep, first, results))
        done[first : first + length] = True
        report()
    return on_first_host(partial(folder.finish, count))


def train_decoys(
    folder: str | os.PathLike,
    target: Mixture,
    count: int,
    tau: float = 0.05,
    *,
    seed: int = 0,
    max_steps: int = 500,
    objective: Objective | None = None,
    optimizer: Optimizer | None = None,
    components: int | None = None,
    start: str = "warm",
    progress: Report | None = None,
) -> TrainedDecoys:
    """Train many certified decoys into a folder, on every device, with checkpoints.

    After any interruption, the same call goes on, and on the same devices it ends with the same
    decoys. A larger `count` adds to a finished folder. After `jax.distributed.initialize`, call it
    in every process. Only the first one reads and writes the folder.

    Args:
        folder: Where to keep the run. It is made if it does not exist.
        target: The mixture to imitate. One from `fit_target` also gives draws their columns.
        count: How many decoys the folder should hold.
        tau: The total variation to certify.
        seed: With its number, this decides each decoy.
        max_steps: The most steps for each decoy.
        objective: As in `fit_decoy`. The folder remembers only its name.
        optimizer: As in `fit_decoy`. The folder remembers only that one was given.
        components: Each decoy's count of components. By default it is twice the target's.
        start: "warm" or "cold", as in `fit_decoy`.
        progress: A function that is called with a `Progress` after each checkpoint.

    Returns:
        What `load_run` gives for the folder. If some decoys missed `tau`, a warning says why.

    Raises:
        ValueError: If the folder is in use or holds another run, if the job cannot fit in memory,
            or if no decoy is certified.

    >>> import tempfile
    >>> target = sj.random_mixture(jax.random.key(0), dim=3, components=4)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     run = sj.train_decoys(folder, target, 10)
    >>> run.decoys.means.shape, run.sample(jax.random.key(1), 100).shape
    ((10, 8, 3), (100, 3))
    """
    # The folder must hold the floats that JAX trains on, which for NumPy's may be narrower.
    target = jax.tree.map(jnp.asarray, require_mixture(target, "target"))
    require_choice(start, "start", STARTS)
    count, seed = require_count(count, "count"), require_count(seed, "seed", 0)
    if seed >= 2**31:
        raise ValueError(f"`seed` must be below 2**31, not {seed}.")
    components = None if components is None else require_count(components, "components")
    max_steps = require_count(max_steps, "max_steps", 0)
    tau = require_tau(tau)
    options = DecoyOptions(tau, seed, max_steps, objective, optimizer, components, start)
    with locked(folder) as opened:
        results = fill_folder(opened, target, count, options, progress)
    run = certified(target, results, opened)
    if missed := count - len(run.decoys.weights):
        message = f"{missed:,} of {count:,} decoys missed τ, and are left out."
        warnings.warn(f"{message} {causes_of_misses(results)}", stacklevel=2)
    return run
