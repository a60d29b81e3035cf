"""`audit list`, `calls`, `report` and `export`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from coderuntime.audit.calls import Call
from coderuntime.audit.display import count, moment, shown
from coderuntime.audit.export import select_records, write_csv, write_jsonl
from coderuntime.audit.sessions import Summary, summarise
from coderuntime.audit.timeline import authority, subject
from coderuntime.cli import audit_common as common
from coderuntime.cli.audit_common import (
    Decisions,
    Labels,
    Names,
    Output,
    Places,
    Since,
    Statuses,
    Target,
    Until,
)
from coderuntime.cli.audit_table import Column, print_table, screen_width
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError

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


def list_sessions(
    settings: Settings,
    log: Target = None,
    since: Since = None,
    until: Until = None,
    label: Labels = None,
    as_json: AsJson = False,
) -> None:
    """What ran, and how it ended: a row for each session, oldest first."""
    chosen, damage = common.make_filter(since, until, label), common.Damage()
    logs = filter(chosen.may_hold, common.logs_of(log, settings))
    summaries = filter(chosen.takes_session, (summarise(each, damage) for each in logs))
    if as_json:
        common.print_array(map(asdict, summaries))
    elif not print_table(_SESSION_COLUMNS, map(_session_row, summaries)):
        common.tell("No session matches.")
    damage.exit()


def calls(
    settings: Settings,
    log: Target = None,
    since: Since = None,
    until: Until = None,
    label: Labels = None,
    call: Names = None,
    resource: Places = None,
    decision: Decisions = None,
    status: Statuses = None,
    as_json: AsJson = False,
) -> None:
    """Who did what, from which line, under which rule or approver: a row for each call."""
    chosen, damage = (
        common.make_filter(since, until, label, call, resource, decision, status),
        common.Damage(),
    )
    found = chosen.select(common.logs_of(log, settings), damage)
    if as_json:
        common.print_array(each.row() for each in found)
    elif not _print_calls(found):
        common.tell("No call matches.")
    damage.exit()


def report(
    settings: Settings,
    log: Target = None,
    output: Output = None,
    since: Since = None,
    until: Until = None,
    label: Labels = None,
) -> None:
    """Write one self-contained HTML page, which leads with what needs a look."""
    from coderuntime.audit.report import render_report

    logs, chosen = common.logs_of(log, settings), common.make_filter(since, until, label)
    if output is None and os.isatty(1):
        raise ConfigError("The report is an HTML page. Give -o FILE, or redirect it.")
    wanted = [each for each in logs if not (since or until or label) or chosen.takes_session(summarise(each))]
    if not wanted:
        raise ConfigError("No session matches, so there is nothing to report.")
    page = render_report(wanted, common.key_of(settings))
    with common.writing(output, logs) as out:
        out.write(page)
    if output:
        common.tell(f"Wrote {output}.")


def export(
    settings: Settings,
    log: Target = None,
    output: Output = None,
    form: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="csv|jsonl|otel", help="By default csv for a .csv file, else jsonl."
        ),
    ] = None,
    records: Annotated[
        bool, typer.Option("--records", help="Every record, not a row a call. jsonl only.")
    ] = False,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="For otel: the collector's OTLP/HTTP traces address.")
    ] = None,
    since: Since = None,
    until: Until = None,
    label: Labels = None,
    call: Names = None,
    resource: Places = None,
    decision: Decisions = None,
    status: Statuses = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Export calls as CSV or JSON Lines, or send sessions as OpenTelemetry spans."""
    by_name = "csv" if output and output.suffix.lower() == ".csv" and not as_json else "jsonl"
    form = (form or ("otel" if endpoint else by_name)).lower()
    if form not in ("csv", "jsonl", "otel"):
        raise ConfigError(f"There is no format {form!r}. Use csv, jsonl or otel.")
    if (as_json or records) and form != "jsonl":
        raise ConfigError(f"--json and --records are for JSON Lines, not {form}.")
    if records and (call or resource or decision or status):
        raise ConfigError("--records takes only the filters --since, --until and --label.")
    if output if form == "otel" else endpoint:
        raise ConfigError("Spans go to --endpoint, and csv and jsonl to -o. Give the one that fits.")
    chosen, damage = (
        common.make_filter(since, until, label, call, resource, decision, status),
        common.Damage(),
    )
    logs = common.logs_of(log, settings)
    if form == "otel":
        from coderuntime.audit.spans import send_spans

        common.tell(f"Sent {count(send_spans(logs, chosen, endpoint, damage), 'span')}.")
    else:
        rows = select_records(logs, chosen, damage) if records else map(Call.row, chosen.select(logs, damage))
        with common.writing(output, logs) as out:
            (write_csv if form == "csv" else write_jsonl)(rows, out)
    damage.exit()


def _session_row(summary: Summary) -> list[str]:
    counts = {"refused": summary.refused, "unknown": summary.unknown}
    notes = [f"{number:,} {word}" for word, number in counts.items() if number]
    if summary.runs != 1:
        notes.append(
            count(summary.runs, "run") + f" ({summary.failed_runs:,} failed)" * bool(summary.failed_runs)
        )
    notes += [f"child of {shown(summary.parent)}"] if summary.parent else []
    notes += [common.label_text(summary.labels)] if summary.labels else []
    started = moment(summary.started)[:16]
    plain = summary.outcome in ("", "ok", "error") or summary.outcome.startswith("agent ")
    outcome = shown(summary.outcome if plain else f"error: {summary.outcome}", 40)
    facts = [summary.state, outcome, f"{summary.calls:,}"]
    return [shown(summary.session), started, *facts, ", ".join(notes)]


def _print_calls(found: Iterable[Call]) -> int:
    if screen_width() is not None:
        return print_table(_CALL_COLUMNS, _under_headings(found))
    rows = ([shown(each.start.log.stem), *_call_row(each), common.label_text(each.labels)] for each in found)
    return print_table((Column("SESSION"), *_CALL_COLUMNS, Column("LABELS")), rows)


def _under_headings(found: Iterable[Call]) -> Iterator[Sequence[str] | str]:
    """On a terminal the date, session and labels head their calls, which leaves room for the rest."""
    last: tuple[Path, str] | None = None
    for call in found:
        when, *rest = _call_row(call)
        if last != (last := (call.start.log, when[:10])):
            session = shown(call.start.log.stem)
            yield f"{when[:10]}  session {session}  {common.label_text(call.labels)}".rstrip()
        yield [when[11:], *rest]


def _call_row(call: Call) -> list[str]:
    start = call.start
    place = f"{start.integer('run') or '-'}:{start.integer('line') or '-'}"
    return [
        moment(start.text("ts")),
        place,
        shown(call.name, 80),
        subject(call) + " (staged)" * any(file.get("staged") for file in call.files),
        shown(call.status, 20),
        authority(call),
    ]
