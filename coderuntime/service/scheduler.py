"""One server's workers, and the turns that they and its requests have."""

import contextlib
import threading
import time
from collections.abc import Iterator

from coderuntime import AuditError
from coderuntime.api.options import new_id
from coderuntime.core import logs
from coderuntime.service.attempts import Attempts, RunningTask
from coderuntime.service.refusals import try_later
from coderuntime.service.rows import FINAL, TaskRow
from coderuntime.service.turns import Turn

_PATIENCE_SECONDS, _POLL_SECONDS = 5, 0.05


class Scheduler:
    def __init__(self, attempts: Attempts, workers: int) -> None:
        self._attempts, self._store, self._turns = attempts, attempts.store, attempts.turns
        self._workers = self._idle = workers
        self._calls = 0
        """How many workers are to look at the queue."""
        self._tokens: set[str] = set()
        """Of the turns that some thread has or is asking for."""
        self._jobs: dict[str, RunningTask] = {}
        lock = threading.RLock()
        self._called, self._released = threading.Condition(lock), threading.Condition(lock)
        self._closing = threading.Event()
        for _ in range(workers):
            # Daemons, unlike an executor's: a task that outlasts a shutdown goes on from its log.
            threading.Thread(target=self._serve, name="coderuntime-task", daemon=True).start()

    @property
    def jobs(self) -> list[RunningTask]:
        return list(self._jobs.values())

    def call(self, workers: int = 1) -> None:
        """That many tasks may have become ready."""
        with self._called:
            self._calls = min(self._calls + workers, self._workers)
            self._called.notify(workers)

    def look(self) -> None:
        """Start the tasks that became ready without this server's knowing."""
        if self._idle and not self._closing.is_set():
            self.call(self._turns.ready(self._idle))

    def mend(self) -> None:
        """Keep our turns, take up what a crash or a failed write left behind, and repeat any cancellation."""
        jobs, ours = self.jobs, self._turns.renew()
        for token in ours - self._tokens:
            self._turns.end(token)
        for job in jobs:
            if job.turn.token not in ours:
                self._attempts.hide_feed(job)
            if job.cancelled.is_set():
                job.interrupt()
        self._turns.recover()
        self.look()

    @contextlib.contextmanager
    def holding(self, session_id: str, patience: float = _PATIENCE_SECONDS) -> Iterator[Turn]:
        """Have a session's turn."""
        give_up = time.monotonic() + patience
        with self._token() as token:
            while not self._turns.take(turn := Turn(session_id, None, token)):
                if time.monotonic() >= give_up:
                    raise try_later(
                        409, f"The session {session_id} is busy. Try again when its task has stopped."
                    )
                self._await_release()
            try:
                yield turn
            finally:
                self._end(turn)

    def cancel(self, task: TaskRow, by: str) -> None:
        """Returns when the task has stopped, or after a few seconds. It will stop even across a restart."""
        give_up = time.monotonic() + _PATIENCE_SECONDS
        if self._store.cancel_if_waiting(task.id, by):
            self._attempts.on_end(task.id)
        elif task.cancelled_by is None:
            self._store.update_task(task.id, cancelled_by=by)
        while self._store.status(task.id) not in (*FINAL, None) and time.monotonic() < give_up:
            for job in self.jobs:
                if job.task_id == task.id:
                    job.interrupt()
            with self._token() as token:
                if self._turns.take(turn := Turn(task.session_id, task.id, token)):
                    self._work(turn)  # Here, since every worker may be busy for a long time.
                    continue
            self._await_release()
        self._attempts.feeds.wake(task.id)
        self.call()

    def close(self, grace: float) -> int:
        """Start nothing more, and wait for running tasks. Returns how many are left to other servers."""
        with self._released:
            self._closing.set()
            self._called.notify_all()
            self._released.wait_for(lambda: not self._tokens, grace)
            self._released.wait_for(lambda: self._tokens <= self._jobs.keys(), _PATIENCE_SECONDS)
            left = self.jobs
        with contextlib.suppress(AuditError):  # Then their turns lapse.
            for job in left:
                self._turns.end(job.turn.token)
        return len(left)

    @contextlib.contextmanager
    def _token(self) -> Iterator[str]:
        self._tokens.add(token := new_id())
        try:
            yield token
        finally:
            with self._released:
                self._tokens.discard(token)
                self._released.notify_all()

    def _await_release(self) -> None:
        with self._released:
            self._released.wait(_POLL_SECONDS)

    def _serve(self) -> None:
        while self._await_call():
            with contextlib.suppress(AuditError):  # `mend` reports it, and calls again.
                while self._work_on_next():
                    pass
            with self._called:
                self._idle += 1

    def _work_on_next(self) -> bool:
        with self._token() as token:
            if self._closing.is_set() or (turn := self._turns.take_next(token)) is None:
                return False
            self._work(turn)
            return True

    def _await_call(self) -> bool:
        with self._called:
            self._called.wait_for(lambda: self._calls or self._closing.is_set())
            if self._closing.is_set():
                return False
            self._calls, self._idle = self._calls - 1, self._idle - 1
            return True

    def _work(self, turn: Turn) -> None:
        assert turn.task_id is not None
        job = self._jobs[turn.token] = RunningTask(turn, turn.task_id)
        try:
            self._attempts.make(job)
        except Exception as error:
            logs.logger().warning(f"the task {turn.task_id} will be tried again: {error}")
            self._closing.wait(1)
            self._end(turn)
        finally:
            del self._jobs[turn.token]

    def _end(self, turn: Turn) -> None:
        with contextlib.suppress(AuditError):  # Then `mend` ends it.
            self._turns.end(turn.token)
        self.call()
