"""Take a task as far as it goes. Starting, going on after a pause and recovering are all this one path.

The store says where in the session's log the task began, before any of it runs. The log says the rest.
"""

import json
import sqlite3
import threading
from dataclasses import dataclass, field
from typing import Any

from coderuntime import CapabilityError, CodeRuntimeError, ConfigError, ReplayError, SessionBusy, SessionError
from coderuntime.api.conversations import Block, Conversations
from coderuntime.api.forms import RuntimeForms, SessionForms
from coderuntime.core import logs
from coderuntime.core.journal.store import Store
from coderuntime.serialize import result_to_json
from coderuntime.service import task_log, terms
from coderuntime.service.feeds import Feed, Feeds
from coderuntime.service.protocols import AgentLike
from coderuntime.service.staging import staged
from coderuntime.service.store import SessionRow, Status, TaskRow, TaskStore, now

MOST_CRASHES = 5


@dataclass(slots=True)
class RunningTask:
    """A task that some thread is working on."""

    task_id: str
    session_id: str
    cancelled: threading.Event = field(default_factory=threading.Event)
    session: SessionForms | None = None
    block: Block | None = None
    """These two are set while the job has the session."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def interrupt(self) -> None:
        """A run that is just starting can miss this, so callers repeat it until the job is over."""
        self.cancelled.set()
        with self.lock:  # Or it could reach the session's next task.
            if self.session is not None:
                self.session.cancel()


@dataclass(frozen=True, slots=True)
class Attempts:
    runtime: RuntimeForms[Any]
    agent: AgentLike | None
    store: TaskStore
    logs: Store
    conversations: Conversations
    feeds: Feeds
    key: bytes | None

    def conversation(self, row: SessionRow) -> Block:
        """The row's session: warm, new, or rebuilt from its log."""
        if row.started and not self.logs.log(row.id).size():
            # A new log would forget what ran, and what the policy has counted.
            raise SessionError(f"The log of the session {row.id} is gone, so it can't go on. Open another.")
        keywords = terms.session_keywords(row.terms, self.runtime.limits)
        keywords |= {"id": row.id, "capabilities": self.agent.capabilities if self.agent else ()}
        return self.conversations.block(self.runtime, row.id, begun=row.started, variables=True, **keywords)

    def make(self, job: RunningTask) -> None:
        """Raises only for trouble that may pass, and then the task is tried again."""
        task, row = self.store.task(job.task_id), self.store.session(job.session_id)
        assert task is not None and row is not None
        if task.cancelled_by:
            job.cancelled.set()
        outcome: dict[str, Any]
        changes: dict[str, Any] = {}
        try:
            try:
                result = self._advance(job, task, row)
                outcome = {"status": _status(result), "result": result and json.dumps(result)}
                if job.session is not None and outcome["status"] != "paused":
                    changes = _staged(job.session)
            except (SessionBusy, sqlite3.Error):
                raise
            except Exception as error:
                outcome = {"status": "cancelled" if task.cancelled_by else "failed", "result": None}
                outcome["error"] = _explain(error, task)
            keep = bool(changes.get("staged") or row.lasting) and outcome["status"] != "paused"
            self._let_go(job, keep=keep)
            self._settle(task, row, outcome, changes)
        finally:
            self.feeds.live.pop(task.id, None)
            self.feeds.wake(task.id)
            self._let_go(job, keep=False)

    def _advance(self, job: RunningTask, task: TaskRow, row: SessionRow) -> dict[str, Any] | None:
        """The task's result, or None if it was cancelled before it began."""
        log = self.logs.log(row.id)
        begun = ended = False
        if task.log_start is not None:
            begun, ended = task_log.progress(log, task.log_start, task.kind)
        if not begun and job.cancelled.is_set():
            return None
        if task.crashes >= MOST_CRASHES and not ended:
            raise ReplayError(
                f"The server stopped {task.crashes} times during this task, so it was given up."
            )
        try:
            block = self.conversation(row)
            session = block.__enter__()
            job.session, job.block = session, block
        except ReplayError:
            if not ended:
                raise
        if ended:
            return task_log.recall(log, task.kind, self.key, self.runtime.limits.observation_chars)
        if not begun and session.open_run:  # An earlier task's, which failed and must not go on now.
            session.abandon()
        feed = self._begin(task, row, task.log_start if begun else log.size())

        def hear(event: Any) -> None:
            feed.hear(event)
            self.feeds.wake(task.id)

        cancelled, inputs = job.cancelled, json.loads(task.inputs)
        if task.kind == "code":
            if cancelled.is_set():
                return result_to_json(session.abandon()) if begun else None
            if begun:
                return result_to_json(session.proceed(on_event=hear))
            return result_to_json(session.run(task.text, inputs=inputs, on_event=hear))
        if cancelled.is_set() and session.open_run:
            session.abandon()
        if self.agent is None:
            raise ConfigError("The server was restarted without a model. Give it --base-url and --model.")
        if begun:
            return self.agent.resume(session, on_event=hear, cancel=cancelled).to_data()
        return self.agent.run(
            task.text, session=session, inputs=inputs, on_event=hear, cancel=cancelled
        ).to_data()

    def _begin(self, task: TaskRow, row: SessionRow, log_start: int | None) -> Feed:
        attempt = task.attempts + 1
        started = {"started_at": task.started_at or now(), "log_start": log_start, "attempts": attempt}
        with self.store.transaction():
            self.store.update(task, status="running", log_end=None, result=None, **started)
            if not row.started:
                self.store.update(row, started=True)
        feed = self.feeds.live[task.id] = Feed.for_attempt(attempt, task.events, task.preview)
        self.feeds.wake(task.id)
        return feed

    def _let_go(self, job: RunningTask, *, keep: bool) -> None:
        with job.lock:
            block, job.block, job.session = job.block, None, None
        if block is not None:
            block.keep &= keep
            block.__exit__()

    def _settle(
        self, task: TaskRow, row: SessionRow, outcome: dict[str, Any], changes: dict[str, Any]
    ) -> None:
        if (feed := self.feeds.live.get(task.id)) is not None:
            outcome |= {"events": feed.save(), "preview": _storable(feed.preview)}
        if size := self.logs.log(row.id).size():
            outcome["log_end"] = size
        with self.store.transaction():
            self.store.update(task, **outcome, finished_at=None if outcome["status"] == "paused" else now())
            if changes and changes["changes"] != row.changes:
                self.store.update(row, **changes, review=None)


def _status(result: dict[str, Any] | None) -> Status:
    if result is None:
        return "cancelled"
    if "stop_reason" in result:
        ending, ok = result["stop_reason"], result["stop_reason"] == "finished"
        ok = ok and (not result["checks"] or result["verified"] is True)
    else:
        ending, ok = result["error"]["kind"] if result["error"] else result["status"], result["ok"]
    return "done" if ok else ending if ending in ("paused", "cancelled") else "failed"


def _staged(session: SessionForms) -> dict[str, Any]:
    """The task's result stands even if its changes can't be listed."""
    try:
        return staged(session)
    except (CodeRuntimeError, CapabilityError, OSError) as error:
        logs.logger().error(f"the staged changes could not be read: {error}", session=session.id)
        return {}


def _explain(error: Exception, task: TaskRow) -> str:
    if isinstance(error, (CodeRuntimeError, CapabilityError)):
        return _storable(str(error))
    logs.logger().error("a task failed in the server", task=task.id, exc_info=error)
    return f"The server failed with {type(error).__name__}. Its own log has the details."


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
