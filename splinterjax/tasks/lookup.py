"""Fetching items from a server's table, and testing items against its set, without saying which.

Both take two steps: the server evaluates its oblivious PRF, and hands over rows. What is sent
depends only on `info` and on how many items are asked for. So nothing reads a row's contents, or
raises an error that depends on them, until the last request has gone.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.checks import is_concrete, raise_if
from splinterjax.keys import require_secret_key, secret_key
from splinterjax.schemes.lookup import oprf
from splinterjax.schemes.lookup.entries import is_in_bucket, locate, name_of, unpack_row, unseal
from splinterjax.schemes.lookup.members import as_integers, digests
from splinterjax.schemes.lookup.messages import (
    Elements,
    ItemSetInfo,
    ItemTableInfo,
    LookupInfo,
    RowsRequest,
    from_array,
    key_bytes,
    receipt_for,
    to_array,
)
from splinterjax.schemes.lookup.rows import read_rows, splint_rows
from splinterjax.schemes.messages import ContentError, require_like
from splinterjax.schemes.protocol import Server, again_if_outdated, ask, limits_of, server_info

Items: TypeAlias = bytes | list["Items"] | None
_SCALAR_ENTROPY = 64


@again_if_outdated
def retrieve(key: Array, indices: ArrayLike, table: Server) -> Items:
    """Fetch items by index, exactly. The server learns only how many were asked for.

    Since the result is not an array, this cannot run under `jit`.

    Args:
        key: From `sj.secret_key()`.
        indices: Integers of any shape. Each costs a slot of budget, even if it is repeated, or is
            the −1 that `nearest` gives when too few records are left.
        table: An `ItemTable`, or a remote server that holds one.

    Returns:
        Bytes for a single index, and otherwise nested lists of the indices' shape. A removed item
        is None, and so is that of −1.

    Raises:
        ValueError: If a reply is damaged, or an index is out of range. An index past the end is
            sent and charged first, or a server could lie about its count and watch who stops.

    >>> table = sj.ItemTable.from_items(["first", b"second", ""])
    >>> sj.retrieve(sj.secret_key(), [1, 0, -1], table)
    [b'second', b'first', None]
    """
    key, info = require_secret_key(key), server_info(table, ItemTableInfo)
    if not is_concrete(key, indices):
        raise TypeError("`retrieve` returns bytes, so call it outside jit and vmap.")
    wanted = as_integers(indices)
    raise_if(wanted.reshape(-1) < -1, "The index at position {index} is out of range: below -1.")
    if not wanted.size:
        return wanted.tolist()
    flat = wanted.reshape(-1).tolist()
    names = list(map(name_of, flat))
    # The rows come first, since they are free, and a table that has changed may refuse them.
    rows = fetch_rows(key, table, info, flat, names)
    keys = [None] * len(names) if info.public else ask_prf(key, table, info, names)
    if max(flat) >= info.count:
        raise ContentError(
            f"The index at position {np.argmax(wanted >= info.count)} is out of range: "
            f"the table has {info.count} items."
        )
    items = list(map(unseal, _entries(rows, info, flat), keys))
    return np.array(items, object).reshape(wanted.shape).tolist()


def contains(key: Array, items: Iterable[Any], item_set: Server) -> Bool[np.ndarray, " items"]:
    """Test whether items are in the server's set. The server learns only how many were asked.

    Args:
        key: From `sj.secret_key()`.
        items: Strings, bytes, numbers or rows of them. An array's items are its rows. Each costs
            a slot of budget.
        item_set: An `ItemSet`, or a remote server that holds one.

    Returns:
        One flag for each item, so the result selects the intersection of two sets. A member is
        always found, and any other item matches with chance below 1e-9.

    Raises:
        ValueError: If an item holds NaN, or a reply is damaged.

    >>> members = sj.ItemSet.from_items(sj.secret_key(), ["ada", "grace", 7])
    >>> sj.contains(sj.secret_key(), ["grace", "alan", 7.0], members)
    array([ True, False,  True])
    """
    key, info = require_secret_key(key), server_info(item_set, ItemSetInfo)
    inputs = digests(items, "items")
    if not inputs:
        return np.zeros(0, bool)
    outputs = ask_prf(key, item_set, info, inputs)
    buckets, fingerprints = locate(outputs, info.count)
    rows = fetch_rows(key, item_set, info, buckets.tolist(), outputs)
    found = map(is_in_bucket, fingerprints[:, None], _entries(rows, info, buckets.tolist()))
    return np.fromiter(found, bool)


def _ask(key: Array, server: Server, info: LookupInfo, request: Elements | RowsRequest) -> Any:
    reply = ask(key, server, request)
    require_like(reply, info.reply_like(request), "reply")
    *answer, receipt = jax.tree.leaves(reply)
    if receipt != receipt_for(request, *answer):
        raise ValueError("The reply is damaged, or answers other splinters than were sent.")
    return reply


def ask_prf(key: Array, server: Server, info: LookupInfo, inputs: list[bytes]) -> list[bytes]:
    """The server's PRF at `inputs`, which are of one length. It learns only their number."""
    # Bound to the whole batch: a reused key shows only that two batches were equal.
    seed = b"".join([key_bytes(key, f"blinds of {info.grid.operation}"), *inputs])
    entropy = hashlib.shake_256(seed).digest(_SCALAR_ENTROPY * len(inputs))
    blinds = list(map(oprf.scalar_from, oprf.cut_into(entropy, _SCALAR_ENTROPY)))
    request = info.elements(to_array(oprf.in_parallel(oprf.blind, blinds, inputs)))
    evaluated = from_array(_ask(key, server, info, request).data)
    return oprf.in_parallel(oprf.finalize, blinds, inputs, evaluated)


evaluate = ask_prf


def fetch_rows(
    key: Array, server: Server, info: LookupInfo, indices: list[int], causes: list[bytes]
) -> dict[int, bytes]:
    """The rows that hold the entries at `indices`. The server learns only their number.

    The splinters are bound to `info`, and to the `causes` from which the indices follow. Or else,
    under a reused key, equal splinters would show that different causes led to one row.
    """
    grid, limits = info.grid, limits_of(server)
    homes = [index % grid.rows for index in indices]
    if info.downloads(len(homes)) and (limits is None or grid.size < limits.body):
        table = np.asarray(_ask(key, server, info, info.rows(None)).data)
        return {home: table[home].tobytes() for home in set(homes)}
    seed = b"".join([key_bytes(key, "rows"), repr(info).encode(), *causes])
    rows: dict[int, bytes] = {}
    for part in grid.slices(len(homes), limits):
        own_key = secret_key(hashlib.sha256(seed + repr(part).encode()).digest())
        wanted = homes[part.start : part.stop]
        splinters, secrets = splint_rows(own_key, grid, wanted)
        reply = _ask(own_key, server, info, info.rows(splinters))
        rows |= zip(wanted, read_rows(grid, secrets, reply), strict=True)
    return rows


def _entries(rows: dict[int, bytes], info: LookupInfo, indices: list[int]) -> list[bytes | None]:
    held, count = {home: unpack_row(row) for home, row in rows.items()}, info.grid.rows
    return [None if index < 0 else held[index % count].get(index // count) for index in indices]
