"""The counts that the sessions of an audit folder share, in one SQLite file there."""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from coderuntime.core.errors import AuditError
from coderuntime.core.policy.counts import Update

_PATIENCE = 10
# Without a write-ahead log, SQLite shares no memory between processes, so the folder may be on a network.
_BEGIN = """
    PRAGMA journal_mode = TRUNCATE;
    PRAGMA synchronous = FULL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS counts (key TEXT PRIMARY KEY, expires REAL, data BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS by_expiry ON counts (expires);
"""


def change_counts(path: Path, keys: Sequence[str], update: Update) -> None:
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        with closing(sqlite3.connect(path, _PATIENCE, isolation_level=None)) as database:
            database.executescript(_BEGIN)
            select = "SELECT key, data FROM counts WHERE key = ?"
            stored, now = dict(row for key in keys for row in database.execute(select, [key])), time.time()
            if changed := update(stored, now):
                rows = [(key, expires, data) for key, (data, expires) in changed.items()]
                database.executemany("REPLACE INTO counts VALUES (?, ?, ?)", rows)
                database.execute("DELETE FROM counts WHERE expires < ?", [now])
                database.execute("COMMIT")
    except (OSError, sqlite3.Error) as error:
        raise AuditError(f"Can't use the counts in {path}: {error}.") from None
