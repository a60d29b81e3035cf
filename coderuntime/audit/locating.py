"""Find the logs that a person names, and those that a log leads to."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.journal.folder import FolderStore
from coderuntime.core.journal.reader import Record, read
from coderuntime.core.journal.store import SESSION_ID, Store, StoredLog
from coderuntime.stores.opening import log_at, open_store
from coderuntime.stores.url import DatabaseUrl, is_url


class Selection(NamedTuple):
    """`whole` says that the store itself was named, and not one session in it."""

    store: Store
    logs: Sequence[StoredLog]
    whole: bool = False


def find_logs(target: str | None, usual: Store) -> Selection:
    """The logs that `target` names: a file, a folder, a URL, or a session in `usual` by its id or its start.

    None means all of `usual`. A store's logs come oldest first.
    """
    try:
        if target is None:
            return _all_of(usual)
        if is_url(target):
            return _at_url(DatabaseUrl.parse(target), usual.secret)
        given = Path(target)
        beside = FolderStore(given.parent, usual.secret)
        # A session's values are in a folder of its name, which stands for the session.
        if owner := log_of(beside, given.name):
            return Selection(beside, [owner])
        if given.exists() and not given.is_dir():
            return Selection(beside, [log_at(given, usual.secret)])
        if given.exists() or not SESSION_ID.fullmatch(given.stem) or given.name != target:
            return _all_of(FolderStore(given, usual.secret))
        if exact := log_of(usual, target):
            return Selection(usual, [exact])
        logs = [log for log in usual.logs() if log.name.startswith(target)]
    except OSError as error:
        raise ConfigError(f"Can't read {error.filename or target or usual}: {error.strerror}.") from None
    if not logs:
        raise ConfigError(f"{target} is no file or folder, and no session in {usual}. Try --audit DIR.")
    if len(logs) > 1:
        raise ConfigError(f"{len(logs)} sessions in {usual} start with {target}. Give more of the id.")
    return Selection(usual, logs)


def _all_of(store: Store) -> Selection:
    if isinstance(store.where, Path) and not store.where.is_dir():
        if store.where.exists():
            return find_logs(str(store.where), store)
        raise ConfigError(f"There is no log or audit folder at {store}.")
    return Selection(store, sorted(store.logs(), key=_start_order), True)


def _at_url(url: DatabaseUrl, secret: Secret | None) -> Selection:
    if not url.entry:
        return _all_of(open_store(url, secret))
    if not exists(log := log_at(url, secret)):
        raise ConfigError(f"There is no log at {log}.")
    return Selection(log.store, [log])


def own_logs(store: Store) -> list[StoredLog]:
    """Those that are no session's: of what was pruned, and of the findings that were handled."""
    return [store.prune_log(), store.review_log()]


def log_of(store: Store, session: str | None) -> StoredLog | None:
    """That session's log if there is one. The id may be any text."""
    log = store.log(session) if session and SESSION_ID.fullmatch(session) else None
    return log if log and exists(log) else None


def exists(log: StoredLog) -> bool:
    try:
        next(log.lines(), None)
    except OSError as error:
        return not isinstance(error, (FileNotFoundError, NotADirectoryError))
    return True


def is_session_log(log: StoredLog) -> bool:
    """Whether it has the name that a runtime would give it."""
    return bool(SESSION_ID.fullmatch(log.session)) and log == log.store.log(log.session)


def start_of(log: StoredLog) -> Record | None:
    first = next(read(log, ignore), None)
    return first if first and first.event == "session.start" else None


def ignore(error: AuditError) -> None:
    """For a view that learns of the same damage in another way."""


def _start_order(log: StoredLog) -> tuple[bytes, str]:
    try:
        return next(log.lines(), b"").partition(b'"ts":"')[2][:27], log.session
    except OSError:
        return b"", log.session
