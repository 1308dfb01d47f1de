"""The rows that item tables and sets hold, and the answers that both give."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Int, UInt8

from splinterjax.core.integers import ceil_div
from splinterjax.core.pytrees import pytree, static
from splinterjax.schemes.lattice.server import answer
from splinterjax.schemes.lattice.table import Table, make_table, replace_rows
from splinterjax.schemes.lookup import oprf
from splinterjax.schemes.lookup.entries import Grid, choose_grid, places_in, with_length
from splinterjax.schemes.lookup.messages import (
    BytesReply,
    Elements,
    RowsRequest,
    from_array,
    receipt_for,
    to_array,
)

# A new grid costs a rebuild and a compilation, so a table that has outgrown one gets room.
_ROOM_TO_GROW = 0.25
_LEAST_ROOM_BYTES = 2**14


def identity_of(secret: bytes) -> str:
    """A public name for the table that is built from `secret`."""
    return hashlib.sha256(b"identity" + secret).hexdigest()[:32]


@pytree
class Entries:
    """`count` byte strings in rows, of which `filled` bytes are in use, and the same as a table."""

    rows: UInt8[np.ndarray, "rows bytes"]
    filled: Int[np.ndarray, " rows"]
    table: Table
    operation: str = static()
    count: int = static()

    @property
    def grid(self) -> Grid:
        """The public shape."""
        return Grid(self.operation, len(self.rows), self.rows.shape[1] // 2)

    @classmethod
    def from_rows(cls, rows: Any, filled: Any, operation: str, count: int) -> "Entries":
        """Prepare rows that are laid out already."""
        table = make_table(operation, np.ascontiguousarray(rows.view("<i2").T))
        return cls(rows, filled, table, operation, count)

    @classmethod
    def lay_out(cls, operation: str, entries: Iterable[bytes], spare: float = 0.0) -> "Entries":
        """Choose a grid for at least one entry, and fill it."""
        stored = list(map(with_length, entries))
        grid = choose_grid(operation, np.fromiter(map(len, stored), np.int64), spare)
        rows, filled = np.zeros((grid.rows, 2 * grid.words), np.uint8), np.zeros(grid.rows, int)
        _append(rows, filled, 0, stored)
        return cls.from_rows(rows, filled, operation, len(stored))

    def add(self, entries: Sequence[bytes]) -> "Entries":
        """These entries after the others, in the same grid if they fit."""
        stored, filled = list(map(with_length, entries)), np.array(self.filled)
        homes = (self.count + np.arange(len(stored))) % len(filled)
        needed = filled + np.bincount(homes, list(map(len, stored)), len(filled))
        if needed.max() > self.rows.shape[1]:
            spare = max(_ROOM_TO_GROW, _LEAST_ROOM_BYTES / needed.sum())
            return self.lay_out(self.operation, [*self._all(), *entries], spare)
        _append(rows := np.array(self.rows), filled, self.count, stored)
        return self._rewritten(rows, filled, self.count + len(stored))

    def erase(self, indices: Iterable[int]) -> "Entries":
        """Zeros in place of the entries at `indices`."""
        rows = np.array(self.rows)
        for position, home in (divmod(index, len(rows)) for index in indices):
            rows[home, places_in(rows[home].tobytes(), position + 1)[position]] = 0
        return self._rewritten(rows, self.filled, self.count)

    def _rewritten(self, rows: np.ndarray, filled: np.ndarray, count: int) -> "Entries":
        """Other rows in the same grid. Only the table's segments that differ are built again."""
        words = rows.view("<i2")
        changed = np.flatnonzero((words != self.rows.view("<i2")).any(axis=0))
        table = replace_rows(self.table, changed, words[:, changed].T)
        return Entries(rows, filled, table, self.operation, count)

    def _all(self) -> list[bytes]:
        """Every entry, with those that were erased now empty."""
        entries, rows = [b""] * self.count, len(self.rows)
        for home, row in enumerate(map(np.ndarray.tobytes, np.asarray(self.rows))):
            places = places_in(row, ceil_div(self.count - home, rows))
            entries[home::rows] = [row[place] if any(row[place]) else b"" for place in places]
        return entries

    def respond(self, key: Array, request: Elements | RowsRequest, scalar: Any) -> Any:
        """Answer a checked request. `scalar` is the key of the PRF."""
        if isinstance(request, Elements):
            multiply = partial(oprf.multiply, np.asarray(scalar).tobytes())
            data = to_array(oprf.in_parallel(multiply, from_array(request.elements)))
        elif request.splinters is not None:
            return answer(key, self.table, request.splinters)
        else:
            data = self.rows
        return BytesReply(data, receipt_for(request, data))


def _append(rows: np.ndarray, filled: np.ndarray, first: int, stored: list[bytes]) -> None:
    for offset in range(min(len(stored), len(rows))):
        home, data = (first + offset) % len(rows), b"".join(stored[offset :: len(rows)])
        rows[home, filled[home] : filled[home] + len(data)] = np.frombuffer(data, np.uint8)
        filled[home] += len(data)
