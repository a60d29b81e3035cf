"""Keep the task store in step with what happens outside this server: answers, expiry, closing and pruning."""

import contextlib
import json

from coderuntime import AuditError
from coderuntime.audit.prune import prune_mark
from coderuntime.service import task_log
from coderuntime.service.attempts import Attempts, result_columns
from coderuntime.service.refusals import Refusal
from coderuntime.service.rows import TaskRow, now
from coderuntime.service.scheduler import Scheduler
from coderuntime.service.turns import Turn

_LOGS_AT_A_TIME = 200


class Upkeep:
    def __init__(self, attempts: Attempts, scheduler: Scheduler) -> None:
        self._attempts, self._scheduler = attempts, scheduler
        self._store, self._logs = attempts.store, attempts.logs
        self._looked_up_to = self._prune_mark = 0

    def do(self) -> None:
        self._wake_paused()
        self._let_go_of_closed()
        self._store.drop_contexts()
        self._store.uploads.sweep()
        self._forget_pruned()

    def catch_up(self, task: TaskRow, turn: Turn) -> None:
        """Bring a paused task up to date with its log, where `coderuntime approve` may have answered too."""
        log, result = self._logs.log(task.session_id), json.loads(task.result or "{}")
        try:
            size, answered = log.size(), task_log.answered(log, task.log_start or 0)
            waiting = [each for each in result["pending"] if each["id"] not in answered]
        except (AuditError, OSError):  # The next attempt fails, and says why.
            size, waiting = None, []
        columns = result_columns(result | {"pending": waiting})
        with self._attempts.turns.writing(turn):
            if task.cancelled_by or (columns["expires_at"] or "") <= now():
                self._store.update_task(task.id, status="queued", **result_columns(None))
            else:
                self._store.update_task(task.id, log_end=size, **columns)
        self._attempts.feeds.wake(task.id)

    def _wake_paused(self) -> None:
        """The logs are looked at in rotation, so that many paused tasks cost no more than a few."""
        some = self._store.paused(self._looked_up_to, _LOGS_AT_A_TIME)
        self._looked_up_to = some[-1]["seq"] if len(some) == _LOGS_AT_A_TIME else 0
        changed = [each for each in some if self._logs.log(each["session_id"]).size() != each["log_end"]]
        for each in changed + self._store.paused_in_vain():
            with contextlib.suppress(Refusal), self._scheduler.holding(each["session_id"], 0) as turn:
                if (task := self._store.task(each["id"])) and task.status == "paused":
                    self.catch_up(task, turn)

    def _let_go_of_closed(self) -> None:
        for id in self._store.finished_with(self._attempts.turns.server):
            self._attempts.conversations.end(id)
            self._store.update_session(id, warm_on=None)

    def _forget_pruned(self) -> None:
        """Pruning is how a tenant's data is erased, so the store must not keep a copy."""
        if (mark := prune_mark(self._logs)) and mark != self._prune_mark:
            self._store.forget([id for id in self._store.started_sessions() if not self._logs.log(id).size()])
            self._prune_mark = mark
