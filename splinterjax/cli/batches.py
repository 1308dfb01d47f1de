"""Training the decoys that a run folder lacks, with a checkpoint every few seconds."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from splinterjax.cli.costs import Size
from splinterjax.cli.progress import progress
from splinterjax.cli.run_folder import RunFolder, moments_of
from splinterjax.core.integers import ceil_div
from splinterjax.decoys import DecoyRun, Stop, fit_decoy, init_decoy, load, save
from splinterjax.stats.mixture import Mixture


def size_of(target: Mixture) -> Size:
    """The shape that sets a target's costs."""
    return Size(target.components, target.dim, target.is_diagonal)


def _results(run: DecoyRun) -> dict[str, Any]:
    certificate = {"converged": run.converged, "tv_bound": run.tv_bound, "steps": run.steps}
    return certificate | moments_of(run.mixture) | {"stop": run.stop}


@partial(jax.jit, static_argnames=("tau", "max_steps", "objective"))
def _train_batch(key: jax.Array, numbers: jax.Array, target: Mixture, **options: Any) -> dict:
    run = jax.vmap(lambda n: fit_decoy(jax.random.fold_in(key, n), target, **options))(numbers)
    return _results(run)


def _in_batches(
    key: jax.Array, target: Mixture, missing: np.ndarray, **options: Any
) -> Iterator[tuple[int, dict]]:
    """Batches on every local device. They start at the same numbers in a resumed run."""
    count = len(missing)
    devices = jax.local_devices()[:count]
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("decoys",)), jax.P("decoys"))
    batches = ceil_div(count, size_of(target).batch() * len(devices))
    size = len(devices) * ceil_div(count, batches * len(devices))
    for start in range(0, count, size):
        if missing[start : start + size].any():
            numbers = jax.device_put(np.arange(start, start + size, dtype=np.int32), sharding)
            results = jax.device_get(_train_batch(key, numbers, target, **options))
            yield start, {name: values[: count - start] for name, values in results.items()}


def _one_by_one(
    key: jax.Array,
    target: Mixture,
    missing: np.ndarray,
    folder: RunFolder,
    tick: Callable[[], None],
    max_steps: int,
    **options: Any,
) -> Iterator[tuple[int, dict]]:
    """Decoys so large that each needs checkpoints of its own state."""
    leg = size_of(target).decoy_steps()
    leg -= leg % 10 if leg > 10 else 0  # the certificate is checked every ten steps anyway
    for number in np.flatnonzero(missing).tolist():
        own, kept = jax.random.fold_in(key, number), folder.checkpoint("state", number)
        state = None
        with contextlib.suppress(ValueError, FileNotFoundError):
            state = load(kept)
        state = state or init_decoy(own, target)
        while True:
            steps = min(leg, max_steps - int(state.steps))
            run = fit_decoy(own, target, state=state, max_steps=steps, **options)
            if run.stop != Stop.OUT_OF_STEPS or run.steps >= max_steps:
                break
            save(kept, state := run.state)
            tick()
        yield number, {name: np.asarray(value)[None] for name, value in _results(run).items()}
        kept.unlink(missing_ok=True)


def train_decoys(key: jax.Array, target: Mixture, folder: RunFolder, **options: Any) -> set[Stop]:
    """Returns the ways in which they stopped. Decoy n depends only on `key`, n and the options."""
    done, stops = folder.trained(), set[Stop]()
    with progress("Training decoys", folder.count, int(done.sum())) as report:

        def tick() -> None:
            report(int(done.sum()))

        if size_of(target).batch():
            parts = _in_batches(key, target, ~done, **options)
        else:
            parts = _one_by_one(key, target, ~done, folder, tick, **options)
        for start, results in parts:
            stops.update(map(Stop, results.pop("stop").tolist()))
            folder.keep("decoys", start, results)
            done[start : start + len(results["steps"])] = True
            tick()
    return stops
