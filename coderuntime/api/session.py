"""`Session`: one tenant's variables, permissions and log."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from coderuntime.api.changes import Changes
from coderuntime.api.checkpointing import Checkpointer
from coderuntime.api.forms import SessionForms
from coderuntime.api.incoming import IncomingFile
from coderuntime.api.lifecycle import Lifecycle
from coderuntime.api.observation import observe, past_result, take_pictures
from coderuntime.api.options import SAME, terms
from coderuntime.api.tracing import live_spans
from coderuntime.authoring import Capability
from coderuntime.authoring.describe import describe
from coderuntime.authoring.dialects import tool_list, tool_names
from coderuntime.core import logs
from coderuntime.core.binding.action import Action, Provider
from coderuntime.core.errors import (
    AuditError,
    ConfigError,
    NoSuchSession,
    SessionBusy,
    SessionError,
    StoreUnavailable,
)
from coderuntime.core.gate.menu import Menu
from coderuntime.core.gate.run import Run
from coderuntime.core.gate.state import SessionState, Shared
from coderuntime.core.journal.history import History, LoggedRun
from coderuntime.core.journal.scrubber import Scrubber
from coderuntime.core.limits import Limits
from coderuntime.core.policy.vouching import USER, items
from coderuntime.core.results import Recovery, Result
from coderuntime.core.session import opening, staging
from coderuntime.core.session.runner import Runner
from coderuntime.core.wire.frames import ASSIGNED
from coderuntime.core.wire.values import TooLarge, Unsupported, decode, encode
from coderuntime.stores.opening import for_users

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_TICK = 0.05
_RESERVED = frozenset({"v", "seq", "ts", "session", "prev", "mac", "redacted", "tape"})


class Owner(Protocol):
    def _start(self, loop: "AbstractEventLoop | None") -> None: ...
    def _admit(self, session: "Session") -> None: ...
    def _take_up_actions(self) -> None: ...
    def _forget(self, session: "Session") -> None: ...


class Session(SessionForms):
    """Made by `Runtime.session` and `Runtime.resume`. Runs take turns; any thread may start or cancel one."""

    _state: SessionState
    _checkpointer: Checkpointer
    _incoming: IncomingFile | None = None

    def __init__(self, owner: Owner, shared: Shared, lifecycle: Lifecycle) -> None:
        super().__init__(shared.threads)
        self._owner, self._shared, self._lifecycle = owner, shared, lifecycle
        self._turn = threading.Lock()
        self._turn_holder: int | None = None
        self._close_due = False
        self._status: Literal["open", "parked", "paused", "closed"] = "open"
        self._pid = os.getpid()
        self._held: list[Provider] | None = None
        self._retired: list[Provider] = []
        """Its own capabilities of before, held until the new ones are, so that those it keeps stay open."""
        self._history: History | None = None
        self._last: Result | None = None
        self._recovery: Recovery | None = None
        self._untold: Recovery | None = None
        """The last recovery, until a result has named what it lost."""

    @property
    def id(self) -> str:
        return self._state.id

    @property
    def log(self) -> Path:
        return for_users(self._state.log.log)

    @property
    def labels(self) -> Mapping[str, str]:
        return self._state.labels

    @property
    def limits(self) -> Limits:
        return self._state.limits

    @property
    def timezone(self) -> str | None:
        return self._state.timezone

    @property
    def depth(self) -> int:
        """How many parents it has."""
        depth, state = 0, self._state
        while state.parent is not None:
            depth, state = depth + 1, state.parent.session
        return depth

    @property
    def runs(self) -> int:
        """How many runs it has had."""
        return self._state.runs

    @property
    def paused(self) -> bool:
        return self._status == "paused"

    @property
    def open_run(self) -> bool:
        """Whether `proceed` has a run to finish."""
        return self.paused or self._unfinished is not None

    @property
    def state_lost(self) -> bool:
        """Whether it was resumed without its variables. The next result says so too."""
        return self._state.state_lost

    @property
    def recovery(self) -> Recovery | None:
        """How it last got its variables back, and which ones it did not. None if it never had to."""
        return self._recovery

    def reset(self) -> None:
        """Forget the variables. What the policy has counted, and staged writes, remain."""
        with self._idle() as state:
            state.log.append({"event": "session.reset"})
            state.sandbox.stop()
            state.log.commit()
            self._checkpointer.forget()
            self._untold = None

    def changes(self) -> Changes:
        """The staged writes, as a diff."""
        with self._turn:
            return Changes(staging.changes(self._state))

    def commit(self) -> Changes:
        """Apply the staged writes, all or none. Raises `CapabilityError` if a file changed underneath."""
        with self._idle() as state:
            return Changes(staging.settle(state, "commit"))

    def discard(self) -> None:
        with self._idle() as state:
            staging.settle(state, "discard")

    def actions(self) -> Mapping[str, Action]:
        """The actions that the policy might allow, by name."""
        return self._next_menu().actions()

    def describe(self, max_chars: int = 6000) -> str:
        """The text for the model's prompt."""
        offered, imports = self._next_menu().offered, self._shared.imports
        native = self._state.sandbox.native
        return describe(offered, imports=imports, native=native, timezone=self.timezone, max_chars=max_chars)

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
        log = self._state.log
        log.append({"event": event}, {name: encode(value, rich=True) for name, value in fields.items()})
        log.commit()

    def conceal(self, *secrets: Any) -> None:
        """Keep these strings, or the strings in these values, out of the log from now on."""
        scrubber = self._state.log.scrubber
        scrubber.add(secrets, seen=False)
        scrubber.was_given_any |= any(each is not None for each in secrets)  # They are meant for a snippet.

    def vouch(self, *values: Any) -> None:
        """Say that the user gave these values, for rules with `vouched`. A list stands for its items."""
        self._check_open()
        vouched, log = self._state.ledger.vouched, self._state.log
        try:
            vouches = {USER: vouched.digests(items(decode(encode(values, rich=True))), every=True)}
        except (Unsupported, TooLarge) as error:
            raise ConfigError(f"These values can't be vouched for: {error}.") from None
        with self._state.memory.lock:
            log.append({"event": "session.vouch", "vouches": vouches})
            vouched.add(vouches)
        log.commit()

    def cancel(self) -> None:
        """Stop the run under way, and those that wait their turn. Returns at once."""
        super().cancel()
        if hasattr(self, "_state"):  # Otherwise it is being opened this moment.
            self._checkpointer.cancel()

    def close(self) -> None:
        """Cancel what is running and end the session. One with a run to finish stays resumable."""
        if self._pid != os.getpid():
            return
        self.cancel()
        if self._turn_holder == threading.get_ident():  # A signal handler or a listener, inside a run.
            self._close_due = True
            return
        with self._turn:
            if self._status == "parked":
                with contextlib.suppress(SessionBusy, StoreUnavailable):  # Whoever has it next will end it.
                    self._take_lease()
            if self._status == "parked":
                self._let_go("closed")
            elif self._status == "open":
                try:
                    self._checkpointer.before_leaving()
                finally:
                    self._let_go(
                        "paused" if self._unfinished else "closed", opening.last_record(self._history)
                    )

    def __repr__(self) -> str:
        return f"<Session {self.id}, {self._status}>"

    def _park(self) -> None:
        """Let go of the lease, but keep the worker and the state."""
        with self._turn:
            if self._status == "paused":  # Its `proceed` would take the lease outside any block.
                self._status = "closed"
            elif self._status == "open":
                worker = self._state.sandbox.worker
                self._checkpointer.before_leaving()
                if self._state.sandbox.worker is not worker:  # Saving ended it, so the next block resumes.
                    return self._let_go("closed")
                self._status = "parked"
                try:
                    self._state.log.park()
                except AuditError:
                    self._let_go("closed")

    def _unpark(self) -> bool:
        """Take the lease again, or raise SessionBusy. False, and closed, if another has gone on meanwhile."""
        with self._turn:
            if self._status == "parked":
                self._take_lease()
            return self._status == "open"

    def _take_lease(self) -> None:
        try:
            if self._state.log.unpark():
                self._status = "open"
                return
        except StoreUnavailable:  # It stays warm, for when the database is back.
            raise
        except (NoSuchSession, AuditError):
            pass
        self._let_go("closed")

    def _renew(self, *, context: Any, capabilities: Iterable[Capability], approver: Any = SAME) -> None:
        """Give the later runs another default context, capabilities of their own, or approver."""
        given = terms(context, capabilities, approver)
        with self._turn:
            state = self._state
            if given["own"] != list(state.own):
                opening.refresh(state, given["own"])
                self._held, self._retired = None, [*self._retired, *(self._held or [])]
            state.context, state.approver = context, given.get("approver", state.approver)

    @property
    def _unfinished(self) -> LoggedRun | None:
        return self._history.open_run if self._history else None

    def _menu_is_stale(self) -> bool:
        if (menu := self._state.menu).versions and menu.is_outdated():
            self._owner._take_up_actions()
            return True
        return menu.base is not self._shared.menu

    def _next_menu(self) -> Menu:
        state = self._state
        fresh = not self._menu_is_stale()
        return (
            state.menu if fresh else opening.menu_for(self._shared, state.own, state.narrowing, state.ledger)
        )

    def _inherited(self) -> tuple[Any, Run | None]:
        state = self._state
        return state.context, state.parent.call.run if state.parent else None

    def _perform(self, run: Run, job: Callable[..., Result], *args: Any) -> Result:
        held = []
        try:
            if self._pid != os.getpid():
                raise SessionError("This session belongs to the process that this one was forked from.")
            while not self._turn.acquire(True, _TICK):
                if stopped := run.token.reason:
                    return Result("error", error=stopped, observation=stopped.message, session_id=self.id)
            self._turn_holder = threading.get_ident()
            try:
                if self._status == "paused" and job == self._proceed:
                    old = self._state
                    given = {"context": old.context, "own": old.own, "approver": old.approver}
                    self._resume(old.id, given, True, False, old.log.scrubber)
                self._check_open()
                held = self._ready(run)
                if (spans := live_spans()) is None:
                    self._last = result = job(run, *args)
                else:
                    self._last = result = spans.run(self._state, run, lambda: job(run, *args))
                self._paused_with = run.context if result.status == "paused" else None
                if result.status == "paused":
                    self._let_go("paused")
                return result
            finally:
                self._turn_holder = None
                self._turn.release()
                if self._close_due:
                    self.close()
        finally:
            self._drop(run)
            if held:
                self._lifecycle.release(held)

    def _ready(self, run: Run) -> list[Provider]:
        """Take up reloads and start the capabilities. Gives those that are held for this run."""
        state, lifecycle = self._state, self._lifecycle
        if self._held is None:
            self._owner._start(run.loop)
            self._held = lifecycle.acquire(
                [each for each in state.own if each in state.menu.hooked], run.loop
            )
            lifecycle.release(self._retired)
        if self._menu_is_stale():
            opening.refresh(state, state.own)
        if not state.menu.hooked:
            return []
        held = lifecycle.acquire(state.menu.hooked, run.loop)
        run.loops = lifecycle.loops(held)
        return held

    def _run(self, run: Run, code: str, inputs: Mapping[str, Any]) -> Result:
        self._check_no_open_run()
        if not isinstance(code, str):
            raise ConfigError(f"The code must be a str, not {type(code).__name__}.")
        for name in inputs:
            if not (isinstance(name, str) and name.isidentifier()) or name == "caps" or name[:2] == "__":
                raise ConfigError(f"{name!r} can't name an input. Use a plain variable name other than caps.")
        runner = Runner(self._state, run)
        return self._observed(runner.run_code(code, inputs), runner, run, tool=False)

    def _call(self, run: Run, name: str, args: Mapping[str, Any]) -> Result:
        self._check_no_open_run()
        if not isinstance(name, str) or not isinstance(args, Mapping):
            raise ConfigError('A call takes a name and a dict, as in call("fs.read", {"path": "a.txt"}).')
        entries, runner = self._state.menu.entries, Runner(self._state, run)
        if name not in entries:
            everything = tool_names([action for action, _ in entries.values()])
            name = tool_names(self.actions()).get(name) or everything.get(name, name)
        return self._observed(runner.call_tool(name, args), runner, run, tool=True)

    def _proceed(self, run: Run) -> Result:
        self._take_up_context(run)
        if (logged := self._unfinished) is not None:
            runner = Runner(self._state, run)
            try:
                result = runner.proceed(logged)
            except BaseException:  # The variables are half made. The log is as good as it was.
                self._let_go("paused")
                raise
            self._history = None
            if runner.driver and (done := runner.driver.done) and done.doubted and self._recovery:
                self._recovered(replace(self._recovery, uncertain=tuple(done.doubted), cause=done.doubt))
            return self._observed(result, runner, run, tool="tool" in logged.start.fields)
        if self._last is not None:
            return self._last
        if self._history is None or not self._history.runs:
            raise SessionError(f"The session {self.id} has had no run, so there is none to finish.")
        return past_result(self._history.runs[-1], self.limits.observation_chars)

    def _take_block(self, block: bytes | None) -> None:
        if block is None or self._incoming is None:
            self._drop_incoming()
            self._incoming = IncomingFile()
        self._incoming.add(block or b"")

    def _write_taken(self, run: Run, path: str, sha256: str) -> Result:
        self._take_block(b"")
        assert self._incoming is not None
        try:
            with self._incoming.as_content(sha256, self._state, run) as content:
                if self._unfinished is not None:
                    return self._proceed(run)
                return self._call(run, "fs.write", {"path": path, "content": content, "exclusive": True})
        finally:
            self._drop_incoming()

    def _drop_incoming(self) -> None:
        incoming, self._incoming = self._incoming, None
        if incoming is not None:
            incoming.close()

    def _observed(self, result: Result, runner: Runner, run: Run, *, tool: bool) -> Result:
        shown = take_pictures(result, runner.shown) if tool else runner.shown
        if runner.driver is not None:
            if recovery := self._checkpointer.after_run(result, runner.driver, run.code):
                self._recovered(recovery)
            result.state_lost, self._state.state_lost = result.state_lost or self._state.state_lost, False
            result.recovery, self._untold = self._untold, None
            if shown and result.value is None and result.ok and not shown.startswith(ASSIGNED):
                result.value_repr = shown
        result.observation = observe(result, shown, self._state.limits.observation_chars, tool=tool)
        return result

    def _recovered(self, recovery: Recovery) -> None:
        self._recovery, self._untold = recovery, recovery if recovery.lost or recovery.uncertain else None

    def _begin(self, state: SessionState) -> None:
        self._checkpointer, self._state = Checkpointer(state), state

    def _resume(
        self,
        id: str,
        given: Mapping[str, Any],
        variables: bool,
        changes: bool,
        scrubber: Scrubber | None = None,
    ) -> None:
        self._owner._admit(self)
        try:
            state, history, recovery = opening.resume_session(
                self._shared, id, given, variables, changes, scrubber
            )
        except BaseException:
            self._owner._forget(self)
            raise
        self._begin(state)
        self._checkpointer.resumed(history, recovery)
        self._recovered(recovery)
        self._status, self._history, self._last = "open", history, None

    def _let_go(self, status: Literal["paused", "closed"], last: dict[str, Any] | None = None) -> None:
        self._status, self._history = status, None
        held, self._held = self._held, None
        try:
            self._drop_incoming()
            opening.close_session(self._state, last)
        except AuditError as error:
            logs.logger().error(f"the end of a log was lost: {error}", session=self.id)
        finally:
            self._lifecycle.release(self._retired)
            self._lifecycle.release(held or [])
            self._owner._forget(self)

    @contextlib.contextmanager
    def _idle(self) -> Iterator[SessionState]:
        with self._turn:
            self._check_open()
            self._check_no_open_run()
            yield self._state

    def _check_open(self) -> None:
        if self._status == "open":
            return
        if self._status == "paused":
            raise SessionError(f"The session {self.id} is paused. Decide its requests, then call proceed().")
        if self._status == "parked":
            raise SessionError(f"The session {self.id} can be used only inside its conversation's block.")
        raise SessionError(f"The session {self.id} is closed. Open another, or resume it.")

    def _check_no_open_run(self) -> None:
        if self._history is not None:
            if self._history.open_run is not None:
                raise SessionError(f"The session {self.id} has a run to finish. Call proceed() first.")
            self._history = None
