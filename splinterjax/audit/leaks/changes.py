"""What a client reads of a record by subtracting replies from before and after it changed."""

from collections.abc import Iterator

import numpy as np
from jax import Array
from jaxtyping import Float

from splinterjax.audit.leaks.report import Leak
from splinterjax.schemes.database import DatabaseInfo
from splinterjax.schemes.lattice import LatticeReply, LatticeSplinters, ring
from splinterjax.schemes.lattice.table import RECORD_BITS
from splinterjax.schemes.padding import zeros_like
from splinterjax.schemes.protocol import ask
from splinterjax.servers.database import Database

# A reply's word is then a record's integer times 2 to this power.
_WORD_SHIFT = 10
# A column counts as read if it is right to this share of the record's bound.
_RIGHT = 4 * 2.0**-RECORD_BITS
_FEW_SHIFTS, _TRIALS, _SLOTS = 4, 24, 2


def spreading_splinters(info: DatabaseInfo, shifts: int) -> LatticeSplinters:
    """A request for one slot, whose reply has each record's column k in the word k + 1 before it.

    Its secret is zero, so the reply needs no decrypting. Each word is a sum over `shifts` records.
    """
    splinters, width = zeros_like(info.examples()[0]), info.layout("scores").packing(1).width
    for column in range(shifts):
        chunk, place = divmod(column, width)
        # X^−n is −X^(N−n), and a body starts with the top 32 bits of each coefficient.
        power = ring.DEGREE - place - (column + 1) * width
        splinters.bodies[0, chunk, power] = 2**32 - 2**_WORD_SHIFT
    return splinters


def columns_read(
    replies: tuple[LatticeReply, LatticeReply], row: int, record: Float[np.ndarray, " shifts"]
) -> int:
    """How many of a changed record's first columns two replies to those splinters give away.

    `record` is in units of its bound. The client is granted the right guess at every sign.
    """
    before, after = (
        np.asarray(reply.bodies)[0, row - len(record) : row][::-1] for reply in replies
    )
    words = np.stack([before - after, before + after]).view(np.int32)
    values = np.abs(words * 2.0 ** -(_WORD_SHIFT + RECORD_BITS))
    return int((np.abs(values - np.abs(record)[None]) < _RIGHT).any(axis=0).sum())


def change_leaks(name: str, key: Array, rows: np.ndarray) -> Iterator[Leak]:
    """Remove one record at a time, and see how much of it two slots read."""
    (count, dim), rng = rows.shape, np.random.default_rng(0)
    # Turned at random, or the zeros of other records would cancel without any change.
    records = (rows @ np.linalg.qr(rng.standard_normal((dim, dim)))[0]).astype(np.float32)
    database = Database.from_records(records, public=True, passes=1)
    block = min(database.info.layout("scores").packing(1).block, count)
    scaled = np.ldexp(records.astype(float), -np.asarray(database.info.exponents)[:, None])
    most = min(dim, block // 2)
    removed = rng.permutation([row for row in range(count) if row % block >= most])[:_TRIALS]
    for amount, shifts in {"few": min(_FEW_SHIFTS, most), "many": most}.items():
        splinters = spreading_splinters(database.info, shifts)
        before = ask(key, database, splinters)
        found = [
            columns_read(
                (before, ask(key, database.remove([row]), splinters)), row, scaled[row, :shifts]
            )
            for row in removed
        ]
        score, recovers = float(np.mean(found)), f"a removed record, by {amount} shifts"
        yield Leak(name, "client", recovers, "columns", score, _SLOTS, score > _SLOTS + 1)
