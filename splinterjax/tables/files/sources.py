"""Opening each kind of source: as columns if it stores their types, and otherwise as text."""

import contextlib
import csv
import io
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.core.limits import require_memory
from splinterjax.tables.files.decoding import TableError, read_utf8
from splinterjax.tables.files.delimited import Delimited
from splinterjax.tables.files.spelling import ArrowColumn, DecimalMark, cell_text, objects_as_text

_WORKBOOKS = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
ARRAYS = ".npy", ".npz"
_TICKS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def suffix_of(source: Any) -> str | None:
    """A path's suffix in lower case, or None for a table in memory."""
    return Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else None


def is_stored(source: Any) -> bool:
    """Whether `read_stored` opens it. Otherwise it is a text file or a workbook."""
    return suffix_of(source) in (None, ".parquet", ".pq", *ARRAYS)


def unique_names(names: Iterable[Any]) -> list[str]:
    """An unnamed third column becomes "column_2", and a second "x" becomes "x.1"."""
    given = [str(name) if str(name).strip() else f"column_{c}" for c, name in enumerate(names)]
    reserved, taken, copies = set(given), [], dict.fromkeys(given, 0)
    for name in given:
        while copies[name] and f"{name}.{copies[name]}" in reserved:
            copies[name] += 1
        taken.append(f"{name}.{copies[name]}" if copies[name] else name)
        copies[name] += 1
    return taken


def _plain(column: ArrowColumn, decimal: DecimalMark) -> ArrowColumn:
    """The column as strings, numbers, booleans, dates, times, or something nested."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        # Arrow cannot look up a dictionary of Polars' string views.
        values = pa.string() if pa.types.is_string_view(kind.value_type) else kind.value_type
        return _plain(column.cast(pa.dictionary(pa.int64(), values)).cast(values), decimal)
    if pa.types.is_duration(kind):
        return pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), _TICKS[kind.unit])
    if pa.types.is_decimal(kind):
        return column.cast(pa.string()).cast(pa.float64()) if kind.scale else column.cast("string")
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            return objects_as_text(column.cast(pa.large_binary()).to_pylist(), decimal)
        return column.cast(pa.string())
    if pa.types.is_primitive(kind) or pa.types.is_nested(kind):
        return column
    return objects_as_text(column.to_pylist(), decimal)


def _to_arrow(values: Any, decimal: DecimalMark) -> ArrowColumn:
    """One column. Python's objects have no type in common, so each becomes text by itself."""
    if isinstance(values, ArrowColumn):
        return _plain(values, decimal)
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"A column must be a sequence of cells, not {type(values).__name__}.")
    dtype: Any = getattr(values, "dtype", np.dtype(object))
    if isinstance(values, np.ndarray) and values.ndim > 1:
        if values.ndim > 2 or not values.shape[1]:
            raise ValueError(f"a table has rows and columns, but one has shape {values.shape}.")
        entries = _to_arrow(values.ravel(), decimal)
        return pa.FixedSizeListArray.from_arrays(entries, values.shape[1])
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf" and dtype.itemsize <= 8:
        return pa.array(np.asanyarray(values, dtype.newbyteorder("=")))
    if hasattr(values, "to_arrow") and not dtype.is_object():
        return _plain(values.to_arrow(), decimal)  # Polars
    if getattr(dtype, "kind", "") in tuple("biufMm") or getattr(dtype, "storage", "") == "pyarrow":
        # Arrow lacks a few types, such as sparse columns and NumPy's months.
        with contextlib.suppress(pa.ArrowTypeError, pa.ArrowNotImplementedError):
            return _plain(pa.array(values), decimal)
    return objects_as_text(values.tolist() if hasattr(values, "tolist") else values, decimal)


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """The matrix of a .npy or .npz file, or its named arrays. A .npy file is mapped, not loaded."""
    if path.suffix.lower() == ".npy":
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    else:
        with zipfile.ZipFile(path) as members:
            size = sum(member.file_size for member in members.infolist())
        require_memory(2 * size, "unpacking it", "Save it as .npy.")
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {name: np.atleast_1d(array) for name, array in archive.items()}
        if len(arrays) != 1:
            return arrays
        (array,) = arrays.values()
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    if array.ndim not in (1, 2):
        raise ValueError(f"a table has rows and columns, but the array has shape {array.shape}.")
    return array[:, None] if array.ndim == 1 else array


def _read_parquet(path: Path) -> pa.Table:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            parts = (group.column(c) for group in groups for c in range(group.num_columns))
            size = sum(max(part.total_uncompressed_size, 4 * part.num_values) for part in parts)
            require_memory(3 * size, "unpacking it", "Save it as .npy, or in several files.")
            table = file.read()
    except pa.ArrowException as error:
        raise ValueError(f"it is not a whole Parquet file ({error})") from None
    return table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])


def read_stored(source: Any, decimal: DecimalMark) -> dict[str, ArrowColumn]:
    """The columns of a frame, an Arrow table, a mapping, a matrix, or a file of one of those."""
    if suffix := suffix_of(source):
        source = read_arrays(Path(source)) if suffix in ARRAYS else _read_parquet(Path(source))
    if isinstance(source, np.ndarray) and source.ndim == 2:
        require_memory(2 * source.nbytes, "parting it into columns", "Use fewer rows.")
        pairs = [("", column) for column in source.T]
    elif hasattr(source, "items"):  # a mapping, or pandas
        pairs = list(source.items())
        if not isinstance(source, Mapping):
            levels = [(c, name) for c, name in enumerate(source.index.names) if name is not None]
            pairs = [(name, source.index.get_level_values(c)) for c, name in levels] + pairs
    elif hasattr(source, "get_columns"):  # Polars
        pairs = [(column.name, column) for column in source.get_columns()]
    elif hasattr(source, "__arrow_c_stream__"):
        table = source if isinstance(source, pa.Table) else pa.table(source)
        pairs = list(zip(table.column_names, table.columns, strict=True))
    else:
        raise TypeError(
            "A table must be a path, a pandas or Polars frame, an Arrow table, a matrix or a dict "
            f"of columns, not {type(source).__name__}."
        )
    columns = [_to_arrow(values, decimal) for _, values in pairs]
    if len(set(map(len, columns))) > 1:
        raise ValueError("its columns differ in their numbers of rows.")
    return dict(zip(unique_names(name for name, _ in pairs), columns, strict=True))


def _read_sheet(path: Path, decimal: DecimalMark) -> tuple[Delimited, str, int]:
    """The first visible sheet that holds anything, as text; its name; and the count of sheets."""
    import python_calamine as calamine

    require_memory(40 * path.stat().st_size, "unpacking it", "Save it as CSV or Parquet.")
    try:
        with calamine.load_workbook(path) as book:
            visible = calamine.SheetVisibleEnum.Visible
            names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            sheet = next((sheet for sheet in sheets if sheet.height), None)
            if sheet is None:
                raise ValueError("its sheets are empty.")
            rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except calamine.CalamineError as error:
        raise ValueError(f"it is not a workbook that can be opened ({error}).") from None
    writer = csv.writer(text := io.StringIO())
    for row in rows:
        cells = [c.value if isinstance(c, calamine.CellError) else c for c in row]
        writer.writerow([] if row == [""] else [cell_text(cell, decimal) for cell in cells])
    return Delimited(text.getvalue().encode(), ",", len(rows[0])), sheet.name, len(names)


@contextlib.contextmanager
def opened_text(
    path: Path, encoding: str | None, decimal: DecimalMark, private: bool = False
) -> Iterator[tuple[Delimited, list[str]]]:
    """A text file or workbook, and notes on it. Errors in its use name one of several sheets."""
    if suffix_of(path) not in _WORKBOOKS:
        data, encoding = read_utf8(path, encoding, private)
        yield Delimited(data), [] if encoding == "utf-8" else [f"decoded as {encoding}"]
        return
    text, name, sheets = _read_sheet(path, decimal)
    note = f"sheet {name!r}" + (f" of {sheets}" if sheets > 1 else "")
    try:
        yield text, [note]
    except ValueError as error:
        where = f" This is {note}; only the first is read." if sheets > 1 else ""
        raise TableError(f"{error}{where}", *getattr(error, "options", ())) from None
