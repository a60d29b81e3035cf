"""The part of `caps.db` that runs the model's SQL on SQLite, in a child process (see `offload`)."""

import os
import resource
import signal
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote

_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE}
_DESCRIBING_PRAGMAS = {
    "table_info", "table_xinfo", "table_list", "index_list", "index_info", "index_xinfo", "foreign_key_list",
    "foreign_key_check", "integrity_check", "quick_check",
}  # fmt: skip
_PLAIN_PRAGMAS = {
    "data_version", "user_version", "schema_version", "page_size", "page_count", "encoding", "foreign_keys",
}  # fmt: skip
_REFUSED_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
_CELL_BYTES = 8  # What a value costs at the least, so that many small ones count too.
_SPARE_DISK = 256 << 20
_stopping: list[int] = []


class _Refusal(Exception):
    """Carries (kind, message) for the host."""


def handle(job: dict[str, Any]) -> tuple[str, Any]:
    """An outcome and its value, as `Engine.run` reads them."""
    path, identity = job["path"], job["identity"]
    signal.signal(signal.SIGTERM, lambda number, frame: _stopping.append(number))
    deadline = time.monotonic() + job["seconds"]
    reasons: list[str] = []
    most_disk = _limit_files(path)
    try:
        with closing(_connect(path, identity, job)) as connection:
            connection.set_progress_handler(lambda: bool(_stopping) or time.monotonic() > deadline, 1000)
            if job["action"] == "schema":
                return "ok", _schema(connection)
            return "ok", _statement(connection, job, reasons)
    except _Refusal as refusal:
        return refusal.args[0], refusal.args[1]
    except MemoryError:
        return "error", "The statement takes too much memory."
    except (sqlite3.Error, sqlite3.Warning, OverflowError, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if reasons:
            return "denied", reasons[0]
        if code == sqlite3.SQLITE_INTERRUPT:
            return "stopped", None
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_IOERR_WRITE:
            limit = f"A statement may grow a file to {most_disk:,} bytes. Do less in one."
            return "error", f"SQLite could not write, and changed nothing. {limit}"
        if code == sqlite3.SQLITE_READONLY and job["action"] != "execute":
            return "denied", "query only reads. Use execute to change the database."
        return "busy" if code == sqlite3.SQLITE_BUSY else "error", f"SQLite: {error}"


def _limit_files(path: str) -> int:
    """Bound the database, its journal and each temporary file, with room to copy all that it holds."""
    most = _SPARE_DISK
    for file in (path, path + "-wal"):
        with suppress(OSError):
            most += 2 * os.path.getsize(file)
    ceiling = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    most = most if ceiling < 0 else min(most, ceiling)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, ceiling))
    return most


def _connect(path: str, identity: tuple[int, int], job: dict[str, Any]) -> sqlite3.Connection:
    writing = job["action"] == "execute"
    if not writing and os.path.lexists(path + "-journal"):
        # A writer that died leaves a journal, which only a connection that may write can roll back.
        with suppress(sqlite3.Error), closing(_open(path, identity, "rw", 0)) as repair:
            repair.execute("PRAGMA schema_version")
    connection = _open(path, identity, "rw" if writing else "ro", min(job["seconds"], 5))
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, min(max(job["max_bytes"], 1 << 20), 1 << 30))
    connection.execute(f"PRAGMA foreign_keys = {job['foreign_keys']:d}")
    connection.execute("PRAGMA cell_size_check = ON")
    return connection


def _open(path: str, identity: tuple[int, int], mode: str, patience: float) -> sqlite3.Connection:
    uri = f"file:{quote(os.fsencode(path))}?mode={mode}"
    connection = sqlite3.connect(uri, uri=True, timeout=patience, isolation_level=None)
    # SQLite takes only a path, and follows links. It has read no page yet, so see which file it got.
    for descriptor in range(3, 16):
        with suppress(OSError):
            found = os.fstat(descriptor)
            if (found.st_dev, found.st_ino) == identity:
                return connection
    connection.close()
    raise _Refusal("denied", "The database file was replaced after it was checked.")


def _authorizer(writing: bool, reasons: list[str], switches: list[str]) -> Callable[..., int]:
    def objection(action: int, first: str | None, second: str | None) -> str | None:
        if action in (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH):
            return "ATTACH, DETACH and VACUUM are not available: only this database can be used."
        if action in (sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_SAVEPOINT):
            return "Each call is its own transaction, so leave out BEGIN, COMMIT and SAVEPOINT."
        if action == sqlite3.SQLITE_FUNCTION:
            return f"{second}() is not available." if str(second).lower() in _REFUSED_FUNCTIONS else None
        if action == sqlite3.SQLITE_PRAGMA:
            name = str(first).lower()
            if name == "foreign_keys" and second is not None:
                switches.append(second)
                return None if writing else "query only reads. Use execute to set foreign_keys."
            harmless = name in _DESCRIBING_PRAGMAS or (name in _PLAIN_PRAGMAS and second is None)
            return None if harmless else f"PRAGMA {name} is not available here."
        # Declaring a virtual table such as json_each asks this. SQLite refuses a real update of that table.
        if writing or action in _READS or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"):
            return None
        return "query only reads. Use execute to change the database."

    def authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
        if reason := objection(action, first, second):
            reasons.append(reason)
        return sqlite3.SQLITE_DENY if reason else sqlite3.SQLITE_OK

    return authorize


def _statement(connection: sqlite3.Connection, job: dict[str, Any], reasons: list[str]) -> Any:
    writing = job["action"] == "execute"
    if writing:
        # Closing without COMMIT rolls back, so an error changes nothing.
        connection.execute("BEGIN IMMEDIATE")
    else:
        _connect_virtual_tables(connection)
    switches: list[str] = []
    connection.set_authorizer(_authorizer(writing, reasons, switches))
    with closing(connection.cursor()) as cursor:
        cursor.execute(job["sql"], job["params"])
        names = [column[0] for column in cursor.description or ()]
        table = {"names": names, "rows": _rows(cursor, names, job["max_rows"], job["most"])}
        if not writing:
            return table
        connection.set_authorizer(None)
        changed, last = connection.execute("SELECT changes(), last_insert_rowid()").fetchone()
    connection.set_progress_handler(None, 0)
    connection.execute("COMMIT")
    if switches:  # SQLite ignores this pragma inside a transaction.
        connection.execute(job["sql"]).fetchall()
    enforced = bool(connection.execute("PRAGMA foreign_keys").fetchone()[0])
    return table | {"rowcount": changed, "lastrowid": last or None, "foreign_keys": enforced}


def _connect_virtual_tables(connection: sqlite3.Connection) -> None:
    """An R-tree prepares its own writes on first use, which the authorizer would take for the query's."""
    listing = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage = 0"
    for (name,) in connection.execute(listing).fetchall():
        with suppress(sqlite3.OperationalError):
            connection.execute("SELECT 1 FROM pragma_table_info(?)", (name,)).fetchall()


def _rows(cursor: sqlite3.Cursor, names: list[str], max_rows: int, max_bytes: int) -> list[tuple[Any, ...]]:
    rows: list[tuple[Any, ...]] = []
    size, overhead = 0, sum(len(name) + _CELL_BYTES for name in names)
    for row in cursor:
        size += overhead + sum(len(value) for value in row if isinstance(value, str | bytes))
        if len(rows) == max_rows or size > max_bytes:
            raise _Refusal("over", "max_rows" if len(rows) == max_rows else "most")
        rows.append(row)
    return rows


def _schema(connection: sqlite3.Connection) -> list[dict[str, Any]]:
    listing = (
        "SELECT name, type, sql FROM sqlite_master "
        r"WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\' ORDER BY name"
    )
    tables = []
    for name, kind, sql in connection.execute(listing).fetchall():
        try:
            found = connection.execute(
                "SELECT name, type FROM pragma_table_xinfo(?) WHERE hidden != 1", (name,)
            ).fetchall()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise
            found = []  # A view of a table that is gone, or a virtual table whose module is missing.
        tables.append({"name": name, "type": kind, "columns": dict(found), "sql": sql})
    return tables
