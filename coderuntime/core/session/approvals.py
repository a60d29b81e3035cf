"""Answer a request that waits in a log. Any process that shares the store can do this."""

from collections.abc import Mapping
from datetime import UTC, datetime

from coderuntime.core.errors import ConfigError, SessionError
from coderuntime.core.gate.approval import as_approval, log_decision
from coderuntime.core.journal.history import History
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.journal.writer import LogWriter
from coderuntime.core.results import Approval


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


def decide_waiting(log: StoredLog, answers: Mapping[str, Approval], key: bytes | None) -> None:
    """Record many answers with one reading of the log. Those that `decide` would refuse are left out."""
    writer, records, _ = LogWriter.reopen(log, key)
    try:
        calls = {each.text("id"): each.fields["call"] for each in records if each.event == "approval.request"}
        for request in History(log, records).pending():
            answer = as_approval(answers.get(request.id), "api")
            if answer and not (answer.approved and request.expires_at <= datetime.now(UTC)):
                log_decision(writer, request.id, calls[request.id], answer)
        writer.commit(durable=True)
    finally:
        writer.release()
