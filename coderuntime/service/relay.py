"""How servers that share a database hear of each other's doings.

Each looks several times a second. Unlike a notification, a look can't be missed during an outage, and
needs no connection of its own.
"""

import contextlib

from coderuntime.core.errors import LeaseLost
from coderuntime.service.attempts import RunningTask
from coderuntime.service.feeds import Feed, Feeds
from coderuntime.service.scheduler import Scheduler
from coderuntime.service.store import TaskStore
from coderuntime.service.turns import Turns


class Relay:
    """A running task's feed is stored in parts, which last as long as its turn. Its row then has it all."""

    def __init__(self, store: TaskStore, turns: Turns, scheduler: Scheduler, feeds: Feeds) -> None:
        self._store, self._turns, self._scheduler, self._feeds = store, turns, scheduler, feeds
        self._published: dict[str, int] = {}
        """By turn, the id of the last event that is stored."""
        self._revisions: dict[str, int] = {}

    def exchange(self) -> None:
        jobs = self._scheduler.jobs
        self._scheduler.look()
        self._hear(jobs)
        # A job is published from the second time that it is seen, which spares the short ones the writes.
        known = self._published
        self._published = {job.turn.token: known.get(job.turn.token, 0) for job in jobs}
        for job in jobs:
            if job.turn.token in known:
                with contextlib.suppress(LeaseLost):
                    self._publish(job)

    def feed(self, task_id: str, after: int) -> Feed | None:
        """Enough of the feed of a task that runs elsewhere to tell what followed `after`, if anything did."""
        query = (
            "SELECT part FROM feed_parts JOIN turns USING (token) WHERE task_id = ? AND last_id > ? "
            "ORDER BY last_id"
        )
        rows = self._store.database.execute(query, task_id, after).rows
        return Feed.of_parts([self._store.columns.loaded(task_id, each)["part"] for each in rows])

    def _hear(self, jobs: list[RunningTask]) -> None:
        """Wake the readers of the tasks that have changed, and stop our tasks that were cancelled."""
        ids = self._feeds.watched() | {job.task_id for job in jobs}
        found = {each["id"]: each for each in self._store.revisions(ids)}
        before, self._revisions = self._revisions, {id: each["revision"] for id, each in found.items()}
        for id in ids:
            if self._revisions.get(id) != before.get(id):
                self._feeds.wake(id)
        for job in jobs:
            if job.task_id in found and found[job.task_id]["cancelled_by"]:
                job.interrupt()

    def _publish(self, job: RunningTask) -> None:
        token, feed, database = job.turn.token, job.feed, self._store.database
        if feed is None or (part := feed.part_after(self._published[token])) is None:
            return
        (stored,) = self._store.columns.stored(job.task_id, {"part": part.text})
        with self._turns.writing(job.turn):
            query = "INSERT INTO feed_parts (token, last_id, part) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
            database.execute(query, token, part.last_id, stored)
            if part.last_dropped:
                query = "DELETE FROM feed_parts WHERE token = ? AND last_id <= ?"
                database.execute(query, token, part.last_dropped)
            self._store.update_task(job.task_id, preview=feed.preview)
        self._published[token] = part.last_id
