"""`audit prune`."""

from collections import Counter
from dataclasses import asdict
from typing import Annotated, Any

import typer

from coderuntime.audit import prune as pruning
from coderuntime.audit.display import moment, shown
from coderuntime.audit.filters import parse_time
from coderuntime.cli.audit.options import Labels, Target, labels_from
from coderuntime.cli.audit.printing import Column, print_array, print_table, tell
from coderuntime.cli.logs import logs_of
from coderuntime.cli.options import AsJson
from coderuntime.cli.terminal import user_name
from coderuntime.config import Settings
from coderuntime.core.journal.chain import read_key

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
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove logs by age or label, and record that. Live and paused sessions stay."""
    store, logs, _ = logs_of(log, settings)
    rule: dict[str, Any] = {
        "before": None if before is None else parse_time(before),
        "labels": labels_from(label),
    }
    key = read_key(settings.audit_key_file)
    outcomes = list(pruning.prune(store, logs, **rule, key=key, user=user_name(), dry_run=dry_run))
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
