"""Asking whether items are in a server's set, with neither side showing its own.

The set is stored as fingerprints under the server's oblivious PRF, in buckets. The client has the
PRF evaluated at its items, then looks in their buckets, fetched privately or all together.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Bool

from splinterjax.keys import require_secret_key
from splinterjax.schemes.lookup.members import digests
from splinterjax.schemes.lookup.messages import ItemSetInfo
from splinterjax.schemes.lookup.sets import locate
from splinterjax.schemes.protocol import Server, server_info
from splinterjax.tasks.lookup import evaluate, fetch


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
    outputs = evaluate(key, item_set, info, inputs)
    buckets, fingerprints = locate(outputs, info.count)
    found = np.zeros(len(inputs), bool)
    for position, entry in enumerate(fetch(key, item_set, info, buckets.tolist(), outputs)):
        stored, wanted = np.frombuffer(entry, fingerprints.dtype), fingerprints[position, None]
        after = stored.searchsorted(wanted)[0]
        found[position] = stored[after : after + 1].tobytes() == wanted.tobytes()
    return found
