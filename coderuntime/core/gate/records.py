"""A call as the log and the application see it."""

import time
from dataclasses import replace
from hashlib import sha256
from typing import Any
from zlib import crc32

from coderuntime.core.errors import AuditError
from coderuntime.core.gate.state import Invocation, Tenant
from coderuntime.core.journal.chain import Record
from coderuntime.core.journal.secrets import REDACTED
from coderuntime.core.journal.writer import INLINE_BYTES
from coderuntime.core.results import CallRecord, Event
from coderuntime.core.wire.values import TooLarge, Unsupported, encode, load_json

_BRIEF, _FEW = 500, 8


def request_digest(request: bytes) -> str:
    """What replay compares, since it has no action to bind the arguments with.

    A checksum is enough: a snippet that forged a match would gain only the reply that it had before.
    """
    return crc32(request).to_bytes(4).hex()


def milliseconds(seconds: float) -> float:
    return int(seconds * 1e6) / 1000  # `round` takes five times as long.


def shown_args(call: Invocation) -> dict[str, Any]:
    if not (call.known and call.action.sensitive_args):
        return call.args
    # In an invalid call the secret may sit under any name.
    hidden = call.action.sensitive_args if call.needs else call.args
    return {name: REDACTED if name in hidden else value for name, value in call.args.items()}


def open_record(tenant: Tenant, call: Invocation, event: str, rule: str | None) -> Record:
    """The fields that a call's first record has, whichever event that is. Call with the lock held."""
    scope = call.scope
    record = {
        "event": event,
        "call": call.id,
        "run": scope.number,
        "name": call.name if call.known else tenant.log.secrets.scrub_text(call.name),
        "resources": call.names,
        "line": call.line,
        "rule": rule,
    }
    if call.known and call.action.sensitive_args:
        record["redacted"] = ["args"]
    else:
        record["request"] = request_digest(call.request)
    if scope.tape:
        record["tape"], scope.tape = scope.tape, []
    if call.id >= tenant.next_call:
        tenant.next_call = call.id + 1
    return record


def call_record(call: Invocation, verdict: Any, rule: str | None) -> CallRecord:
    args, names, effect = call.args, call.names, call.action.effect if call.known else None
    # Records outlive their calls, so what they keep is bounded: decoded, it may be twenty times this size.
    size = len(call.encoded_args) + (sum(map(len, names)) if names else 0)
    if size > INLINE_BYTES or size > call.scope.room:
        args = {"$sha256": sha256(call.encoded_args).hexdigest()}
        names = tuple(name[:_BRIEF] for name in names[:_FEW])
    else:
        call.scope.room -= size
        if call.known and call.action.sensitive_args:
            args = shown_args(call)
    return CallRecord(call.id, call.name, args, names, effect, call.line, verdict, rule)


def write_start(tenant: Tenant, call: Invocation, verdict: str, rule: str | None, reason: str) -> None:
    call.record = call_record(call, verdict, rule)
    if not call.logged:
        record = open_record(tenant, call, "call.start", rule)
        record["effect"], record["decision"] = call.record.effect, verdict
        if call.resources and any(each.operation for each in call.resources):
            record["operations"] = [operation for operation, _ in call.needs]
        if reason:
            record["reason"] = reason
        if call.approval:
            record["approval"] = call.approval
        if call.known and call.action.sensitive_result:
            record["sensitive"] = True
        tenant.log.append(record, {"args": call.encoded_args})
    call.scope.open[call.id] = call
    call.scope.calls.append(call.record)
    if tenant.hooks:
        tenant.history.append(call.record)


def write_end(tenant: Tenant, call: Invocation, outcome: tuple[str, dict[str, bytes]]) -> None:
    status, values = outcome
    duration = milliseconds(time.monotonic() - call.started) if call.started else 0.0
    call.record.status, call.record.duration_ms = status, duration  # type: ignore[assignment]
    record: Record = {"event": "call.end", "call": call.id, "status": status, "duration_ms": duration}
    if "error" in values:
        call.record.error = load_json(values["error"])["message"]
    elif call.action.sensitive_result:
        record["redacted"], values = ["result"], {"result": encode(REDACTED)}
    if call.attempts > 1:
        record["attempts"] = call.attempts
    if (ctx := call.ctx) is not None:
        if ctx.checks:
            record["checks"] = ctx.checks[:]
        if ctx.used_state and ctx.state:
            record["stateful"] = True
        if ctx.details:
            values = {**values, "details": _details(ctx.details, call)}
    try:
        tenant.log.append(record, values)
    except AuditError:  # No room for a value file. The outcome itself must not be lost with it.
        brief = {name: record[name] for name in ("event", "call", "status", "duration_ms")}
        tenant.log.append({**brief, "redacted": [*values]})
        tenant.log.gap = f"the outcome of call {call.id} could not be stored"
        raise


def announce(call: Invocation, kind: Any) -> None:
    if call.scope.on_event is not None:
        call.scope.emit(Event(kind, call=replace(call.record)))


def _details(details: dict[str, Any], call: Invocation) -> bytes:
    try:
        return encode(dict(details), rich=True)
    except (Unsupported, TooLarge) as error:
        return encode({"error": f"the notes of {call.name} could not be stored: {error}"})
