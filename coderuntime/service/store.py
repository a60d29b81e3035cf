"""Tasks and sessions, in either database."""

import json
import secrets
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from coderuntime import ConfigError
from coderuntime.core.journal.cipher import Cipher
from coderuntime.core.journal.store import SESSION_ID
from coderuntime.service.database import Database
from coderuntime.service.rows import OPEN, Columns, SessionRow, Status, TaskRow, TaskSpan, now
from coderuntime.service.scopes import EVERYTHING, Scope
from coderuntime.service.uploads import UploadLimits, Uploads

Row = TypeVar("Row", TaskRow, SessionRow)
_NAMES = {kind: [each.name for each in fields(kind)] for kind in (TaskRow, SessionRow)}
_BATCH = 200
WAITING = "(status = 'paused' OR unreviewed = 1)"
"""The tasks that need an approver, in the very words of the index that has only them."""
_FIRST_OPEN = (
    f"FROM tasks WHERE session_id = t.session_id AND status IN {OPEN} AND seq < t.seq ORDER BY seq LIMIT 1"
)
_BEHIND = f"CASE WHEN t.status = 'queued' THEN (SELECT status || ' ' || id {_FIRST_OPEN}) END AS behind"


class TaskStore:
    """With a `cipher`, all that users and tools said is encrypted before the database sees it."""

    def __init__(
        self, database: Database, cipher: Cipher | None = None, limits: UploadLimits | None = None
    ) -> None:
        self.database, self.columns = database, Columns(cipher)
        self.transaction = database.transaction
        self.uploads = Uploads(database, self.columns, limits)
        try:
            self._check_secret(cipher)
        except BaseException:
            database.close()
            raise

    def add(self, row: TaskRow | SessionRow) -> None:
        values = {name: getattr(row, name) for name in _NAMES[type(row)]}
        self.database.execute(
            f"INSERT INTO {row.table} ({', '.join(values)}) VALUES ({_marks(values)})",
            *self.columns.stored(row.id, values),
        )

    def update_task(self, id: str, **values: Any) -> bool:
        """False if it is gone or has ended. Of a task that has ended, only the outcome changes."""
        query = (
            f"UPDATE tasks SET {_settings(values)}, revision = revision + 1 WHERE id = ? AND status IN {OPEN}"
        )
        return bool(self.database.execute(query, *self.columns.stored(id, values), id).changed)

    def update_session(self, id: str, **values: Any) -> None:
        query = f"UPDATE sessions SET {_settings(values)} WHERE id = ?"
        self.database.execute(query, *self.columns.stored(id, values), id)

    def cancel_if_waiting(self, task_id: str, by: str) -> bool:
        """End a task of which nothing has run, and which no server is about to start."""
        query = (
            "UPDATE tasks SET status = 'cancelled', cancelled_by = ?, finished_at = ?, "
            "revision = revision + 1 WHERE id = ? AND status = 'queued' AND log_start IS NULL "
            "AND NOT EXISTS (SELECT 1 FROM turns WHERE task_id = tasks.id)"
        )
        return bool(self.database.execute(query, by, now(), task_id).changed)

    def task(self, id: str, scope: Scope = EVERYTHING) -> TaskRow | None:
        return self._row(TaskRow, id, scope)

    def session(self, id: str, scope: Scope = EVERYTHING) -> SessionRow | None:
        return self._row(SessionRow, id, scope)

    def status(self, task_id: str, scope: Scope = EVERYTHING) -> Status | None:
        found = self._about(TaskRow, task_id, ["status"], scope)
        return found[0]["status"] if found else None

    def with_key(self, row: TaskRow | SessionRow, *older: str) -> tuple[str, bool] | None:
        """The id of the stored row that has this one's idempotency key, and whether its body was the same.

        `older` are the other fingerprints that the same body may have had.
        """
        if row.key is None or row.fingerprint is None:
            return None
        # Rows from before the store was encrypted hold both as they are.
        keys = row.key, self.columns.blinded(row.key)
        prints = {form for each in (row.fingerprint, *older) for form in (each, self.columns.blinded(each))}
        found = self.database.read(f"SELECT id, fingerprint FROM {row.table} WHERE key IN (?, ?)", *keys)
        return (found[0]["id"], found[0]["fingerprint"] in prints) if found else None

    def page(
        self,
        limit: int,
        before: int | None,
        *,
        scope: Scope = EVERYTHING,
        waiting: bool = False,
        **equal: str | None,
    ) -> list[dict[str, Any]]:
        """The newest tasks first, without their large fields."""
        where, values = _where(scope, waiting, equal, before)
        found = self.database.read(
            "SELECT seq, t.id AS task_id, session_id, kind, status, t.created_at, started_at, finished_at, "
            f"summary, staged, outcome, unreviewed, {_BEHIND} "
            f"FROM tasks t JOIN sessions s ON s.id = session_id WHERE {where} ORDER BY seq DESC LIMIT ?",
            *values,
            limit,
        )
        return [self.columns.loaded(each["task_id"], each) for each in found]

    def count_waiting(self, *, scope: Scope = EVERYTHING, **equal: str | None) -> int:
        where, values = _where(scope, True, equal)
        query = f"SELECT count(*) AS n FROM tasks t JOIN sessions s ON s.id = session_id WHERE {where}"
        return int(self.database.read(query, *values)[0]["n"])

    def behind(self, task_id: str) -> str | None:
        """The status and id of the task that holds up a queued one in its session."""
        found = self.database.read(f"SELECT {_BEHIND} FROM tasks t WHERE id = ?", task_id)
        return found[0]["behind"] if found else None

    def unreviewed(self, session_id: str) -> list[TaskSpan]:
        return self._spans(session_id, "unreviewed = 1")

    def with_outcomes(self, session_id: str) -> list[TaskSpan]:
        return self._spans(session_id, "outcome IS NOT NULL")

    def _spans(self, session_id: str, condition: str) -> list[TaskSpan]:
        query = f"SELECT {', '.join(TaskSpan._fields)} FROM tasks WHERE session_id = ? AND {condition}"
        found = self.database.read(f"{query} ORDER BY seq", session_id)
        return [TaskSpan(**self.columns.loaded(each["id"], each)) for each in found]

    def sessions_with_untold_tasks(self) -> list[str]:
        query = f"SELECT session_id FROM tasks WHERE {WAITING} AND status <> 'paused' AND outcome IS NULL"
        return sorted({each["session_id"] for each in self.database.read(query)})

    def sessions_in_review(self) -> list[str]:
        query = "SELECT id FROM sessions WHERE reviewing IS NOT NULL"
        return [each["id"] for each in self.database.read(query)]

    def set_outcomes(
        self, outcomes: Mapping[str, dict[str, Any] | None], *, only_untold: bool = False
    ) -> None:
        """With `only_untold`, what another server has stored meanwhile stands."""
        query = "UPDATE tasks SET outcome = ?, unreviewed = ?, revision = revision + 1 WHERE id = ?"
        query += " AND outcome IS NULL AND unreviewed = 1" * only_untold
        for id, each in outcomes.items():
            values = {
                "outcome": each and json.dumps(each),
                "unreviewed": bool(each and each["outcome"] == "waiting"),
            }
            self.database.execute(query, *self.columns.stored(id, values), id)

    def count(self, status: Status, scope: Scope = EVERYTHING) -> int:
        visible, values = scope.condition("t")
        query = f"SELECT count(*) AS n FROM {_tasks(scope)} WHERE status = ? AND {visible}"
        return int(self.database.read(query, status, *values)[0]["n"])

    def queued_by_client(self) -> dict[str, int]:
        query = "SELECT client, count(*) AS n FROM tasks WHERE status = 'queued' GROUP BY client"
        return {each["client"]: each["n"] for each in self.database.read(query)}

    def drop_contexts(self) -> None:
        """Those that no handler can need again. The conditions are in the words of their indexes."""
        self.database.execute(
            f"UPDATE tasks SET context = NULL WHERE context IS NOT NULL AND status NOT IN {OPEN}"
        )
        self.database.execute(
            "UPDATE sessions SET context = NULL "
            "WHERE context IS NOT NULL AND staged = 0 AND (lasting = 0 OR closed = 1) "
            f"AND NOT EXISTS (SELECT 1 FROM tasks WHERE session_id = sessions.id AND status IN {OPEN})"
        )

    def shared_key(self, name: str) -> bytes:
        """Random, and the same for every server. It keeps nothing from those who can read the store."""
        query = "INSERT INTO settings (name, value) VALUES (?, ?) ON CONFLICT DO NOTHING"
        self.database.execute(query, name, secrets.token_hex(32))
        return bytes.fromhex(
            self.database.read("SELECT value FROM settings WHERE name = ?", name)[0]["value"]
        )

    def has_open_tasks(self, session_id: str) -> bool:
        query = f"SELECT 1 FROM tasks WHERE session_id = ? AND status IN {OPEN} LIMIT 1"
        return bool(self.database.read(query, session_id))

    def revisions(self, task_ids: Collection[str]) -> Iterator[dict[str, Any]]:
        """For each task, a number that changes whenever the task does, and who has cancelled it."""
        for batch in _batches([id for id in task_ids if SESSION_ID.fullmatch(id)]):
            query = f"SELECT id, revision, cancelled_by FROM tasks WHERE id IN ({_marks(batch)})"
            yield from self.database.read(query, *batch)

    def paused(self, after: int, limit: int) -> list[dict[str, Any]]:
        query = "SELECT seq, id, session_id, log_end FROM tasks WHERE status = 'paused' AND seq > ?"
        return self.database.read(f"{query} ORDER BY seq LIMIT ?", after, limit)

    def paused_in_vain(self) -> list[dict[str, Any]]:
        """Those that were cancelled, or have a request that has expired."""
        return self.database.read(
            "SELECT id, session_id FROM tasks WHERE status = 'paused' "
            "AND (cancelled_by IS NOT NULL OR expires_at IS NULL OR expires_at <= ?)",
            now(),
        )

    def finished_with(self, server: str) -> list[str]:
        """The sessions that are closed and have nothing staged, though the server has kept their workers."""
        query = "SELECT id FROM sessions WHERE warm_on = ? AND closed = 1 AND staged = 0"
        return [each["id"] for each in self.database.read(query, server)]

    def started_sessions(self) -> Iterator[str]:
        last = ""
        query = "SELECT id FROM sessions WHERE started = 1 AND id > ? ORDER BY id LIMIT ?"
        while found := [each["id"] for each in self.database.read(query, last, _BATCH)]:
            yield from found
            last = found[-1]

    def forget(self, session_ids: list[str]) -> None:
        """Erase those of the sessions that have no open task, with their tasks."""
        for batch in _batches(session_ids):
            with self.transaction(*batch):
                self.database.execute(
                    f"DELETE FROM sessions WHERE id IN ({_marks(batch)}) AND NOT EXISTS "
                    f"(SELECT 1 FROM tasks WHERE session_id = sessions.id AND status IN {OPEN})",
                    *batch,
                )
        self.database.purge()

    def close(self) -> None:
        self.database.close()

    def _row(self, kind: type[Row], id: str, scope: Scope) -> Row | None:
        found = self._about(kind, id, _NAMES[kind], scope)
        return kind(**self.columns.loaded(id, found[0])) if found else None

    def _about(self, kind: type[Row], id: str, names: list[str], scope: Scope) -> list[dict[str, Any]]:
        """A request's id may be any text, even such as a database refuses."""
        alias, source = ("t", _tasks(scope)) if kind is TaskRow else ("s", "sessions s")
        visible, values = scope.condition(alias)
        query = f"SELECT {alias}.{f', {alias}.'.join(names)} FROM {source} WHERE {alias}.id = ? AND {visible}"
        return self.database.read(query, id, *values) if SESSION_ID.fullmatch(id) else []

    def _check_secret(self, cipher: Cipher | None) -> None:
        """The first server that encrypts leaves its secret's mark. Every later one must have that secret."""
        if cipher is not None:
            query = "INSERT INTO settings (name, value) VALUES ('secret', ?) ON CONFLICT DO NOTHING"
            self.database.execute(query, cipher.mark)
        for each in self.database.read("SELECT value FROM settings WHERE name = 'secret'"):
            if cipher is None:
                raise ConfigError(f"The tasks in {self.database} are encrypted. Give their --secret-file.")
            if each["value"] != cipher.mark:
                raise ConfigError(
                    f"The tasks in {self.database} were encrypted with another secret. "
                    "Give that one with --secret-file, or give another --audit."
                )


def _tasks(scope: Scope) -> str:
    return "tasks t JOIN sessions s ON s.id = t.session_id" if scope.marks else "tasks t"


def _where(
    scope: Scope, waiting: bool, equal: Mapping[str, str | None], before: int | None = None
) -> tuple[str, list[Any]]:
    """A request's filter may be any text, even such as a database refuses."""
    if not all(value is None or SESSION_ID.fullmatch(value) for value in equal.values()):
        return "1 = 0", []
    tests = {f"t.{name} = ?": value for name, value in equal.items()} | {"seq < ?": before}
    given = {test: value for test, value in tests.items() if value is not None}
    # Where a narrower index serves, SQLite must not be tempted to go through all of the client's tasks.
    visible, values = scope.condition("s" if waiting or equal.get("session_id") else "t")
    return " AND ".join([visible, WAITING if waiting else "1 = 1", *given]), [*values, *given.values()]


def _batches(ids: list[str]) -> Iterator[list[str]]:
    return (ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))


def _marks(values: Collection[Any]) -> str:
    return ", ".join("?" * len(values))


def _settings(names: Collection[str]) -> str:
    return ", ".join(f"{name} = ?" for name in names)
