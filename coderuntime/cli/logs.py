"""Naming logs on the command line."""

import os
from pathlib import Path
from typing import Annotated

import typer

from coderuntime.audit.locating import Selection, find_logs
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.store import StoredLog

Log = Annotated[str, typer.Argument(metavar="LOG", help="The session's log, or its id.")]


def logs_of(target: str | None, settings: Settings) -> Selection:
    # Working out the default folder imports the runtime, which a path makes needless.
    return find_logs(target, Path() if target and os.path.exists(target) else settings.audit)


def one_log(target: str, settings: Settings) -> StoredLog:
    if len(found := logs_of(target, settings).logs) != 1:
        raise ConfigError(f"{target} holds {len(found)} logs. Name one of them, or give a session's id.")
    return found[0]


def in_store_of(log: StoredLog, settings: Settings) -> Settings:
    return settings.with_flags([(("audit",), str(log.store))])
