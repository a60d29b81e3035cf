"""What the task store asks of SQLite and of PostgreSQL, and the tables that it keeps in either.

Queries are in the SQL that both speak, with `?` for each value.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

MIGRATIONS = (
    """
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY, lasting INTEGER NOT NULL, terms {bytes} NOT NULL, created_at TEXT NOT NULL,
        key TEXT UNIQUE, fingerprint TEXT, started INTEGER NOT NULL, closed INTEGER NOT NULL,
        staged INTEGER NOT NULL, review {bytes}, changes {bytes} NOT NULL
    );
    CREATE TABLE tasks (
        seq {serial}, id TEXT NOT NULL UNIQUE, session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        kind TEXT NOT NULL, status TEXT NOT NULL, created_at TEXT NOT NULL, started_at TEXT, finished_at TEXT,
        key TEXT UNIQUE, fingerprint TEXT, log_start BIGINT, log_end BIGINT,
        attempts INTEGER NOT NULL, crashes INTEGER NOT NULL, cancelled_by TEXT, error {bytes},
        preview {bytes} NOT NULL, text {bytes} NOT NULL, inputs {bytes} NOT NULL,
        result {bytes}, events {bytes}
    );
    CREATE INDEX tasks_by_status ON tasks (status, seq);
    CREATE INDEX tasks_by_session ON tasks (session_id, status, seq);
    """,
    """
    ALTER TABLE tasks ADD COLUMN summary {bytes};
    ALTER TABLE tasks ADD COLUMN expires_at TEXT;
    ALTER TABLE tasks ADD COLUMN revision BIGINT NOT NULL DEFAULT 0;
    UPDATE tasks SET summary = substr(text, 1, 200);
    ALTER TABLE sessions ADD COLUMN warm_on TEXT;
    ALTER TABLE sessions ADD COLUMN idle_since TEXT;
    CREATE INDEX sessions_to_let_go ON sessions (warm_on) WHERE closed = 1;
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    """,
    """
    ALTER TABLE tasks ADD COLUMN outcome {bytes};
    ALTER TABLE tasks ADD COLUMN unreviewed INTEGER NOT NULL DEFAULT 0;
    UPDATE tasks SET unreviewed = 1
        WHERE status IN ('done', 'failed', 'cancelled') AND log_start IS NOT NULL AND log_end IS NOT NULL
        AND session_id IN (SELECT id FROM sessions WHERE staged > 0 OR review IS NOT NULL);
    CREATE INDEX tasks_that_wait ON tasks (seq) WHERE status = 'paused' OR unreviewed = 1;
    ALTER TABLE sessions ADD COLUMN reviewing {bytes};
    CREATE INDEX sessions_in_review ON sessions (id) WHERE reviewing IS NOT NULL;
    ALTER TABLE sessions ADD COLUMN client TEXT NOT NULL DEFAULT '';
    ALTER TABLE sessions ADD COLUMN marks TEXT NOT NULL DEFAULT '';
    ALTER TABLE sessions ADD COLUMN context {bytes};
    ALTER TABLE tasks ADD COLUMN client TEXT NOT NULL DEFAULT '';
    ALTER TABLE tasks ADD COLUMN context {bytes};
    ALTER TABLE tasks ADD COLUMN attached {bytes};
    CREATE INDEX tasks_by_client ON tasks (client, seq);
    CREATE INDEX tasks_by_client_and_status ON tasks (client, status, seq);
    CREATE TABLE notices (
        id TEXT PRIMARY KEY, created_at TEXT NOT NULL, tries INTEGER NOT NULL, due_at DOUBLE PRECISION
    );
    CREATE INDEX tasks_with_context ON tasks (id) WHERE context IS NOT NULL;
    CREATE INDEX sessions_with_context ON sessions (id)
        WHERE context IS NOT NULL AND staged = 0 AND (lasting = 0 OR closed = 1);
    CREATE TABLE upload_files (
        id TEXT PRIMARY KEY, upload_id TEXT UNIQUE, client TEXT NOT NULL, name {bytes} NOT NULL,
        size BIGINT NOT NULL, sha256 {bytes}, expires_at TEXT,
        task_id TEXT REFERENCES tasks (id) ON DELETE CASCADE
    );
    CREATE TABLE upload_parts (
        file_id TEXT REFERENCES upload_files ON DELETE CASCADE, start BIGINT, data {bytes} NOT NULL,
        PRIMARY KEY (file_id, start)
    );
    CREATE TABLE task_pictures (
        task_id TEXT REFERENCES tasks (id) ON DELETE CASCADE, digest TEXT, data {bytes} NOT NULL,
        PRIMARY KEY (task_id, digest)
    );
    """,
)
"""Each makes the next format of the store. Never change one that has been released."""

SCRATCH = """
    CREATE {scratch} TABLE turns (
        session_id TEXT PRIMARY KEY, task_id TEXT, token TEXT NOT NULL UNIQUE, server TEXT NOT NULL,
        lapses_at DOUBLE PRECISION NOT NULL
    );
    CREATE {scratch} TABLE feed_parts (
        token TEXT REFERENCES turns (token) ON DELETE CASCADE, last_id BIGINT, part {bytes} NOT NULL,
        PRIMARY KEY (token, last_id)
    );
    CREATE {scratch} TABLE tickets (
        digest TEXT PRIMARY KEY, task_id TEXT NOT NULL, path {bytes}, lapses_at DOUBLE PRECISION NOT NULL
    );
"""
"""What matters only while some server is running. A database with one server can keep it in memory."""


class Executed(NamedTuple):
    rows: list[dict[str, Any]]
    changed: int


class Database(Protocol):
    """Any thread may use it. `str()` of it tells a person where it is.

    Its methods raise StoreUnavailable, and what was being written then may or may not be stored.
    """

    @property
    def shared(self) -> bool:
        """Whether other servers may be using it too."""

    @property
    def lease_seconds(self) -> float:
        """How long they wait for one that has fallen silent."""

    @property
    def clock(self) -> str:
        """SQL for the database's own time in seconds, on which all servers agree."""

    def execute(self, query: str, *values: Any) -> Executed:
        """Outside a transaction, a write has reached the disk when this returns."""

    def read(self, query: str, *values: Any) -> list[dict[str, Any]]:
        """Waits for no write, and need not see the SCRATCH tables or the writes of an open transaction."""

    def transaction(self, *locks: str) -> AbstractContextManager[None]:
        """This thread's writes are all stored or none. Transactions that name the same lock take turns."""

    def purge(self) -> None:
        """Leave as little as can be of the rows that were deleted."""

    def close(self) -> None: ...
