"""The two steps that retrieval and sets share: evaluating the PRF, and fetching entries."""

import hashlib
from typing import Any

import numpy as np
from jax import Array

from splinterjax.keys import secret_key
from splinterjax.schemes.lookup import oprf
from splinterjax.schemes.lookup.entries import STRAY, places_in, read_rows, splint_rows
from splinterjax.schemes.lookup.messages import (
    Elements,
    LookupInfo,
    RowsRequest,
    from_array,
    key_bytes,
    receipt_for,
    to_array,
)
from splinterjax.schemes.messages import require_like
from splinterjax.schemes.protocol import Server, ask, limits_of

_SCALAR_ENTROPY = 64


def _ask(key: Array, server: Server, info: LookupInfo, request: Elements | RowsRequest) -> Any:
    reply = ask(key, server, request)
    require_like(reply, info.reply_like(request), "reply")
    return reply


def _ask_bytes(key: Array, server: Server, info: LookupInfo, request: Any) -> np.ndarray:
    reply = _ask(key, server, info, request)
    if reply.receipt != receipt_for(request, reply.data):
        raise ValueError(STRAY)
    return np.asarray(reply.data)


def evaluate(key: Array, server: Server, info: LookupInfo, inputs: list[bytes]) -> list[bytes]:
    """The server's PRF at `inputs`, which are of one length. It learns only their number."""
    # Bound to the whole batch: a reused key shows only that two batches were equal.
    seed = b"".join([key_bytes(key, f"blinds of {info.grid.operation}"), *inputs])
    entropy = hashlib.shake_256(seed).digest(_SCALAR_ENTROPY * len(inputs))
    blinds = list(map(oprf.scalar_from, oprf.split(entropy, _SCALAR_ENTROPY)))
    request = info.elements(to_array(oprf.in_parallel(oprf.blind, blinds, inputs)))
    evaluated = from_array(_ask_bytes(key, server, info, request))
    return oprf.in_parallel(oprf.finalize, blinds, inputs, evaluated)


def fetch(
    key: Array, server: Server, info: LookupInfo, indices: list[int], causes: list[bytes]
) -> list[bytes]:
    """The entries at `indices`. The server learns only their number.

    The splinters are bound to `info`, and to the `causes` from which the indices follow. Or else,
    under a reused key, equal splinters would show that different causes led to one row.
    """
    seed = b"".join([key_bytes(key, "rows"), repr(info).encode(), *causes])
    positions, homes = np.divmod(indices, info.grid.rows)
    rows = _fetch_rows(hashlib.sha256(seed).digest(), server, info, homes)
    needed = np.zeros(info.grid.rows, int)
    np.maximum.at(needed, homes, positions + 1)
    held = {home: [row[at] for at in places_in(row, needed[home])] for home, row in rows.items()}
    return [held[index % info.grid.rows][index // info.grid.rows] for index in indices]


def _fetch_rows(
    seed: bytes, server: Server, info: LookupInfo, homes: np.ndarray
) -> dict[int, bytes]:
    grid, limits = info.grid, limits_of(server)
    if info.downloads(len(homes)) and (limits is None or grid.size < limits.body):
        table = _ask_bytes(secret_key(seed), server, info, info.rows(None))
        return {home: table[home].tobytes() for home in set(homes.tolist())}
    rows: dict[int, bytes] = {}
    for part in grid.slices(len(homes), limits):
        key = secret_key(hashlib.sha256(seed + part.start.to_bytes(8)).digest())
        wanted = homes[part.start : part.stop]
        splinters, secrets = splint_rows(key, grid, wanted)
        reply = _ask(key, server, info, info.rows(splinters))
        rows |= zip(wanted.tolist(), read_rows(grid, splinters.seed, secrets, reply), strict=True)
    return rows
