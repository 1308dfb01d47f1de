"""A table's numbers as one matrix, with the labels and texts that go with its rows."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.core.names import counted, find_column, folded, listed
from splinterjax.tables.files.columns import Cells, opened, parse_text_columns
from splinterjax.tables.files.decoding import TableError, naming
from splinterjax.tables.files.sources import ARRAYS, read_arrays, suffix_of
from splinterjax.tables.files.spelling import (
    VECTOR,
    ArrowColumn,
    DecimalMark,
    is_text,
    parse_numbers,
)

_FAULTS_SHOWN = 16


@dataclasses.dataclass(frozen=True)
class NumberTable:
    """The numeric columns with their names, and the other columns that were asked for.

    Attributes:
        values: The numbers, of shape (rows, columns). A column of vectors gives several columns.
        names: The name of each column of `values`.
        labels: Each row's label, if asked for. Those of a named column are text in lower case.
        label_name: The name of the column of labels.
        texts: The columns that were asked for as texts, just as they are stored.
        notes: How the file was understood, and what was set aside.
        has_names: Whether the file names its columns. If not, `names` are positions.
    """

    values: np.ndarray
    names: list[str]
    labels: np.ndarray | None
    label_name: str | None
    texts: list[np.ndarray]
    notes: list[str]
    has_names: bool = True

    def summary(self) -> str:
        """One line that lets the user check the reading."""
        size = f"{counted(len(self.values), 'row')} of {counted(len(self.names), 'column')}"
        return "; ".join([f"{size} ({listed(self.names)})", *self.notes])


class _Request(NamedTuple):
    """The columns that the user named, which need not be numeric."""

    label: str | None
    ignore: Sequence[str]
    texts: Sequence[str]

    def find(
        self, names: list[str], has_row_names: bool = False
    ) -> tuple[list[str], str | None, list[str], list[str]]:
        """The names of the numeric columns, the label and the texts, and a note of the rest."""
        label = None if self.label is None else names[find_column(self.label, names)]
        texts = [names[find_column(column, names)] for column in self.texts]
        aside = {names[0]: "row names"} if has_row_names else {}
        aside |= {name: name for name in (names[find_column(c, names)] for c in self.ignore)}
        aside |= {name: f"{name} (text)" for name in texts}
        aside |= {} if label is None else {label: f"{label} (label)"}
        if not (numeric := [name for name in names if name not in aside]):
            raise ValueError("it has no columns of numbers left.")
        shown = listed([aside[name] for name in names if name in aside])
        return numeric, label, texts, [f"set aside {shown}"] if aside else []


def _from_matrix(matrix: np.ndarray, request: _Request) -> NumberTable:
    if not len(matrix):
        raise ValueError("it has no rows.")
    if matrix.dtype.kind not in "fiub":
        raise ValueError(f"the array must hold real numbers, not {matrix.dtype}.")
    names, label, texts, notes = request.find([str(place) for place in range(matrix.shape[1])])
    used = list(map(int, names))
    is_run = used[-1] - used[0] == len(used) - 1  # a slice leaves a mapped file on the disk
    values = matrix[:, used[0] : used[-1] + 1] if is_run else matrix[:, used]
    labels = None if label is None else matrix[:, int(label)]
    kept = [matrix[:, int(name)] for name in texts]
    return NumberTable(values, names, labels, label, kept, notes, has_names=False)


def _one_table(arrays: dict[str, np.ndarray], request: _Request) -> dict[str, np.ndarray]:
    """A .npz file may hold several tables of any lengths, if all but one are ignored."""
    used, label, texts, _ = request.find(list(arrays))
    if len(tables := [name for name in used if arrays[name].ndim > 1]) > 1:
        raise TableError(f"it holds several tables: {listed(tables)}.", "ignore")
    needed, blank = {*used, label, *texts}, np.zeros(len(arrays[used[0]]))
    return {name: array if name in needed else blank for name, array in arrays.items()}


def _holds_vectors(column: ArrowColumn) -> bool:
    if is_text(column):
        return bool(VECTOR.fullmatch(column[0].as_py() or ""))
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _stored_numbers(column: ArrowColumn) -> np.ndarray:
    """Numbers keep their stored type. Any other cell becomes NaN."""
    is_real = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if is_real or (column.type == pa.bool_() and not column.null_count):
        return column.to_numpy(zero_copy_only=False)
    return parse_numbers(column, booleans=True)


def _vectors(cells: Cells, name: str) -> np.ndarray:
    column = cells.columns[name]
    if is_text(column):
        entries = pc.ascii_trim(pc.replace_substring(column, ",", " "), "[] \t\r\n")
        column = pc.ascii_split_whitespace(entries)
    lengths = np.asarray(pc.list_value_length(column).fill_null(0))
    if (is_odd := (lengths != lengths[0]) | (lengths == 0)).any():
        found = cells.describe(name, is_odd.argmax())
        raise ValueError(f"{found}, where a list of {lengths[0] or 'some'} numbers belongs.")
    return _stored_numbers(pc.list_flatten(column)).reshape(len(lengths), -1)


def _require_finite(cells: Cells, parts: dict[str, np.ndarray]) -> None:
    """One error names every column that holds something else."""
    if faulty := [name for name, part in parts.items() if not np.isfinite(part).all()]:
        rows = (np.argwhere(~np.isfinite(parts[name]))[0, 0] for name in faulty)
        found = "; ".join(map(cells.describe, faulty[:_FAULTS_SHOWN], rows))
        if others := faulty[_FAULTS_SHOWN:]:
            found += f"; and likewise in {listed(others)}"
        raise TableError(f"{found}, where a finite number belongs.", "ignore", "label")


def _refuse_sums(cells: Cells, values: np.ndarray) -> None:
    """Spreadsheets often end with a row of sums, which would be a gross outlier."""
    above, last = values[:-1], values[-1]
    # A sum is at least as large as its terms, which is quick to rule out.
    if np.mean(last > above[-8:].max(axis=0, initial=0)) > 0.5:
        is_sum = np.isclose(above.sum(axis=0), last, rtol=1e-4) & ((above > 0).sum(axis=0) > 3)
        if np.mean(is_sum & (last > above.max(axis=0, initial=0))) > 0.5:
            raise ValueError(f"{cells.place(len(above))} totals the rows above it. Delete it.")


def _has_row_names(cells: Cells) -> bool:
    """pandas and R put them in a first column with no name. They never have fractions."""
    name, column = next(iter(cells.columns.items()), ("", None))
    if not (cells.layout and cells.layout.header_line and name in ("column_0", "Unnamed: 0")):
        return False
    is_unnamed = "column_0" not in cells.layout.names
    return is_unnamed and not pc.any(pc.match_substring_regex(column, r"\d[.,]\d*[1-9]")).as_py()


def _exact_cells(cells: Cells, name: str) -> np.ndarray:
    column = cells.columns[name].fill_null("") if cells.layout else cells.columns[name]
    if column.null_count:
        raise ValueError(f"{cells.describe(name, np.argmax(column.is_null()))}.")
    return column.to_numpy(zero_copy_only=False)


def _from_cells(cells: Cells, request: _Request, decimal: DecimalMark | None) -> NumberTable:
    has_names = cells.layout is None or cells.layout.header_line is not None
    if not has_names:
        cells = cells._replace(columns={str(c): x for c, x in enumerate(cells.columns.values())})
    columns = cells.columns
    used, label, texts, notes = request.find(list(columns), _has_row_names(cells))
    if not len(columns[used[0]]):
        raise ValueError("it has no rows.")
    found = {name: _vectors(cells, name) for name in used if _holds_vectors(columns[name])}
    spelled = [name for name in used if is_text(columns[name]) and name not in found]
    parsed, decimal = parse_text_columns(cells, spelled, decimal)
    found |= parsed
    parts = {x: found[x] if x in found else _stored_numbers(columns[x]) for x in used}
    _require_finite(cells, parts)
    values = np.column_stack(list(parts.values()))
    if cells.layout:
        _refuse_sums(cells, values)

    names, labels = [], None
    for name, part in parts.items():
        names += [name] if part.ndim == 1 else [f"{name}[{i}]" for i in range(part.shape[1])]
    if label is not None:
        given = list(map(str, _exact_cells(cells, label).tolist()))
        forms = {each: folded(each) for each in set(given)}
        labels = np.array([forms[each] for each in given])
    notes = [*cells.notes, *notes, *(["decimal commas"] if decimal == "comma" else [])]
    kept = [_exact_cells(cells, name) for name in texts]
    return NumberTable(values, names, labels, label, kept, notes, has_names)


def read_numbers(
    source: Any,
    *,
    label: str | None = None,
    ignore: Sequence[str] = (),
    texts: Sequence[str] = (),
    header: bool | None = None,
    decimal: DecimalMark | None = None,
    skip: int = 0,
    encoding: str | None = None,
) -> NumberTable:
    """Read a table in which every cell is a finite number, but for the columns that are named.

    True and false count as 1 and 0. A .npy file stays on the disk, unless a middle column is set
    aside. The rows decide how the file is read, so this is not private.

    Args:
        source: A path, a pandas or Polars frame, an Arrow table, a matrix or a dict of columns.
        label: The column of labels, by name or position.
        ignore: Columns to leave out.
        texts: Columns to return as they are stored, such as IDs.
        header: Whether a line names the columns. By default the first lines show it.
        decimal: The decimal mark, "point" or "comma". By default the cells show it.
        skip: How many lines to pass over. Titles that are plainly so are passed over anyway.
        encoding: That of text with no byte-order mark. The default is UTF-8, or else Windows-1252.

    Returns:
        The numbers as a matrix, with the columns' names and those that were set aside.

    Raises:
        TableError: If the file is damaged, can be read in two ways, or holds anything else where a
            number belongs. It names the line.

    >>> read_numbers({"x": [1.5, 2], "kind": ["u", "v"]}, label="kind").summary()
    '2 rows of 1 column (x); set aside kind (label)'
    """
    request = _Request(label, ignore, texts)
    with naming(source):
        if suffix_of(source) in ARRAYS:
            source = read_arrays(Path(source))
            source = _one_table(source, request) if isinstance(source, dict) else source
        if isinstance(source, np.ndarray) and source.ndim == 2:
            return _from_matrix(source, request)
        with opened(source, header, decimal, skip, encoding) as cells:
            return _from_cells(cells, request, decimal)
