"""`audit erase`."""

from dataclasses import asdict
from typing import Annotated

import typer

from coderuntime.audit import erase as erasing
from coderuntime.audit.display import count, shown
from coderuntime.audit.locating import exists, own_logs
from coderuntime.audit.needles import Needles
from coderuntime.cli.audit.options import DryRun, SignKey, Target, author_from
from coderuntime.cli.audit.printing import Column, print_array, print_table, tell
from coderuntime.cli.logs import logs_of
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings

_COLUMNS = (Column("SESSION"), Column("ACTION", toned=True), Column("WHAT", least=40, folds=True))


def erase(
    settings: Settings,
    containing: Annotated[
        list[str], typer.Option(metavar="TEXT", help="A name, an address or an id. It can be repeated.")
    ],
    log: Target = None,
    sign_key: SignKey = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove each value that holds a text from encrypted logs, and record that. Lists what has to stay."""
    from coderuntime.service.erasing import erase_tasks

    needles, author = Needles(containing), author_from(settings, sign_key)
    store, logs, whole = logs_of(log, settings)
    searched = [*logs, *filter(exists, own_logs(store)), *store.logs(retired=True)] if whole else logs
    outcomes = list(erasing.erase(searched, needles, author, dry_run=dry_run))
    only = None if whole else {each.session for each in logs}
    outcomes += erase_tasks(store, needles, only=only, dry_run=dry_run)
    kept = sum(each.action == "kept" for each in outcomes)
    if as_json:
        print_array(map(asdict, outcomes))
    else:
        print_table(_COLUMNS, ([shown(each.session), each.action, shown(each.detail)] for each in outcomes))
        sessions = count(len({each.session for each in outcomes if each.action != "kept"}), "session")
        done = f"{'Would erase' if dry_run else 'Erased'} from {sessions}."
        rest = f" The text is still in {count(kept, 'place')}, or may be." * bool(kept)
        tell(done + rest if outcomes else f"The text was not found in {count(len(logs), 'log')}.")
    if kept:
        raise typer.Exit(1)
