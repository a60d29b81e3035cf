"""Ask for a yes: from a callback now, or from anyone later, through the log."""

import os
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from coderuntime.core import logs
from coderuntime.core.errors import PermissionDenied
from coderuntime.core.gate.handlers import Unanswered, wait_for
from coderuntime.core.gate.records import cut_args, open_record, shown_args, whole_args
from coderuntime.core.gate.run import Invocation
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.history import as_request, cut_source, source_line
from coderuntime.core.journal.scrubber import scrub_value
from coderuntime.core.journal.writer import LogWriter
from coderuntime.core.results import Approval, ApprovalRequest
from coderuntime.core.wire.values import decode, encode

NO_PAUSE = "the session can't pause for it, because it could not be replayed"
_CALLBACK_SECONDS = 15 * 60
_PAUSE_SECONDS = 24 * 3600
_MOST_ASKED = 3

Obstacle = Callable[[], str | None]
"""Says what would keep the session from resuming, if anything."""


class Waiting(Exception):
    """The call waits for a decision that will come through the log, or its run has stopped."""


def obtain(session: SessionState, call: Invocation, why_no_pause: Obstacle) -> None:
    """Return if the call is approved for what it would do now. A yes to an outdated preview is no yes."""
    request, answer = _logged(session, call)
    asked = call.past.approvals if call.past else 0
    while answer is None or answer.approved:
        preview = "" if call.action.preview is None else str(call.action.preview(call.args, call.ctx))
        preview = session.log.scrubber.scrub(preview)
        if request is not None and request.preview != preview:
            request = answer = None
        if answer is not None:
            break
        objection = _objection(session, call, why_no_pause, asked := asked + 1)
        request = request or _new_request(session, call, preview, futile=bool(objection))
        call.run.unanswered[request.id] = call
        if session.approver == "pause" and not objection:
            call.run.pending.append(request)
            raise Waiting
        answer = refusal(objection) if objection else _ask_callback(session, call, request)
        with session.memory.lock:
            if call.run.token.reason:
                raise Waiting
            log_decision(session.log, request.id, call.id, answer)
            del call.run.unanswered[request.id]
    assert request is not None
    call.approval = {"id": request.id, "approved": answer.approved, "by": answer.by}
    if not answer.approved:
        subject = " on ".join([call.name, *call.names[:1]])
        who = f"{answer.by} refused" if answer.by else "did not get it"
        why = f": {answer.reason.rstrip('.')}" if answer.reason else ""
        raise PermissionDenied(f'{subject} needs approval under the rule "{request.rule}", and {who}{why}.')


def log_decision(log: LogWriter, request_id: str, call: int, answer: Approval) -> None:
    said = {"approved": answer.approved, "by": answer.by, "reason": answer.reason, "channel": answer.channel}
    log.append({"event": "approval.decision", "id": request_id, "call": call, **said})


def as_approval(answer: Any, channel: str) -> Approval | None:
    """Only a real True or False counts: the text "no" is truthy."""
    if type(answer) is bool:
        return Approval(answer, channel=channel)
    if isinstance(answer, Approval) and type(answer.approved) is bool:
        by = None if answer.by is None else str(answer.by)
        return Approval(answer.approved, by, str(answer.reason or ""), str(answer.channel or channel))
    return None


def refusal(why: str) -> Approval:
    """The answer where nobody gave one."""
    return Approval(False, None, why, "runtime")


def _logged(session: SessionState, call: Invocation) -> tuple[ApprovalRequest | None, Approval | None]:
    """The request in the log and its answer, if that was for exactly this action, arguments and resources."""
    if call.past is None or call.past.asked is None or call.past.offer is None:
        return None, None
    if not call.action.accepts(call.past.offer.value("signatures").get(call.name)):
        return None, None
    request, given = as_request(call.past.asked, session.labels, call.run.code), call.past.answer
    newer = set(call.action.added) - set(request.args)
    args = {name: value for name, value in call.args.items() if name not in newer}
    if encode(request.args) != encode(args, rich=True) or request.resources != call.names:
        return None, None
    request, answer = as_request(call.past.asked.redacted(), session.labels, ""), None
    request = replace(request, source=_source(session, call))
    if given is not None:
        answer = Approval(given.fields["approved"] is True, given.fields["by"], given.text("reason"))
    if datetime.now(UTC) >= request.expires_at and (answer is None or answer.approved):
        return request, refusal(f"the request expired at {request.expires_at:%Y-%m-%d %H:%M:%S} UTC")
    return request, answer


def _new_request(session: SessionState, call: Invocation, preview: str, futile: bool) -> ApprovalRequest:
    """If nobody can say yes to it, it is `futile`, and its arguments are logged as a refused call's are."""
    usual = _PAUSE_SECONDS if session.approver == "pause" else _CALLBACK_SECONDS
    request = ApprovalRequest(
        id=os.urandom(6).hex(),
        session_id=session.id,
        labels=session.labels,
        name=call.name,
        args=decode(encode(shown_args(call))),  # A copy: what is approved can't be changed afterwards.
        resources=call.names,
        rule=call.decision.rule,
        line=call.line,
        expires_at=datetime.now(UTC) + timedelta(seconds=session.shared.approval_seconds or usual),
        reason=call.decision.reason,
        source=_source(session, call),
        preview=preview,
    )
    with session.memory.lock:
        if call.run.token.reason:
            raise Waiting
        record = open_record(session, call, "approval.request", call.decision.rule)
        record |= {"id": request.id, "reason": request.reason, "expires_at": request.expires_at}
        shown = {"preview": encode(preview)} if preview else {}
        args = cut_args(session, call.encoded_args, record) if futile else call.encoded_args
        session.log.append(record, {"args": args, **shown}, whole_args(session, call))
        call.run.unanswered[request.id] = call
    session.log.commit()
    return request


def _source(session: SessionState, call: Invocation) -> str:
    return cut_source(session.log.scrubber.scrub(source_line(call.run.code, call.line)))


def _objection(session: SessionState, call: Invocation, why_no_pause: Obstacle, asked: int) -> str | None:
    """Why nobody is to be asked."""
    if asked > _MOST_ASKED:
        return f"what it would do changed after each of {_MOST_ASKED} approvals"
    if session.approver != "pause":
        return None if callable(session.approver) else "no approver is set"
    log, args = session.log, call.encoded_args
    if not log.encrypted and (call.action.sensitive_args or scrub_value(log.scrubber, args) != args):
        return f"{NO_PAUSE}: this call has sensitive arguments, which the log does not hold"
    return (obstacle := why_no_pause()) and f"{NO_PAUSE}: {obstacle}"


def _ask_callback(session: SessionState, call: Invocation, request: ApprovalRequest) -> Approval:
    approver = session.approver
    assert callable(approver)
    seconds = (request.expires_at - datetime.now(UTC)).total_seconds()
    try:
        with call.run.clock_held(session.memory.lock):
            answer = wait_for(session.shared.threads, call, lambda: approver(request), seconds, call.run.loop)
    except Unanswered:
        return refusal("the approver did not answer in time")
    except BaseException as error:
        logs.logger().error("the approver failed", session=session.id, exc_info=error)
        return refusal(f"the approver failed with {type(error).__name__}")
    unclear = f"the approver returned a {type(answer).__name__}, not a bool"
    return as_approval(answer, "callback") or refusal(unclear)
