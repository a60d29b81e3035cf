"""Answer requests that wait in a log. Any process that shares the store can do this."""

from collections.abc import Iterable
from datetime import UTC, datetime

from coderuntime.core.errors import ConfigError, SessionError
from coderuntime.core.gate.approval import as_approval, log_decision
from coderuntime.core.journal.history import History
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.journal.writer import LogWriter
from coderuntime.core.results import Approval


def decide(log: StoredLog, request_id: str, approval: Approval | bool, key: bytes | None) -> None:
    """Record the one answer that a request gets."""
    (fault,) = decide_each(log, [(request_id, approval)], key)
    if fault is not None:
        raise fault


def decide_each(
    log: StoredLog, answers: Iterable[tuple[str, Approval | bool]], key: bytes | None
) -> list[SessionError | None]:
    """Record answers with one reading of the log. Gives why each was not taken, or None."""
    given = [(request_id, _checked(approval)) for request_id, approval in answers]
    writer, records, _ = LogWriter.reopen(log, key)
    try:
        waiting = {request.id: request for request in History(log, records).pending()}
        calls = {each.text("id"): each.fields["call"] for each in records if each.event == "approval.request"}
        faults: list[SessionError | None] = []
        for request_id, answer in given:
            if request_id not in waiting:
                why = "has been answered already, or its run is over"
                why = why if request_id in calls else "is not in this session"
                fault = f"{why}. Waiting: {', '.join(waiting) or 'none'}."
            elif answer.approved and (expiry := waiting[request_id].expires_at) <= datetime.now(UTC):
                fault = f"expired at {expiry:%Y-%m-%d %H:%M:%S} UTC. "
                fault += "Resume the session, and the call is refused."
            else:
                log_decision(writer, waiting.pop(request_id).id, calls[request_id], answer)
                fault = None
            faults.append(SessionError(f"The request {request_id} {fault}") if fault else None)
        writer.commit(durable=True)
        return faults
    finally:
        writer.release()


def _checked(approval: Approval | bool) -> Approval:
    if (answer := as_approval(approval, "api")) is None:
        raise ConfigError(f"An answer is True, False or an Approval, not {approval!r}.")
    return answer
