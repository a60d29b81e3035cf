"""The queue. A session serves one task or one request at a time, on whichever server has its turn.

A turn lapses unless its server renews it. What a server stores under a turn, it stores only while it still
has that turn, so one that wakes from a long sleep changes nothing. The log's lease does the same for effects.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from coderuntime.api.options import new_id
from coderuntime.core.errors import LeaseLost
from coderuntime.service.database import Database
from coderuntime.service.rows import OPEN, now
from coderuntime.service.scopes import SINGLE
from coderuntime.service.shares import Shares

_HEAD_START_SECONDS = 2
"""For this long, a task is left to the server that has its session warm."""
# These two ask for a range. Given `=`, PostgreSQL looks for a long queue by going through all tasks by age.
_READY = f"""
    FROM tasks t JOIN sessions s ON s.id = t.session_id
    WHERE t.client = ? AND t.status BETWEEN 'queued' AND 'queued' AND s.reviewing IS NULL
    AND (s.warm_on IS NULL OR s.warm_on = ? OR (s.idle_since < ? AND t.created_at < ?))
    AND NOT EXISTS (SELECT 1 FROM turns WHERE session_id = t.session_id)
    AND NOT EXISTS (SELECT 1 FROM tasks WHERE session_id = t.session_id AND status IN {OPEN} AND seq < t.seq)
    ORDER BY t.status, t.seq LIMIT ?
"""
_WAITING = """
    SELECT column1 AS client FROM (VALUES {}) known WHERE (
        SELECT client = column1 AND status = 'queued' FROM tasks
        WHERE (client, status) >= (column1, 'queued') ORDER BY client, status LIMIT 1
    )
"""
"""One look into the index for each client, however long its queue."""
_RUNNING = (
    "SELECT server, (SELECT client FROM tasks WHERE id = task_id) AS client FROM turns WHERE task_id <> ''"
)
_TAKE = "INSERT INTO turns (session_id, task_id, token, server, lapses_at)"


@dataclass(frozen=True, slots=True)
class Turn:
    session_id: str
    task_id: str | None
    token: str


class Turns:
    """One server's view. The caller makes each token, so that it knows of a turn before the store does.

    It starts only the tasks of the clients in `shares`. Another's stay queued, for a server that knows it.
    """

    def __init__(self, database: Database, seconds: float, shares: Shares | None = None) -> None:
        self._shares = shares or Shares([SINGLE], workers=1)
        self._choosing = threading.Lock() if len(self._shares.clients) > 1 else contextlib.nullcontext()
        self.server = new_id()
        self._database, self._seconds = database, seconds
        self._renewed_at, self._lenient_until = time.monotonic(), 0.0
        self._lapse = f"{database.clock} + {float(seconds)}"

    def ready(self, most: int) -> int:
        """How many tasks this server could start now."""
        found = 0
        for client in self._next_clients():
            if found < most:
                found += len(
                    self._database.execute(f"SELECT 1 {_READY}", *self._asking(client, most - found)).rows
                )
        return found

    def take_next(self, token: str) -> Turn | None:
        """That of the next client's oldest queued task which waits for no other in its session."""
        with self._choosing:  # Or two workers would go by the same counts.
            for client in self._next_clients():
                if turn := self._take_oldest(client, token):
                    self._shares.serve(client)
                    return turn
        return None

    def take(self, turn: Turn) -> bool:
        """False if someone has that session's turn."""
        query = f"{_TAKE} VALUES (?, ?, ?, ?, {self._lapse}) ON CONFLICT DO NOTHING"
        values = turn.session_id, turn.task_id, turn.token, self.server
        return bool(self._database.execute(query, *values).changed)

    def confirm(self, turn: Turn) -> None:
        """Raises LeaseLost. In a transaction, the turn then stays ours until the end of it."""
        self._require(f"UPDATE turns SET lapses_at = {self._lapse} WHERE token = ?", turn)

    @contextlib.contextmanager
    def writing(self, turn: Turn, *, last: bool = False) -> Iterator[None]:
        """A transaction that happens only if the turn is still ours. With `last`, it ends the turn too."""
        with self._database.transaction():
            if last:
                self._require("DELETE FROM turns WHERE token = ?", turn)
            else:
                self.confirm(turn)
            yield

    def end(self, token: str) -> None:
        self._database.execute("DELETE FROM turns WHERE token = ?", token)

    def is_at_work(self, server: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM turns WHERE server = ? LIMIT 1", server).rows)

    def renew(self) -> set[str]:
        """Gives the tokens of the turns that this server has."""
        self._database.execute(f"UPDATE turns SET lapses_at = {self._lapse} WHERE server = ?", self.server)
        mine = self._database.execute("SELECT token FROM turns WHERE server = ?", self.server)
        before, self._renewed_at = self._renewed_at, time.monotonic()
        if self._renewed_at - before > self._seconds / 2:  # If the database was away, nobody could renew.
            self._lenient_until = self._renewed_at + self._seconds / 2
        return {each["token"] for each in mine.rows}

    def recover(self) -> None:
        """End the turns that other servers let lapse. Queue again each running task that nobody runs."""
        if time.monotonic() >= self._lenient_until:
            lapsed = f"DELETE FROM turns WHERE lapses_at < {self._database.clock} AND server <> ?"
            self._database.execute(lapsed, self.server)
        self._database.execute(
            "UPDATE tasks SET status = 'queued', crashes = crashes + 1, revision = revision + 1 "
            "WHERE status = 'running' AND NOT EXISTS (SELECT 1 FROM turns WHERE task_id = tasks.id)"
        )

    def _next_clients(self) -> Sequence[str]:
        if len(clients := self._shares.clients) == 1:
            return clients
        waiting = self._database.execute(_WAITING.format(", ".join(["(?)"] * len(clients))), *clients).rows
        running = self._database.execute(_RUNNING).rows if waiting else []
        here = Counter(each["client"] for each in running if each["server"] == self.server)
        everywhere = Counter(each["client"] for each in running)
        return self._shares.in_order([each["client"] for each in waiting], here, everywhere)

    def _take_oldest(self, client: str, token: str) -> Turn | None:
        # Where another server was quicker, the update changes nothing, but tells that from an empty queue.
        query = (
            f"{_TAKE} SELECT t.session_id, t.id, ?, ?, {self._lapse} {_READY} "
            "ON CONFLICT (session_id) DO UPDATE SET server = turns.server"
        )
        while self._database.execute(query, token, self.server, *self._asking(client, 1)).changed:
            mine = self._database.execute("SELECT session_id, task_id FROM turns WHERE token = ?", token)
            if mine.rows:
                return Turn(**mine.rows[0], token=token)
        return None

    def _asking(self, client: str, most: int) -> tuple[str, str, str, str, int]:
        before = now(-_HEAD_START_SECONDS)
        return client, self.server, before, before, most

    def _require(self, query: str, turn: Turn) -> None:
        if not self._database.execute(query, turn.token).changed:
            raise LeaseLost("This server was out of touch with the task store, and another has taken over.")
