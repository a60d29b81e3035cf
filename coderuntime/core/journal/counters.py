"""The counts that the sessions of an audit folder share, in one SQLite file there."""

import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from coderuntime.core.errors import AuditError
from coderuntime.core.policy.counts import Changed, Update

_PATIENCE, _GLANCE = 10, 0.001
# Without a write-ahead log, SQLite shares no memory between processes, so the folder may be on a network.
_BEGIN = f"""
    PRAGMA journal_mode = TRUNCATE;
    PRAGMA synchronous = FULL;
    BEGIN IMMEDIATE;
    PRAGMA busy_timeout = {_PATIENCE * 1000};
    CREATE TABLE IF NOT EXISTS counts (key TEXT PRIMARY KEY, expires REAL, data BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS by_expiry ON counts (expires);
"""

# SQLite's own wait sleeps ever longer, so under load some callers never get a turn. Threads queue here
# instead. A fork waits too, or its child would take the file to be locked for ever.
_turn = threading.Lock()
os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


def change_counts(path: Path, keys: Sequence[str], update: Update) -> None:
    give_up = time.monotonic() + _PATIENCE
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        with _turn, closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            _begin(database, give_up)
            select = "SELECT key, data FROM counts WHERE key = ?"
            stored, now = dict(row for key in keys for row in database.execute(select, [key])), time.time()
            if changed := update(stored, now):
                rows = [(key, expires, data) for key, (data, expires) in changed.items()]
                database.executemany("REPLACE INTO counts VALUES (?, ?, ?)", rows)
                database.execute("DELETE FROM counts WHERE expires < ?", [now])
                database.execute("COMMIT")
    except (OSError, sqlite3.Error) as error:
        raise AuditError(f"Can't use the counts in {path}: {error}.") from None


def _begin(database: sqlite3.Connection, give_up: float) -> None:
    """Wait for other processes."""
    while True:
        try:
            database.executescript(_BEGIN)
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
        time.sleep(_GLANCE)


def all_counts(path: Path) -> Changed:
    try:
        if not (path.exists() and path.stat().st_size):
            return {}
        with closing(sqlite3.connect(path, _PATIENCE)) as database:
            rows = database.execute("SELECT key, data, expires FROM counts")
            return {key: (data, expires) for key, data, expires in rows}
    except (OSError, sqlite3.Error) as error:
        raise AuditError(f"Can't read the counts in {path}: {error}.") from None
