"""Spans for runs, calls, agents and model turns as they happen, under the application's current span.

They go to the application's own tracer provider. No exception is recorded, since its message may hold data.
"""

import contextvars
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from functools import lru_cache
from typing import Any, TypeVar

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, Status, StatusCode

from coderuntime.audit import conventions
from coderuntime.audit.conventions import Attributes, finished
from coderuntime.core import logs
from coderuntime.core.gate.run import Run
from coderuntime.core.gate.state import SessionState
from coderuntime.core.results import CallRecord, Event, Result

T = TypeVar("T")
_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@lru_cache(maxsize=1)
def spans_for(provider: trace.TracerProvider) -> "LiveSpans":
    return LiveSpans(provider.get_tracer("coderuntime"))


class LiveSpans:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def run(self, session: SessionState, run: Run, job: Callable[[], Result]) -> Result:
        with self._span(session.id, conventions.RUN, conventions.of_labels(session.labels)) as span:
            calls = _Calls(self._tracer, span, session, run.on_event)
            run.on_event, run.within, run.variables = calls.hear, calls.within, contextvars.copy_context()
            try:
                result = job()
            finally:
                calls.close()
            outcome = result.error.kind if result.error else result.status
            facts = {"coderuntime.run": run.number or None, "coderuntime.outcome": outcome}
            _describe(span, session.id, facts, outcome if result.error else "")
            return result

    async def agent(self, session: str, model: str, work: Awaitable[T]) -> T:
        """`work` gives an AgentResult."""
        with self._span(session, *conventions.of_agent(model)) as span:
            result: Any = await work
            facts = {"coderuntime.outcome": result.stop_reason, **conventions.of_usage(asdict(result.usage))}
            _describe(
                span,
                session,
                facts,
                "" if result.stop_reason in ("finished", "paused") else result.stop_reason,
            )
            return result  # type: ignore[no-any-return]

    async def chat(self, session: str, model: str, work: Awaitable[T]) -> T:
        """`work` gives a Reply."""
        with self._span(session, *conventions.of_chat(model), SpanKind.CLIENT) as span:
            reply: Any = await work
            usage = conventions.of_usage(asdict(reply.usage)) if reply.usage else {}
            _describe(span, session, {"gen_ai.response.finish_reasons": [reply.stop], **usage}, "")
            return reply  # type: ignore[no-any-return]

    @contextmanager
    def _span(
        self, session: str, name: str, attributes: Attributes, kind: SpanKind = SpanKind.INTERNAL
    ) -> Iterator[Span]:
        span: Span = trace.INVALID_SPAN
        with _harmless():
            span = self._tracer.start_span(name, kind=kind, attributes=finished(session, attributes))
        try:
            with _current(span):
                yield span
        except BaseException as error:
            _describe(span, session, {}, type(error).__name__)
            raise
        finally:
            with _harmless():
                span.end()


class _Calls:
    """The spans of one run's calls. Any thread may report on one."""

    def __init__(
        self,
        tracer: trace.Tracer,
        run: Span,
        session: SessionState,
        listener: Callable[[Event], object] | None,
    ) -> None:
        self._tracer, self._run, self._session, self._listener = tracer, run, session, listener
        self._open: dict[int, Span] = {}
        wanted = os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event")
        self._names_resources = wanted and not session.log.encrypted

    def hear(self, event: Event) -> None:
        if (call := event.call) is not None and event.kind != "progress" and self._run.is_recording():
            with _harmless():
                self._start(call) if event.kind == "call.start" else self._end(call.call, call.status)
        if self._listener is not None:
            self._listener(event)

    def within(self, call: int) -> AbstractContextManager[object]:
        """So that a handler's own spans, such as those of its HTTP client, come under its call."""
        return _current(self._open.get(call, self._run))

    def close(self) -> None:
        for call in list(self._open):
            with _harmless():
                self._end(call, "unknown")

    def _start(self, call: CallRecord) -> None:
        row: dict[str, Any] = {
            name: getattr(call, name) for name in ("call", "line", "effect", "decision", "rule")
        }
        row["name"] = call.name if call.effect else "unknown"  # Or it would be the snippet's own text.
        if self._names_resources:
            row["resources"] = [*map(self._session.log.scrubber.scrub, call.resources)]
        name, attributes = conventions.of_call(self._session.id, row)
        parent = trace.set_span_in_context(self._run)
        self._open[call.call] = self._tracer.start_span(
            name, parent, attributes=finished(self._session.id, attributes)
        )

    def _end(self, call: int, status: str) -> None:
        if (span := self._open.pop(call, None)) is not None:
            _describe(
                span, self._session.id, {"coderuntime.status": status}, conventions.call_failure(status)
            )
            span.end()


def _describe(span: Span, session: str, attributes: Attributes, failure: str) -> None:
    span.set_attributes(finished(session, attributes, failure))
    if failure:
        span.set_status(Status(StatusCode.ERROR, failure))


def _current(span: Span) -> AbstractContextManager[object]:
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


@contextmanager
def _harmless() -> Iterator[None]:
    """A span processor is the application's code, and its failure must not cost a run its result."""
    try:
        yield
    except Exception as error:
        logs.logger().error("a span was lost", exc_info=error)
