"""`splinterjax compare`: `fit_decoy` beside the paper's method and the best CPU baselines."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from splinterjax.cli import tables
from splinterjax.cli.plots import require_plot_path, save_plot
from splinterjax.core.files import atomically
from splinterjax.decoys.runs.folder import file_digest
from splinterjax.published import compare as comparing


def compare(
    file: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, help="A table to fit, or else random targets."),
    ] = None,
    label: tables.LabelOption = None,
    ignore: tables.IgnoreOption = None,
    header: tables.HeaderOption = None,
    decimal: tables.DecimalOption = None,
    skip: tables.SkipOption = 0,
    encoding: tables.EncodingOption = None,
    dim: Annotated[
        int | None, typer.Option(help="Take this many columns: all of FILE's, or else 10.")
    ] = None,
    components: Annotated[int, typer.Option(help="The target's; a decoy has twice as many.")] = 8,
    objective: Annotated[
        Literal["coupled", "symmetric", "paper"] | None,
        typer.Option(help="Only the coupled bound, D_avg both ways, or the paper's surrogate."),
    ] = None,
    start: Annotated[
        Literal["warm", "cold"] | None,
        typer.Option(help="Only from the target's components, or only from its draws."),
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many targets and starts to try.")] = 3,
    tau: Annotated[float, typer.Option(help="The total variation to reach.")] = 0.05,
    seconds: Annotated[float, typer.Option(help="The limit on each run of a baseline.")] = 10.0,
    batch: Annotated[
        int | None, typer.Option(help="How many decoys train together: 64, or 1,024 on a GPU.")
    ] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write every run to this file.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Plot time against decoys in this .png, .svg or .pdf."),
    ] = None,
) -> None:
    """Time `fit_decoy` beside Powell, L-BFGS, closed-form updates and a jittered copy."""
    # Minutes of work must not end in an error that could have come first.
    require_plot_path(plot)
    if json and not json.parent.is_dir():
        raise ValueError(f"--json must name a file in an existing folder, not {json}.")

    def progress(run: comparing.Timing) -> None:
        reached = f"{run.certified} of {run.decoys} in {run.seconds:.3g} s"
        print(f"{run.problem}, seed {run.seed}: {run.method}: {reached}", file=sys.stderr)

    table = file and tables.read_table(file, label, ignore, header, decimal, skip, encoding)
    found = comparing.compare(
        table.values if table else None,
        dim=dim,
        components=components,
        objective=objective,
        start=start,
        seeds=seeds,
        tau=tau,
        seconds=seconds,
        batch=batch,
        progress=progress,
    )
    print(found)
    if file:
        found = dataclasses.replace(found, data=found.data | {"file_sha256": file_digest(file)})
    if json:
        with atomically(json) as partial:
            partial.write_text(found.to_json(), encoding="utf-8")
    if plot:
        save_plot(found.plot(), plot)
