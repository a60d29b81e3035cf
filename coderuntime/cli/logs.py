"""Naming one log on the command line."""

from pathlib import Path
from typing import Annotated

import typer

from coderuntime.audit.reader import find_logs
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError

Log = Annotated[str, typer.Argument(metavar="LOG", help="The session's log, or its id.")]


def one_log(target: str, settings: Settings) -> Path:
    found = find_logs(target, settings.audit)
    if len(found) != 1:
        raise ConfigError(f"{target} holds {len(found)} logs. Name one of them, or give a session's id.")
    return found[0].absolute()
