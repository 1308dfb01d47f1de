"""What outlives a server, in one SQLite file: its key, its tokens, and what each has spent."""

import contextlib
import errno
import hashlib
import hmac
import os
import re
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

# What a budget counts apart: fetched items, and every other kind of request.
ACCOUNTS = ("queries", "items")

_FILE = "state.sqlite"
_MOST_SLOTS = 2**53
_FORMAT = 3
# All SQL here must run on SQLite 3.34, which has neither DROP COLUMN nor RETURNING.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS server (id INTEGER PRIMARY KEY, key BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS tokens (
        id INTEGER PRIMARY KEY,
        name TEXT NOT NULL,
        hash BLOB NOT NULL UNIQUE,
        created TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')),
        revoked INTEGER NOT NULL DEFAULT 0
    );
    CREATE UNIQUE INDEX IF NOT EXISTS names ON tokens (name) WHERE NOT revoked;
    CREATE TABLE IF NOT EXISTS accounts (
        token INTEGER REFERENCES tokens,
        account TEXT,
        spent INTEGER NOT NULL DEFAULT 0,
        budget INTEGER,
        extra INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (token, account)
    ) WITHOUT ROWID;
    CREATE TABLE charges (
        token INTEGER REFERENCES tokens, request BLOB, reply BLOB,
        PRIMARY KEY (token, request, reply)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS tables (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL UNIQUE,
        lineage TEXT NOT NULL,
        source BLOB NOT NULL,
        form BLOB NOT NULL,
        count INTEGER NOT NULL,
        room INTEGER NOT NULL,
        version INTEGER NOT NULL DEFAULT 0,
        saved INTEGER NOT NULL DEFAULT 0,
        encoding BLOB,
        is_served INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE ids (
        owner INTEGER, digest BLOB, position INTEGER, PRIMARY KEY (owner, digest, position)
    ) WITHOUT ROWID;
    CREATE TABLE blocks (owner INTEGER, number INTEGER, block BLOB, PRIMARY KEY (owner, number));
    CREATE TABLE changes (
        owner INTEGER,
        version INTEGER,
        count INTEGER NOT NULL,
        removed BLOB NOT NULL,
        ends_batch INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (owner, version)
    );
    CREATE TABLE IF NOT EXISTS old_changes (owner INTEGER, version INTEGER, change BLOB);
"""
# What leads from each earlier format to the schema, where 0 is a new folder. An older charge names
# no reply, so it cannot make a retry free, and is dropped. Its slots stay spent.
_UPGRADES = {
    0: _SCHEMA,
    # Format 1 had one count, and any of it may have gone on either account.
    1: f"""DROP TABLE charges; {_SCHEMA}
        INSERT INTO accounts (token, account, spent) SELECT id, 'queries', spent FROM tokens;
        INSERT INTO accounts (token, account, spent) SELECT id, 'items', spent FROM tokens;""",
    # `store/upgrade.py` later fills the blocks and IDs, from each table's file and old changes.
    2: f"""DROP TABLE charges; DROP TABLE ids; ALTER TABLE changes RENAME TO old_changes;
        ALTER TABLE tables ADD COLUMN encoding BLOB;
        ALTER TABLE tables ADD COLUMN is_served INTEGER NOT NULL DEFAULT 0; {_SCHEMA}""",
}
# A charge is on the disk before its reply leaves, even if the power then fails. macOS syncs only
# with fullfsync. What is deleted, such as a removed record, is overwritten.
_SETTINGS = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
_TOKENS = "SELECT id, name, created, revoked FROM tokens"


class _Connection(sqlite3.Connection):
    """One thread's connection, which closes when that thread or its `State` is gone."""

    def __del__(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self.close()


class Token(NamedTuple):
    """What is known of a token. Its text is not."""

    id: int
    name: str
    created: str
    revoked: int


class Account(NamedTuple):
    """One count of one token: its own budget, if it has one, and the `extra` slots of top-ups."""

    spent: int
    budget: int | None
    extra: int

    def left(self, usual: int) -> int:
        """The slots that remain, on a server that gives other tokens the `usual` budget."""
        return max((usual if self.budget is None else self.budget) + self.extra - self.spent, 0)


class Bill(NamedTuple):
    """What a request costs, and the `usual` budget for a token that has none of its own.

    `request` and `reply` are digests. `reply` is None until the request has been answered.
    """

    token: Token
    request: bytes
    account: str
    slots: int
    usual: int
    reply: bytes | None = None


def _hash(token: str) -> bytes:
    # With 256 random bits in a token, a slow hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).digest()


def require_slots(slots: Any, name: str) -> None:
    """Refuse what is no number of slots."""
    if not (isinstance(slots, int) and 0 <= slots < _MOST_SLOTS):
        raise ValueError(f"`{name}` must be a whole number from 0 to 2⁵³, not {slots!r}.")


class State:
    """A server's state folder, through which its owner manages tokens.

    Any number of threads and processes on one machine may use it at once, though only one may
    serve it. A folder that an earlier release wrote is upgraded when it is opened.

    Args:
        folder: Where the key, the tokens, the charges and the tables are kept.
        create: Whether to make the folder if it is not there.

    Raises:
        OSError: If the folder is missing, damaged, or from a later release.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sj.State(folder).create_token("ada", budget=20)[:3]
    'sj_'
    """

    def __init__(self, folder: str | os.PathLike[str], create: bool = True) -> None:
        self.folder = Path(folder).absolute()
        self._path, self._local = self.folder / _FILE, threading.local()
        if not (create or self._path.exists()):
            raise FileNotFoundError(f"{folder} is not the state folder of any server.")
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        # SQLite does not wait for another process while it turns its write-ahead log on.
        with self.lock("state"), self.connection() as sql:
            if (version := sql.execute("PRAGMA user_version").fetchone()[0]) > _FORMAT:
                raise OSError(f"{self._path} is from a later version; upgrade splinterjax.")
            if version < _FORMAT:
                # SQLite gives its log the same permissions.
                self._path.chmod(0o600)
                sql.executescript(
                    # With this, the file shrinks when records are removed.
                    "PRAGMA auto_vacuum = FULL; VACUUM;"
                    f"PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {_UPGRADES[version]}"
                    f"INSERT OR IGNORE INTO server VALUES (1, x'{secrets.token_hex(32)}');"
                    f"PRAGMA user_version = {_FORMAT}; COMMIT;"
                )
            self._key = sql.execute("SELECT key FROM server").fetchall()[0][0]

    def lock(self, name: str) -> FileLock:
        """The lock of this `name` among all who use the folder. Any thread may release it."""
        return FileLock(self.folder / f"{name}.lock", mode=0o600, thread_local=False)

    @contextlib.contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """This thread's connection, for a block in which any error of SQLite is an `OSError`."""
        try:
            if not hasattr(self._local, "sql"):
                sql = _Connection(
                    self._path, timeout=30, isolation_level=None, check_same_thread=False
                )
                self._local.sql = sql.executescript(_SETTINGS).connection
            yield self._local.sql
        except sqlite3.Error as error:
            raise OSError(errno.EIO, f"Cannot use it: {error}", str(self._path)) from None

    def execute(self, statement: str, *values: Any) -> list[Any]:
        """The rows that one SQL `statement` gives, with `values` for its parameters."""
        with self.connection() as sql:
            return sql.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def transaction(self, writes: bool = True) -> Iterator[None]:
        """This thread's changes are made durably and together. Without `writes` it only reads."""
        with self.connection() as sql, sql:
            sql.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield

    def empty_log(self) -> None:
        """Erase SQLite's log, which holds copies of what has been deleted."""
        self.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def derive(self, purpose: str, data: bytes = b"") -> bytes:
        """32 secret bytes that are fixed by the stored server key, a `purpose` and some `data`."""
        return hmac.digest(self._key, purpose.encode() + b"\0" + data, "sha256")

    def create_token(
        self, name: str, budget: int | None = None, item_budget: int | None = None
    ) -> str:
        """Make a token. Only its hash is stored, so it cannot be shown again.

        Args:
            name: Who holds it. No other valid token may have this name.
            budget: Its slots for queries, in place of the server's budget.
            item_budget: Its slots for fetched items, in place of the server's.

        Returns:
            The text that its holder passes to `connect`.
        """
        if not re.fullmatch(r"\w[\w.@+-]{0,63}", name):
            raise ValueError("A token's name is 1 to 64 letters, digits and . @ + - _ signs.")
        require_slots(budget or 0, "budget")
        require_slots(item_budget or 0, "item_budget")
        token = f"sj_{secrets.token_urlsafe(32)}"
        with self.transaction():
            if self.execute(f"{_TOKENS} WHERE name = ? AND NOT revoked", name):
                raise ValueError(f"A token named {name!r} exists. Revoke it, or choose another.")
            self.execute("INSERT INTO tokens (name, hash) VALUES (?, ?)", name, _hash(token))
            insert = "INSERT INTO accounts (token, account, budget) VALUES (?, ?, ?)"
            for account, slots in zip(ACCOUNTS, (budget, item_budget), strict=True):
                self.execute(insert, self._named(name), account, slots)
        return token

    def _named(self, name: str) -> int:
        if not (rows := self.execute(f"{_TOKENS} WHERE name = ? AND NOT revoked", name)):
            raise ValueError(f"No valid token is named {name!r}.")
        return rows[0][0]

    def revoke_token(self, name: str) -> None:
        """End the valid token of this `name`. A server refuses it from the next request."""
        with self.transaction():
            self.execute("UPDATE tokens SET revoked = 1 WHERE id = ?", self._named(name))

    def top_up(self, name: str, queries: int = 0, items: int = 0) -> None:
        """Give the valid token of this `name` more slots for `queries` and for `items`."""
        update = "UPDATE accounts SET extra = extra + ? WHERE token = ? AND account = ?"
        with self.transaction():
            for account, slots in zip(ACCOUNTS, (queries, items), strict=True):
                require_slots(slots, account)
                self.execute(update, slots, self._named(name), account)

    def tokens(self) -> list[Token]:
        """Every token ever made, oldest first."""
        return [Token(*row) for row in self.execute(f"{_TOKENS} ORDER BY id")]

    def find_token(self, token: str) -> Token | None:
        """What is known of the text `token`, if it is valid."""
        rows = self.execute(f"{_TOKENS} WHERE hash = ? AND NOT revoked", _hash(token))
        return Token(*rows[0]) if rows else None

    def account(self, token: Token, account: str) -> Account:
        """What a `token` has spent of one `account`, "queries" or "items"."""
        query = "SELECT spent, budget, extra FROM accounts WHERE token = ? AND account = ?"
        return Account(*self.execute(query, token.id, account)[0])

    def price(self, bill: Bill) -> int:
        """The slots that a `bill` takes, or `PermissionError` if the token lacks them.

        A reply is free only if the token has paid for those very bytes. Two replies to one request
        that differ would show what changed between them. Before there is a reply, this is the least
        that it could cost.
        """
        token = bill.token
        if self.execute("SELECT 1 FROM tokens WHERE id = ? AND revoked", token.id):
            raise PermissionError("The token was revoked.")
        # Read first, so that a twin request that is charged in between counts as paid.
        left = self.account(token, bill.account).left(bill.usual)
        query = "SELECT reply FROM charges WHERE token = ? AND request = ?"
        paid = [reply for (reply,) in self.execute(query, token.id, bill.request)]
        if paid and bill.reply in (None, *paid):
            return 0
        if bill.slots > left:
            raise PermissionError(
                f"The token's budget for {bill.account} has {left:,} slots left, "
                f"and this request needs {bill.slots:,}."
                + (" It was paid for once, but the table has changed since." if paid else "")
            )
        return bill.slots

    def charge(self, bill: Bill) -> int:
        """Durably take the price of a `bill` that has its reply, and return it."""
        with self.transaction():
            if price := self.price(bill):
                values = bill.token.id, bill.request, bill.reply
                self.execute("INSERT INTO charges VALUES (?, ?, ?)", *values)
                update = "UPDATE accounts SET spent = spent + ? WHERE token = ? AND account = ?"
                self.execute(update, price, bill.token.id, bill.account)
        return price
