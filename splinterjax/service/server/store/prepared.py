"""A table as it answers: a database and its items, kept up to date with the journal and saved."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.core.limits import require_memory
from splinterjax.servers.database import Database
from splinterjax.servers.items import ItemTable
from splinterjax.service.server.store.blocks import NO_RECORDS, LiveRecords, joined
from splinterjax.service.server.store.journal import Changes, Journal, TableOptions
from splinterjax.service.wire import encode

_PARTS = "database", "items"
# A prepared value is an int32, and a float64 of its spectrum.
_BYTES_FOR_A_VALUE = 12
# As a share of a record's norm.
_DECODING_ERROR = 2.0**-28
_VALUES_AT_ONCE = 2**20


def _spread_items(records: LiveRecords, first: int, count: int) -> list[bytes | None]:
    """The items from index `first` up to `count`, with None for those that `records` lack."""
    held = dict(zip(records.indices.tolist(), records.items or (), strict=True))
    return list(map(held.get, range(first, count)))


def _round_to_float32(vectors: np.ndarray, centre: np.ndarray | None) -> None:
    """Round the decoded records that float32 holds as well, which halves their size on the disk."""
    for part in np.array_split(vectors, vectors.size // _VALUES_AT_ONCE + 1):
        with np.errstate(over="ignore"):
            narrow = part.astype(np.float32)
        norms = np.linalg.norm(part if centre is None else part - centre[None], axis=1)
        fits = np.abs(narrow - part).max(axis=1) <= _DECODING_ERROR * norms
        part[fits] = narrow[fits]


class Prepared(NamedTuple):
    """A table's `Database` and `ItemTable` after `version` changes. Either may be None."""

    database: Any
    items: Any
    version: int = 0

    @classmethod
    def of(
        cls, records: LiveRecords, count: int, options: TableOptions, bias: Any = None
    ) -> "Prepared":
        """Prepare `records` at their own indices, of which `count` have been given out."""
        database = items = None
        if records.vectors is not None:
            needed = records.vectors.size * _BYTES_FOR_A_VALUE * (1 + options.gradients)
            require_memory(needed, "Serving these records", "Share them out among machines.")
            given = records.vectors, options.metric, options.public, options.gradients
            database = Database.from_records(
                *given, noise=options.noise, passes=options.passes, bias=bias
            )
            if len(records.indices) < count:
                database = database.renumbered(records.indices, count)
        if records.items is not None:
            texts = _spread_items(records, 0, count)
            items = ItemTable.from_items(texts, public=options.public_items)
        return cls(database, items)

    @classmethod
    def load(cls, path: Path, database: Database | None = None) -> "Prepared":
        """What `save` wrote. A `database` that is at hand is not made again."""
        tensors = read_tensors(path)[1]
        parts: dict[str, dict[str, np.ndarray]] = {part: {} for part in _PARTS}
        version = int(tensors.pop("version"))
        for key in list(tensors):
            part, _, name = key.partition("/")
            parts[part][name] = tensors.pop(key)
        if database is None and parts["database"]:
            database = Database.from_tensors(parts.pop("database"))
        items = ItemTable.from_tensors(parts["items"]) if parts["items"] else None
        return cls(database, items, version)

    def save(self, path: Path) -> None:
        """Write it atomically, for its owner alone to read."""
        tensors = {"version": np.array(self.version, np.int64)}
        for part in _PARTS:
            if (server := getattr(self, part)) is not None:
                tensors |= {f"{part}/{name}": array for name, array in server.to_tensors().items()}
        write_tensors(path, "served table", tensors, private=True)

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many indices have been given out."""
        return (self.database or self.items).info.count

    @property
    def encoding(self) -> bytes | None:
        """The database's encoding, as a message."""
        return self.database and encode(self.database.info.encoding)

    @property
    def options(self) -> TableOptions:
        """The options that it was prepared with."""
        public_items = bool(self.items and self.items.info.public)
        if self.database is None:
            return TableOptions(public_items=public_items)
        info, noise = self.database.info, self.database.info.encoding.noise
        passes = None if self.database.follows_records or noise else info.passes
        return TableOptions(info.metric, info.public, info.gradients, noise, passes, public_items)

    @property
    def obstacle(self) -> str | None:
        """Why plain vectors cannot be added, as for a layer with a bias."""
        try:
            _ = self.database and self.database.add(np.zeros((0, self.database.info.dim)))
        except ValueError as error:
            return str(error)
        return None

    def read_items(self) -> list[bytes | None] | None:
        """The item at every index, decrypted, if it has items."""
        return self.items and self.items.read(np.arange(self.count))

    def live_records(self, items: list[bytes | None] | None) -> LiveRecords:
        """Its records, decoded, with their `items`. None are kept of a table that cannot change."""
        if self.obstacle:
            return NO_RECORDS
        if self.database is None:
            indices, vectors = np.flatnonzero([item is not None for item in items or ()]), None
        else:
            indices, vectors, _ = self.database.live_records()
            _round_to_float32(vectors, self.database.info.centre)
        return LiveRecords(indices, vectors, items and [items[index] for index in indices.tolist()])

    def after(self, changes: Changes, added: LiveRecords) -> "Prepared":
        """The table after a batch of `changes`. `added` has the new records that still live."""
        database, items, first = self.database, self.items, self.count
        added = added.between(first, changes.count)
        if database is not None:
            # A record that is gone already is never answered, so any row can stand for it.
            vectors = np.zeros((changes.count - first, database.info.dim))
            if added.vectors is not None and len(added.vectors):
                vectors[:] = added.vectors[0]
                vectors[added.indices - first] = added.vectors
            elif database.info.centre is not None:
                vectors[:] = database.info.centre
            database = database.update(vectors if len(vectors) else None, changes.removed)
        if items is not None:
            items = items.remove(changes.removed[changes.removed < first])
            items = items.add(_spread_items(added, first, changes.count))
        return Prepared(database, items, changes.version)


class LiveTable:
    """A prepared table that follows its journal. One thread may `catch_up` while another saves."""

    def __init__(self, journal: Journal, prepared: Prepared) -> None:
        if prepared.version < journal.saved:
            raise ValueError(f"{journal.path} is older than the journal beside it.")
        self.journal, self.prepared = journal, prepared
        self.catch_up()

    def catch_up(self) -> None:
        """Apply the changes that the owner has made so far, together."""
        journal = self.journal
        with journal.state.transaction(writes=False):
            batches = journal.read_changes(after=self.prepared.version)
            added = joined(journal.blocks.read(self.prepared.count))
        for changes in batches:
            before, after = self.prepared.database, self.prepared.after(changes, added)
            if before and before.info.generation != after.database.info.generation:
                # Where a table is laid out anew decides its replies, and so which are free.
                with journal.state.transaction():
                    journal.end_batch(changes.version)
                    journal.update(encoding=after.encoding)
            self.prepared = after

    def save(self) -> None:
        """Write the present version if it is newer. That erases removed records from the file."""
        journal, prepared = self.journal, self.prepared
        if prepared.version > journal.saved:
            prepared.save(journal.path)
            with journal.state.transaction():
                journal.forget_changes(prepared.version)
            journal.state.empty_log()
