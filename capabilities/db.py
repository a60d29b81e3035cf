"""`caps.db`: SQLite, with the model's SQL held to one file and bounded in rows, bytes and time."""

import errno
import hashlib
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from datetime import time as time_of_day
from decimal import Decimal
from pathlib import Path
from typing import Any, TypedDict

from coderuntime import (
    Capability,
    CapabilityError,
    ConfigError,
    Context,
    InvalidCall,
    OutcomeUnknown,
    PermissionDenied,
    Resource,
)
from coderuntime.capabilities.fs.changes import refuse_forged_journal
from coderuntime.capabilities.fs.disk import Disk, require_file
from coderuntime.capabilities.fs.paths import Root, failure, refuse_staged
from coderuntime.capabilities.offload import JobStopped, Offload
from coderuntime.capabilities.turns import largest_load, working

__all__ = ["Database"]

_ENGINE = Path(__file__).with_name("db_engine.py")
_ERRORS = (FileNotFoundError, IsADirectoryError, OSError, ValueError)
_SIDE_FILES = ("-journal", "-wal", "-shm")
_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_ANY_FILE = "SQLite files in the workspace. `database` is a path, and may be left out if there is only one."
_GRACE_SECONDS = 0.5

Params = list[Any] | dict[str, Any] | None


class Table(TypedDict):
    name: str
    type: str
    columns: dict[str, str]
    sql: str


class Executed(TypedDict):
    rowcount: int
    lastrowid: int | None
    rows: list[dict[str, Any]]


class Database(Capability):
    """`caps.db`: the SQLite file at `path`, which is relative to `root` if both are given.

    With only a `root`, each call names a file inside it, and the rules for `fs.read` and `fs.write` apply.
    The name may be left out where the top of the root holds just one.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        root: str | os.PathLike[str] | None = None,
        name: str = "db",
        max_rows: int = 100_000,
        max_bytes: int = 32 << 20,
        timeout: float = 10,
        hard_links: bool = False,
    ) -> None:
        super().__init__(name, "An SQLite database." if path is not None else _ANY_FILE)
        for setting, value in (("max_rows", max_rows), ("max_bytes", max_bytes), ("timeout", timeout)):
            if (
                type(value) not in ((int, float) if setting == "timeout" else (int,))
                or not 0 < value < math.inf
            ):
                raise ConfigError(f"The {name} setting {setting} must be a number above zero, not {value!r}.")
        self._max_rows, self._max_bytes = max_rows, max_bytes
        self._timeout = timeout
        self._engine = Offload(_ENGINE.stem)
        if path is not None:
            self._place = Path(root or "", path).resolve()
            if self._place.is_dir():
                raise ConfigError(f"{self._place} is a folder. Name a file in it, or pass it as root=.")
            if not self._place.is_file():
                raise ConfigError(f"There is no database file at {self._place}. Create it, or name another.")
            self._disk = Disk(Root(self._place.parent), hard_links=True)
            self._offer_one(self._place.name)
        elif root is not None:
            self._disk = Disk(Root(root), hard_links=hard_links is True)
            self._place = self.root = self._disk.root.path
            self._offer_any()
        else:
            raise ConfigError(
                f"{name} needs a database: give its path, or a root for snippets to name one in."
            )
        self.on_close(self._engine.close)
        self.on_join(self._join)

    def _join(self, others: Sequence[Capability]) -> None:
        refuse_staged(self.name, self._place, others)

    def _offer_one(self, file: str) -> None:
        def to_read(ctx: Context) -> str:
            self._disk.root.require_reachable(file, ctx.protected)
            return file

        def to_write(ctx: Context) -> str:
            self._disk.root.require_reachable(file, ctx.protected, writing=True)
            return file

        @self.action(effect="read", resource=to_read, errors=_ERRORS)
        def schema(ctx: Context) -> list[Table]:
            """The tables and views, with each column's type."""
            return list(self._run(ctx, "schema"))

        @self.action(effect="read", resource=to_read, errors=_ERRORS)
        def query(ctx: Context, sql: str, params: Params = None) -> list[dict[str, Any]]:
            """The rows of one SELECT. Pass values in `params`, for ? or :name."""
            return list(self._run(ctx, "query", sql, params))

        @self.action(effect="write", resource=to_write, errors=_ERRORS)
        def execute(ctx: Context, sql: str, params: Params = None) -> Executed:
            """Run one statement that changes the database, and commit it."""
            executed: Executed = self._run(ctx, "execute", sql, params)
            return executed

    def _offer_any(self) -> None:
        def to_read(ctx: Context, database: str | None) -> list[Resource]:
            file = self._disk.root.resolve(self._only(ctx) if database is None else database)
            self._disk.root.require_reachable(file, ctx.protected)
            return [Resource(file, "fs.read")]

        def to_write(ctx: Context, database: str | None) -> list[Resource]:
            file = self._disk.root.resolve(self._only(ctx) if database is None else database)
            self._disk.root.require_reachable(file, ctx.protected, writing=True)
            return [Resource(file, "fs.read"), Resource(file, "fs.write")]

        @self.action(effect="read", resource=to_read, errors=_ERRORS, operations=("fs.read",))
        def schema(ctx: Context, *, database: str | None = None) -> list[Table]:
            """The tables and views of the file `database`, with each column's type."""
            return list(self._run(ctx, "schema"))

        @self.action(effect="read", resource=to_read, errors=_ERRORS, operations=("fs.read",))
        def query(
            ctx: Context, sql: str, params: Params = None, *, database: str | None = None
        ) -> list[dict[str, Any]]:
            """The rows of one SELECT on the file `database`. Pass values in `params`, for ? or :name."""
            return list(self._run(ctx, "query", sql, params))

        @self.action(effect="write", resource=to_write, errors=_ERRORS, operations=("fs.read", "fs.write"))
        def execute(
            ctx: Context, sql: str, params: Params = None, *, database: str | None = None
        ) -> Executed:
            """Run one statement that changes the file `database`, which must exist, and commit it."""
            executed: Executed = self._run(ctx, "execute", sql, params)
            return executed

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

    def _run(self, ctx: Context, action: str, sql: str = "", params: Params = None) -> Any:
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
        try:
            with working(ctx):
                seconds = max(min(self._timeout, ctx.deadline - time.monotonic()), 0)
                job = {
                    "action": action,
                    "sql": sql,
                    "params": bound,
                    "seconds": seconds,
                    "foreign_keys": enforced,
                }
                job |= {"max_rows": self._max_rows, "max_bytes": self._max_bytes, "most": largest_load(ctx)}
                file_is = os.fspath(self._disk.root.path / file), self._identity(ctx, file)
                outcome, value = self._engine(ctx, seconds + _GRACE_SECONDS, _ENGINE, "handle", *file_is, job)
        except JobStopped:
            message = (
                f"The statement was stopped: it passed {seconds:.3g} s, or its memory, or was cancelled."
            )
            if action == "execute":
                raise OutcomeUnknown(f"{message} Check with query whether it took effect.") from None
            raise CapabilityError(message) from None
        if outcome == "denied":
            raise PermissionDenied(value)
        if outcome != "ok":
            raise CapabilityError(value, retryable=outcome == "busy")
        if action == "execute" and value.pop("foreign_keys") != enforced:
            if enforced:
                ctx.storage.write(marker, [b"off"])
            else:
                ctx.storage.remove(marker)
        return value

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
