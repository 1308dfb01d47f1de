"""`splinterjax sample`: write synthetic rows from a run's certified decoys."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import pyarrow as pa
import typer

from splinterjax.core.files import atomically
from splinterjax.core.names import counted
from splinterjax.decoys.runs import load_run
from splinterjax.tables.files import check_writable, write_table


def _write_npy(path: Path, blocks: Iterator[pa.Table], rows: int) -> None:
    with atomically(path) as partial, partial.open("wb") as file:
        for block in blocks:
            matrix = np.asarray(block)
            matrix = np.ascontiguousarray(matrix, np.result_type(matrix, np.float32))
            if not file.tell():
                header = np.lib.format.header_data_from_array_1_0(matrix)
                header |= {"shape": (rows, block.num_columns), "fortran_order": False}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(matrix.tobytes())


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
    if not (is_npy := output.suffix.lower() == ".npy"):
        check_writable(output)
    words = np.random.SeedSequence(seed).generate_state(2)
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    run = load_run(folder)
    schema = run.schema
    if schema and schema.classes and is_npy:
        raise ValueError("A .npy file has no place for labels. Write .csv or .parquet.")
    names = [column.name for column in schema.columns] if schema else []
    is_all = "all" in (whole or ()) and "all" not in names
    blocks = run.sample_blocks(key, rows, whole=is_all or whole or ())
    if is_npy:
        _write_npy(output, blocks, rows)
    else:
        write_table(output, blocks)
    width = run.target.dim + bool(schema and schema.classes)
    print(f"Wrote {counted(rows, 'row')} of {counted(width, 'column')} to {output}")
    if not schema or schema.epsilon is None:
        print(
            f"warning: {folder} records no private fit, so these draws can show rows of its table. "
            "Do not publish them. For rows to publish, use `publish`, or `train --epsilon`.",
            file=sys.stderr,
        )
