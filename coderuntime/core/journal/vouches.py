"""A log keeps vouched values as digests. Their key is with the session's state, not in the log."""

from contextlib import suppress

from coderuntime.core.errors import AuditError
from coderuntime.core.journal.calls import LoggedCall
from coderuntime.core.journal.reader import Erased, Record
from coderuntime.core.journal.store import StateFiles
from coderuntime.core.journal.writer import LogWriter
from coderuntime.core.policy import Ledger
from coderuntime.core.policy.vouching import Vouches, new_key

_KEY = ".policy/key"  # No capability has such a name.


def stored_key(files: StateFiles) -> bytes:
    """Empty if there is none."""
    try:
        with files.open(_KEY) as file:
            return file.read(64)
    except FileNotFoundError:
        return b""


def own_key(log: LogWriter) -> bytes:
    """It is made when the first value is vouched for."""
    try:
        if not (key := stored_key(files := log.state_files())):
            files.write(f"{_KEY}.new", [key := new_key()])
            files.rename(f"{_KEY}.new", _KEY)
    except OSError as error:
        raise AuditError(
            f"Can't keep the key for vouched values beside {log.log}: {error.strerror}."
        ) from None
    return key


def logged_vouches(record: Record) -> Vouches:
    """Those of a `session.vouch` or a `call.end`."""
    with suppress(Erased), record.blamed():
        return {source: [*map(str, digests)] for source, digests in (record.json("vouches") or {}).items()}
    return {}


def vouches_of(call: LoggedCall, end: Record, ledger: Ledger, *, keyed: bool = True) -> Vouches:
    """For the sources that the policy of the time did not name, the logged result stands in."""
    found = logged_vouches(end) if keyed else {}
    if (new := ledger.sources(call.name) - found.keys()) and "result" in end.fields:
        with suppress(Erased):
            if not end.is_withheld("result"):
                return {**found, **ledger.vouched.in_result(new, end.value("result"))}
    return found
