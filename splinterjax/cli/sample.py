"""`splinterjax sample`: write synthetic rows from a run's decoys, or from a saved table decoy."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import pyarrow as pa
import typer

from splinterjax.core.files import atomically
from splinterjax.core.names import counted
from splinterjax.decoys.runs import load_run
from splinterjax.storage import load
from splinterjax.tables.decoy import TableDecoy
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


def _from_file(path: Path, key: jax.Array, rows: int | None, output: Path) -> tuple[int, int]:
    """Write a table decoy's rows, and return their shape."""
    check_writable(output)
    if not isinstance(decoy := load(path), TableDecoy):
        raise ValueError(
            f"{path} holds a {type(decoy).__name__}. Give a file from `publish --save`, or the "
            "whole folder of a `train`."
        )
    write_table(output, decoy.batches(key, rows))
    return rows or decoy.rows, len(decoy.columns)


def _from_folder(
    path: Path, key: jax.Array, rows: int | None, output: Path, whole: list[str]
) -> tuple[int, int]:
    """Write the rows of a run's certified decoys, and return their shape."""
    if not (is_npy := output.suffix.lower() == ".npy"):
        check_writable(output)
    if rows is None:
        raise ValueError("Say with -n how many rows to draw from a folder.")
    run = load_run(path)
    has_labels = bool(run.schema and run.schema.classes)
    if has_labels and is_npy:
        raise ValueError("A .npy file has no place for labels. Write .csv or .parquet.")
    names = [column.name for column in run.schema.columns] if run.schema else []
    blocks = run.sample_blocks(key, rows, whole=("all" in whole and "all" not in names) or whole)
    if is_npy:
        _write_npy(output, blocks, rows)
    else:
        write_table(output, blocks)
    if not run.schema or run.schema.epsilon is None:
        print(
            f"warning: {path} records no private fit, so these draws can show rows of its table. "
            "Do not publish them. For rows to publish, use `publish`, or `train --epsilon`.",
            file=sys.stderr,
        )
    return rows, run.target.dim + has_labels


def sample(
    decoy: Annotated[
        Path,
        typer.Argument(
            exists=True, help="A file from `publish --save`, or a folder that `train` finished."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", dir_okay=False, help="A .csv, .tsv, .parquet or .npy file."),
    ],
    rows: Annotated[
        int | None,
        typer.Option(
            "--rows", "-n", min=1, help="How many rows to draw. A file gives its table's count."
        ),
    ] = None,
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
    """Write synthetic rows, drawn from trained decoys, under the table's column names."""
    words: Any = np.random.SeedSequence(seed).generate_state(2)
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    if decoy.is_dir():
        count, width = _from_folder(decoy, key, rows, output, whole or [])
    elif whole:
        raise ValueError("--whole is for a folder. A saved decoy knows its columns' decimals.")
    else:
        count, width = _from_file(decoy, key, rows, output)
    print(f"Wrote {counted(count, 'row')} of {counted(width, 'column')} to {output}")
