"""A set whose members a client can test only by asking."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import UInt8

from splinterjax.core.integers import ceil_div
from splinterjax.core.pytrees import pytree
from splinterjax.keys import require_secret_key
from splinterjax.schemes import oprf
from splinterjax.schemes.entries import build
from splinterjax.schemes.lattice import LatticeSplinters
from splinterjax.schemes.lattice.server import answer
from splinterjax.schemes.lattice.table import Table
from splinterjax.schemes.members import digests
from splinterjax.schemes.sets import (
    MEAN_BUCKET,
    AllBuckets,
    AllBucketsRequest,
    ItemSetInfo,
    from_message,
    key_bytes,
    locate,
    to_message,
)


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
        seed = key_bytes(require_secret_key(key), "item set")
        inputs = sorted(set(digests(members, "members")))
        # Bound to the members: under a reused key, answers for one set say nothing of another.
        scalar = oprf.derive_key(seed, hashlib.sha256(b"".join(inputs)).digest())
        count = max(ceil_div(len(inputs), MEAN_BUCKET), 1)
        outputs = oprf.in_parallel(lambda message: oprf.evaluate(scalar, message), inputs)
        buckets, fingerprints = locate(outputs, count)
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
        elements = from_message(splinters)
        return to_message(oprf.in_parallel(lambda point: oprf.multiply(scalar, point), elements))
