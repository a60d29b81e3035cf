"""Take a task as far as it goes. Starting, going on after a pause and recovering are all this one path.

The store says where in the session's log the task began, before any of it runs. The log says the rest.
"""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from coderuntime import (
    CapabilityError,
    CodeRuntimeError,
    ConfigError,
    ReplayError,
    Result,
    SessionBusy,
    SessionError,
    WithPictures,
)
from coderuntime.api.conversations import Block, Conversations
from coderuntime.api.forms import RuntimeForms, SessionForms
from coderuntime.core import logs
from coderuntime.core.errors import LeaseLost, StoreUnavailable
from coderuntime.core.journal.store import Store
from coderuntime.serialize import result_to_json
from coderuntime.service import outcomes, task_log, task_pictures, terms
from coderuntime.service.attaching import Attaching
from coderuntime.service.contexts import Contexts, RequestContext
from coderuntime.service.feeds import Feed, Feeds
from coderuntime.service.labels import Labelling
from coderuntime.service.protocols import AgentLike
from coderuntime.service.rows import FINAL, SessionRow, Status, TaskRow, TaskSpan, now, stamp
from coderuntime.service.staging import staged
from coderuntime.service.store import TaskStore
from coderuntime.service.turns import Turn, Turns

_Values = dict[str, Any]

MOST_CRASHES = 5
PASSING = (SessionBusy, StoreUnavailable, LeaseLost)


@dataclass(slots=True)
class RunningTask:
    """A task that some thread is working on."""

    turn: Turn
    task_id: str
    feed: Feed | None = None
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
    turns: Turns
    logs: Store
    conversations: Conversations
    feeds: Feeds
    key: bytes | None
    labelling: Labelling
    contexts: Contexts
    on_end: Callable[[str], object]
    """Gets the id of each task that this server has ended."""

    def conversation(
        self, row: SessionRow, context: RequestContext | None, *, variables: bool | None = True
    ) -> Block:
        """The row's session: warm, new, or rebuilt from its log. `variables` is that of a block."""
        log = self.logs.log(row.id)
        if self.store.database.shared and log.is_leased():  # A block would wait for it, without a limit.
            raise SessionBusy(f"The session {row.id} is open elsewhere. Try again in a moment.")
        if row.started and not log.size():
            # A new log would forget what ran, and what the policy has counted.
            raise SessionError(f"The log of the session {row.id} is gone, so it can't go on. Open another.")
        keywords = terms.session_keywords(row.terms, self.runtime.limits)
        keywords |= {"id": row.id, "capabilities": self.agent.capabilities if self.agent else ()}
        block = self.conversations.block(
            self.runtime, row.id, begun=row.started, context=context, variables=variables, **keywords
        )
        block.owner = row.client
        return block

    def whereabouts(self, *, warm: bool) -> dict[str, str | None]:
        """The columns of a session's row that tell other servers whether this one has kept its worker."""
        if not self.store.database.shared:
            return {}
        return {"warm_on": self.turns.server if warm else None, "idle_since": now()}

    def make(self, job: RunningTask) -> None:
        """Ends the job's turn. Raises only for trouble that may pass, and then the task is tried again."""
        task, row = self.store.task(job.task_id), self.store.session(job.turn.session_id)
        if not (task and row) or task.status in FINAL or (task.status == "paused" and not task.cancelled_by):
            return self.turns.end(job.turn.token)  # Another server got there first.
        if task.cancelled_by:
            job.cancelled.set()
        try:
            outcome, changes = self._attempt(job, task, row)
            keep = bool(changes.get("staged") or row.lasting) and outcome["status"] != "paused"
            changes = {**changes, "review": None} if changes and changes["changes"] != row.changes else {}
            if job.session is not None and (keep or row.warm_on):
                changes |= self.whereabouts(warm=keep)
            self._let_go(job, keep=keep)
            self._settle(job, task, row, outcome, changes)
        finally:
            self.hide_feed(job)
            self._let_go(job, keep=False)

    def hide_feed(self, job: RunningTask) -> None:
        """Send the task's readers to the store, unless a later attempt has taken this one's place."""
        if self.feeds.live.get(job.task_id) is job.feed:
            self.feeds.live.pop(job.task_id, None)
        self.feeds.wake(job.task_id)

    def clear(self, session: SessionForms, turn: Turn) -> None:
        """End the open run of an earlier task, which failed and must not go on now."""
        if session.open_run:
            self.turns.confirm(turn)  # Or it could be the run of a later one.
            session.abandon()

    def _attempt(self, job: RunningTask, task: TaskRow, row: SessionRow) -> tuple[_Values, _Values]:
        """What the task came to, and what its session has staged, as values for their rows."""
        try:
            result = self._advance(job, task, row)
            outcome = {"status": _status(result), **result_columns(result)}
        except PASSING:
            raise
        except Exception as error:
            status = "cancelled" if task.cancelled_by else "failed"
            outcome = {"status": status, "error": _explain(error, task), **result_columns(None)}
        return outcome, {} if job.session is None or outcome["status"] == "paused" else _staged(job.session)

    def _advance(self, job: RunningTask, task: TaskRow, row: SessionRow) -> dict[str, Any] | None:
        """The task's result, or None if it was cancelled before it began."""
        if task.log_start is None and job.cancelled.is_set():
            return None
        log = self.logs.log(row.id)
        _, ended = task_log.progress(log, task.log_start, task.kind)
        if task.crashes >= MOST_CRASHES and not ended:
            raise ReplayError(
                f"A server stopped or lost its store {task.crashes} times during this task. It was given up."
            )
        if runs := not (ended or task.cancelled_by):
            terms.check_labels(row.terms, self.labelling)
        context = self.contexts.decrypt(row if task.context is None else task, needed=runs)
        try:
            block = self.conversation(row, context)
            session = block.__enter__()
            job.session, job.block = session, block
            # Only now is it certain. Until we had the lease, a server that lost its turn could still go on.
            begun, ended = task_log.progress(log, task.log_start, task.kind)
        except ReplayError:
            if not ended:
                self._leave_to_its_server(row)
                raise
        if ended:
            return task_log.recall(log, task.kind, self.key, self.runtime.limits.observation_chars)
        attaching, cancelled = Attaching.of(task, log), job.cancelled
        if not begun and (cancelled.is_set() or not attaching.is_open):
            self.clear(session, job.turn)
        if not begun and cancelled.is_set():
            return None
        feed = self._begin(job, task, row, task.log_start if begun or attaching.begun else log.size())

        @WithPictures
        def hear(event: Any) -> None:
            if event.kind == "picture":
                task_pictures.keep(self.store, task.id, event.outputs[0])
            feed.hear(event)
            self.feeds.wake(task.id, only_output=True)

        for upload in () if begun else attaching.write(session, self.store.uploads, hear, cancelled):
            if self._logged(upload)["status"] == "paused":
                return attaching.as_paused(upload)
        inputs = attaching.inputs()
        if task.kind == "code":
            if cancelled.is_set():
                return result_to_json(session.abandon()) if begun else None
            if begun:
                return self._logged(session.proceed(on_event=hear))
            return self._logged(session.run(task.text, inputs=inputs, on_event=hear))
        if cancelled.is_set() and session.open_run:
            session.abandon()
        if self.agent is None:
            raise ConfigError("The server was restarted without a model. Give it --base-url and --model.")
        if begun:
            return self.agent.resume(session, on_event=hear, cancel=cancelled).to_data()
        return self.agent.run(
            attaching.prompt(), session=session, inputs=inputs, on_event=hear, cancel=cancelled
        ).to_data()

    def _leave_to_its_server(self, row: SessionRow) -> None:
        """A session that can't be replayed lives on in its worker, so it waits for that busy server."""
        if row.warm_on and row.warm_on != self.turns.server and self.turns.is_at_work(row.warm_on):
            self.store.update_session(row.id, idle_since=now())
            raise SessionBusy("Only the server that has its session's worker can run it, and that is busy.")

    def _logged(self, result: Result) -> dict[str, Any]:
        """A run that lost its database or its lease has not failed. Its log says how it goes on."""
        if self.store.database.shared and result.error and result.error.kind == "audit":
            raise StoreUnavailable(result.error.message)
        return result_to_json(result)

    def _begin(self, job: RunningTask, task: TaskRow, row: SessionRow, log_start: int | None) -> Feed:
        attempt = task.attempts + 1
        started = {"started_at": task.started_at or now(), "log_start": log_start, "attempts": attempt}
        with self.turns.writing(job.turn):
            if not self.store.update_task(
                task.id, status="running", log_end=None, **result_columns(None), **started
            ):
                raise LeaseLost("It was cancelled just as it began.")
            if not row.started:
                self.store.update_session(row.id, started=True)
        limits = terms.session_keywords(row.terms, self.runtime.limits)["limits"] or self.runtime.limits
        feed = Feed.for_attempt(attempt, task.events, task.preview, limits.output_chars)
        job.feed = self.feeds.live[task.id] = feed
        self.feeds.wake(task.id, only_output=True)
        return feed

    def _let_go(self, job: RunningTask, *, keep: bool) -> None:
        with job.lock:
            block, job.block, job.session = job.block, None, None
        if block is not None:
            block.keep &= keep
            block.__exit__()

    def _settle(
        self, job: RunningTask, task: TaskRow, row: SessionRow, outcome: _Values, changes: _Values
    ) -> None:
        if job.feed is not None:
            outcome |= {"events": job.feed.save(), "preview": job.feed.preview}
        if size := self.logs.log(row.id).size():
            outcome["log_end"] = size
        outcome["finished_at"] = None if outcome["status"] == "paused" else now()
        told = self._told(task.id, row, outcome, changes["changes"]) if "changes" in changes else {}
        with self.turns.writing(job.turn, last=True):
            stored = self.store.update_task(task.id, **outcome)
            self.store.set_outcomes(told)
            if changes:
                self.store.update_session(row.id, **changes)
        for id in told:
            self.feeds.wake(id)
        if stored and outcome["status"] in FINAL:
            self.on_end(task.id)

    def _told(self, task_id: str, row: SessionRow, outcome: _Values, changes: str) -> outcomes.Outcomes:
        """What a task's end, with which its session's changes became `changes`, means for each task's own."""
        task, log = self.store.task(task_id), self.logs.log(row.id)
        if task is None or task.log_start is None or "log_end" not in outcome:
            return outcomes.after_review(self.store, log, changes, None)
        span = TaskSpan(task.id, task.log_start, outcome["log_end"], outcome["finished_at"], None)
        return outcomes.after_task(self.store, log, span, row.changes, changes)


def result_columns(result: dict[str, Any] | None) -> dict[str, str | None]:
    """The columns of a task's row that hold its result."""
    expiries = (datetime.fromisoformat(each["expires_at"]) for each in (result["pending"] if result else ()))
    first = min(expiries, default=None)
    return {"result": json.dumps(result) if result else None, "expires_at": stamp(first) if first else None}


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
    except PASSING:
        raise
    except (CodeRuntimeError, CapabilityError, OSError) as error:
        logs.logger().error(f"the staged changes could not be read: {error}", session=session.id)
        return {}


def _explain(error: Exception, task: TaskRow) -> str:
    if isinstance(error, (CodeRuntimeError, CapabilityError)):
        return str(error)
    logs.logger().error("a task failed in the server", task=task.id, exc_info=error)
    return f"The server failed with {type(error).__name__}. Its own log has the details."
