"""What every adapter does: hold a runtime, and run a snippet in a conversation with a framework's tools."""

import atexit
import threading
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

from coderuntime import Capability, ConfigError, Limits, Output, Policy, Result, RunError, Runtime, Session
from coderuntime.adapters import _tools
from coderuntime.adapters._calling import Awaiting, Blocking, Calling
from coderuntime.adapters._steps import Step
from coderuntime.adapters._texts import losses, text_only
from coderuntime.adapters._tools import Tool
from coderuntime.api.conversations import Block, Conversations
from coderuntime.api.options import as_timezone, expect, positive, several
from coderuntime.api.session_request import NoRoom, Unresumable
from coderuntime.authoring.action import Options
from coderuntime.authoring.describe import describe
from coderuntime.authoring.known_labels import given_labels
from coderuntime.authoring.names import python_name
from coderuntime.core.gate.menu import Menu

_SESSIONS, _MOST_MENUS = 64, 32
_running: ContextVar[tuple[Hashable, ...]] = ContextVar("coderuntime_conversations", default=())


class Bridge:
    """Takes `Runtime`'s arguments and makes one, or borrows `runtime`, which `policy` and `limits` narrow."""

    lasting = False
    """Whether its conversations outlast the process, so that they can pause."""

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
        timezone: str | None = None,
        tool_options: Mapping[str, Options] | None = None,
        max_sessions: int | None = None,
        idle_seconds: float = 900,
        images: bool = True,
        **options: Any,
    ) -> None:
        capabilities = several(capabilities)
        _check(policy, limits, runtime, options, capabilities)
        if options.get("approver") == "pause" and not self.lasting:
            raise ConfigError(f'{adapter} can\'t wait for approver="pause". Pass a function as the approver.')
        if max_sessions is None:
            max_sessions = (runtime and runtime.max_sessions) or _SESSIONS
        positive(max_sessions=max_sessions, idle_seconds=idle_seconds or 0)
        self.conversations = Conversations(most=max_sessions, idle_seconds=idle_seconds, shared=self.lasting)
        self.images = images
        """False for a model that reads only text."""
        self.tool_options = dict(tool_options or {})
        self._labels = {"adapter": adapter, **(labels or {})}
        self._borrowed, self._runtime, self._in_use = runtime is not None, runtime, False
        self._context, self._timezone = context, as_timezone(timezone)
        self._narrowing: dict[str, Any] = {"policy": policy, "limits": limits} if runtime else {}
        self._options = {**options, "capabilities": capabilities, "policy": policy, "limits": limits}
        self._menus: dict[str, Capability] = {}
        self._preludes: weakref.WeakKeyDictionary[Session, str] = weakref.WeakKeyDictionary()
        """The set-up code that each session's worker has run."""
        self._lock = threading.RLock()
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
        self.conversations.after_collection(owner, self.close)

    def close(self) -> None:
        """End every conversation, and a runtime of its own. Later use starts afresh."""
        with self._lock:
            self._in_use = False
            atexit.unregister(self.close)
            runtime = None if self._borrowed else self._runtime
            self._runtime = self._runtime if self._borrowed else None
        self.conversations.close(cancel=True)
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
        """What snippets and rules call each tool: `get-sum` is `get_sum`."""
        chosen = self.tool_options
        return {t.name: chosen.get(t.name, {}).get("name") or python_name(t.name, "tool") for t in tools}

    def bare_names(self, tools: Sequence[Tool]) -> str:
        """Code that makes each tool callable without `caps.tools`."""
        return "".join(
            f"{name} = caps.tools.{name}\n" for name in self.names(tools).values() if name != "caps"
        )

    def describe(self, tools: Sequence[Tool]) -> str:
        runtime, narrowing = self.runtime, self._narrowing.get("policy")
        offered = [*runtime.capabilities, *filter(None, [self._capability(tools)])]
        policy = runtime.policy.narrow(narrowing) if narrowing else runtime.policy
        menu = Menu(offered, given_labels(policy, self._labels), runtime.protected)
        note = "\n\nThe actions of `caps.tools` can also be called by their bare names." if tools else ""
        zone = self._timezone or runtime.timezone
        return describe(menu.offered, imports=runtime.imports, native=runtime.native, timezone=zone) + note

    def run(self, step: Step) -> Result:
        return Blocking.finish(self._perform(Blocking(), step))

    async def arun(self, step: Step) -> Result:
        return await self._perform(Awaiting(), step)

    async def _perform(self, calling: Calling, step: Step) -> Result:
        runtime, tools = self.runtime, self._capability(step.tools)
        terms = {
            "labels": {**step.labels, **self._labels},
            "context": step.context if self._context is None else self._context,
            "capabilities": [tools] if tools else [],
            "approver": None if runtime.approver == "pause" else runtime.approver,
            "timezone": self._timezone,
            **self._narrowing,
        }
        block = self._block(object() if step.key is None else step.key, step, terms)
        block.keep = step.key is not None
        if (self, block.key) in _running.get():
            return _refusal(
                NoRoom("this conversation's code is waiting for the tool that sent this snippet.")
            )
        try:
            async with AsyncExitStack() as stack:
                stack.callback(_running.reset, _running.set((*_running.get(), (self, block.key))))
                stack.enter_context(_tools.offering(step.tools, self.limits))
                return await self._take(calling, await self._open(calling, stack, block, step), step)
        except (NoRoom, Unresumable) as error:
            return _refusal(error)
        finally:
            if step.key is None:
                self.conversations.end(block.key)

    def _block(self, key: Hashable, step: Step, terms: dict[str, Any]) -> Block:
        return self.conversations.block(self.runtime, key, **terms)

    async def _open(self, calling: Calling, stack: AsyncExitStack, block: Block, step: Step) -> Session:
        return await calling.enter(stack, block)

    async def _take(self, calling: Calling, session: Session, step: Step) -> Result:
        ready = Result("ok")
        if self._needs_prelude(session, step):
            ready = await self._run_prelude(calling, session, step)
        result = await self._run_code(calling, session, step, ready) if ready.ok else ready
        return self._conclude(session, step, ready, result)

    async def _run_prelude(self, calling: Calling, session: Session, step: Step) -> Result:
        return await calling.method(session, "run", step.prelude, inputs=step.variables)  # type: ignore[no-any-return]

    async def _run_code(self, calling: Calling, session: Session, step: Step, ready: Result) -> Result:
        return await calling.method(session, "run", step.code, inputs=step.inputs)  # type: ignore[no-any-return]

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

    def _needs_prelude(self, session: Session, step: Step) -> bool:
        """It counts as not run until the step concludes, since a cancellation may kill the worker."""
        return self._preludes.pop(session, "") != step.prelude or bool(step.variables)

    def for_model(self, result: Result) -> tuple[str, list[Output]]:
        return (result.observation, result.outputs) if self.images else (text_only(result), [])

    def _conclude(self, session: Session, step: Step, ready: Result, result: Result) -> Result:
        if ready.ok and not result.state_lost:
            self._preludes[session] = step.prelude
        # The model never sees the prelude's result.
        if ready.ok and not result.state_lost and (notice := losses(ready, self.limits.observation_chars)):
            told = f"{result.observation}\n{notice}"
            result = replace(result, state_lost=ready.state_lost, recovery=ready.recovery, observation=told)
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
    for value, kind in ((policy, Policy), (limits, Limits), (runtime, Runtime)):
        expect(value, kind)
    if runtime is None:
        return
    for name in [*options, *(["capabilities"] if capabilities else [])]:
        raise ConfigError(f"With runtime=, give {name} to that Runtime. Only policy and limits narrow it.")


def _refusal(error: NoRoom | Unresumable) -> Result:
    if isinstance(error, NoRoom):
        problem = RunError("budget", "Busy", f"nothing ran: {error}", retryable=True)
    else:
        problem = RunError("audit", "SessionLost", f"nothing ran: {error}")
    return Result("error", error=problem, observation=f"{problem.type}: {problem.message}")
