"""What the state's SQLite file says of each served table, and of the changes that its file lacks.

A change notes only which indices were given out and which were removed. The records themselves are
in `blocks`, so one that is removed leaves nothing here.
"""

import secrets
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from splinterjax.service.server.blocks import Blocks, Rows
from splinterjax.service.server.state import State

# With an eighth of an item's length, this bounds its padding, its tag and its stored length.
_ITEM_OVERHEAD = 40


class Options(msgspec.Struct, frozen=True):
    """How a table is prepared: the options of `Database.from_records`, and of its items."""

    metric: str = "dot"
    public: bool = False
    gradients: bool = False
    noise: float = 0.0
    passes: int | None = None
    public_items: bool = False


class Form(msgspec.Struct, frozen=True):
    """What a table holds, and from which columns of a file, so that more can be added alike.

    `public` is what its server was told. `obstacle` says why it cannot be changed, if it cannot.
    Where `lacks_norms`, its first records are known only as unit vectors. A table of format 2 has
    no `options` until it is upgraded, and then has the `first_count` that it was built with.
    """

    dim: int | None
    has_items: bool
    public: bool
    obstacle: str | None = None
    columns: list[str] = []
    id_column: str | None = None
    text_column: str | None = None
    options: Options | None = None
    block_length: int = 1
    lacks_norms: bool = False
    first_count: int | None = None


class TableRow(NamedTuple):
    """A served table. `lineage` names its file, and is new each time that it is prepared anew.

    `source` is a digest of its first records. `count` indices have been given out, and `room` more
    bytes of items fit. `version` counts the changes, of which the file holds the first `saved`.
    `encoding` is the database's, as a message, against which new records are checked.
    """

    id: int
    name: str
    lineage: str
    source: bytes
    form: Form
    count: int  # type: ignore[assignment]
    room: int
    version: int
    saved: int
    encoding: bytes | None
    is_served: bool

    def path(self, state: State) -> Path:
        """The file of its prepared form."""
        return state.folder / "tables" / f"{self.lineage}.safetensors"

    def blocks(self, sql: sqlite3.Connection) -> Blocks:
        """Its live records."""
        return Blocks(sql, self.id, self.form.block_length, bool(self.form.id_column))


class Batch(NamedTuple):
    """Changes that are applied as one. They lead to `version`, which has `count` indices."""

    version: int
    count: int  # type: ignore[assignment]
    removed: np.ndarray


def find_table(state: State, name: str) -> TableRow | None:
    """The table of a collection, if the state has one."""
    for row in state.read("SELECT * FROM tables WHERE name = ?", name):
        return TableRow(*row)._replace(form=msgspec.json.decode(row[4], type=Form))
    return None


def table_names(state: State) -> list[str]:
    """The collections whose tables the state holds. The unnamed one is the empty text."""
    return [name for (name,) in state.read("SELECT name FROM tables ORDER BY id")]


def require_table(state: State, name: str) -> TableRow:
    """The table of a collection, or an error that lists those that there are."""
    if (row := find_table(state, name)) is None:
        names = ", ".join(
            repr(each) if each else "one without a name" for each in table_names(state)
        )
        wanted = f"table named {name!r}" if name else "table without a name"
        raise ValueError(f"{state.folder} has served no {wanted}. It has: {names or 'none'}.")
    return row


def new_lineage() -> str:
    """A name for one preparation of a table."""
    return secrets.token_hex(16)


def room_for(items: Iterable[bytes | None] | None) -> int:
    """The most bytes that items take in a table."""
    return sum(len(item or b"") * 9 // 8 + _ITEM_OVERHEAD for item in items or ())


def update_table(sql: sqlite3.Connection, table: TableRow, **values: object) -> TableRow:
    """Set some columns of a table's row."""
    stored = [msgspec.json.encode(v) if isinstance(v, Form) else v for v in values.values()]
    columns = ", ".join(f"{name} = ?" for name in values)
    sql.execute(f"UPDATE tables SET {columns} WHERE id = ?", [*stored, table.id])
    return table._replace(**values)  # type: ignore[arg-type]


def replace_table(state: State, table: TableRow, rows: Rows | None) -> TableRow:
    """Record a newly built table with its `rows`, in place of any other of its name."""
    with state.transaction() as sql:
        if old := find_table(state, table.name):
            for each in ("ids", "blocks", "changes", "old_changes"):
                sql.execute(f"DELETE FROM {each} WHERE owner = ?", [old.id])
            sql.execute("DELETE FROM tables WHERE id = ?", [old.id])
        values = table._replace(form=msgspec.json.encode(table.form))[1:]  # type: ignore[arg-type]
        made = sql.execute(f"INSERT INTO tables VALUES (NULL{', ?' * len(values)})", values)
        table = table._replace(id=made.lastrowid or 0)
        if rows is not None:
            table.blocks(sql).append(rows)
    state.empty_log()
    return table


def latest_version(state: State, table: TableRow) -> int:
    """How many changes have been made."""
    return state.read("SELECT version FROM tables WHERE id = ?", table.id)[0][0]


def write_change(
    sql: sqlite3.Connection, table: TableRow, version: int, count: int, removed: Sequence[int]
) -> None:
    """Note that `version` has `count` indices, and lacks those `removed`."""
    values = table.id, version, count, np.asarray(removed, "<i8").tobytes()
    sql.execute("INSERT INTO changes VALUES (?, ?, ?, ?, 0)", values)


def read_batches(sql: sqlite3.Connection, table: TableRow, after: int) -> list[Batch]:
    """The changes `after` a version, in as few batches as `end_batch` allows."""
    query = (
        "SELECT version, count, removed, ends_batch FROM changes "
        "WHERE owner = ? AND version > ? ORDER BY version"
    )
    changes = sql.execute(query, [table.id, after]).fetchall()
    batches, waiting = [], []
    for version, count, removed, ends_batch in changes:
        waiting.append(removed)
        if ends_batch or version == changes[-1][0]:
            batches.append(Batch(version, count, np.frombuffer(b"".join(waiting), "<i8")))
            waiting = []
    return batches


def end_batch(sql: sqlite3.Connection, table: TableRow, version: int) -> None:
    """Have a server that starts after a crash end a batch at `version`, as this one did."""
    update = "UPDATE changes SET ends_batch = 1 WHERE owner = ? AND version = ?"
    sql.execute(update, [table.id, version])


def forget_changes(sql: sqlite3.Connection, table: TableRow, saved: int) -> TableRow:
    """Drop the changes up to `saved`, which the table's file now holds."""
    sql.execute("DELETE FROM changes WHERE owner = ? AND version <= ?", [table.id, saved])
    return update_table(sql, table, saved=saved)
