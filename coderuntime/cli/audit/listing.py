"""`audit list` and `audit calls`: a row for each session, or for each call."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from coderuntime.audit.calls import CallView
from coderuntime.audit.display import count, moment, shown
from coderuntime.audit.filters import Filter
from coderuntime.audit.sessions import SessionSummary, summarise
from coderuntime.audit.timeline import authority, marks, subject
from coderuntime.cli.audit.options import Target
from coderuntime.cli.audit.printing import (
    Column,
    Damage,
    label_text,
    print_array,
    print_table,
    screen_width,
    tell,
)
from coderuntime.cli.logs import check_key, logs_to_view
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings
from coderuntime.core.journal.store import StoredLog

_SESSION_COLUMNS = (
    Column("SESSION"),
    Column("STARTED (UTC)"),
    Column("STATE", toned=True),
    Column("OUTCOME", least=19, toned=True),
    Column("CALLS", folds=True, right=True),
    Column("NOTES", least=30, folds=True),
)
_CALL_COLUMNS = (
    Column("TIME (UTC)"),
    Column("RUN:LINE"),
    Column("CALL", least=16),
    Column("RESOURCE", least=24),
    Column("STATUS", toned=True),
    Column("RULE OR APPROVER", least=30, folds=True),
)


def list_sessions(settings: Settings, chosen: Filter, log: Target = None, as_json: AsJson = False) -> None:
    """What ran, and how it ended: a row for each session, oldest first."""
    logs, damage = logs_to_view(log, settings).logs, Damage()
    check_key(logs, settings, damage)
    summaries = filter(
        chosen.takes_session, (summarise(each, damage) for each in logs if chosen.may_hold(each))
    )
    if as_json:
        print_array(map(asdict, summaries))
    elif not print_table(_SESSION_COLUMNS, map(_session_row, summaries)):
        tell("No session matches.")
    damage.exit()


def calls(settings: Settings, chosen: Filter, log: Target = None, as_json: AsJson = False) -> None:
    """Who did what, from which line, under which rule or approver: a row for each call."""
    logs, damage = logs_to_view(log, settings, need_values=chosen.needs_values).logs, Damage()
    check_key(logs, settings, damage)
    found = chosen.select(logs, damage)
    if as_json:
        print_array(each.row() for each in found)
    elif not _print_calls(found):
        tell("No call matches.")
    damage.exit()


def _session_row(summary: SessionSummary) -> list[str]:
    counts = {"refused": summary.refused, "unknown": summary.unknown}
    notes = [f"{number:,} {word}" for word, number in counts.items() if number]
    if summary.runs != 1:
        notes.append(
            count(summary.runs, "run") + f" ({summary.failed_runs:,} failed)" * bool(summary.failed_runs)
        )
    notes += [f"child of {shown(summary.parent)}"] if summary.parent else []
    notes += [label_text(summary.labels)] if summary.labels else []
    started = moment(summary.started)[:16]
    plain = summary.outcome in ("", "ok", "error") or summary.outcome.startswith("agent ")
    outcome = shown(summary.outcome if plain else f"error: {summary.outcome}", 40)
    facts = [summary.state, outcome, f"{summary.calls:,}"]
    return [shown(summary.session), started, *facts, ", ".join(notes)]


def _print_calls(found: Iterable[CallView]) -> int:
    if screen_width() is not None:
        return print_table(_CALL_COLUMNS, _under_headings(found))
    rows = ([shown(each.start.log.session), *_call_row(each), label_text(each.labels)] for each in found)
    return print_table((Column("SESSION"), *_CALL_COLUMNS, Column("LABELS")), rows)


def _under_headings(found: Iterable[CallView]) -> Iterator[Sequence[str] | str]:
    """On a terminal the date, session and labels head their calls, which leaves room for the rest."""
    last: tuple[StoredLog, str] | None = None
    for call in found:
        when, *rest = _call_row(call)
        if last != (last := (call.start.log, when[:10])):
            session = shown(call.start.log.session)
            yield f"{when[:10]}  session {session}  {label_text(call.labels)}".rstrip()
        yield [when[11:], *rest]


def _call_row(call: CallView) -> list[str]:
    start = call.start
    place = f"{start.integer('run') or '-'}:{start.integer('line') or '-'}"
    staged = ["staged"] * any(file.get("staged") for file in call.files)
    return [
        moment(start.text("ts")),
        place,
        shown(call.name, 80),
        subject(call) + marks(call, *staged),
        shown(call.status, 20),
        authority(call),
    ]
