"""The store that keeps logs and their values in PostgreSQL, byte for byte as a folder would."""

import errno
import io
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from weakref import WeakValueDictionary

from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.journal.folder import default_audit_dir
from coderuntime.core.journal.storage import PieceReader
from coderuntime.core.journal.store import DIGEST, MAX_LINE, PRUNE_LOG, REVIEW_LOG, SUFFIX, log_name
from coderuntime.core.policy.counts import Changed, Update
from coderuntime.stores import counters, tables
from coderuntime.stores.lease import PostgresLease
from coderuntime.stores.state import PostgresState
from coderuntime.stores.url import DatabaseUrl

if TYPE_CHECKING:
    from coderuntime.stores.database import Database, Rows
    from coderuntime.stores.host import Host

_FIRST_PAGE, _LARGEST_PAGE = 16 << 10, 4 << 20  # Many readers want only the first line.
_NAMES_AT_ONCE = 20_000
_REMOVAL_SECONDS = 600

_NAMES = "SELECT name FROM coderuntime_logs WHERE name > %s ORDER BY name LIMIT %s"
_WAITING = "SELECT name FROM coderuntime_logs WHERE waits_until > %s"
_ID = "SELECT id FROM coderuntime_logs WHERE name = %(name)s"
# The rows from the one that holds `start`, and where the next begins. What an edit has done to them shows.
# psycopg sends a number in the smallest type that holds it, so a sum of two in SQL could overflow.
_PAGE = f"""
    SELECT log.id, page.start, page.data, (
        SELECT min(start) FROM coderuntime_lines WHERE log = log.id AND start >= %(end)s
    )
    FROM ({_ID}) AS log
    LEFT JOIN LATERAL (
        SELECT min(start), string_agg(data, '' ORDER BY start) FROM coderuntime_lines
        WHERE log = log.id AND start < %(end)s AND start >= coalesce(
            (SELECT max(start) FROM coderuntime_lines WHERE log = log.id AND start <= %(start)s), 0
        )
    ) AS page (start, data) ON true
"""
_VALUE = f"FROM coderuntime_all_values WHERE log = ({_ID}) AND digest = %(digest)s"
# Its size, and all of it if it is small.
_VALUE_END = f"""
    SELECT start + length(data), CASE WHEN start = 0 AND length(data) < %(small)s THEN data END
    {_VALUE} ORDER BY start DESC LIMIT 1
"""
_VALUE_ROW = f"SELECT start, data {_VALUE} AND start <= %(start)s ORDER BY start DESC LIMIT 1"
_LEASED = """
    SELECT 1 FROM coderuntime_logs JOIN coderuntime_live_hosts AS live ON live.id = host WHERE name = %(name)s
"""

_hosts: "WeakValueDictionary[object, Host]" = WeakValueDictionary()


@dataclass(frozen=True)
class PostgresStore:
    url: DatabaseUrl
    secret: Secret | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return str(self.url)

    def __reduce__(self) -> tuple[Any, ...]:
        return PostgresStore, (self.url,)

    @property
    def where(self) -> DatabaseUrl:
        return self.url

    @cached_property
    def host(self) -> "Host":
        """All stores of one URL in a process share it, and its pool."""
        from coderuntime.stores.database import Database  # First, as it says how to install psycopg.
        from coderuntime.stores.host import Host

        key = str(self.url), *self.url.secrets.items()
        return _hosts.get(key) or _hosts.setdefault(key, Host(Database(self.url)))

    @property
    def database(self) -> "Database":
        """Only `make` creates tables, so that looking at the wrong database leaves nothing in it."""
        if not (host := self.host).tables_checked:
            if not host.database.version(tables.PART, tables.STEPS):
                raise ConfigError(f"No runtime has ever logged to {self}. Is it the right database?")
            self.make()
        return host.database

    def make(self) -> None:
        self.host.database.migrate(tables.PART, tables.STEPS)
        self.host.tables_checked = True

    def close(self) -> None:
        self.host.close()

    def log(self, session: str) -> "PostgresLog":
        return PostgresLog(self, log_name(session))

    def logs(self, *, retired: bool = False) -> list["PostgresLog"]:
        names = [""]
        while not retired and (more := self.database.execute(_NAMES, [names[-1], _NAMES_AT_ONCE])):
            names += [name for (name,) in more]
        return [PostgresLog(self, name) for name in names if name.endswith(SUFFIX)]

    def waiting(self) -> list["PostgresLog"]:
        found = self.database.execute(_WAITING, [int(time.time())])
        return [PostgresLog(self, name) for (name,) in found]

    def change_counts(self, keys: Sequence[str], update: Update) -> None:
        counters.change_counts(self.database, keys, update)

    def counts(self) -> Changed:
        return counters.all_counts(self.database)

    def prune_log(self) -> "PostgresLog":
        return PostgresLog(self, PRUNE_LOG)

    def review_log(self) -> "PostgresLog":
        return PostgresLog(self, REVIEW_LOG)


@dataclass(frozen=True, slots=True, repr=False)
class PostgresLog:
    """It is also what `session.log` gives, so it can be read as a Path can."""

    store: PostgresStore
    name: str

    def __str__(self) -> str:
        return self.store.url.of(self.name)

    def __repr__(self) -> str:
        return f"<log {self}>"

    @property
    def session(self) -> str:
        return self.name.rpartition(".")[0]

    stem = session

    @property
    def state_folder(self) -> Path:
        database = sha256(self.store.url.conninfo.encode()).hexdigest()[:16]
        return default_audit_dir() / f"postgres.{database}" / self.session

    def state_files(self, lease: Any = None) -> PostgresState:
        return PostgresState(self, lease)

    def exists(self) -> bool:
        return bool(self._ask(_ID))

    def read_bytes(self) -> bytes:
        return b"".join(self._pages(0))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def size(self) -> int:
        found = self._ask("SELECT size FROM coderuntime_logs WHERE name = %(name)s")
        return int(found[0][0]) if found else 0

    def lines(self, start: int = 0, end: float = math.inf) -> Iterator[bytes]:
        with io.BufferedReader(_Stream(self._pages(start)), 1 << 16) as file:
            while (line := file.readline(MAX_LINE)) and (start := start + len(line)) <= end:
                yield line

    def values(self) -> list[str]:
        found = self._ask(f"SELECT digest FROM coderuntime_all_values WHERE log = ({_ID}) AND start = 0")
        return sorted(digest for (digest,) in found)

    def open_value(self, digest: str) -> BinaryIO:
        if not DIGEST.fullmatch(digest):
            raise OSError(0, "its name is no digest")
        size, data = self._row(_VALUE_END, digest=digest, small=tables.ROW_BYTES)
        if data is not None:
            return io.BytesIO(data)
        rows = PieceReader(digest, size, lambda start: self._row(_VALUE_ROW, digest=digest, start=start))
        return io.BufferedReader(rows)

    def is_leased(self) -> bool:
        return bool(self._ask(_LEASED))

    def lease(self, *, create: bool = False) -> PostgresLease:
        return PostgresLease(self, create=create)

    def retire(self, note: str) -> "PostgresLog":
        raise OSError(errno.ENOTSUP, "a database needs room even to rename a log")

    def remove(self, *, keep_name: bool = False) -> None:
        import shutil

        shutil.rmtree(self.state_folder, ignore_errors=True)
        with self.store.database.transaction(_REMOVAL_SECONDS) as connection:
            # The row goes first. That waits for a write in progress, and no later one can add anything.
            gone = connection.execute(
                "DELETE FROM coderuntime_logs WHERE name = %s RETURNING id", [self.name]
            )
            for id in gone.fetchall():
                connection.execute("DELETE FROM coderuntime_values WHERE log = %s", id)
                connection.execute("DELETE FROM coderuntime_lines WHERE log = %s", id)

    def _pages(self, start: int) -> Iterator[bytes]:
        size, first_id = _FIRST_PAGE, None
        while start is not None:
            id, begins, data, following = self._row(_PAGE, start=start, end=start + size)
            if id != (first_id := first_id or id):  # It was pruned, and a new session has its name.
                raise _missing()
            yield data[max(start - begins, 0) :] if data else b""
            start, size = following, min(size * 16, _LARGEST_PAGE)

    def _row(self, statement: str, **given: Any) -> tuple[Any, ...]:
        if not (rows := self._ask(statement, **given)):
            raise _missing()
        return rows[0]

    def _ask(self, statement: str, **given: Any) -> "Rows":
        return self.store.database.execute(statement, {"name": self.name, **given})


class _Stream(io.RawIOBase):
    """A file whose content is `blocks`."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            if (block := next(self._blocks, None)) is None:
                return 0
            self._rest = memoryview(block)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _missing() -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "it is not in the database")
