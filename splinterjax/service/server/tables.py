"""A served table: records and their items, kept in the state folder and changed while it runs.

Its file holds some version, and the journal holds the changes since.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from splinterjax.core.files import read_tensors, remove_partials, write_tensors
from splinterjax.schemes.lookup.entries import MOST_BYTES
from splinterjax.servers.database import Database
from splinterjax.servers.items import ItemTable
from splinterjax.service.server import journal
from splinterjax.service.server.state import State

_KINDS: dict[str, Any] = {"database": Database, "items": ItemTable}


class Contents(NamedTuple):
    """A table as it is first built. `reading` holds the fields of `Form` that describe its file."""

    database: Database | None = None
    items: ItemTable | None = None
    ids: list[str] | None = None
    reading: dict[str, Any] | None = None


class Source(NamedTuple):
    """How to build a table, and a digest of all that goes into it."""

    digest: bytes
    build: Callable[[], Contents]
    is_built: bool = False

    @classmethod
    def of(cls, contents: Contents) -> "Source":
        """The source of a table that is built already."""
        digest = hashlib.sha256()
        for name, array in sorted(Version(0, contents.database, contents.items).tensors().items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).data)
        return cls(digest.digest(), lambda: contents, is_built=True)


class Version(NamedTuple):
    """A table after `number` changes."""

    number: int
    database: Any
    items: Any

    def tensors(self) -> dict[str, np.ndarray]:
        """What its file holds."""
        tensors = {"version": np.array(self.number, np.int64)}
        for kind in _KINDS:
            if (server := getattr(self, kind)) is not None:
                tensors |= {f"{kind}/{name}": array for name, array in server.to_tensors().items()}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, np.ndarray]) -> "Version":
        """The inverse of `tensors`."""
        parts: dict[str, dict[str, np.ndarray]] = {}
        for path, array in tensors.items():
            kind, _, name = path.partition("/")
            parts.setdefault(kind, {})[name] = array
        servers = (_KINDS[k].from_tensors(parts[k]) if k in parts else None for k in _KINDS)
        return cls(int(tensors["version"]), *servers)

    def after(self, change: journal.Change) -> "Version":
        """The next version."""
        database, items = self.database, self.items
        if change.vectors:
            values = np.frombuffer(change.vectors, "<f8")
            database = database.add(values.reshape(-1, database.info.dim))
        if change.items:
            items = items.add(change.items)
        if change.removed:
            database, items = (held and held.remove(change.removed) for held in (database, items))
        return Version(self.number + 1, database, items)


def _obstacle(database: Database) -> str | None:
    """Why plain vectors cannot be added, as for a layer with a bias."""
    try:
        database.add(np.zeros((0, database.info.dim)))
    except ValueError as error:
        return str(error)
    return None


class LiveTable:
    """The table of one collection. Only one thread at a time may call `catch_up`."""

    def __init__(
        self, state: State, name: str, source: Source | None, public: bool, rebuild: bool
    ) -> None:
        """Load the saved table if it came from `source`, or if that is None. Build it if not."""
        self._state, self._folder = state, state.folder / "tables"
        with state.lock("tables"):
            self._folder.mkdir(0o700, exist_ok=True)
            saved = (
                journal.find_table(state, name) if source else journal.require_table(state, name)
            )
            is_same = saved and saved.form.public == public
            if saved and is_same and not rebuild and (not source or source.digest == saved.source):
                self.row = saved
                if source and source.is_built and not saved.version:
                    self.version = Version(0, *source.build()[:2])
                else:
                    self.version = self._load()
            elif not source:
                raise ValueError("Give --public with --resume if the table had it, and only then.")
            elif saved and saved.version and not rebuild:
                raise ValueError(
                    f"The table{name and f' {name!r}'} in {state.folder} has been changed since it "
                    "was built from other data or options. Give --resume to serve it as it is, or "
                    "--rebuild (rebuild=True) to drop those changes."
                )
            else:
                self._build(name, source, public)
            self._tidy()
        self.catch_up()

    def _load(self) -> Version:
        try:
            return Version.from_tensors(read_tensors(self._path(self.row))[1])
        except (ValueError, FileNotFoundError) as error:
            raise ValueError(f"{error} Give --rebuild to build the table again.") from None

    def _path(self, row: journal.TableRow) -> Any:
        return self._folder / f"{row.lineage}.safetensors"

    def _build(self, name: str, source: Source, public: bool) -> None:
        database, items, ids, reading = source.build()
        count = journal.require_one_each(
            records=database.info.count if database else None,
            items=items.info.count if items else None,
        )
        dim, obstacle = (database.info.dim, _obstacle(database)) if database else (None, None)
        form = journal.Form(dim, items is not None, public, obstacle, **reading or {})
        room = max(MOST_BYTES - items.info.grid.size, 0) if items else 0
        lineage = journal.new_lineage()
        row = journal.TableRow(0, name, lineage, source.digest, form, count, room, 0, 0)
        self.version = Version(0, database, items)
        write_tensors(self._path(row), "served table", self.version.tensors(), private=True)
        self.row = journal.replace_table(self._state, row, ids)

    def _tidy(self) -> None:
        """Delete the files of tables that were replaced, and of writers that were killed."""
        remove_partials(self._folder)
        lineages = {lineage for (lineage,) in self._state.read("SELECT lineage FROM tables")}
        for path in self._folder.glob("*.safetensors"):
            if path.stem not in lineages:
                path.unlink()

    def latest(self) -> int:
        """The number of the newest version that the owner has made."""
        return journal.latest_version(self._state, self.row)

    def catch_up(self) -> None:
        """Apply the changes that the owner has made so far."""
        latest = self.latest()
        while self.version.number < latest:
            change = journal.read_change(self._state, self.row, self.version.number + 1)
            if change is not None:
                self.version = self.version.after(change)
            # Another server of the same table has saved that change, and forgotten it.
            elif (loaded := self._load()).number > self.version.number:
                self.version = loaded
            else:
                raise OSError(f"{self._path(self.row)} is older than the journal beside it.")

    def save(self) -> None:
        """Write the present version if it is newer. That erases removed records from the folder."""
        version = self.version
        if version.number <= self.row.saved:
            return
        with self._state.lock("tables"):
            row = journal.find_table(self._state, self.row.name)
            if row and row.id == self.row.id and row.saved < version.number:
                write_tensors(self._path(row), "served table", version.tensors(), private=True)
                journal.forget_changes(self._state, row, version.number)
        self.row = self.row._replace(saved=version.number)
