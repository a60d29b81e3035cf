"""`caps.db`: an SQLite or PostgreSQL database, with the model's SQL bounded in rows, bytes and time."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from coderuntime import Capability, ConfigError, Context, Resource
from coderuntime.capabilities.db.engine import Bounds, Params
from coderuntime.capabilities.db.postgres import Postgres
from coderuntime.capabilities.db.sqlite import Sqlite
from coderuntime.capabilities.fs.disk import Disk
from coderuntime.capabilities.fs.paths import Root, refuse_staged
from coderuntime.stores import is_url

__all__ = ["Database"]

_ERRORS = (FileNotFoundError, IsADirectoryError, OSError, ValueError)
_ANY_FILE = "SQLite files in the workspace. `database` is a path, and may be left out if there is only one."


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

    For PostgreSQL, `path` is a URL. Or `login(context)` gives the URL for each session's tenant.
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
        login: Callable[[Any], str | None] | None = None,
    ) -> None:
        super().__init__(name)
        for setting, value in (("max_rows", max_rows), ("max_bytes", max_bytes), ("timeout", timeout)):
            if (
                type(value) not in ((int, float) if setting == "timeout" else (int,))
                or not 0 < value < math.inf
            ):
                raise ConfigError(f"The {name} setting {setting} must be a number above zero, not {value!r}.")
        bounds = Bounds(max_rows, max_bytes, timeout)
        if login is not None or is_url(path):
            self.description = "A PostgreSQL database."
            server = Postgres(name, path, login, bounds)
            self.on_start(server.start)
            self.on_close(server.engine.close)
            self._offer_one(server.resource, server.resource, server.run)
        elif path is not None:
            self.description = "An SQLite database."
            place = Path(root or "", path).resolve()
            if place.is_dir():
                raise ConfigError(f"{place} is a folder. Name a file in it, or pass it as root=.")
            if not place.is_file():
                raise ConfigError(f"There is no database file at {place}. Create it, or name another.")
            files = self._sqlite(Disk(Root(place.parent), hard_links=True), place, bounds)
            self._offer_one(
                lambda ctx: files.reachable(ctx, place.name),
                lambda ctx: files.reachable(ctx, place.name, writing=True),
                files.run,
            )
        elif root is not None:
            disk = Disk(Root(root), hard_links=hard_links is True)
            self.description, self.root = _ANY_FILE, disk.root.path
            self._offer_any(self._sqlite(disk, self.root, bounds))
        else:
            raise ConfigError(
                f"{name} needs a database: give its path or URL, or a root for snippets to name one in."
            )

    def _sqlite(self, disk: Disk, place: Path, bounds: Bounds) -> Sqlite:
        files = Sqlite(disk, bounds)
        self.on_close(files.engine.close)
        self.on_join(lambda others: refuse_staged(self.name, place, others))
        return files

    def _offer_one(
        self, readable: Callable[[Context], str], writable: Callable[[Context], str], run: Callable[..., Any]
    ) -> None:
        def to_read(ctx: Context) -> str:
            return readable(ctx)

        def to_write(ctx: Context) -> str:
            return writable(ctx)

        @self.action(effect="read", resource=to_read, errors=_ERRORS)
        def schema(ctx: Context) -> list[Table]:
            """The tables and views, with each column's type."""
            return list(run(ctx, "schema"))

        @self.action(effect="read", resource=to_read, errors=_ERRORS)
        def query(ctx: Context, sql: str, params: Params = None) -> list[dict[str, Any]]:
            """The rows of one SELECT. Pass values in `params`, for ? or :name."""
            return list(run(ctx, "query", sql, params))

        @self.action(effect="write", resource=to_write, errors=_ERRORS)
        def execute(ctx: Context, sql: str, params: Params = None) -> Executed:
            """Run one statement that changes the database, and commit it."""
            executed: Executed = run(ctx, "execute", sql, params)
            return executed

    def _offer_any(self, files: Sqlite) -> None:
        def to_read(ctx: Context, database: str | None) -> list[Resource]:
            return [Resource(files.reachable(ctx, files.named(ctx, database)), "fs.read")]

        def to_write(ctx: Context, database: str | None) -> list[Resource]:
            file = files.reachable(ctx, files.named(ctx, database), writing=True)
            return [Resource(file, "fs.read"), Resource(file, "fs.write")]

        @self.action(effect="read", resource=to_read, errors=_ERRORS, operations=("fs.read",))
        def schema(ctx: Context, *, database: str | None = None) -> list[Table]:
            """The tables and views of the file `database`, with each column's type."""
            return list(files.run(ctx, "schema"))

        @self.action(effect="read", resource=to_read, errors=_ERRORS, operations=("fs.read",))
        def query(
            ctx: Context, sql: str, params: Params = None, *, database: str | None = None
        ) -> list[dict[str, Any]]:
            """The rows of one SELECT on the file `database`. Pass values in `params`, for ? or :name."""
            return list(files.run(ctx, "query", sql, params))

        @self.action(effect="write", resource=to_write, errors=_ERRORS, operations=("fs.read", "fs.write"))
        def execute(
            ctx: Context, sql: str, params: Params = None, *, database: str | None = None
        ) -> Executed:
            """Run one statement that changes the file `database`, which must exist, and commit it."""
            executed: Executed = files.run(ctx, "execute", sql, params)
            return executed
