"""What the state's SQLite file says of each table, and of the changes that its own file lacks.

A change notes only which indices were given out and which were removed. The records themselves are
in `blocks`, so one that is removed leaves nothing here.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from filelock import AcquireReturnProxy, Timeout

from splinterjax.core.files import remove_partials
from splinterjax.schemes.lookup.entries import MOST_BYTES
from splinterjax.service.server.state import State
from splinterjax.service.server.store.blocks import Blocks, LiveRecords

# With an eighth of an item's length, this bounds its padding, its tag and its stored length.
_ITEM_OVERHEAD = 40


class TableOptions(msgspec.Struct, frozen=True):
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
    public: bool = False
    obstacle: str | None = None
    columns: list[str] = []
    id_column: str | None = None
    text_column: str | None = None
    options: TableOptions | None = None
    block_length: int = 1
    lacks_norms: bool = False
    first_count: int | None = None


class Changes(NamedTuple):
    """Changes that are applied as one batch. They lead to `version`, which has `count` indices."""

    version: int
    count: int  # type: ignore[assignment]
    removed: np.ndarray


def _room_for(records: LiveRecords) -> int:
    """The most bytes that their items take in a table."""
    return sum(len(item or b"") * 9 // 8 + _ITEM_OVERHEAD for item in records.items or ())


@dataclasses.dataclass
class Journal:
    """One table's row in the state, as it was when it was read, and the changes that go with it.

    `lineage` names the table's file, and is new each time that it is prepared anew. `source` is a
    digest of its first records. `count` indices have been given out, and `room` more bytes of items
    fit. `version` counts the changes, of which the file holds the first `saved`. `encoding` is the
    database's, as a message, against which new records are checked.
    """

    state: State
    id: int
    name: str
    lineage: str
    source: bytes
    form: Form
    count: int
    room: int = 0
    version: int = 0
    saved: int = 0
    encoding: bytes | None = None
    is_served: bool = False

    @property
    def path(self) -> Path:
        """The file of its prepared form."""
        return self.state.folder / "tables" / f"{self.lineage}.safetensors"

    @property
    def blocks(self) -> Blocks:
        """Its live records."""
        return Blocks(self.state, self.id, self.form.block_length, bool(self.form.id_column))

    def update(self, **columns: Any) -> None:
        """Set some columns of the row."""
        values = [msgspec.json.encode(v) if isinstance(v, Form) else v for v in columns.values()]
        names = ", ".join(f"{name} = ?" for name in columns)
        self.state.execute(f"UPDATE tables SET {names} WHERE id = ?", *values, self.id)
        vars(self).update(columns)

    def store(self, records: LiveRecords, encoding: bytes | None) -> None:
        """Record a newly built table with its `records`, in place of any other of its name."""
        state, form = self.state, msgspec.json.encode(self.form)
        with state.transaction():
            for (old,) in state.execute("SELECT id FROM tables WHERE name = ?", self.name):
                for each in ("ids", "blocks", "changes", "old_changes"):
                    state.execute(f"DELETE FROM {each} WHERE owner = ?", old)
            values = self.name, self.lineage, self.source, form, self.count
            state.execute(
                "REPLACE INTO tables VALUES (NULL, ?, ?, ?, ?, ?, 0, 0, 0, NULL, 0)", *values
            )
            self.id = read_journal(state, self.name).id
            self.fill(records, encoding)
        state.empty_log()

    def fill(self, records: LiveRecords, encoding: bytes | None) -> None:
        """Within a transaction, give a table that has no blocks its `records` and `encoding`."""
        self.blocks.append(records)
        self.update(room=MOST_BYTES - _room_for(records), encoding=encoding)

    def latest_version(self) -> int:
        """How many changes have been made by now."""
        return self.state.execute("SELECT version FROM tables WHERE id = ?", self.id)[0][0]

    def write_change(self, added: LiveRecords, removed: Sequence[int]) -> int:
        """Make one change within a transaction, and say how many live records it removed."""
        erased = self.blocks.erase(removed)
        self.blocks.append(added)
        room = self.room + _room_for(erased) - _room_for(added)
        self.update(version=self.version + 1, count=self.count + len(added.indices), room=room)
        values = self.id, self.version, self.count, np.asarray(removed, "<i8").tobytes()
        self.state.execute("INSERT INTO changes VALUES (?, ?, ?, ?, 0)", *values)
        return len(erased.indices)

    def read_changes(self, after: int) -> list[Changes]:
        """The changes `after` a version, in as few batches as `end_batch` allows."""
        query = (
            "SELECT version, count, removed, ends_batch FROM changes "
            "WHERE owner = ? AND version > ? ORDER BY version"
        )
        changes = self.state.execute(query, self.id, after)
        batches, waiting = [], []
        for version, count, removed, ends_batch in changes:
            waiting.append(removed)
            if ends_batch or version == changes[-1][0]:
                batches.append(Changes(version, count, np.frombuffer(b"".join(waiting), "<i8")))
                waiting = []
        return batches

    def end_batch(self, version: int) -> None:
        """Have a server that starts after a crash end a batch at `version`, as this one did."""
        update = "UPDATE changes SET ends_batch = 1 WHERE owner = ? AND version = ?"
        self.state.execute(update, self.id, version)

    def forget_changes(self, saved: int) -> None:
        """Within a transaction, drop the changes up to `saved`, which the file now holds."""
        self.state.execute("DELETE FROM changes WHERE owner = ? AND version <= ?", self.id, saved)
        self.update(saved=saved)


def table_names(state: State) -> list[str]:
    """The collections whose tables the state holds. The unnamed one is the empty text."""
    return [name for (name,) in state.execute("SELECT name FROM tables ORDER BY id")]


def read_journal(state: State, name: str) -> Journal:
    """The journal of a collection's table, or an error that lists the tables that there are."""
    for row in state.execute("SELECT * FROM tables WHERE name = ?", name):
        form = msgspec.json.decode(row[4], type=Form)
        return dataclasses.replace(Journal(state, *row), form=form)
    names = ", ".join(repr(each) if each else "one without a name" for each in table_names(state))
    wanted = f"table named {name!r}" if name else "table without a name"
    raise ValueError(f"{state.folder} has served no {wanted}. It has: {names or 'none'}.")


def lock_tables(state: State, seconds: float = -1) -> AcquireReturnProxy:
    """Keep out every other writer, and a server that is starting or stopping, for a block."""
    try:
        return state.lock("tables").acquire(timeout=seconds)
    except Timeout:
        raise TimeoutError(
            f"Another process is building or changing the tables in {state.folder}. "
            "Nothing was changed. Try again when it has finished."
        ) from None


def tidy(state: State) -> None:
    """Delete the files of tables that were replaced, and of writers that were killed."""
    (folder := state.folder / "tables").mkdir(0o700, exist_ok=True)
    remove_partials(folder)
    lineages = {lineage for (lineage,) in state.execute("SELECT lineage FROM tables")}
    for path in folder.glob("*.safetensors"):
        if path.stem not in lineages:
            path.unlink()
