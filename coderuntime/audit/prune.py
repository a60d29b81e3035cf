"""Remove old logs, and keep a chained record of each removal in the store's prune log.

The record comes first, then the values go, and last the log, so a prune that is killed leaves what the next
one can finish. Where the disk has no room for the record, a note in the log's name stands in for it.
"""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from coderuntime.audit.cursor import Cursor
from coderuntime.audit.filters import has_labels, stamp
from coderuntime.audit.locating import exists, is_session_log, log_of
from coderuntime.audit.removals import Author, Head, has_note, head_in_note, note
from coderuntime.audit.sessions import SessionSummary, summarise
from coderuntime.audit.signing import SigningKey
from coderuntime.audit.verify import verify_log
from coderuntime.core.errors import AuditError, ConfigError, NoSuchSession, SessionBusy, StoreUnavailable
from coderuntime.core.journal.chain import Chain
from coderuntime.core.journal.store import Lease, Store, StoredLog
from coderuntime.core.journal.writer import LogWriter

Action = Literal["removed", "would remove", "spared", "failed"]


@dataclass(frozen=True, slots=True)
class Pruned:
    """What became of a log that the rule selected. `spared` is by design; `failed` needs a look."""

    session: str
    action: Action
    last_active: str
    detail: str = ""


def prune(
    store: Store,
    logs: Iterable[StoredLog],
    *,
    before: datetime | None = None,
    labels: Mapping[str, str] | None = None,
    key: bytes | None = None,
    user: str = "",
    signer: SigningKey | None = None,
    cursors: Sequence[Cursor] = (),
    dry_run: bool = False,
) -> Iterator[Pruned]:
    """Remove the logs last written before `before` that have all of `labels`, with their values.

    Live and paused sessions stay, with their children. So does a log that fails verification: it is
    evidence, and its dates and labels can't be trusted. So does one that a cursor has yet to pass.
    """
    if before is None and not labels:
        raise ConfigError("Say what to prune: --older-than AGE, --before TIME or --label KEY=VALUE.")
    rule = {"before": before and stamp(before), "labels": dict(labels or {})}
    with closing(_Remover(store, Author(user, key, signer))) as remover:
        yield from () if dry_run else remover.finish_retired()
        for log in logs:
            summary = summarise(log)
            if not has_labels(summary.labels, labels or {}) or (before and summary.ended >= stamp(before)):
                continue
            if not summary.ended and summary.state != "damaged":
                continue  # No record yet, so no age: a session may be starting in it.
            if not dry_run:
                remover.open()
            if exists(log):  # Or another prune, which we waited for, has removed it.
                action, detail = _prune_one(log, summary, key, None if dry_run else remover, rule, cursors)
                yield Pruned(log.session, action, summary.ended, detail)
        if remover.retired and not remover.commit():
            raise AuditError(
                f"The disk is still too full for {store.prune_log()}. Make room and prune again."
            )


def prune_mark(store: Store) -> int:
    """A number that changes when a prune has removed logs. It is 0 before any has, and while one works."""
    size = store.prune_log().size()
    return 0 if store.prune_log().is_leased() else size


def _prune_one(
    log: StoredLog,
    summary: SessionSummary,
    key: bytes | None,
    remover: "_Remover | None",
    rule: Any,
    cursors: Sequence[Cursor],
) -> tuple[Action, str]:
    if not is_session_log(log):
        return "failed", "its name is not that of a session's log"
    if ancestor := _ancestor_in_use(log.store, summary):
        return "spared", f"its parent {ancestor.session} is {ancestor.state}"
    if log.is_leased():
        return "spared", "it is live"
    with ExitStack() as stack:
        try:  # Held until the log is gone, so that nobody resumes the session in between.
            if remover and os.name != "nt":  # Windows runs no session, and removes no open file.
                stack.callback(log.lease().release)
        except (SessionBusy, NoSuchSession):
            return "spared", "it is live"
        except AuditError as error:
            if _errno(error) != errno.EACCES:  # A log that we can't write, we can't resume either.
                return "failed", str(error)
        verdict, now = verify_log(log, key), summarise(log)
        if not verdict.ok:
            return "failed", f"it does not verify, so it is kept: {verdict.finding}"
        if now.state == "paused" or now.ended != summary.ended:
            return "spared", "it is paused" if now.state == "paused" else "it has just been written to"
        if verdict.keyed and key is None:
            return "failed", "it is keyed: give --key-file, so that its removal is signed"
        if not all(cursor.has_passed(log, verdict.head.digest) for cursor in cursors):
            return "spared", "not all of it has been exported yet"
        if remover is None:
            return "would remove", ""
        return remover.remove(log, verdict.head, {"ended": now.ended, "rule": rule})


def _ancestor_in_use(store: Store, summary: SessionSummary) -> SessionSummary | None:
    """A parent needs its children's logs to resume: they share its counts and its `after` state."""
    seen = set()
    while (parent := log_of(store, summary.parent)) and parent not in seen:
        seen.add(parent)
        if (summary := summarise(parent)).state in ("live", "paused"):
            return summary
    return None


class _Remover:
    """Holds the prune log from the first removal on, so that two prunes take turns."""

    def __init__(self, store: Store, author: Author) -> None:
        self._log, self._author = store.prune_log(), author
        self._lease: Lease | None = None
        self._writer: LogWriter | None = None
        self._records: list[dict[str, Any]] = []
        self.retired: list[StoredLog] = []
        """The logs whose notes stand in for records that are not written yet."""

    def open(self) -> None:
        try:
            while self._lease is None:
                with suppress(SessionBusy):
                    self._lease = self._log.lease(create=True)
        except AuditError as error:
            self._unless_full(error, "Nothing was removed.")
        if self._lease is not None and self._writer is None:
            if not (verdict := verify_log(self._log)).ok:
                raise AuditError(f"{self._log}, {verdict.finding}. Restore or move it.")
            size = sum(len(line) for line in self._log.lines() if line.endswith(b"\n"))
            self._lease.cut(size)  # What a torn record was for is still there, or has its note.
            chain = Chain(self._author.key, verdict.head.records, verdict.head.digest)
            self._writer = LogWriter(self._log, self._lease, chain)

    def finish_retired(self) -> Iterator[Pruned]:
        """Finish the removals that were begun on a full disk."""
        if self._log.store.logs(retired=True):
            self.open()
        for log in self._log.store.logs(retired=True):
            if (head := head_in_note(log)) and has_note(log, head, self._author.note_key):
                action, detail = self.remove(log, head, {"ended": None, "rule": None})
                yield Pruned(log.session, action, "", detail or "an earlier prune had begun to")
            elif head:
                yield Pruned(
                    log.session,
                    "failed",
                    "",
                    "give the --key-file or --sign-key of the prune that began on it",
                )

    def remove(self, log: StoredLog, head: Head, why: dict[str, Any]) -> tuple[Action, str]:
        what = {"removed": log.session, "records": head.records, "head": head.digest}
        self._records.append(self._author.record(self._log, "prune", what | why))
        try:
            if self.commit():
                log.remove()
            else:
                retired = log if head_in_note(log) else log.retire(note(log, head, self._author.note_key))
                self.retired.append(retired)
                retired.remove(keep_name=True)
                self.commit()
        except OSError as error:
            return "failed", f"{error.filename or log}: {error.strerror}"
        return "removed", ""

    def commit(self) -> bool:
        """Write the records that wait, and drop their notes. False if the disk has no room."""
        self.open()
        if self._writer is None:
            return False
        while self._records:
            self._writer.append(self._records.pop(0))
        try:
            self._writer.commit(durable=True)
        except AuditError as error:
            self._unless_full(error, "Nothing more was removed.")
            return False
        while self.retired:
            self.retired.pop().remove()
        return True

    def close(self) -> None:
        if self._lease is not None:
            self._lease.release()

    def _unless_full(self, error: AuditError, outcome: str) -> None:
        if isinstance(error, StoreUnavailable):
            raise error
        if (code := _errno(error)) not in (errno.ENOSPC, errno.EDQUOT):
            why = os.strerror(code) if code else str(error).partition(". ")[0].rstrip(".")
            raise AuditError(f"Can't write {self._log}: {why}. {outcome}") from None


def _errno(error: AuditError) -> int | None:
    return error.__context__.errno if isinstance(error.__context__, OSError) else None
