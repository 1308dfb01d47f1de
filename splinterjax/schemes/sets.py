"""The messages of a test of membership."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Int16, UInt8

from splinterjax.core.checks import is_concrete, require_choice
from splinterjax.core.pytrees import pytree
from splinterjax.keys import bind_key
from splinterjax.schemes import oprf
from splinterjax.schemes.entries import Grid
from splinterjax.schemes.lattice import LatticeSplinters, Traffic
from splinterjax.schemes.messages import (
    SMALL_SLOTS,
    Info,
    Limits,
    Message,
    Request,
    require_at_most,
    require_like,
)

# A stranger matches one of a bucket's fingerprints with chance at most 1024 / 2^40 = 9.3e-10.
FINGERPRINT_BYTES = 5
MEAN_BUCKET = 1024

_OUTPUT = np.dtype([("bucket", "<u8"), ("fingerprint", f"S{FINGERPRINT_BYTES}"), ("rest", "V51")])


@pytree
class SetElements(Request):
    """Group elements: the client's blinded items, or in a reply those times the server's key."""

    elements: UInt8[Array | np.ndarray, "items 32"]

    operation = "members"

    @property
    def slots(self) -> int:
        """How many items the reply lets the client test, which is what a budget counts."""
        return len(self.elements)

    def require_within(self, limits: Limits) -> None:
        """Refuse too many elements."""
        require_at_most(self.slots, SMALL_SLOTS * limits.batch, "The batch", "--max-batch")


@pytree
class AllBucketsRequest(Request):
    """A request for every fingerprint. Without `SetElements` they tell the client nothing."""

    operation = "buckets"

    @property
    def slots(self) -> int:
        """No item can be tested with the reply alone."""
        return 0


@pytree
class AllBuckets(Message):
    """The table of buckets, in the clear."""

    words: Int16[Array, "words rows"]


@pytree
class ItemSetInfo(Info):
    """What a client must know in order to test an item."""

    grid: Grid

    requests = (SetElements, AllBucketsRequest, LatticeSplinters)
    operations = ("members", "buckets")

    def downloads(self, items: int) -> bool:
        """Whether all the buckets are fewer bytes than privately fetching one for each item."""
        return 2 * self.grid.rows * self.grid.words <= self.grid.traffic(items).total

    def traffic(self, items: int = 1) -> Traffic:
        """The bytes that testing a batch of items moves."""
        everything = Traffic(0, 2 * self.grid.rows * self.grid.words)
        up, down = everything if self.downloads(items) else self.grid.traffic(items)
        return Traffic(up + items * oprf.ELEMENT_BYTES, down + items * oprf.ELEMENT_BYTES)

    def reply_like(self, splinters: Any) -> Any:
        """The reply, with shapes and types for leaves; an error if `splinters` get none."""
        like: Any = jax.ShapeDtypeStruct
        if isinstance(splinters, LatticeSplinters):
            return self.grid.layout.check(splinters)
        if isinstance(splinters, AllBucketsRequest):
            return AllBuckets(like((self.grid.words, self.grid.rows), np.int16))
        if not isinstance(splinters, SetElements):
            raise TypeError(f"An ItemSet cannot answer {type(splinters).__name__}.")
        expected = SetElements(like((*splinters.elements.shape[:1], oprf.ELEMENT_BYTES), np.uint8))
        require_like(splinters, expected, "splinters")
        return expected

    def price(self, request: Request) -> int:
        """Buckets say nothing without the set's function, whose evaluation is what is charged."""
        return 0 if request.operation == "buckets" else request.slots

    def examples(self) -> list[Request]:
        """A query for one row."""
        return [self.grid.layout.splinters_like(1)]

    def require_valid(self) -> None:
        """Refuse the grid of another kind of table."""
        require_choice(self.grid.operation, "operation", ["buckets"])


def key_bytes(key: Array, label: str) -> bytes:
    if not is_concrete(key):
        raise TypeError("Sets hold bytes, so use them outside jit and vmap.")
    return np.asarray(jax.random.key_data(bind_key(key, label)), "<u4").tobytes()


def split(data: bytes, length: int) -> list[bytes]:
    return [data[start : start + length] for start in range(0, len(data), length)]


def to_message(elements: bytes) -> SetElements:
    return SetElements(np.frombuffer(elements, np.uint8).reshape(-1, oprf.ELEMENT_BYTES))


def from_message(message: SetElements) -> list[bytes]:
    return split(np.asarray(message.elements).tobytes(), oprf.ELEMENT_BYTES)


def locate(outputs: bytes, buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """The bucket and the fingerprint of each of the PRF's outputs."""
    fields = np.frombuffer(outputs, _OUTPUT)
    return (fields["bucket"] % buckets).astype(np.int64), fields["fingerprint"]
