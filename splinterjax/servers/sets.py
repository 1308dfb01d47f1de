"""A set whose members a client can test only by asking."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import UInt8

from splinterjax.core.numerics import ceil_div
from splinterjax.core.pytrees import pytree
from splinterjax.schemes.lookup import oprf
from splinterjax.schemes.lookup.entries import MEAN_BUCKET, locate
from splinterjax.schemes.lookup.members import digests
from splinterjax.schemes.lookup.messages import ItemSetInfo, key_bytes
from splinterjax.servers.entries import Entries, identity_of


@pytree
class ItemSet:
    """A set whose members a client can test only by asking, one item at a time or in batches.

    Build one with `from_items`.

    Attributes:
        info: The public description.
        entries: The members' fingerprints, in buckets.
        scalar: The secret key of the oblivious PRF.
    """

    info: ItemSetInfo
    entries: Entries
    scalar: UInt8[np.ndarray, " 32"]

    def __repr__(self) -> str:
        return "ItemSet(<hidden>)"

    @classmethod
    def from_items(cls, key: Array, members: Iterable[Any]) -> "ItemSet":
        """Prepare a set for `contains`.

        Args:
            key: The server's own secret key, which no client may have.
            members: Strings, bytes, numbers or rows of them. Duplicates count once. Numbers match
                by value, whatever their type, and text matches its UTF-8 bytes.

        Returns:
            The set, which may be empty.

        Raises:
            TypeError: If a member is of another type.
            ValueError: If a member holds NaN or a masked value.

        >>> sj.ItemSet.from_items(sj.secret_key(), ["ada", "grace"])
        ItemSet(<hidden>)
        """
        seed = key_bytes(key, "item set")
        inputs = sorted(set(digests(members, "members")))
        # Bound to the members: under a reused key, answers for one set say nothing of another.
        scalar = oprf.derive_key(seed, hashlib.sha256(b"".join(inputs)).digest())
        count = max(ceil_div(len(inputs), MEAN_BUCKET), 1)
        outputs = oprf.evaluate_all(scalar, inputs)
        buckets, fingerprints = locate(outputs, count)
        # Sorted, so that a fingerprint's place says nothing of its member.
        order = np.lexsort((fingerprints, buckets))
        parts = np.split(fingerprints[order], np.searchsorted(buckets[order], range(1, count)))
        entries = Entries.lay_out("members", dict(enumerate(map(np.ndarray.tobytes, parts))), count)
        info = ItemSetInfo(entries.grid, count, identity_of(scalar))
        return cls(info, entries, np.frombuffer(scalar, np.uint8))

    def respond(self, key: Array, splinters: Any) -> Any:
        """The server's step: evaluate blinded items, or hand over buckets.

        Args:
            key: Unused, since nothing here is random.
            splinters: One of the requests that `contains` sends.
        """
        self.info.reply_like(splinters)
        return self.entries.respond(splinters, self.scalar)
