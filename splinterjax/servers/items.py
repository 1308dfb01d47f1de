"""Byte strings that clients fetch by index."""

import dataclasses
import hashlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import UInt8

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.pytrees import pytree, static
from splinterjax.keys import secret_key
from splinterjax.schemes.lookup import oprf
from splinterjax.schemes.lookup.entries import name_of, seal, unseal
from splinterjax.schemes.lookup.members import as_indices, as_items
from splinterjax.schemes.lookup.messages import ItemTableInfo, key_bytes
from splinterjax.servers.entries import FIRST_ROOM, Entries, identity_of

_FORMAT = 2
# In the first format and in `origin`, a length takes one byte, or this byte and four more.
_LONG = 255


def _as_bytes(position: int, item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if not isinstance(item, bytes | bytearray | memoryview):
        raise TypeError(f"Item {position} must be bytes or text, not {type(item).__name__}.")
    return bytes(item)


def as_byte_strings(items: Iterable[bytes | str]) -> list[bytes]:
    """The items as a table stores them."""
    return [_as_bytes(position, item) for position, item in enumerate(as_items(items, "items"))]


def _number(items: Iterable[bytes | str | None], first: int) -> tuple[dict[int, bytes], int]:
    """The items that are not None by their indices from `first`, and the next free index."""
    given = list(as_items(items, "items"))
    live = {first + at: _as_bytes(at, item) for at, item in enumerate(given) if item is not None}
    return live, first + len(given)


def _keys(indices: Iterable[int], scalar: np.ndarray | None) -> list[bytes] | list[None]:
    names = list(map(name_of, indices))
    if scalar is None:
        return [None] * len(names)
    return oprf.evaluate_all(np.asarray(scalar).tobytes(), names)


def _seal_all(items: dict[int, bytes], scalar: np.ndarray | None) -> dict[int, bytes]:
    return dict(zip(items, map(seal, items.values(), _keys(items, scalar)), strict=True))


def _digest(items: dict[int, bytes], count: int) -> bytes:
    digest = hashlib.sha256()
    for item in items.values():
        is_long = len(item) >= _LONG
        digest.update(bytes([min(len(item), _LONG)]) + len(item).to_bytes(4, "little") * is_long)
        digest.update(item)
    if len(items) < count:
        digest.update(np.array([*items, count], "<i8").tobytes())
    return digest.digest()


def _entries_of_format_1(rows: np.ndarray, count: int) -> Iterator[tuple[int, bytes]]:
    """There a row held every one of its entries after its length, and a removed one as zeros."""
    for home, row in enumerate(map(np.ndarray.tobytes, rows)):
        end = 0
        for index in range(home, count, len(rows)):
            start, length = end + 1, row[end]
            if length == _LONG:
                start, length = start + 4, int.from_bytes(row[start : start + 4], "little")
            if any(entry := row[start : (end := start + length)]):
                yield index, entry


@pytree
class ItemTable:
    """Byte strings that clients fetch by index, one for each slot that they pay.

    Build one with `from_items`. Its memory, and the cost of a fetch, follow the items that have
    not been removed.

    Attributes:
        entries: The sealed items, in the rows that clients fetch.
        scalar: The secret key of the oblivious PRF, or None for a public table.
        identity: A public name for that key.
        origin: A name for the `key` and `items` that `from_items` was given. Unlike `identity`,
            it is the same whenever they are.
    """

    entries: Entries
    scalar: UInt8[np.ndarray, " 32"] | None
    identity: str = static()
    origin: str = static()

    def __repr__(self) -> str:
        return f"ItemTable({self.entries.count} items)"

    @property
    def info(self) -> ItemTableInfo:
        """The public description."""
        entries = self.entries
        return ItemTableInfo(entries.grid, entries.count, self.identity, self.scalar is None)

    @property
    def stored_bytes(self) -> int:
        """The bytes that the items take as they are stored, towards the limit of 2 GiB."""
        return self.entries.stored_bytes

    @classmethod
    def from_items(
        cls, items: Iterable[bytes | str | None], key: Array | None = None, *, public: bool = False
    ) -> "ItemTable":
        """Prepare items for `retrieve`.

        Args:
            items: Byte strings of any lengths, up to 2 GiB in all. Text is stored as UTF-8, and
                None stands for an item that has been removed.
            key: The server's secret key, by default a new one. The items are encrypted under it
                and a random salt, so slots that were paid for one table open no other.
            public: Whether to skip the encryption, so that any client can read the whole table.

        Returns:
            A table in which the items have the indices 0, 1, 2 and so on.

        Raises:
            TypeError: If an item is neither bytes nor text.
            ValueError: If there are no items, or too many bytes.

        >>> sj.ItemTable.from_items(["first", b"second", ""])
        ItemTable(3 items)
        """
        live, count = _number(items, 0)
        if not count:
            raise ValueError("`items` must hold at least one item.")
        source = _digest(live, count)
        if not public:
            seed = key_bytes(secret_key() if key is None else key, "item table")
            source = oprf.derive_key(seed, source)
        return cls._build(live, count, None if public else source, identity_of(source))

    @classmethod
    def _build(
        cls, items: dict[int, bytes], count: int, secret: bytes | None, origin: str
    ) -> "ItemTable":
        scalar, identity = None, origin
        if secret is not None:
            # Without a salt, two tables that start alike would share the keys of later items.
            scalar = np.frombuffer(oprf.derive_key(secret, secrets.token_bytes(32)), np.uint8)
            identity = identity_of(scalar.tobytes())
        entries = Entries.lay_out("items", _seal_all(items, scalar), count, FIRST_ROOM)
        return cls(entries, scalar, identity, origin)

    def add(self, items: Iterable[bytes | str | None]) -> "ItemTable":
        """Add items after the others. Earlier indices keep their meaning.

        Args:
            items: As for `from_items`. The first gets the index `info.count`.

        Returns:
            A new table. This one is unchanged.

        >>> sj.ItemTable.from_items(["first"]).add(["second"])
        ItemTable(2 items)
        """
        live, count = _number(items, self.entries.count)
        entries = self.entries.add(_seal_all(live, self.scalar), count)
        return dataclasses.replace(self, entries=entries)

    def remove(self, indices: ArrayLike) -> "ItemTable":
        """Erase items, and free their room. No index is ever used again.

        Args:
            indices: The items to erase, in any shape. One that is gone already is ignored.

        Returns:
            A new table. This one is unchanged.

        Raises:
            ValueError: If an index has never been given out.

        >>> sj.retrieve(sj.secret_key(), [0, 1], sj.ItemTable.from_items(["a", "b"]).remove([0]))
        [None, b'b']
        """
        erased = set(as_indices(indices, self.entries.count).tolist())
        return dataclasses.replace(self, entries=self.entries.remove(erased)) if erased else self

    def read(self, indices: ArrayLike) -> list[bytes | None]:
        """The owner's own way to read items, with no messages.

        Args:
            indices: The items to read.

        Returns:
            A flat list of them, with None for each that was removed.

        >>> sj.ItemTable.from_items(["a", "b"]).remove([0]).read([1, 0])
        [b'b', None]
        """
        wanted = as_indices(indices, self.entries.count).tolist()
        entries = self.entries.read(wanted)
        items = self._unseal({index: entries[index] for index in wanted if index in entries})
        return list(map(items.get, wanted))

    def _unseal(self, entries: dict[int, bytes]) -> dict[int, Any]:
        items = map(unseal, entries.values(), _keys(entries, self.scalar))
        return dict(zip(entries, items, strict=True))

    def rekeyed(self) -> "ItemTable":
        """The same items at the same indices, which no slot that has been paid so far opens.

        Copies of one table share its keys. Use this before adding other items to a second copy.
        """
        if self.scalar is None:
            return self
        items, secret = self._unseal(self.entries.read()), np.asarray(self.scalar).tobytes()
        return self._build(items, self.entries.count, secret, self.origin)

    def respond(self, key: Array, splinters: Any) -> Any:
        """The server's step: evaluate blinded indices, or hand over rows.

        Args:
            key: Unused, since nothing here is random.
            splinters: One of the requests that `retrieve` sends.
        """
        self.info.reply_like(splinters)
        return self.entries.respond(splinters, self.scalar)

    def to_tensors(self) -> dict[str, np.ndarray]:
        """The arrays that `sj.save` writes. They include the key that opens every item."""
        return {
            "format": np.array(_FORMAT, np.int64),
            "rows": self.entries.rows(),
            "count": np.array(self.entries.count, np.int64),
            "identity": np.frombuffer(bytes.fromhex(self.identity), np.uint8),
            "origin": np.frombuffer(bytes.fromhex(self.origin), np.uint8),
        } | ({} if self.scalar is None else {"scalar": np.asarray(self.scalar)})

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> "ItemTable":
        """The inverse of `to_tensors`.

        Args:
            tensors: What this or any earlier release wrote.
        """
        rows, count, version = tensors["rows"], int(tensors["count"]), int(tensors.get("format", 1))
        if version > _FORMAT:
            raise ValueError(
                f"These items have format {version}; upgrade splinterjax to read them."
            )
        if version == 1:
            old = dict(_entries_of_format_1(rows, count))
            entries = Entries.lay_out("items", old, count, FIRST_ROOM)
        else:
            entries = Entries.from_rows("items", rows, count)
        names = tensors["identity"], tensors.get("origin", tensors["identity"])
        return cls(entries, tensors.get("scalar"), *(name.tobytes().hex() for name in names))
