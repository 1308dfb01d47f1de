"""The owner's side of a served table: adding, removing and exporting records.

A change is checked and made durable here, whether or not a server runs. A server applies it before
it answers any later request. No endpoint leads here, so no token can make a change.
"""

import contextlib
import dataclasses
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from splinterjax.core.arrays import ArrayLike
from splinterjax.core.names import folded
from splinterjax.schemes.database import MOST_INDICES
from splinterjax.schemes.lattice.encoding import Encoding
from splinterjax.schemes.lookup.members import as_indices
from splinterjax.service.server import journal, upgrade
from splinterjax.service.server.blocks import Rows, joined
from splinterjax.service.server.journal import Form, TableRow
from splinterjax.service.server.records import (
    PathLike,
    RecordFile,
    Records,
    as_ids,
    in_order_of,
    log,
    served_items,
)
from splinterjax.service.server.state import State
from splinterjax.service.server.tables import holding_tables, load_table, tidy
from splinterjax.service.wire import decode

# The squares of such values add up within float32, at any width.
_LARGEST = 1e15
_WAIT_SECONDS = 60.0


class StoredTable:
    """A table in a state folder, for its owner to change or export while it is served or not.

    A change that returns is on the disk, and every later request sees it. One that raises has
    changed nothing.

    Args:
        state: The state folder, or its `State`.
        collection: The table's name, if it has one.

    Raises:
        ValueError: If the folder has no such table.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sj.serve(sj.Records(items=["a", "b"], ids=[1, 2]), folder, budget=9).stop()
    ...     sj.StoredTable(folder).add(items=["a new b"], ids=[2])
    range(2, 3)
    """

    def __init__(self, state: State | PathLike, collection: str = "") -> None:
        self._state = state if isinstance(state, State) else State(state, create=False)
        self._row = journal.require_table(self._state, collection)

    def __repr__(self) -> str:
        return f"StoredTable({str(self._state.folder)!r}, {self._row.name!r})"

    @property
    def has_ids(self) -> bool:
        """Whether its records have IDs."""
        return bool(self._row.form.id_column)

    def add(
        self,
        records: ArrayLike | Records | RecordFile | None = None,
        items: Iterable[bytes | str] | None = None,
        ids: Iterable[str | int] | None = None,
    ) -> range:
        """Append records. One whose ID is in use replaces that record, and gets a new index.

        Args:
            records: Vectors (records, dim), or a `Records` or `RecordFile` that has their items and
                IDs too. Named columns are matched to the table's by name, in any letter case. A
                file's columns of IDs and texts are by default called as the table's are.
            items: An item for each vector, if the table has items.
            ids: An ID for each vector, if the table has IDs.

        Returns:
            The new records' indices.

        Raises:
            ValueError: If the records are unlike the table's, or it could not hold one of them.
        """
        given = self._as_records(records, items, ids)
        with self._changing() as (sql, row):
            vectors, texts = in_order_of(row.form.columns, given), served_items(given)
            _require_fit(row, vectors, texts, given.ids)
            blocks, indices = row.blocks(sql), range(row.count, row.count + given.count)
            replaced = [index for id_ in given.ids or () for index in blocks.find(id_)]
            _change(sql, row, Rows(np.array(indices, np.int64), vectors, texts), replaced)
        return indices

    def remove(
        self, indices: ArrayLike | None = None, ids: Iterable[str | int] | None = None
    ) -> int:
        """Remove records with their items. Other records keep their indices.

        Args:
            indices: The records' indices. One that was removed before is passed over.
            ids: The records' IDs, in place of `indices`.

        Returns:
            How many records were removed.

        Raises:
            ValueError: If an index was never given out, or no record has one of the IDs.
        """
        if (indices is None) == (ids is None):
            raise ValueError("Give either `indices` or `ids`.")
        names = as_ids(() if ids is None else ids)
        with self._changing() as (sql, row):
            blocks = row.blocks(sql)
            wanted = as_indices([] if indices is None else indices, row.count).reshape(-1).tolist()
            for id_ in names:
                if not (found := blocks.find(id_)):
                    raise ValueError(f"No record has the ID {id_!r}, so nothing was removed.")
                wanted += found
            return _change(sql, row, joined([]), wanted)

    def export(self, path: PathLike) -> int:
        """Write the live records, for their owner alone to read.

        Each row has the record's ID, or else its index, then its text, and then its vector.

        Args:
            path: A Parquet, CSV or TSV file.

        Returns:
            How many records were written.
        """
        # `import splinterjax` does not load Arrow.
        from splinterjax.tables.files import check_writable, write_table

        check_writable(path := Path(path))
        with self._held() as row, self._state.transaction(writes=False) as sql:
            rows = joined(row.blocks(sql).read())
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        write_table(path, _as_arrow(rows, row.form, is_parquet), private=True)
        return len(rows.indices)

    def _as_records(self, records: Any, items: Any, ids: Any) -> Records:
        if not isinstance(records, Records | RecordFile):
            return Records(records, items, ids)
        if items is not None or ids is not None:
            raise ValueError(f"A {type(records).__name__} has its own items and IDs.")
        if isinstance(records, Records):
            return records
        form = self._row.form
        text_column = records.text_column or (None if records.items else form.text_column)
        id_column = records.id_column or form.id_column
        return dataclasses.replace(records, id_column=id_column, text_column=text_column).read()

    @contextlib.contextmanager
    def _held(self) -> Iterator[TableRow]:
        with holding_tables(self._state, _WAIT_SECONDS):
            row = journal.require_table(self._state, self._row.name)
            if row.id != self._row.id:
                raise ValueError("The table has been built anew meanwhile, so nothing was changed.")
            if row.form.obstacle:
                raise ValueError(f"This table cannot be changed or exported. {row.form.obstacle}")
            yield upgrade.upgraded(self._state, row)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[tuple[sqlite3.Connection, TableRow]]:
        with self._held(), self._state.transaction() as sql:
            yield sql, journal.require_table(self._state, self._row.name)
            sql.commit()
            try:
                self._erase_copies()
            except (OSError, ValueError) as error:
                log.warning("The change is made, but the table's file still lacks it. %s", error)

    def _erase_copies(self) -> None:
        """Leave no removed record in SQLite's log, nor in a file that no server will save."""
        state, row = self._state, journal.require_table(self._state, self._row.name)
        state.empty_log()
        try:
            with state.lock("server").acquire(timeout=0):
                tidy(state)
        except Timeout:
            if row.is_served:
                return
        if state.read("SELECT 1 FROM changes WHERE owner = ? AND length(removed)", row.id):
            load_table(state, row).save()


def _require_fit(row: TableRow, vectors: Any, items: Any, ids: Any) -> None:
    form = row.form
    expected = {"vectors": form.dim, "IDs": form.id_column, "items": form.has_items}
    for (name, wanted), given in zip(expected.items(), (vectors, ids, items), strict=True):
        if bool(wanted) != (given is not None):
            raise ValueError(
                f"The table has {'' if wanted else 'no '}{name}, so must what is added."
            )
    if vectors is not None and row.encoding is not None:
        if vectors.shape[1] != form.dim:
            raise ValueError(f"Records must have shape (records, {form.dim}), not {vectors.shape}.")
        if (bad := ~(np.abs(vectors) <= np.float64(_LARGEST)).all(axis=1)).any():
            raise ValueError(f"Record {bad.argmax()} holds NaN, or a value beyond {_LARGEST:g}.")
        decode(row.encoding, [Encoding]).require_storable(vectors)


def _change(sql: sqlite3.Connection, row: TableRow, added: Rows, removed: list[int]) -> int:
    """Make one change, and say how many live records it removed."""
    erased, count = row.blocks(sql).erase(removed), row.count + len(added.indices)
    room = row.room + journal.room_for(erased.items) - journal.room_for(added.items)
    if added.items and room < 0:
        raise ValueError("A table holds at most 2 GiB of items; start another collection.")
    if count > MOST_INDICES:
        raise ValueError(f"A table gives out {MOST_INDICES:,} indices; export it and build anew.")
    if removed or count > row.count:
        row.blocks(sql).append(added)
        journal.update_table(sql, row, version=row.version + 1, count=count, room=room)
        journal.write_change(sql, row, row.version + 1, count, removed)
    return len(erased.indices)


def _as_arrow(rows: Rows, form: Form, has_lists: bool) -> Any:
    import pyarrow as pa

    vectors = np.zeros((0, form.dim or 0)) if rows.vectors is None else rows.vectors
    names = form.columns
    if names == list(map(str, range(len(names)))):
        names = [f"vector[{place}]" for place in range(form.dim or 0)]
    stem = names[0].removesuffix("[0]") if names else ""
    if has_lists and names and names == [f"{stem}[{place}]" for place in range(len(names))]:
        values = [(stem, pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), len(names)))]
    else:
        values = list(zip(names, np.ascontiguousarray(vectors.T), strict=False))
    first = []
    if form.id_column:
        labelled = rows.labelled()
        ids, texts = [each.id for each in labelled], [each.text for each in labelled]
        first.append((_title(form.id_column, "id", names), pa.array(ids, pa.large_string())))
        if form.text_column or any(texts):
            title = _title(form.text_column, "text", names)
            first.append((title, pa.array(texts, pa.large_string())))
    else:
        first.append((_title(None, "index", names), rows.indices))
        if form.has_items:
            items = pa.array(rows.items or [], pa.large_binary())
            with contextlib.suppress(pa.ArrowInvalid):  # Bytes that are not text stay bytes.
                items = items.cast(pa.large_string())
            first.append((_title(form.text_column, "text", names), items))
    titles, columns = zip(*first, *values, strict=True)
    return pa.table(list(columns), names=list(titles))


def _title(given: str | None, usual: str, taken: Sequence[str]) -> str:
    """A column's name as the owner gave it, unless that was a position, and unlike the `taken`."""
    title = usual if given is None or re.fullmatch(r"-?\d+", given) else given
    while folded(title) in map(folded, taken):
        title = f"_{title}"
    return title
