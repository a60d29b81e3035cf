"""From what a user gives as `audit=`, or as a log, to the store or the log."""

import os
from pathlib import Path
from typing import cast

from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.journal.folder import FolderStore, LogFile, default_audit_dir
from coderuntime.core.journal.store import Store, StoredLog
from coderuntime.stores.url import DatabaseUrl, is_url

Where = str | os.PathLike[str]


def open_store(where: Where, secret: Secret | None = None) -> Store:
    """A folder, or a database by its URL. Nothing is made or connected to yet."""
    if not is_url(where):
        return FolderStore(Path(where).expanduser().absolute(), secret)
    from coderuntime.stores.postgres import PostgresStore

    if (url := DatabaseUrl.parse(where)).entry:
        raise ConfigError(f"{url.of(url.entry)} names one log. For the database, give {url}.")
    return PostgresStore(url, secret)


def log_at(where: Where | StoredLog, secret: Secret | None = None) -> StoredLog:
    """The log that `session.log` gave, or that a path or URL names."""
    if not isinstance(where, (str, os.PathLike)):
        return where
    if not is_url(where):
        return LogFile(Path(where), secret)
    if not (url := DatabaseUrl.parse(where)).entry:
        raise ConfigError(f"{url} names a database. For one log in it, give {url.of('SESSION.jsonl')}.")
    store = open_store(url.at(""), secret)
    own = [log for log in (store.prune_log(), store.review_log()) if log.name == url.entry]
    return own[0] if own else store.log(Path(url.entry).stem)


def private_paths(store: Store) -> list[Path]:
    """What no capability may see: the folder of the logs, or the files with which libpq logs in."""
    if isinstance(store.where, Path):
        return [store.where, default_audit_dir()]
    named = filter(None, map(os.environ.get, ("PGPASSFILE", "PGSERVICEFILE", "PGSSLKEY")))
    usual = (os.path.expanduser(f"~/{name}") for name in (".pgpass", ".pg_service.conf", ".postgresql"))
    return [default_audit_dir(), *map(Path, (*DatabaseUrl.parse(store.where).login_files, *named, *usual))]


def for_users(log: StoredLog) -> Path:
    """What `session.log` is. A database's log has the methods with which a Path is read."""
    return log.path if isinstance(log, LogFile) else cast(Path, log)
