"""The right to append to one log in PostgreSQL.

Each write is one statement, which does nothing unless the log's row still has our token. When nobody knows
whether one arrived, it is sent again, and the first may yet turn up after later ones. So one that adds
lines names the size that it expects, and any other has a number that must not be lower than the last.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from coderuntime.core.errors import AuditError, LeaseLost, NoSuchSession, SessionBusy, StoreUnavailable
from coderuntime.stores.tables import ROW_BYTES

if TYPE_CHECKING:
    from coderuntime.stores.database import Connection
    from coderuntime.stores.postgres import PostgresLog

T = TypeVar("T")

_MOST_UNSYNCED = 256 << 10
_TRIES = 4

_OURS = "id = %(id)s AND token = %(token)s"
HELD = f"""held AS (
    UPDATE coderuntime_logs SET changes = %(change)s WHERE {_OURS} AND changes <= %(change)s RETURNING id
)"""
_GROW = """
    UPDATE coderuntime_logs SET size = size + length($4::bytea)
    WHERE id = $1 AND token = $2 AND size = $3 RETURNING id
"""
# $5 has the values end to end, and $6 says "digest start length" of each.
_SMALL_VALUES = """, small AS (
        INSERT INTO coderuntime_values SELECT id, part[1], 0, substr($5::bytea, part[2]::int, part[3]::int)
        FROM held, unnest(string_to_array($6::text, ',')) AS entry, string_to_array(entry, ' ') AS part
        ON CONFLICT DO NOTHING
    )
"""
_NO_WAIT_FOR_DISK = "set_config('synchronous_commit', 'off', true)"
_APPEND = {
    (lines, values, durable): f"WITH held AS ({grow}){_SMALL_VALUES * values} {last} FROM held".encode()
    for lines, last in ((False, "SELECT"), (True, "INSERT INTO coderuntime_lines SELECT id, $3, $4"))
    for values in (False, True)
    for durable, grow in ((False, f"{_GROW}, {_NO_WAIT_FOR_DISK}"), (True, _GROW))
}
_PUT = f"""
    WITH {HELD}, part AS (
        INSERT INTO coderuntime_values SELECT id, %(digest)s, %(start)s, %(data)b FROM held
        ON CONFLICT DO NOTHING RETURNING 1
    ) SELECT (SELECT count(*) FROM part) FROM held
"""
# It gives -1 if no log holds the value yet.
_SHARE = f"""
    WITH {HELD}, known AS (
        SELECT digest FROM coderuntime_shared WHERE digest = %(digest)s AND start = 0 FOR KEY SHARE
    ), added AS (
        INSERT INTO coderuntime_shares SELECT id, digest FROM held, known ON CONFLICT DO NOTHING RETURNING 1
    ) SELECT (SELECT count(*) FROM known) + (SELECT count(*) FROM added) - 1 FROM held
"""
_PUT_SHARED = "INSERT INTO coderuntime_shared VALUES (%s, %s, %b) ON CONFLICT DO NOTHING"
_DROP = f"""
    WITH {HELD}, gone AS (DELETE FROM coderuntime_values USING held WHERE log = id AND digest = %(digest)s),
    unshared AS (DELETE FROM coderuntime_shares USING held WHERE log = id AND digest = %(digest)s)
    SELECT (
        SELECT coalesce(sum(length(data)), 0) FROM coderuntime_all_values
        WHERE log = id AND digest = %(digest)s
    ) FROM held
"""
_CUT = f"""
    WITH held AS (
        UPDATE coderuntime_logs SET size = %(size)s WHERE {_OURS} AND changes <= %(change)s RETURNING id
    ), gone AS (DELETE FROM coderuntime_lines USING held WHERE log = id AND start >= %(size)s),
    shortened AS (
        UPDATE coderuntime_lines SET data = substr(data, 1, (%(size)s - start)::int) FROM held
        WHERE log = id AND start < %(size)s AND start + length(data) > %(size)s
    ) SELECT 1 FROM held
"""
_SIZE = f"SELECT size FROM coderuntime_logs WHERE {_OURS}"
_VALUE_BYTES = "SELECT coalesce(sum(length(data)), 0) FROM coderuntime_all_values WHERE log = %(id)s"
_MARK = (
    f"UPDATE coderuntime_logs SET waits_until = greatest(waits_until, %(until)s) WHERE {_OURS} RETURNING 1"
)
_UNMARK = f"UPDATE coderuntime_logs SET waits_until = NULL WHERE {_OURS} RETURNING 1"
_RELEASE = (
    f"UPDATE coderuntime_logs SET host = NULL, token = NULL WHERE {_OURS} RETURNING {_NO_WAIT_FOR_DISK}"
)


class PostgresLease:
    """It keeps what the server has not yet put on its disk, and sends that again if a crash has lost it."""

    def __init__(self, log: "PostgresLog", *, create: bool) -> None:
        self._log, self._host, self._database = log, log.store.host, log.store.database
        try:
            self._token, self._id, self.size = self._host.take(log.name, create=create)
        except SessionBusy:
            raise SessionBusy(f"The session {log.session} is open elsewhere. Wait for it to end.") from None
        except NoSuchSession:
            raise NoSuchSession(f"There is no session {log.session} in {log.store}.") from None
        self._ours = {"id": self._id, "token": self._token}
        self._lock, self._changes = threading.RLock(), itertools.count(1)
        self._unsynced, self._furthest = bytearray(), self.size
        """`_furthest` is the size if even the writes that failed have arrived."""
        self._unsent_values: dict[str, bytes] = {}
        self._unsynced_values: dict[str, bytes] = {}
        self._kept_value_bytes, self._failing = 0, False

    def append(self, lines: bytearray, durable: bool = False) -> None:
        self.check()
        with self._lock:
            while lines:
                count = len(lines) if len(lines) <= ROW_BYTES else lines.rfind(b"\n", 0, ROW_BYTES) + 1
                data = bytes(lines[: count or ROW_BYTES])
                sync = durable or len(self._unsynced) + self._kept_value_bytes + len(data) > _MOST_UNSYNCED
                self._write(data, sync)
                count = len(data)
                # No call between these, so Ctrl-C can't land between them.
                self._unsynced += data
                self.size += count
                del lines[:count]
                if sync:
                    self._forget_synced()

    def put_value(self, digest: str, data: bytes, *, packed: bool = False) -> bool:
        self.check()
        if packed:  # It goes with the next lines, which are the first that can name it.
            with self._lock:
                if self._kept_value_bytes > ROW_BYTES:
                    self.sync()
                self._unsent_values[digest] = self._unsynced_values[digest] = bytes(data)
                self._kept_value_bytes += len(data)
            return True
        if len(data) <= ROW_BYTES:
            return bool(self.change(_PUT, digest=digest, start=0, data=data))
        with self._lock:
            return bool(
                self._ask(self._database.repeatable, partial(self._put_rows, digest, memoryview(data)))
            )

    def share_value(self, digest: str, data: bytes) -> bool:
        added = self.change(_SHARE, digest=digest)
        while added < 0:  # Again if the last other log let go of it meanwhile.
            with self._lock:
                added = self._ask(
                    self._database.repeatable, partial(self._put_shared, digest, memoryview(data))
                )
        return bool(added)

    def drop_value(self, digest: str) -> int:
        with self._lock:
            size = self.change(_DROP, digest=digest)
            self._unsynced_values.pop(digest, None)
            return size + len(self._unsent_values.pop(digest, b""))

    def value_bytes(self) -> int:
        with self._lock:
            return self.change(_VALUE_BYTES) + sum(map(len, self._unsent_values.values()))

    def cut(self, size: int) -> None:
        with self._lock:
            self.sync()
            self.change(_CUT, size=size)
            self.change(f"WITH {HELD} SELECT 1 FROM held")  # Lines have no number to make the cut outdated.
            self.size = self._furthest = size

    def check(self) -> object:
        """It costs no round trip, since each write checks for itself."""
        if self._token not in self._host.tokens:
            raise self._lost()
        return self._id

    def sync(self) -> None:
        self.check()
        with self._lock:
            if self._unsynced or self._unsynced_values:
                self._write(b"", True)
                self._forget_synced()

    def mark_waiting(self, until: int) -> None:
        self.change(_MARK, until=until)

    def unmark_waiting(self, marks: Collection[int]) -> None:
        self.change(_UNMARK)

    def release(self) -> None:
        try:  # Where this fails, or would, the heartbeat frees the log later.
            if self._token in self._host.tokens and not self._failing:
                with contextlib.suppress(AuditError):
                    self.sync()
                    self._database.execute(_RELEASE, self._ours)
        finally:
            self._host.tokens.discard(self._token)

    def _write(self, data: bytes, durable: bool) -> None:
        self._furthest, self._failing = max(self._furthest, self.size + len(data)), True
        if not self._send(self.size, data, self._unsent_values, durable):
            self._catch_up(bytes(self._unsynced) + data, durable)
        self._unsent_values, self._failing = {}, False

    def _catch_up(self, wanted: bytes, durable: bool) -> None:
        """The server has more than we thought, as an answer was lost, or less, as it has crashed."""
        synced = self.size - len(self._unsynced)
        for _ in range(_TRIES):
            if not synced <= (size := self.change(_SIZE)) <= self._furthest:
                break
            if self._send(size, wanted[size - synced :], self._unsynced_values, durable):
                return
        raise AuditError(
            f"The log {self._log} is not as this process left it, as after a restore from a backup or a "
            "failover that lost commits. Open a new session."
        )

    def _send(self, start: int, data: bytes, values: dict[str, bytes], durable: bool) -> bool:
        given = [self._id.to_bytes(8), self._token.to_bytes(8), start.to_bytes(8), data]
        if values:
            starts = itertools.accumulate(map(len, values.values()), initial=1)
            entries = (f"{name} {at} {len(values[name])}" for name, at in zip(values, starts, strict=False))
            given += [b"".join(values.values()), ",".join(entries).encode()]
        return bool(self._ask(self._database.count, _APPEND[bool(data), bool(values), durable], given))

    def _forget_synced(self) -> None:
        self._unsynced, self._unsynced_values, self._kept_value_bytes = bytearray(), {}, 0

    def _put_rows(self, digest: str, data: memoryview, connection: "Connection") -> bool:
        """If we stop halfway through sending a row, the server must end the transaction, which locks the log.

        It does so only while it waits for a statement's first message. In a prepared one that is the row.
        """
        for start in range(0, len(data), ROW_BYTES):
            row = {"digest": digest, "start": start, "data": data[start : start + ROW_BYTES]}
            if (added := connection.execute(_PUT, self._numbered(row), prepare=True).fetchone()) is None:
                raise self._lost()
            if not added[0]:
                return False
        return True

    def _put_shared(self, digest: str, data: memoryview, connection: "Connection") -> int:
        for start in range(0, len(data) or 1, ROW_BYTES):
            connection.execute(_PUT_SHARED, [digest, start, data[start : start + ROW_BYTES]], prepare=True)
        if (added := connection.execute(_SHARE, self._numbered({"digest": digest})).fetchone()) is None:
            raise self._lost()
        return int(added[0])

    def change(self, statement: str, **given: Any) -> int:
        self.check()
        with self._lock:
            if not (rows := self._ask(self._database.execute, statement, self._numbered(given))):
                raise self._lost()
        return int(rows[0][0])

    def _ask(self, how: Callable[..., T], *arguments: Any) -> T:
        try:
            return how(*arguments)
        except StoreUnavailable:
            if self._host.gives_up_leases:
                self._host.tokens.discard(self._token)
            raise

    def _numbered(self, given: dict[str, Any]) -> dict[str, Any]:
        return {**self._ours, **given, "change": next(self._changes)}

    def _lost(self) -> LeaseLost:
        self._host.tokens.discard(self._token)
        return LeaseLost(
            f"This process no longer holds the log {self._log}: another has taken it over, or it was "
            "removed. Nothing more runs here. Close the session, and resume it to go on."
        )
