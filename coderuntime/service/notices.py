"""Tell the webhook of each task that waits. This only watches the store, so no task ever waits for it.

A notice has a row for as long as its task waits. A server claims a try by putting off the next one, so only
one makes it, and another follows if that server dies.
"""

import asyncio
import json
import random
import threading
from collections.abc import Callable
from typing import Any

from coderuntime.core import logs
from coderuntime.service.database import Database
from coderuntime.service.rows import now
from coderuntime.service.store import WAITING
from coderuntime.service.webhook import DeliveryLoop, Webhook

_AT_ONCE, _LONGEST_PAUSE, _POLL_SECONDS = 8, 600, 0.1
_KIND = "CASE WHEN status = 'paused' THEN 'approval' ELSE 'review' END"
# Each pause of a task ends an attempt of its own.
_WANTED = f"""(
    SELECT 'msg_' || id || '_' || attempts || '_' || {_KIND} AS id, id AS task_id, {_KIND} AS kind FROM tasks
    WHERE {WAITING} AND CASE WHEN status = 'paused' THEN cancelled_by IS NULL ELSE outcome IS NOT NULL END
) w"""


class Notices:
    def __init__(self, database: Database, webhook: Webhook, on_try: Callable[[bool], object]) -> None:
        self._database, self._webhook, self._on_try = database, webhook, on_try
        self._closing = threading.Event()

    def send(self) -> None:
        """Deliver those that are due."""
        self._catch_up()
        while not self._closing.is_set() and (claimed := [*filter(self._claim, self._due())]):
            with asyncio.Runner(loop_factory=DeliveryLoop) as runner:
                runner.run(self._try_all(claimed))

    def close(self) -> None:
        """Give up the tries that are under way. They are made again."""
        self._closing.set()

    def _catch_up(self) -> None:
        self._database.execute(f"DELETE FROM notices WHERE id NOT IN (SELECT id FROM {_WANTED})")
        self._database.execute(
            f"INSERT INTO notices (id, created_at, tries, due_at) SELECT id, ?, 0, 0 FROM {_WANTED} "
            "WHERE id NOT IN (SELECT id FROM notices) ORDER BY id ON CONFLICT DO NOTHING",
            now(),
        )

    def _due(self) -> list[dict[str, Any]]:
        return self._database.read(
            f"SELECT w.id, task_id, kind, created_at, tries FROM notices n JOIN {_WANTED} ON w.id = n.id "
            f"WHERE due_at <= {self._database.clock} ORDER BY due_at, created_at LIMIT {_AT_ONCE}"
        )

    def _claim(self, notice: dict[str, Any]) -> bool:
        lapse = f"{self._database.clock} + {2 * self._webhook.timeout_seconds}"
        query = (
            f"UPDATE notices SET tries = tries + 1, due_at = {lapse} "
            "WHERE id = ? AND tries = ? AND due_at IS NOT NULL"
        )
        return bool(self._database.execute(query, notice["id"], notice["tries"]).changed)

    async def _try_all(self, claimed: list[dict[str, Any]]) -> None:
        deliver = self._webhook.deliver
        tries = {asyncio.create_task(deliver(each["id"], self._body(each))): each for each in claimed}
        while tries and not self._closing.is_set():
            ended, _ = await asyncio.wait(tries, timeout=_POLL_SECONDS)
            for each in ended:
                self._settle(tries.pop(each), each.result())

    def _body(self, notice: dict[str, Any]) -> bytes:
        data = {"task_id": notice["task_id"], "url": f"{self._webhook.page}/#task={notice['task_id']}"}
        event = {"type": f"{notice['kind']}.waiting", "timestamp": notice["created_at"], "data": data}
        return json.dumps(event).encode()

    def _settle(self, notice: dict[str, Any], failure: str | None) -> None:
        self._on_try(failure is None)
        if failure is None:
            self._database.execute("UPDATE notices SET due_at = NULL WHERE id = ?", notice["id"])
            return
        pause = pause_after(notice["tries"] + 1, self._webhook.first_retry_seconds)
        logs.logger().warning(
            f"the webhook for the task {notice['task_id']} failed: {failure}. Next try in {pause:.0f} s."
        )
        query = f"UPDATE notices SET due_at = {self._database.clock} + ? WHERE id = ? AND tries = ?"
        self._database.execute(f"{query} AND due_at IS NOT NULL", pause, notice["id"], notice["tries"] + 1)


def pause_after(failures: int, first: float) -> float:
    """It varies, so that notices which failed together don't all come back together."""
    return float(min(first * 2 ** min(failures - 1, 30), _LONGEST_PAUSE) * random.uniform(0.8, 1))
