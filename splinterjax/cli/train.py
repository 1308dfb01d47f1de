"""`splinterjax train`: fit a target to a table, and train certified decoys for it."""

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
import typer

from splinterjax.cli import realism
from splinterjax.cli.batches import size_of, train_decoys
from splinterjax.cli.classes import class_numbers, read_classes
from splinterjax.cli.costs import require_room
from splinterjax.cli.draws import draw_rows
from splinterjax.cli.plots import require_plot_path
from splinterjax.cli.private import Privacy, fit_private_target, privacy_options
from splinterjax.cli.run_folder import RunFolder, file_digest
from splinterjax.cli.runtime import use_every_core
from splinterjax.cli.schema import label_name, observed_columns
from splinterjax.cli.tables import (
    DecimalOption,
    HeaderOption,
    IgnoreOption,
    LabelOption,
    Table,
    TableFile,
    read_table,
)
from splinterjax.cli.tables.table import counted
from splinterjax.cli.targets import Fitter
from splinterjax.decoys import Stop, load
from splinterjax.decoys.certificate import require_tau
from splinterjax.decoys.runs import Schema, load_run
from splinterjax.stats import divergences
from splinterjax.stats.mixture import Mixture

TauOption = Annotated[float, typer.Option(help="The total variation to certify.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seed of the training.")]
Objective = Literal["kl_symmetric", "kl_coupled", "kl_upper", "kl_average", "kl_surrogate"]


def _private(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Differential privacy")


def _component_count(text: str) -> int | None:
    if text.lower() == "auto":
        return None
    if not text.isdecimal() or not int(text):
        raise ValueError(f"--components must be a count of 1 or more, or auto, not {text!r}.")
    return int(text)


@contextlib.contextmanager
def _naming_columns(table: Table) -> Iterator[None]:
    """The library knows a column only by its position among those that were not set aside."""
    try:
        yield
    except ValueError as error:
        if not (found := re.match(r"Column (\d+) of `data`(.*)", str(error))):
            raise
        cause = found[2].replace("turn on jax_enable_x64", "set JAX_ENABLE_X64=1")
        raise ValueError(f"Column {table.names[int(found[1])]!r}{cause} Or --ignore it.") from None


def _fit_plain_target(
    table: Table, fitter: Fitter, components: int | None, classes: list[str] | None, seed: int
) -> tuple[Mixture, Schema]:
    rows, schema = table.values, Schema(observed_columns(table))
    if components and components > len(rows):
        raise ValueError(f"The table has {len(rows):,} rows; give --components at most that.")
    offered = np.ones(len(rows), bool)
    offered[realism.held_out(len(rows), seed)] = False
    if classes is None or table.labels is None:
        fit, others = fitter.fit(rows, offered, components), ""
    else:
        labels, others = class_numbers(table.labels, classes), " or of a rare or unlisted class"
        fit, owners = fitter.fit_classes(rows, offered, components, labels)
        schema.label, schema.classes = label_name(table), [classes[owner] for owner in owners]
    held = f", and held out {np.sum(~offered):,} to test the draws" if not offered.all() else ""
    print(
        f"Fitted {counted(fit.used.sum(), 'row')}. Left out "
        f"{counted(offered.sum() - fit.used.sum(), 'row')} that draws could show{others}{held}"
    )
    return fit.mixture, schema


def _compare(table: Table, folder: RunFolder, seed: int, report: bool, plot: Path | None) -> None:
    """Set draws beside the held-out rows. A small table has none, and is only plotted."""
    run, held = load_run(folder.path), realism.held_out(len(table.values), seed)
    real = np.asarray(table.values[held] if len(held) else table.values, float)
    assert run.schema
    draws = np.vstack([rows for rows, _ in draw_rows(run, run.schema, len(real), seed)])
    if report and len(held):
        print(realism.classifier_report(real, draws, seed))
    if plot:
        realism.plot_side_by_side(real, draws, table.names, plot)


def train(
    file: TableFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The folder for the results.")
    ],
    decoys: Annotated[int, typer.Option(min=1, max=10**6, help="How many decoys to train.")] = 1,
    components: Annotated[
        str, typer.Option(metavar="COUNT|auto", help="Of the target, or of each of its classes.")
    ] = "8",
    covariance: Annotated[
        Literal["full", "diag", "tied", "spherical"],
        typer.Option(help="The form of the target's covariances. diag suits wide tables."),
    ] = "full",
    classes: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="Fit each label listed here, so that draws get labels.",
        ),
    ] = None,
    tau: TauOption = 0.05,
    max_steps: Annotated[int, typer.Option(min=0, max=10**5, help="Steps for each decoy.")] = 500,
    objective: Annotated[
        Objective | None, typer.Option(help="What a decoy minimises, in place of the default.")
    ] = None,
    seed: SeedOption = 0,
    report: Annotated[
        bool | None,
        typer.Option(
            "--report/--no-report", help="Test draws against held-out rows (the default)."
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Draw rows beside draws, in this .png, .svg or .pdf."),
    ] = None,
    epsilon: Annotated[float | None, _private("Fit the target with this ε.")] = None,
    delta: Annotated[float | None, _private("The δ beside ε; 1e-6 unless given.")] = None,
    bounds: Annotated[
        tuple[str, str] | None,
        _private("Clip to these public bounds: numbers, or lists such as 0,-5,0.", "LOW HIGH"),
    ] = None,
    norm: Annotated[float | None, _private("Or clip each row to this public length.")] = None,
    label: LabelOption = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
) -> None:
    """Fit a target to a table and train decoys. The same command resumes an interrupted run."""
    use_every_core()
    require_tau(tau)
    require_plot_path(plot)
    if plot:
        importlib.import_module("matplotlib")  # fail now if it is missing
    count = _component_count(components)
    reading_rows = {"--components auto": count is None, "--report": report, "--plot": plot}
    privacy = privacy_options(epsilon, delta, bounds, norm, reading_rows)
    if classes and label is None:
        raise ValueError("--classes lists the labels in a column. Name that column with --label.")
    class_names = read_classes(classes) if classes else None
    options = {
        # A checksum of the table would tell it from its neighbours.
        "data_sha256": None if privacy else file_digest(file),
        **(privacy._asdict() if privacy else dict.fromkeys(Privacy._fields)),
        **{"label": label, "ignore": ignore or None, "header": header, "decimal": decimal},
        **{"components": count or "auto", "classes": class_names, "seed": seed},
        "covariance": None if covariance == "full" else covariance,
        **{"tau": tau, "max_steps": max_steps, "objective": objective},
        "x64": jax.config.values["jax_enable_x64"],
    }
    table = functools.cache(lambda: read_table(file, label, ignore, header, decimal))

    with RunFolder(output, decoys, options) as folder:
        target_key, decoy_key = jax.random.split(jax.random.key(seed))
        if folder.target.exists():
            unread = f" {file} is not read, and no more ε is spent." if privacy else ""
            print(f"Going on from the target in {output}.{unread}", file=sys.stderr)
        else:
            fitter, total = Fitter(target_key, folder, covariance), len(class_names or [None])
            require_room(fitter.size((count or 1) * total, len(table().names)), decoys, output)
            with _naming_columns(table()):
                if privacy and count:
                    fitted = fit_private_target(table(), privacy, count, covariance, class_names)
                    print(f"Fitted privately, with ε = {epsilon:g} and δ = {privacy.delta:g}")
                else:
                    fitted = _fit_plain_target(table(), fitter, count, class_names, seed)
            folder.save_target(*fitted)
        target, was_finished = load(folder.target), folder.finished_count() == decoys
        stops: set[Stop] = set()
        if not was_finished:
            require_room(size_of(target), decoys, output)
            function = objective and getattr(divergences, objective)
            stops = train_decoys(
                decoy_key, target, folder, tau=tau, max_steps=max_steps, objective=function
            )
        certificates = folder.finish()

    certified, worst = sum(certificates.converged), np.max(np.array(certificates.tv_bound, float))
    print(f"Target: {counted(target.components, 'component')}, in {folder.target}")
    print(f"Decoys: {certified:,} of {decoys:,} within {tau:g}, in {folder.decoys}")
    print(f"Certified total variation: at most {worst:.4f}", flush=True)
    report = not (was_finished or privacy) if report is None else report
    if certified and folder.schema and (report or plot):
        _compare(table(), folder, seed, report, plot)
    if certified < decoys:
        causes = "".join(f"{stop.cause} " for stop in sorted(stops - {Stop.CERTIFIED}))
        typer.echo(
            f"error: τ = {tau:g} was not reached; {folder.certificates} says by which decoys. "
            f"{causes}To try other options on this target, delete {folder.decoys}.",
            err=True,
        )
        raise typer.Exit(1)
