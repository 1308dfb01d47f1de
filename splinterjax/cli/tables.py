"""Reading a table of numbers from .npy, Parquet or delimited text."""

import glob
import re
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import duckdb
import numpy as np
import typer

from splinterjax.core.arrays import as_real

TableFile = Annotated[
    Path,
    typer.Argument(exists=True, dir_okay=False, help="A table: .npy, Parquet or delimited text."),
]
LabelOption = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN", help="A column to set aside, by name or position (0 first, -1 last)."
    ),
]

# Left to itself DuckDB drops "#DIV/0!" rows as comments, and every row above a longer one.
_EVERY_LINE_AS_TEXT: dict[str, Any] = {
    "header": False,
    "all_varchar": True,
    "comment": "",
    "null_padding": True,
    "strict_mode": False,
    "parallel": False,
    "sample_size": -1,
    "hive_partitioning": False,
}

# A missing number or a spreadsheet's error marks a row as data, to be refused, and not as a header.
_MISSING = re.compile(r"(?i)[-+]?(nan|inf|infinity)|#?n/?a|null|none|\?|#.+[!?]")
_PANDAS_INDEX = "__index_level_0__"


class Table(NamedTuple):
    """The numeric columns, and the label column if one was set aside."""

    values: np.ndarray
    labels: np.ndarray | None


def read_table(path: Path, label: str | None = None) -> Table:
    """Read `path`. A .npy file is mapped, not loaded, unless `label` is a middle column."""
    try:
        table = (_read_npy if path.suffix.lower() == ".npy" else _read_columns)(path, label)
    except (duckdb.Error, EOFError, ValueError, TypeError) as error:
        # DuckDB follows the cause with a list of its own options, which do not apply here.
        cause = re.split(r"\n\s*(?:Possible|The search space)", str(error))[0]
        raise ValueError(f"Cannot read {path}: {' '.join(cause.split())}") from None
    if 0 in table.values.shape:
        raise ValueError(f"{path} holds no rows of numbers.")
    return table


def _label_position(label: str, names: list[str]) -> int:
    folded = [name.strip().casefold() for name in names]
    if label.strip().casefold() in folded:
        return folded.index(label.strip().casefold())
    if re.fullmatch(r"-?\d+", label) and -len(names) <= int(label) < len(names):
        return int(label) % len(names)
    raise ValueError(f"no column {label!r} for --label; its columns are {', '.join(names)}.")


def _read_npy(path: Path, label: str | None) -> Table:
    values: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    as_real(values, "the array")
    if values.ndim not in (1, 2):
        raise ValueError(f"a table has rows and columns, but this array has shape {values.shape}.")
    values = values[:, None] if values.ndim == 1 else values
    if label is None:
        return Table(values, None)
    position = _label_position(label, [str(index) for index in range(values.shape[1])])
    before, after = values[:, :position], values[:, position + 1 :]
    rest = (
        np.hstack([before, after])
        if before.size and after.size
        else max(before, after, key=np.size)
    )
    return Table(rest, values[:, position])


def _read_columns(path: Path, label: str | None) -> Table:
    sql, pattern = duckdb.connect(), glob.escape(str(path.resolve()))
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    if is_parquet:
        sql.read_parquet(pattern, hive_partitioning=False).to_table("cells")
    else:
        text = sql.read_csv(pattern, **_EVERY_LINE_AS_TEXT)
        text.select("nullif(trim(columns(*)), '')").to_table("cells")
    cells = sql.table("cells")
    numbers = _fetch(cells.select("coalesce(try_cast(columns(*) as double), 'nan')"))
    filled = _fetch(cells.select("columns(*) is not null"))

    def row_text(row: int) -> tuple[Any, ...]:
        return cells.limit(1, offset=int(row)).fetchall()[0]

    titles: Sequence[Any] = cells.columns
    rows = np.arange(len(numbers))
    if not is_parquet:
        header, start = _find_header(cells, numbers, filled)
        titles = () if header is None else row_text(header)
        # Spreadsheets save empty rows and columns as bare separators.
        rows = start + np.flatnonzero(filled[start:].any(axis=1))
        if header is None:
            _refuse_numbered_columns(row_text(start), numbers[rows])
    named = {index: title for index, title in enumerate(titles) if title}
    columns = [c for c in range(filled.shape[1]) if c in named or filled[rows, c].any()]
    labels = None
    if label is not None and rows.size:
        position = columns.pop(_label_position(label, [named.get(c, str(c)) for c in columns]))
        cell = f"coalesce(lower(nfc_normalize(#{position + 1}::varchar)), '')"
        labels = _fetch(cells.select(cell))[rows, 0].astype(str)
    has_row_names = titles and not titles[0] and not _has_fractions(numbers[rows, 0])
    columns = [c for c in columns if (c or not has_row_names) and named.get(c) != _PANDAS_INDEX]
    values = numbers[rows][:, columns]
    if not np.isfinite(values).all():
        row, column = divmod(int(np.isfinite(values).argmin()), len(columns))
        name = named.get(columns[column], columns[column])
        found = row_text(rows[row])[columns[column]]
        raise ValueError(
            f"column {name!r} is not numeric: data row {row + 1} holds "
            f"{'nothing' if found is None else reprlib.repr(found)}. "
            "Set the column aside with --label, or give it finite numbers with a decimal point, "
            "separated by commas, semicolons or tabs."
        )
    return Table(values, labels)


def _fetch(relation: duckdb.DuckDBPyRelation) -> np.ndarray:
    return np.column_stack([np.asarray(column) for column in relation.fetchnumpy().values()])


def _refuse_numbered_columns(first_row: tuple[Any, ...], numbers: np.ndarray) -> None:
    """pandas heads unnamed columns 0, 1, 2..., which as a record would shift every position."""
    counted = [cell for cell in first_row if cell and cell.isdigit()]
    is_count = len(counted) > 2 and counted == [str(number) for number in range(len(counted))]
    if is_count and len(counted) == np.isfinite(numbers[0]).sum() and _has_fractions(numbers):
        raise ValueError(
            "its first row counts 0, 1, 2..., and may be a header or data. "
            "Delete that row if it is a header, and otherwise write its 0 as 0.0."
        )


def _has_fractions(numbers: np.ndarray) -> bool:
    return bool((numbers > np.floor(numbers)).any())


def _find_header(
    cells: duckdb.DuckDBPyRelation, numbers: np.ndarray, filled: np.ndarray
) -> tuple[int | None, int]:
    """The header's row, if any, and the first row of data. Titles come before both."""
    counts = np.isfinite(numbers).sum(axis=1)
    if not counts.any():
        raise ValueError("it holds no rows of numbers separated by commas, semicolons or tabs.")
    half = np.median(counts[counts > 0]) / 2
    for row, texts in enumerate(cells.limit(int(np.argmax(counts > half))).fetchall()):
        counts[row] += sum(bool(text and _MISSING.fullmatch(text)) for text in texts)
    start = int(np.argmax(counts > half))
    widths = filled[:start].sum(axis=1)
    # A header names every column, or all but an index. A row of units may follow it.
    headers = np.flatnonzero(widths >= max(widths.max(initial=1), filled[start].sum() - 1))
    if not headers.size:
        return None, start
    return int(headers[0]), int(headers[-1]) + 1
