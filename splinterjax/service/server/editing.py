"""The owner's side of a served table: adding, removing and exporting records.

A change is checked and made durable here, whether or not a server runs. A server applies it before
it answers any later request. No endpoint leads here, so no token can make a change.
"""

import contextlib
import dataclasses
import re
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
from splinterjax.service.server.records import (
    PathLike,
    RecordFile,
    Records,
    as_ids,
    in_order_of,
    served_items,
)
from splinterjax.service.server.state import State
from splinterjax.service.server.store.blocks import NO_RECORDS, LiveRecords, joined
from splinterjax.service.server.store.journal import Form, Journal, lock_tables, read_journal, tidy
from splinterjax.service.server.store.prepared import LiveTable, Prepared
from splinterjax.service.server.store.upgrade import upgraded
from splinterjax.service.wire import decode, log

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
        self._opened = read_journal(self._state, collection)

    def __repr__(self) -> str:
        return f"StoredTable({str(self._state.folder)!r}, {self._opened.name!r})"

    @property
    def has_ids(self) -> bool:
        """Whether its records have IDs."""
        return bool(self._opened.form.id_column)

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
        with self._locked() as journal:
            vectors, texts = in_order_of(journal.form.columns, given), served_items(given)
            _require_fit(journal, given, vectors)
            indices = range(journal.count, journal.count + given.count)
            replaced = list(journal.blocks.find(given.ids or ()))
            _change(journal, LiveRecords(np.array(indices, np.int64), vectors, texts), replaced)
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
        with self._locked() as journal:
            wanted = as_indices([] if indices is None else indices, journal.count).ravel().tolist()
            found = journal.blocks.find(names)
            if unknown := set(names) - set(found.values()):
                raise ValueError(f"No record has the ID {min(unknown)!r}, so nothing was removed.")
            return _change(journal, NO_RECORDS, [*wanted, *found])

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
        with self._locked() as journal:
            records = joined(journal.blocks.read())
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        write_table(path, _as_arrow(records, journal.form, is_parquet), private=True)
        return len(records.indices)

    def _as_records(self, records: Any, items: Any, ids: Any) -> Records:
        if not isinstance(records, Records | RecordFile):
            return Records(records, items, ids)
        if items is not None or ids is not None:
            raise ValueError(f"A {type(records).__name__} has its own items and IDs.")
        if isinstance(records, Records):
            return records
        form = self._opened.form
        text_column = records.text_column or (None if records.items else form.text_column)
        id_column = records.id_column or form.id_column
        return dataclasses.replace(records, id_column=id_column, text_column=text_column).read()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Journal]:
        """The table's journal, which nobody else can add to meanwhile."""
        with lock_tables(self._state, _WAIT_SECONDS):
            journal = read_journal(self._state, self._opened.name)
            if journal.id != self._opened.id:
                raise ValueError("The table has been built anew meanwhile, so nothing was changed.")
            if obstacle := journal.form.obstacle:
                raise ValueError(f"This table cannot be changed or exported. {obstacle}")
            yield upgraded(journal)


def _require_fit(journal: Journal, given: Records, vectors: np.ndarray | None) -> None:
    form = journal.form
    parts: list[Any] = [("vectors", form.dim, vectors), ("IDs", form.id_column, given.ids)]
    # Records with IDs may gain texts, but one that is replaced must not lose its own unnoticed.
    if form.text_column or not form.id_column:
        parts.append(("items", form.has_items, given.items))
    for name, is_held, part in parts:
        if bool(is_held) != (part is not None):
            held = name if is_held else f"no {name}"
            raise ValueError(f"The table has {held}, so must what is added.")
    if vectors is not None and journal.encoding is not None:
        if vectors.shape[1] != form.dim:
            raise ValueError(f"Records must have shape (records, {form.dim}), not {vectors.shape}.")
        if (bad := ~(np.abs(vectors) <= np.float64(_LARGEST)).all(axis=1)).any():
            raise ValueError(f"Record {bad.argmax()} holds NaN, or a value beyond {_LARGEST:g}.")
        decode(journal.encoding, [Encoding]).require_storable(vectors)


def _change(journal: Journal, added: LiveRecords, removed: list[int]) -> int:
    """Make one change durable, and say how many live records it removed."""
    if journal.count + len(added.indices) > MOST_INDICES:
        raise ValueError(f"A table gives out {MOST_INDICES:,} indices; export it and build anew.")
    with journal.state.transaction():
        erased = journal.write_change(added, removed) if removed or len(added.indices) else 0
        if added.items and journal.room < 0:
            raise ValueError("A table holds at most 2 GiB of items; start another collection.")
    try:
        _erase_copies(journal)
    except (OSError, ValueError) as error:
        log.warning("The change is made, but the table's file still lacks it. %s", error)
    return erased


def _erase_copies(journal: Journal) -> None:
    """Leave no removed record in SQLite's log, nor in a file that no server will save."""
    state = journal.state
    state.empty_log()
    try:
        with state.lock("server").acquire(timeout=0):
            tidy(state)
    except Timeout:
        if journal.is_served:
            return
    if state.execute("SELECT 1 FROM changes WHERE owner = ? AND length(removed)", journal.id):
        LiveTable(journal, Prepared.load(journal.path)).save()


def _as_arrow(records: LiveRecords, form: Form, has_lists: bool) -> Any:
    import pyarrow as pa

    vectors = np.zeros((0, form.dim or 0)) if records.vectors is None else records.vectors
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
        labelled = records.labelled()
        ids, texts = [each.id for each in labelled], [each.text for each in labelled]
        first.append((_title(form.id_column, "id", names), pa.array(ids, pa.large_string())))
        if form.text_column or any(texts):
            title = _title(form.text_column, "text", names)
            first.append((title, pa.array(texts, pa.large_string())))
    else:
        first.append((_title(None, "index", names), records.indices))
        if form.has_items:
            items = pa.array(records.items or [], pa.large_binary())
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
