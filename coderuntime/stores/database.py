"""The one way to PostgreSQL: a small pool of connections, a limit on every wait, and migrations."""

import logging
import math
import os
import select
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from coderuntime.core import forks
from coderuntime.core.errors import AuditError, ConfigError, StoreUnavailable
from coderuntime.stores.url import DatabaseUrl

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.pq import TransactionStatus
    from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout
except ImportError:
    raise ConfigError("Logs in PostgreSQL need psycopg: pip install 'coderuntime[postgres]'") from None

T = TypeVar("T")
Rows = list[tuple[Any, ...]]
Parameters = Sequence[Any] | Mapping[str, Any] | None

_GLANCE_SECONDS = 0.05
_MIGRATION_SECONDS = 120
_MIGRATION_LOCK = int.from_bytes(b"coderun")
# A frozen host must not keep a row locked, and a commit must not be weaker than we take it for.
_PREPARE_CONNECTION = """
    SELECT set_config('statement_timeout', %(ms)s, false),
        set_config('idle_in_transaction_session_timeout', %(ms)s, false),
        set_config('default_transaction_isolation', 'read committed', false),
        set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)
"""
_VERSIONS = "CREATE TABLE IF NOT EXISTS coderuntime_versions (part text PRIMARY KEY, version int NOT NULL)"
_SET_VERSION = """
    INSERT INTO coderuntime_versions VALUES (%s, %s)
    ON CONFLICT (part) DO UPDATE SET version = excluded.version
"""

# Our errors carry the cause. Without a handler, Python would print each of the pool's attempts too.
logging.getLogger("psycopg.pool").addHandler(logging.NullHandler())


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """It closes itself if the server leaves it waiting for `patience` seconds."""

    patience: float
    pooled: bool

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, self.patience)
        except psycopg.OperationalError:
            if self.pgconn.transaction_status != TransactionStatus.ACTIVE:
                raise
            self.close()
            raise _Silence(f"it gave no answer in {self.patience:g} s") from None

    def has_news(self) -> bool:
        """Between statements, all that a server has to say is that it is closing the connection."""
        waiting = select.poll()
        waiting.register(self.pgconn.socket, select.POLLIN)
        return bool(waiting.poll(0))


class _Silence(psycopg.OperationalError):
    pass


class _Dropped(StoreUnavailable):
    """A connection broke while in use, and another may do better."""


class Database:
    """It connects on first use, and again after `close` or a fork. Any thread may use it.

    What psycopg raises comes out as StoreUnavailable if trying again later may help, or else as AuditError.
    """

    def __init__(self, url: DatabaseUrl) -> None:
        self.url, self._connector = url, _Connector(url)
        self._pool: ConnectionPool[Connection] | None = None
        self._lock, self._hurried_until = threading.Lock(), 0.0
        forks.watch(self)

    def __str__(self) -> str:
        return str(self.url)

    def execute(self, statement: str, parameters: Parameters = None) -> Rows:
        """Commit one statement. It is sent again if the connection drops, so it must be safe to repeat."""
        try:
            with self.connection() as connection:
                return _rows(connection, statement, parameters)
        except _Dropped:
            with self.connection() as connection:
                return _rows(connection, statement, parameters)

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
            if isinstance(error, _Silence):
                self._hurry()
                pool.drain()  # The others went the same way, and each would take as long to say so.
            elif isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                connection.close()  # It has become a standby, and a new connection may find the primary.
                pool.drain()
            raise self._failure(error, dropped=connection.closed) from None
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
        if self.version(part, steps) == len(steps):
            return
        with self.transaction(_MIGRATION_SECONDS) as connection:
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [_MIGRATION_LOCK])
            connection.execute(_VERSIONS)
            for step in steps[self._version(connection, part, steps) :]:
                connection.execute(step)
            connection.execute(_SET_VERSION, [part, len(steps)])

    def close(self) -> None:
        with self._lock:
            if self._pool is not None:
                self._pool = None
                self._close_pool()

    def forked(self) -> None:
        self._lock = threading.Lock()
        if self._pool is not None:
            self._close_pool.detach()
            _inherited.append(self._pool)
            self._pool = None
        self._connector.forked()

    def _version(self, connection: Connection, part: str, steps: Sequence[str]) -> int:
        found = _rows(connection, "SELECT version FROM coderuntime_versions WHERE part = %s", [part])
        if (version := int(found[0][0]) if found else 0) > len(steps):
            raise AuditError(
                f"The tables for {part} in {self} are at version {version}, and this coderuntime knows only "
                f"{len(steps)}. Upgrade it."
            )
        return version

    def _open(self) -> "ConnectionPool[Connection]":
        with self._lock:
            if self._pool is None:
                # It never retries by itself: its growing delays would outlast the outage.
                self._pool = ConnectionPool(
                    connection_class=self._connector,  # type: ignore[arg-type]
                    min_size=0,
                    max_size=self.url.pool_size,
                    reconnect_timeout=0,
                    name="coderuntime-postgres",
                    open=True,
                )
                self._close_pool = weakref.finalize(self, self._pool.close, 0.1)
            return self._pool

    def _borrow(self) -> tuple["ConnectionPool[Connection]", Connection]:
        began, connector = time.monotonic(), self._connector
        patience = self.url.timeout_seconds / (5 if began < self._hurried_until else 1)
        while (left := began + patience - time.monotonic()) > 0:
            pool = self._pool or self._open()
            try:  # In a full pool, keep our place in the queue. Otherwise watch the attempts to connect.
                connection = pool.getconn(left if connector.is_full() else _GLANCE_SECONDS)
            except (PoolTimeout, PoolClosed):
                if connector.failure and connector.failure[0] >= began and not connector.pooled():
                    raise self._unavailable(connector.failure[1]) from None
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
        """One run writes several times, and must not wait out the whole limit for each."""
        if (now := time.monotonic()) >= self._hurried_until:
            self._hurried_until = now + 3 * self.url.timeout_seconds

    def _failure(self, error: psycopg.Error, *, dropped: bool) -> AuditError:
        why = _brief(error)
        if dropped or isinstance(error, psycopg.OperationalError):
            return self._unavailable(why, _Dropped if dropped else StoreUnavailable)
        return AuditError(f"The database {self} refused: {self.url.hide(why)}.")

    def _unavailable(self, why: str, kind: type[StoreUnavailable] = StoreUnavailable) -> StoreUnavailable:
        fix = "Put it in the URL or in PGPASSWORD" if "no password" in why else "Nothing runs until it works"
        return kind(f"The database {self} is unavailable: {self.url.hide(why)}. {fix}.")


class _Connector:
    """Stands in for the pool's connection class, since the pool does not say why it has no connection."""

    def __init__(self, url: DatabaseUrl) -> None:
        self._url = url
        self._made: list[weakref.ref[Connection]] = []
        self._lock = threading.Lock()
        self.failure: tuple[float, str] | None = None
        """When the last attempt that failed began, and why it did."""
        try:
            given = conninfo_to_dict(url.conninfo)
        except psycopg.Error as error:
            raise ConfigError(f"The database's URL is wrong: {url.hide(_brief(error))}.") from None
        usual = {
            "connect_timeout": math.ceil(url.timeout_seconds),
            "fallback_application_name": "coderuntime",
        }
        self._parameters: dict[str, Any] = usual | given | {"client_encoding": "utf8"}

    def connect(self, conninfo: str = "", *, pooled: bool = True) -> Connection:
        began = time.monotonic()
        try:
            connection = Connection.connect(autocommit=True, **self._parameters, **self._url.secrets)
            try:
                connection.patience, connection.pooled = self._url.timeout_seconds, pooled
                connection.execute(_PREPARE_CONNECTION, {"ms": str(math.ceil(connection.patience * 1000))})
            except BaseException:
                connection.close()
                raise
        except psycopg.Error as error:
            self.failure = began, (why := self._url.hide(_brief(error)))
        else:
            with self._lock:
                self._made = [*map(weakref.ref, self._live()), weakref.ref(connection)]
            return connection
        raise psycopg.OperationalError(why)  # The first one's frames hold the password, so it is not chained.

    def pooled(self) -> int:
        return sum(connection.pooled for connection in self._live())

    def is_full(self) -> bool:
        return len(self._made) >= self._url.pool_size and self.pooled() >= self._url.pool_size

    def forked(self) -> None:
        """Give up the sockets without a word to the server, which then sees the parent's death."""
        self._lock, nowhere = threading.Lock(), os.open(os.devnull, os.O_RDWR)
        for connection in self._live():
            os.dup2(nowhere, connection.pgconn.socket, inheritable=False)
            _inherited.append(connection)
        os.close(nowhere)
        self._made = []

    def _live(self) -> Iterator[Connection]:
        return (connection for each in self._made if (connection := each()) and not connection.closed)


_inherited: list[object] = []
"""What a forked child has of its parent's. Collecting it would wait for threads that the child lacks."""


def _rows(connection: Connection, statement: str, parameters: Parameters) -> Rows:
    cursor = connection.execute(statement, parameters, binary=True)
    return cursor.fetchall() if cursor.rownumber is not None else []


def _brief(error: psycopg.Error) -> str:
    return " ".join((error.diag.message_primary or str(error).partition("\n")[0]).split()).rstrip(".")
