"""Asking whether items are in a server's set, with neither side showing its own.

The set is stored as fingerprints under the server's oblivious PRF, in buckets. The client has the
PRF evaluated at its items, then looks in their buckets, fetched privately or all together.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Bool

from splinterjax.keys import require_secret_key, secret_key
from splinterjax.schemes import oprf
from splinterjax.schemes.entries import fetch
from splinterjax.schemes.members import digests
from splinterjax.schemes.messages import (
    require_like,
)
from splinterjax.schemes.protocol import Server, ask, server_info
from splinterjax.schemes.sets import (
    AllBucketsRequest,
    ItemSetInfo,
    from_message,
    key_bytes,
    locate,
    split,
    to_message,
)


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
    entropy = hashlib.shake_256(b"".join([key_bytes(key, "contains"), *inputs]))
    spare, *uniform = split(entropy.digest(64 * (len(inputs) + 1)), 64)
    key, blinds = secret_key(spare[:32]), [oprf.scalar_from(each) for each in uniform]

    request = to_message(oprf.in_parallel(oprf.blind, blinds, inputs))
    evaluated = from_message(_ask(key, item_set, info, request))
    outputs = oprf.in_parallel(oprf.finalize, blinds, inputs, evaluated)
    buckets, fingerprints = locate(outputs, info.grid.count)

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
