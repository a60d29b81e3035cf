"""Copy logs to another store, byte for byte, with all that they need to verify and to resume.

A log's values go first and its lines last, so a copy that was cut short is finished by the next.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from coderuntime.audit.locating import exists, ignore, is_session_log, log_of, own_logs, start_of
from coderuntime.audit.removals import removals
from coderuntime.audit.seal import verify_entry
from coderuntime.audit.sessions import summarise
from coderuntime.core.errors import AuditError, NoSuchSession, SessionBusy, StoreUnavailable
from coderuntime.core.journal.reader import read
from coderuntime.core.journal.store import INLINE_BYTES, Lease, Store, StoredLog
from coderuntime.core.journal.waiting import Waiting

Action = Literal["copied", "unchanged", "spared", "failed"]
_COUNTS = "(counts)"
_BATCH_BYTES = 1 << 20
_BATCH_COUNTS = 50  # PostgreSQL takes a lock for each, and has room for 64 a connection.


@dataclass(frozen=True, slots=True)
class Copied:
    """`spared` is by design; `failed` needs a look."""

    session: str
    action: Action
    detail: str = ""


def copy_logs(source: Store, logs: Iterable[StoredLog], target: Store, *, whole: bool) -> Iterator[Copied]:
    """Copy `logs` and their children, and if they are the `whole` store, its own logs and its counts."""
    target.make()
    logs = list(logs if whole else _with_children(logs))
    pruned = removals(target, None, {log.session for log in logs})
    for log in logs:
        if not is_session_log(log):
            yield Copied(log.session, "failed", "its name is not that of a session's log")
        elif log.session in pruned and summarise(log).started < pruned[log.session].ts:
            yield Copied(log.session, "spared", "it has been pruned there")
        else:
            yield Copied(log.session, *_copy(log, target.log(log.session)))
    if whole:
        for log in source.logs(retired=True):
            yield Copied(log.session, "failed", "a prune began to remove it, and must be run again")
        for log, copy in zip(own_logs(source), own_logs(target), strict=True):
            if exists(log):
                yield Copied(log.name, *_copy(log, copy))
        yield from _copy_counts(source, target)


def _copy_counts(source: Store, target: Store) -> Iterator[Copied]:
    """Those of rules with `per`. They may be encrypted, so one can replace another but not add to it."""
    now = time.time()
    try:
        ours, theirs = source.counts(), target.counts()
        ours = {key: count for key, count in ours.items() if count[1] is None or count[1] > now}
        new = [key for key in ours if ours[key] != theirs.get(key)]
        kept = theirs.keys() & new
        if kept and all(_is_copy(each, source) for each in target.logs()):  # So an earlier copy wrote them.
            kept = set()
        new = [key for key in new if key not in kept]
        for at in range(0, len(new), _BATCH_COUNTS):
            batch = {key: ours[key] for key in new[at : at + _BATCH_COUNTS]}
            target.change_counts(list(batch), lambda *_, batch=batch: batch)
    except StoreUnavailable:
        raise
    except (AuditError, OSError) as error:
        yield Copied(_COUNTS, "failed", str(error))
    else:
        if kept:
            yield Copied(_COUNTS, "spared", f"sessions have run there, so {len(kept):,} stay as they are")
        elif ours:
            yield Copied(_COUNTS, "copied" if new else "unchanged")


def _is_copy(log: StoredLog, source: Store) -> bool:
    original = log_of(source, log.session)
    return original is not None and log.size() <= original.size() and _agree(original, log)


def _with_children(logs: Iterable[StoredLog]) -> list[StoredLog]:
    """A parent needs its children's logs to resume."""
    found = list(logs)
    seen = set(found)
    for log in found:
        for record in read(log, ignore):
            child = log_of(log.store, record.text("child")) if record.event == "session.child" else None
            if child and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def _copy(log: StoredLog, copy: StoredLog) -> tuple[Action, str]:
    try:
        with ExitStack() as stack:
            _hold_still(log, stack)
            if not log.size():
                return "spared", "it is empty"
            stack.callback((lease := copy.lease(create=True)).release)
            if not _agree(log, copy):
                return "failed", "another log of this name is there already"
            if lease.size > log.size():
                return "spared", "it has gone on there"
            action: Action = "unchanged" if lease.size == log.size() else "copied"
            if action == "copied":
                _extend(log, copy, lease)
    except SessionBusy:
        return "failed", "it is live. Copy again when it has ended or paused"
    except NoSuchSession:
        return "spared", "it has just been pruned"
    except StoreUnavailable:
        raise
    except (AuditError, OSError) as error:
        return "failed", str(error)
    if not (verdict := verify_entry(copy, None)).ok:
        return "failed", f"its copy does not verify: {verdict.finding}"
    return action, ""


def _hold_still(log: StoredLog, stack: ExitStack) -> None:
    try:
        stack.callback(log.lease().release)
    except StoreUnavailable:
        raise
    except AuditError:  # We may only read it, as on a backup.
        if log.is_leased():
            raise SessionBusy from None


def _agree(log: StoredLog, copy: StoredLog) -> bool:
    """Whether one of the two begins with the other. Either may end in a torn line."""
    pairs = zip(copy.lines(), log.lines(), strict=False)
    return all(theirs.startswith(ours) or ours.startswith(theirs) for theirs, ours in pairs)


def _extend(log: StoredLog, copy: StoredLog, lease: Lease) -> None:
    before = lease.size
    outdated = _copy_values(log, copy, lease)
    _copy_state(log, copy, lease)
    with suppress(AuditError):  # A damaged log is evidence, so it is copied all the same.
        for until in set(Waiting(read(log, ignore)).open.values()):
            lease.mark_waiting(until)
    try:
        batch = bytearray()
        for line in log.lines(before):
            batch += line
            if len(batch) > _BATCH_BYTES:
                lease.append(batch)
        lease.append(batch, durable=True)
        lease.sync()
    except BaseException:
        with suppress(AuditError):  # Part of a log could be resumed, and would repeat what the rest records.
            lease.cut(before)
        raise
    for digest in outdated:
        lease.drop_value(digest)


def _copy_values(log: StoredLog, copy: StoredLog, lease: Lease) -> set[str]:
    """Gives those of an earlier copy that the log has since dropped."""
    ours, theirs = log.values(), set(copy.values())
    encrypted = (start := start_of(log)) is not None and start.text("values") == "encrypted"
    for digest in ours:
        if digest not in theirs:
            with log.open_value(digest) as file:
                data = file.read()
            lease.put_value(digest, data, packed=encrypted and len(data) <= INLINE_BYTES)
    return theirs.difference(ours)


def _copy_state(log: StoredLog, copy: StoredLog, lease: Lease) -> None:
    """What its capabilities keep, such as staged files. These have no digests, so all are copied again."""
    ours, theirs = log.state_files(), copy.state_files(lease)
    for name in set(theirs.names()).difference(names := ours.names()):
        theirs.remove(name)
    for name in names:
        with ours.open(name) as file:
            theirs.write(name, iter(partial(file.read, _BATCH_BYTES), b""))
