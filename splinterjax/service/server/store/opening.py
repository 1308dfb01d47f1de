"""Opening a server's tables: each is loaded, prepared anew with other options, or built."""

import secrets
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from splinterjax.service.server.state import State
from splinterjax.service.server.store.blocks import NO_RECORDS, joined
from splinterjax.service.server.store.inputs import TableInput
from splinterjax.service.server.store.journal import (
    Form,
    Journal,
    TableOptions,
    lock_tables,
    read_journal,
    table_names,
    tidy,
)
from splinterjax.service.server.store.prepared import LiveTable, Prepared
from splinterjax.service.server.store.upgrade import has_first_records, upgraded
from splinterjax.service.wire import log


def open_tables(
    state: State,
    inputs: Mapping[str, TableInput] | None,
    named: dict[str, Any],
    public: bool,
    rebuild: bool,
) -> dict[str, LiveTable]:
    """A table for each of the `inputs`, or with None every stored table.

    `named` holds the options that the owner gave. Writers wait meanwhile, so that none changes a
    table that is about to be replaced.
    """
    with lock_tables(state):
        tidy(state)
        try:
            if inputs is None:
                names = table_names(state) or [""]
                tables = {name: _resume(state, name, named, public) for name in names}
            else:
                options = TableOptions(public=public, public_items=public, **named)
                tables = {
                    name: _open(state, name, given, options, public, rebuild)
                    for name, given in inputs.items()
                }
        finally:
            tidy(state)
        with state.transaction():
            state.execute("UPDATE tables SET is_served = 0")
            for table in tables.values():
                table.journal.update(is_served=True)
    return tables


def _with_options(form: Form, options: TableOptions, public: bool) -> Form:
    """`form` with `options`, and with defaults for those that make no difference to its table."""
    scoring = options if form.dim else TableOptions()
    passes = None if scoring.noise and scoring.passes == 1 else scoring.passes
    options = replace(scoring, passes=passes, public_items=options.public_items and form.has_items)
    return replace(form, options=options, public=public)


def _resume(state: State, name: str, named: dict[str, Any], public: bool) -> LiveTable:
    """The stored table with its own options, except for those that are `named`."""
    journal = upgraded(read_journal(state, name))
    assert journal.form.options is not None
    shown = {} if public == journal.form.public else {"public": public, "public_items": public}
    options = replace(journal.form.options, **named, **shown)
    return _reopen(journal, _with_options(journal.form, options, public))


def _open(
    state: State, name: str, given: TableInput, options: TableOptions, public: bool, rebuild: bool
) -> LiveTable:
    """The stored table if it came from what is `given`, and otherwise a new one."""
    built, digest, is_stored = given.built, given.digest(), name in table_names(state)
    options = built.options if built else options
    if is_stored and not rebuild:
        journal = upgraded(read_journal(state, name))
        if not journal.source and has_first_records(journal, given):
            journal.update(source=digest)
        form, is_changed = _with_options(journal.form, options, public), journal.version > 0
        if journal.source == digest and (is_changed or form.options == journal.form.options):
            return _reopen(journal, form, built.database if built and not is_changed else None)
        if is_changed:
            raise ValueError(
                f"The table{name and f' {name!r}'} in {state.folder} has been changed since it was "
                "built from other records. Give `resume` to serve it as it is, or `rebuild` to "
                "drop those changes."
            )
    records, form = given.read()
    prepared = built or Prepared.of(records, len(records.indices), options, given.bias)
    if is_stored and built and built.items:
        # Clients may hold the keys of items that were added to it before, at indices now free.
        prepared = built._replace(items=built.items.rekeyed())
    form = replace(form, obstacle=prepared.obstacle, block_length=records.block_length())
    form, lineage = _with_options(form, options, public), secrets.token_hex(16)
    journal = Journal(state, 0, name, lineage, digest, form, prepared.count)
    prepared.save(journal.path)
    journal.store(NO_RECORDS if form.obstacle else records, prepared.encoding)
    return LiveTable(journal, prepared)


def _reopen(journal: Journal, form: Form, database: Any = None) -> LiveTable:
    """The stored table with all its changes, prepared anew if `form` has other options."""
    old, new = journal.form.options, form.options
    assert old is not None and new is not None  # noqa: PT018
    try:
        table = LiveTable(journal, Prepared.load(journal.path, database))
    except (ValueError, FileNotFoundError) as error:
        if form.obstacle:
            raise ValueError(f"{error} Give `rebuild` to build the table again.") from None
        log.warning("%s The table is being prepared again from its records.", error)
        return _prepare_anew(journal, form, new, None)
    if new == old:
        journal.update(form=form)
        return table
    if form.obstacle:
        raise ValueError("A layer with a bias takes other options only from its file.")
    items = table.prepared.items if new.public_items == old.public_items else None
    del table  # Or memory would hold two databases.
    return _prepare_anew(journal, form, new, items)


def _prepare_anew(journal: Journal, form: Form, options: TableOptions, items: Any) -> LiveTable:
    """Prepare the live records at their own indices. `items` are kept, if there are any."""
    if form.lacks_norms and options.metric != "cosine":
        raise ValueError(
            "This table was given as a Database for cosines, which keeps no norms, so it cannot "
            "take another metric. Export it, or build it again from its records."
        )
    records = joined(journal.blocks.read())
    if not len(records.indices):
        raise ValueError("The table has no records left to prepare. Add some, or give `rebuild`.")
    made = Prepared.of(records._replace(items=None) if items else records, journal.count, options)
    prepared = Prepared(made.database, items or made.items, journal.version)
    journal.lineage = secrets.token_hex(16)
    prepared.save(journal.path)
    with journal.state.transaction():
        journal.update(lineage=journal.lineage, form=form, encoding=prepared.encoding)
        journal.forget_changes(journal.version)
    return LiveTable(journal, prepared)
