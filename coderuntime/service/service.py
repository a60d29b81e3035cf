"""What the service does, apart from HTTP: accept, decide, cancel and review."""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from coderuntime import (
    Approval,
    AuditError,
    CapabilityError,
    CodeRuntimeError,
    PermissionDenied,
    Runtime,
    SessionBusy,
)
from coderuntime.api.conversations import Conversations
from coderuntime.api.forms import RuntimeForms, SessionForms
from coderuntime.api.options import new_id
from coderuntime.core import logs as server_log
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.journal.folder import FolderStore
from coderuntime.core.journal.store import Store
from coderuntime.core.session.approvals import decide_each
from coderuntime.service import outcomes, terms
from coderuntime.service.access import Access
from coderuntime.service.attempts import PASSING, Attempts
from coderuntime.service.chores import Chore
from coderuntime.service.contexts import Contexts
from coderuntime.service.cursors import Cursors
from coderuntime.service.database import Database
from coderuntime.service.feeds import Feed, Feeds
from coderuntime.service.findings import KeptFindings
from coderuntime.service.labels import Labelling
from coderuntime.service.models import Decision, NewSession, NewTask
from coderuntime.service.notices import Notices
from coderuntime.service.protocols import AgentLike
from coderuntime.service.refusals import BadField, Refusal, try_later
from coderuntime.service.relay import Relay
from coderuntime.service.rows import FINAL, SessionRow, Status, TaskRow, now
from coderuntime.service.scheduler import Scheduler
from coderuntime.service.scopes import EVERYTHING, SINGLE, Scope
from coderuntime.service.shares import Shares
from coderuntime.service.sqlite import SqliteDatabase
from coderuntime.service.staging import digest, staged
from coderuntime.service.store import TaskStore
from coderuntime.service.tokens import Caller, Tokens
from coderuntime.service.turns import Turn, Turns
from coderuntime.service.upkeep import Upkeep
from coderuntime.service.uploads import DEFAULT_FOLDER, UploadLimits
from coderuntime.service.webhook import Webhook
from coderuntime.stores.opening import open_store

if TYPE_CHECKING:
    from coderuntime.service.metrics import Metrics
    from coderuntime.stores.postgres import PostgresStore

_SUMMARY_CHARS = 200
_RELAY_SECONDS = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceOptions:
    """`key` is that of the logs, and `root` the folder of caps.fs. Every session gets `labels`."""

    tokens: Tokens = field(default_factory=lambda: Tokens(secrets.token_hex()))
    workers: int = 8
    spare_workers: int | None = None
    max_queue: int = 1000
    """For each client."""
    idle_sessions: int = 200
    labels: Mapping[str, str] = field(default_factory=dict)
    allow_labels: Collection[str] = ()
    """Those that a request may set although the server's rules use them."""
    key: bytes | None = None
    secret: Secret | None = None
    """If given, the task store is encrypted."""
    root: Path | None = None
    upload_folder: str = DEFAULT_FOLDER
    upload_limits: UploadLimits = field(default_factory=UploadLimits)
    webhook: Webhook | None = None
    upkeep_seconds: float = 2


class Service:
    """Starts on the tasks in its store at once. Any thread may call it."""

    def __init__(self, runtime: RuntimeForms[Any], agent: AgentLike | None, options: ServiceOptions) -> None:
        self.runtime, self.agent, self.options = runtime, agent, options
        clients = options.tokens.clients
        self._labelling = Labelling(options.labels, runtime._rule_labels(), options.allow_labels, clients)
        for approver in options.tokens.approvers:
            self._labelling.check_approver(approver)
        self._contexts = Contexts(options.secret, clients)
        self.logs, self.feeds = open_store(runtime.audit, options.secret), Feeds()
        database = _database(self.logs)
        cipher = options.secret.cipher("tasks") if options.secret else None
        self.store = TaskStore(database, cipher, options.upload_limits)
        self.unlimited = Access(self.store, EVERYTHING)
        """For the server itself, and for a ticket. A route has `access`."""
        self._cursors = Cursors(self.store.shared_key("cursors"))
        shares = Shares(clients, options.workers, options.spare_workers)
        self._turns = Turns(database, database.lease_seconds, shares)
        _warn_of_strangers(self.store, clients)
        self._conversations = _conversations(runtime, options.idle_sessions, database.shared)
        parts = self.store, self._turns, self.logs, self._conversations, self.feeds
        self.findings = KeptFindings(database, self.logs, options.key)
        self.metrics = metrics = self._make_metrics() if options.tokens.has_scraper else None
        on_end, on_try = (metrics.task_ended, metrics.tried_webhook) if metrics else (_ignore, _ignore)
        self._attempts = Attempts(
            runtime, agent, *parts, options.key, self._labelling, self._contexts, on_end
        )
        self._notices = Notices(database, options.webhook, on_try) if options.webhook else None
        outcomes.tell_old_tasks(self.store, self.logs)
        self._scheduler = Scheduler(self._attempts, options.workers)
        self._relay = Relay(self.store, self._turns, self._scheduler, self.feeds)
        self._upkeep = Upkeep(self._attempts, self._scheduler)
        self._scheduler.mend()
        self._chores = [
            Chore("heartbeat", min(options.upkeep_seconds, database.lease_seconds / 5), self._scheduler.mend),
            Chore("upkeep", options.upkeep_seconds, self._upkeep.do),
            Chore("reviews", options.upkeep_seconds, self._finish_reviews),
            *([Chore("relay", _RELAY_SECONDS, self._relay.exchange)] if database.shared else []),
            *([Chore("webhook", options.upkeep_seconds, self._notices.send)] if self._notices else []),
        ]

    def access(self, caller: Caller) -> Access:
        sees_all = not caller.labels and (caller.client is None or not self._labelling.has_named_clients)
        return Access(self.store, self._labelling.scope(caller), None if sees_all else self._cursors)

    def stored_feed(self, task_id: str, after: int) -> tuple[Status | None, Feed | None]:
        """The status of a task that is not running here, and its feed if that may have news after `after`."""
        if self.store.status(task_id) == "running":
            return "running", self._relay.feed(task_id, after)
        task = self.store.task(task_id)
        return (task.status, Feed(task.events)) if task else (None, None)

    def submit(self, body: NewTask, key: str | None, client: str) -> str:
        """The task's id. The task is on the disk by then, with the id of the session that it will have."""
        terms.check_task(body, self.runtime.limits, self.agent is not None)
        terms.check_context(body)
        id, scope = new_id(), Scope(client)
        keyed, older = self._idempotency(body, key, client)
        own = None if body.session_id else self._new_session(id, body, client, lasting=False)
        task = TaskRow(
            id=id,
            session_id=body.session_id or id,
            kind="task" if body.code is None else "code",
            text=(text := body.code or body.task or ""),
            summary=text[:_SUMMARY_CHARS],
            inputs=json.dumps(body.inputs),
            created_at=now(),
            client=client,
            context=None if own else self._contexts.encrypt(body.context, client, id),
            **keyed,
        )
        # Under the session's lock, its tasks are stored in the order of their places in the queue.
        with self.store.transaction(*filter(None, (task.key, body.session_id))):
            if earlier := self.store.with_key(task, *older):
                return _repeated(*earlier)
            if own is not None:
                self.store.add(own)
            elif (row := self.store.session(task.session_id, scope)) is None:
                raise BadField("There is no such session. Open one with POST /api/sessions.", "session_id")
            else:
                _require_open(row)
            self._require_room(scope)
            if body.uploads:
                folder = body.upload_folder or self.options.upload_folder
                task = replace(task, attached=self.store.uploads.for_task(task, body.uploads, folder))
            self.store.add(task)
            self.store.uploads.hand_over(task)
        self._scheduler.call()
        return id

    def cancel(self, task_id: str, by: str) -> None:
        task = self.unlimited.task(task_id)
        if task.status not in FINAL:
            self._scheduler.cancel(task, by)
        elif task.status != "cancelled":
            raise Refusal(409, f"The task has already ended, as {task.status}.")

    def decide(
        self, task_id: str, answers: Sequence[tuple[str, Decision]], by: str
    ) -> Sequence[Exception | None]:
        """Why each answer was not taken, or None. The task goes on once all its requests have an answer."""
        given = [(id, Approval(each.approved, by, each.reason, "http")) for id, each in answers]
        with self._scheduler.holding(self._paused(task_id).session_id) as turn:
            task = self._paused(task_id)
            faults = decide_each(self.logs.log(task.session_id), given, self.options.key)
            with contextlib.suppress(AuditError):  # The answers stand in the log, where upkeep finds them.
                self._upkeep.catch_up(task, turn)
        return faults

    def open_session(self, body: NewSession, key: str | None, client: str) -> str:
        terms.check_context(body)
        keyed, older = self._idempotency(body, key, client)
        row = self._new_session(new_id(), body, client, lasting=True, **keyed)
        with self.store.transaction(row.key or row.id):
            if earlier := self.store.with_key(row, *older):
                return _repeated(*earlier)
            self.store.add(row)
        return row.id

    def close_session(self, session_id: str) -> None:
        with self._at_rest(session_id) as (row, _):
            with self.store.transaction(session_id):
                self._require_no_tasks(session_id)
                self.store.update_session(row.id, closed=True)
            if not row.staged:
                self._conversations.end(session_id)

    def reset_session(self, session_id: str) -> None:
        with self._at_rest(session_id) as (row, turn):
            _require_open(row)
            with self._opened(row, turn) as session:
                session.reset()

    def review(
        self, session_id: str, outcome: Literal["committed", "discarded"], by: str, seen: str | None
    ) -> None:
        """`seen` is the digest of the changes as they were shown. Only a discard may do without."""
        with self._at_rest(session_id) as (row, turn):
            if row.reviewing:
                self._finish_review(row, turn)
                row = self.unlimited.session(row.id)
            if not row.staged:
                raise Refusal(409, "No changes are staged.")
            with self._opened(row, turn, commits=outcome == "committed") as session:
                current, unbound = staged(session), seen is None and outcome == "discarded"
                if not current["staged"] or not (unbound or digest(current["changes"]) == seen):
                    self._store_changes(turn, current, None)
                    raise Refusal(409, "These are not the changes that were reviewed. Look at them again.")
                review = {"outcome": outcome, "by": by, "at": now(), "files": current["staged"]}
                with self._turns.writing(turn):  # Should this server die, another finishes from here.
                    self.store.update_session(row.id, reviewing=json.dumps(review))
                try:
                    (session.commit if outcome == "committed" else session.discard)()
                    if self.metrics:
                        self.metrics.reviewed(outcome)
                finally:
                    self._store_changes(turn, staged(session), review)

    def close(self, grace: float = 0) -> int:
        """Returns how many tasks are still running. If any are, the store stays open for them."""
        self.feeds.close()
        left = self._scheduler.close(grace)
        for part in (self._notices, self.findings, self.metrics):
            if part is not None:
                part.close()
        for chore in self._chores:
            chore.stop()
        self._conversations.close()
        if not left:
            self.store.close()
        return left

    def _make_metrics(self) -> "Metrics":
        from coderuntime.service.metrics import Metrics

        return Metrics(self.store, self.logs, self.options.workers, lambda: len(self._scheduler.jobs))

    def _new_session(self, id: str, body: NewSession, client: str, **columns: Any) -> SessionRow:
        columns |= terms.session_terms(body, self.runtime.limits, self._labelling, client)
        context = self._contexts.encrypt(body.context, client, id)
        return SessionRow(id=id, created_at=now(), context=context, **columns)

    def _idempotency(
        self, body: NewSession, key: str | None, client: str
    ) -> tuple[dict[str, Any], list[str]]:
        """The columns by which a repeated request is known, and its fingerprints under older tokens."""
        if key is None:
            return {}, []
        fields = body.model_dump(exclude_defaults=True, exclude={"context"})
        forms = [fields]
        if body.context is not None:
            forms = [fields | {"context": each} for each in self._contexts.digests(body.context, client)]
        first, *older = (
            hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest() for each in forms
        )
        key = key if client == SINGLE else f"{client}\n{key}"  # No header can hold a line end.
        return {"key": key, "fingerprint": first}, older

    def _require_room(self, scope: Scope) -> None:
        """Where clients share the approvers' list, what waits there counts too, or one could flood it."""
        held = self.store.count_waiting(scope=scope) if self._labelling.has_named_clients else 0
        if (total := held + self.store.count("queued", scope)) >= self.options.max_queue:
            why = f" {held} of them wait for an approver. Cancel or discard those you don't need."
            raise try_later(429, f"The queue is full: {total} tasks of yours are waiting.{why * bool(held)}")

    def _paused(self, task_id: str) -> TaskRow:
        task = self.unlimited.task(task_id)
        if task.status != "paused" or task.cancelled_by:
            raise Refusal(409, f"The task waits for no approval: it is {task.status}.")
        return task

    def _require_no_tasks(self, session_id: str) -> None:
        if self.store.has_open_tasks(session_id):
            raise Refusal(409, "The session has a task that has not ended. Wait for it, or cancel it.")

    @contextlib.contextmanager
    def _at_rest(self, session_id: str) -> Iterator[tuple[SessionRow, Turn]]:
        self._require_no_tasks(self.unlimited.session(session_id).id)
        with self._scheduler.holding(session_id) as turn:
            self._require_no_tasks(session_id)
            yield self.unlimited.session(session_id), turn

    def _finish_reviews(self) -> None:
        """Those that a server began, and then died or lost its store."""
        for id in self.store.sessions_in_review():
            with contextlib.suppress(Refusal, SessionBusy), self._scheduler.holding(id, 0) as turn:
                if (row := self.store.session(id)) and row.reviewing:
                    self._finish_review(row, turn)

    def _finish_review(self, row: SessionRow, turn: Turn) -> None:
        """It applies and drops nothing. It only stores whether the review went through."""
        try:
            with self._opened(row, turn) as session:
                self._store_changes(turn, staged(session), json.loads(row.reviewing or "null"))
        except PASSING:
            raise
        except (CodeRuntimeError, Refusal, OSError):  # Its next task or review fails too, and says why.
            with self._turns.writing(turn):
                self.store.update_session(row.id, reviewing=None)

    def _store_changes(self, turn: Turn, columns: dict[str, Any], begun: outcomes.Outcome | None) -> None:
        """`begun` is a review, which went through if nothing is staged any more."""
        if review := None if columns["staged"] else begun:
            columns = columns | {"review": json.dumps(review)}
        told = outcomes.after_review(self.store, self.logs.log(turn.session_id), columns["changes"], review)
        with self._turns.writing(turn):
            self.store.update_session(turn.session_id, reviewing=None, **columns)
            self.store.set_outcomes(told)
        for id in told:
            self.feeds.wake(id)

    @contextlib.contextmanager
    def _opened(self, row: SessionRow, turn: Turn, *, commits: bool = False) -> Iterator[SessionForms]:
        """For what needs no variables, so that it works even where they can't be had."""
        if commits:  # It makes calls, as a task does.
            terms.check_labels(row.terms, self._labelling)
        context = self._contexts.decrypt(row, needed=commits)
        with (block := self._attempts.conversation(row, context, variables=None)) as session:
            try:
                self._turns.confirm(turn)  # Now that we have the lease too, no task has run since `row`.
                self._attempts.clear(session, turn)
                yield session
            except (CapabilityError, PermissionDenied) as error:
                raise Refusal(409, str(error)) from None
            finally:
                row = self.store.session(row.id) or row
                block.keep &= bool(row.staged or (row.lasting and not row.closed))
                if whereabouts := self._attempts.whereabouts(warm=block.keep):
                    self.store.update_session(row.id, **whereabouts)


def _database(logs: Store) -> Database:
    """Tasks are kept beside the logs."""
    logs.make()
    if isinstance(logs, FolderStore):
        return SqliteDatabase(logs.folder)
    from coderuntime.service.postgres import PostgresDatabase

    store = cast("PostgresStore", logs)
    store.host.gives_up_leases = True  # Or after a brief outage, the log would say that the task had failed.
    return PostgresDatabase(store.database)


def _conversations(runtime: RuntimeForms[Any], most_idle: int, shared: bool) -> Conversations:
    """Among several servers, an idle session must let go of its log. One on a cluster does so by closing."""
    if shared and not isinstance(runtime, Runtime):
        return Conversations(most_idle=0)
    return Conversations(most_idle=most_idle, shared=shared)


def _warn_of_strangers(store: TaskStore, clients: Collection[str]) -> None:
    for client, count in store.queued_by_client().items():
        if client not in clients:
            server_log.logger().warning(
                f"{count} tasks of {client or 'CODERUNTIME_TOKEN'} stay queued, since this server has no "
                "token for that client. Give it one, or have an approver cancel them."
            )


def _ignore(_: object) -> None:
    pass


def _repeated(id: str, same_body: bool) -> str:
    if not same_body:
        raise Refusal(409, "This Idempotency-Key came with another body before. Use a new key.")
    return id


def _require_open(row: SessionRow) -> None:
    if row.closed or not row.lasting:
        raise Refusal(409, f"The session {row.id} takes no more tasks. Open one with POST /api/sessions.")
