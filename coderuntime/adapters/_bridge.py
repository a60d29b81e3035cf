"""What every adapter does: hold a runtime, and run a snippet in a conversation with a framework's tools."""

import atexit
import logging
import math
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Self

from coderuntime import (
    AuditError,
    Capability,
    ConfigError,
    Limits,
    Policy,
    ReplayError,
    Result,
    RunError,
    Runtime,
    Session,
    SessionError,
)
from coderuntime.adapters import _tools
from coderuntime.adapters._conversations import Busy, Conversation, Conversations
from coderuntime.adapters._texts import UNRESUMABLE
from coderuntime.adapters._tools import Tool
from coderuntime.api.awaiting import offload
from coderuntime.api.observation import observe
from coderuntime.authoring.action import Options
from coderuntime.authoring.describe import describe
from coderuntime.core.gate.menu import Menu
from coderuntime.core.threads import Threads

_log = logging.getLogger("coderuntime")
_SESSIONS, _MOST_MENUS = 64, 32
_running: ContextVar[tuple[Conversation, ...]] = ContextVar("coderuntime_conversations", default=())


class _Lost(Exception):
    """A closed session, named here, can't be resumed. A new one would forget `max_calls` and `after`."""


@dataclass(frozen=True)
class Step:
    """One snippet. `prelude` runs first, with `variables`, in a worker that has not yet run it.

    `key` names the conversation. With None, the snippet has a session to itself.
    """

    key: Hashable
    code: str
    tools: Sequence[Tool] = ()
    prelude: str = ""
    variables: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    context: Any = None


class Bridge:
    """Takes `Runtime`'s arguments and makes one, or borrows `runtime`, which `policy` and `limits` narrow."""

    def __init__(
        self,
        adapter: str,
        capabilities: Iterable[Capability] = (),
        *,
        policy: Policy | None = None,
        limits: Limits | None = None,
        runtime: Runtime | None = None,
        labels: Mapping[str, str] | None = None,
        context: Any = None,
        tool_options: Mapping[str, Options] | None = None,
        max_sessions: int | None = None,
        idle_seconds: float = 900,
        **options: Any,
    ) -> None:
        capabilities = [capabilities] if isinstance(capabilities, Capability) else list(capabilities)
        _check(policy, limits, runtime, options, capabilities)
        if max_sessions is None:
            max_sessions = (runtime and runtime._max_sessions) or _SESSIONS
        for name, number in (("max_sessions", max_sessions), ("idle_seconds", idle_seconds)):
            if type(number) not in (int, float) or not 0 < number < math.inf:
                raise ConfigError(f"{name} must be a number above zero, not {number!r}.")
        self.conversations = Conversations(max_sessions, idle_seconds)
        self.tool_options = dict(tool_options or {})
        self._labels = {"adapter": adapter, **(labels or {})}
        self._borrowed, self._runtime, self._in_use = runtime is not None, runtime, False
        self._context = context
        self._narrowing: dict[str, Any] = {"policy": policy, "limits": limits} if runtime else {}
        self._options = {**options, "capabilities": capabilities, "policy": policy, "limits": limits}
        self._menus: dict[str, Capability] = {}
        self._lock, self._threads = threading.RLock(), Threads()
        self.limits = self.runtime.limits.narrow(limits) if limits else self.runtime.limits

    @property
    def runtime(self) -> Runtime:
        with self._lock:
            if self._runtime is None:
                self._runtime = Runtime(**self._options)
            self.conversations.start()
            if not self._in_use:
                self._in_use = True
                atexit.register(self.close)
            return self._runtime

    def close_with(self, owner: object) -> None:
        weakref.finalize(owner, self.conversations.later, self.close).atexit = False

    def close(self) -> None:
        """End every conversation, and a runtime of its own. Later use starts afresh."""
        with self._lock:
            self._in_use = False
            atexit.unregister(self.close)
            runtime = None if self._borrowed else self._runtime
            self._runtime = self._runtime if self._borrowed else None
        self.conversations.close()
        if runtime is not None:
            runtime.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def check_tools(self, tools: Sequence[Tool]) -> None:
        """For adapters that know all their tools at the start: raise now what the first step would."""
        try:
            _tools.check_options(tools, self.tool_options)
            self.describe(tools)
        except ConfigError:
            self.close()
            raise

    def names(self, tools: Sequence[Tool]) -> dict[str, str]:
        return _tools.action_names(tools, self.tool_options)

    def bare_names(self, tools: Sequence[Tool]) -> str:
        return _tools.bare_names(self.names(tools).values())

    def describe(self, tools: Sequence[Tool]) -> str:
        runtime, narrowing = self.runtime, self._narrowing.get("policy")
        offered = [*runtime.capabilities, *filter(None, [self._capability(tools)])]
        menu = Menu(
            offered, runtime.policy.narrow(narrowing) if narrowing else runtime.policy, runtime.protected
        )
        note = "\n\nThe actions of `caps.tools` can also be called by their bare names." if tools else ""
        return describe(menu.offered, imports=runtime.imports) + note

    def run(self, step: Step) -> Result:
        try:
            with self._turn(step) as conversation:
                session = self._session(conversation, step)
                if step.variables or conversation.prelude != step.prelude:
                    result = session.run(step.prelude, inputs=step.variables)
                    if not _prepared(conversation, step, result):
                        return self._conclude(conversation, result)
                return self._conclude(conversation, session.run(step.code, inputs=step.inputs))
        except (Busy, _Lost) as error:
            return _refusal(error)

    async def arun(self, step: Step) -> Result:
        try:
            with self._turn(step) as conversation:
                session = await offload(self._threads, lambda: self._session(conversation, step))
                if step.variables or conversation.prelude != step.prelude:
                    result = await session.arun(step.prelude, inputs=step.variables)
                    if not _prepared(conversation, step, result):
                        return self._conclude(conversation, result)
                return self._conclude(conversation, await session.arun(step.code, inputs=step.inputs))
        except (Busy, _Lost) as error:
            return _refusal(error)

    @contextmanager
    def _turn(self, step: Step) -> Iterator[Conversation]:
        with self.conversations.holding(step.key) as conversation, _tools.offering(step.tools):
            if conversation in _running.get():
                raise Busy("this conversation's code is waiting for the tool that sent this snippet.")
            token = _running.set((*_running.get(), conversation))
            try:
                yield conversation
            except BaseException:  # Cancelled, and the worker may have been killed for it.
                conversation.prelude = ""
                raise
            finally:
                _running.reset(token)

    def _capability(self, tools: Sequence[Tool]) -> Capability | None:
        if not tools:
            return None
        shape = repr(tools)
        with self._lock:
            if shape not in self._menus:
                if any(each.name == "tools" for each in self.runtime.capabilities):
                    raise ConfigError("The framework's tools are caps.tools. Rename your capability 'tools'.")
                self._menus[shape] = _tools.build(tools, self.tool_options)
                if len(self._menus) > _MOST_MENUS:
                    del self._menus[next(iter(self._menus))]
            return self._menus[shape]

    def _session(self, conversation: Conversation, step: Step) -> Session:
        tools = self._capability(step.tools)
        own = [tools] if tools else []
        with conversation.opening:
            if conversation.session is None:
                conversation.session = self._open(conversation, step, own)
            conversation.tools = tools
            context = step.context if self._context is None else self._context
            conversation.session._renew(context=context, capabilities=own)
            return conversation.session

    def _open(self, conversation: Conversation, step: Step, own: list[Capability]) -> Session:
        runtime = self.runtime
        approver: Any = None if runtime.approver == "pause" else runtime.approver
        terms: dict[str, Any] = {"capabilities": own, "approver": approver}
        if conversation.earlier is None:
            return runtime.session(labels={**step.labels, **self._labels}, **terms, **self._narrowing)
        with suppress(AuditError, ReplayError, SessionError):
            return runtime.resume(conversation.earlier, **terms)
        try:
            session = runtime.resume(conversation.earlier, **terms, variables=False)
        except (AuditError, ReplayError, SessionError) as error:
            raise _Lost(conversation.earlier) from error
        conversation.state_lost = True
        return session

    def _conclude(self, conversation: Conversation, result: Result) -> Result:
        if result.state_lost:
            conversation.prelude = ""
        elif conversation.state_lost:
            notice = observe(Result("ok", state_lost=True), "", self.limits.observation_chars)
            result = replace(result, state_lost=True, observation=f"{result.observation}\n{notice}")
        conversation.state_lost = False
        return result


class Closing:
    """`close` and `with`, for an adapter that has a `_bridge`."""

    _bridge: Bridge

    @property
    def runtime(self) -> Runtime:
        return self._bridge.runtime

    def close(self) -> None:
        """End every conversation, and close the runtime unless it was passed in."""
        self._bridge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check(
    policy: object, limits: object, runtime: object, options: Mapping[str, Any], capabilities: list[Any]
) -> None:
    if runtime is None and policy is None:
        raise ConfigError(
            "There is no policy, and handing over a tool does not allow it. Add\n\n"
            '    policy=Policy(allow=["tools.*"])\n\n'
            'or name single tools, as in "tools.search". Policy() allows computing only. '
            "Policy comes from `from coderuntime import Policy`."
        )
    if options.get("approver") == "pause":
        raise ConfigError('A framework can\'t wait for approver="pause". Pass a function as the approver.')
    for value, kind in ((policy, Policy), (limits, Limits), (runtime, Runtime)):
        if value is not None and not isinstance(value, kind):
            name = kind.__name__
            raise ConfigError(f"{name.lower()} must be a {name}, not {type(value).__name__}.")
    if runtime is None:
        return
    for name in [*options, *(["capabilities"] if capabilities else [])]:
        raise ConfigError(f"With runtime=, give {name} to that Runtime. Only policy and limits narrow it.")


def _prepared(conversation: Conversation, step: Step, result: Result) -> bool:
    if result.ok:
        conversation.prelude = step.prelude
        conversation.state_lost |= result.state_lost
    return result.ok


def _refusal(error: Busy | _Lost) -> Result:
    if isinstance(error, Busy):
        problem = RunError("budget", "Busy", f"nothing ran: {error}", retryable=True)
    else:  # The cause names the host's files, so it is not for the model.
        _log.error("The session %s can't be resumed, so a step was refused: %s", error, error.__cause__)
        problem = RunError("audit", "SessionLost", f"nothing ran: {UNRESUMABLE}")
    return Result("error", error=problem, observation=f"{problem.type}: {problem.message}")
