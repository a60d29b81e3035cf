"""`audit trace` and `audit sql`: the questions that a finding leads to."""

from typing import Annotated, Any

import typer

from coderuntime.audit import trace as tracing
from coderuntime.audit.display import count, dump, literal, shown
from coderuntime.audit.filters import Filter
from coderuntime.audit.findings import review
from coderuntime.cli.audit.options import Target
from coderuntime.cli.audit.printing import (
    Column,
    paint,
    print_array,
    print_table,
    print_wrapped,
    screen_width,
    tell,
    wrap,
)
from coderuntime.cli.logs import Log, logs_to_view, one_log
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings
from coderuntime.core.journal.chain import read_key

_METHOD = (
    "This matches by content. It can't see what the code did with a value, so equal text may be chance, "
    "and data that was changed in another way is missed."
)


def trace(
    settings: Settings,
    log: Log,
    call: Annotated[int, typer.Argument(metavar="CALL", help="The call's number, as a finding gives it.")],
    as_json: AsJson = False,
) -> None:
    """Where the data in a call's arguments came from, across sessions. It matches by content."""
    logs_to_view(log, settings, need_values=True)
    found = tracing.trace(one_log(log, settings), call)
    if as_json:
        head = {**found.place._asdict(), "what": found.what, "method": _METHOD}
        origins = [each.row() for each in found.origins]
        print(dump({**head, "origins": origins, "unmatched": found.unmatched, "gaps": found.gaps}))
        return
    print(paint(f"{found.place}: {found.what}", "bold"))
    for origin in found.origins:
        _print_origin(origin, 1)
    for name in found.unmatched:
        print(f"  {name} ← nothing earlier matches")
    print()
    for text in (*found.gaps, _METHOD):
        print_wrapped(text)


def _print_origin(origin: tracing.Origin, depth: int) -> None:
    text = f"{origin.argument} ← {origin.place}: {origin.what} ({origin.match})".lstrip()
    indent, screen = "  " * min(depth, 10), screen_width()
    for at, line in enumerate(wrap(text, screen and screen - len(indent) - 4)):
        print(indent + "    " * bool(at) + line)
    for earlier in origin.origins:
        _print_origin(earlier, depth + 1)


def sql(
    settings: Settings,
    chosen: Filter,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT, in DuckDB's SQL.")],
    log: Target = None,
    as_json: AsJson = False,
) -> None:
    """Query the tables sessions, runs, calls, approvals and findings. Needs the extra `review`."""
    from coderuntime.audit.tables import Tables

    _, logs, whole = logs_to_view(log, settings)
    done = review(wanted := chosen.sessions(logs), read_key(settings.audit_key_file), whole=whole)
    names, rows = Tables(wanted, done.findings).select(query)
    if as_json:
        print_array(dict(zip(names, row, strict=True)) for row in rows)
    else:
        columns = [Column(shown(name, 60), least=12) for name in names]
        tell(f"{count(print_table(columns, ([*map(_cell, row)] for row in rows)), 'row')}.")
    for gap in done.gaps:
        tell(gap)
    if not all(verdict.ok for verdict in done.verdicts.values()):
        raise typer.Exit(1)


def _cell(value: Any) -> str:
    return "" if value is None else shown(value) if type(value) is str else literal(value)
