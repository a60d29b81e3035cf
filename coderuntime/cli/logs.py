"""Naming logs on the command line."""

from collections.abc import Iterable
from typing import Annotated

import typer

from coderuntime.audit.display import count
from coderuntime.audit.locating import Selection, find_logs, start_of
from coderuntime.audit.verify import verify_log
from coderuntime.cli.terminal import say
from coderuntime.config import Settings
from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.chain import read_key
from coderuntime.core.journal.cipher import WrongSecret
from coderuntime.core.journal.reader import OnDamage
from coderuntime.core.journal.store import Store, StoredLog
from coderuntime.stores.opening import log_at, open_store
from coderuntime.text import visible

Log = Annotated[str, typer.Argument(metavar="LOG", help="The session's log, or its id.")]


def logs_of(target: str | None, settings: Settings) -> Selection:
    return find_logs(target and settings.with_password(target), settings.store())


def logs_to_view(target: str | None, settings: Settings, *, need_values: bool = False) -> Selection:
    """A view goes on without the secret, and says so. One that would mislead must `need_values`.

    A wrong secret is an error, unless it fits some of the logs, as after a change of secret.
    """
    found = logs_of(target, settings)
    locked, opened = [], False
    for start in filter(None, map(start_of, found.logs)):
        try:
            opened |= start.cipher() is not None
        except WrongSecret as error:
            locked.append(error)
    if locked and (need_values or (found.store.secret and not opened)):
        raise locked[0]
    if locked:
        more = f" The same goes for {count(len(locked) - 1, 'more log')}." * (len(locked) > 1)
        say(f"coderuntime: {visible(str(locked[0]))}{more} Without it, views and findings are incomplete.")
    return found


def check_key(logs: Iterable[StoredLog], settings: Settings, on_damage: OnDamage | None = None) -> None:
    """Verify the logs if a key is given. Filters come after this, since a forger can change a label too."""
    key = read_key(settings.audit_key_file)
    for log in logs if key else ():
        if not (verdict := verify_log(log, key)).ok:
            error = AuditError(f"{log} does not verify, so don't rely on it: {verdict.finding}.")
            if on_damage is None:
                raise error
            on_damage(error)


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
