"""Asking whether items are in a server's set, with neither side showing its own.

The set is stored as fingerprints under the server's oblivious PRF, in buckets. The client has the
PRF evaluated at its items, then looks in their buckets, fetched privately or all together.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Int16, UInt8

from splinterjax.core.checks import is_concrete
from splinterjax.core.integers import ceil_div
from splinterjax.core.pytrees import pytree
from splinterjax.keys import bind_key, require_secret_key, secret_key
from splinterjax.schemes import oprf
from splinterjax.schemes.entries import Grid, build, fetch
from splinterjax.schemes.lattice import LatticeSplinters, Traffic
from splinterjax.schemes.lattice.messages import require_like
from splinterjax.schemes.lattice.server import answer
from splinterjax.schemes.lattice.table import Table
from splinterjax.schemes.protocol import Server, ask, server_info
from splinterjax.tasks.members import digests

# A stranger matches one of a bucket's fingerprints with chance at most 1024 / 2^40 = 9.3e-10.
FINGERPRINT_BYTES = 5
MEAN_BUCKET = 1024

_OUTPUT = np.dtype([("bucket", "<u8"), ("fingerprint", f"S{FINGERPRINT_BYTES}"), ("rest", "V51")])


@pytree
class SetElements:
    """Group elements: the client's blinded items, or in a reply those times the server's key."""

    elements: UInt8[Array | np.ndarray, "items 32"]

    @property
    def slots(self) -> int:
        """How many items the reply lets the client test, which is what a budget counts."""
        return len(self.elements)


@pytree
class AllBucketsRequest:
    """A request for every fingerprint. Without `SetElements` they tell the client nothing."""

    @property
    def slots(self) -> int:
        """No item can be tested with the reply alone."""
        return 0


@pytree
class AllBuckets:
    """The table of buckets, in the clear."""

    words: Int16[Array, "words rows"]


@pytree
class ItemSetInfo:
    """What a client must know in order to test an item."""

    grid: Grid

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


def _key_bytes(key: Array, label: str) -> bytes:
    if not is_concrete(key):
        raise TypeError("Sets hold bytes, so use them outside jit and vmap.")
    return np.asarray(jax.random.key_data(bind_key(key, label)), "<u4").tobytes()


def _split(data: bytes, length: int) -> list[bytes]:
    return [data[start : start + length] for start in range(0, len(data), length)]


def _to_message(elements: bytes) -> SetElements:
    return SetElements(np.frombuffer(elements, np.uint8).reshape(-1, oprf.ELEMENT_BYTES))


def _from_message(message: SetElements) -> list[bytes]:
    return _split(np.asarray(message.elements).tobytes(), oprf.ELEMENT_BYTES)


def _locate(outputs: bytes, buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """The bucket and the fingerprint of each of the PRF's outputs."""
    fields = np.frombuffer(outputs, _OUTPUT)
    return (fields["bucket"] % buckets).astype(np.int64), fields["fingerprint"]


@pytree
class ItemSet:
    """A set whose members a client can test only by asking, one item at a time or in batches."""

    info: ItemSetInfo
    table: Table
    scalar: UInt8[np.ndarray, " 32"]

    def __repr__(self) -> str:
        return "ItemSet(<hidden>)"

    @classmethod
    def from_items(cls, key: Array, members: Iterable[Any]) -> "ItemSet":
        """Prepare strings, bytes, numbers or rows of them, under the server's own secret key.

        Duplicates count once. Numbers match by value, whatever their type, and text matches its
        UTF-8 bytes.

        >>> sj.ItemSet.from_items(sj.secret_key(), ["ada", "grace"])
        ItemSet(<hidden>)
        """
        seed = _key_bytes(require_secret_key(key), "item set")
        inputs = sorted(set(digests(members, "members")))
        # Bound to the members: under a reused key, answers for one set say nothing of another.
        scalar = oprf.derive_key(seed, hashlib.sha256(b"".join(inputs)).digest())
        count = max(ceil_div(len(inputs), MEAN_BUCKET), 1)
        outputs = oprf.in_parallel(lambda message: oprf.evaluate(scalar, message), inputs)
        buckets, fingerprints = _locate(outputs, count)
        # Sorted, so that a fingerprint's place says nothing of its member.
        order = np.lexsort((fingerprints, buckets))
        parts = np.split(fingerprints[order], np.searchsorted(buckets[order], range(1, count)))
        grid, table = build("buckets", [part.tobytes() for part in parts])
        return cls(ItemSetInfo(grid), table, np.frombuffer(scalar, np.uint8))

    def respond(self, key: Array, splinters: Any) -> Any:
        """Evaluate blinded items, or hand over buckets."""
        self.info.reply_like(splinters)
        if isinstance(splinters, LatticeSplinters):
            return answer(key, self.table, splinters)
        if isinstance(splinters, AllBucketsRequest):
            return AllBuckets(self.table.rows)
        scalar = np.asarray(self.scalar).tobytes()
        elements = _from_message(splinters)
        return _to_message(oprf.in_parallel(lambda point: oprf.multiply(scalar, point), elements))


def _ask(key: Array, server: Server, info: ItemSetInfo, request: Any) -> Any:
    reply = ask(key, server, request)
    require_like(reply, info.reply_like(request), "reply")
    return reply


def contains(key: Array, items: Iterable[Any], item_set: Server) -> Bool[np.ndarray, " items"]:
    """Whether each item is in the server's set. The server learns only how many were asked.

    A member is always found, and any other item matches with chance below 1e-9. The result
    selects the intersection of two sets. An array's items are its rows.

    >>> members = sj.ItemSet.from_items(sj.secret_key(), ["ada", "grace", 7])
    >>> sj.contains(sj.secret_key(), ["grace", "alan", 7.0], members)
    array([ True, False,  True])
    """
    key, info = require_secret_key(key), server_info(item_set, ItemSetInfo)
    inputs = digests(items, "items")
    if not inputs:
        return np.zeros(0, bool)
    # Bound to the whole batch: a reused key shows only that two batches were equal.
    entropy = hashlib.shake_256(b"".join([_key_bytes(key, "contains"), *inputs]))
    spare, *uniform = _split(entropy.digest(64 * (len(inputs) + 1)), 64)
    key, blinds = secret_key(spare[:32]), [oprf.scalar_from(each) for each in uniform]

    request = _to_message(oprf.in_parallel(oprf.blind, blinds, inputs))
    evaluated = _from_message(_ask(key, item_set, info, request))
    outputs = oprf.in_parallel(oprf.finalize, blinds, inputs, evaluated)
    buckets, fingerprints = _locate(outputs, info.grid.count)

    if info.downloads(len(inputs)):
        rows = np.asarray(_ask(key, item_set, info, AllBucketsRequest()).words).T.copy()
        held = {b: info.grid.entry(rows[b // info.grid.per_row], b) for b in set(buckets.tolist())}
    else:
        held = dict(zip(buckets.tolist(), fetch(key, info.grid, buckets, item_set), strict=True))
    stored = {b: np.frombuffer(entry, fingerprints.dtype) for b, entry in held.items()}
    found = np.zeros(len(inputs), bool)
    for position, bucket in enumerate(buckets.tolist()):
        wanted = fingerprints[position : position + 1]
        after = stored[bucket].searchsorted(wanted)[0]
        found[position] = stored[bucket][after : after + 1].tobytes() == wanted.tobytes()
    return found
