"""`audit report` and `audit export`: logs for a browser, a spreadsheet or a collector."""

import os
from pathlib import Path
from typing import Annotated

import typer

from coderuntime.audit.calls import CallView
from coderuntime.audit.display import count
from coderuntime.audit.export import select_records, write_csv, write_jsonl
from coderuntime.audit.filters import Filter
from coderuntime.cli.audit.findings import Queries, own_findings
from coderuntime.cli.audit.options import Output, Target, writing
from coderuntime.cli.audit.printing import (
    Damage,
    tell,
)
from coderuntime.cli.logs import check_key, logs_to_view
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.chain import read_key


def report(
    settings: Settings, chosen: Filter, log: Target = None, output: Output = None, sql: Queries = None
) -> None:
    """Write one self-contained HTML page, which leads with what needs a look."""
    from coderuntime.audit.report import report_of

    _, logs, whole = logs_to_view(log, settings)
    if output is None and os.isatty(1):
        raise ConfigError("The report is an HTML page. Give -o FILE, or redirect it.")
    if not (wanted := chosen.sessions(logs)):
        raise ConfigError("No session matches, so there is nothing to report.")
    page = report_of(wanted, read_key(settings.audit_key_file), own_findings(sql), whole=whole)
    with writing(output, logs) as out:
        out.write(page)
    if output:
        tell(f"Wrote {output}.")


def export(
    settings: Settings,
    chosen: Filter,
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
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep exporting as the logs grow. jsonl only.")
    ] = False,
    cursor: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Go on where the last export with this file stopped.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Export calls as CSV or JSON Lines, or send sessions as OpenTelemetry spans."""
    by_name = "csv" if output and output.suffix.lower() == ".csv" and not as_json else "jsonl"
    form = (form or ("otel" if endpoint else by_name)).lower()
    if form not in ("csv", "jsonl", "otel"):
        raise ConfigError(f"There is no format {form!r}. Use csv, jsonl or otel.")
    if (as_json or records) and form != "jsonl":
        raise ConfigError(f"--json and --records are for JSON Lines, not {form}.")
    if (follow or cursor) and form != "jsonl":
        raise ConfigError(f"--follow and --cursor are for JSON Lines, not {form}.")
    if records and chosen.picks_calls:
        raise ConfigError("--records takes only the filters --since, --until and --label.")
    if output if form == "otel" else endpoint:
        raise ConfigError("Spans go to --endpoint, and csv and jsonl to -o. Give the one that fits.")
    found = logs_to_view(log, settings, need_values=chosen.needs_values)
    if follow or cursor:
        from coderuntime.cli.audit.follow import export_new

        key = read_key(settings.audit_key_file)
        return export_new(found, chosen, key, cursor, output, records=records, follow=follow)
    check_key(logs := found.logs, settings, damage := Damage())
    if form == "otel":
        from coderuntime.audit.spans import send_spans

        tell(f"Sent {count(send_spans(logs, chosen, endpoint, damage), 'span')}.")
    else:
        rows = (
            select_records(logs, chosen, damage)
            if records
            else map(CallView.row, chosen.select(logs, damage))
        )
        with writing(output, logs) as out:
            (write_csv if form == "csv" else write_jsonl)(rows, out)
    damage.exit()
