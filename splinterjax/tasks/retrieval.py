"""Fetching items from a server's table without saying which."""

from typing import Any

import numpy as np
from jax import Array

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import is_concrete, raise_if
from splinterjax.keys import require_secret_key
from splinterjax.schemes.entries import fetch
from splinterjax.schemes.items import ItemTableInfo
from splinterjax.schemes.protocol import Server, server_info


def retrieve(key: Array, indices: ArrayLike, table: Server) -> Any:
    """The items at `indices`, exactly. The server learns only how many were asked for.

    A list of indices gives a list of bytes, a single index gives bytes, and an array such as
    `nearest`'s gives nested lists. Since the result is not an array, this cannot run under `jit`.

    >>> table = sj.ItemTable.from_items(["first", b"second", ""])
    >>> sj.retrieve(sj.secret_key(), [1, 0], table)
    [b'second', b'first']
    """
    key, info = require_secret_key(key), server_info(table, ItemTableInfo)
    if not is_concrete(key, indices):
        raise TypeError("`retrieve` returns bytes, so call it outside jit and vmap.")
    wanted = np.asarray(indices)
    if wanted.size and wanted.dtype.kind not in "iu":
        raise TypeError(f"`indices` must be integers of at most 64 bits, not {wanted.dtype}.")
    flat = wanted.reshape(-1)
    raise_if(
        (flat < 0) | (flat >= info.count),
        f"The index at position {{index}} is out of range: the table has {info.count} items.",
    )
    found = fetch(key, info.grid, flat.astype(int), table)
    return np.array(found, object).reshape(wanted.shape).tolist()
