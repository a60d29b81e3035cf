"""`audit verify`, `seal` and `prune`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from coderuntime.audit import prune as pruning
from coderuntime.audit.display import count, dump, moment, shown
from coderuntime.audit.filters import parse_time
from coderuntime.audit.seal import Seal, take_seal, verify_folder
from coderuntime.audit.verify import Verdict, verify_log
from coderuntime.cli import audit_common as common
from coderuntime.cli.audit_common import Labels, Output, Target
from coderuntime.cli.audit_table import Column, print_table
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings
from coderuntime.core.errors import AuditError, ConfigError

_VERDICT_COLUMNS = (
    Column("SESSION"),
    Column("RECORDS", right=True),
    Column("STATUS", toned=True),
    Column("DETAIL", least=50, folds=True),
)
_PRUNE_COLUMNS = (
    Column("SESSION"),
    Column("LAST ACTIVE (UTC)"),
    Column("ACTION", toned=True),
    Column("WHY", least=30, folds=True),
)
_MOST_LISTED_INTACT = 20


def verify(
    settings: Settings,
    log: Target = None,
    seal: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with what `audit seal` printed earlier.")
    ] = None,
    accept_pruned: Annotated[
        bool, typer.Option("--accept-pruned", help="Pass sealed logs whose prune record is unsigned.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Was anything altered or removed? Names the first bad line of each log.

    A bare chain shows edits. A rewritten chain takes --key-file, and a cut tail or a deleted log --seal.
    """
    key, sealed = common.key_of(settings), Seal.load(seal) if seal else None
    verdicts = _verdicts(log, settings, key, sealed, accept_pruned)
    if not verdicts:
        raise AuditError(f"There is no log in {log or settings.audit}, so nothing was verified.")
    failed = sum(not verdict.ok for verdict in verdicts)
    limits = list(_limits(verdicts, key is not None, sealed is not None))
    if as_json:
        print(dump({"ok": not failed, "logs": list(map(asdict, verdicts)), "limits": limits}))
    else:
        brief = len(verdicts) > _MOST_LISTED_INTACT
        listed = [each for each in verdicts if not (brief and each.status == "intact")]
        print_table(_VERDICT_COLUMNS, map(_verdict_row, sorted(listed, key=lambda each: not each.ok)))
        tally = ", ".join(
            f"{n:,} {status}" for status, n in Counter(v.status for v in verdicts).most_common()
        )
        outcome = f"FAILED: {failed:,} of {count(len(verdicts), 'log')}" if failed else "OK"
        print(end="\n" * bool(listed))
        for line in (f"{outcome} ({tally}).", *limits):
            common.say(line)
    if failed:
        raise typer.Exit(1)


def seal(settings: Settings, log: Target = None, output: Output = None, as_json: AsJson = False) -> None:
    """Print the head of every log. Keep it where the logs' host can't write, for `verify --seal`."""
    logs, folder, damage = common.logs_of(log, settings), common.folder_of(log, settings), common.Damage()
    if folder is not None and (folder / pruning.PRUNE_LOG).exists():
        logs.append(folder / pruning.PRUNE_LOG)

    def warn(verdict: Verdict) -> None:
        damage(
            AuditError(f"{verdict.session} does not verify, and is sealed only in part: {_detail(verdict)}.")
        )

    taken = take_seal(logs, common.key_of(settings), warn)
    with common.writing(output, logs) as out:
        out.write(taken.to_json() if as_json else taken.to_text())
    damage.exit()


def prune(
    settings: Settings,
    log: Target = None,
    before: Annotated[
        str | None,
        typer.Option(
            "--older-than", "--before", metavar="TIME", help="Last written before this: 90d, or a date."
        ),
    ] = None,
    label: Labels = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove logs by age or label, and record that. Live and paused sessions stay."""
    outcomes = list(
        pruning.prune(
            common.logs_of(log, settings),
            before=None if before is None else parse_time(before),
            labels=common.labels_from(label),
            key=common.key_of(settings),
            dry_run=dry_run,
        )
    )
    tally = Counter(each.action for each in outcomes)
    if as_json:
        common.print_array(map(asdict, outcomes))
    else:
        rows = (
            [shown(each.session), moment(each.last_active), each.action, shown(each.detail)]
            for each in outcomes
        )
        print_table(_PRUNE_COLUMNS, rows)
        summary = ", ".join(f"{action} {number:,}" for action, number in tally.items()) or "no log matches"
        recorded = f" Each removal is recorded in {pruning.PRUNE_LOG}." * bool(tally["removed"])
        common.tell(f"{summary.capitalize()}.{recorded}")
    if tally["failed"]:
        raise typer.Exit(1)


def _verdicts(
    target: str | None, settings: Settings, key: bytes | None, sealed: Seal | None, accept_pruned: bool
) -> list[Verdict]:
    try:
        logs = common.logs_of(target, settings)
    except ConfigError:
        # What is gone is the very thing that a seal is for.
        name = Path(target or "").name.removesuffix(".jsonl") + ".jsonl"
        if sealed is None or target is None or name not in sealed.logs:
            raise
        folder = Path(target).parent if "/" in target else settings.audit
        alone = Seal(sealed.taken, {name: sealed.logs[name]})
        return list(verify_folder(folder, [], key, alone, accept_pruned=accept_pruned))
    if (whole := common.folder_of(target, settings)) is not None:
        return list(verify_folder(whole, logs, key, sealed, accept_pruned=accept_pruned))
    head = sealed.logs.get(logs[0].name) if sealed else None
    if sealed and head is None:
        raise ConfigError(f"The seal has no entry for {logs[0].name}. Is it newer than the seal, or renamed?")
    return [verify_log(logs[0], key, head)]


def _limits(verdicts: list[Verdict], keyed: bool, sealed: bool) -> Iterable[str]:
    """What this verification could not have seen."""
    if not keyed and not sealed:
        yield (
            "A bare chain shows edits, but not a changed last line, a wholesale rewrite, a cut tail or a "
            "deleted log. A key (--key-file) shows the first two, and a seal kept elsewhere (--seal) all."
        )
    elif not sealed:
        yield "A key does not show a cut tail or a deleted log. A seal kept elsewhere does (--seal)."
    else:
        newer = sum(not verdict.sealed for verdict in verdicts if verdict.session != pruning.PRUNE_LOG)
        since = "A seal covers what had been written when it was taken"
        yield since + (f", and has no entry for {count(newer, 'log')} here." if newer else ".")
    if not keyed and (unchecked := sum(verdict.keyed for verdict in verdicts)):
        yield f"The MACs in {count(unchecked, 'log')} were not checked. Give --key-file."


def _verdict_row(verdict: Verdict) -> list[str]:
    return [
        shown(verdict.session),
        f"{verdict.head.records:,}" * verdict.ok,
        verdict.status,
        _detail(verdict),
    ]


def _detail(verdict: Verdict) -> str:
    return shown(f"line {verdict.line}: {verdict.detail}" if verdict.line else verdict.detail)
