"""Whose turn it is. The store is the queue; a session serves one task or one request at a time."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from coderuntime.core import logs
from coderuntime.service.attempts import Attempts, RunningTask
from coderuntime.service.refusals import try_later
from coderuntime.service.store import FINAL, TaskRow, now

_PATIENCE_SECONDS = 5


class Scheduler:
    def __init__(self, attempts: Attempts, workers: int) -> None:
        self._attempts, self._store, self._workers = attempts, attempts.store, workers
        self._changed = threading.Condition()
        self._jobs: dict[str, RunningTask] = {}
        self._held: set[str] = set()
        self._closing = threading.Event()
        self._inbox: SimpleQueue[RunningTask | None] = SimpleQueue()
        for _ in range(workers):
            # Daemons, unlike an executor's: a task that outlasts a shutdown is resumed at the next start.
            threading.Thread(target=self._serve, name="coderuntime-task", daemon=True).start()

    def pump(self) -> None:
        """Start what can be started."""
        with self._changed:
            if self._closing.is_set() or len(self._jobs) >= self._workers:
                return
            for task_id, session_id in self._store.ready(self._workers + len(self._held)):
                if len(self._jobs) < self._workers and session_id not in self._held:
                    self._inbox.put(self._claim(task_id, session_id))

    def mend(self) -> None:
        """Take up what a crash or a failed write left behind, and repeat any cancellation."""
        with self._changed:
            self._store.requeue(but=self._jobs)
            jobs = list(self._jobs.values())
        for job in jobs:
            if job.cancelled.is_set():
                job.interrupt()
        self.pump()

    @contextmanager
    def holding(self, session_id: str, patience: float = _PATIENCE_SECONDS) -> Iterator[None]:
        """Have a session's turn."""
        with self._changed:
            if not self._changed.wait_for(lambda: session_id not in self._held, patience):
                raise try_later(
                    409, f"The session {session_id} is busy. Try again when its task has stopped."
                )
            self._held.add(session_id)
        try:
            yield
        finally:
            self._release(session_id)

    def cancel(self, task: TaskRow, by: str) -> None:
        """Returns when the task has stopped, or after a few seconds. It will stop even across a restart."""
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < give_up:
            running, ours = self._try_cancel(task.id, by)
            if ours is not None:
                self._work(ours)  # Here, since every worker may be busy for a long time.
            elif running is not None:
                running.interrupt()
            with self._changed:
                if (latest := self._store.task(task.id)) is None or latest.status in FINAL:
                    break
                self._changed.wait(0.05)
        self._attempts.feeds.wake(task.id)
        self.pump()

    def close(self, grace: float) -> int:
        """Start nothing more, and wait for running tasks. Returns how many are still running."""
        self._closing.set()
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs, grace)
            for _ in range(self._workers):
                self._inbox.put(None)
            return len(self._jobs)

    def _try_cancel(self, task_id: str, by: str) -> tuple[RunningTask | None, RunningTask | None]:
        """The job that another thread has, or else one that the caller must now do."""
        with self._changed:
            task = self._store.task(task_id)
            if task is None or task.status in FINAL:
                return None, None
            if task.id not in self._jobs and task.log_start is None:
                self._store.update(task, status="cancelled", cancelled_by=by, finished_at=now())
                return None, None
            if task.cancelled_by is None:
                self._store.update(task, cancelled_by=by)
            if task.session_id in self._held:
                return self._jobs.get(task.id), None
            return None, self._claim(task.id, task.session_id)

    def _claim(self, task_id: str, session_id: str) -> RunningTask:
        job = self._jobs[task_id] = RunningTask(task_id, session_id)
        self._held.add(session_id)
        return job

    def _release(self, session_id: str, task_id: str = "") -> None:
        with self._changed:
            self._held.discard(session_id)
            self._jobs.pop(task_id, None)
            self._changed.notify_all()
        try:
            self.pump()
        except Exception as error:  # `mend` pumps again.
            logs.logger().error(f"the queue could not be read: {error}")

    def _serve(self) -> None:
        for job in iter(self._inbox.get, None):
            self._work(job)

    def _work(self, job: RunningTask) -> None:
        try:
            self._attempts.make(job)
        except Exception as error:
            logs.logger().warning(f"the task {job.task_id} will be tried again: {error}")
            self._closing.wait(1)
        finally:
            self._release(job.session_id, job.task_id)
