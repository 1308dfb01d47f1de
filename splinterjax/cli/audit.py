"""`splinterjax audit`: what each party can recover of a table, and from how few queries."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from splinterjax.cli import tables
from splinterjax.cli.plots import require_plot_path, save_plot

audit = typer.Typer(no_args_is_help=True)
_Seed = Annotated[int, typer.Option(help="Seed of the simulation.")]


@audit.command()
def leaks(
    file: tables.TableFile,
    label: tables.LabelOption = None,
    ignore: tables.IgnoreOption = None,
    header: tables.HeaderOption = None,
    decimal: tables.DecimalOption = None,
    skip: tables.SkipOption = 0,
    encoding: tables.EncodingOption = None,
    image: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="HEIGHT WIDTH", help="Each row is a grey picture of this size."),
    ] = None,
    seed: _Seed = 0,
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(file_okay=False, metavar="DIR", help="Save pictures in this folder."),
    ] = None,
) -> None:
    """Measure what a server and a client can recover of your table, simulated in memory."""
    from splinterjax.audit.leaks import audit_leaks

    table = tables.read_table(file, label, ignore, header, decimal, skip, encoding)
    if plot:
        plot.mkdir(parents=True, exist_ok=True)
    with Console(stderr=True).status("Preparing the table") as status:
        report = audit_leaks(
            table.values, table.labels, image_shape=image, seed=seed, progress=status.update
        )
    print(report.to_json() if json else report)
    if plot:
        for name, figure in report.plots().items():
            save_plot(figure, plot / f"leaks-{name}.png")


@audit.command()
def budget(
    file: tables.TableFile,
    label: tables.LabelOption = None,
    ignore: tables.IgnoreOption = None,
    header: tables.HeaderOption = None,
    decimal: tables.DecimalOption = None,
    skip: tables.SkipOption = 0,
    encoding: tables.EncodingOption = None,
    mode: Annotated[
        Literal["labelled", "shuffled", "mixture"],
        typer.Option(help="A plain reply: all scores in order, all shuffled, or one at random."),
    ] = "labelled",
    noise: Annotated[
        float,
        typer.Option(help="The noise's deviation; for lattice splinters, per unit of query norm."),
    ] = 0.0,
    cap: Annotated[float | None, typer.Option(help="The largest entry of a plain query.")] = None,
    grid: Annotated[float | None, typer.Option(help="Round records to multiples of this.")] = None,
    tolerance: Annotated[
        float, typer.Option(help="The relative error that counts as recovered.")
    ] = 0.01,
    max_queries: Annotated[int, typer.Option(help="Give up on an attempt here.")] = 1_000_000,
    seed: _Seed = 0,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Plot error against queries in this .png, .svg or .pdf."),
    ] = None,
) -> None:
    """Find query budgets that give your records away, by simulating a server in memory."""
    from splinterjax.audit import audit_budget

    require_plot_path(plot)
    records = tables.read_table(file, label, ignore, header, decimal, skip, encoding).values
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
