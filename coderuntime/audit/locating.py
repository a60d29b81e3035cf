"""Find the logs that a person names, and those that a log leads to."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.folder import FolderStore, LogFile
from coderuntime.core.journal.reader import Record, read
from coderuntime.core.journal.store import SESSION_ID, Store, StoredLog


class Selection(NamedTuple):
    """`whole` says that the store itself was named, and not one session in it."""

    store: Store
    logs: Sequence[StoredLog]
    whole: bool = False


def find_logs(target: str | None, folder: Path) -> Selection:
    """The logs that `target` names: a file, a folder, or a session in `folder` by its id or the id's start.

    None means all of `folder`. A folder's logs come oldest first.
    """
    given = Path(folder if target is None else target)
    try:
        # A session's values are in a folder of its name, which stands for the session.
        if target is not None and (owner := log_of(FolderStore(given.parent), given.name)):
            return Selection(owner.store, [owner])
        if given.is_dir():
            return Selection(FolderStore(given), sorted(FolderStore(given).logs(), key=_start_order), True)
        if given.exists():
            return Selection(FolderStore(given.parent), [LogFile(given)])
        if target is None or not SESSION_ID.fullmatch(given.stem) or given.name != target:
            raise ConfigError(f"There is no log or audit folder at {given}.")
        logs = [log for log in FolderStore(folder).logs() if name_of(log).startswith(target)]
    except OSError as error:
        raise ConfigError(f"Can't read {error.filename or given}: {error.strerror}.") from None
    logs = [log for log in logs if log.session == target] or logs
    if not logs:
        raise ConfigError(f"{target} is no file or folder, and no session in {folder}. Try --audit DIR.")
    if len(logs) > 1:
        raise ConfigError(f"{len(logs)} sessions in {folder} start with {target}. Give more of the id.")
    return Selection(FolderStore(folder), logs)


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


def name_of(log: StoredLog) -> str:
    """The last part of where it is, by which a seal lists it."""
    return os.path.basename(str(log))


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
