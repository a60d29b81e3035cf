"""Which findings a reviewer has handled. The store's review log has a chained record of each."""

import time
from collections.abc import Sequence

from coderuntime.audit.findings.finding import Finding, Mark
from coderuntime.audit.locating import ignore
from coderuntime.audit.seal import verify_entry
from coderuntime.core.errors import AuditError, ConfigError, SessionBusy
from coderuntime.core.journal.chain import Chain, key_of
from coderuntime.core.journal.reader import read
from coderuntime.core.journal.store import Lease, Store, StoredLog
from coderuntime.core.journal.writer import LogWriter

_LONGEST, _PATIENCE_SECONDS = 2000, 30


def read_marks(store: Store, key: bytes | None) -> tuple[dict[str, Mark], int]:
    """The marks that count, by finding, and how many do not because `key` did not sign them.

    Each record's MAC stands alone, since a store may have gained or changed its key.
    """
    marks: dict[str, Mark] = {}
    log, unsigned = store.review_log(), 0
    for record, line in zip(read(log, ignore, Chain()), log.lines(), strict=False):
        if key is not None and key_of(line[:-1], key) is None:
            unsigned += 1
        elif record.fields.get("handled") is True:
            by, reason, ts, latest = map(record.text, ("by", "reason", "ts", "latest"))
            times, score = (record.integer(name) or 0 for name in ("times", "score"))
            marks[record.text("finding")] = Mark(by, reason, ts, times, latest, score)
        else:
            marks.pop(record.text("finding"), None)
    return marks, unsigned


def write_marks(
    store: Store,
    findings: Sequence[Finding],
    by: str,
    reason: str,
    key: bytes | None,
    user: str,
    handled: bool,
) -> None:
    """Record that these are handled as far as they have got, or that they are open again."""
    for name, text in (("--by", by), ("--reason", reason)):
        if not text.strip() or len(text) > _LONGEST:
            raise ConfigError(f"{name} needs some text, of up to {_LONGEST:,} characters.")
    lease = _lease(log := store.review_log())
    try:
        if not (verdict := verify_entry(log, None)).ok:
            raise AuditError(f"{log}, {verdict.finding}. Restore or move it. Nothing was marked.")
        lease.cut(sum(len(line) for line in log.lines() if line.endswith(b"\n")))
        writer = LogWriter(log, lease, Chain(key, verdict.head.records, verdict.head.digest))
        for each in findings:
            extent = {"kind": each.kind, "times": each.times, "latest": each.latest, "score": each.score}
            said = {"handled": handled, "by": by, "reason": reason, "user": user}
            writer.append({"event": "review", "finding": each.id, **extent, **said})
        writer.commit(durable=True)
    finally:
        lease.release()


def _lease(log: StoredLog) -> Lease:
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return log.lease(create=True)
        except SessionBusy:
            if time.monotonic() > give_up:
                raise AuditError(f"Another process is writing {log}. Try again.") from None
            time.sleep(0.05)
