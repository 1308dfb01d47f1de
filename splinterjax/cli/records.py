"""`splinterjax records`: reading records from files, and changing a table that is served."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import typer

from splinterjax.cli.items import read_lines
from splinterjax.cli.tables import (
    DecimalOption,
    HeaderOption,
    IgnoreOption,
    LabelOption,
    read_table,
)
from splinterjax.cli.tables.table import counted
from splinterjax.cli.token import StateOption
from splinterjax.service.server import journal
from splinterjax.service.server.state import State

CollectionOption = Annotated[
    str, typer.Option(metavar="NAME", help="One of the server's named collections.")
]

records = typer.Typer(no_args_is_help=True)


class Record(msgspec.Struct):
    """The item of a record that has an ID, as JSON."""

    id: str
    text: str


class Reading(NamedTuple):
    """The options that say how a table of records is read."""

    label: str | None
    ignore: Sequence[str] | None
    header: bool | None
    decimal: str | None
    id_column: str | None
    text_column: str | None


class Rows(NamedTuple):
    """Records as they were read: whichever of vectors, items and IDs there are."""

    vectors: np.ndarray | None
    items: list[bytes] | None
    ids: list[str] | None
    columns: list[str]


def _as_texts(column: np.ndarray) -> list[str]:
    return ["" if cell is None else str(cell) for cell in column.tolist()]


def read_records(path: Path | None, lines: Path | None, reading: Reading) -> Rows:
    """A table of records, whose texts are in one of its columns or in a file of `lines`."""
    if lines and reading.text_column:
        raise ValueError("The texts are in a column of the table, so --items is not needed.")
    texts = read_lines(lines) if lines else None
    vectors, ids, names = None, None, []
    if path is not None:
        *choices, id_column, text_column = reading
        wanted = [column for column in (id_column, text_column) if column]
        table = read_table(path, *choices, texts=wanted)  # type: ignore[arg-type]
        vectors, names = table.values, table.names
        texts = _as_texts(table.texts[-1]) if text_column else texts
        journal.require_one_each(records=len(vectors), items=None if texts is None else len(texts))
        if id_column:
            journal.require_ids(ids := _as_texts(table.texts[0]))
    if ids is not None:
        pairs = map(Record, ids, texts or [""] * len(ids))
        return Rows(vectors, list(map(msgspec.json.encode, pairs)), ids, names)
    return Rows(vectors, None if texts is None else [text.encode() for text in texts], None, names)


def _file(kind: Any, help: str) -> Any:
    return kind(exists=True, dir_okay=False, metavar="FILE", help=help)


@records.command()
def add(
    state: StateOption,
    file: Annotated[Path | None, _file(typer.Argument, "A table like the one served.")] = None,
    items: Annotated[Path | None, _file(typer.Option, "Their items, one on each line.")] = None,
    collection: CollectionOption = "",
    label: LabelOption = None,
    ignore: IgnoreOption = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
) -> None:
    """Append records. One whose ID is in use replaces that record."""
    ledger = State(state, create=False)
    form = journal.require_table(ledger, collection).form
    reading = Reading(label, ignore, header, decimal, form.id_column, form.text_column)
    vectors, texts, ids, names = read_records(file, items, reading)
    if vectors is not None and names != form.columns and sorted(names) == sorted(form.columns):
        vectors = vectors[:, [names.index(name) for name in form.columns]]
    indices = journal.add_records(ledger, collection, vectors, texts, ids)
    print(f"Added {counted(len(indices), 'record')}, from index {indices.start}.")


@records.command()
def remove(
    which: Annotated[
        list[str], typer.Argument(metavar="ID...", help="IDs, or indices if the table has none.")
    ],
    state: StateOption,
    collection: CollectionOption = "",
) -> None:
    """Remove records. Other records keep their indices."""
    journal.remove_records(State(state, create=False), collection, which)
    print(f"Removed {counted(len(set(which)), 'record')}.")
