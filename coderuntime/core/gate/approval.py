"""Ask for a yes: from a callback now, or from anyone later, through the log."""

import os
from datetime import UTC, datetime, timedelta
from typing import Any

from coderuntime.core import logs
from coderuntime.core.errors import PermissionDenied
from coderuntime.core.gate.handlers import Unanswered, wait_for
from coderuntime.core.gate.records import open_record, shown_args
from coderuntime.core.gate.state import Invocation, Tenant
from coderuntime.core.journal.writer import Log
from coderuntime.core.results import Approval, ApprovalRequest
from coderuntime.core.wire.values import decode, encode

NO_PAUSE = "the session can't pause for it, because it could not be replayed"
_CALLBACK_SECONDS = 15 * 60
_PAUSE_SECONDS = 24 * 3600


class Waiting(Exception):
    """The call waits for a decision that will come through the log, or its run has stopped."""


def obtain(tenant: Tenant, call: Invocation) -> None:
    """Return if the call is approved."""
    request = _earlier_request(tenant, call)
    answer = _earlier_answer(call, request) if request else None
    if answer is None:
        request = request or _new_request(tenant, call)
        call.scope.unanswered[request.id] = call
        if tenant.approver == "pause" and not (obstacle := _obstacle(tenant, call)):
            call.scope.pending.append(request)
            raise Waiting
        if tenant.approver == "pause":
            answer = Approval(False, None, f"{NO_PAUSE}: {obstacle}", "runtime")
        else:
            answer = _ask_callback(tenant, call, request)
        with tenant.log.lock:
            if call.scope.stopped:
                raise Waiting
            log_decision(tenant.log, request.id, call.id, answer)
            del call.scope.unanswered[request.id]
    assert request is not None
    call.approval = {"id": request.id, "approved": answer.approved, "by": answer.by}
    if not answer.approved:
        subject = " on ".join([call.name, *call.names[:1]])
        who = f"{answer.by} refused" if answer.by else "did not get it"
        why = f": {answer.reason.rstrip('.')}" if answer.reason else ""
        raise PermissionDenied(f'{subject} needs approval under the rule "{request.rule}", and {who}{why}.')


def log_decision(log: Log, request_id: str, call: int, answer: Approval) -> None:
    log.append(
        {
            "event": "approval.decision",
            "id": request_id,
            "call": call,
            "approved": answer.approved,
            "by": answer.by,
            "reason": answer.reason,
            "channel": answer.channel,
        }
    )


def as_approval(answer: Any, channel: str) -> Approval | None:
    """Only a real True or False counts: the text "no" is truthy."""
    if type(answer) is bool:
        return Approval(answer, channel=channel)
    if isinstance(answer, Approval) and type(answer.approved) is bool:
        by = None if answer.by is None else str(answer.by)
        return Approval(answer.approved, by, str(answer.reason or ""), str(answer.channel or channel))
    return None


def source_line(code: str, line: int | None) -> str:
    lines = code.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return lines[line - 1].strip() if line and line <= len(lines) else ""


def _earlier_request(tenant: Tenant, call: Invocation) -> ApprovalRequest | None:
    """The logged request, if it was for exactly what the call would now do."""
    asked = call.asked
    if asked is None or asked["args"] != call.encoded_args or asked["resources"] != list(call.names):
        return None
    return _request(tenant, call, asked["id"], asked["expires_at"], asked["preview"])


def _earlier_answer(call: Invocation, request: ApprovalRequest) -> Approval | None:
    answer: Approval | None = call.asked["answer"] if call.asked else None
    if datetime.now(UTC) >= request.expires_at and (answer is None or answer.approved):
        return Approval(False, None, f"the request expired at {request.expires_at:%Y-%m-%d %H:%M:%S} UTC")
    return answer


def _new_request(tenant: Tenant, call: Invocation) -> ApprovalRequest:
    seconds = tenant.approval_seconds or (_PAUSE_SECONDS if tenant.approver == "pause" else _CALLBACK_SECONDS)
    preview = "" if call.action.preview is None else str(call.action.preview(call.args, call.ctx))
    expires_at = datetime.now(UTC) + timedelta(seconds=seconds)
    request = _request(tenant, call, os.urandom(6).hex(), expires_at, tenant.log.secrets.scrub_text(preview))
    with tenant.log.lock:
        if call.scope.stopped:
            raise Waiting
        record = open_record(tenant, call, "approval.request", call.decision.rule)
        record |= {"id": request.id, "reason": request.reason, "expires_at": expires_at}
        values = {"args": call.encoded_args} | ({"preview": encode(preview)} if preview else {})
        tenant.log.append(record, values)
        call.scope.unanswered[request.id] = call
        tenant.log.flush()
    return request


def _request(
    tenant: Tenant, call: Invocation, id: str, expires_at: datetime, preview: str
) -> ApprovalRequest:
    return ApprovalRequest(
        id=id,
        session_id=tenant.id,
        labels=tenant.labels,
        name=call.name,
        args=decode(encode(shown_args(call))),  # A copy: what is approved can't be changed afterwards.
        resources=call.names,
        rule=call.decision.rule,
        line=call.line,
        expires_at=expires_at,
        reason=call.decision.reason,
        source=tenant.log.secrets.scrub_text(source_line(call.scope.code, call.line)),
        preview=preview,
    )


def _obstacle(tenant: Tenant, call: Invocation) -> str | None:
    if call.scope.parent is not None:
        return "it is the child of another session"
    if call.action.sensitive_args or tenant.log.secrets.scrub(call.encoded_args) != call.encoded_args:
        return "this call has sensitive arguments, which the log does not hold"
    return replay_obstacle(tenant)


def replay_obstacle(tenant: Tenant) -> str | None:
    if tenant.log.digests_only:
        return "its log stores digests only"
    for name, state in tenant.states.items():
        if state and not getattr(tenant.menu.capabilities.get(name), "restore_hooks", True):
            return f"caps.{name} keeps state and has no on_restore hook"
    return tenant.log.gap or tenant.interrupted


def _ask_callback(tenant: Tenant, call: Invocation, request: ApprovalRequest) -> Approval:
    approver = tenant.approver
    if not callable(approver):
        return Approval(False, None, "no approver is set", "runtime")
    seconds = (request.expires_at - datetime.now(UTC)).total_seconds()
    try:
        with call.scope.clock_held(tenant.log.lock):
            answer = wait_for(tenant, call, lambda: approver(request), seconds)
    except Unanswered:
        return Approval(False, None, "the approver did not answer in time", "runtime")
    except BaseException as error:
        logs.logger().error("the approver failed", session=tenant.id, exc_info=error)
        return Approval(False, None, f"the approver failed with {type(error).__name__}", "runtime")
    unclear = Approval(False, None, f"the approver returned a {type(answer).__name__}, not a bool", "runtime")
    return as_approval(answer, "callback") or unclear
