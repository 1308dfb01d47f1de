"""A table's live records, exactly as they were given, in blocks of the state's SQLite file.

Block n holds those whose indices, divided by the table's block length, give n. A table's file is
prepared from them, and can be prepared again.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from splinterjax.service.catalogue import Labelled
from splinterjax.service.server.records import as_id

_BLOCK_BYTES = 2**17
# When SQLite moves rows between pages, it can leave copies behind that it never overwrites. It
# moves only the first page's worth of a row, so that much holds nothing.
_LEAD = bytes(4096)


class Rows(NamedTuple):
    """Records at increasing `indices`, with whichever of vectors and items the table has."""

    indices: np.ndarray
    vectors: np.ndarray | None
    # Only a table that arrived built can have a record whose item is None.
    items: list[Any] | None

    def take(self, places: np.ndarray) -> "Rows":
        """The rows at these `places` among them."""
        vectors = None if self.vectors is None else self.vectors[places]
        items = None if self.items is None else [self.items[place] for place in places.tolist()]
        return Rows(self.indices[places], vectors, items)

    def labelled(self) -> list[Labelled]:
        """Each ID with its text, in a table that has IDs."""
        return list(map(msgspec.json.Decoder(Labelled).decode, self.items or ()))

    def block_length(self) -> int:
        """How many records like these belong in one block."""
        values = 0 if self.vectors is None else 4 * self.vectors.size
        each = (values + sum(map(len, filter(None, self.items or ())))) // max(len(self.indices), 1)
        return max(_BLOCK_BYTES // (each + 64), 1)


class _Block(msgspec.Struct, array_like=True):
    indices: list[int]
    dtype: str
    vectors: bytes
    items: list[bytes | None] | None


def _pack(rows: Rows) -> bytes:
    vectors = np.zeros(0) if rows.vectors is None else rows.vectors
    with np.errstate(over="ignore"):
        narrow = vectors.astype("<f4", copy=False)
    vectors = narrow if np.array_equal(narrow, vectors) else vectors.astype("<f8")
    block = _Block(rows.indices.tolist(), vectors.dtype.str, vectors.tobytes(), rows.items)
    return _LEAD + msgspec.msgpack.encode(block)


def _unpack(stored: bytes) -> Rows:
    block = msgspec.msgpack.decode(memoryview(stored)[len(_LEAD) :], type=_Block)
    vectors = np.frombuffer(block.vectors, block.dtype).reshape(len(block.indices), -1)
    return Rows(np.array(block.indices), vectors if vectors.size else None, block.items)


def joined(parts: Iterable[Rows]) -> Rows:
    """Rows one after another. Without any, there are neither vectors nor items."""
    if not (parts := list(parts)):
        return Rows(np.zeros(0, np.int64), None, None)
    indices, vectors, items = zip(*parts, strict=True)
    return Rows(
        np.concatenate(indices),
        None if vectors[0] is None else np.concatenate(vectors),
        None if items[0] is None else [item for each in items for item in each],
    )


def _digest(id_: str) -> bytes:
    """IDs are looked up by their digests, since an index too can leave copies behind."""
    return hashlib.blake2b(id_.encode(errors="backslashreplace"), digest_size=16).digest()


class Blocks(NamedTuple):
    """The live records of the table `owner`, within one transaction."""

    sql: sqlite3.Connection
    owner: int
    length: int
    has_ids: bool

    def read(self, first: int = 0) -> Iterator[Rows]:
        """The records from index `first` on, a block at a time."""
        query = "SELECT block FROM blocks WHERE owner = ? AND number >= ? ORDER BY number"
        for (stored,) in self.sql.execute(query, [self.owner, first // self.length]):
            rows = _unpack(stored)
            if rows.indices[0] >= first:
                yield rows
            elif rows.indices[-1] >= first:
                yield rows.take(np.flatnonzero(rows.indices >= first))

    def find(self, id_: str) -> list[int]:
        """The indices that have an ID. A table of format 2 could hold both "7" and "7.0"."""
        query = "SELECT position FROM ids WHERE owner = ? AND digest = ?"
        return [index for (index,) in self.sql.execute(query, [self.owner, _digest(id_)])]

    def append(self, rows: Rows) -> None:
        """Store records whose indices are above all others."""
        for number, places in self._by_block(rows.indices):
            self._write(number, joined([*self._block(number), rows.take(places)]))
        self.sql.executemany("INSERT INTO ids VALUES (?, ?, ?)", self._id_rows(rows))

    def erase(self, indices: Sequence[int]) -> Rows:
        """Erase those of the records at `indices` that are live, and return them."""
        wanted, erased = np.unique(np.asarray(indices, np.int64)), []
        for number, places in self._by_block(wanted):
            for rows in self._block(number):
                if (goes := np.isin(rows.indices, wanted[places])).any():
                    erased.append(rows.take(np.flatnonzero(goes)))
                    self._write(number, rows.take(np.flatnonzero(~goes)))
        delete = "DELETE FROM ids WHERE owner = ? AND digest = ? AND position = ?"
        self.sql.executemany(delete, self._id_rows(gone := joined(erased)))
        return gone

    def _by_block(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        numbers, starts = np.unique(indices // self.length, return_index=True)
        return zip(numbers.tolist(), np.split(np.arange(len(indices)), starts[1:]), strict=False)

    def _block(self, number: int) -> list[Rows]:
        query = "SELECT block FROM blocks WHERE owner = ? AND number = ?"
        return [_unpack(stored) for (stored,) in self.sql.execute(query, [self.owner, number])]

    def _write(self, number: int, rows: Rows) -> None:
        self.sql.execute("DELETE FROM blocks WHERE owner = ? AND number = ?", [self.owner, number])
        if len(rows.indices):
            values = self.owner, number, _pack(rows)
            self.sql.execute("INSERT INTO blocks VALUES (?, ?, ?)", values)

    def _id_rows(self, rows: Rows) -> list[tuple[int, bytes, int]]:
        pairs = zip(rows.labelled(), rows.indices.tolist(), strict=True) if self.has_ids else ()
        return sorted((self.owner, _digest(as_id(item.id)), index) for item, index in pairs)
