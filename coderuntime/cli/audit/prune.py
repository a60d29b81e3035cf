"""`audit prune`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from coderuntime.audit import prune as pruning
from coderuntime.audit.cursor import Cursor
from coderuntime.audit.display import moment, shown
from coderuntime.audit.filters import parse_time
from coderuntime.cli.audit.options import DryRun, Labels, SignKey, Target, author_from, labels_from
from coderuntime.cli.audit.printing import Column, print_array, print_table, tell
from coderuntime.cli.logs import logs_of
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.store import Store

_PRUNE_COLUMNS = (
    Column("SESSION"),
    Column("LAST ACTIVE (UTC)"),
    Column("ACTION", toned=True),
    Column("WHY", least=30, folds=True),
)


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
    cursor: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Spare what this export has yet to send.")
    ] = None,
    sign_key: SignKey = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove logs by age or label, and record that. Live and paused sessions stay."""
    store, logs, _ = logs_of(log, settings)
    rule: dict[str, Any] = {
        "before": None if before is None else parse_time(before),
        "labels": labels_from(label),
    }
    by, cursors = author_from(settings, sign_key), [_cursor(path, store) for path in cursor or ()]
    outcomes = list(
        pruning.prune(
            store, logs, **rule, key=by.key, user=by.user, signer=by.signer, cursors=cursors, dry_run=dry_run
        )
    )
    tally = Counter(each.action for each in outcomes)
    if as_json:
        print_array(map(asdict, outcomes))
    else:
        rows = (
            [shown(each.session), moment(each.last_active), each.action, shown(each.detail)]
            for each in outcomes
        )
        print_table(_PRUNE_COLUMNS, rows)
        summary = ", ".join(f"{action} {number:,}" for action, number in tally.items()) or "no log matches"
        recorded = f" Each removal is recorded in {store.prune_log().name}." * bool(tally["removed"])
        tell(f"{summary.capitalize()}.{recorded}")
    if tally["failed"]:
        raise typer.Exit(1)


def _cursor(path: Path, store: Store) -> Cursor:
    if (cursor := Cursor.load(path, store)) is None:
        raise ConfigError(f"There is no cursor at {path}. `coderuntime audit export --cursor` writes one.")
    return cursor
