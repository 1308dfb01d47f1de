"""`splinterjax sample`: write synthetic rows from the certified decoys in a run folder."""

import codecs
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import typer

from splinterjax.cli.draws import draw_rows
from splinterjax.cli.tables.table import counted, find_column
from splinterjax.core.files import atomically
from splinterjax.decoys.runs import Column, Schema, load_run

Blocks = Iterable[tuple[np.ndarray, np.ndarray | None]]
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe leads."""
    is_formula = re.match(r"\s*[-+=@]|[\t\r]", text) and not re.fullmatch(r"[-+]?[\d.]+", text)
    return f"'{text}" if is_formula else text


def _names(schema: Schema) -> list[str]:
    return [column.name for column in schema.columns] + ([schema.label] if schema.label else [])


def _tables(blocks: Blocks, schema: Schema) -> Iterator[pa.Table]:
    for rows, labels in blocks:
        pairs = zip(np.ascontiguousarray(rows.T), schema.columns, strict=True)
        arrays = [values.astype(np.int64) if column.whole else values for values, column in pairs]
        yield pa.table(arrays + ([] if labels is None else [labels]), names=_names(schema))


def _write_table(path: Path, suffix: str, blocks: Blocks, schema: Schema) -> None:
    import pyarrow.csv
    import pyarrow.parquet

    tables = _tables(blocks, schema)
    first = next(tables)
    with path.open("wb") as file:
        if suffix in _SEPARATORS:
            # Excel takes a file for UTF-8 only if it starts with this mark.
            if not "".join([*first.column_names, *(schema.classes or ())]).isascii():
                file.write(codecs.BOM_UTF8)
            options = pyarrow.csv.WriteOptions(delimiter=_SEPARATORS[suffix])
            writer = pyarrow.csv.CSVWriter(file, first.schema, write_options=options)
        else:
            writer = pyarrow.parquet.ParquetWriter(file, first.schema)
        with writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)


def _write_npy(path: Path, blocks: Blocks, count: int) -> None:
    with path.open("wb") as file:
        for rows, _ in blocks:
            if not file.tell():
                header = np.lib.format.header_data_from_array_1_0(rows)
                header |= {"shape": (count, rows.shape[1]), "fortran_order": False}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(rows.tobytes())


def sample(
    folder: Annotated[
        Path, typer.Argument(exists=True, file_okay=False, help="A folder that `train` finished.")
    ],
    rows: Annotated[int, typer.Option("--rows", "-n", min=1, help="How many rows to draw.")],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", dir_okay=False, help="A .csv, .tsv, .parquet or .npy file."),
    ],
    whole: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Round this column too, or `all` of them. Can be repeated."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Draw the same rows each time.", show_default=False)
    ] = None,
) -> None:
    """Write synthetic rows, drawn from certified decoys, under the table's column names."""
    if (suffix := output.suffix.lower()) not in (*_SEPARATORS, ".parquet", ".npy"):
        raise ValueError("--output must end in .csv, .tsv, .parquet or .npy.")
    run = load_run(folder)
    if (schema := run.schema) is None:
        print(
            f"warning: {folder} is from splinterjax 0.2, whose targets may hold single rows of "
            "the table. Train again before you publish its draws.",
            file=sys.stderr,
        )
        schema = Schema([Column(f"column_{place}") for place in range(run.target.dim)])
    if schema.classes and suffix == ".npy":
        raise ValueError("A .npy file has no place for labels. Write .csv or .parquet.")
    names = [column.name for column in schema.columns]
    for wanted in whole or ():
        is_all = wanted == "all" and wanted not in names
        try:
            places = range(len(names)) if is_all else [find_column(wanted, names)]
        except ValueError as error:
            raise ValueError(f"Cannot apply --whole to {folder}: {error}") from None
        for place in places:
            schema.columns[place].whole = True
    if suffix in _SEPARATORS:
        for column in schema.columns:
            column.name = _as_text(column.name)
        if schema.label and schema.classes:
            schema.label, *schema.classes = map(_as_text, [schema.label, *schema.classes])

    blocks = draw_rows(run, schema, rows, seed)
    with atomically(output) as partial:
        if suffix == ".npy":
            _write_npy(partial, blocks, rows)
        else:
            _write_table(partial, suffix, blocks, schema)
    print(f"Wrote {counted(rows, 'row')} of {counted(len(_names(schema)), 'column')} to {output}")
