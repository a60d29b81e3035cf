"""Send logs to an OpenTelemetry collector: a trace for each session, with its runs, calls and model turns.

Spans carry names, resources and decisions, but no code, arguments, results or prompts. Their ids come
from the log, so sending a log twice gives the same spans twice, not a second trace.
"""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from coderuntime.audit import conventions
from coderuntime.audit.calls import CallView, walk
from coderuntime.audit.display import as_dict, as_text, field, shown
from coderuntime.audit.filters import Filter
from coderuntime.audit.locating import ignore
from coderuntime.audit.sessions import run_outcome, summarise
from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.reader import OnDamage, Record
from coderuntime.core.journal.store import SESSION_ID, StoredLog

try:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.export import SpanExportResult
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope
    from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags
except ImportError:
    raise ConfigError('Spans need the otel extra. In the project\'s folder: pip install ".[otel]"') from None

_BATCH = 512
_SCOPE = InstrumentationScope("coderuntime.audit")


def send_spans(logs: Iterable[StoredLog], chosen: Filter, endpoint: str | None, on_damage: OnDamage) -> int:
    """Send spans over OTLP/HTTP and count them. With no endpoint, the usual OTEL_* variables give it."""
    exporter = OTLPSpanExporter(endpoint=endpoint)
    resource = Resource.create()
    if str(resource.attributes.get("service.name")).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "coderuntime"}))
    spans = (span for log in logs for span in _Trace(log, resource).spans(chosen, on_damage))
    sent = 0
    try:
        while batch := list(islice(spans, _BATCH)):
            if exporter.export(batch) is not SpanExportResult.SUCCESS:
                raise AuditError(
                    f"The collector took {sent:,} spans and then failed. Check that --endpoint is its "
                    "OTLP/HTTP address, such as http://localhost:4318/v1/traces."
                )
            sent += len(batch)
    finally:
        exporter.shutdown()  # type: ignore[no-untyped-call]
    return sent


class _Trace:
    def __init__(self, log: StoredLog, resource: Resource) -> None:
        self._log, self._resource = log, resource

    def spans(self, chosen: Filter, on_damage: OnDamage) -> Iterator[ReadableSpan]:
        summary = summarise(self._log, on_damage)
        if not chosen.takes_session(summary):
            return
        opened: dict[str, Record] = {}
        model = ""
        for item in walk(self._log, ignore):
            if isinstance(item, CallView):
                if chosen.takes(item):
                    yield self._call(item)
            elif item.event in ("run.start", "model.request"):
                if item.event == "run.start" and "run.start" in opened:
                    yield self._run(opened["run.start"], None, item.text("ts"))
                opened[item.event] = item
            elif item.event == "agent.start":
                model = as_text(field(item, "model")) or ""
            elif item.event == "run.end" and "run.start" in opened:
                yield self._run(opened.pop("run.start"), item, item.text("ts"))
            elif item.event == "model.response":
                yield self._turn(opened.pop("model.request", item), item, model)
        if "run.start" in opened:
            yield self._run(opened["run.start"], None, summary.ended)
        attributes = conventions.of_labels(summary.labels)
        attributes |= {"coderuntime.state": summary.state, "coderuntime.outcome": summary.outcome}
        parent = summary.parent if SESSION_ID.fullmatch(summary.parent or "") else None
        links = [Link(_context(parent, "session"))] if parent else []
        yield self._span("session", "session", None, summary.started, summary.ended, attributes, "", links)

    def _run(self, start: Record, end: Record | None, ended: str) -> ReadableSpan:
        outcome = run_outcome(end) if end else "unfinished"
        attributes: dict[str, Any] = {"coderuntime.run": start.integer("run"), "coderuntime.outcome": outcome}
        if end:
            attributes |= {f"coderuntime.{name}": end.number(name) for name in ("cpu_ms", "peak_memory_mb")}
        failure = outcome if end and outcome != "ok" else ""
        key = f"run {start.integer('run')}"
        return self._span(conventions.RUN, key, "session", start.text("ts"), ended, attributes, failure)

    def _call(self, call: CallView) -> ReadableSpan:
        row = call.row()
        name, attributes = conventions.of_call(self._log.session, row)
        attributes["coderuntime.args_size"] = as_dict(row.get("args_cut")).get("size")
        attributes["coderuntime.requests"] = call.requests or None
        failure = conventions.call_failure(call.status)
        ended = (call.end or call.start).text("ts")
        key = f"line {call.start.line}"
        return self._span(name, key, f"run {row['run']}", row["ts"], ended, attributes, failure)

    def _turn(self, request: Record, response: Record, model: str) -> ReadableSpan:
        name, attributes = conventions.of_chat(model)
        attributes |= conventions.of_usage(as_dict(field(response, "usage")))
        times = request.text("ts"), response.text("ts")
        failure = "model_error" if response.fields.get("error") else ""
        return self._span(name, f"line {response.line}", "session", *times, attributes, failure)

    def _span(
        self,
        name: str,
        key: str,
        parent: str | None,
        started: str,
        ended: str,
        attributes: dict[str, Any],
        failure: str,
        links: Iterable[Link] = (),
    ) -> ReadableSpan:
        session = self._log.session
        return ReadableSpan(
            name,
            _context(session, key),
            _context(session, parent) if parent else None,
            self._resource,
            conventions.finished(session, attributes, failure),
            links=list(links),
            status=Status(StatusCode.ERROR, shown(failure)) if failure else Status(),
            start_time=_nanoseconds(started),
            end_time=_nanoseconds(ended),
            instrumentation_scope=_SCOPE,
        )


def _context(session: str, key: str) -> SpanContext:
    def number(text: str, size: int) -> int:
        return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:size])

    return SpanContext(
        number(session, 16), number(f"{session} {key}", 8), False, TraceFlags(TraceFlags.SAMPLED)
    )


def _nanoseconds(ts: str) -> int:
    try:
        return min(max(round(datetime.fromisoformat(ts).timestamp() * 1e6) * 1000, 0), (1 << 63) - 1)
    except (ValueError, OverflowError):
        return 0
