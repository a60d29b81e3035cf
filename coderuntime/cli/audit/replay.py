"""`audit replay`: run a session again from its log, or put its calls to another policy."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from coderuntime.audit.display import count, dump, shown
from coderuntime.audit.filters import Filter
from coderuntime.audit.redecide import Ruling, redecide
from coderuntime.cli.audit.options import Target
from coderuntime.cli.audit.printing import Column, Damage, print_array, print_table, print_wrapped
from coderuntime.cli.logs import check_key, logs_of, logs_to_view
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings
from coderuntime.core.errors import CodeRuntimeError, ConfigError
from coderuntime.core.journal.chain import read_key
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.policy import Policy

_REPLAY_COLUMNS = (
    Column("SESSION"),
    Column("RUNS", right=True),
    Column("CALLS", right=True),
    Column("STATUS", toned=True),
    Column("DETAIL", least=50, folds=True),
)
_CHANGE_COLUMNS = (
    Column("RUN:LINE"),
    Column("CALL", least=16),
    Column("RESOURCE", least=24),
    Column("WAS", toned=True),
    Column("NOW", toned=True),
    Column("WHY", least=40, folds=True),
)


def replay(
    settings: Settings,
    chosen: Filter,
    log: Target = None,
    policy: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Run no code: list the calls that this policy would decide otherwise."
        ),
    ] = None,
    isolation: Annotated[
        str | None, typer.Option(metavar="kernel|process", help="process does not hold hostile code.")
    ] = None,
    imports: Annotated[
        list[str] | None, typer.Option("--import", metavar="MODULE", help="Let the log load this module.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Rerun sessions from the log alone, with no handler called, and confirm the same calls and results."""
    # A rerun names each log that its secret does not fit.
    found = logs_to_view(log, settings, need_values=True) if policy else logs_of(log, settings)
    if not (logs := chosen.sessions(found.logs)):
        raise ConfigError("No session matches, so there is nothing to replay.")
    if policy:
        merged = Policy()
        for path in policy:
            merged |= Policy.load(path)
        check_key(found.logs, settings, damage := Damage())
        _compare(logs, merged, damage, as_json)
        return
    isolation = isolation or settings.get("isolation") or "kernel"
    if isolation not in ("kernel", "process"):
        raise ConfigError(f"--isolation is kernel or process, not {isolation!r}.")
    results = [_rerun(each, read_key(settings.audit_key_file), isolation, imports or []) for each in logs]
    failed = sum(each["status"] != "ok" for each in results)
    if as_json:
        print_array(results)
    else:
        print_table(
            _REPLAY_COLUMNS, ([shown(str("" if v is None else v)) for v in r.values()] for r in results)
        )
        same = "The same calls and results, with no handler called."
        print_wrapped(
            f"\nFAILED: {failed:,} of {count(len(results), 'session')}." if failed else f"\nOK. {same}"
        )
    if failed:
        raise typer.Exit(1)


def _rerun(log: StoredLog, key: bytes | None, isolation: Any, imports: list[str]) -> dict[str, Any]:
    from coderuntime.audit.replay import replay as rerun

    try:
        done = rerun(log, key=key, isolation=isolation, imports=imports)
    except CodeRuntimeError as error:
        return {"session": log.session, "runs": None, "calls": None, "status": "failed", "detail": str(error)}
    detail = f"only calls were compared in {count(done.partial, 'unfinished run')}" if done.partial else ""
    return {"session": log.session, "runs": done.runs, "calls": done.calls, "status": "ok", "detail": detail}


def _compare(logs: list[StoredLog], policy: Policy, damage: Damage, as_json: bool) -> None:
    tally = Counter[str]()

    def changes() -> Iterator[Ruling]:
        for change in redecide(logs, policy, damage):
            tally["calls"] += change.during is None
            if change.now != change.was:
                tally[change.now] += 1
                yield change

    if as_json:
        print('{"changes": ', end="")
        print_array(map(asdict, changes()), "")
        calls = tally.pop("calls", 0)
        print(", " + dump({"calls": calls, "changed": tally.total()})[1:])
    else:
        print(end="\n" * bool(print_table(_CHANGE_COLUMNS, _rows(changes()))))
        total = count(tally.pop("calls", 0), "call")
        words = {"allow": "allowed", "ask": "asked about", "deny": "denied", "unknown": "can't be decided"}
        kinds = ", ".join(f"{number:,} {words[now]}" for now, number in tally.items())
        print_wrapped(
            f"{count(tally.total(), 'change')} in {total}: {kinds}." if tally else f"No change in {total}."
        )
        if tally:
            print_wrapped("These are the recorded calls. After a change, a snippet might have made others.")
    damage.exit(failed=bool(tally))


def _rows(changes: Iterable[Ruling]) -> Iterator[Sequence[str] | str]:
    session = None
    for change in changes:
        if session != (session := change.session):
            yield f"session {shown(session)}"
        place = f"{change.run or '-'}:{change.line or '-'}"
        resources = shown(", ".join(dict.fromkeys(change.resources)), 200)
        yield [place, shown(change.name, 80), resources, change.was, change.now, shown(change.why, 300)]
