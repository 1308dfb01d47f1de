"""Opening a table of format 2, which kept its records only in its file and its waiting changes."""

import json
from typing import Any

import msgspec
import numpy as np
import safetensors

from splinterjax.schemes.lookup.entries import MOST_BYTES
from splinterjax.service.server import journal
from splinterjax.service.server.blocks import Rows, joined
from splinterjax.service.server.journal import TableRow
from splinterjax.service.server.prepared import Prepared
from splinterjax.service.server.records import as_id, log
from splinterjax.service.server.sources import Contents
from splinterjax.service.server.state import State

# Decoded records are far closer than this share of their norm, and so is float32.
_TOLERANCE = 2.0**-22


class _OldChange(msgspec.Struct):
    """Records to append, as float64 values and items, and then indices to remove."""

    vectors: bytes = b""
    items: list[bytes] = []
    removed: list[int] = []


def _first_count(state: State, table: TableRow) -> int | None:
    if table.form.dim is None:
        return None if table.version else table.count
    with safetensors.safe_open(table.path(state), "numpy") as file:
        return json.loads(file.get_tensor("database/settings").tobytes())["info"]["first_count"]


def upgraded(state: State, table: TableRow) -> TableRow:
    """The table in today's format. The caller holds the lock on the tables."""
    if table.form.options is not None:
        return table
    log.info("Upgrading %s, which takes about as long as building it did.", table.path(state))
    try:
        prepared, form = Prepared.load(table.path(state)), table.form
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(
            f"{error} Restore the file, or serve its records with `rebuild`."
        ) from None
    rows = joined([]) if form.obstacle else prepared.live_rows(prepared.read_items())
    form = msgspec.structs.replace(
        form,
        options=prepared.options,
        block_length=rows.block_length(),
        lacks_norms=prepared.options.metric == "cosine",
        first_count=_first_count(state, table),
    )
    query = "SELECT version, change FROM old_changes WHERE owner = ? AND version > ? ORDER BY 1"
    with state.transaction() as sql:
        # The old digest covered the options too, so `has_first_records` stands in for it.
        table = journal.update_table(sql, table, form=form, source=b"", encoding=prepared.encoding)
        blocks, count = table.blocks(sql), prepared.count
        blocks.append(rows)
        room = MOST_BYTES - journal.room_for(rows.items)
        for version, stored in state.read(query, table.id, prepared.version):
            change = msgspec.msgpack.decode(stored, type=_OldChange)
            vectors = np.frombuffer(change.vectors, "<f8").reshape(-1, form.dim or 1)
            first, count = count, count + max(len(vectors), len(change.items))
            added = vectors if form.dim else None, change.items if form.has_items else None
            blocks.append(Rows(np.arange(first, count), *added))
            room += journal.room_for(blocks.erase(change.removed).items)
            room -= journal.room_for(change.items)
            journal.write_change(sql, table, version, count, change.removed)
        sql.execute("DELETE FROM old_changes WHERE owner = ?", [table.id])
        table = journal.update_table(sql, table, room=room, saved=prepared.version)
    state.empty_log()
    return table


def has_first_records(state: State, table: TableRow, contents: Contents) -> bool:
    """Whether an upgraded table was built from `contents`, by those records that are left."""
    given, form, count = contents.rows, table.form, contents.prepared.count
    if given is None or form.obstacle or count > table.count:
        return False
    dim = None if given.vectors is None else given.vectors.shape[1]
    has_ids = bool(contents.described.get("id_column"))
    shape = dim, given.items is not None, has_ids, count
    if shape != (form.dim, form.has_items, bool(form.id_column), form.first_count or count):
        return False
    with state.transaction(writes=False) as sql:
        blocks = list(table.blocks(sql).read())
    for block in blocks:
        kept = block.take(np.flatnonzero(block.indices < count))
        places = np.searchsorted(given.indices, kept.indices).clip(max=len(given.indices) - 1)
        same = given.take(places)
        items = [
            [(as_id(item.id), item.text) for item in rows.labelled()] if has_ids else rows.items
            for rows in (kept, same)
        ]
        if not np.array_equal(kept.indices, same.indices) or items[0] != items[1]:
            return False
        if dim and not _are_close(kept.vectors, same.vectors, contents, form.lacks_norms):
            return False
    return True


def _are_close(decoded: Any, given: Any, contents: Contents, is_unit: bool) -> bool:
    given, info = np.asarray(given, float), contents.prepared.database.info
    norms = np.linalg.norm(given, axis=1, keepdims=True)
    if is_unit:
        given, norms = given / np.where(norms > 0, norms, 1), np.ones_like(norms)
    elif info.centre is not None:
        norms = np.linalg.norm(given - info.centre[None], axis=1, keepdims=True) + info.radius
    return bool((np.abs(decoded - given) <= _TOLERANCE * (norms + info.encoding.noise)).all())
