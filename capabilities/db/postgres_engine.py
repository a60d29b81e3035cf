"""The part of `caps.db` that talks to PostgreSQL, in a child process (see `offload`).

libpq holds each row, error and notice whole, and one can have a gigabyte. Only a process can bound that.
"""

import json
import math
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from typing import Any

import psycopg
from psycopg import postgres
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg.types import TypeInfo
from psycopg.types.array import register_array
from psycopg.types.json import Jsonb

Job = dict[str, Any]
Connection = psycopg.Connection[Any]

# The cursor takes a snapshot, after which READ WRITE is refused. Its hold rules out PREPARE TRANSACTION.
_BEGIN = """
    BEGIN {mode}; SET LOCAL statement_timeout = {ms}; {more}
    SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; SET LOCAL bytea_output = hex;
    SET LOCAL extra_float_digits = 3; DECLARE coderuntime CURSOR WITH HOLD FOR SELECT
"""
_TERMINATE = (
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = %s AND usename = session_user"
)
_ARRAYS = """
    SELECT e.oid, e.typarray, e.typdelim, e.typbasetype FROM pg_catalog.pg_type e WHERE e.typarray IN ({})
"""
_TRANSACTION_COMMANDS = ("BEGIN", "START TRANSACTION", "COMMIT", "ROLLBACK", "SAVEPOINT")
_AS_DATA = (
    "bool int2 int4 int8 oid float4 float8 numeric bytea date time timetz timestamp timestamptz interval"
)
_DATA_TYPES = {postgres.types[name].oid for name in (*_AS_DATA.split(), "json", "jsonb")}
_INT2, _INT4, _BYTEA, _TEXT = (postgres.types[name].oid for name in ("int2", "int4", "bytea", "text"))
_RETRYABLE = ("40001", "40P01", "55P03")  # Serialization, deadlock, lock.
_CELL_BYTES = 8  # What a value costs at the least, so that many small ones count too.
_MESSAGE_CHARS = 2000
_POLL_SECONDS, _TIDY_SECONDS = 0.05, 2

_stopping: list[int] = []
_kept: list[tuple[Any, Connection]] = []


class _Refusal(Exception):
    """Carries (outcome, value) for the host."""


def handle(job: Job) -> tuple[str, Any]:
    """An outcome and its value, as `Engine.run` reads them."""
    signal.signal(signal.SIGTERM, lambda number, frame: _stopping.append(number))
    try:
        connection = _begun(job)
    except _Refusal as refusal:
        return refusal.args[0], refusal.args[1]
    except psycopg.Error as error:
        return "busy", f"PostgreSQL: {' '.join(str(error).split())[:_MESSAGE_CHARS]}"
    try:
        return "ok", _statement(connection, job)
    except _Refusal as refusal:
        return refusal.args[0], refusal.args[1]
    except psycopg.Error as error:
        return _failure(error, job)
    finally:
        _release(connection, job)


def _begun(job: Job) -> Connection:
    """A connection in a new transaction. It never serves a second session, as no reset undoes everything."""
    begin = _BEGIN.format(
        mode="READ WRITE" if job["action"] == "execute" else "READ ONLY",
        ms=min(max(math.ceil(job["seconds"] * 1000), 1), 2**31 - 1),
        more="SET LOCAL search_path = pg_catalog, pg_temp;" if job["action"] == "check" else "",
    )
    if _kept:
        owner, connection = _kept.pop()
        if owner == (job["session"], job["login"]):
            with suppress(psycopg.Error, _Refusal):  # The server may have closed it since.
                _command(connection, begin, _TIDY_SECONDS)
                return connection
        connection.close()
    connection = _connect(job)
    try:
        _command(connection, begin, job["login"][2])
    except BaseException:
        connection.close()
        raise
    return connection


def _connect(job: Job) -> Connection:
    conninfo, secrets, patience = job["login"]
    for name in [name for name in os.environ if name.startswith("PG")]:
        del os.environ[name]
    os.environ.update(job["environment"])
    os.chdir(job["folder"])
    usual = {"connect_timeout": math.ceil(patience), "fallback_application_name": "coderuntime-db"}
    given: dict[str, Any] = usual | conninfo_to_dict(conninfo) | secrets | {"client_encoding": "utf8"}
    return psycopg.connect(autocommit=True, **given)


def _statement(connection: Connection, job: Job) -> dict[str, Any]:
    until = time.monotonic() + job["seconds"] + _POLL_SECONDS
    dumping = Transformer(connection)
    values = dumping.dump_sequence([*map(_bindable, job["params"])], [PyFormat.TEXT] * len(job["params"]))
    # As in SQL's own literals, or 200 * 200 would overflow.
    types = [_INT4 if each == _INT2 else each for each in dumping.types or ()]
    if _stopping:
        raise _Refusal("stopped", None)
    # In this protocol the server takes only one statement, even without parameters.
    connection.pgconn.send_query_params(job["sql"].encode(), values, types)
    connection.pgconn.set_single_row_mode()
    with _memory_for(job["most"]):
        last, rows = _rows(_results(connection, until), job)
    command = (last.command_status or b"").decode()
    if command in _TRANSACTION_COMMANDS:
        raise _Refusal(
            "denied", "Each call is its own transaction, so leave out BEGIN, COMMIT and SAVEPOINT."
        )
    loaders = _loaders(connection, [last.ftype(at) for at in range(last.nfields)], until)
    for at, row in enumerate(rows):
        rows[at] = [None if cell is None else load(cell) for load, cell in zip(loaders, row, strict=True)]
    table = {"names": _names(last), "rows": rows, "rowcount": last.command_tuples or 0, "command": command}
    if job["action"] == "execute":
        _commit(connection, until)
    elif connection.pgconn.server_version < 160000:
        _require_read_only(connection)
    return table


def _require_read_only(connection: Connection) -> None:
    """An older server lets a statement reset the mode. Its writes are undone, so it must not seem to work."""
    if _command(connection, "SHOW transaction_read_only", _TIDY_SECONDS).get_value(0, 0) != b"on":
        raise _Refusal(
            "error",
            "query only reads, and the statement switched READ ONLY off. It was rolled back, which does not "
            "undo a change to a sequence. Use execute to change the database.",
        )


def _bindable(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        raise ValueError("PostgreSQL can't take a set as a parameter. Give a list, as in id = ANY(?).")
    if isinstance(value, list | tuple):
        return Jsonb(value, _json) if any(isinstance(each, dict) for each in value) else list(value)
    return Jsonb(value, _json) if isinstance(value, dict) else value


def _json(value: Any) -> str:
    try:
        return json.dumps(value)
    except TypeError as error:
        raise ValueError(f"A dict in params is sent as JSON. {error}: make it text or a number.") from None


def _commit(connection: Connection, until: float) -> None:
    if _stopping:
        raise _Refusal("stopped", None)
    try:
        _command(connection, "COMMIT", max(until - time.monotonic(), _TIDY_SECONDS))
    except (psycopg.Error, _Refusal) as error:
        if isinstance(error, psycopg.Error) and error.diag.severity_nonlocalized == "ERROR":
            raise  # The server has said no, as for a deferred constraint.
        raise _Refusal("unknown", "The server did not say whether it committed the statement.") from None


def _command(connection: Connection, sql: str, seconds: float) -> PGresult:
    connection.pgconn.send_query(sql.encode())
    return [*_results(connection, time.monotonic() + seconds)][-1]


def _results(connection: Connection, until: float) -> Iterator[PGresult]:
    """Each as it arrives. A statement can catch the server's timeout, so the time is kept here too."""
    link, error = connection.pgconn, None
    try:
        while True:
            unsent = link.flush()
            if _stopping or time.monotonic() > until:
                raise _Refusal("stopped", None)
            if link.is_busy():
                select.select([link.socket], [link.socket] * unsent, [], _POLL_SECONDS)
                link.consume_input()
            elif (result := link.get_result()) is None:
                break
            elif result.status == ExecStatus.FATAL_ERROR:
                error = error or psycopg.errors.error_from_result(result)
            elif result.status in (ExecStatus.COPY_IN, ExecStatus.COPY_OUT, ExecStatus.COPY_BOTH):
                raise _Refusal("error", "COPY is not available here. Use SELECT or INSERT.")
            else:
                yield result
    except psycopg.Error as lost:
        error = error or lost
    if error:
        raise error


def _rows(results: Iterator[PGresult], job: Job) -> tuple[PGresult, list[list[Any]]]:
    """The closing result, and the rows as the server's text."""
    rows: list[list[Any]] = []
    size, overhead = 0, 0
    shares: list[int] = []
    try:
        for result in results:
            if result.status != ExecStatus.SINGLE_TUPLE:
                continue
            if not rows:
                overhead = sum(len(name) + _CELL_BYTES for name in _names(result))
                shares = [2 if result.ftype(at) == _BYTEA else 1 for at in range(result.nfields)]
            row = [result.get_value(0, at) for at in range(len(shares))]
            size += overhead + sum(
                len(cell) // share for cell, share in zip(row, shares, strict=True) if cell
            )
            if len(rows) == job["max_rows"] or size > job["most"]:
                raise _Refusal("over", "max_rows" if len(rows) == job["max_rows"] else "most")
            rows.append(row)
    except MemoryError:
        raise _Refusal("over", "most") from None
    except psycopg.Error as error:
        if not error.sqlstate and "memory" in str(error):  # libpq's own, which has no code.
            raise _Refusal("over", "most") from None
        raise
    return result, rows


@contextmanager
def _memory_for(most: int) -> Iterator[None]:
    """libpq makes room for a row once it has read its length, so one far too long fails before it arrives."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        with open("/proc/self/statm") as pages:
            used = int(pages.read().split()[0]) * resource.getpagesize()
        # A value is hexadecimal at worst, in a buffer that doubles, and is then copied twice.
        resource.setrlimit(resource.RLIMIT_AS, (min(used + 8 * most + (32 << 20), before[0]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _names(result: PGresult) -> list[str]:
    return [(result.fname(at) or b"").decode(errors="replace") for at in range(result.nfields)]


def _loaders(connection: Connection, columns: list[int], until: float) -> list[Callable[[bytes], Any]]:
    """Types that have no form in Python's own data stay text, and so do the items of their arrays."""
    adapting, arrays = connection.cursor(), set()
    items = [(each.oid, each.array_oid, each.delimiter) for each in postgres.types]
    if unknown := {oid for oid in columns if not postgres.types.get(oid)}:
        found = _command(connection, _ARRAYS.format(",".join(map(str, unknown))), until - time.monotonic())
        for row in range(found.ntuples):
            item, array, delimiter, base = ((found.get_value(row, at) or b"").decode() for at in range(4))
            items.append((int(base) or int(item), int(array), delimiter))
    for oid, array_oid, separator in items:
        if array_oid in columns:
            arrays.add(array_oid)
            register_array(
                TypeInfo("item", oid if oid in _DATA_TYPES else _TEXT, array_oid, delimiter=separator),
                adapting,
            )
    loading = Transformer(adapting)

    def loader(oid: int) -> Callable[[bytes], Any]:
        load = loading.get_loader(oid if oid in _DATA_TYPES or oid in arrays else _TEXT, Format.TEXT).load

        def or_text(cell: bytes) -> Any:
            try:
                return _with_offsets(load(cell))
            except (psycopg.DataError, ValueError, OverflowError, RecursionError):  # The date 'infinity'.
                return cell.decode(errors="replace")

        return or_text

    return [*map(loader, columns)]


def _with_offsets(value: Any) -> Any:
    if type(value) is list:
        return [*map(_with_offsets, value)]
    if type(value) is datetime and (offset := value.utcoffset()) is not None:
        return value.replace(tzinfo=timezone(offset))
    return value


def _failure(error: psycopg.Error, job: Job) -> tuple[str, Any]:
    said = error.diag
    parts = said.message_primary or str(error), said.message_detail, said.message_hint
    message = f"PostgreSQL: {'. '.join(part.strip().rstrip('.') for part in parts if part)}"[:_MESSAGE_CHARS]
    if error.sqlstate == "57014" and "timeout" in message:
        return "stopped", None
    if error.sqlstate == "25006" and job["action"] != "execute":
        return "denied", "query only reads. Use execute to change the database."
    if error.sqlstate == "42501":
        return "denied", message
    if "multiple commands" in message:
        return "error", "A call runs one statement. Make a call for each."
    lost = isinstance(error, psycopg.OperationalError) and not error.sqlstate
    return "busy" if lost or error.sqlstate in _RETRYABLE else "error", message


def _release(connection: Connection, job: Job) -> None:
    """Leave nothing running, open, locked or set. What was not committed is rolled back."""
    if connection.pgconn.transaction_status == TransactionStatus.ACTIVE:
        with suppress(psycopg.Error):
            connection.cancel_safe(timeout=_TIDY_SECONDS)
        # A statement can catch a cancel, and the server may not notice that we have gone.
        with suppress(psycopg.Error), _connect(job) as other:
            other.execute(_TERMINATE, [connection.pgconn.backend_pid])
    elif job["session"] is not None:
        with suppress(psycopg.Error, _Refusal):
            if connection.pgconn.transaction_status != TransactionStatus.IDLE:
                _command(connection, "ROLLBACK", _TIDY_SECONDS)
            _command(connection, "DISCARD ALL", _TIDY_SECONDS)
            _kept.append(((job["session"], job["login"]), connection))
            return
    connection.close()
