"""`splinterjax publish`: turn a table into synthetic rows, with differential privacy."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from splinterjax.cli.progress import showing_progress
from splinterjax.cli.tables import (
    DecimalOption,
    EncodingOption,
    HeaderOption,
    IgnoreOption,
    SkipOption,
    TableFile,
    read_private_table,
)
from splinterjax.core.names import counted
from splinterjax.keys import secret_key
from splinterjax.storage import save as save_decoy
from splinterjax.tables.files import check_writable, write_table
from splinterjax.tables.stages import fit_cells


def _declared(path: Path | None) -> Any:
    try:
        return json.loads(path.read_bytes()) if path else None
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def _check_outputs(inputs: list[Path | None], output: Path, save: Path | None) -> None:
    """A fit spends privacy, so whatever could stop its results being written is found first."""
    check_writable(output)
    if save and (save.is_dir() or not save.parent.is_dir()):
        raise ValueError(f"Cannot write {save}: --save takes a file in a folder that exists.")
    paths = [path.resolve() for path in (*inputs, output, save) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("Each file must have a name of its own, or one would be overwritten.")


def publish(
    file: TableFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The rows to write: .csv, .tsv or .parquet.")
    ],
    epsilon: Annotated[float, typer.Option(help="A smaller one hides each row better.")] = 1.0,
    delta: Annotated[float, typer.Option(help="The chance that the guarantee fails.")] = 1e-6,
    columns: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            metavar="FILE.json",
            help="What is public about the columns, such as "
            '{"age": {"bounds": [0, 120], "whole": true}}.',
        ),
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option("--rows", "-n", min=0, help="By default, about as many as the table has."),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="DECOY", help="Also save the decoy, for `sample`.")
    ] = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    skip: SkipOption = 0,
    encoding: EncodingOption = None,
) -> None:
    """Write synthetic rows that look like a table's, and that may be published.

    Only the columns' names, and what --columns declares, are taken to be public. Each run spends
    epsilon again. To draw more rows at no cost, give --save and then use `sample`.
    """
    _check_outputs([file, columns], output, save)
    declared = _declared(columns)
    cells = read_private_table(file, ignore, header, decimal, skip, encoding).cells
    with showing_progress() as progress:
        decoy = fit_cells(secret_key(), cells, epsilon, delta, declared, decimal, progress)
    print(decoy)
    if not any(column.value_bins for column in decoy.columns):
        mend = " If the only name is a title, give --skip." if cells.num_columns == 1 else ""
        raise ValueError(f"Nothing was written, since every column came out empty.{mend}")
    if save:
        save_decoy(save, decoy)
    count = decoy.rows if rows is None else rows
    write_table(output, decoy.batches(secret_key(), count))
    print(f"Wrote {counted(count, 'row')} to {output}.", file=sys.stderr)
