"""`audit replay`: run a session again from its log, or put its calls to another policy."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from coderuntime.audit.display import count, dump, shown
from coderuntime.audit.redecide import Ruling, redecide
from coderuntime.audit.sessions import summarise
from coderuntime.cli import audit_common as common
from coderuntime.cli.audit_common import Labels, Since, Target, Until
from coderuntime.cli.audit_table import Column, print_table
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings
from coderuntime.core.errors import CodeRuntimeError, ConfigError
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
    since: Since = None,
    until: Until = None,
    label: Labels = None,
    as_json: AsJson = False,
) -> None:
    """Rerun sessions from the log alone, with no handler called, and confirm the same calls and results."""
    logs, chosen = common.logs_of(log, settings), common.make_filter(since, until, label)
    if since or until or label:
        logs = [each for each in logs if chosen.takes_session(summarise(each))]
    if not logs:
        raise ConfigError("No session matches, so there is nothing to replay.")
    if policy:
        merged = Policy()
        for path in policy:
            merged |= Policy.load(path)
        _compare(logs, merged, as_json)
        return
    isolation = isolation or settings.get("isolation") or "kernel"
    if isolation not in ("kernel", "process"):
        raise ConfigError(f"--isolation is kernel or process, not {isolation!r}.")
    results = [_rerun(each, common.key_of(settings), isolation, imports or []) for each in logs]
    failed = sum(each["status"] != "ok" for each in results)
    if as_json:
        common.print_array(results)
    else:
        print_table(
            _REPLAY_COLUMNS, ([shown(str("" if v is None else v)) for v in r.values()] for r in results)
        )
        same = "The same calls and results, with no handler called."
        common.say(
            f"\nFAILED: {failed:,} of {count(len(results), 'session')}." if failed else f"\nOK. {same}"
        )
    if failed:
        raise typer.Exit(1)


def _rerun(log: Path, key: bytes | None, isolation: Any, imports: list[str]) -> dict[str, Any]:
    from coderuntime.audit.replay import replay as rerun
    from coderuntime.core.journal.folder import LogFile

    try:
        done = rerun(LogFile(log), key=key, isolation=isolation, imports=imports)
    except CodeRuntimeError as error:
        return {"session": log.stem, "runs": None, "calls": None, "status": "failed", "detail": str(error)}
    detail = f"only calls were compared in {count(done.partial, 'unfinished run')}" if done.partial else ""
    return {"session": log.stem, "runs": done.runs, "calls": done.calls, "status": "ok", "detail": detail}


def _compare(logs: list[Path], policy: Policy, as_json: bool) -> None:
    damage, tally = common.Damage(), Counter[str]()

    def changes() -> Iterator[Ruling]:
        for change in redecide(logs, policy, damage):
            tally["calls"] += change.during is None
            if change.now != change.was:
                tally[change.now] += 1
                yield change

    if as_json:
        print('{"changes": ', end="")
        common.print_array(map(asdict, changes()), "")
        calls = tally.pop("calls", 0)
        print(", " + dump({"calls": calls, "changed": tally.total()})[1:])
    else:
        print(end="\n" * bool(print_table(_CHANGE_COLUMNS, _rows(changes()))))
        total = count(tally.pop("calls", 0), "call")
        words = {"allow": "allowed", "ask": "asked about", "deny": "denied", "unknown": "can't be decided"}
        kinds = ", ".join(f"{number:,} {words[now]}" for now, number in tally.items())
        common.say(
            f"{count(tally.total(), 'change')} in {total}: {kinds}." if tally else f"No change in {total}."
        )
        if tally:
            common.say("These are the recorded calls. After a change, a snippet might have made others.")
    damage.exit(failed=bool(tally))


def _rows(changes: Iterable[Ruling]) -> Iterator[Sequence[str] | str]:
    session = None
    for change in changes:
        if session != (session := change.session):
            yield f"session {shown(session)}"
        place, resources = (
            f"{change.run or '-'}:{change.line or '-'}",
            shown(", ".join(change.resources), 200),
        )
        yield [place, shown(change.name, 80), resources, change.was, change.now, shown(change.why, 300)]
