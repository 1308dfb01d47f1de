"""`splinterjax train`: fit a target to a table, and train certified decoys for it."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from splinterjax.cli.run_folder import RunFolder
from splinterjax.cli.runtime import use_every_core
from splinterjax.cli.tables import LabelOption, TableFile, read_table
from splinterjax.core.integers import ceil_div
from splinterjax.decoys import fit_decoy, load, save
from splinterjax.decoys.certificate import require_tau
from splinterjax.kernels.devices import on_cpu
from splinterjax.stats.em import fit_mixture
from splinterjax.stats.mixture import Mixture

ComponentsOption = Annotated[int, typer.Option(min=1, help="Components of the target.")]
TauOption = Annotated[float, typer.Option(help="The total variation to certify.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seed of the training.")]

_EM_STEPS = 100
_LARGE_TABLE = 2**24  # cells; EM on more is checkpointed every ten steps
_BATCH_BYTES = 2**25  # of covariances on each device; training holds about ten times this


def _fit_target(
    key: jax.Array, rows: np.ndarray, components: int, folder: RunFolder, progress: Progress
) -> Mixture:
    task = progress.add_task("Fitting the target", total=_EM_STEPS)
    chunk = 10 if rows.size > _LARGE_TABLE else _EM_STEPS
    kept = list(folder.checkpoints("target"))
    mixture = Mixture(**jax.device_put(kept[-1])) if kept else None
    for done in range(chunk * len(kept), _EM_STEPS, chunk):
        progress.update(task, completed=done)
        fit = fit_mixture(key, rows, components, init=mixture, max_steps=chunk)
        mixture = fit.mixture
        if fit.converged:
            break
        folder.keep("target", done, vars(mixture))
    progress.remove_task(task)
    assert mixture is not None
    return mixture


@partial(jax.jit, static_argnames=("tau", "max_steps"))
def _train_batch(key: jax.Array, numbers: jax.Array, target: Mixture, **options: Any) -> dict:
    run = jax.vmap(lambda n: fit_decoy(jax.random.fold_in(key, n), target, **options))(numbers)
    results = {name: getattr(run, name) for name in ("converged", "tv_bound", "steps")}
    return results | vars(run.mixture)


def _train_decoys(
    key: jax.Array,
    target: Mixture,
    count: int,
    folder: RunFolder,
    progress: Progress,
    **options: Any,
) -> None:
    devices = jax.local_devices()[:count]
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("decoys",)), jax.P("decoys"))
    most = min(64 if on_cpu() else 4096, ceil_div(_BATCH_BYTES, 2 * target.covariances.nbytes))
    batches = ceil_div(count, most * len(devices))
    size = len(devices) * ceil_div(count, batches * len(devices))
    done = sum(len(part["steps"]) for part in folder.checkpoints("decoys"))
    task = progress.add_task("Training decoys", total=count, completed=done)
    for start in range(done, count, size):
        numbers = jax.device_put(np.arange(start, start + size, dtype=np.int32), sharding)
        results = jax.device_get(_train_batch(key, numbers, target, **options))
        folder.keep("decoys", start, {name: x[: count - start] for name, x in results.items()})
        progress.update(task, completed=min(start + size, count))


def train(
    file: TableFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The folder for the results.")
    ],
    decoys: Annotated[int, typer.Option(min=1, max=10**6, help="How many decoys to train.")] = 1,
    label: LabelOption = None,
    components: ComponentsOption = 8,
    tau: TauOption = 0.05,
    max_steps: Annotated[int, typer.Option(min=0, max=10**5, help="Steps for each decoy.")] = 500,
    seed: SeedOption = 0,
) -> None:
    """Fit a target to a table and train decoys. The same command resumes an interrupted run."""
    use_every_core()
    rows = read_table(file, label).values
    if components > len(rows):
        raise ValueError(f"{file} has {len(rows)} rows; give --components at most that.")
    limits = {"tau": require_tau(tau), "max_steps": max_steps}
    options = {"decoys": decoys, "label": label, "components": components, "seed": seed}
    folder = RunFolder(
        output, file, options | limits | {"x64": jax.config.values["jax_enable_x64"]}
    )
    target_key, decoy_key = jax.random.split(jax.random.key(seed))
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        if not folder.target.exists():
            save(folder.target, _fit_target(target_key, rows, components, folder, progress))
        if not folder.is_finished():
            _train_decoys(decoy_key, load(folder.target), decoys, folder, progress, **limits)
    report = folder.finish(decoys)

    certified, worst = sum(report["converged"]), np.max(np.array(report["tv_bound"], float))
    print(f"Target: {components} components for {len(rows):,} rows, in {folder.target}")
    print(f"Decoys: {certified:,} of {decoys:,} within {tau:g}, in {folder.decoys}")
    print(f"Certified total variation: at most {worst:.4f}")
    if certified < decoys:
        typer.echo(
            f"error: τ = {tau:g} was not reached; {folder.certificates} says by which decoys. "
            "Raise --tau or --max-steps, and give another folder.",
            err=True,
        )
        raise typer.Exit(1)
