"""The rows that item tables and sets hold, and the answers that both give."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import UInt8

from splinterjax.core.numerics import ceil_div
from splinterjax.core.pytrees import pytree, static
from splinterjax.schemes.lookup import oprf
from splinterjax.schemes.lookup.entries import LENGTH_BYTES, pack_row, unpack_row
from splinterjax.schemes.lookup.grid import Grid, choose_grid
from splinterjax.schemes.lookup.messages import (
    BytesReply,
    Elements,
    RowsReply,
    RowsRequest,
    from_array,
    receipt_for,
    to_array,
)
from splinterjax.schemes.lookup.rows import Strip, answer_rows, cut_into_strips

# Room for the first additions, at a hundredth or two more traffic.
FIRST_ROOM = 0.03
# A new grid costs a rebuild and a compilation, so a table that has outgrown one gets more room.
_ROOM_TO_GROW = 0.25
# A table is laid out anew once that would shrink it to this share of its size.
_SHRINK_TO = 0.7


def identity_of(secret: bytes) -> str:
    """A public name for the table that is built from `secret`."""
    return hashlib.sha256(b"identity" + secret).hexdigest()[:32]


def _grid_for(operation: str, entries: Mapping[int, bytes]) -> Grid:
    lengths = np.fromiter(map(len, entries.values()), np.int64)
    return choose_grid(operation, np.fromiter(entries, np.int64), lengths)


def _by_row(entries: Mapping[int, Any], rows: int) -> dict[int, dict[int, Any]]:
    grouped: dict[int, dict[int, Any]] = defaultdict(dict)
    for index, entry in entries.items():
        grouped[index % rows][index // rows] = entry
    return grouped


def _as_array(rows: list[bytes], words: int) -> UInt8[np.ndarray, "rows bytes"]:
    return np.array(rows, f"S{2 * words}").view(np.uint8).reshape(len(rows), 2 * words)


@pytree
class Entries:
    """Numbered byte strings in the rows of a grid. Of `count` numbers, the removed take no room."""

    strips: tuple[Strip, ...]
    grid: Grid
    count: int = static()

    @classmethod
    def from_rows(cls, operation: str, rows: np.ndarray, count: int) -> "Entries":
        """Prepare rows of bytes that are laid out already."""
        grid = Grid(operation, len(rows), rows.shape[1] // 2)
        return cls(cut_into_strips(grid, rows.view("<i2")), grid, count)

    @classmethod
    def lay_out(
        cls, operation: str, entries: Mapping[int, bytes], count: int, room: float = 0.0
    ) -> "Entries":
        """Choose a grid and fill it. Its rows are longer than they need be by the share `room`."""
        rows = _grid_for(operation, entries).rows
        grouped = _by_row(entries, rows)
        packed = [pack_row(grouped[home]) for home in range(rows)]
        words = ceil_div(int(max(map(len, packed)) * (1 + room)), 2)
        return cls.from_rows(operation, _as_array(packed, words), count)

    def rows(self, homes: Any = slice(None)) -> UInt8[np.ndarray, "rows bytes"]:
        """A copy of the rows at `homes`, or of all."""
        words = np.hstack([np.asarray(strip.words)[homes] for strip in self.strips])
        return words[:, : self.grid.words].view(np.uint8)

    @property
    def stored_bytes(self) -> int:
        """The bytes of the rows, without their padding."""
        lengths = np.asarray(self.strips[0].words)[:, : LENGTH_BYTES // 2]
        return int(lengths.view("<u4").sum()) + LENGTH_BYTES * self.grid.rows

    def read(self, indices: Iterable[int] | None = None) -> dict[int, bytes]:
        """The entries in the rows that hold `indices`, or in all rows."""
        rows = self.grid.rows
        homes = list(range(rows) if indices is None else {index % rows for index in indices})
        return {
            position * rows + home: entry
            for home, row in zip(homes, self.rows(homes), strict=True)
            for position, entry in unpack_row(row.tobytes()).items()
        }

    def add(self, entries: Mapping[int, bytes], count: int) -> "Entries":
        """These and more `entries`, with `count` numbers in all, in the same grid if they fit."""
        changed = self._pack(entries, self.read(entries) | dict(entries))
        if max(map(len, changed.values()), default=0) <= 2 * self.grid.words:
            return dataclasses.replace(self._rewrite(changed), count=count)
        return self.lay_out(self.grid.operation, self.read() | dict(entries), count, _ROOM_TO_GROW)

    def remove(self, indices: set[int]) -> "Entries":
        """These entries without those at `indices`, in a smaller grid if enough have gone."""
        kept = {index: entry for index, entry in self.read(indices).items() if index not in indices}
        smaller, most = self._rewrite(self._pack(indices, kept)), _SHRINK_TO * self.grid.size
        # Uneven entries fill any grid poorly, so only a choice of grid shows what can be saved.
        if smaller.stored_bytes > most:
            return smaller
        if _grid_for(self.grid.operation, entries := smaller.read()).size > most:
            return smaller
        return self.lay_out(self.grid.operation, entries, self.count, FIRST_ROOM)

    def _pack(self, indices: Iterable[int], entries: Mapping[int, bytes]) -> dict[int, bytes]:
        """The rows that hold `indices`, filled with `entries`."""
        grouped = _by_row(entries, self.grid.rows)
        return {home: pack_row(grouped[home]) for home in {i % self.grid.rows for i in indices}}

    def _rewrite(self, rows: dict[int, bytes]) -> "Entries":
        """Other contents for some rows. A strip in which nothing differs keeps its transform."""
        homes, length = list(rows), self.strips[0].words.shape[1]
        words = _as_array(list(rows.values()), length * len(self.strips)).view("<i2")
        strips = list(self.strips)
        for number, part in enumerate(np.hsplit(words, len(strips))):
            if (part != np.asarray(strips[number].words)[homes]).any():
                strips[number] = Strip(np.array(strips[number].words), strips[number].width)
                strips[number].words[homes] = part
        return dataclasses.replace(self, strips=tuple(strips))

    def respond(self, request: Elements | RowsRequest, scalar: Any) -> BytesReply | RowsReply:
        """Answer a checked request. `scalar` is the key of the PRF."""
        if isinstance(request, Elements):
            evaluate = partial(oprf.scalar_multiply, np.asarray(scalar).tobytes())
            data = to_array(oprf.in_parallel(evaluate, from_array(request.elements)))
        elif request.splinters is not None:
            masks, bodies = answer_rows(self.grid, self.strips, request.splinters)
            return RowsReply(masks, bodies, receipt_for(request, masks, bodies))
        else:
            data = self.rows()
        return BytesReply(data, receipt_for(request, data))
