"""`splinterjax audit budget`: how few queries give a table away."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from splinterjax.cli.plots import require_plot_path, save_plot
from splinterjax.cli.tables import (
    DecimalOption,
    EncodingOption,
    HeaderOption,
    IgnoreOption,
    LabelOption,
    SkipOption,
    TableFile,
    read_table,
)


def budget(
    file: TableFile,
    label: LabelOption = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    skip: SkipOption = 0,
    encoding: EncodingOption = None,
    mode: Annotated[
        Literal["labelled", "shuffled", "mixture"],
        typer.Option(help="A plain reply: all scores in order, all shuffled, or one at random."),
    ] = "labelled",
    noise: Annotated[
        float,
        typer.Option(
            help="Each score's noise deviation; for lattice splinters, per unit of query norm."
        ),
    ] = 0.0,
    cap: Annotated[float | None, typer.Option(help="The largest entry of a plain query.")] = None,
    grid: Annotated[float | None, typer.Option(help="Round records to multiples of this.")] = None,
    tolerance: Annotated[
        float, typer.Option(help="The relative error that counts as recovered.")
    ] = 0.01,
    max_queries: Annotated[int, typer.Option(help="Give up on an attempt here.")] = 1_000_000,
    seed: Annotated[int, typer.Option(help="Seed of the simulation.")] = 0,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Plot error against queries in this .png, .svg or .pdf."),
    ] = None,
) -> None:
    """Find query budgets that give your records away, by simulating a server in memory."""
    from splinterjax.audit import audit_budget

    require_plot_path(plot)
    records = read_table(file, label, ignore, header, decimal, skip, encoding).values
    with Console(stderr=True).status("Reading the records") as status:
        report = audit_budget(
            records,
            mode=mode,
            noise=noise,
            cap=cap,
            grid=grid,
            tolerance=tolerance,
            max_queries=max_queries,
            seed=seed,
            progress=lambda name: status.update(f"Trying {name}"),
        )
    print(report)
    if plot:
        save_plot(report.plot(), plot)
