"""The owner's changes to served tables, as rows of the state's SQLite file.

A change is checked and made durable here, whether or not a server runs. A server applies it before
it answers any later request. No endpoint leads here, so no token can make a change.
"""

import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from splinterjax.service.server.state import State

# The squares of such values add up within float32, at any width.
_LARGEST = 1e15
# With an eighth of an item's length, this bounds its padding, its tag and its stored length.
_ITEM_OVERHEAD = 40


class Form(msgspec.Struct, frozen=True):
    """What a table holds, and from which columns of a file, so that more can be added alike.

    `obstacle` says why it cannot be changed, if it cannot.
    """

    dim: int | None
    has_items: bool
    public: bool
    obstacle: str | None = None
    columns: list[str] = []
    id_column: str | None = None
    text_column: str | None = None


class Change(msgspec.Struct, frozen=True):
    """Records to append, as float64 values and items, and then indices to remove."""

    vectors: bytes = b""
    items: list[bytes] = []
    removed: list[int] = []


class TableRow(NamedTuple):
    """A served table. `lineage` is new each time that it is built, from the files in `source`.

    `count` indices have been given out, and `room` more bytes of items fit. `version` counts the
    changes, of which the table's file holds the first `saved`.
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
    """A name for one building of a table."""
    return secrets.token_hex(16)


def replace_table(state: State, row: TableRow, ids: Sequence[str] | None) -> TableRow:
    """Record a newly built table, in place of any other of its name."""
    with state.transaction() as sql:
        if old := find_table(state, row.name):
            for table, column in (("ids", "owner"), ("changes", "owner"), ("tables", "id")):
                sql.execute(f"DELETE FROM {table} WHERE {column} = ?", [old.id])
        values = row._replace(form=msgspec.json.encode(row.form))[1:]  # type: ignore[arg-type]
        made = sql.execute("INSERT INTO tables VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", values)
        positions = sorted((id_, position) for position, id_ in enumerate(ids or ()))
        sql.executemany(f"INSERT INTO ids VALUES ({made.lastrowid}, ?, ?)", positions)
        return require_table(state, row.name)


def latest_version(state: State, table: TableRow) -> int:
    """How many changes have been made. There are none for a table that was replaced."""
    rows = state.read("SELECT version FROM tables WHERE id = ?", table.id)
    return rows[0][0] if rows else 0


def read_change(state: State, table: TableRow, version: int) -> Change | None:
    """The change that leads to `version`, unless the table's file holds it by now."""
    query = "SELECT change FROM changes WHERE owner = ? AND version = ?"
    rows = state.read(query, table.id, version)
    return msgspec.msgpack.decode(rows[0][0], type=Change) if rows else None


def forget_changes(state: State, table: TableRow, saved: int) -> None:
    """Erase the changes that the table's file now holds, from SQLite's log too."""
    with state.transaction() as sql:
        sql.execute("UPDATE tables SET saved = ? WHERE id = ?", [saved, table.id])
        sql.execute("DELETE FROM changes WHERE owner = ? AND version <= ?", [table.id, saved])
    state.read("PRAGMA wal_checkpoint(TRUNCATE)")


def require_ids(ids: Sequence[str]) -> None:
    """Refuse IDs that do not tell records apart."""
    if "" in ids:
        raise ValueError(f"Record {ids.index('')} has no ID.")
    if len(set(ids)) < len(ids):
        raise ValueError(f"Several records have the ID {Counter(ids).most_common(1)[0][0]!r}.")


def require_one_each(**columns: int | None) -> int:
    """The number of records, unless the `columns` that there are differ in length."""
    lengths = {name: length for name, length in columns.items() if length is not None}
    if len(set(lengths.values())) > 1:
        found = " and ".join(f"{length:,} {name}" for name, length in lengths.items())
        raise ValueError(f"There are {found}. Each record needs its own, in the same order.")
    return max(lengths.values())


def _require_like(form: Form, vectors: Any, items: Any, ids: Any) -> None:
    expected = {"vectors": form.dim is not None, "items": form.has_items, "IDs": form.id_column}
    for (name, wanted), given in zip(expected.items(), (vectors, items, ids), strict=True):
        if bool(wanted) != (given is not None):
            raise ValueError(
                f"The table has {'' if wanted else 'no '}{name}, so must what is added."
            )
    if vectors is not None:
        if vectors.shape[1:] != (form.dim,):
            raise ValueError(f"Records must have shape (records, {form.dim}), not {vectors.shape}.")
        if (bad := ~(np.abs(vectors) <= np.float64(_LARGEST)).all(axis=1)).any():
            raise ValueError(f"Record {bad.argmax()} holds NaN, or a value beyond {_LARGEST:g}.")
    require_ids(ids or [])


def _append(sql: Any, table: TableRow, change: Change, added: int = 0) -> None:
    if table.form.obstacle:
        raise ValueError(f"This table cannot be changed while it is served. {table.form.obstacle}")
    size = sum(len(item) * 9 // 8 + _ITEM_OVERHEAD for item in change.items)
    if size > table.room:
        raise ValueError("A table holds at most 2 GiB of items; start another collection.")
    update = "UPDATE tables SET version = version + 1, count = count + ?, room = room - ?"
    sql.execute(f"{update} WHERE id = ?", [added, size, table.id])
    values = table.id, table.version + 1, msgspec.msgpack.encode(change)
    sql.execute("INSERT INTO changes VALUES (?, ?, ?)", values)


def _release(sql: Any, table: TableRow, id_: str) -> list[int]:
    """Forget an ID, and give the index that it had, if any."""
    delete = "DELETE FROM ids WHERE owner = ? AND id = ? RETURNING position"
    return [position for (position,) in sql.execute(delete, [table.id, id_]).fetchall()]


def add_records(
    state: State,
    name: str,
    vectors: np.ndarray | None,
    items: list[bytes] | None = None,
    ids: list[str] | None = None,
) -> range:
    """Append records, and give their indices. One whose ID is in use replaces that record."""
    with state.transaction() as sql:
        table = require_table(state, name)
        _require_like(table.form, vectors, items, ids)
        given = {"records": vectors, "items": items, "IDs": ids}
        count = require_one_each(**{k: None if v is None else len(v) for k, v in given.items()})
        indices = range(table.count, table.count + count)
        replaced = [position for id_ in ids or () for position in _release(sql, table, id_)]
        positions = zip(ids or (), indices, strict=False)
        sql.executemany(f"INSERT INTO ids VALUES ({table.id}, ?, ?)", positions)
        values = b"" if vectors is None else vectors.astype("<f8").tobytes()
        _append(sql, table, Change(values, items or [], replaced), count)
    return indices


def remove_records(state: State, name: str, records: Sequence[str]) -> None:
    """Remove records by their IDs, or in a table that has none by their indices."""
    with state.transaction() as sql:
        table, removed = require_table(state, name), []
        for record in dict.fromkeys(records):
            if table.form.id_column:
                found, kind = _release(sql, table, record), "ID"
            else:
                is_index = record.isdecimal() and int(record) < table.count
                found, kind = [int(record)] if is_index else [], "index"
            if not found:
                raise ValueError(f"No record has the {kind} {record!r}, so nothing was removed.")
            removed += found
        _append(sql, table, Change(removed=removed))
