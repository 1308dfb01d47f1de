"""Fetching items from a server's table without saying which."""

from typing import TypeAlias

import numpy as np
from jax import Array

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import is_concrete
from splinterjax.keys import require_secret_key
from splinterjax.schemes.lookup.items import name_of, unseal
from splinterjax.schemes.lookup.members import as_indices
from splinterjax.schemes.lookup.messages import ItemTableInfo
from splinterjax.schemes.messages import OutdatedError
from splinterjax.schemes.protocol import Server, server_info
from splinterjax.tasks.lookup import evaluate, fetch

Items: TypeAlias = bytes | list["Items"] | None
_MOST_TRIES = 4


def retrieve(key: Array, indices: ArrayLike, table: Server) -> Items:
    """The items at `indices`, exactly. The server learns only how many were asked for.

    A list of indices gives a list of bytes, a single index gives bytes, and an array such as
    `nearest`'s gives nested lists. An item that was removed is None. Since the result is not an
    array, this cannot run under `jit`.

    >>> table = sj.ItemTable.from_items(["first", b"second", ""])
    >>> sj.retrieve(sj.secret_key(), [1, 0], table)
    [b'second', b'first']
    """
    key, info = require_secret_key(key), server_info(table, ItemTableInfo)
    if not is_concrete(key, indices):
        raise TypeError("`retrieve` returns bytes, so call it outside jit and vmap.")
    wanted = as_indices(indices, info.count)
    if not wanted.size:
        return wanted.tolist()
    flat = wanted.reshape(-1).tolist()
    names = list(map(name_of, flat))
    # The rows come first, since they are free. A table that grows meanwhile moves its entries.
    for tries_left in reversed(range(_MOST_TRIES)):
        try:
            entries = fetch(key, table, info, flat, names)
            break
        except OutdatedError:
            if not tries_left:
                raise
            info = server_info(table, ItemTableInfo)
    # Removed items are paid for too, or the server would see that one of them was wanted.
    keys = [None] * len(names) if info.public else evaluate(key, table, info, names)
    return np.array(list(map(unseal, entries, keys)), object).reshape(wanted.shape).tolist()
