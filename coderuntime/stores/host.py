"""This process as a holder of leases in one database. One heartbeat keeps them all, however many."""

import secrets
import threading
import time
from typing import Any

import psycopg

from coderuntime.core import forks
from coderuntime.core.errors import NoSuchSession, SessionBusy
from coderuntime.stores.database import Connection, Database

_BEATS_PER_LEASE = 15
_PATIENCE, _POLL_SECONDS = 0.25, 0.05  # The server needs a moment to see that a holder has died.

_JOIN = """
    INSERT INTO coderuntime_hosts VALUES (%(host)s, now(), make_interval(secs => %(seconds)s))
    ON CONFLICT (id) DO UPDATE SET beat = now()
"""
_BEGIN_BEATING = """
    SET synchronous_commit = off;
    DELETE FROM coderuntime_hosts WHERE beat < now() - lease - interval '1 day'
"""
# It also frees what we gave up while the database was away.
_BEAT = """
    WITH beat AS (
        INSERT INTO coderuntime_hosts
        VALUES (%(host)s, now(), make_interval(secs => %(seconds)s), pg_backend_pid())
        ON CONFLICT (id) DO UPDATE SET beat = now(), backend = excluded.backend
    )
    UPDATE coderuntime_logs SET host = NULL, token = NULL
    WHERE host = %(host)s AND token <= %(last)s AND token <> ALL (%(held)s::bigint[])
"""
_CREATE = """
    INSERT INTO coderuntime_logs (name, host, token) VALUES (%(name)s, %(host)s, %(token)s)
    ON CONFLICT DO NOTHING RETURNING id, size
"""
_HOLDER = """
    SELECT token, host, connected FROM coderuntime_logs
    LEFT JOIN coderuntime_live_hosts AS live ON live.id = host WHERE name = %(name)s
"""
# Of two who find the same holder gone, only the first finds its token still there.
_TAKE = """
    UPDATE coderuntime_logs
    SET host = %(host)s, token = %(token)s, changes = CASE WHEN token = %(token)s THEN changes ELSE 0 END
    WHERE name = %(name)s AND (token IS NULL OR token IN (%(token)s, %(before)s)) RETURNING id, size
"""


class Host:
    """Time decides only when another may take a lease. The token alone decides who can write."""

    def __init__(self, database: Database) -> None:
        self.database, self.tables_checked = database, False
        self.gives_up_leases = False
        """Whether a failed write ends its lease. The log then stays as a crash leaves it, for a resume."""
        self._seconds = database.url.lease_seconds
        self.forked()
        forks.watch(self)

    def forked(self) -> None:
        self._id = self._last_token = secrets.randbits(62)  # Tokens count up from it, so no two are alike.
        self.tokens: set[int] = set()
        """Those of the leases that this process has, or is asking for."""
        self._lock = threading.Lock()
        self._stop: threading.Event | None = None
        self._known_until = self._needed_until = 0.0

    def take(self, name: str, *, create: bool) -> tuple[int, int, int]:
        """Gives a new token, and the log's id and size. Raises SessionBusy or NoSuchSession."""
        with self._lock:
            self._last_token = token = self._last_token + 1
            self.tokens.add(token)
            self._needed_until = time.monotonic() + self._seconds
        try:
            self._stay_alive()
            id, size = self._claim({"name": name, "host": self._id, "token": token}, create)
        except BaseException:
            self.tokens.discard(token)
            raise
        return token, id, size

    def close(self) -> None:
        """Let go of the connections, unless another user of this database has a lease."""
        with self._lock:
            if self.tokens:
                return
            if self._stop is not None:
                self._stop.set()
            self._stop = None
        self.database.close()

    def _claim(self, given: dict[str, Any], create: bool) -> tuple[Any, ...]:
        began, before, run = time.monotonic(), None, self.database.execute
        while not (taken := (create and run(_CREATE, given)) or run(_TAKE, {**given, "before": before})):
            if not (holder := run(_HOLDER, given)):
                if not create:
                    raise NoSuchSession
                continue
            token, host, connected = holder[0]
            before = token if connected is None or (host == self._id and token not in self.tokens) else None
            if connected is not None and before is None:
                # One that has lost its connection is soon either back or gone, so that is worth the wait.
                if time.monotonic() - began > _PATIENCE + (0 if connected else self._seconds / 4):
                    raise SessionBusy
                time.sleep(_POLL_SECONDS)
        return taken[0]

    def _stay_alive(self) -> None:
        if (now := time.monotonic()) > self._known_until:
            self.database.execute(_JOIN, {"host": self._id, "seconds": self._seconds})
            self._known_until = now + 2 * self._seconds / _BEATS_PER_LEASE
        with self._lock:
            if self._stop is None:
                stop = threading.Event()
                threading.Thread(
                    target=self._beat, args=(stop,), name="coderuntime-leases", daemon=True
                ).start()
                self._stop = stop

    def _beat(self, stop: threading.Event) -> None:
        """On a connection of its own, so that a busy pool can't cost the leases."""
        connection: Connection | None = None
        interval = self._seconds / _BEATS_PER_LEASE
        while not stop.is_set():
            with self._lock:
                now, held, last = time.monotonic(), list(self.tokens), self._last_token
                if self._stop is stop and not held and now > self._needed_until:
                    self._stop = None
                    break
            try:
                if connection is None or connection.closed:
                    connection = self.database.connect()
                    connection.execute(_BEGIN_BEATING)
                connection.execute(
                    _BEAT, {"host": self._id, "seconds": self._seconds, "held": held, "last": last}
                )
            except (psycopg.Error, OSError):  # Whoever writes next meets the same, and reports it.
                stop.wait(interval / 2)
            else:
                self._known_until = now + 2 * interval
                stop.wait(interval)
        if connection is not None:
            connection.close()
