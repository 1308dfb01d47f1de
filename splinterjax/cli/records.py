"""`splinterjax records`: changing and exporting a table that is served."""

from pathlib import Path
from typing import Annotated, Any

import typer

from splinterjax.cli import tables
from splinterjax.cli.service import CollectionOption, StateOption, printing_the_log
from splinterjax.core.names import counted
from splinterjax.service.server.editing import StoredTable
from splinterjax.service.server.records import RecordFile, as_ids

records = typer.Typer(no_args_is_help=True)


def _file(kind: Any, help: str) -> Any:
    return kind(exists=True, dir_okay=False, metavar="FILE", help=help)


@records.command()
def add(
    state: StateOption,
    file: Annotated[Path | None, _file(typer.Argument, "A table like the one served.")] = None,
    items: Annotated[Path | None, _file(typer.Option, "Their items, one on each line.")] = None,
    collection: CollectionOption = "",
    label: tables.LabelOption = None,
    ignore: tables.IgnoreOption = None,
    header: tables.HeaderOption = None,
    decimal: tables.DecimalOption = None,
    skip: tables.SkipOption = 0,
    encoding: tables.EncodingOption = None,
) -> None:
    """Append records. One whose ID is in use replaces that record."""
    reading = label, tuple(ignore or ()), header, decimal, skip, encoding
    given = RecordFile(file, items, None, None, *reading)
    with printing_the_log(), tables.naming_flags():
        indices = StoredTable(state, collection).add(given)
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
    table = StoredTable(state, collection)
    if table.has_ids:
        count = table.remove(ids=which)
    elif others := [each for each in as_ids(which) if not each.isdecimal()]:
        raise ValueError(f"The table has no IDs, and {others[0]!r} is not an index.")
    else:
        count = table.remove(list(map(int, as_ids(which))))
    print(f"Removed {counted(count, 'record')}.")


@records.command()
def export(
    file: Annotated[
        Path, typer.Argument(dir_okay=False, metavar="FILE", help="A Parquet, CSV or TSV file.")
    ],
    state: StateOption,
    collection: CollectionOption = "",
) -> None:
    """Write the live records, with their IDs or indices and their texts."""
    print(f"Wrote {counted(StoredTable(state, collection).export(file), 'record')} to {file}.")
