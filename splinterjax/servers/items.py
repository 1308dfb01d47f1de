"""Byte strings that clients fetch by index."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import UInt8

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.pytrees import pytree, static
from splinterjax.keys import secret_key
from splinterjax.schemes.lookup import oprf
from splinterjax.schemes.lookup.entries import with_length
from splinterjax.schemes.lookup.items import name_of, seal
from splinterjax.schemes.lookup.members import as_indices, as_items
from splinterjax.schemes.lookup.messages import ItemTableInfo, key_bytes
from splinterjax.servers.entries import Entries, identity_of

# Room for the first additions, at about a hundredth more traffic.
_SPARE = 0.02


def _as_bytes(position: int, item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if not isinstance(item, bytes | bytearray | memoryview):
        raise TypeError(f"Item {position} must be bytes or text, not {type(item).__name__}.")
    return bytes(item)


def as_byte_strings(items: Iterable[bytes | str]) -> list[bytes]:
    """The items as a table stores them."""
    return [_as_bytes(position, item) for position, item in enumerate(as_items(items, "items"))]


def _seal_all(items: list[bytes], first: int, scalar: np.ndarray | None) -> list[bytes]:
    if scalar is None:
        return list(map(seal, items))
    names = list(map(name_of, range(first, first + len(items))))
    return list(map(seal, items, oprf.evaluate_all(np.asarray(scalar).tobytes(), names)))


@pytree
class ItemTable:
    """Byte strings that clients fetch by index, one for each slot that they pay."""

    entries: Entries
    scalar: UInt8[np.ndarray, " 32"] | None
    identity: str = static()

    def __repr__(self) -> str:
        return f"ItemTable({self.entries.count} items)"

    @property
    def info(self) -> ItemTableInfo:
        """The public description."""
        entries = self.entries
        return ItemTableInfo(entries.grid, entries.count, self.identity, self.scalar is None)

    @classmethod
    def from_items(
        cls, items: Iterable[bytes | str], key: Array | None = None, *, public: bool = False
    ) -> "ItemTable":
        """Prepare byte strings of any lengths, up to 2 GiB in all. Text is stored as UTF-8.

        Each is encrypted under the server's secret `key`, which is a new one unless given.
        `public=True` skips that, so any client can read the whole table.

        >>> sj.ItemTable.from_items(["first", b"second", ""])
        ItemTable(3 items)
        """
        if not (values := as_byte_strings(items)):
            raise ValueError("`items` must hold at least one item.")
        source, scalar = hashlib.sha256(b"".join(map(with_length, values))).digest(), None
        if not public:
            seed = key_bytes(secret_key() if key is None else key, "item table")
            # Bound to the items: under a reused key, slots paid for one table open no other.
            source = oprf.derive_key(seed, source)
            scalar = np.frombuffer(source, np.uint8)
        entries = Entries.lay_out("items", _seal_all(values, 0, scalar), _SPARE)
        return cls(entries, scalar, identity_of(source))

    def add(self, items: Iterable[bytes | str]) -> "ItemTable":
        """A table with `items` after these. Earlier indices keep their meaning.

        >>> sj.ItemTable.from_items(["first"]).add(["second"])
        ItemTable(2 items)
        """
        sealed = _seal_all(as_byte_strings(items), self.entries.count, self.scalar)
        return dataclasses.replace(self, entries=self.entries.add(sealed)) if sealed else self

    def remove(self, indices: ArrayLike) -> "ItemTable":
        """A table in which the items at `indices` are erased. No index is ever used again.

        >>> sj.retrieve(sj.secret_key(), [0, 1], sj.ItemTable.from_items(["a", "b"]).remove([0]))
        [None, b'b']
        """
        erased = as_indices(indices, self.entries.count).reshape(-1).tolist()
        return dataclasses.replace(self, entries=self.entries.erase(erased)) if erased else self

    def respond(self, key: Array, splinters: Any) -> Any:
        """Evaluate blinded indices, or hand over rows."""
        self.info.reply_like(splinters)
        return self.entries.respond(key, splinters, self.scalar)

    def to_tensors(self) -> dict[str, np.ndarray]:
        """The arrays that `sj.save` writes. They include the key that opens every item."""
        return {
            "rows": np.asarray(self.entries.rows),
            "filled": np.asarray(self.entries.filled, np.int64),
            "count": np.array(self.entries.count, np.int64),
            "identity": np.frombuffer(bytes.fromhex(self.identity), np.uint8),
        } | ({} if self.scalar is None else {"scalar": np.asarray(self.scalar)})

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> "ItemTable":
        """The inverse of `to_tensors`."""
        count = int(tensors["count"])
        entries = Entries.from_rows(tensors["rows"], tensors["filled"], "items", count)
        return cls(entries, tensors.get("scalar"), tensors["identity"].tobytes().hex())
