"""The logs as tables in a DuckDB database that lives in memory, and can reach nothing else."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from coderuntime.audit import display
from coderuntime.audit.calls import CallView, walk
from coderuntime.audit.display import as_dict, shown, small_field
from coderuntime.audit.findings import Finding, Place
from coderuntime.audit.findings.sends import Outgoing, is_send
from coderuntime.audit.findings.splitting import seconds
from coderuntime.audit.locating import ignore
from coderuntime.audit.masking import mask_json
from coderuntime.audit.sessions import run_outcome, summarise
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.text import read_text

try:
    import duckdb
except ImportError:
    raise ConfigError("SQL over the logs needs DuckDB: pip install 'coderuntime[review]'") from None

TABLES = {
    "sessions": "session text, started timestamp, ended timestamp, state text, outcome text, labels json, "
    "parent text, runs bigint, failed_runs bigint, calls bigint, refused bigint, unknown bigint, "
    "cpu_ms double, wall_ms double, peak_memory_mb double",
    "runs": "session text, run bigint, log_line bigint, started timestamp, ended timestamp, code text, "
    "outcome text, error text, stdout text, cpu_ms double, wall_ms double",
    "calls": "session text, call bigint, run bigint, log_line bigint, ts timestamp, labels json, "
    "line bigint, name text, resource text, resources text[], recipient text, effect text, decision text, "
    "rule text, approved boolean, approver text, status text, reason text, error text, duration_ms double, "
    "args json, result json, files json",
    "approvals": "session text, call bigint, id text, log_line bigint, name text, resources text[], "
    "args json, rule text, asked timestamp, answered timestamp, seconds double, approved boolean, "
    "approver text, reason text, channel text",
    "findings": "session text, id text, rank bigint, kind text, severity text, score bigint, title text, "
    "text text, resource text, recipient text, approver text, times bigint, calls bigint[], evidence text[], "
    "handled boolean, handled_by text, handled_reason text",
}
_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",  # Or what does not fit in memory would be written to disk in clear.
    "enable_external_access": False,
    "lock_configuration": True,
}
_BATCH_CHARS, _TEXT_CHARS, _OWN_SCORE = 4 << 20, 100_000, 50

Row = dict[str, Any]


class Tables:
    """Values are masked as in every view. They reach DuckDB as parameters, and never as SQL."""

    def __init__(self, logs: Iterable[StoredLog], findings: Iterable[Finding]) -> None:
        self._database = duckdb.connect(":memory:")
        for name, value in _SETTINGS.items():
            self._database.execute(f"SET {name} = ?", [value])
        self._batches: dict[str, list[str]] = {name: [] for name in TABLES}
        for name, columns in TABLES.items():
            self._database.execute(f"CREATE TABLE {name} ({columns})")
        self._load(row for log in logs for row in _rows_of(log))
        self._load(_rows_of_findings(findings))

    def select(self, query: str) -> tuple[list[str], Iterator[list[Any]]]:
        """The names of the columns, and each row as JSON data."""
        try:
            statements = self._database.extract_statements(query)
            if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
                raise ConfigError("Give one SELECT statement. The tables can only be read.")
            relation = self._database.sql(query)
            names = _distinct(relation.columns)
            as_json = relation.project(", ".join(f"to_json(#{at})" for at in range(1, len(names) + 1)))
            rows = as_json.fetchall()
        except (duckdb.Error, UnicodeError, TypeError) as error:
            problem = shown(" ".join(str(error).partition("\nLINE ")[0].split()), 600)
            raise ConfigError(f"The query failed. {problem} The tables are {', '.join(TABLES)}.") from None
        return names, ([cell and json.loads(cell, parse_constant=str) for cell in row] for row in rows)

    def findings(self, name: str, query: str) -> Iterator[Finding]:
        """A finding for each row. Only `session` is needed, and other columns become its evidence."""
        names, rows = self.select(query)
        if "session" not in (names := [each.lower() for each in names]):
            raise ConfigError("A query for findings needs a column named session.")
        found = [dict(zip(names, row, strict=True)) for row in rows]
        calls = {(row[0], row[1]): row[2:] for row in self.select(_PLACES)[1]}
        for row in found:
            yield _own_finding(name, row, calls)

    def _load(self, rows: Iterable[tuple[str, Row]]) -> None:
        size = 0
        for table, row in rows:
            text = json.dumps(mask_json(row), ensure_ascii=False)
            self._batches[table].append(text.encode(errors="replace").decode())
            if (size := size + len(text)) > _BATCH_CHARS:
                size = self._flush()
        self._flush()

    def _flush(self) -> int:
        for table, batch in self._batches.items():
            shape = json.dumps([dict(column.split() for column in TABLES[table].split(", "))])
            statement = (
                f"INSERT INTO {table} SELECT each.* FROM (SELECT unnest(from_json(?, '{shape}')) AS each)"
            )
            self._database.execute(statement, [f"[{','.join(batch)}]"])
            batch.clear()
        return 0


_PLACES = """
    SELECT session, call, strftime(ts, '%Y-%m-%dT%H:%M:%S.%fZ'), log_line FROM calls
    UNION ALL SELECT session, NULL, strftime(started, '%Y-%m-%dT%H:%M:%S.%fZ'), 0 FROM sessions
"""


def own_findings(files: Sequence[Path], logs: Sequence[StoredLog], found: list[Finding]) -> Iterator[Finding]:
    """Those of a reviewer's queries. A folder stands for the .sql files in it."""
    queries = {}
    for given in files:
        if not (paths := sorted(given.glob("*.sql")) if given.is_dir() else [given]):
            raise ConfigError(f"There is no .sql file in {given}.")
        for path in paths:
            queries[path] = read_text(path)
    tables = Tables(logs, found)
    for path, query in queries.items():
        try:
            yield from tables.findings(path.stem, query)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None


def _own_finding(name: str, row: Row, calls: dict[tuple[Any, Any], list[Any]]) -> Finding:
    sessions, call, score = row.pop("session"), row.pop("call", None), row.pop("score", None)
    places = []
    for session in sessions if type(sessions) is list and sessions else [sessions]:
        if type(session) is not str or (session, None) not in calls:
            raise ConfigError(
                f"Its column session has {display.literal(session, 80)}, which is no session here."
            )
        number = call if type(call) is int and (session, call) in calls else None
        ts, line = calls[session, number]
        places.append(Place(ts or "", session, line, number))
    if score is not None and not (type(score) in (int, float) and 0 <= score <= 100):
        raise ConfigError(f"Its column score has {display.literal(score, 80)}. Give a number from 0 to 100.")
    title, text, resource, recipient, approver = (
        "" if (cell := row.pop(key, None)) is None else str(cell)
        for key in ("title", "text", "resource", "recipient", "approver")
    )
    title = shown(title or name.replace("_", " ").replace("-", " ").capitalize(), 100)
    evidence = [shown(", ".join(f"{key} {display.literal(cell, 100)}" for key, cell in row.items()), 500)]
    text = shown(text, 500) or f"The query {shown(name, 100)} found it."
    score = _OWN_SCORE if score is None else round(score)
    kind = f"sql:{shown(name, 100)}"
    return Finding(
        kind, score, title, text, places, resource, recipient, approver, title, evidence * bool(row)
    )


def _distinct(names: list[str]) -> list[str]:
    return [f"{name}_{at}" if name in names[:at] else name for at, name in enumerate(names)]


def _rows_of(log: StoredLog) -> Iterator[tuple[str, Row]]:
    session = log.session
    yield "sessions", asdict(summarise(log))
    runs: dict[int | None, Row] = {}
    approvals: dict[str, Row] = {}
    for item in walk(log, ignore):
        if isinstance(item, CallView):
            yield "calls", _call_row(item) | {"session": session}
            continue
        ts, run = item.text("ts"), item.integer("run")
        if item.event == "run.start":
            runs[run] = {"run": run, "log_line": item.line, "started": ts, "code": _text(item, "code")}
        elif item.event == "run.end" and run in runs:
            error = display.as_text(as_dict(display.field(item, "error")).get("message"))
            ended = {
                "ended": ts,
                "outcome": run_outcome(item),
                "error": error,
                "stdout": _text(item, "stdout"),
            }
            times = {name: item.number(name) for name in ("cpu_ms", "wall_ms")}
            yield "runs", {"session": session, **runs.pop(run), **ended, **times}
        elif item.event == "approval.request":
            row = {
                name: small_field(item, name) for name in ("id", "call", "name", "resources", "args", "rule")
            }
            approvals[item.text("id")] = {**row, "log_line": item.line, "asked": ts}
        elif item.event == "approval.decision" and (asked := approvals.get(item.text("id"))):
            asked |= {name: small_field(item, name) for name in ("approved", "reason", "channel")}
            asked |= {"answered": ts, "approver": item.text("by") or None}
            asked["seconds"] = round(seconds(ts) - seconds(asked["asked"]), 6)
    yield from (("runs", {"session": session, **row}) for row in runs.values())
    yield from (("approvals", {"session": session, **row}) for row in approvals.values())


def _call_row(call: CallView) -> Row:
    row = call.row()
    return row | {
        "log_line": call.start.line,
        "resource": next(iter(row["resources"]), None),
        "recipient": Outgoing(call).recipient if is_send(call) else None,
        "approver": row["by"],
        "args": display.field(call.start, "args"),
        "result": small_field(call.end, "result") if call.end else None,
    }


def _text(record: Record, name: str) -> str | None:
    text = display.as_text(display.field(record, name))
    return text and text[:_TEXT_CHARS]


def _rows_of_findings(findings: Iterable[Finding]) -> Iterator[tuple[str, Row]]:
    for rank, finding in enumerate(findings, 1):
        row, calls = finding.row() | {"rank": rank, "sessions": None}, dict[str, list[int]]()
        if mark := finding.mark:
            row |= {"handled_by": mark.by, "handled_reason": mark.reason}
        for place in finding.places:
            calls.setdefault(place.session, []).extend(filter(None, [place.call]))
        yield from (("findings", row | {"session": name, "calls": each}) for name, each in calls.items())
