"""One connection to PostgreSQL, on which no wait is endless, and how connections are made."""

import math
import os
import select
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psycopg
from psycopg import generators
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus, TransactionStatus

from coderuntime.core.errors import ConfigError
from coderuntime.stores.url import DatabaseUrl

Rows = list[tuple[Any, ...]]
Parameters = Sequence[Any] | Mapping[str, Any] | None

_SUCCESS = (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK)
# A frozen host must not keep a row locked, and a commit must not be weaker than we take it for.
_PREPARE_CONNECTION = """
    SELECT set_config('statement_timeout', %(ms)s, false),
        set_config('idle_in_transaction_session_timeout', %(ms)s, false),
        set_config('default_transaction_isolation', 'read committed', false),
        set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)
"""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """It closes itself if the server leaves it waiting for `patience` seconds."""

    patience: float
    pooled: bool
    prepared: dict[bytes, bytes]

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, self.patience)
        except psycopg.OperationalError:
            if self.pgconn.transaction_status != TransactionStatus.ACTIVE:
                raise
            self.close()
            raise Silence(f"it gave no answer in {self.patience:g} s") from None

    def rows(self, statement: str, parameters: Parameters) -> Rows:
        cursor = self.execute(statement, parameters, binary=True)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def count(self, statement: bytes, parameters: list[bytes]) -> int:
        """How many rows the statement gives or adds. Its `$1`, `$2`... are in PostgreSQL's binary format.

        It goes round psycopg's cursors, which take as long as the server does for a small insert.
        """
        if (name := self.prepared.get(statement)) is None:
            self.pgconn.send_prepare(name := b"coderuntime_%b" % os.urandom(4).hex().encode(), statement)
            self._answer()
            self.prepared[statement] = name
        self.pgconn.send_query_prepared(name, parameters, [1] * len(parameters))
        try:
            return self._answer()
        except psycopg.errors.InvalidSqlStatementName:  # psycopg deallocates them all after a rollback.
            self.prepared.clear()
            self.pgconn.send_query_params(statement, parameters, param_formats=[1] * len(parameters))
            return self._answer()

    def _answer(self) -> int:
        result = self.wait(generators.execute(self.pgconn))[-1]
        if result.status not in _SUCCESS:
            raise psycopg.errors.error_from_result(result)
        return int(result.command_tuples or 0)

    def has_news(self) -> bool:
        """Between statements, all that a server has to say is that it is closing the connection."""
        if not hasattr(select, "poll"):  # Windows only reads logs, and a read is sent again.
            return False
        waiting = select.poll()
        waiting.register(self.pgconn.socket, select.POLLIN)
        return bool(waiting.poll(0))


class Silence(psycopg.OperationalError):
    pass


class Connector:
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
            raise ConfigError(f"The database's URL is wrong: {brief(error)}.") from None
        usual = {
            "connect_timeout": math.ceil(url.timeout_seconds),
            "fallback_application_name": "coderuntime",
        }
        self._parameters: dict[str, Any] = usual | given | url.secrets | {"client_encoding": "utf8"}

    def connect(self, conninfo: str = "", *, pooled: bool = True) -> Connection:
        began = time.monotonic()
        try:
            connection = Connection.connect(autocommit=True, **self._parameters)
            try:
                connection.patience, connection.pooled = self._url.timeout_seconds, pooled
                connection.prepared = {}
                connection.execute(_PREPARE_CONNECTION, {"ms": str(math.ceil(connection.patience * 1000))})
            except BaseException:
                connection.close()
                raise
        except psycopg.Error as error:
            self.failure = began, (why := brief(error))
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
            inherited.append(connection)
        os.close(nowhere)
        self._made = []

    def _live(self) -> Iterator[Connection]:
        return (connection for each in self._made if (connection := each()) and not connection.closed)


inherited: list[object] = []
"""What a forked child has of its parent's. Collecting it would wait for threads that the child lacks."""


def brief(error: psycopg.Error) -> str:
    return " ".join((error.diag.message_primary or str(error).partition("\n")[0]).split()).rstrip(".")
