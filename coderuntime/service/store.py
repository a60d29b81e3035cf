"""Tasks and sessions in SQLite. A write has reached the disk when it returns."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from coderuntime import ConfigError

FILE_NAME = "tasks.sqlite"
VERSION = 1
Status = Literal["queued", "running", "paused", "done", "failed", "cancelled"]
FINAL = ("done", "failed", "cancelled")

_OPEN = "('queued', 'running', 'paused')"
_SCHEMA = f"""
BEGIN;
CREATE TABLE sessions (
    id TEXT PRIMARY KEY, lasting INTEGER NOT NULL, terms TEXT NOT NULL, created_at TEXT NOT NULL,
    key TEXT UNIQUE, fingerprint TEXT, started INTEGER NOT NULL, closed INTEGER NOT NULL,
    staged INTEGER NOT NULL, review TEXT, changes TEXT NOT NULL
);
CREATE TABLE tasks (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
    session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    kind TEXT NOT NULL, status TEXT NOT NULL, created_at TEXT NOT NULL, started_at TEXT, finished_at TEXT,
    key TEXT UNIQUE, fingerprint TEXT, log_start INTEGER, log_end INTEGER,
    attempts INTEGER NOT NULL, crashes INTEGER NOT NULL, cancelled_by TEXT, error TEXT,
    preview TEXT NOT NULL, text TEXT NOT NULL, inputs TEXT NOT NULL, result TEXT, events TEXT
);
CREATE INDEX tasks_by_status ON tasks (status, seq);
CREATE INDEX tasks_by_session ON tasks (session_id, status, seq);
PRAGMA user_version = {VERSION};
COMMIT;
"""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionRow:
    """Every task has one. `terms`, `review` and `changes` are JSON."""

    id: str
    lasting: bool
    terms: str
    created_at: str
    key: str | None = None
    fingerprint: str | None = None
    started: bool = False
    """A task has begun in it, so it can go on only from its log."""
    closed: bool = False
    staged: int = 0
    review: str | None = None
    changes: str = "[]"


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskRow:
    """`inputs`, `result` and `events` are JSON."""

    id: str
    session_id: str
    kind: Literal["code", "task"]
    status: Status = "queued"
    created_at: str
    started_at: str | None = None
    finished_at: str | None = None
    key: str | None = None
    fingerprint: str | None = None
    log_start: int | None = None
    """The size of the session's log when the task began. Until this is stored, none of the task has run."""
    log_end: int | None = None
    attempts: int = 0
    crashes: int = 0
    cancelled_by: str | None = None
    error: str | None = None
    preview: str = ""
    text: str
    inputs: str = "{}"
    result: str | None = None
    events: str | None = None


_TABLES = {TaskRow: "tasks", SessionRow: "sessions"}
_COLUMNS = {kind: [each.name for each in fields(kind)] for kind in _TABLES}


class TaskStore:
    """One process at a time has it. Reads have their own connection, so that none waits for a sync."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._writing, self._reading = threading.RLock(), threading.Lock()
        self._claim = _claim(folder / "tasks.lock")
        try:
            os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
            self._writer = _connect(self.path)
            _prepare(self._writer, self.path)
            self._reader = _connect(self.path)
        except BaseException as error:
            os.close(self._claim)
            if isinstance(error, (OSError, sqlite3.Error)):
                fix = "Restore it, or move it away to start with no tasks."
                raise ConfigError(f"Can't open the task store {self.path}: {error}. {fix}") from None
            raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """No other thread writes meanwhile. Reads show the state at its start."""
        with self._writing:
            self._writer.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._writer.execute("COMMIT")
            finally:
                self._writer.rollback()

    def add(self, row: TaskRow | SessionRow) -> None:
        names = _COLUMNS[type(row)]
        marks = ", ".join("?" * len(names))
        self._write(
            f"INSERT INTO {_TABLES[type(row)]} ({', '.join(names)}) VALUES ({marks})",
            *(getattr(row, name) for name in names),
        )

    def update(self, row: TaskRow | SessionRow, **values: Any) -> None:
        settings = ", ".join(f"{name} = ?" for name in values)
        self._write(f"UPDATE {_TABLES[type(row)]} SET {settings} WHERE id = ?", *values.values(), row.id)

    def task(self, value: str, by: Literal["id", "key"] = "id") -> TaskRow | None:
        found = self._read(f"SELECT {', '.join(_COLUMNS[TaskRow])} FROM tasks WHERE {by} = ?", value)
        return TaskRow(**found[0]) if found else None

    def session(self, value: str, by: Literal["id", "key"] = "id") -> SessionRow | None:
        found = self._read(f"SELECT * FROM sessions WHERE {by} = ?", value)
        return SessionRow(**found[0]) if found else None

    def page(self, limit: int, before: int | None, **equal: str | None) -> list[dict[str, Any]]:
        """The newest tasks first, without their large fields."""
        tests = {f"t.{name} = ?": value for name, value in equal.items()} | {"seq < ?": before}
        given = {test: value for test, value in tests.items() if value is not None}
        return self._read(
            "SELECT seq, t.id AS task_id, session_id, kind, status, t.created_at, started_at, finished_at, "
            "substr(text, 1, 200) AS summary, staged FROM tasks t JOIN sessions s ON s.id = session_id "
            f"WHERE {' AND '.join(given) or 1} ORDER BY seq DESC LIMIT ?",
            *given.values(),
            limit,
        )

    def count(self, status: Status) -> int:
        return int(self._read("SELECT count(*) AS n FROM tasks WHERE status = ?", status)[0]["n"])

    def has_open_tasks(self, session_id: str) -> bool:
        return bool(self._read(f"SELECT 1 FROM tasks WHERE session_id = ? AND status IN {_OPEN}", session_id))

    def ready(self, limit: int) -> list[tuple[str, str]]:
        """The oldest queued tasks that wait for no other in their session, each with that session."""
        found = self._read(
            "SELECT id, session_id FROM tasks t WHERE status = 'queued' AND NOT EXISTS (SELECT 1 FROM tasks "
            f"WHERE session_id = t.session_id AND status IN {_OPEN} AND seq < t.seq) ORDER BY seq LIMIT ?",
            limit,
        )
        return [(each["id"], each["session_id"]) for each in found]

    def paused(self) -> list[dict[str, Any]]:
        return self._read(
            "SELECT id, session_id, log_end, cancelled_by, (SELECT min(json_extract(value, '$.expires_at')) "
            "FROM json_each(result, '$.pending')) AS expires_at FROM tasks WHERE status = 'paused'"
        )

    def requeue(self, but: Collection[str]) -> None:
        """Queue again whatever is marked as running though nobody runs it."""
        for each in self._read("SELECT id FROM tasks WHERE status = 'running'"):
            if each["id"] not in but:
                self._write(
                    "UPDATE tasks SET status = 'queued', crashes = crashes + 1 WHERE id = ?", each["id"]
                )

    def started_sessions(self) -> Iterator[str]:
        last = ""
        query = "SELECT id FROM sessions WHERE started AND id > ? ORDER BY id LIMIT 1000"
        while found := [each["id"] for each in self._read(query, last)]:
            yield from found
            last = found[-1]

    def forget(self, session_ids: list[str]) -> None:
        """Erase those of the sessions that have no open task, with their tasks."""
        with self.transaction():
            for id in session_ids:
                if not self.has_open_tasks(id):
                    self._write("DELETE FROM sessions WHERE id = ?", id)
        self._write("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._writing, self._reading:
            self._reader.close()
            self._writer.close()
            os.close(self._claim)

    def _write(self, query: str, *values: Any) -> None:
        with self._writing:
            self._writer.execute(query, values).fetchall()

    def _read(self, query: str, *values: Any) -> list[dict[str, Any]]:
        with self._reading:
            return [dict(row) for row in self._reader.execute(query, values)]


def _claim(path: Path) -> int:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise ConfigError(f"Can't keep tasks in {path.parent}: {error.strerror}.") from None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise ConfigError(f"Another server has {path.parent}. Stop it, or give another --audit.") from None
    return fd


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    return connection


def _prepare(connection: sqlite3.Connection, path: Path) -> None:
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version not in (0, VERSION):
        raise ConfigError(
            f"{path} is in format {version}, and this version reads {VERSION}. Upgrade coderuntime."
        )
    # FULL: if a power cut lost the note that a task had begun, the task would run twice.
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}").fetchall()
    if version == 0:
        connection.executescript(_SCHEMA)
