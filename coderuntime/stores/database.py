"""The one way to PostgreSQL: a small pool of connections, a limit on every wait, and migrations."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from coderuntime.core import forks
from coderuntime.core.errors import AuditError, ConfigError, StoreUnavailable
from coderuntime.stores.url import DatabaseUrl

try:
    import psycopg
    from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout
except ImportError:
    raise ConfigError("Logs in PostgreSQL need psycopg: pip install 'coderuntime[postgres]'") from None

from coderuntime.stores.connection import Connection, Connector, Parameters, Rows, Silence, brief, inherited

__all__ = ["Connection", "Database", "Rows"]

T = TypeVar("T")
Pool = ConnectionPool[Connection]

_GLANCE_SECONDS, _MANY = 0.05, 8
_MIGRATION_SECONDS = 120
_MIGRATION_LOCK = int.from_bytes(b"coderun")
_VERSIONS = "CREATE TABLE IF NOT EXISTS coderuntime_versions (part text PRIMARY KEY, version int NOT NULL)"
_SET_VERSION = """
    INSERT INTO coderuntime_versions VALUES (%s, %s)
    ON CONFLICT (part) DO UPDATE SET version = excluded.version
"""

_POOL_NAME = "coderuntime-postgres"
# The pool logs three lines for each statement at INFO, which an application may well have on.
logging.getLogger("psycopg.pool").addFilter(lambda record: _POOL_NAME not in (record.args or ()))
# Our errors carry the cause. Without a handler, Python would print its other warnings too.
logging.getLogger("psycopg.pool").addHandler(logging.NullHandler())


class _Dropped(StoreUnavailable):
    """A connection broke while in use, and another may do better."""


class Database:
    """It connects on first use, and again after `close` or a fork. Any thread may use it.

    What psycopg raises comes out as StoreUnavailable if trying again later may help, or else as AuditError.
    """

    def __init__(self, url: DatabaseUrl) -> None:
        self.url, self._connector = url, Connector(url)
        self._pool: Pool | None = None
        self._lock, self._hurried_until, self._silences = threading.Lock(), 0.0, 0
        forks.watch(self)

    def __str__(self) -> str:
        return str(self.url)

    def execute(self, statement: str, parameters: Parameters = None) -> Rows:
        """Commit one statement. It is sent again if the connection drops, so it must be safe to repeat."""
        return self._twice(Connection.rows, statement, parameters)

    def count(self, statement: bytes, parameters: list[bytes]) -> int:
        """As `execute`, for the path of each call. See `Connection.count`."""
        return self._twice(Connection.count, statement, parameters)

    def repeatable(self, work: Callable[[Connection], T]) -> T:
        """As `execute`, for several statements in one transaction."""
        with suppress(_Dropped), self.transaction() as connection:
            return work(connection)
        with self.transaction() as connection:
            return work(connection)

    @contextmanager
    def transaction(self, seconds: int | None = None) -> Iterator[Connection]:
        """Never repeated. After StoreUnavailable, it may or may not have been committed.

        `seconds` replaces the URL's limit on each statement.
        """
        with self.connection() as connection, connection.transaction():
            if seconds is not None:
                connection.execute("SELECT set_config('statement_timeout', %s, true)", [f"{seconds}s"])
                connection.patience = seconds
            yield connection

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """One of the pool's, in autocommit mode."""
        pool, connection = self._borrow()
        try:
            yield connection
            self._hurried_until = 0
        except psycopg.Error as error:
            raise self._failure(error, pool, connection) from None
        finally:
            pool.putconn(connection)

    def connect(self) -> Connection:
        """A connection outside the pool, for the caller to close. It raises psycopg's own errors."""
        return self._connector.connect(pooled=False)

    def version(self, part: str, steps: Sequence[str]) -> int:
        """How many of the `steps` this database has had."""
        if not self.execute("SELECT 1 WHERE to_regclass('coderuntime_versions') IS NOT NULL"):
            return 0
        with self.connection() as connection:
            return self._version(connection, part, steps)

    def migrate(self, part: str, steps: Sequence[str]) -> None:
        """Run the `steps` (SQL) that this part's tables have not had, all or none. Steps are only ever added.

        Processes that start at once take turns. With nothing to do, it needs no right to create tables.
        """
        try:
            if self.version(part, steps) == len(steps):
                return
            with self.transaction(_MIGRATION_SECONDS) as connection:
                connection.execute("SELECT pg_advisory_xact_lock(%s)", [_MIGRATION_LOCK])
                connection.execute(_VERSIONS)
                for step in steps[self._version(connection, part, steps) :]:
                    connection.execute(step)
                connection.execute(_SET_VERSION, [part, len(steps)])
        except AuditError:  # The caller fails to start, and so has nothing that it could close.
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            if self._pool is not None:
                self._pool = None
                self._close_pool()

    def forked(self) -> None:
        self._lock = threading.Lock()
        if self._pool is not None:
            self._close_pool.detach()
            inherited.append(self._pool)
            self._pool = None
        self._connector.forked()

    def _twice(self, work: Callable[..., T], *arguments: Any, again: bool = True) -> T:
        pool, connection = self._borrow()
        try:
            result = work(connection, *arguments)
        except psycopg.Error as error:
            failure = self._failure(error, pool, connection)
        else:
            self._hurried_until = 0
            return result
        finally:
            pool.putconn(connection)
        if not (again and isinstance(failure, _Dropped)):
            raise failure
        return self._twice(work, *arguments, again=False)

    def _version(self, connection: Connection, part: str, steps: Sequence[str]) -> int:
        found = connection.rows("SELECT version FROM coderuntime_versions WHERE part = %s", [part])
        if (version := int(found[0][0]) if found else 0) > len(steps):
            raise AuditError(
                f"The tables for {part} in {self} are at version {version}, and this coderuntime knows only "
                f"{len(steps)}. Upgrade it."
            )
        return version

    def _open(self) -> Pool:
        with self._lock:
            if self._pool is None:
                # It never retries by itself: its growing delays would outlast the outage.
                self._pool = ConnectionPool(
                    connection_class=self._connector,  # type: ignore[arg-type]
                    min_size=0,
                    max_size=self.url.pool_size,
                    reconnect_timeout=0,
                    name=_POOL_NAME,
                    open=True,
                )
                self._close_pool = weakref.finalize(self, self._pool.close, 0.1)
            return self._pool

    def _borrow(self) -> tuple[Pool, Connection]:
        began, connector = time.monotonic(), self._connector
        patience = self.url.timeout_seconds / (5 if began < self._hurried_until else 1)
        while (left := began + patience - time.monotonic()) > 0:
            pool = self._pool or self._open()
            try:  # In a full pool, keep our place in the queue. Otherwise watch the attempts to connect.
                connection = pool.getconn(left if connector.is_full() else _GLANCE_SECONDS)
            except PoolClosed:
                if pool is self._pool:
                    raise self._unavailable("this process is exiting") from None
                continue
            except PoolTimeout:
                if connector.failure and connector.failure[0] >= began and not connector.pooled():
                    raise self._unavailable(connector.failure[1]) from None
                if began < self._hurried_until and self._silences > _MANY and not connector.pooled():
                    raise self._unavailable("it still gives no answer") from None
                continue
            if not connection.has_news():
                connection.patience = patience
                return pool, connection
            connection.close()
            pool.putconn(connection)
        self._hurry()
        busy = f"all {self.url.pool_size} connections (pool_size) were busy for"
        why = busy if connector.is_full() else "it gave no answer in"
        raise self._unavailable(f"{why} {patience:g} s")

    def _hurry(self) -> None:
        """A run writes several times, and a thousand sessions may close. Not each can wait out the limit."""
        if (now := time.monotonic()) >= self._hurried_until:
            self._hurried_until, self._silences = now + 3 * self.url.timeout_seconds, 0
        self._silences += 1

    def _failure(self, error: psycopg.Error, pool: Pool, connection: Connection) -> AuditError:
        # A server that is silent, or has become a standby, is so for the other connections too.
        if isinstance(error, (Silence, psycopg.errors.ReadOnlySqlTransaction)):
            self._hurry()
            connection.close()
            pool.drain()
        why, dropped = brief(error), connection.closed
        if dropped or isinstance(error, psycopg.OperationalError):
            return self._unavailable(why, _Dropped if dropped else StoreUnavailable)
        return AuditError(f"The database {self} refused: {why}.")

    def _unavailable(self, why: str, kind: type[StoreUnavailable] = StoreUnavailable) -> StoreUnavailable:
        fix = "Put it in the URL or in PGPASSWORD" if "no password" in why else "Nothing runs until it works"
        return kind(f"The database {self} is unavailable: {why}. {fix}.")
