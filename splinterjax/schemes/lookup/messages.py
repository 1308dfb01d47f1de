"""The messages that item tables and sets share.

A client has the server's oblivious PRF evaluated at what it wants, which is all that it pays for.
It also gets rows of a table, privately or all together, which are of no use without the PRF.
"""

import zlib
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt8, UInt32

from splinterjax.core.checks import is_concrete, require_choice, require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.keys import bind_key
from splinterjax.schemes.lattice import LatticeSplinters, Traffic
from splinterjax.schemes.lookup.entries import Grid
from splinterjax.schemes.lookup.oprf import ELEMENT_BYTES
from splinterjax.schemes.messages import (
    SMALL_SLOTS,
    Info,
    Limits,
    Message,
    OutdatedError,
    Request,
    require_at_most,
    require_like,
)

_RECEIPT_BYTES = 4
_like: Any = jax.ShapeDtypeStruct


def key_bytes(key: jax.Array, label: str) -> bytes:
    """32 secret bytes that follow from a secret key and a label."""
    bound = bind_key(key, label)
    if not is_concrete(bound):
        raise TypeError("Items and sets hold bytes, so use them outside jit and vmap.")
    return np.asarray(jax.random.key_data(bound), "<u4").tobytes()


def to_array(elements: list[bytes]) -> np.ndarray:
    """Elements as the rows of a message's array."""
    return np.frombuffer(b"".join(elements), np.uint8).reshape(-1, ELEMENT_BYTES)


def from_array(elements: np.ndarray) -> list[bytes]:
    """The inverse of `to_array`."""
    return [row.tobytes() for row in np.asarray(elements)]


@pytree
class Elements(Request):
    """Blinded inputs of the PRF of the table that `identity` names."""

    elements: UInt8[np.ndarray, "items 32"]
    operation: str = static()
    identity: str = static()

    @property
    def slots(self) -> int:
        """How many items the reply lets the client read or test."""
        return len(self.elements)

    def require_within(self, limits: Limits) -> None:
        """Refuse too many elements."""
        require_at_most(self.slots, SMALL_SLOTS * limits.batch, "The batch", "--max-batch")


@pytree
class RowsRequest(Request):
    """A request for the rows that `splinters` select, or without them for every row."""

    splinters: LatticeSplinters | None
    grid: Grid
    operation: str = static()
    identity: str = static()

    @property
    def slots(self) -> int:
        """Rows are free."""
        return 0

    def require_within(self, limits: Limits) -> None:
        """Refuse too many queries."""
        if self.splinters is not None:
            self.splinters.require_within(limits)


@pytree
class BytesReply(Message):
    """Evaluated elements, or every row. The receipt catches accidents, and proves nothing."""

    data: UInt8[np.ndarray, "rows bytes"]
    receipt: UInt32[np.ndarray, ""]


def receipt_for(request: Elements | RowsRequest, data: np.ndarray) -> np.ndarray:
    """A checksum of the table's identity, the request and the reply."""
    checksum = zlib.crc32(request.identity.encode())
    for array in (*jax.tree.leaves(request), data):
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, checksum)
    return np.array(checksum, np.uint32)


@pytree
class LookupInfo(Info):
    """A table of `count` entries. `identity` lasts until it is built anew, under another PRF."""

    grid: Grid
    count: int = static()
    identity: str = static()
    public: bool = static(default=False)

    requests = (Elements, RowsRequest)

    def elements(self, elements: Any) -> Elements:
        """The request to evaluate the PRF."""
        return Elements(elements, self.grid.operation, self.identity)

    def rows(self, splinters: LatticeSplinters | None) -> RowsRequest:
        """The request for some rows, or for all."""
        return RowsRequest(splinters, self.grid, self.grid.operation, self.identity)

    def downloads(self, items: int) -> bool:
        """Whether all the rows are fewer bytes than privately fetching one for each item."""
        return self.grid.size <= self.grid.traffic(items).total

    def traffic(self, queries: int = 1) -> Traffic:
        """The bytes that retrieving or testing a batch of items moves."""
        everything = Traffic(0, self.grid.size + _RECEIPT_BYTES)
        up, down = everything if self.downloads(queries) else self.grid.traffic(queries)
        if self.public:
            return Traffic(up, down)
        elements = queries * ELEMENT_BYTES
        return Traffic(up + elements, down + elements + _RECEIPT_BYTES)

    def reply_like(self, request: Any) -> Any:
        """The reply, with shapes and types for leaves; an error if `request` gets none."""
        if not isinstance(request, self.requests):
            raise TypeError(f"An item table or a set cannot answer {type(request).__name__}.")
        if request.identity != self.identity:
            raise ValueError("The request was made from the `info` of another table.")
        if isinstance(request, Elements):
            if self.public:
                raise ValueError("A public table has no function to evaluate.")
            data = _like((*request.elements.shape[:1], ELEMENT_BYTES), np.uint8)
            require_like(request, self.elements(data), "splinters")
        elif request.grid.layout != self.grid.layout:
            raise OutdatedError("The table has grown since its `info` was read.")
        elif request.splinters is not None:
            return self.grid.layout.check(request.splinters)
        else:
            data = _like((self.grid.rows, 2 * self.grid.words), np.uint8)
        return BytesReply(data, _like((), np.uint32))

    def examples(self) -> list[Request]:
        """A query for one row, unless even one item is cheaper to download."""
        return [self.rows(None if self.downloads(1) else self.grid.layout.splinters_like(1))]

    def require_valid(self) -> None:
        """Refuse a description that no real table has."""
        require_choice(self.grid.operation, "operation", self.operations)
        require_count(self.count, "count")


@pytree
class ItemTableInfo(LookupInfo):
    """What a client must know in order to ask for an item. `count` includes removed items."""

    operations = ("items",)
    account = "items"


@pytree
class ItemSetInfo(LookupInfo):
    """What a client must know in order to test an item. Its entries are buckets."""

    operations = ("members",)
