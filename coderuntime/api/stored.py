"""A session's log, for the parts of this package that read back what they recorded."""

from coderuntime.api.session import Session
from coderuntime.core.journal.store import StoredLog


def stored_log(session: Session) -> StoredLog:
    """Unlike `session.log`, it has the secret of an encrypted log."""
    return session._state.log.log
