"""Naming logs on the command line."""

from typing import Annotated

import typer

from coderuntime.audit.locating import Selection, find_logs
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.store import Store, StoredLog
from coderuntime.stores.opening import log_at, open_store

Log = Annotated[str, typer.Argument(metavar="LOG", help="The session's log, or its id.")]


def logs_of(target: str | None, settings: Settings) -> Selection:
    return find_logs(target and settings.with_password(target), settings.store())


def log_named(target: str, settings: Settings) -> StoredLog:
    """By its path or URL. It need not exist."""
    return log_at(settings.with_password(target), settings.store().secret)


def store_named(target: str, settings: Settings) -> Store:
    return open_store(settings.with_password(target), settings.store().secret)


def one_log(target: str, settings: Settings) -> StoredLog:
    if len(logs := (found := logs_of(target, settings)).logs) != 1:
        raise ConfigError(f"{found.store} holds {len(logs)} logs. Name one of them, or give a session's id.")
    return logs[0]


def in_store_of(log: StoredLog, settings: Settings) -> Settings:
    return settings.with_flags([(("audit",), log.store.where)])
