"""The task store's database as a file in the audit folder, which one server at a time may use."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from coderuntime import ConfigError
from coderuntime.core.errors import StoreUnavailable
from coderuntime.service.database import MIGRATIONS, SCRATCH, Executed

_WORDS = {"bytes": "BLOB", "serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "scratch": "TEMP"}
_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",  # If a power cut lost the note that a task had begun, the task would run twice.
    "foreign_keys = ON",
    "secure_delete = ON",
    "temp_store = MEMORY",
)


class SqliteDatabase:
    """Reads have their own connection, so that none waits for a sync."""

    shared, lease_seconds = False, 60
    clock = "(julianday('now') * 86400)"

    def __init__(self, folder: Path, *, serving: bool = True) -> None:
        """Unless `serving`, it may be open beside a server, so it stays in the format that it has."""
        self._path = folder / "tasks.sqlite"
        self._writing, self._reading = threading.RLock(), threading.Lock()
        self._claim = ExitStack()
        if serving:
            self._claim.callback(os.close, _claim(folder / "tasks.lock"))
        try:
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))
            self._writer = _connect(self._path)
            _prepare(self._writer, self._path, serving)
            self._reader = _connect(self._path)
        except BaseException as error:
            self._claim.close()
            if isinstance(error, (OSError, sqlite3.Error)):
                fix = "Restore it, or move it away to start with no tasks."
                raise ConfigError(f"Can't open the task store {self}: {error}. {fix}") from None
            raise

    def __str__(self) -> str:
        return str(self._path)

    def execute(self, query: str, *values: Any) -> Executed:
        with self._writing:
            return _execute(self._writer, query, values)

    def read(self, query: str, *values: Any) -> list[dict[str, Any]]:
        with self._reading:
            return _execute(self._reader, query, values).rows

    @contextmanager
    def transaction(self, *locks: str) -> Iterator[None]:
        with self._writing:  # It stands for every lock.
            self.execute("BEGIN")
            try:
                yield
                self.execute("COMMIT")
            finally:
                if self._writer.in_transaction:
                    self.execute("ROLLBACK")

    def purge(self) -> None:
        self.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._writing, self._reading:
            self._reader.close()
            self._writer.close()
            self._claim.close()


def _execute(connection: sqlite3.Connection, query: str, values: tuple[Any, ...]) -> Executed:
    try:
        cursor = connection.execute(query, values)
        return Executed([dict(row) for row in cursor], cursor.rowcount)
    except sqlite3.Error as error:
        raise StoreUnavailable(f"The task store failed: {error}.") from None


def _claim(path: Path) -> int:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise ConfigError(f"Can't keep tasks in {path.parent}: {error.strerror}.") from None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise ConfigError(
            f"Another server has {path.parent}. Stop it, or give another --audit. "
            "Servers can share a queue only in PostgreSQL."
        ) from None
    return fd


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    return connection


def _prepare(connection: sqlite3.Connection, path: Path, migrate: bool) -> None:
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if not 0 <= version <= len(MIGRATIONS):
        raise ConfigError(
            f"{path} is in format {version}, and this version reads up to {len(MIGRATIONS)}. "
            "Upgrade coderuntime."
        )
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}").fetchall()
    for number, step in enumerate(MIGRATIONS[version:] if migrate else (), version + 1):
        connection.executescript(f"BEGIN; {step.format(**_WORDS)} PRAGMA user_version = {number}; COMMIT;")
    connection.executescript(SCRATCH.format(**_WORDS))
