"""`audit trace` and `audit sql`: the questions that a finding leads to."""

from typing import Annotated, Any

import typer

from coderuntime.audit import trace as tracing
from coderuntime.audit.display import count, dump, literal, shown
from coderuntime.audit.filters import Filter
from coderuntime.cli.audit.findings import finish, reviewed
from coderuntime.cli.audit.options import Target
from coderuntime.cli.audit.printing import (
    Column,
    Damage,
    paint,
    print_array,
    print_table,
    print_wrapped,
    screen_width,
    tell,
    wrap,
)
from coderuntime.cli.logs import Log, check_key, logs_to_view, one_log
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings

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
    named, damage = one_log(log, settings), Damage()
    check_key({named, *named.store.logs()}, settings, damage)
    found = tracing.trace(named, call)
    if as_json:
        head = {**found.place._asdict(), "what": found.what, "method": _METHOD}
        origins = [each.row() for each in found.origins]
        print(dump({**head, "origins": origins, "unmatched": found.unmatched, "gaps": found.gaps}))
    else:
        _print_trace(found)
    damage.exit()


def _print_trace(found: tracing.Trace) -> None:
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

    done, logs, damage = reviewed(log, settings, chosen)
    names, rows = Tables(logs, done.findings).select(query)
    if as_json:
        print_array(dict(zip(names, row, strict=True)) for row in rows)
    else:
        columns = [Column(shown(name, 60), least=12) for name in names]
        tell(f"{count(print_table(columns, ([*map(_cell, row)] for row in rows)), 'row')}.")
    finish(done, damage)


def _cell(value: Any) -> str:
    return "" if value is None else shown(value) if type(value) is str else literal(value)
