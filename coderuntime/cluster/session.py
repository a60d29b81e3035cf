"""`RaySession`: a session that lives in an actor, and outlives it through its log."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from coderuntime import AuditError, Changes, Limits, Result, SessionBusy, SessionError
from coderuntime.api.forms import SessionForms
from coderuntime.cluster import jobs
from coderuntime.cluster.actor import ActorLost
from coderuntime.cluster.exchange import CRASHED, ActorCall
from coderuntime.cluster.fleet import Fleet, Place
from coderuntime.cluster.pickling import request
from coderuntime.core.errors import StoreUnavailable
from coderuntime.core.gate.run import Run
from coderuntime.core.threads import Threads

T = TypeVar("T")
_UNLOGGED = ("context", "capabilities", "approver")


class RaySession(SessionForms):
    """Made by `RayPool.session` and `RayPool.resume`. Its methods are those of `Session`."""

    _facts: jobs.SessionFacts

    def __init__(self, fleet: Fleet, threads: Threads, options: Mapping[str, Any]) -> None:
        super().__init__(threads)
        self._fleet = fleet
        self._terms = {name: options[name] for name in _UNLOGGED if name in options}
        self._key = os.urandom(8).hex()
        self._place: Place | None = None
        self._turn = threading.Lock()
        self._secrets: list[Any] = []
        self._closed = False
        self._crashed = False
        """Whether the log may hold a run that the caller was told had crashed."""
        self._lost_run: int | None = None
        """That run's number. The log lacks it if it never began."""

    @property
    def id(self) -> str:
        return self._facts.id

    @property
    def log(self) -> Path:
        """The path on the node, or the log in the database."""
        return self._facts.log

    @property
    def labels(self) -> Mapping[str, str]:
        return self._facts.labels

    @property
    def limits(self) -> Limits:
        return self._facts.limits

    @property
    def timezone(self) -> str | None:
        return self._facts.timezone

    @property
    def paused(self) -> bool:
        return self._facts.paused

    @property
    def open_run(self) -> bool:
        return self._facts.open_run

    @property
    def state_lost(self) -> bool:
        return self._facts.state_lost

    def reset(self) -> None:
        self._use(jobs.ask, "reset", past_crash=True)

    def changes(self) -> Changes:
        return self._use(jobs.ask, "changes")  # type: ignore[no-any-return]

    def commit(self) -> Changes:
        return self._use(jobs.ask, "commit", past_crash=True)  # type: ignore[no-any-return]

    def discard(self) -> None:
        self._use(jobs.ask, "discard", past_crash=True)

    def describe(self, max_chars: int = 6000) -> str:
        return str(self._use(jobs.ask, "describe", max_chars))

    def tools(self, dialect: str = "chat") -> list[dict[str, Any]]:
        return list(self._use(jobs.ask, "tools", dialect))

    def record(self, event: str, /, **fields: Any) -> None:
        self._use(jobs.record, event, fields)

    def conceal(self, *secrets: Any) -> None:
        self._use(jobs.ask, "conceal", *secrets)
        self._secrets += secrets

    def vouch(self, *values: Any) -> None:
        self._use(jobs.ask, "vouch", *values)

    def close(self) -> None:
        self.cancel()
        with self._turn:
            place, self._place, self._closed = self._place, None, True
            if place is None or place.gone:
                return
            try:
                with contextlib.suppress(ActorLost):
                    self._facts = self._send(place, jobs.close_session, self._key)
            finally:
                self._fleet.release(place)

    def __repr__(self) -> str:
        return f"<RaySession {self.id}>"

    def _perform(self, run: Run, job: Callable[..., Result], *args: Any) -> Result:
        try:
            result = job(run, *args)
        except ActorLost:
            self._paused_with = run.context  # `proceed` finishes a crashed run too.
            return jobs.failed(CRASHED, self.id, self.limits, state_lost=True)
        self._paused_with = run.context if result.status == "paused" else None
        return result

    def _run(self, run: Run, code: str, inputs: Mapping[str, Any]) -> Result:
        return self._use(
            jobs.begin, "run", (code,), {"inputs": inputs, "context": run.context}, run=run, past_crash=True
        )

    def _call(self, run: Run, name: str, args: Mapping[str, Any]) -> Result:
        return self._use(jobs.begin, "call", (name, args), {"context": run.context}, run=run, past_crash=True)

    def _proceed(self, run: Run) -> Result:
        self._take_up_context(run)
        return self._use(jobs.proceed, run.context, run=run, proceeds=True)

    def _renew(self, *, context: Any, **_: Any) -> None:
        """For the service, whose blocks differ in nothing but their context."""
        self._use(jobs.renew_context, context)
        self._terms["context"] = context  # Only now, or after a failure the next block would inherit it.

    def _take_block(self, block: bytes | None) -> None:
        self._use(jobs.ask, "_take_block", block)

    def _write_taken(self, run: Run, path: str, sha256: str) -> Result:
        return self._use(jobs.write_taken, path, sha256, run=run)

    def _use(
        self,
        step: Callable[..., T],
        *arguments: Any,
        run: Run | None = None,
        cancelled: threading.Event | None = None,
        past_crash: bool = False,
        proceeds: bool = False,
    ) -> T:
        """Do a step in the session. One that moves `past_crash` first ends the run that crashed."""
        run, cancelled = run or self._new_run(None, None, None), cancelled or threading.Event()
        run.token.watch(cancelled.set)
        with contextlib.ExitStack() as stack, self._turn:
            stack.callback(self._drop, run)
            self._fleet.check_open()
            if self._place is None or self._place.gone:
                self._rebuild(proceeds)
            if proceeds and self._lost_run is not None and self._lost_run > self._facts.runs:
                raise SessionError(
                    "The run that crashed never began, so there is none to finish. Run it again."
                )
            if past_crash or proceeds:
                if past_crash and self._crashed and self.open_run:
                    self._step(jobs.ask, "abandon")
                self._crashed, self._lost_run = False, None
            try:
                return self._step(step, *arguments, hear=run.on_event, cancelled=cancelled)  # type: ignore[no-any-return]
            except ActorLost:
                if past_crash or proceeds:
                    self._crashed, self._facts = True, replace(self._facts, paused=False)
                if step is jobs.begin:
                    self._lost_run = self._facts.runs + 1
                raise

    def _step(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        assert self._place is not None
        value, error, self._facts = self._send(
            self._place, jobs.in_session, self._key, step, *arguments, **options
        )
        if error is not None:
            raise error
        return value

    def _rebuild(self, proceeds: bool) -> None:
        """Only ever from the log. A fresh session would forget what the policy has counted."""
        if self.paused and not proceeds:
            raise SessionError(f"The session {self.id} is paused. Decide its requests, then call proceed().")
        if self._closed and not self.paused:
            raise SessionError(f"The session {self.id} is closed. Open another, or resume it.")
        try:
            self._attach("resume", (self.id,), self._terms)
        except (ActorLost, SessionBusy, StoreUnavailable):
            raise
        except (AuditError, SessionError) as error:
            raise SessionError(
                f"The session {self.id} lost its actor, and can't be rebuilt from its log: {error} "
                "That takes a database, or an audit folder which all nodes share."
            ) from None
        self._closed = False
        if self._secrets:
            self._step(jobs.ask, "conceal", *self._secrets)

    def _attach(self, method: str, arguments: tuple[str, ...], options: Mapping[str, Any]) -> None:
        place = self._fleet.wait_for_place()
        try:
            self._facts = self._send(place, jobs.open_session, self._key, method, arguments, options)
        except BaseException:
            self._fleet.release(place)
            raise
        self._place = place

    def _send(
        self,
        place: Place,
        *job: Any,
        hear: Callable[[Any], object] | None = None,
        cancelled: threading.Event | None = None,
    ) -> Any:
        return ActorCall(self._fleet, place, request(*job), hear, cancelled).finish()
