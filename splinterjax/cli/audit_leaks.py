"""`splinterjax audit leaks`: what each party can recover of a table, under every scheme."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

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


def leaks(
    file: TableFile,
    label: LabelOption = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    skip: SkipOption = 0,
    encoding: EncodingOption = None,
    image: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="HEIGHT WIDTH", help="Each row is a grey picture of this size."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Seed of the simulation.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(file_okay=False, metavar="DIR", help="Save pictures in this folder."),
    ] = None,
) -> None:
    """Measure what a server and a client can recover of your table, simulated in memory."""
    from splinterjax.audit.leaks import audit_leaks

    table = read_table(file, label, ignore, header, decimal, skip, encoding)
    if plot:
        plot.mkdir(parents=True, exist_ok=True)
    with Console(stderr=True).status("Preparing the table") as status:
        report = audit_leaks(
            table.values, table.labels, image_shape=image, seed=seed, progress=status.update
        )
    print(report.to_json() if json else report)
    if plot:
        for name, figure in report.plots().items():
            figure.savefig(plot / f"leaks-{name}.png")
