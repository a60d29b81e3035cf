"""Find the requests that wait in a store's logs."""

from datetime import UTC, datetime

from coderuntime.core import logs
from coderuntime.core.errors import AuditError, StoreUnavailable
from coderuntime.core.journal.chain import Chain
from coderuntime.core.journal.cipher import WrongSecret
from coderuntime.core.journal.folder import FolderStore
from coderuntime.core.journal.history import History
from coderuntime.core.journal.reader import read
from coderuntime.core.journal.store import Store
from coderuntime.core.results import ApprovalRequest
from coderuntime.stores.sweep import sweep


def pending(store: Store, key: bytes | None) -> list[ApprovalRequest]:
    """Every unanswered request that has not expired, in sessions that no process holds."""
    found: list[ApprovalRequest] = []
    locked, fits = None, False
    unmarked = sweep(store) if isinstance(store, FolderStore) else []
    for log in sorted({*store.waiting(), *unmarked}, key=lambda log: log.name):
        try:
            if log.size() and not log.is_leased():
                history = History(log, read(log, chain=Chain(key)))
                encrypted = history.start.cipher() is not None  # This checks the secret.
                found += (requests := history.pending())
                fits |= encrypted or (store.secret is None and bool(requests))
        except StoreUnavailable:  # An empty list would say that nothing waits.
            raise
        except (AuditError, OSError) as error:  # One bad log must not hide the requests in the others.
            logs.logger().warning(f"skipped a log: {error}")
            locked = error if isinstance(error, WrongSecret) else locked
    if locked and not fits:  # A log in clear opens with any secret, so it says nothing for this one.
        raise locked
    now = datetime.now(UTC)
    return [request for request in found if request.expires_at > now]
