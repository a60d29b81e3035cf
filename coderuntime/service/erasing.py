"""Erase some text from the task store, which has copies of what the logs have. Its servers may be running."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from coderuntime.audit.erase import Erasure
from coderuntime.audit.needles import Needles
from coderuntime.core.errors import StoreUnavailable
from coderuntime.core.journal.store import Store
from coderuntime.service.database import MIGRATIONS, Database
from coderuntime.service.erasing_files import StoredFiles
from coderuntime.service.rows import Columns, now

if TYPE_CHECKING:
    from coderuntime.stores.postgres import PostgresStore

_ERASED = "[erased]"
# All of a row's go together, since a summary or a preview may hold a piece of the text.
_BLANK: dict[str, dict[str, Any]] = {
    "tasks": {
        "text": _ERASED, "summary": _ERASED, "inputs": "{}", "preview": "",
        "result": None, "events": None, "error": None, "attached": None,
    },
    "sessions": {"changes": "[]", "review": None},
}  # fmt: skip
_KEPT = ("terms", "cancelled_by", "key", "outcome")
_JSON = ("inputs", "attached", "result", "changes", "review", "terms", "outcome")


def erase_tasks(logs: Store, needles: Needles, *, only: set[str] | None, dry_run: bool) -> Iterator[Erasure]:
    """In the tasks of the `only` sessions, or of all."""
    if (database := _existing(logs)) is None:
        return
    with closing(database):
        columns = Columns(logs.secret.cipher("tasks") if logs.secret else None)
        files = StoredFiles(database, columns, needles)
        # A task may take an upload meanwhile, and is then found below. Only SQLite stays in an old format.
        if only is None and (database.shared or database.read("PRAGMA user_version")[0]["user_version"] >= 3):
            yield from files.erase_unused(dry_run)
        for table in _BLANK:
            for stored in _rows(database, table):
                session = stored.get("session_id", stored["id"])
                if only is None or session in only:
                    row = _Row(database, columns, table, stored)
                    yield from (Erasure(session, *each) for each in row.erase(needles, files, dry_run))
        if not dry_run:
            database.purge()


class _Row:
    def __init__(self, database: Database, columns: Columns, table: str, stored: dict[str, Any]) -> None:
        self._database, self._columns, self._table, self._stored = database, columns, table, stored
        self._id: str = stored["id"]

    def erase(self, needles: Needles, files: StoredFiles, dry_run: bool) -> Iterator[tuple[Any, str]]:
        what = f"the task {self._id}" if self._table == "tasks" else "its row in the task store"
        try:
            row = self._columns.loaded(self._id, self._stored)
            in_files = "attached" in row and files.hold_it(self._id)
        except StoreUnavailable:
            yield "kept", f"{what} may hold the text, and can't be read. Give its --secret-file"
            return
        for name in _KEPT:
            if _holds(row, name, needles):
                yield "kept", f"`{name}` of {what} stays until its log is pruned"
        if not (in_files or any(_holds(row, name, needles) for name in _BLANK[self._table])):
            return
        if row.get("status") == "running" or not (dry_run or self._blank(row)):
            yield "kept", f"{what} is running. Erase again when it has ended or paused"
        else:
            if "attached" in row and not dry_run:
                files.drop(self._id)
            yield "would erase" if dry_run else "erased", what

    def _blank(self, row: dict[str, Any]) -> bool:
        """False if a server has changed the task meanwhile. One that has not ended can't go on."""
        values = dict(_BLANK[self._table])
        if row.get("status") in ("queued", "paused"):
            values |= {"status": "failed", "finished_at": now(), "expires_at": None}
            values["error"] = "The task was erased before it ended."
        if "revision" in row:
            values["revision"] = row["revision"] + 1
        values = {name: value for name, value in values.items() if name in row}  # An older format has fewer.
        same = {name: row[name] for name in ("id", "status", "revision") if name in row}
        query = "UPDATE {} SET {} WHERE {}".format(
            self._table,
            ", ".join(f"{name} = ?" for name in values),
            " AND ".join(f"{name} = ?" for name in same),
        )
        encrypted = any(type(each) is bytes and each[:1] == b"\xff" for each in self._stored.values())
        columns = self._columns if encrypted else Columns(None)  # Its server may have no secret.
        return bool(self._database.execute(query, *columns.stored(self._id, values), *same.values()).changed)


def _holds(row: dict[str, Any], name: str, needles: Needles) -> bool:
    if not (text := row.get(name)):
        return False
    return needles.in_tree(json.loads(text)) if name in _JSON else needles.in_text(text)


def _rows(database: Database, table: str) -> Iterator[dict[str, Any]]:
    last = ""
    while found := database.read(f"SELECT * FROM {table} WHERE id > ? ORDER BY id LIMIT 20", last):
        yield from found
        last = found[-1]["id"]


def _existing(logs: Store) -> Database | None:
    if isinstance(logs.where, Path):
        if not (logs.where / "tasks.sqlite").exists():
            return None
        from coderuntime.service.sqlite import SqliteDatabase

        return SqliteDatabase(logs.where, serving=False)
    from coderuntime.service.postgres import PostgresDatabase

    pool = cast("PostgresStore", logs).database
    return PostgresDatabase(pool) if pool.version("tasks", MIGRATIONS) else None
