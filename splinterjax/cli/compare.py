"""`splinterjax compare`: the paper's CPU method beside this library's."""

import dataclasses
import hashlib
import importlib
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from splinterjax.cli.plots import require_plot_path, save_plot
from splinterjax.cli.tables import (
    DecimalOption,
    HeaderOption,
    IgnoreOption,
    LabelOption,
    read_table,
)
from splinterjax.core.files import atomically


def compare(
    file: Annotated[
        Path | None,
        typer.Argument(
            exists=True,
            dir_okay=False,
            help="A table to fit targets to. Without one they are random.",
        ),
    ] = None,
    label: LabelOption = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    dim: Annotated[
        int | None, typer.Option(help="Take this many columns: all of FILE's, or else 10.")
    ] = None,
    components: Annotated[int, typer.Option(help="The target's; a decoy has twice as many.")] = 8,
    objective: Annotated[
        Literal["coupled", "symmetric", "paper"],
        typer.Option(help="The coupled bound, D_avg both ways, or the paper's modified EM."),
    ] = "coupled",
    seeds: Annotated[int, typer.Option(help="How many targets and starts to try.")] = 3,
    tau: Annotated[float, typer.Option(help="The total variation to reach.")] = 0.05,
    seconds: Annotated[float, typer.Option(help="The limit on each run of Powell.")] = 25.0,
    batch: Annotated[int, typer.Option(help="How many decoys train together.")] = 16,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write every run to this file.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Plot distance against time in this .png, .svg or .pdf."),
    ] = None,
) -> None:
    """Time the paper's CPU method and this library's, changing one thing at a time."""
    from splinterjax.published import compare as comparing

    # Minutes of work must not end in an error that could have come first.
    require_plot_path(plot)
    if plot:
        importlib.import_module("matplotlib")
    if json and not json.parent.is_dir():
        raise ValueError(f"--json must name a file in an existing folder, not {json}.")

    def progress(run: comparing.Run) -> None:
        reached = f"TV {run.distance:.3f} in {run.seconds:.3g} s"
        print(f"Seed {run.seed + 1} of {seeds}: {run.method}: {reached}", file=sys.stderr)

    found = comparing.compare(
        read_table(file, label, ignore, header, decimal).values if file else None,
        dim=dim,
        components=components,
        objective=objective,
        seeds=seeds,
        tau=tau,
        seconds=seconds,
        batch=batch,
        progress=progress,
    )
    print(found)
    if file:
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        found = dataclasses.replace(found, data=found.data | {"file_sha256": digest})
    if json:
        with atomically(json) as partial:
            partial.write_text(found.to_json(), encoding="utf-8")
    if plot:
        save_plot(found.plot(), plot)
