"""Requests that wait in the logs, and answers to them. Any process that shares the folder can do this."""

import os
from datetime import UTC, datetime
from pathlib import Path

from coderuntime.core import logs
from coderuntime.core.errors import AuditError, ConfigError, SessionError
from coderuntime.core.gate.approval import as_approval, log_decision
from coderuntime.core.journal.chain import is_live, read_key, read_records
from coderuntime.core.journal.writer import Log
from coderuntime.core.results import Approval, ApprovalRequest
from coderuntime.core.session.history import History

_TAIL_BYTES = 400


def pending(folder: str | os.PathLike[str], key: bytes | None = None) -> list[ApprovalRequest]:
    """Every unanswered request that has not expired, in sessions that no process holds."""
    found: list[ApprovalRequest] = []
    for path in sorted(Path(folder).glob("*.jsonl")):
        try:
            if not (_has_ended(path) or is_live(path)):
                found += History(path, read_records(path, key)).pending()
        except (AuditError, OSError) as error:  # One bad log must not hide the requests in the others.
            logs.logger().warning(f"skipped a log: {error}")
    now = datetime.now(UTC)
    return [request for request in found if request.expires_at > now]


def decide(
    path: str | os.PathLike[str],
    request_id: str,
    approval: Approval | bool,
    key: bytes | str | os.PathLike[str] | None = None,
) -> None:
    """Record the one answer that a request gets."""
    answer = as_approval(approval, "api")
    if answer is None:
        raise ConfigError(f"An answer is True, False or an Approval, not {approval!r}.")
    log, records, _ = Log.reopen(Path(path), read_key(key))
    try:
        waiting = {request.id: request for request in History(log.path, records).pending()}
        asked = [each for each in records if each.get("id") == request_id and "call" in each]
        if request_id not in waiting:
            fault = "has been answered already, or its run is over" if asked else "is not in this session"
            raise SessionError(f"The request {request_id} {fault}. Waiting: {', '.join(waiting) or 'none'}.")
        if answer.approved and (expires_at := waiting[request_id].expires_at) <= datetime.now(UTC):
            raise SessionError(
                f"The request {request_id} expired at {expires_at:%Y-%m-%d %H:%M:%S} UTC. "
                "Resume the session, and the call is refused."
            )
        log_decision(log, request_id, asked[0]["call"], answer)
        log.sync()
    finally:
        log.close()


def _has_ended(path: Path) -> bool:
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _TAIL_BYTES, 0))
        last = file.read().rstrip(b"\n").rpartition(b"\n")[2]
    return size == 0 or (last.startswith(b'{"v":') and b'"event":"session.end"' in last)
