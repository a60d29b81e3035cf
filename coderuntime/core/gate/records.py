"""A call as the log and the application see it. Whoever writes a record holds the session's lock."""

import re
import time
from dataclasses import replace
from hashlib import sha256
from typing import Any
from zlib import crc32

from coderuntime.core.errors import AuditError
from coderuntime.core.gate.run import Invocation, Outcome
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.scrubber import REDACTED, scrub_value
from coderuntime.core.journal.store import INLINE_BYTES
from coderuntime.core.journal.writer import NO_VALUES, Fields, Values, digest_of, mark_redacted
from coderuntime.core.results import CallRecord, Event
from coderuntime.core.wire.values import TooLarge, Unsupported, dump_json, encode, load_json

_BRIEF, _FEW, _REMARK_CHARS = 500, 8, 120
_PATH = re.compile(rb'\[\["(?:[^"\\]|\\.){0,4096}+"')


def request_digest(call: Invocation) -> str:
    """What replay compares, since it has no action to bind the arguments with.

    A checksum is enough: a snippet that forged a match would gain only the reply that it had before.
    Of native code's calls only the path counts, as it puts clocks and leftovers of memory into its files.
    """
    path = call.files is not None and call.files.native and _PATH.match(call.request)
    return crc32(path[0] if path else call.request).to_bytes(4).hex()


def milliseconds(seconds: float) -> float:
    return int(seconds * 1e6) / 1000  # `round` takes five times as long.


def shown_args(call: Invocation) -> dict[str, Any]:
    if not (call.known and call.action.sensitive_args):
        return call.args
    # In an invalid call the secret may sit under any name.
    hidden = call.action.sensitive_args if call.needs else call.args
    return {name: REDACTED if name in hidden else value for name, value in call.args.items()}


def whole_args(session: SessionState, call: Invocation) -> Values:
    """The arguments with those that are sensitive, for a log that can keep them."""
    if not (call.needs and call.action.sensitive_args and session.log.encrypted):
        return NO_VALUES
    return {"args": encode(call.args, rich=True)}


def open_record(session: SessionState, call: Invocation, event: str, rule: str | None) -> Fields:
    """The fields that a call's first record has, whichever event that is."""
    run = call.run
    record = {
        "event": event,
        "call": call.id,
        "run": run.number,
        "name": call.name if call.known else session.log.scrubber.scrub(call.name),
        "resources": call.names,
        "line": call.line,
        "rule": rule,
    }
    if call.known and call.action.sensitive_args:
        record["redacted"] = ["args"]
    else:
        record["request"] = request_digest(call)
    if call.files is not None and call.files.native:
        record["native"] = True
    if run.tape:
        record["tape"], run.tape = run.tape, []
    if call.id >= session.next_call:
        session.next_call = call.id + 1
    return record


def call_record(call: Invocation, verdict: Any, rule: str | None) -> CallRecord:
    args, names, effect = call.args, call.names, call.action.effect if call.known else None
    # Records outlive their calls, so what they keep is bounded: decoded, it may be twenty times this size.
    size = len(call.encoded_args) + (sum(map(len, names)) if names else 0)
    if size > INLINE_BYTES or size > call.run.room:
        args, names = {"$sha256": sha256(call.encoded_args).hexdigest()}, _brief(names)
    else:
        call.run.room -= size
        if call.known and call.action.sensitive_args:
            args = shown_args(call)
    return CallRecord(call.id, call.name, args, names, effect, call.line, verdict, rule)


def write_start(
    session: SessionState, call: Invocation, verdict: str, rule: str | None, refusal: str | None = None
) -> None:
    call.record = call_record(call, verdict, rule)
    if call.past is None or call.past.start is None:
        record, args = open_record(session, call, "call.start", rule), call.encoded_args
        record["effect"], record["decision"] = call.record.effect, verdict
        if call.resources:
            if any(each.operation for each in call.resources):
                record["operations"] = [need[0] for need in call.needs]
            if any(need[2:] for need in call.needs):
                record["kinds"] = ["".join(need[2:]) for need in call.needs]
        if call.approval:
            record["approval"] = call.approval
        if call.known and call.action.sensitive_result:
            record["sensitive"] = True
        if call.known and call.action.names_only:
            record["names_only"] = True
        if refusal is not None:
            args = _note_refusal(session, call, record, refusal)
        if session.log.cipher is None:
            session.log.append(record, {"args": args})
        elif call.known:
            session.log.append(record, {"args": args}, whole_args(session, call))
        else:  # The name is the snippet's own text.
            session.log.append(record, {"args": args, "name": encode(record["name"])})
    call.logged = session.log.records
    call.run.open[call.id] = call
    call.run.calls.append(call.record)
    if session.shared.hooks:
        session.memory.calls.append(call.record)


def write_checks(call: Invocation) -> None:
    """Log a call's checks ahead of its end, where their place among other calls matters to the policy."""
    ctx = call.ctx
    if checks := ctx.checks[ctx.checks_logged :]:
        ctx.session.log.append({"event": "call.check", "call": call.id, "checks": checks})
        ctx.checks_logged += len(checks)
    ctx.session.memory.checking.discard(call)


def write_end(session: SessionState, call: Invocation, outcome: Outcome) -> None:
    (status, values), whole = outcome, NO_VALUES
    duration = milliseconds(time.monotonic() - call.started) if call.started else 0.0
    call.record.status, call.record.duration_ms = status, duration  # type: ignore[assignment]
    record: Fields = {"event": "call.end", "call": call.id, "status": status, "duration_ms": duration}
    if "error" in values:
        call.record.error = load_json(values["error"])["message"]
    elif call.action.sensitive_result:
        record["redacted"], values, whole = ["result"], {"result": encode(REDACTED)}, values
    if call.usage is not None and call.usage.vouches and status == "ok":
        record["vouches"] = call.usage.vouches
    if call.attempts > 1:
        record["attempts"] = call.attempts
    if (ctx := call.ctx) is not None:
        if ctx.checks:
            record["checks"] = ctx.checks[:]
        if ctx.checks_logged:
            record["checks_logged"] = ctx.checks_logged
        if ctx.used_state and ctx.state:
            record["stateful"] = True
        if ctx.places:
            record["file"] = [*map(session.log.scrubber.scrub, ctx.places)]
        if ctx.remarked:
            call.record.remark = session.log.scrubber.scrub(ctx.remarked)[:_REMARK_CHARS]
            values = {**values, "remark": encode(call.record.remark)}
        if ctx.details:
            values = {**values, "details": _details(ctx.details, call)}
    try:
        session.log.append(record, values, whole)
    except AuditError:  # No room for its values. The outcome itself must not be lost with them.
        brief = {name: record[name] for name in ("event", "call", "status", "duration_ms")}
        session.log.append({**brief, "redacted": [*values, *(["checks"] if "checks" in record else [])]})
        raise


def announce(call: Invocation, kind: Any) -> None:
    call.run.emit(Event(kind, call=replace(call.record)))


def _note_refusal(session: SessionState, call: Invocation, record: Fields, reason: str) -> bytes:
    """Gives the arguments to log. A call that has no right to run has none to fill the disk either."""
    log = session.log
    if reason and not log.digests_only:
        record["reason"] = reason
    if record["decision"] == "deny":
        record["refused_by"] = call.refused_by
    if len(call.names) + sum(map(len, call.names)) > INLINE_BYTES // 2:
        record["resources"] = _brief(tuple(map(log.scrubber.scrub, call.names[:_FEW])))
        record |= {name: record[name][:_FEW] for name in ("operations", "kinds") if name in record}
        record["resources_cut"] = len(call.names)
    return cut_args(session, call.encoded_args, record)


def cut_args(session: SessionState, args: bytes, record: Fields) -> bytes:
    """The arguments of a call that may not run, as they are logged: if long, by start, size and digest."""
    if len(args) <= INLINE_BYTES or session.log.digests_only:
        return args
    if (clean := scrub_value(session.log.scrubber, args)) != args:
        mark_redacted(record, "args")
    record["args_cut"] = {"start": clean[: 2 * _BRIEF].decode(errors="ignore"), "size": len(clean)}
    return dump_json(digest_of(clean))


def _brief(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name[:_BRIEF] for name in names[:_FEW])


def _details(details: dict[str, Any], call: Invocation) -> bytes:
    try:
        return encode(dict(details), rich=True)
    except (Unsupported, TooLarge) as error:
        return encode({"error": f"the notes of {call.name} could not be stored: {error}"})
