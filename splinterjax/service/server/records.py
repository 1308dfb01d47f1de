"""Records as their owner gives them, in memory or in files, with their items and IDs."""

import dataclasses
import hashlib
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from splinterjax.core.arrays import ArrayLike, as_real
from splinterjax.core.names import counted, folded, listed
from splinterjax.schemes.lookup.members import as_items
from splinterjax.servers.items import as_byte_strings
from splinterjax.service.catalogue import Labelled
from splinterjax.service.wire import log

PathLike = str | os.PathLike[str]

# Leading zeros make text, as in a postcode.
_WHOLE_NUMBER = re.compile(r"\+?(0|-?[1-9][0-9]*)(\.0*)?")


def as_id(value: Any) -> str:
    """The one spelling of an ID: 7, 7.0, "7.0" and " 7" are all "7". A missing one is empty."""
    if isinstance(value, float | np.floating):
        if np.isfinite(value) and abs(np.spacing(value)) > 1:
            raise ValueError(f"The ID {value} has lost digits as a float. Store IDs as integers.")
        value = None if np.isnan(value) else int(value) if value % 1 == 0 else value
    elif isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    is_missing = type(value).__name__ in ("NoneType", "NAType", "NaTType")  # pandas has its own.
    text = "" if is_missing else str(value).strip()
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def as_ids(values: Iterable[Any]) -> list[str]:
    """A collection of IDs, or a single one, in their one spelling."""
    is_single = isinstance(values, str | numbers.Number)
    return list(map(as_id, [values] if is_single else as_items(values, "ids")))


def require_one_each(**lengths: int | None) -> int:
    """The number of records, unless the things that there are differ in their `lengths`."""
    given = {name: length for name, length in lengths.items() if length is not None}
    if not given:
        raise ValueError("Give vectors, items or both.")
    if len(set(given.values())) > 1:
        found = " and ".join(f"{length:,} {name}" for name, length in given.items())
        raise ValueError(f"There are {found}. Each record needs its own, in the same order.")
    return max(given.values())


class Records:
    """Records for `serve` to hold, or to add to a table that it holds.

    Args:
        vectors: One record in each row, (records, dim). A data frame also gives its `columns`.
        items: A text or a byte string for each record, which clients can `retrieve`.
        ids: A text or a number for each record, by which it is later replaced or removed. Whole
            numbers match by value, and spaces around a text are dropped. With IDs, the items must
            be text, and `retrieve` gives JSON with "id" and "text".
        columns: A name for each column of `vectors`, by which later records are matched.

    Raises:
        ValueError: If the lengths differ, or an ID is missing or repeated.

    >>> sj.Records([[1, 0], [0, 1]], ["east", "north"], ids=[7.0, "007"]).ids
    ['7', '007']
    """

    def __init__(
        self,
        vectors: ArrayLike | None = None,
        items: Iterable[bytes | str] | None = None,
        ids: Iterable[str | int] | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        self.vectors = None if vectors is None else np.asarray(as_real(vectors, "vectors"))
        self.items = None if items is None else as_byte_strings(items)
        self.ids = None if ids is None else as_ids(ids)
        names = getattr(vectors, "column_names", getattr(vectors, "columns", ()))
        self.columns = list(map(str, names if columns is None else columns))
        if self.vectors is not None:
            dim = len(self.columns) or "dim"
            if self.vectors.ndim != 2 or dim not in ("dim", self.vectors.shape[1]):
                shape = self.vectors.shape
                raise ValueError(f"Records must have shape (records, {dim}), not {shape}.")
        given = {"records": self.vectors, "items": self.items, "IDs": self.ids}
        self.count = require_one_each(**{k: v if v is None else len(v) for k, v in given.items()})
        if self.ids and "" in self.ids:
            raise ValueError(f"Record {self.ids.index('')} has no ID.")
        if self.ids and len(set(self.ids)) < len(self.ids):
            repeated = Counter(self.ids).most_common(1)[0][0]
            raise ValueError(f"Several records have the ID {repeated!r}.")

    def __repr__(self) -> str:
        return f"Records({counted(self.count, 'record')})"


def served_items(records: Records) -> list[bytes] | None:
    """What clients retrieve: the items, or where there are IDs each ID and text as JSON."""
    if records.ids is None:
        return records.items
    try:
        texts = [item.decode() for item in records.items or [b""] * records.count]
    except UnicodeDecodeError:
        raise ValueError("The items of records that have IDs must be text.") from None
    return list(map(msgspec.json.encode, map(Labelled, records.ids, texts)))


def in_order_of(columns: Sequence[str], records: Records) -> np.ndarray | None:
    """The vectors, with their columns as a table has them. Only nameless ones go by position."""
    vectors, given = records.vectors, records.columns
    if vectors is None or given == list(columns):
        return vectors
    for spelling in (str, folded):
        wanted, places = list(map(spelling, columns)), {spelling(c): i for i, c in enumerate(given)}
        if len(places) == len(given) and sorted(places) == sorted(wanted):
            return vectors[:, [places[name] for name in wanted]]
    if any(list(names) == list(map(str, range(len(names)))) for names in (columns, given)):
        return vectors
    raise ValueError(
        f"The records have the columns {listed(given)}, and the table has {listed(columns)}. "
        "Columns are matched by name, so nothing was added."
    )


@dataclasses.dataclass(frozen=True)
class RecordFile:
    """Records in files. A server that has already built a table from them does not parse them.

    Attributes:
        path: A table with one record in each row. For `serve` it may also be a safetensors file,
            each matrix of which becomes a collection.
        items: A text file with one item on each line, in place of `text_column`.
        id_column: The column of IDs, by name or position.
        text_column: The column of texts that clients can `retrieve`.
        label: A column of labels, which is set aside.
        ignore: Other columns to set aside.
        header: Whether a line names the columns, where the file leaves that in doubt.
        decimal: "point" or "comma", where the file leaves that in doubt.
        skip: How many lines at the top of the table to pass over.
        encoding: The encoding of text files, where they leave that in doubt.
    """

    path: PathLike | None = None
    items: PathLike | None = None
    id_column: str | None = None
    text_column: str | None = None
    label: str | None = None
    ignore: Sequence[str] = ()
    header: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    skip: int = 0
    encoding: str | None = None

    def digest(self) -> bytes:
        """A digest of the files' contents, and of how they are read."""
        path, items, *reading = dataclasses.astuple(self)
        digest = hashlib.sha256(msgspec.json.encode(reading))
        for each in (path, items):
            if each is not None:
                if not Path(each).is_file():
                    raise ValueError(f"{each} must be an ordinary file that exists.")
                with open(each, "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            digest.update(b"\0")
        return digest.digest()

    def read(self) -> Records:
        """Read the files, and log how they were understood."""
        # `import splinterjax` does not load Arrow.
        from splinterjax.tables.files import read_lines, read_numbers

        if self.items and self.text_column:
            raise ValueError("The texts are in a column of the table, so `items` is not needed.")
        texts = read_lines(self.items, self.encoding) if self.items else None
        if texts is not None:
            log.info("Read %s: %s", self.items, counted(len(texts), "line"))
        if self.path is None:
            return Records(items=texts)
        table = read_numbers(
            Path(self.path),
            label=self.label,
            ignore=self.ignore,
            texts=[column for column in (self.id_column, self.text_column) if column],
            header=self.header,
            decimal=self.decimal,
            skip=self.skip,
            encoding=self.encoding,
        )
        log.info("Read %s: %s", self.path, table.summary())
        if self.text_column:
            texts = ["" if cell is None else str(cell) for cell in table.texts[-1].tolist()]
        ids = table.texts[0] if self.id_column else None
        return Records(table.values, texts, ids, table.names if table.has_names else None)
