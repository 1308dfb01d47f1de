"""`splinterjax score`: how well synthetic rows stand in for a table."""

from pathlib import Path
from typing import Annotated

import typer

from splinterjax.audit.tables import score_table
from splinterjax.cli.plots import require_plot_path, save_plot
from splinterjax.cli.tables import (
    DecimalOption,
    EncodingOption,
    HeaderOption,
    IgnoreOption,
    SkipOption,
    naming_flags,
)
from splinterjax.tables.files import read_columns


def score(
    real: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The real table.")],
    synthetic: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="The rows to judge, with a header.")
    ],
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A column to predict from the others.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw both side by side, as .png, .svg or .pdf."),
    ] = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    skip: SkipOption = 0,
    encoding: EncodingOption = None,
) -> None:
    """Compare synthetic rows with the real table. The report is not private.

    The options for reading apply to the real table.
    """
    require_plot_path(plot)
    with naming_flags():
        table = read_columns(
            real, ignore=ignore or (), header=header, decimal=decimal, skip=skip, encoding=encoding
        )
    report = score_table(table, read_columns(synthetic, header=True), label)
    print(report.to_json() if as_json else report)
    if plot:
        save_plot(report.plot(), plot)
