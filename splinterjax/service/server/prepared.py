"""A table as it answers: a database and its items, and the file in which the two are saved."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from splinterjax.core.files import read_tensors, write_tensors
from splinterjax.core.limits import require_memory
from splinterjax.servers.database import Database
from splinterjax.servers.items import ItemTable
from splinterjax.service.server.blocks import Rows
from splinterjax.service.server.journal import Batch, Options
from splinterjax.service.wire import encode

_KINDS: dict[str, Any] = {"database": Database, "items": ItemTable}
# A prepared value is an int32, and a float64 of its spectrum.
_BYTES_FOR_A_VALUE = 12
# As a share of a record's norm.
_DECODING_ERROR = 2.0**-28
_VALUES_AT_ONCE = 2**20


def prepare_database(vectors: np.ndarray, options: Options, bias: Any = None) -> Database:
    """The database of `vectors`, unless it could not fit in memory."""
    needed = vectors.size * _BYTES_FOR_A_VALUE * (1 + options.gradients)
    require_memory(needed, "Serving these records", "Share them out among several machines.")
    given = options.metric, options.public, options.gradients
    return Database.from_records(
        vectors, *given, noise=options.noise, passes=options.passes, bias=bias
    )


def spread_items(rows: Rows, first: int, count: int) -> list[bytes | None]:
    """The items from index `first` up to `count`, with None for those that `rows` lack."""
    held = dict(zip(rows.indices.tolist(), rows.items or (), strict=True))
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
    """A table after `version` changes. Either of its parts may be None."""

    version: int
    database: Any
    items: Any

    @classmethod
    def load(cls, path: Path, database: Database | None = None) -> "Prepared":
        """What `save` wrote. A `database` that is at hand is not made again."""
        tensors = read_tensors(path)[1]
        parts: dict[str, dict[str, np.ndarray]] = {kind: {} for kind in _KINDS}
        version = int(tensors.pop("version"))
        for key in list(tensors):
            kind, _, name = key.partition("/")
            parts[kind][name] = tensors.pop(key)
        if database is None and parts["database"]:
            database = Database.from_tensors(parts.pop("database"))
        items = ItemTable.from_tensors(parts["items"]) if parts["items"] else None
        return cls(version, database, items)

    def save(self, path: Path) -> None:
        """Write it atomically, for its owner alone to read."""
        tensors = {"version": np.array(self.version, np.int64)}
        for kind in _KINDS:
            if (server := getattr(self, kind)) is not None:
                tensors |= {f"{kind}/{name}": array for name, array in server.to_tensors().items()}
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
    def options(self) -> Options:
        """The options that it was prepared with."""
        public_items = bool(self.items and self.items.info.public)
        if self.database is None:
            return Options(public_items=public_items)
        info, noise = self.database.info, self.database.info.encoding.noise
        passes = None if self.database.follows_records or noise else info.passes
        return Options(info.metric, info.public, info.gradients, noise, passes, public_items)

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

    def live_rows(self, items: list[bytes | None] | None) -> Rows:
        """Its records, decoded, with their `items`."""
        if self.database is None:
            indices, vectors = np.flatnonzero([item is not None for item in items or ()]), None
        else:
            indices, vectors, _ = self.database.live_records()
            _round_to_float32(vectors, self.database.info.centre)
        return Rows(indices, vectors, items and [items[index] for index in indices.tolist()])

    def after(self, batch: Batch, added: Rows) -> "Prepared":
        """The table after a `batch` of changes. `added` has the new records that still live."""
        database, items, first = self.database, self.items, self.count
        added = added.take(np.flatnonzero((added.indices >= first) & (added.indices < batch.count)))
        if database is not None:
            # A record that is gone already is never answered, so any row can stand for it.
            centre = 0 if database.info.centre is None else database.info.centre
            vectors = np.empty((batch.count - first, database.info.dim))
            vectors[:] = added.vectors[0] if len(added.indices) else centre  # type: ignore[index]
            if len(added.indices):
                vectors[added.indices - first] = added.vectors
            database = database.update(vectors if len(vectors) else None, batch.removed)
        if items is not None:
            items = items.remove(batch.removed[batch.removed < first])
            items = items.add(spread_items(added, first, batch.count))
        return Prepared(batch.version, database, items)
