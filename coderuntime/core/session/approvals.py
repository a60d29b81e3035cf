"""Requests that wait in the logs, and answers to them. Any process that shares the store can do this."""

from datetime import UTC, datetime

from coderuntime.core import logs
from coderuntime.core.errors import AuditError, ConfigError, SessionError
from coderuntime.core.gate.approval import as_approval, log_decision
from coderuntime.core.journal.chain import Chain
from coderuntime.core.journal.history import History
from coderuntime.core.journal.reader import read
from coderuntime.core.journal.store import Store, StoredLog
from coderuntime.core.journal.writer import LogWriter
from coderuntime.core.results import Approval, ApprovalRequest

_TAIL_BYTES = 400


def pending(store: Store, key: bytes | None) -> list[ApprovalRequest]:
    """Every unanswered request that has not expired, in sessions that no process holds."""
    found: list[ApprovalRequest] = []
    for log in store.logs():
        try:
            if not (_has_ended(log) or log.is_leased()):
                found += History(log, read(log, chain=Chain(key))).pending()
        except (AuditError, OSError) as error:  # One bad log must not hide the requests in the others.
            logs.logger().warning(f"skipped a log: {error}")
    now = datetime.now(UTC)
    return [request for request in found if request.expires_at > now]


def decide(log: StoredLog, request_id: str, approval: Approval | bool, key: bytes | None) -> None:
    """Record the one answer that a request gets."""
    answer = as_approval(approval, "api")
    if answer is None:
        raise ConfigError(f"An answer is True, False or an Approval, not {approval!r}.")
    writer, records, _ = LogWriter.reopen(log, key)
    try:
        waiting = {request.id: request for request in History(log, records).pending()}
        asked = [
            each for each in records if each.event == "approval.request" and each.text("id") == request_id
        ]
        if request_id not in waiting:
            fault = "has been answered already, or its run is over" if asked else "is not in this session"
            raise SessionError(f"The request {request_id} {fault}. Waiting: {', '.join(waiting) or 'none'}.")
        if answer.approved and (expires_at := waiting[request_id].expires_at) <= datetime.now(UTC):
            raise SessionError(
                f"The request {request_id} expired at {expires_at:%Y-%m-%d %H:%M:%S} UTC. "
                "Resume the session, and the call is refused."
            )
        log_decision(writer, request_id, asked[0].fields["call"], answer)
        writer.commit(durable=True)
    finally:
        writer.release()


def _has_ended(log: StoredLog) -> bool:
    last = log.tail(_TAIL_BYTES).rstrip(b"\n").rpartition(b"\n")[2]
    return not last or (last.startswith(b'{"v":') and b'"event":"session.end"' in last)
