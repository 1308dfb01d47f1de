"""Tables whose columns are stored with their types: NumPy's files, and Parquet."""

import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from splinterjax.cli.tables.table import Choices, Table, assign_roles, folded


def _require_numbers(array: np.ndarray, subject: str, mend: str = "") -> np.ndarray:
    """`array` as rows of numbers."""
    if array.dtype.kind not in "fiub":
        kind = "text" if array.dtype.kind in "OUS" else array.dtype
        raise ValueError(f"{subject} must hold real numbers, not {kind}.{mend}")
    if array.ndim not in (1, 2):
        raise ValueError(f"a table has rows and columns, but {subject} has shape {array.shape}.")
    return array[:, None] if array.ndim == 1 else array


def _from_matrix(array: np.ndarray, choices: Choices) -> Table:
    if fields := array.dtype.names:
        return _from_columns(list(fields), lambda place: array[fields[place]], choices)
    array = _require_numbers(array, "the array")
    names = [str(place) for place in range(array.shape[1])]
    roles = assign_roles(names, choices)
    used = roles.numeric
    # A slice leaves a mapped file on the disk.
    is_run = used and used[-1] - used[0] == len(used) - 1
    values = array[:, used[0] : used[-1] + 1] if is_run else array[:, used]
    labels, label_name = None, None
    if roles.label is not None:
        labels, label_name = array[:, roles.label], names[roles.label]
    texts = [array[:, place] for place in roles.texts]
    return Table(
        values, [names[place] for place in used], labels, label_name, texts, roles.notes, False
    )


def _from_columns(
    names: list[str],
    read: Callable[[int], np.ndarray],
    choices: Choices,
    row_names: Iterable[int] = (),
) -> Table:
    """Columns of one value for each row, or of one vector."""
    roles = assign_roles(names, choices, row_names)
    parts: list[np.ndarray] = []
    spread: list[str] = []
    for place in roles.numeric:
        name, column = names[place], read(place)
        parts.append(_require_numbers(column, f"column {name!r}", " Set it aside with --ignore."))
        if (bad := ~np.isfinite(parts[-1]).all(axis=1)).any():
            raise ValueError(f"row {bad.argmax() + 1} holds NaN or infinity in column {name!r}.")
        spread += [name] if column.ndim == 1 else [f"{name}[{i}]" for i in range(column.shape[1])]
    if not parts:
        raise ValueError("it has no columns of numbers left.")
    texts = [read(place) for place in roles.texts]
    labels, label_name = None, None
    if roles.label is not None:
        labels = np.array([folded(str(label)) for label in read(roles.label).tolist()])
        label_name = names[roles.label]
    if any(len(other) != len(parts[0]) for other in (*parts, *texts, labels) if other is not None):
        raise ValueError("its arrays differ in their numbers of rows.")
    values = parts[0] if len(parts) == 1 else np.hstack(parts)
    return Table(values, spread, labels, label_name, texts, roles.notes)


def read_npy(path: Path, choices: Choices) -> Table:
    """The file is mapped, not loaded, unless a middle column is set aside."""
    try:
        return _from_matrix(np.lib.format.open_memmap(path, mode="r"), choices)
    except EOFError as error:
        raise ValueError(f"it is not a whole .npy file ({error}).") from None


def read_npz(path: Path, choices: Choices) -> Table:
    """One array, or several named ones of which at most one is a matrix."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is not a whole .npz file ({error}).") from None
    names, columns = list(arrays), [np.atleast_1d(array) for array in arrays.values()]
    if len(columns) == 1:
        return _from_matrix(columns[0], choices)
    matrices = [names[c] for c in assign_roles(names, choices).numeric if columns[c].ndim > 1]
    if len(matrices) > 1:
        raise ValueError(f"it holds the tables {matrices}. Set all but one aside with --ignore.")
    return _from_columns(names, columns.__getitem__, choices)


def _from_arrow(column: Any, name: str) -> np.ndarray:
    import pyarrow as pa

    def require(bad: Any, problem: str) -> None:
        if (bad := np.asarray(bad)).any():
            raise ValueError(f"row {bad.argmax() + 1} holds {problem} in column {name!r}.")

    require(column.is_null(), "nothing")
    if pa.types.is_decimal(column.type) and column.type.scale:
        return column.cast(pa.float64()).to_numpy()
    if not isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return column.to_numpy()
    import pyarrow.compute as pc

    lengths = pc.list_value_length(column).to_numpy()
    require(lengths != lengths[:1], "a list of another length")
    # A null inside a list becomes NaN, and is refused with its row.
    return pc.list_flatten(column).to_numpy().reshape(len(column), lengths.max(initial=0))


def read_parquet(path: Path, choices: Choices) -> Table:
    """A column of lists gives as many columns as each list has numbers."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            table = file.read()
    except pa.ArrowException as error:
        raise ValueError(f"it is not a whole Parquet file ({error})") from None
    names = table.column_names
    index = [place for place, name in enumerate(names) if name.startswith("__index_level_")]
    return _from_columns(names, lambda c: _from_arrow(table[c], names[c]), choices, index)
