"""The host's side of SQLite: which file a call may open."""

import errno
import hashlib
import os
from contextlib import suppress
from datetime import date, datetime
from datetime import time as time_of_day
from decimal import Decimal
from typing import Any

from coderuntime import Context, InvalidCall
from coderuntime.capabilities.db.engine import Bounds, Engine, Job, Params, shaped
from coderuntime.capabilities.fs.changes import refuse_forged_journal
from coderuntime.capabilities.fs.disk import Disk, require_file
from coderuntime.capabilities.fs.paths import failure
from coderuntime.capabilities.turns import working

_SIDE_FILES = ("-journal", "-wal", "-shm")
_SUFFIXES = (".db", ".sqlite", ".sqlite3")


class Sqlite:
    def __init__(self, disk: Disk, bounds: Bounds) -> None:
        self._disk, self._bounds = disk, bounds
        self.engine = Engine("sqlite_engine.py", overtime=0.5, grace=0.3)

    def named(self, ctx: Context, database: str | None) -> str:
        return self._disk.root.resolve(self._only(ctx) if database is None else database)

    def reachable(self, ctx: Context, file: str, *, writing: bool = False) -> str:
        self._disk.root.require_reachable(file, ctx.protected, writing=writing)
        return file

    def _only(self, ctx: Context) -> str:
        found = [
            name
            for name in self._disk.children(".")
            if name.lower().endswith(_SUFFIXES)
            and self._disk.root.reachable(name, ctx.protected)
            and ctx.ruling("fs.read", name) != "deny"
        ]
        if len(found) != 1:
            raise InvalidCall(
                f"The top of the workspace has {'several database files' if found else 'no database file'}. "
                'Name the one to use, as in database="data/shop.db".'
            )
        return found[0]

    def run(self, ctx: Context, action: str, sql: str = "", params: Params = None) -> Any:
        file = ctx.resources[0].name
        bound = (
            {key: _bindable(value) for key, value in params.items()}
            if isinstance(params, dict)
            else [_bindable(value) for value in params or ()]
        )
        # In storage, not in state, so that no resume or reload turns them on between two steps of a rebuild.
        marker = f"foreign-keys-off-{hashlib.sha256(os.fsencode(file)).hexdigest()}"
        matters = action == "execute" or "foreign_keys" in sql.lower()
        enforced = not (matters and marker in ctx.storage.names())
        with working(ctx):
            job: Job = {"action": action, "sql": sql, "params": bound, "foreign_keys": enforced}
            job |= {"path": os.fspath(self._disk.root.path / file), "identity": self._identity(ctx, file)}
            value = self.engine.run(ctx, job | self._bounds.of(ctx))
        if action == "execute" and value["foreign_keys"] != enforced:
            if enforced:
                ctx.storage.write(marker, [b"off"])
            else:
                ctx.storage.remove(marker)
        return value if action == "schema" else shaped(action, value)

    def _identity(self, ctx: Context, file: str) -> tuple[int, int]:
        """The device and inode under a name. Opening the file would drop the application's locks on it."""
        found = self._disk.status(file)
        if found is None:
            raise failure(errno.ENOENT, file)
        require_file(file, self._disk.info(file))
        self._disk.require_one_name(file, found)
        for side in (file + suffix for suffix in _SIDE_FILES):
            with suppress(FileNotFoundError):  # They come and go as others use the database.
                if (status := self._disk.status(side)) is not None:
                    self._disk.root.require_reachable(side, ctx.protected)
                    require_file(side, self._disk.info(side))
                    self._disk.require_one_name(side, status)
                    refuse_forged_journal(self._disk, side, side)
        return found.st_dev, found.st_ino


def _bindable(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, datetime):
        return value.isoformat(" ")
    if isinstance(value, date | time_of_day | Decimal):
        return str(value)
    raise ValueError(f"SQLite can't take a {type(value).__name__} as a parameter. Give one value for each ?.")
