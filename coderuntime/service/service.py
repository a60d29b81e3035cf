"""What the service does, apart from HTTP: accept, decide, cancel and review."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from coderuntime import Approval, AuditError, CapabilityError, PermissionDenied, SessionBusy, SessionError
from coderuntime.api.conversations import Conversations
from coderuntime.api.forms import RuntimeForms, SessionForms
from coderuntime.api.options import new_id
from coderuntime.audit.prune import prune_mark
from coderuntime.core import logs
from coderuntime.core.journal.folder import FolderStore
from coderuntime.service import task_log, terms
from coderuntime.service.attempts import Attempts
from coderuntime.service.feeds import Feeds
from coderuntime.service.models import Decision, NewSession, NewTask, RequestBody
from coderuntime.service.protocols import AgentLike
from coderuntime.service.refusals import BadField, Refusal, try_later
from coderuntime.service.scheduler import Scheduler
from coderuntime.service.staging import digest, staged
from coderuntime.service.store import FINAL, SessionRow, TaskRow, TaskStore, now


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceOptions:
    """`key` is that of the logs, and `root` the folder of caps.fs. Every session gets `labels`."""

    workers: int = 8
    max_queue: int = 1000
    idle_sessions: int = 200
    labels: Mapping[str, str] = field(default_factory=dict)
    key: bytes | None = None
    root: Path | None = None
    upkeep_seconds: float = 2


class Service:
    """Starts on the tasks in its store at once. Any thread may call it."""

    def __init__(self, runtime: RuntimeForms[Any], agent: AgentLike | None, options: ServiceOptions) -> None:
        self.runtime, self.agent, self.options = runtime, agent, options
        self.store, self.logs, self.feeds = TaskStore(runtime.audit), FolderStore(runtime.audit), Feeds()
        self._conversations = Conversations(most_idle=options.idle_sessions)
        self._attempts = Attempts(
            runtime, agent, self.store, self.logs, self._conversations, self.feeds, options.key
        )
        self._scheduler = Scheduler(self._attempts, options.workers)
        self._pruned_size = 0
        self._closing = threading.Event()
        self._scheduler.mend()
        self._keeper = threading.Thread(target=self._keep_up, name="coderuntime-upkeep", daemon=True)
        self._keeper.start()

    def task(self, task_id: str) -> TaskRow:
        if (task := self.store.task(task_id)) is None:
            raise Refusal(404, f"There is no task {task_id[:100]!r}.")
        return task

    def session(self, session_id: str) -> SessionRow:
        if (row := self.store.session(session_id)) is None:
            raise Refusal(404, f"There is no session {session_id[:100]!r}.")
        return row

    def submit(self, body: NewTask, key: str | None) -> str:
        """The task's id. The task is on the disk by then, with the id of the session that it will have."""
        terms.check_task(body, self.runtime.limits, self.agent is not None)
        id, fingerprint = new_id(), key and _fingerprint(body)
        own = (
            None
            if body.session_id
            else SessionRow(id=id, lasting=False, terms=self._terms(body), created_at=now())
        )
        task = TaskRow(
            id=id,
            session_id=body.session_id or id,
            kind="task" if body.code is None else "code",
            text=body.code or body.task or "",
            inputs=json.dumps(body.inputs),
            created_at=now(),
            key=key,
            fingerprint=fingerprint,
        )
        with self.store.transaction():
            if key and (earlier := self.store.task(key, by="key")):
                return _repeated(earlier, fingerprint)
            if own is not None:
                self.store.add(own)
            elif (row := self.store.session(task.session_id)) is None:
                raise BadField("There is no such session. Open one with POST /api/sessions.", "session_id")
            else:
                _require_open(row)
            if self.store.count("queued") >= self.options.max_queue:
                raise try_later(429, f"The queue is full: {self.options.max_queue} tasks are waiting.")
            self.store.add(task)
        self._scheduler.pump()
        return id

    def cancel(self, task_id: str, by: str) -> None:
        task = self.task(task_id)
        if task.status not in FINAL:
            self._scheduler.cancel(task, by)
        elif task.status != "cancelled":
            raise Refusal(409, f"The task has already ended, as {task.status}.")

    def decide(self, task_id: str, request_id: str, decision: Decision, by: str) -> None:
        """The task goes on once all of its requests have an answer."""
        with self._scheduler.holding(self._paused(task_id).session_id):
            task = self._paused(task_id)
            approval = Approval(decision.approved, by, decision.reason, "http")
            try:
                self.runtime.decide(task.session_id, request_id, approval)
            except SessionBusy as error:
                raise try_later(409, str(error)) from None
            except SessionError as error:
                raise Refusal(409, str(error)) from None
            self._catch_up(task)

    def open_session(self, body: NewSession, key: str | None) -> str:
        fingerprint = key and _fingerprint(body)
        row = SessionRow(
            id=new_id(),
            lasting=True,
            terms=self._terms(body),
            created_at=now(),
            key=key,
            fingerprint=fingerprint,
        )
        with self.store.transaction():
            if key and (earlier := self.store.session(key, by="key")):
                return _repeated(earlier, fingerprint)
            self.store.add(row)
        return row.id

    def close_session(self, session_id: str) -> None:
        with self._at_rest(session_id) as row:
            with self.store.transaction():
                self._require_no_tasks(session_id)
                self.store.update(row, closed=True)
            if not row.staged:
                self._conversations.end(session_id)

    def reset_session(self, session_id: str) -> None:
        with self._at_rest(session_id) as row:
            _require_open(row)
            with self._opened(row) as session:
                session.reset()

    def review(
        self, session_id: str, outcome: Literal["committed", "discarded"], by: str, seen: str = ""
    ) -> None:
        with self._at_rest(session_id) as row:
            if not row.staged:
                raise Refusal(409, "No changes are staged.")
            with self._opened(row) as session:
                if outcome == "discarded":
                    session.discard()
                elif digest((current := staged(session))["changes"]) == seen:
                    session.commit()
                else:
                    self.store.update(row, **current)
                    raise Refusal(409, "These are not the changes that were reviewed. Look at them again.")
                review = {"outcome": outcome, "by": by, "at": now(), "files": row.staged}
                self.store.update(row, **staged(session), review=json.dumps(review))

    def close(self, grace: float = 0) -> int:
        """Returns how many tasks are still running. If any are, the store stays open for them."""
        self._closing.set()
        self.feeds.close()
        self._keeper.join()
        left = self._scheduler.close(grace)
        self._conversations.close()
        if not left:
            self.store.close()
        return left

    def _terms(self, body: NewSession) -> str:
        return terms.session_terms(body, self.runtime.limits, self.options.labels)

    def _paused(self, task_id: str) -> TaskRow:
        task = self.task(task_id)
        if task.status != "paused" or task.cancelled_by:
            raise Refusal(409, f"The task waits for no approval: it is {task.status}.")
        return task

    def _require_no_tasks(self, session_id: str) -> None:
        if self.store.has_open_tasks(session_id):
            raise Refusal(409, "The session has a task that has not ended. Wait for it, or cancel it.")

    @contextlib.contextmanager
    def _at_rest(self, session_id: str) -> Iterator[SessionRow]:
        self._require_no_tasks(self.session(session_id).id)
        with self._scheduler.holding(session_id):
            self._require_no_tasks(session_id)
            yield self.session(session_id)

    @contextlib.contextmanager
    def _opened(self, row: SessionRow) -> Iterator[SessionForms]:
        with (block := self._attempts.conversation(row)) as session:
            try:
                if session.open_run:  # That of a task which failed.
                    session.abandon()
                yield session
            except (CapabilityError, PermissionDenied) as error:
                raise Refusal(409, str(error)) from None
            finally:
                row = self.store.session(row.id) or row
                block.keep &= bool(row.staged or (row.lasting and not row.closed))

    def _catch_up(self, task: TaskRow) -> None:
        """Bring a paused task up to date with its log, where `coderuntime approve` may have answered too."""
        log, result = self.logs.log(task.session_id), json.loads(task.result or "{}")
        try:
            size, answered = log.size(), task_log.answered(log, task.log_start or 0)
            waiting = [each for each in result["pending"] if each["id"] not in answered]
        except (AuditError, OSError):  # The next attempt fails, and says why.
            size, waiting = None, []
        if waiting and not task.cancelled_by and not any(_past(each["expires_at"]) for each in waiting):
            self.store.update(task, log_end=size, result=json.dumps(result | {"pending": waiting}))
        else:
            self.store.update(task, status="queued", result=None)
        self.feeds.wake(task.id)

    def _keep_up(self) -> None:
        while not self._closing.wait(self.options.upkeep_seconds):
            try:
                self._scheduler.mend()
                self._wake_paused()
                self._forget_pruned()
            except Exception:
                logs.logger().exception("upkeep failed")

    def _wake_paused(self) -> None:
        for each in self.store.paused():
            changed = self.logs.log(each["session_id"]).size() != each["log_end"]
            if changed or each["cancelled_by"] or _past(each["expires_at"]):
                with contextlib.suppress(Refusal), self._scheduler.holding(each["session_id"], patience=0):
                    if (task := self.task(each["id"])).status == "paused":
                        self._catch_up(task)

    def _forget_pruned(self) -> None:
        """Pruning is how a tenant's data is erased, so the store must not keep a copy."""
        if (size := prune_mark(self.logs)) and size != self._pruned_size:
            self.store.forget([id for id in self.store.started_sessions() if not self.logs.log(id).size()])
            self._pruned_size = size


def _fingerprint(body: RequestBody) -> str:
    return hashlib.sha256(
        json.dumps(body.model_dump(exclude_defaults=True), sort_keys=True).encode()
    ).hexdigest()


def _repeated(earlier: TaskRow | SessionRow, fingerprint: str | None) -> str:
    if earlier.fingerprint != fingerprint:
        raise Refusal(409, "This Idempotency-Key came with another body before. Use a new key.")
    return earlier.id


def _require_open(row: SessionRow) -> None:
    if row.closed or not row.lasting:
        raise Refusal(409, f"The session {row.id} takes no more tasks. Open one with POST /api/sessions.")


def _past(moment: str | None) -> bool:
    return moment is None or datetime.fromisoformat(moment) <= datetime.now(UTC)
