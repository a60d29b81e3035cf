"""`audit copy`."""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from coderuntime.audit.copying import copy_logs
from coderuntime.audit.display import shown
from coderuntime.cli.audit.printing import Column, Damage, print_array, print_table, tell
from coderuntime.cli.logs import check_key, logs_of, store_named
from coderuntime.cli.options import AsJson
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.stores.opening import open_store

_COLUMNS = (Column("SESSION"), Column("ACTION", toned=True), Column("WHY", least=30, folds=True))


def copy(
    settings: Settings,
    source: Annotated[str, typer.Argument(metavar="FROM", help="A folder, a database's URL, or one log.")],
    target: Annotated[str, typer.Argument(metavar="TO", help="A folder, or a database's URL.")],
    as_json: AsJson = False,
) -> None:
    """Copy logs to another store, where they verify and resume. A second copy adds what is new."""
    (store, logs, whole), other = logs_of(source, settings), store_named(target, settings)
    if other == open_store(store.where):
        raise ConfigError(f"The logs are in {store} already. Give another place to copy them to.")
    check_key(logs, settings, damage := Damage())  # One that fails is evidence, so it is copied all the same.
    outcomes = list(copy_logs(store, logs, other, whole=whole))
    tally = Counter(each.action for each in outcomes)
    if as_json:
        print_array(map(asdict, outcomes))
    else:
        odd = (each for each in outcomes if each.detail)
        print_table(_COLUMNS, ([shown(each.session), each.action, shown(each.detail)] for each in odd))
        summary = ", ".join(f"{action} {number:,}" for action, number in tally.items()) or "there is no log"
        tell(f"{summary.capitalize()}.")
    damage.exit(failed=bool(tally["failed"]))
