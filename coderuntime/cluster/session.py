"""`RaySession`: a session that lives in an actor, and outlives it through its log."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from coderuntime import AuditError, Changes, Limits, Result, SessionBusy, SessionError
from coderuntime.api.awaiting import OnEvent, listener, offload, running_loop
from coderuntime.api.forms import SessionForms
from coderuntime.cluster import jobs
from coderuntime.cluster.actor import Lost
from coderuntime.cluster.exchange import CRASHED, ActorCall
from coderuntime.cluster.fleet import Fleet, Place
from coderuntime.cluster.pickling import request
from coderuntime.core.threads import Threads

_UNLOGGED = ("context", "capabilities", "approver")


class RaySession(SessionForms):
    """Made by `RayPool.session` and `RayPool.resume`. Its methods are those of `Session`."""

    _standing: jobs.Standing

    def __init__(self, fleet: Fleet, threads: Threads, options: Mapping[str, Any]) -> None:
        self._fleet, self._threads = fleet, threads
        self._terms = {name: options[name] for name in _UNLOGGED if name in options}
        self._key = os.urandom(8).hex()
        self._place: Place | None = None
        self._turn = threading.Lock()
        self._cancels: set[threading.Event] = set()
        self._secrets: list[Any] = []
        self._closed = False
        self._crashed = False
        """Whether the log may hold a run that the caller was told had crashed."""
        self._lost_run: int | None = None
        """That run's number. The log lacks it if it never began."""

    @property
    def id(self) -> str:
        return self._standing.id

    @property
    def log(self) -> Path:
        """The path on the node."""
        return self._standing.log

    @property
    def labels(self) -> Mapping[str, str]:
        return self._standing.labels

    @property
    def limits(self) -> Limits:
        return self._standing.limits

    @property
    def paused(self) -> bool:
        return self._standing.paused

    @property
    def open_run(self) -> bool:
        return self._standing.open_run

    @property
    def state_lost(self) -> bool:
        return self._standing.state_lost

    def run(
        self, code: str, *, inputs: Mapping[str, Any] | None = None, on_event: OnEvent | None = None
    ) -> Result:
        return self._perform(on_event, jobs.run, code, inputs)

    def call(
        self, name: str, args: Mapping[str, Any] | None = None, *, on_event: OnEvent | None = None
    ) -> Result:
        return self._perform(on_event, jobs.call, name, args)

    def proceed(self, *, on_event: OnEvent | None = None) -> Result:
        """Finish the run that paused or crashed. Calls that the log shows are not made again."""
        return self._perform(on_event, jobs.proceed)

    def abandon(self) -> Result:
        cancelled = threading.Event()
        cancelled.set()
        return self._result(None, cancelled, jobs.proceed)

    def cancel(self) -> None:
        """Stop the run under way, and those that wait their turn. Returns at once."""
        for cancelled in list(self._cancels):
            cancelled.set()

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

    def close(self) -> None:
        self.cancel()
        with self._turn:
            place, self._place, self._closed = self._place, None, True
            if place is None or place.gone:
                return
            try:
                with contextlib.suppress(Lost):
                    self._standing = self._send(place, jobs.close_session, self._key)
            finally:
                self._fleet.release(place)

    async def arun(
        self, code: str, *, inputs: Mapping[str, Any] | None = None, on_event: OnEvent | None = None
    ) -> Result:
        return await self._aperform(on_event, jobs.run, code, inputs)

    async def acall(
        self, name: str, args: Mapping[str, Any] | None = None, *, on_event: OnEvent | None = None
    ) -> Result:
        return await self._aperform(on_event, jobs.call, name, args)

    async def aproceed(self, *, on_event: OnEvent | None = None) -> Result:
        return await self._aperform(on_event, jobs.proceed)

    def __repr__(self) -> str:
        return f"<RaySession {self.id}>"

    def _perform(self, on_event: OnEvent | None, step: Callable[..., Result], *arguments: Any) -> Result:
        return self._result(listener(on_event, self._threads, None), threading.Event(), step, *arguments)

    async def _aperform(
        self, on_event: OnEvent | None, step: Callable[..., Result], *arguments: Any
    ) -> Result:
        hear = listener(on_event, self._threads, running_loop())
        with self._cancellable(threading.Event()) as cancelled:
            return await offload(
                self._threads, lambda: self._result(hear, cancelled, step, *arguments), cancelled.set
            )

    def _result(
        self, hear: OnEvent | None, cancelled: threading.Event, step: Callable[..., Result], *arguments: Any
    ) -> Result:
        proceeds = step is jobs.proceed
        try:
            result: Result = self._use(
                step, *arguments, hear=hear, cancelled=cancelled, past_crash=not proceeds, proceeds=proceeds
            )
        except Lost:
            return jobs.failed(CRASHED, self.id, self.limits, state_lost=True)
        return result

    def _use(
        self,
        step: Callable[..., Any],
        *arguments: Any,
        hear: Callable[[Any], object] | None = None,
        cancelled: threading.Event | None = None,
        past_crash: bool = False,
        proceeds: bool = False,
    ) -> Any:
        """Do a step in the session. One that moves `past_crash` first ends the run that crashed."""
        with self._cancellable(cancelled or threading.Event()) as cancelled, self._turn:
            self._fleet.check_open()
            if self._place is None or self._place.gone:
                self._rebuild(proceeds)
            if proceeds and self._lost_run is not None and self._lost_run > self._standing.runs:
                raise SessionError(
                    "The run that crashed never began, so there is none to finish. Run it again."
                )
            if past_crash or proceeds:
                if past_crash and self._crashed and self.open_run:
                    self._step(jobs.ask, "abandon")
                self._crashed, self._lost_run = False, None
            try:
                return self._step(step, *arguments, hear=hear, cancelled=cancelled)
            except Lost:
                if past_crash or proceeds:
                    self._crashed, self._standing = True, replace(self._standing, paused=False)
                if step in (jobs.run, jobs.call):
                    self._lost_run = self._standing.runs + 1
                raise

    def _step(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        assert self._place is not None
        value, error, self._standing = self._send(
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
            self._attach(jobs.resume_session, self.id, self._terms)
        except (Lost, SessionBusy):
            raise
        except (AuditError, SessionError) as error:
            raise SessionError(
                f"The session {self.id} lost its actor, and can't be rebuilt from its log: {error} "
                "That takes an audit folder which all nodes share."
            ) from None
        self._closed = False
        if self._secrets:
            self._step(jobs.ask, "conceal", *self._secrets)

    def _attach(self, opening: Callable[..., jobs.Standing], *arguments: Any) -> None:
        place = self._fleet.wait_for_place()
        try:
            self._standing = self._send(place, opening, self._key, *arguments)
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

    @contextlib.contextmanager
    def _cancellable(self, cancelled: threading.Event) -> Iterator[threading.Event]:
        self._cancels.add(cancelled)
        try:
            yield cancelled
        finally:
            self._cancels.discard(cancelled)
