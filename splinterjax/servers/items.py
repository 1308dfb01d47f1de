"""Byte strings that clients fetch by index."""

from collections.abc import Iterable
from typing import Any

from jax import Array

from splinterjax.core.pytrees import pytree
from splinterjax.schemes.entries import build
from splinterjax.schemes.items import ItemTableInfo
from splinterjax.schemes.lattice import LatticeReply
from splinterjax.schemes.lattice.server import answer
from splinterjax.schemes.lattice.table import Table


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
