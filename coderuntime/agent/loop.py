"""The agent's loop: ask the model, do what it says, tell it what happened, check its answer."""

import asyncio
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coderuntime import ApprovalRequest, Event, Output
from coderuntime.agent import compaction, prompts, replies
from coderuntime.agent.acting import Performer
from coderuntime.agent.checks import Check, make_check
from coderuntime.agent.meter import request_chars
from coderuntime.agent.model import Model, ModelError, Reply, Request
from coderuntime.agent.outcome import AgentEvent, AgentResult, CheckResult, EventKind, StopReason
from coderuntime.agent.transcript import Transcript, message_fields, reply_fields
from coderuntime.api.awaiting import WithPictures, finish, wants
from coderuntime.api.tracing import live_spans

_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Bounds:
    max_steps: int
    max_seconds: float | None
    context_tokens: int | None


@dataclass(frozen=True, slots=True)
class Stop:
    reason: StopReason
    why: str | None = None
    pending: tuple[ApprovalRequest, ...] = ()


_CANCELLED = Stop("cancelled", "The task was cancelled.")


def name_of(model: Model) -> str:
    return str(getattr(model, "name", type(model).__name__))


@dataclass(slots=True)
class Loop:
    """One task in one session. All of its state is in `transcript`, so a resumed task starts here too."""

    model: Model
    performer: Performer
    transcript: Transcript
    bounds: Bounds
    checks: Mapping[str, Check]
    cancel: threading.Event
    on_event: Callable[[AgentEvent], object] | None
    _step: int = 0

    async def run(self) -> AgentResult:
        work, spans = self._watch(), live_spans()
        return await (spans.agent(self.performer.session.id, name_of(self.model), work) if spans else work)

    async def _watch(self) -> AgentResult:
        """Work until something stops the task, watching the clock and `cancel` meanwhile."""
        self._step = self.transcript.step
        if self.transcript.finished:
            return self._end(Stop("finished"))
        seconds = self.bounds.max_seconds
        started = time.monotonic()
        work = asyncio.create_task(self._work())
        stop, interrupted = _CANCELLED, None
        try:
            while not work.done() and not self.cancel.is_set():
                if seconds is not None and time.monotonic() - started >= seconds:
                    stop = Stop("timeout", f"The task took over {seconds:g} s.")
                    break
                await asyncio.wait([work], timeout=_POLL_SECONDS)
        except asyncio.CancelledError as error:
            interrupted = error
        work.cancel()
        try:
            await finish(work)
        except asyncio.CancelledError as error:
            interrupted = error
        result = self._end(stop if work.cancelled() else work.result())
        if interrupted:
            raise interrupted
        return result

    async def _work(self) -> Stop:
        while not self.cancel.is_set():
            if self.transcript.pending:
                stop = await self._act()
            elif self.transcript.answer is not None:
                stop = await self._verify(self.transcript.answer)
            else:
                stop = self._limit() or await self._ask()
            if stop:
                return stop
            await asyncio.sleep(0)  # A model that never waits must not keep the clock from being read.
        return _CANCELLED

    def _limit(self) -> Stop | None:
        if self.transcript.repeats(3):
            return Stop("repeating", "The model took the same steps three times, with the same results.")
        if self.transcript.step >= self.bounds.max_steps:
            return Stop("max_steps", f"The task was not done in {self.bounds.max_steps} steps.")
        if spent := self.transcript.meter.exhausted():
            return Stop("budget", spent)
        return None

    async def _ask(self) -> Stop | None:
        transcript = self.transcript
        self._step = transcript.step + 1
        if transcript.repeats(2):
            self._record("agent.notice", text=prompts.REPEATED)
        compacted = self._make_room(overflowed=False)
        while True:
            new = [message_fields(m) for m in transcript.messages[transcript.sent :] if m.role != "assistant"]
            self._record("model.request", messages=new, **({"compacted": compacted} if compacted else {}))
            self._emit("request")
            request = dataclasses.replace(
                transcript.request(), on_delta=self._delta, conceal=self.performer.conceal
            )
            try:
                reply = await self._reply(request)
                break
            except ModelError as error:
                self._record("model.response", error=str(error))
                if not (error.overflow and (compacted := self._make_room(overflowed=True))):
                    return Stop("model_error", str(error))
        problem = replies.problem(reply, transcript)
        self.performer.conceal_arguments(reply, transcript.mode)
        self._record("model.response", **reply_fields(reply), **({"problem": problem} if problem else {}))
        if reply.stop == "refusal":
            return Stop("model_error", "The model refused the task, or a content filter stopped its reply.")
        if problem:
            self._emit("observation", problem)
        return None

    async def _reply(self, request: Request) -> Reply:
        work, spans = replies.ask(self.model, request), live_spans()
        return await (spans.chat(self.performer.session.id, name_of(self.model), work) if spans else work)

    def _make_room(self, overflowed: bool) -> list[int]:
        """The observations to shorten: none until the window is nearly full, or the server says it is."""
        size = request_chars(self.transcript.request())
        window = size if overflowed else (self.bounds.context_tokens or 0) * self.transcript.chars_per_token
        if not window or size <= window * compaction.HIGH_WATER:
            return []
        return compaction.choose(self.transcript.messages, size - window * compaction.REFILL)

    async def _act(self) -> Stop | None:
        act, begun = self.transcript.pending[0], self.transcript.begun
        if act.problem:
            self._observe(act.problem, error=True)
            return None
        if self.transcript.stopped and not begun:
            self._record("agent.resume")
        if act.code is not None and not begun:
            self._emit("code", act.code)
        recalled = begun and not self.performer.session.open_run
        result = await self.performer.do(act, begun, WithPictures(self._pass_on))
        if result.status == "paused":
            return Stop("paused", "A call is waiting for approval.", tuple(result.pending))
        answer = {"answer": prompts.answer_text(result.value)} if result.finished else {}
        self._observe(result.observation, result.outputs, error=not result.ok, **answer)
        return _CANCELLED if result.error and result.error.kind == "cancelled" and not recalled else None

    def _observe(self, text: str, outputs: Sequence[Output] = (), **fields: Any) -> None:
        if outputs:
            fields["outputs"] = [dataclasses.asdict(each) for each in outputs]
        self._record("agent.observation", text=text, **fields)
        if self.on_event:
            self.on_event(AgentEvent("observation", self._step, text, outputs=tuple(outputs)))

    async def _verify(self, answer: str) -> Stop | None:
        for name in self.transcript.check_names:
            check = await make_check(name, self.checks.get(name), answer)
            self._record("agent.check", **dataclasses.asdict(check))
            self._emit("check", f"{name}: {check.outcome}. {check.detail}".strip())
        if failed := [check for check in self.transcript.checks.values() if check.outcome == "failed"]:
            self._record("agent.notice", text=prompts.checks_failed(failed))
            return None
        return Stop("finished")

    def _end(self, stop: Stop) -> AgentResult:
        transcript, session = self.transcript, self.performer.session
        unmade = "The agent stopped before this could be checked."
        checks = [
            transcript.checks.get(n, CheckResult(n, "unchecked", unmade)) for n in transcript.check_names
        ]
        answer = transcript.answer if stop.reason == "finished" else None
        usage = transcript.meter.usage
        result = AgentResult(
            answer, stop.reason, usage, transcript.step, session.id, tuple(checks), stop.why, stop.pending
        )
        if not session.paused and not transcript.finished:  # A paused session has let go of its log.
            fields = result.to_data()
            del fields["session_id"], fields["pending"]
            self._record("agent.end", **fields)
        on_event, self.on_event = self.on_event, None  # A blocking model that was abandoned may still speak.
        if on_event:
            on_event(AgentEvent("end", transcript.step, stop.reason, result=result))
        return result

    def _record(self, event: str, **fields: Any) -> None:
        self.performer.session.record(event, step=self._step, **fields)
        self.transcript.apply(event, {"step": self._step, **fields})

    def _delta(self, kind: EventKind, text: str) -> None:
        if text:
            self._emit(kind, text)

    def _emit(self, kind: EventKind, text: str = "") -> None:
        if self.on_event:
            self.on_event(AgentEvent(kind, self._step, text))

    def _pass_on(self, event: Event) -> None:
        if self.on_event and wants(self.on_event, event):
            rest: dict[str, Any] = {"done": event.done, "total": event.total, "outputs": event.outputs}
            self.on_event(AgentEvent(event.kind, self._step, event.text, event.call, **rest))
