"""A table in its server: opened from the state folder or built, kept up to date, and saved.

Its file holds some version, and the journal holds the changes since.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import msgspec
from filelock import Timeout

from splinterjax.core.files import remove_partials
from splinterjax.schemes.lookup.entries import MOST_BYTES
from splinterjax.servers.items import ItemTable
from splinterjax.service.server import journal, upgrade
from splinterjax.service.server.blocks import joined
from splinterjax.service.server.journal import Form, Options, TableRow
from splinterjax.service.server.prepared import Prepared, prepare_database, spread_items
from splinterjax.service.server.records import log
from splinterjax.service.server.sources import Contents, Source
from splinterjax.service.server.state import State

_replace = msgspec.structs.replace


@contextlib.contextmanager
def holding_tables(state: State, seconds: float = -1) -> Iterator[None]:
    """Keep out every other writer, and a server that is building tables or stopping."""
    try:
        held = state.lock("tables").acquire(timeout=seconds)
    except Timeout:
        raise TimeoutError(
            f"Another process is building or changing the tables in {state.folder}. "
            "Nothing was changed. Try again when it has finished."
        ) from None
    with held:
        yield


def tidy(state: State) -> None:
    """Delete the files of tables that were replaced, and of writers that were killed."""
    (folder := state.folder / "tables").mkdir(0o700, exist_ok=True)
    remove_partials(folder)
    lineages = {lineage for (lineage,) in state.read("SELECT lineage FROM tables")}
    for path in folder.glob("*.safetensors"):
        if path.stem not in lineages:
            path.unlink()


class LiveTable:
    """The table of one collection. One thread may `catch_up` while another does a `save`."""

    def __init__(self, state: State, row: TableRow, prepared: Prepared) -> None:
        self._state, self.row, self.prepared = state, row, prepared
        self._saved = row.saved
        self.catch_up()

    def latest(self) -> int:
        """The number of the newest version that the owner has made."""
        return journal.latest_version(self._state, self.row)

    def catch_up(self) -> None:
        """Apply the changes that the owner has made so far, together."""
        with self._state.transaction(writes=False) as sql:
            batches = journal.read_batches(sql, self.row, self.prepared.version)
            added = joined(self.row.blocks(sql).read(self.prepared.count))
        for batch in batches:
            before, after = self.prepared.database, self.prepared.after(batch, added)
            if before and before.info.generation != after.database.info.generation:
                # Where a table is laid out anew decides its replies, and so which are free.
                with self._state.transaction() as sql:
                    journal.end_batch(sql, self.row, batch.version)
                    journal.update_table(sql, self.row, encoding=after.encoding)
            self.prepared = after

    def save(self) -> None:
        """Write the present version if it is newer. That erases removed records from the file."""
        if (prepared := self.prepared).version > self._saved:
            prepared.save(self.row.path(self._state))
            with self._state.transaction() as sql:
                journal.forget_changes(sql, self.row, prepared.version)
            self._state.empty_log()
            self._saved = prepared.version


def load_table(state: State, row: TableRow, database: Any = None) -> LiveTable:
    """A table from its file, with every change so far."""
    prepared = Prepared.load(row.path(state), database)
    if prepared.version < row.saved:
        raise ValueError(f"{row.path(state)} is older than the journal beside it.")
    return LiveTable(state, row, prepared)


def open_table(
    state: State,
    name: str,
    source: Source | None,
    given: dict[str, Any],
    public: bool,
    rebuild: bool,
) -> LiveTable:
    """The stored table if it came from `source` or that is None, and otherwise a new one.

    `given` holds the options that the owner named. The caller holds the lock on the tables.
    """
    if source is None:
        row = upgrade.upgraded(state, journal.require_table(state, name))
        assert row.form.options is not None
        shown = {} if public == row.form.public else {"public": public, "public_items": public}
        return _reopen(state, row, _replace(row.form.options, **given | shown), public)
    built, digest, build = source.built, source.digest(), functools.cache(source.build)
    options = built.options if built else Options(public=public, public_items=public, **given)
    if (found := journal.find_table(state, name)) and not rebuild:
        row = upgrade.upgraded(state, found)
        if not row.source and upgrade.has_first_records(state, row, build(options)):
            with state.transaction() as sql:
                row = journal.update_table(sql, row, source=digest)
        is_alike = row.form.options == _relevant(options, row.form)
        if row.source == digest and (row.version or is_alike):
            build.cache_clear()
            at_hand = built.database if built and not row.version else None
            return _reopen(state, row, options, public, at_hand)
        if row.version:
            raise ValueError(
                f"The table{name and f' {name!r}'} in {state.folder} has been changed since it was "
                "built from other records. Give `resume` to serve it as it is, or `rebuild` to "
                "drop those changes."
            )
    contents = build(options)
    if found and built and built.items:
        # Clients may hold the keys of items that were added to it before, at indices now free.
        contents = contents._replace(prepared=built._replace(items=built.items.rekeyed()))
    return _store(state, name, digest, contents, options, public)


def _relevant(options: Options, form: Form) -> Options:
    """`options`, with defaults for those that make no difference to such a table."""
    scoring = options if form.dim else Options()
    passes = None if scoring.noise and scoring.passes == 1 else scoring.passes
    return _replace(scoring, passes=passes, public_items=options.public_items and form.has_items)


def _store(
    state: State, name: str, source: bytes, contents: Contents, options: Options, public: bool
) -> LiveTable:
    prepared, rows, described = contents
    dim = prepared.database and prepared.database.info.dim
    form = Form(dim, prepared.items is not None, public, prepared.obstacle, **described)
    length = rows.block_length() if rows else 1
    form = _replace(form, options=_relevant(options, form), block_length=length)
    room, lineage = MOST_BYTES - journal.room_for(rows and rows.items), journal.new_lineage()
    counts = prepared.count, room, 0, 0
    row = TableRow(0, name, lineage, source, form, *counts, prepared.encoding, False)
    prepared.save(row.path(state))
    return LiveTable(state, journal.replace_table(state, row, rows), prepared)


def _reopen(
    state: State, row: TableRow, options: Options, public: bool, database: Any = None
) -> LiveTable:
    """The stored table with all its changes, prepared anew if its `options` are others."""
    form, options = row.form, _relevant(options, row.form)
    assert form.options is not None
    try:
        table = load_table(state, row, database)
    except (ValueError, FileNotFoundError) as error:
        if form.obstacle:
            raise ValueError(f"{error} Give `rebuild` to build the table again.") from None
        log.warning("%s The table is being prepared again from its records.", error)
        return _prepare_anew(state, row, options, public, None)
    if options == form.options:
        if public != form.public:
            with state.transaction() as sql:
                journal.update_table(sql, row, form=_replace(form, public=public))
        return table
    if form.obstacle:
        raise ValueError("A layer with a bias takes other options only from its file.")
    items = table.prepared.items if options.public_items == form.options.public_items else None
    del table
    return _prepare_anew(state, row, options, public, items)


def _prepare_anew(
    state: State, row: TableRow, options: Options, public: bool, items: ItemTable | None
) -> LiveTable:
    """Prepare the live records at their own indices. `items` are kept, if there are any."""
    if row.form.lacks_norms and options.metric != "cosine":
        raise ValueError(
            "This table was given as a Database for cosines, which keeps no norms, so it cannot "
            "take another metric. Export it, or build it again from its records."
        )
    with state.transaction(writes=False) as sql:
        rows, database = joined(row.blocks(sql).read()), None
    if not len(rows.indices):
        raise ValueError("The table has no records left to prepare. Add some, or give `rebuild`.")
    if rows.vectors is not None:
        database = prepare_database(rows.vectors, options).renumbered(rows.indices, row.count)
    if items is None and row.form.has_items:
        items = ItemTable.from_items(spread_items(rows, 0, row.count), public=options.public_items)
    prepared, lineage = Prepared(row.version, database, items), journal.new_lineage()
    prepared.save(row._replace(lineage=lineage).path(state))
    form = _replace(row.form, options=options, public=public)
    with state.transaction() as sql:
        row = journal.update_table(sql, row, lineage=lineage, form=form, encoding=prepared.encoding)
        row = journal.forget_changes(sql, row, row.version)
    return LiveTable(state, row, prepared)
