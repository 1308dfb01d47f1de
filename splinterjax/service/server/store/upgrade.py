"""Opening a table of format 2, which kept its records only in its file and its waiting changes."""

from typing import Any

import msgspec
import numpy as np

from splinterjax.service.server.records import as_id
from splinterjax.service.server.store.blocks import LiveRecords
from splinterjax.service.server.store.inputs import TableInput
from splinterjax.service.server.store.journal import Form, Journal
from splinterjax.service.server.store.prepared import Prepared
from splinterjax.service.wire import log

# Decoded records are far closer than this share of their norm, and so is float32.
_TOLERANCE = 2.0**-22


class _OldChange(msgspec.Struct):
    """Records to append, as float64 values and items, and earlier indices to remove."""

    vectors: bytes = b""
    items: list[bytes] = []
    removed: list[int] = []


def _load(journal: Journal) -> Prepared:
    try:
        return Prepared.load(journal.path)
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(f"{error} Restore it, or serve its records with `rebuild`.") from None


def upgraded(journal: Journal) -> Journal:
    """The journal, with its table in today's format. The caller holds the lock on the tables."""
    if journal.form.options is not None:
        return journal
    log.info("Upgrading %s, which takes about as long as building it did.", journal.path)
    state, prepared = journal.state, _load(journal)
    records, database = prepared.live_records(prepared.read_items()), prepared.database
    unchanged_count = None if journal.version else journal.count
    form = msgspec.structs.replace(
        journal.form,
        options=prepared.options,
        block_length=records.block_length(),
        lacks_norms=prepared.options.metric == "cosine",
        first_count=database.info.first_rows if database else unchanged_count,
    )
    query = "SELECT change FROM old_changes WHERE owner = ? AND version > ? ORDER BY version"
    with state.transaction():
        # The old digest covered the options too, so `has_first_records` stands in for it.
        journal.update(form=form, source=b"")
        # Go back to the version in the file, and make the later changes again.
        journal.update(count=prepared.count, version=prepared.version, saved=prepared.version)
        journal.fill(records, prepared.encoding)
        for (stored,) in state.execute(query, journal.id, prepared.version):
            change = msgspec.msgpack.decode(stored, type=_OldChange)
            vectors = np.frombuffer(change.vectors, "<f8").reshape(-1, form.dim or 1)
            indices = journal.count + np.arange(max(len(vectors), len(change.items)))
            added = LiveRecords(indices, vectors if form.dim else None, change.items or None)
            journal.write_change(added, change.removed)
        state.execute("DELETE FROM old_changes WHERE owner = ?", journal.id)
    state.empty_log()
    return journal


def has_first_records(journal: Journal, given: TableInput) -> bool:
    """Whether an upgraded table was built from what is `given`, by those records that are left."""
    form, (records, other) = journal.form, given.read()
    count = given.built.count if given.built else len(records.indices)
    has_obstacle = form.obstacle or given.bias is not None or (given.built and given.built.obstacle)
    if has_obstacle or count > journal.count:
        return False
    shapes = [(each.dim, each.has_items, bool(each.id_column)) for each in (form, other)]
    if shapes[0] != shapes[1] or form.first_count not in (None, count):
        return False
    info = _load(journal).database.info if form.dim else None
    for block in journal.blocks.read():
        if len((kept := block.between(0, count)).indices):
            near = records.between(kept.indices[0], kept.indices[-1] + 1)
            if not _are_alike(kept, near.where(np.isin(near.indices, kept.indices)), form, info):
                return False
    return True


def _are_alike(stored: LiveRecords, given: LiveRecords, form: Form, info: Any) -> bool:
    def items(records: LiveRecords) -> Any:
        if not form.id_column:
            return records.items
        return [(as_id(item.id), item.text) for item in records.labelled()]

    if not np.array_equal(stored.indices, given.indices) or items(stored) != items(given):
        return False
    if info is None:
        return True
    vectors = np.asarray(given.vectors, float)
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    if form.lacks_norms:
        vectors, norms = vectors / np.where(norms > 0, norms, 1), np.ones_like(norms)
    elif info.centre is not None:
        norms = np.linalg.norm(vectors - info.centre[None], axis=1, keepdims=True) + info.radius
    errors = np.abs(vectors - stored.vectors)
    return bool((errors <= _TOLERANCE * (norms + info.encoding.noise)).all())
