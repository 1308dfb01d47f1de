"""A table's live records, exactly as they were given, in blocks of the state's SQLite file.

Block n holds those whose indices, divided by the table's block length, give n. A table's file is
prepared from them, and can be prepared again.
"""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from splinterjax.service.catalogue import Labelled
from splinterjax.service.server.records import as_id
from splinterjax.service.server.state import State

_BLOCK_BYTES = 2**17
# When SQLite moves rows between pages, it can leave copies behind that it never overwrites. It
# moves only the first page's worth of a row, so that much holds nothing.
_LEAD = bytes(4096)


class LiveRecords(NamedTuple):
    """Records at increasing `indices`, with whichever of vectors and items the table has."""

    indices: np.ndarray
    vectors: np.ndarray | None = None
    # Only a table that arrived built can have a record whose item is None.
    items: list[Any] | None = None

    def between(self, first: int, end: int) -> "LiveRecords":
        """Those whose indices are from `first` up to `end`."""
        places = slice(*np.searchsorted(self.indices, [first, end]))
        vectors = None if self.vectors is None else self.vectors[places]
        return LiveRecords(self.indices[places], vectors, self.items and self.items[places])

    def where(self, is_kept: np.ndarray) -> "LiveRecords":
        """Those that a mask keeps."""
        vectors = None if self.vectors is None else self.vectors[is_kept]
        items = self.items and list(compress(self.items, is_kept))
        return LiveRecords(self.indices[is_kept], vectors, items)

    def labelled(self) -> list[Labelled]:
        """Each ID with its text, in a table that has IDs."""
        return list(map(msgspec.json.Decoder(Labelled).decode, self.items or ()))

    def block_length(self) -> int:
        """How many records like these belong in one block."""
        values = 0 if self.vectors is None else 4 * self.vectors.size
        each = (values + sum(map(len, filter(None, self.items or ())))) // max(len(self.indices), 1)
        return max(_BLOCK_BYTES // (each + 64), 1)


NO_RECORDS = LiveRecords(np.zeros(0, np.int64))


def joined(parts: Iterable[LiveRecords]) -> LiveRecords:
    """Records one after another. Without any, there are neither vectors nor items."""
    if not (parts := [part for part in parts if len(part.indices)]):
        return NO_RECORDS
    indices, vectors, items = zip(*parts, strict=True)
    return LiveRecords(
        np.concatenate(indices),
        None if vectors[0] is None else np.concatenate(vectors),
        None if items[0] is None else [item for each in items for item in each],
    )


class _Block(msgspec.Struct, array_like=True):
    indices: list[int]
    dtype: str
    vectors: bytes
    items: list[bytes | None] | None


def _pack(records: LiveRecords) -> bytes:
    vectors = np.zeros(0) if records.vectors is None else records.vectors
    with np.errstate(over="ignore"):
        narrow = vectors.astype("<f4", copy=False)
    vectors = narrow if np.array_equal(narrow, vectors) else vectors.astype("<f8")
    block = _Block(records.indices.tolist(), vectors.dtype.str, vectors.tobytes(), records.items)
    return _LEAD + msgspec.msgpack.encode(block)


def _unpack(stored: bytes) -> LiveRecords:
    block = msgspec.msgpack.decode(memoryview(stored)[len(_LEAD) :], type=_Block)
    vectors = np.frombuffer(block.vectors, block.dtype).reshape(len(block.indices), -1)
    return LiveRecords(np.array(block.indices), vectors if vectors.size else None, block.items)


def _digest(id_: str) -> bytes:
    """IDs are looked up by their digests, since an index too can leave copies behind."""
    return hashlib.blake2b(id_.encode(errors="backslashreplace"), digest_size=16).digest()


class Blocks(NamedTuple):
    """The live records of the table `owner`. Change them only within a transaction."""

    state: State
    owner: int
    length: int
    has_ids: bool

    def read(self, first: int = 0) -> Iterator[LiveRecords]:
        """Each block in turn, from the one that would hold the index `first`."""
        query = "SELECT number FROM blocks WHERE owner = ? AND number >= ? ORDER BY number"
        for (number,) in self.state.execute(query, self.owner, first // self.length):
            yield self._read(number)

    def find(self, ids: Iterable[str]) -> dict[int, str]:
        """Each index that has one of `ids`, with its ID. Format 2 could hold "7" and "7.0"."""
        query = "SELECT position FROM ids WHERE owner = ? AND digest = ?"
        with self.state.transaction(writes=False), self.state.connection() as sql:
            found = ((id_, sql.execute(query, [self.owner, _digest(id_)])) for id_ in ids)
            return {index: id_ for id_, rows in found for (index,) in rows}

    def append(self, records: LiveRecords) -> None:
        """Store records whose indices are above all others."""
        for number in np.unique(records.indices // self.length).tolist():
            part = records.between(number * self.length, (number + 1) * self.length)
            self._write(number, joined([self._read(number), part]))
        self._for_each_id("INSERT INTO ids VALUES (?, ?, ?)", records)

    def erase(self, indices: Iterable[int]) -> LiveRecords:
        """Erase those of the records at `indices` that are live, and return them."""
        wanted, erased = set(indices), []
        for number in sorted({index // self.length for index in wanted}):
            block = self._read(number)
            if (goes := np.array([index in wanted for index in block.indices.tolist()])).any():
                erased.append(block.where(goes))
                self._write(number, block.where(~goes))
        gone = joined(erased)
        self._for_each_id("DELETE FROM ids WHERE owner = ? AND digest = ? AND position = ?", gone)
        return gone

    def _read(self, number: int) -> LiveRecords:
        query = "SELECT block FROM blocks WHERE owner = ? AND number = ?"
        found = self.state.execute(query, self.owner, number)
        return _unpack(found[0][0]) if found else NO_RECORDS

    def _write(self, number: int, records: LiveRecords) -> None:
        self.state.execute("DELETE FROM blocks WHERE owner = ? AND number = ?", self.owner, number)
        if len(records.indices):
            block = _pack(records)
            self.state.execute("INSERT INTO blocks VALUES (?, ?, ?)", self.owner, number, block)

    def _for_each_id(self, statement: str, records: LiveRecords) -> None:
        if self.has_ids:
            pairs = zip(records.labelled(), records.indices.tolist(), strict=True)
            rows = sorted((self.owner, _digest(as_id(item.id)), index) for item, index in pairs)
            with self.state.connection() as sql:
                sql.executemany(statement, rows)
