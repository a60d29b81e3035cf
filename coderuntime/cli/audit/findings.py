"""`audit findings` and `audit handle`: what needs a look, and what has had one."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from coderuntime.audit.display import count, shown
from coderuntime.audit.filters import Filter
from coderuntime.audit.findings import Finding, review
from coderuntime.audit.findings.marks import write_marks
from coderuntime.audit.findings.survey import OwnFindings, Review
from coderuntime.cli.audit.options import Target
from coderuntime.cli.audit.printing import Damage, paint, print_array, print_wrapped, screen_width, tell, wrap
from coderuntime.cli.logs import check_key, logs_of, logs_to_view
from coderuntime.cli.options import AsJson
from coderuntime.cli.terminal import user_name
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.chain import read_key
from coderuntime.core.journal.store import StoredLog

Queries = Annotated[
    list[Path] | None,
    typer.Option(
        "--sql", metavar="FILE", help="Add a finding for each row of this query, or folder of them."
    ),
]
_TONES = {"high": "bad", "medium": "warn", "low": "dim"}
_USUAL, _MOST_SESSIONS, _MOST_CALLS = 20, 4, 6
_INDENT = " " * 8


def findings(
    settings: Settings,
    chosen: Filter,
    log: Target = None,
    sql: Queries = None,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Show only the first N, or all with 0.")
    ] = None,
    handled: Annotated[bool, typer.Option("--handled", help="Show the handled ones instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """What needs a look across all sessions, the gravest first."""
    done, logs, damage = reviewed(log, settings, chosen, sql)
    found = [each for each in done.findings if each.handled == handled]
    grave = sum(each.severity == "high" for each in found)
    listed = found[: limit or None] if as_json or limit is not None else found[: max(_USUAL, grave)]
    if as_json:
        print_array(each.row() for each in listed)
    else:
        for finding in listed:
            _print(finding)
        print_wrapped(_tally(done, len(logs), len(found) - len(listed)))
    finish(done, damage)


def handle(
    settings: Settings,
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="As `audit findings` gives them.")],
    by: Annotated[str, typer.Option(metavar="NAME", help="Who has looked into it.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="What came of that. It is stored in clear.")],
    sql: Queries = None,
    reopen: Annotated[bool, typer.Option("--reopen", help="Take an earlier mark back.")] = False,
) -> None:
    """Mark findings as handled. One comes back if it grows."""
    (store, logs, _), key = logs_to_view(None, settings), read_key(settings.audit_key_file)
    done = review(logs, key, own_findings(sql))
    if key is None and any(verdict.keyed for verdict in done.verdicts.values()):
        raise ConfigError("These logs are keyed. Give --key-file, so that the mark is signed too.")
    known = {each.id: each for each in done.findings}
    for missing in (each for each in ids if each not in known):
        raise ConfigError(
            f"There is no finding {shown(missing, 40)} in {store}. Give the --audit, --sql and --secret-file "
            "with which it was listed. Nothing was marked."
        )
    marked = [known[each] for each in dict.fromkeys(ids)]
    write_marks(store, marked, by, reason, key, user_name(), not reopen)
    for finding in marked:
        print_wrapped(f"{'Reopened' if reopen else 'Handled'} {finding.id}: {finding.sentence}")
        print_wrapped(_places(finding))


def reviewed(
    target: str | None, settings: Settings, chosen: Filter, sql: list[Path] | None = None
) -> tuple[Review, list[StoredLog], Damage]:
    """The review of the chosen logs, and those. Its gaps name the logs that a missing secret keeps shut."""
    _, logs, whole = (logs_to_view if settings.store().secret else logs_of)(target, settings)
    wanted, damage = chosen.sessions(logs), Damage()
    done = review(wanted, read_key(settings.audit_key_file), own_findings(sql), whole=whole)
    check_key((each for each in logs if each not in done.verdicts), settings, damage)
    return done, wanted, damage


def finish(done: Review, damage: Damage) -> None:
    for gap in done.gaps:
        tell(gap)
    damage.exit(not all(verdict.ok for verdict in done.verdicts.values()))


def own_findings(files: list[Path] | None) -> OwnFindings | None:
    if not files:
        return None
    from coderuntime.audit import tables

    return partial(tables.own_findings, files)


def _print(finding: Finding) -> None:
    severity = paint(finding.severity.upper().ljust(len(_INDENT)), _TONES[finding.severity])
    print(f"{severity}{paint(finding.title, 'bold')}  {paint(finding.id, 'dim')}")
    width = (screen := screen_width()) and screen - len(_INDENT)
    lesser = [*finding.evidence, _places(finding)]
    for text, tone in (
        (finding.sentence, None),
        *((each, "dim") for each in lesser),
        (finding.standing, "warn"),
    ):
        for line in wrap(text, width) if text else ():
            print(_INDENT + paint(line, tone))
    print()


def _places(finding: Finding) -> str:
    calls: dict[str, dict[str, None]] = {}
    for place in finding.places:
        calls.setdefault(place.session, {}).update({str(place.call): None} if place.call else {})
    named = []
    for session, numbers in list(calls.items())[:_MOST_SESSIONS]:
        some = ", ".join(list(numbers)[:_MOST_CALLS]) + ", …" * (len(numbers) > _MOST_CALLS)
        named.append(shown(session, 200) + f" (call{'s' * (len(numbers) > 1)} {some})" * bool(numbers))
    more = len(calls) - len(named)
    return "In " + ", ".join(named) + f" and {count(more, 'more session')}" * bool(more) + "."


def _tally(done: Review, sessions: int, unlisted: int) -> str:
    text = f"{count(len(done.open), 'open finding')} in {count(sessions, 'session')}"
    text += f" ({done.tally})." if done.open else "."
    if handled := len(done.findings) - len(done.open):
        text += f" {handled:,} handled (--handled)."
    return text + f" {unlisted:,} not shown (--limit 0)." * bool(unlisted)
