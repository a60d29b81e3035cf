"""`Session`: one tenant's variables, permissions and log."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from coderuntime.api.awaiting import OnEvent, listener, offload, running_loop
from coderuntime.api.forms import SessionForms
from coderuntime.authoring import Capability
from coderuntime.authoring.action import Action
from coderuntime.authoring.describe import describe
from coderuntime.authoring.dialects import tool_list, tool_names
from coderuntime.core import logs
from coderuntime.core.errors import AuditError, ConfigError, SessionError
from coderuntime.core.gate.state import ORPHANED, Scope, failure
from coderuntime.core.journal.secrets import Secrets
from coderuntime.core.limits import Limits
from coderuntime.core.results import Changes, Result
from coderuntime.core.session import staging
from coderuntime.core.session.history import History
from coderuntime.core.session.host import Host, Terms
from coderuntime.core.session.resume import past_result
from coderuntime.core.session.runner import Runner
from coderuntime.core.wire.values import encode

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_TICK = 0.05
_CANCELLED = failure("cancelled", "the run was cancelled.")
_RESERVED = frozenset({"v", "seq", "ts", "session", "prev", "mac", "redacted", "tape"})


class Owner(Protocol):
    def _start(self, loop: "AbstractEventLoop | None") -> None: ...
    def _admit(self, session: "Session") -> None: ...
    def _forget(self, session: "Session") -> None: ...


class Session(SessionForms):
    """Made by `Runtime.session` and `Runtime.resume`. Runs take turns; any thread may start or cancel one."""

    _runner: Runner

    def __init__(self, owner: Owner, host: Host, terms: Terms) -> None:
        self._owner, self._host, self._terms = owner, host, terms
        self._threads = host.threads
        self._turn = threading.Lock()
        self._turn_holder: int | None = None
        self._close_due = False
        self._scopes: set[Scope] = set()
        self._state = "open"
        self._pid = os.getpid()
        self._held: list[Capability] | None = None
        self._history: History | None = None
        self._last: Result | None = None

    @property
    def id(self) -> str:
        return self._runner.tenant.id

    @property
    def log(self) -> Path:
        return self._runner.tenant.log.path

    @property
    def labels(self) -> Mapping[str, str]:
        return self._runner.tenant.labels

    @property
    def limits(self) -> Limits:
        return self._runner.tenant.limits

    @property
    def depth(self) -> int:
        """How many parents it has."""
        return self._runner.tenant.depth

    @property
    def paused(self) -> bool:
        return self._state == "paused"

    @property
    def open_run(self) -> bool:
        """Whether `proceed` has a run to finish."""
        return self.paused or (self._history is not None and self._history.open_run is not None)

    @property
    def state_lost(self) -> bool:
        """Whether it was resumed without its variables. The next result says so too."""
        return self._runner.state_lost

    def run(
        self, code: str, *, inputs: Mapping[str, Any] | None = None, on_event: OnEvent | None = None
    ) -> Result:
        """Run a snippet. Nothing that the snippet does makes this raise."""
        return self._perform(self._scope(on_event, None), self._run, code, inputs or {})

    def call(
        self, name: str, args: Mapping[str, Any] | None = None, *, on_event: OnEvent | None = None
    ) -> Result:
        """Make one JSON tool call, through the same gate. `name` is `fs.read`, or its name in `tools`."""
        return self._perform(self._scope(on_event, None), self._call, name, args or {})

    def proceed(self, *, on_event: OnEvent | None = None) -> Result:
        """Finish the run that paused or crashed. If there is none, give the last result again."""
        return self._perform(self._scope(on_event, None), self._proceed)

    def abandon(self) -> Result:
        """End the run that paused or crashed as cancelled, without letting it make another call."""
        scope = self._scope(None, None)
        scope.stop(_CANCELLED)
        return self._perform(scope, self._proceed)

    def cancel(self) -> None:
        """Stop the run under way, and those that wait their turn. Returns at once."""
        for scope in list(self._scopes):
            scope.stop(_CANCELLED)

    def reset(self) -> None:
        """Forget the variables. What the policy has counted, and staged writes, remain."""
        with self._idle() as runner:
            runner.tenant.log.append({"event": "session.reset"})
            runner.seat.vacate()
            runner.tenant.interrupted = runner.tenant.log.gap = None
            runner.tenant.log.flush()

    def changes(self) -> Changes:
        """The staged writes, as a diff."""
        with self._turn:
            return staging.changes(self._runner.tenant)

    def commit(self) -> Changes:
        """Apply the staged writes, all or none. Raises `CapabilityError` if a file changed underneath."""
        with self._idle() as runner:
            return staging.settle(runner.tenant, "commit")

    def discard(self) -> None:
        with self._idle() as runner:
            staging.settle(runner.tenant, "discard")

    def actions(self) -> Mapping[str, Action]:
        """The actions that the policy might allow, by name."""
        stale = self._terms.base is not self._host.menu
        return (self._host.menu_for(self._terms.copy()) if stale else self._runner.tenant.menu).actions()

    def describe(self, max_chars: int = 6000) -> str:
        """The text for the model's prompt."""
        menu = self._host.menu_for(self._terms.copy())
        return describe(menu.offered, imports=self._host.imports, max_chars=max_chars)

    def tools(self, dialect: str = "chat") -> list[dict[str, Any]]:
        """The actions as a tool list: `chat`, `responses`, `anthropic` or `mcp`."""
        return tool_list(self.actions(), dialect)

    def record(self, event: str, /, **fields: Any) -> None:
        """Add a `model.*` or `agent.*` record to the log."""
        if not event.startswith(("model.", "agent.")) or fields.keys() & {"event", *_RESERVED}:
            raise ConfigError(
                f"Only model.* and agent.* events can be recorded, with fields of their own: {event}."
            )
        self._check_open()
        log = self._runner.tenant.log
        log.append({"event": event}, {name: encode(value, rich=True) for name, value in fields.items()})
        log.flush()

    def conceal(self, *secrets: Any) -> None:
        """Keep these strings, or the strings in these values, out of the log from now on."""
        log = self._runner.tenant.log
        with log.lock:
            log.secrets.add(secrets)

    def close(self) -> None:
        """Cancel what is running and end the session. One with a run to finish stays resumable."""
        if self._pid != os.getpid():
            return
        self.cancel()
        if self._turn_holder == threading.get_ident():  # A signal handler or a listener, inside a run.
            self._close_due = True
            return
        with self._turn:
            if self._state != "open":
                return
            log, run = self._runner.tenant.log, self._history.open_run if self._history else None
            if run is None:
                log.append({"event": "session.end"})
            elif self._history is not None and run.pause is not None:
                waiting = [request.id for request in self._history.pending()]
                record = {"event": "run.pause", "run": run.start["run"], "requests": waiting}
                log.append(record, {"stdout": b'""', "stderr": b'""'})
            self._let_go("closed" if run is None else "paused")

    async def arun(
        self, code: str, *, inputs: Mapping[str, Any] | None = None, on_event: OnEvent | None = None
    ) -> Result:
        return await self._aperform(on_event, self._run, code, inputs or {})

    async def acall(
        self, name: str, args: Mapping[str, Any] | None = None, *, on_event: OnEvent | None = None
    ) -> Result:
        return await self._aperform(on_event, self._call, name, args or {})

    async def aproceed(self, *, on_event: OnEvent | None = None) -> Result:
        return await self._aperform(on_event, self._proceed)

    def __repr__(self) -> str:
        return f"<Session {self.id}, {self._state}>"

    def _scope(self, on_event: OnEvent | None, loop: "AbstractEventLoop | None") -> Scope:
        parent = self._terms.parent.call.scope if self._terms.parent else None
        scope = Scope(listener(on_event, self._host.threads, loop), loop or (parent.loop if parent else None))
        self._scopes.add(scope)
        if parent is not None:
            scope.parent = parent
            parent.children.append(scope)
            if parent.stopped:
                scope.stop(ORPHANED)
        return scope

    async def _aperform(self, on_event: OnEvent | None, job: Callable[..., Result], *args: Any) -> Result:
        scope = self._scope(on_event, running_loop())
        try:
            return await offload(
                self._threads, lambda: self._perform(scope, job, *args), lambda: scope.stop(_CANCELLED)
            )
        finally:  # If no thread could start, `_perform` has not done this.
            self._drop(scope)

    def _drop(self, scope: Scope) -> None:
        if scope in self._scopes:
            self._scopes.discard(scope)
            if scope.parent is not None:
                scope.parent.children.remove(scope)

    def _perform(self, scope: Scope, job: Callable[..., Result], *args: Any) -> Result:
        host, held = self._host, []
        try:
            if self._pid != os.getpid():
                raise SessionError("This session belongs to the process that this one was forked from.")
            while not self._turn.acquire(True, _TICK):
                if scope.stopped:
                    return Result(
                        "error", error=scope.stopped, observation=scope.stopped.message, session_id=self.id
                    )
            self._turn_holder = threading.get_ident()
            try:
                if self._state == "paused" and job == self._proceed:
                    self._owner._admit(self)
                    self._resume(self.id, self._runner.tenant.log.secrets)
                self._check_open()
                tenant = self._runner.tenant
                if self._held is None:
                    self._owner._start(scope.loop)
                    own = [each for each in self._terms.capabilities if each in tenant.menu.hooked]
                    self._held = host.lifecycle.acquire(own, scope.loop)
                if self._terms.base is not host.menu:
                    host.refresh(tenant, self._terms)
                if tenant.menu.hooked:
                    held = host.lifecycle.acquire(tenant.menu.hooked, scope.loop)
                self._last = result = job(scope, *args)
                if result.status == "paused":
                    self._let_go("paused")
                return result
            finally:
                self._turn_holder = None
                self._turn.release()
                if self._close_due:
                    self.close()
        finally:
            self._drop(scope)
            if held:
                host.lifecycle.release(held)

    def _run(self, scope: Scope, code: str, inputs: Mapping[str, Any]) -> Result:
        self._check_no_open_run()
        return self._runner.run(scope, code, inputs)

    def _call(self, scope: Scope, name: str, args: Mapping[str, Any]) -> Result:
        self._check_no_open_run()
        if not isinstance(name, str) or not isinstance(args, Mapping):
            raise ConfigError('A call takes a name and a dict, as in call("fs.read", {"path": "a.txt"}).')
        entries = self._runner.tenant.menu.entries
        if name not in entries:
            everything = tool_names([action for action, _ in entries.values()])
            name = tool_names(self.actions()).get(name) or everything.get(name, name)
        return self._runner.call(scope, name, args)

    def _proceed(self, scope: Scope) -> Result:
        history = self._history
        if history is not None and (run := history.open_run) is not None:
            try:
                result = self._runner.proceed(scope, history, run)
            except BaseException:  # The variables are half made. The log is as good as it was.
                self._let_go("paused")
                raise
            self._history = None
            return result
        if self._last is not None:
            return self._last
        if history is None or not history.runs:
            raise SessionError(f"The session {self.id} has had no run, so there is none to finish.")
        return past_result(history, history.runs[-1], self.limits.observation_chars)

    def _resume(self, id: str, secrets: Secrets | None = None, *, variables: bool = True) -> None:
        try:
            self._runner, self._history = self._host.reopen(id, self._terms, secrets, variables)
        except BaseException:
            self._owner._forget(self)
            raise
        self._state, self._last = "open", None

    def _let_go(self, state: str) -> None:
        self._state, self._history = state, None
        held, self._held = self._held, None
        try:
            self._runner.seat.vacate()
            self._runner.tenant.log.close()
        except AuditError as error:
            logs.logger().error(f"the end of a log was lost: {error}", session=self.id)
        finally:
            self._host.lifecycle.release(held or [])
            self._owner._forget(self)

    @contextlib.contextmanager
    def _idle(self) -> Iterator[Runner]:
        with self._turn:
            self._check_open()
            self._check_no_open_run()
            yield self._runner

    def _check_open(self) -> None:
        if self._state == "paused":
            raise SessionError(f"The session {self.id} is paused. Decide its requests, then call proceed().")
        if self._state != "open":
            raise SessionError(f"The session {self.id} is closed. Open another, or resume it.")

    def _check_no_open_run(self) -> None:
        if self._history is not None:
            if self._history.open_run is not None:
                raise SessionError(f"The session {self.id} has a run to finish. Call proceed() first.")
            self._history = None
