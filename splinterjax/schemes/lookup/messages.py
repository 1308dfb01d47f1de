"""The messages that item tables and sets share.

A client has the server's oblivious PRF evaluated at what it wants, which is all that it pays for.
It also gets rows of a table, privately or all together, which are of no use without the PRF.
"""

import dataclasses
import zlib
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt8, UInt32

from splinterjax.core.checks import is_concrete, require_choice, require_count
from splinterjax.core.pytrees import pytree, static
from splinterjax.keys import bind_key
from splinterjax.keys.secret import KEY_WORDS
from splinterjax.schemes.lattice import ring
from splinterjax.schemes.lookup.grid import MASK_WORDS, RECEIPT_BYTES, Grid
from splinterjax.schemes.lookup.oprf import ELEMENT_BYTES
from splinterjax.schemes.messages import (
    SMALL_SLOTS,
    Info,
    Limits,
    Message,
    OutdatedError,
    Request,
    Traffic,
    leaf_like,
    require_at_most,
    require_like,
)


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

    slots_per_query = SMALL_SLOTS

    @property
    def slots(self) -> int:
        """How many items the reply lets the client read or test."""
        return len(self.elements)


@pytree
class RowSplinters(Message):
    """Lattice ciphertexts that each select a row, and the seed of their shared masks."""

    seed: UInt32[np.ndarray, " 8"]
    bodies: UInt32[np.ndarray, "queries chunks packed"]


@pytree
class RowsRequest(Request):
    """A request for the rows that `splinters` select, or without them for every row."""

    splinters: RowSplinters | None
    grid: Grid
    operation: str = static()
    identity: str = static()

    @property
    def slots(self) -> int:
        """None: a client may download any encrypted row without spending its budget."""
        return 0

    def require_within(self, limits: Limits) -> None:
        """Refuse too many queries."""
        if self.splinters is not None:
            require_at_most(self.splinters.bodies.shape[0], limits.batch, "The batch", "max_batch")


@pytree
class BytesReply(Message):
    """Evaluated elements, or every row."""

    data: UInt8[np.ndarray, "rows bytes"]
    receipt: UInt32[np.ndarray, ""]


@pytree
class RowsReply(Message):
    """The ciphertexts of the selected rows: masks that they share, and a body for each word."""

    masks: UInt32[np.ndarray, "blocks packed"]
    bodies: UInt32[np.ndarray, "queries words"]
    receipt: UInt32[np.ndarray, ""]


def receipt_for(request: Elements | RowsRequest, *answer: np.ndarray) -> np.ndarray:
    """A checksum of the table's identity, the request and the rest of the reply.

    It catches accidents, and proves nothing. It reads nothing that is private.
    """
    checksum = zlib.crc32(request.identity.encode())
    for array in (*jax.tree.leaves(request), *answer):
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).data, checksum)
    return np.array(checksum, np.uint32)


@pytree
class LookupInfo(Info):
    """The public description of an item table or a set.

    Attributes:
        grid: The shape of its rows, which changes as the table grows and shrinks.
        count: How many indices have been given out, or for a set how many buckets it has.
        identity: A name that lasts until the table is built anew, under another PRF.
        public: Whether the entries are in the clear, so that no PRF is needed.
    """

    grid: Grid
    count: int = static()
    identity: str = static()
    public: bool = static(default=False)

    requests = (Elements, RowsRequest)

    def elements(self, elements: Any) -> Elements:
        """The request to evaluate the PRF."""
        return Elements(elements, self.grid.operation, self.identity)

    def rows(self, splinters: RowSplinters | None) -> RowsRequest:
        """The request for some rows, or for all."""
        return RowsRequest(splinters, self.grid, self.grid.operation, self.identity)

    def downloads(self, items: int) -> bool:
        """Whether all the rows are fewer bytes than privately fetching one for each item."""
        return self.grid.size <= self.grid.traffic(items).total

    def traffic(self, queries: int = 1) -> Traffic:
        """The bytes that retrieving or testing a batch of `queries` items moves."""
        everything = Traffic(0, self.grid.size + RECEIPT_BYTES)
        up, down = everything if self.downloads(queries) else self.grid.traffic(queries)
        if self.public:
            return Traffic(up, down)
        elements = queries * ELEMENT_BYTES
        return Traffic(up + elements, down + elements + RECEIPT_BYTES)

    def reply_like(self, request: Any) -> Any:
        """The reply, with shapes and types for leaves; an error if `request` gets none."""
        if not isinstance(request, self.requests):
            raise TypeError(f"An item table or a set cannot answer {type(request).__name__}.")
        if request.identity != self.identity:
            raise ValueError("The request was made from the `info` of another table.")
        if isinstance(request, Elements):
            if self.public:
                raise ValueError("A public table has no function to evaluate.")
            data = leaf_like(*request.elements.shape[:1], ELEMENT_BYTES, dtype=np.uint8)
            require_like(request, self.elements(data), "splinters")
        elif dataclasses.astuple(request.grid) != dataclasses.astuple(self.grid):
            raise OutdatedError("The table has changed its shape since its `info` was read.")
        elif request.splinters is not None:
            queries = max(sum(request.splinters.bodies.shape[:1]), 1)
            require_like(request.splinters, self.splinters_like(queries), "splinters")
            masks = leaf_like(self.grid.packing(queries).blocks, MASK_WORDS)
            return RowsReply(masks, leaf_like(queries, self.grid.words), leaf_like())
        else:
            data = leaf_like(self.grid.rows, 2 * self.grid.words, dtype=np.uint8)
        return BytesReply(data, leaf_like())

    def splinters_like(self, queries: int) -> RowSplinters:
        """Splinters for a batch of rows, with shapes and types for leaves."""
        chunks = self.grid.packing(queries).chunks
        return RowSplinters(leaf_like(KEY_WORDS), leaf_like(queries, chunks, ring.PACKED_WORDS))

    def examples(self) -> list[Request]:
        """A query for one row, unless even one item is cheaper to download."""
        return [self.rows(None if self.downloads(1) else self.splinters_like(1))]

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
