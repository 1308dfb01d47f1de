"""Fetching items from a server's table without saying which."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import is_concrete, raise_if
from splinterjax.core.pytrees import pytree
from splinterjax.keys import require_secret_key
from splinterjax.schemes.entries import Grid, build, fetch
from splinterjax.schemes.lattice import LatticeReply, LatticeSplinters, Traffic
from splinterjax.schemes.lattice.server import answer
from splinterjax.schemes.lattice.table import Table
from splinterjax.schemes.protocol import Server, server_info


@pytree
class ItemTableInfo:
    """What a client must know in order to ask for an item."""

    grid: Grid

    @property
    def count(self) -> int:
        """How many items there are."""
        return self.grid.count

    def traffic(self, queries: int = 1) -> Traffic:
        """The bytes that retrieving a batch of items moves."""
        return self.grid.traffic(queries)

    def reply_like(self, splinters: Any) -> LatticeReply:
        """The reply, with shapes and types for leaves; an error if `splinters` get none."""
        if not isinstance(splinters, LatticeSplinters):
            raise TypeError(f"An ItemTable cannot answer {type(splinters).__name__}.")
        return self.grid.layout.check(splinters)


def _as_bytes(position: int, item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if not isinstance(item, bytes | bytearray | memoryview):
        raise TypeError(f"Item {position} must be bytes or text, not {type(item).__name__}.")
    return bytes(item)


@pytree
class ItemTable:
    """Byte strings that clients fetch by index. They are not hidden from those clients."""

    info: ItemTableInfo
    table: Table

    def __repr__(self) -> str:
        return f"ItemTable({self.info.count} items)"

    @classmethod
    def from_items(cls, items: Iterable[bytes | str]) -> "ItemTable":
        """Prepare byte strings of any lengths, up to 2 GiB in all. Text is stored as UTF-8.

        >>> sj.ItemTable.from_items(["first", b"second", ""])
        ItemTable(3 items)
        """
        if isinstance(items, str | bytes):
            raise TypeError("`items` must be a collection of items; put a single one in a list.")
        entries = [_as_bytes(position, item) for position, item in enumerate(items)]
        if not entries:
            raise ValueError("`items` must hold at least one item.")
        grid, table = build("items", entries)
        return cls(ItemTableInfo(grid), table)

    def respond(self, key: Array, splinters: Any) -> LatticeReply:
        """Answer splinters that select items."""
        self.info.reply_like(splinters)
        return answer(key, self.table, splinters)


def retrieve(key: Array, indices: ArrayLike, table: Server) -> Any:
    """The items at `indices`, exactly. The server learns only how many were asked for.

    A list of indices gives a list of bytes, a single index gives bytes, and an array such as
    `nearest`'s gives nested lists. Since the result is not an array, this cannot run under `jit`.

    >>> table = sj.ItemTable.from_items(["first", b"second", ""])
    >>> sj.retrieve(sj.secret_key(), [1, 0], table)
    [b'second', b'first']
    """
    key, info = require_secret_key(key), server_info(table, ItemTableInfo)
    if not is_concrete(key, indices):
        raise TypeError("`retrieve` returns bytes, so call it outside jit and vmap.")
    wanted = np.asarray(indices)
    if wanted.size and wanted.dtype.kind not in "iu":
        raise TypeError(f"`indices` must be integers of at most 64 bits, not {wanted.dtype}.")
    flat = wanted.reshape(-1)
    raise_if(
        (flat < 0) | (flat >= info.count),
        f"The index at position {{index}} is out of range: the table has {info.count} items.",
    )
    found = fetch(key, info.grid, flat.astype(int), table)
    return np.array(found, object).reshape(wanted.shape).tolist()
