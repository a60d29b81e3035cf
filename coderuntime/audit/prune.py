"""Remove old logs, and keep a chained record of each removal in `<audit>/prune.log`."""

import fcntl
import getpass
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal

from coderuntime.audit.filters import has_labels, stamp
from coderuntime.audit.reader import NOT_JSON, SESSION_ID, lines, open_regular
from coderuntime.audit.sessions import Summary, summarise
from coderuntime.audit.verify import Head, verify_log
from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.chain import is_signed, sign
from coderuntime.core.wire.values import dump_json, load_json

__all__ = ["Outcome", "Removal", "prune", "removals"]

PRUNE_LOG = "prune.log"


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of a log that the rule selected. `spared` is by design; `failed` needs a look."""

    session: str
    action: Literal["removed", "would remove", "spared", "failed"]
    last_active: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Removal:
    """One record of the prune log. `signed` says that its MAC holds under the key that was given."""

    ts: str
    user: str
    head: Head
    signed: bool


def prune(
    logs: Iterable[Path],
    *,
    before: datetime | None = None,
    labels: Mapping[str, str] | None = None,
    key: bytes | None = None,
    dry_run: bool = False,
) -> Iterator[Outcome]:
    """Remove the logs last written before `before` that have all of `labels`, with their value files.

    Live and paused sessions stay, with their children. So does a log that fails verification: it is
    evidence, and its dates and labels can't be trusted.
    """
    if before is None and not labels:
        raise ConfigError("Say what to prune: --older-than AGE, --before TIME or --label KEY=VALUE.")
    rule = {"before": before and stamp(before), "labels": dict(labels or {})}
    with ExitStack() as stack:
        ledgers: dict[Path, _Ledger] = {}
        for log in logs:
            summary = summarise(log)
            if not has_labels(summary.labels, labels or {}) or (before and summary.ended >= stamp(before)):
                continue
            if not summary.ended and summary.state != "damaged":
                continue  # No record yet, so no age: a session may be starting in it.
            if not dry_run and log.parent not in ledgers:
                ledgers[log.parent] = stack.enter_context(_open_ledger(log.parent / PRUNE_LOG, key))
            action, detail = _remove(log, summary, key, ledgers.get(log.parent), rule)
            yield Outcome(log.stem, action, summary.ended, detail)


def removals(folder: Path, key: bytes | None, wanted: set[str]) -> dict[str, Removal]:
    """What the prune log says of the `wanted` sessions. Verify its chain before believing it."""
    found = {}
    with open_regular(folder / PRUNE_LOG) as file:
        for line in lines(file):
            try:
                record = load_json(line)
                if line.endswith(b"\n") and record["removed"] in wanted:
                    head = Head(int(record["records"]), str(record["head"]))
                    signed = key is not None and is_signed(line[:-1], key)
                    found[record["removed"]] = Removal(record["ts"], str(record["user"]), head, signed)
            except (KeyError, TypeError, OverflowError, *NOT_JSON):
                continue  # It vouches for nothing, so the log that it names counts as missing.
    return found


class _Ledger:
    def __init__(self, file: BinaryIO, head: Head, key: bytes | None) -> None:
        self._file, self._head, self._key = file, head, key

    def append(self, **fields: Any) -> None:
        envelope = {"v": 1, "seq": self._head.records, "ts": stamp(datetime.now(UTC)), "session": "prune"}
        line = dump_json({**envelope, "prev": self._head.digest, "event": "prune", "user": _user(), **fields})
        line = line if self._key is None else sign(line[:-1], self._key)
        try:
            if self._file.write(line + b"\n") != len(line) + 1:
                raise OSError(0, "the disk is full")
            os.fsync(self._file.fileno())
        except OSError as error:
            raise AuditError(
                f"Can't write {PRUNE_LOG}: {error.strerror}. Nothing more was removed."
            ) from None
        self._head = Head(self._head.records + 1, hashlib.sha256(line).hexdigest())


@contextmanager
def _open_ledger(path: Path, key: bytes | None) -> Iterator[_Ledger]:
    try:
        descriptor = os.open(
            path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600
        )
    except OSError as error:
        raise AuditError(f"Can't write {path}: {error.strerror}. Nothing was removed.") from None
    with open(descriptor, "ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        verdict = verify_log(path)
        if not verdict.ok:
            raise AuditError(f"{path}, line {verdict.line}: {verdict.detail}. Restore it or move it away.")
        with open_regular(path) as source:  # A torn record was never acted on, so it can go.
            file.truncate(sum(len(line) for line in lines(source) if line.endswith(b"\n")))
        yield _Ledger(file, verdict.head, key)


def _remove(
    log: Path, summary: Summary, key: bytes | None, ledger: _Ledger | None, rule: dict[str, Any]
) -> tuple[Literal["removed", "would remove", "spared", "failed"], str]:
    if not SESSION_ID.fullmatch(log.stem) or log.suffix != ".jsonl":
        return "failed", "its name is not that of a session's log"
    if ancestor := _ancestor_in_use(log, summary):
        return "spared", f"its parent {ancestor.session} is {ancestor.state}"
    try:
        with open_regular(log) as file:
            # Held until the log is gone, so that nobody resumes the session in between.
            fcntl.flock(file, (fcntl.LOCK_EX if ledger else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            verdict, now = verify_log(log, key), summarise(log)
            if not verdict.ok:
                return "failed", f"it does not verify, so it is kept: line {verdict.line}: {verdict.detail}"
            if now.state == "paused" or now.ended != summary.ended:
                return "spared", "it is paused" if now.state == "paused" else "it has just been written to"
            if verdict.keyed and key is None:
                return "failed", "it is keyed: give --key-file, so that its removal is signed"
            if ledger is None:
                return "would remove", ""
            head = verdict.head
            ledger.append(
                removed=log.stem, records=head.records, head=head.digest, ended=now.ended, rule=rule
            )
            files = log.with_suffix("")
            if files.is_symlink():
                files.unlink()
            elif files.is_dir():
                shutil.rmtree(files)
            log.unlink()
    except BlockingIOError:
        return "spared", "it is live"
    except OSError as error:
        return "failed", f"{error.filename or log}: {error.strerror}"
    return "removed", ""


def _ancestor_in_use(log: Path, summary: Summary) -> Summary | None:
    """A parent needs its children's logs to resume: they share its counts and its `after` state."""
    seen = set()
    while (parent := summary.parent) and parent not in seen and SESSION_ID.fullmatch(parent):
        seen.add(parent)
        summary = summarise(log.with_stem(parent))
        if summary.state in ("live", "paused"):
            return summary
    return None


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())
