"""The task store's database as tables in PostgreSQL, beside the logs. Any number of servers may use it."""

import functools
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from psycopg.rows import dict_row

from coderuntime.service.database import MIGRATIONS, SCRATCH, Executed
from coderuntime.stores.database import Connection, Database

_WORDS = {"bytes": "BYTEA", "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "scratch": ""}
_NAMES = re.findall(r"(?:TABLE|INDEX) (\w+)", "".join((*MIGRATIONS, SCRATCH)))
_OUR_NAME = re.compile(rf"\b({'|'.join(_NAMES)})\b")
_OUR_LOCKS = int.from_bytes(b"task")


class PostgresDatabase:
    """It uses the pool that the logs have."""

    shared = True
    clock = "extract(epoch FROM clock_timestamp())"

    def __init__(self, pool: Database) -> None:
        self._pool, self._thread = pool, _Thread()
        self.lease_seconds = pool.url.lease_seconds
        for part, steps in (("tasks", MIGRATIONS), ("turns", [SCRATCH])):
            pool.migrate(part, [_translated(step.format(**_WORDS)) for step in steps])

    def __str__(self) -> str:
        return str(self._pool)

    def execute(self, query: str, *values: Any) -> Executed:
        ours = self._thread.connection
        with self._pool.connection() if ours is None else nullcontext(ours) as connection:
            # Unless it is prepared, a statement that we stop sending halfway keeps its transaction's locks.
            cursor = connection.cursor(row_factory=dict_row)
            cursor.execute(_translated(query), values, binary=True, prepare=True)
            return Executed([] if cursor.rownumber is None else cursor.fetchall(), cursor.rowcount)

    def read(self, query: str, *values: Any) -> list[dict[str, Any]]:
        return self.execute(query, *values).rows

    @contextmanager
    def transaction(self, *locks: str) -> Iterator[None]:
        with self._pool.transaction() as self._thread.connection:
            try:
                for name in locks:
                    number = zlib.crc32(name.encode(errors="replace")) >> 1
                    self.execute("SELECT pg_advisory_xact_lock(?, ?)", _OUR_LOCKS, number)
                yield
            finally:
                self._thread.connection = None

    def purge(self) -> None:
        """PostgreSQL's own vacuum does it."""

    def close(self) -> None:
        """The pool is the runtime's to close."""


class _Thread(threading.local):
    connection: Connection | None = None
    """That of its open transaction."""


@functools.lru_cache(256)
def _translated(query: str) -> str:
    """The database may be the application's too, so our tables get names that none of its own will have."""
    return _OUR_NAME.sub(r"coderuntime_service_\1", query).replace("?", "%s")
