"""What the adapters need of a runtime's store, and the public API does not offer."""

from collections.abc import Mapping

from coderuntime.api.runtime import Runtime
from coderuntime.api.session import Session
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.results import Approval
from coderuntime.core.session import approvals


def stored_log(session: Session) -> StoredLog:
    """Unlike `session.log`, it has the secret of an encrypted log."""
    return session._state.log.log


def decide_waiting(runtime: Runtime, session_id: str, answers: Mapping[str, Approval]) -> None:
    """`runtime.decide` for each request that still waits. That would read the log anew for each."""
    approvals.decide_each(runtime._store.log(session_id), answers.items(), runtime._shared.key)
