"""The agent's public face: its settings, and the ways to start, follow, cancel and resume a task."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, TypedDict, Unpack

from coderuntime import (
    Capability,
    CapabilityError,
    ConfigError,
    Context,
    PermissionDenied,
    Runtime,
    Session,
    SessionBusy,
    SessionError,
)
from coderuntime.agent import delegation, prompts
from coderuntime.agent.acting import Performer
from coderuntime.agent.checks import Check, Checks, named
from coderuntime.agent.loop import Bounds, Loop, name_of
from coderuntime.agent.meter import Meter
from coderuntime.agent.model import Model
from coderuntime.agent.modes import MODES, Mode
from coderuntime.agent.outcome import AgentEvent, AgentResult
from coderuntime.agent.restore import restore
from coderuntime.agent.transcript import Transcript
from coderuntime.api import awaiting
from coderuntime.api.options import one_of, positive


class ResumeOptions(TypedDict, total=False):
    context: Any
    on_event: Callable[[AgentEvent], object] | None
    cancel: threading.Event | None


class RunOptions(ResumeOptions, total=False):
    session: Session | None
    inputs: Mapping[str, Any] | None
    labels: Mapping[str, str] | None
    timezone: str | None


class Agent:
    """Has `model` do tasks through `runtime`. One agent can work on many at once.

    Args:
        mode: "code", "json" or "tags".
        fenced: In code mode, True for a model without tool calling, and False never to run a fenced block.
        force_tool: In code mode, require a call to run_python in every reply.
        instructions: Added to the system prompt.
        verify: Checks of the goal, by name: each takes the answer and returns True, False or (False, why).
        max_steps: The most replies that one task may take.
        token_budget: The most tokens that one task may use, its sub-agents and questions included.
        max_seconds: The longest that one `run` or `resume` may take.
        context_tokens: The model's window. Without it, compaction waits until the server complains.
        max_depth: How deep sub-agents may nest.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: Model,
        *,
        mode: str = "code",
        fenced: bool | None = None,
        force_tool: bool = False,
        instructions: str = "",
        verify: Checks = (),
        max_steps: int = 30,
        token_budget: int | None = None,
        max_seconds: float | None = None,
        context_tokens: int | None = None,
        max_depth: int = 2,
    ) -> None:
        one_of("mode", mode, MODES)
        positive(max_steps=max_steps, token_budget=token_budget)
        positive(max_seconds=max_seconds, context_tokens=context_tokens)
        if not callable(getattr(model, "complete", None)):
            raise ConfigError("The model needs a complete(request) method, as Endpoint(base_url, name) has.")
        if (fenced or force_tool) and (mode != "code" or (fenced and force_tool)):
            raise ConfigError("fenced and force_tool are for code mode, and exclude each other.")
        self.runtime = runtime
        self.model = model
        self._mode = Mode(mode, fenced, force_tool)
        self._instructions = instructions
        self._checks = named(verify)
        self._bounds = Bounds(max_steps, max_seconds, context_tokens)
        self._budget = token_budget
        self._max_depth = max_depth
        self._working: dict[str, Loop] = {}
        self.capabilities = self._delegations()
        """`caps.llm` and `caps.agent`, if the policy might allow them. Give them to your own sessions."""

    def run(self, task: str, **options: Unpack[RunOptions]) -> AgentResult:
        """Do a task in a new session, or in `session`, which then stays open.

        `inputs` become variables in the sandbox. `labels`, `context` and `timezone` go to the new session.
        `on_event` may be called from any thread. Setting `cancel` stops the task.
        """
        cancel = options["cancel"] = options.get("cancel") or threading.Event()
        return awaiting.block(lambda: self._start(task, options, blocking=True), cancel.set)

    async def arun(self, task: str, **options: Unpack[RunOptions]) -> AgentResult:
        return await self._start(task, options, blocking=False)

    def resume(self, session: str | Session, **options: Unpack[ResumeOptions]) -> AgentResult:
        """Go on with the last task of a session that paused, crashed or stopped. No effect is repeated."""
        cancel = options["cancel"] = options.get("cancel") or threading.Event()
        return awaiting.block(lambda: self._resume(session, options, blocking=True), cancel.set)

    async def aresume(self, session: str | Session, **options: Unpack[ResumeOptions]) -> AgentResult:
        return await self._resume(session, options, blocking=False)

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Iterator[AgentEvent]:
        """`run` as events. Closing the iterator early cancels the task."""
        events: queue.SimpleQueue[AgentEvent | None] = queue.SimpleQueue()
        cancel = options["cancel"] = options.get("cancel") or threading.Event()
        options["on_event"] = _also(events.put, options.get("on_event"))
        work = awaiting.spawn(lambda: self.run(task, **options))
        work.add_done_callback(lambda _: events.put(None))
        try:
            yield from iter(events.get, None)
        except BaseException:
            cancel.set()
            raise
        finally:
            work.result()

    async def astream(self, task: str, **options: Unpack[RunOptions]) -> AsyncIterator[AgentEvent]:
        events: asyncio.Queue[AgentEvent | None] = asyncio.Queue()
        soon = asyncio.get_running_loop().call_soon_threadsafe
        options["on_event"] = _also(lambda event: soon(events.put_nowait, event), options.get("on_event"))
        work = asyncio.create_task(self.arun(task, **options))
        work.add_done_callback(lambda _: soon(events.put_nowait, None))
        try:
            while event := await events.get():
                yield event
            work.result()
        finally:
            work.cancel()
            await awaiting.finish(work)

    def cancel(self, session_id: str | None = None) -> None:
        """Stop the task in one session, or all of this agent's. Safe from any thread."""
        for working_id, loop in self._working.copy().items():
            if session_id in (None, working_id):
                loop.cancel.set()

    async def _start(self, task: str, options: RunOptions, *, blocking: bool) -> AgentResult:
        inputs, labels, context = options.get("inputs") or {}, options.get("labels"), options.get("context")
        timezone = options.get("timezone")
        if not isinstance(task, str) or not task.strip():
            raise ConfigError("The task is empty. Say what the agent should do.")
        if inputs and self._mode.name != "code":
            raise ConfigError("Inputs are variables, which only code mode has. Put the data in a file.")
        async with contextlib.AsyncExitStack() as stack:
            if (session := options.get("session")) is None:
                session = self.runtime.session(
                    labels=labels, context=context, timezone=timezone, capabilities=self.capabilities
                )
                await stack.enter_async_context(session)
            elif labels or context is not None:
                raise ConfigError("labels and context are for a new session. Give them to runtime.session().")
            elif timezone is not None:
                raise ConfigError("timezone is for a new session. Give it to runtime.session().")
            self._refuse_if_busy(session)
            transcript = await self._open(session, task, inputs, Meter(self._budget), self._checks)
            return await self._work(session, transcript, options, blocking)

    async def _resume(self, session: str | Session, options: ResumeOptions, *, blocking: bool) -> AgentResult:
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(session, str):
                session = await self.runtime.aresume(
                    session, context=options.get("context"), capabilities=self.capabilities
                )
                await stack.enter_async_context(session)
            self._refuse_if_busy(session)
            # Only the runtime's own store has the secret of an encrypted log.
            log = session._state.log.log if isinstance(session, Session) else session.log
            transcript = await awaiting.call(restore, log, self._budget)
            if not transcript.finished:
                transcript.check_names += [
                    name for name in self._checks if name not in transcript.check_names
                ]
            return await self._work(session, transcript, options, blocking)

    def _refuse_if_busy(self, session: Session) -> None:
        if session.id in self._working:
            raise SessionBusy(f"The agent is already at work in session {session.id}. Wait for it to stop.")

    async def _open(
        self,
        session: Session,
        task: str,
        inputs: Mapping[str, Any],
        meter: Meter,
        checks: Mapping[str, Check],
    ) -> Transcript:
        """Log everything that a later process needs to go on with this task."""
        if session.open_run:
            raise SessionError(f"Session {session.id} has a run to finish first. Resume it.")
        if inputs and (error := (await session.arun("pass", inputs=inputs)).error):
            raise ConfigError(f"The inputs can't enter the sandbox: {error.message}")
        name, fenced, force_tool = self._mode.name, self._mode.fenced, self._mode.force_tool
        if name == "code":
            tools, menu = [] if fenced else [prompts.RUN_PYTHON], session.describe()
        else:
            tools, menu = [tool["function"] for tool in session.tools("chat")], ""
        system = f"{Mode(name, fenced, force_tool, tools).system(menu)}\n\n{self._instructions}".strip()
        start = {
            "task": task, "mode": name, "fenced": fenced, "force_tool": force_tool, "system": system,
            "model": name_of(self.model), "tools": tools,
            "checks": list(checks), "inputs": list(inputs),
            **({"opening": prompts.opening(task, inputs, bool(fenced))} if inputs or fenced else {}),
        }  # fmt: skip
        session.record("agent.start", **start)
        return Transcript(start, meter)

    async def _work(
        self, session: Session, transcript: Transcript, options: ResumeOptions, blocking: bool
    ) -> AgentResult:
        performer = Performer(session, (*self.runtime.capabilities, *self.capabilities), blocking=blocking)
        cancel = options.get("cancel") or threading.Event()
        loop = Loop(
            self.model, performer, transcript, self._bounds, self._checks, cancel, options.get("on_event")
        )
        if self._working.setdefault(session.id, loop) is not loop:
            self._refuse_if_busy(session)
        try:
            return await loop.run()
        finally:
            del self._working[session.id]

    def _delegations(self) -> tuple[Capability, ...]:
        taken = {capability.name for capability in self.runtime.capabilities}
        allows = self.runtime.policy.might_allow
        offered = []
        if "llm" not in taken and allows("llm.ask", "external"):
            offered.append(delegation.llm(self.model, lambda ctx: self._caller(ctx).transcript.meter))
        if "agent" not in taken and self._max_depth and allows("agent.run", "external"):
            offered.append(delegation.agent(self._delegate))
        return tuple(offered)

    def _caller(self, ctx: Context) -> Loop:
        """The task that a call belongs to, whose budget it draws on."""
        if (loop := self._working.get(ctx.session_id)) is None:
            raise CapabilityError("This works only during a task of the agent that offers it.")
        return loop

    async def _delegate(self, ctx: Context, task: str, inputs: dict[str, Any]) -> AgentResult:
        parent = self._caller(ctx)
        if parent.performer.session.depth >= self._max_depth:
            raise PermissionDenied(f"Sub-agents may nest {self._max_depth} deep. Do this task yourself.")
        if not task.strip() or not all(name.isidentifier() for name in inputs):
            raise CapabilityError("Give a task, and inputs whose keys are Python names.")
        if inputs and self._mode.name != "code":
            raise CapabilityError("This sub-agent has no variables. Put the data in the task.")
        try:
            child = self.runtime.session(parent=ctx)
        except SessionError as error:
            raise CapabilityError(f"No sub-agent can start now. {error}") from None
        async with child:
            transcript = await self._open(child, task, inputs, Meter(None, parent.transcript.meter), {})
            return await self._work(child, transcript, {"cancel": ctx.cancelled}, blocking=False)


def _also(
    first: Callable[[AgentEvent], object], second: Callable[[AgentEvent], object] | None
) -> Callable[[AgentEvent], object]:
    def both(event: AgentEvent) -> object:
        return first(event), second and second(event)

    return awaiting.WithPictures(both) if isinstance(second, awaiting.WithPictures) else both
