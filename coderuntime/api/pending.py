"""Find the requests that wait in a store's logs."""

from datetime import UTC, datetime

from coderuntime.core import logs
from coderuntime.core.errors import AuditError
from coderuntime.core.journal.chain import Chain
from coderuntime.core.journal.history import History
from coderuntime.core.journal.reader import read
from coderuntime.core.journal.store import Store, StoredLog
from coderuntime.core.results import ApprovalRequest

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


def _has_ended(log: StoredLog) -> bool:
    last = [b"", *log.lines(max(log.size() - _TAIL_BYTES, 0))][-1]
    return not last or (last.startswith(b'{"v":') and b'"event":"session.end"' in last)
