"""What outlives a server, in one SQLite file: its key, its tokens, and what each has spent."""

import contextlib
import hashlib
import re
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_FILE = "state.sqlite"
_FORMAT_VERSION = 1
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA user_version = {_FORMAT_VERSION};
    CREATE TABLE IF NOT EXISTS server (id INTEGER PRIMARY KEY, key BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS tokens (
        id INTEGER PRIMARY KEY,
        name TEXT NOT NULL,
        hash BLOB NOT NULL UNIQUE,
        created TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')),
        spent INTEGER NOT NULL DEFAULT 0,
        revoked INTEGER NOT NULL DEFAULT 0
    );
    CREATE UNIQUE INDEX IF NOT EXISTS names ON tokens (name) WHERE NOT revoked;
    CREATE TABLE IF NOT EXISTS charges (
        token INTEGER REFERENCES tokens, request BLOB, PRIMARY KEY (token, request)
    ) WITHOUT ROWID;
"""
_TOKENS = "SELECT id, name, created, spent, revoked FROM tokens"


class Token(NamedTuple):
    """What is known of a token. Its text is not."""

    id: int
    name: str
    created: str
    spent: int
    revoked: int


def _hash(token: str) -> bytes:
    # With 256 random bits in a token, a slow hash would add nothing.
    return hashlib.sha256(token.encode()).digest()


class State:
    """A state folder. Any number of threads and processes may use one at once."""

    def __init__(self, folder: Path, create: bool = True) -> None:
        self._path, self._local = folder / _FILE, threading.local()
        if not self._path.exists():
            if not create:
                raise FileNotFoundError(f"{folder} is not the state folder of any server.")
            folder.mkdir(0o700, parents=True, exist_ok=True)
            # SQLite gives its journal the same permissions.
            self._path.touch(0o600)
        try:
            if self._sql.execute("PRAGMA user_version").fetchone()[0] > _FORMAT_VERSION:
                raise OSError(f"{self._path} is from a later version; upgrade splinterjax.")
            self._sql.executescript(_SCHEMA)
            self._sql.execute(
                "INSERT OR IGNORE INTO server VALUES (1, ?)", [secrets.token_bytes(32)]
            )
        except sqlite3.Error as error:
            raise OSError(f"Cannot use {self._path}: {error}.") from None

    @property
    def _sql(self) -> sqlite3.Connection:
        if not hasattr(self._local, "sql"):
            self._local.sql = sqlite3.connect(self._path, timeout=30, isolation_level=None)
            # A charge is on the disk before its reply leaves, even if the power then fails.
            self._local.sql.execute("PRAGMA synchronous = FULL")
        return self._local.sql

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._sql.execute("BEGIN IMMEDIATE")
        with self._sql:
            yield

    def server_key(self) -> bytes:
        """The 32 bytes from which all of the server's randomness comes."""
        return self._sql.execute("SELECT key FROM server").fetchone()[0]

    def create_token(self, name: str) -> str:
        """A new token. Only its hash is kept, so it cannot be shown again."""
        if not re.fullmatch(r"\w[\w.@+-]{0,63}", name):
            raise ValueError("A token's name is 1 to 64 letters, digits and . @ + - _ signs.")
        token = "sj_" + secrets.token_urlsafe(32)
        try:
            self._sql.execute("INSERT INTO tokens (name, hash) VALUES (?, ?)", [name, _hash(token)])
        except sqlite3.IntegrityError:
            raise ValueError(f"A token named {name!r} exists. Revoke it first.") from None
        return token

    def revoke_token(self, name: str) -> None:
        """End a token, at once for running servers too."""
        update = "UPDATE tokens SET revoked = 1 WHERE name = ? AND NOT revoked"
        if not self._sql.execute(update, [name]).rowcount:
            raise ValueError(f"No valid token is named {name!r}.")

    def tokens(self) -> list[Token]:
        """Every token ever made, oldest first."""
        return [Token(*row) for row in self._sql.execute(f"{_TOKENS} ORDER BY id")]

    def find_token(self, token: str) -> Token | None:
        """The valid token with this text, if any."""
        rows = self._sql.execute(f"{_TOKENS} WHERE hash = ? AND NOT revoked", [_hash(token)])
        return next((Token(*row) for row in rows.fetchall()), None)

    def price(self, token: Token, request: bytes, slots: int, budget: int) -> int:
        """What `request` costs: nothing if it was paid for. `PermissionError` if it cannot be."""
        spent, revoked, paid = self._sql.execute(
            "SELECT spent, revoked, EXISTS (SELECT 1 FROM charges WHERE token = id AND request = ?)"
            " FROM tokens WHERE id = ?",
            [request, token.id],
        ).fetchall()[0]
        if revoked:
            raise PermissionError("The token was revoked.")
        if paid or not slots:
            return 0
        if spent + slots > budget:
            raise PermissionError(
                f"The token's budget has {max(budget - spent, 0):,} of {budget:,} slots left, "
                f"and this request needs {slots:,}."
            )
        return slots

    def charge(self, token: Token, request: bytes, slots: int, budget: int) -> int:
        """Durably take the `price`, which is returned."""
        with self._transaction():
            if price := self.price(token, request, slots, budget):
                self._sql.execute("INSERT INTO charges VALUES (?, ?)", [token.id, request])
                update = "UPDATE tokens SET spent = spent + ? WHERE id = ?"
                self._sql.execute(update, [price, token.id])
        return price
