"""Remove the values that hold some text from encrypted logs, and record that in each of those logs.

The record comes first, and what holds the text goes last. So whatever an erasure that was killed has left,
the next one finds again.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coderuntime.audit.copies import Copies, find_copies
from coderuntime.audit.display import count
from coderuntime.audit.locating import is_session_log
from coderuntime.audit.needles import Needles
from coderuntime.audit.removals import Author
from coderuntime.audit.verify import verify_log
from coderuntime.core.errors import AuditError, NoSuchSession, SessionBusy, StoreUnavailable
from coderuntime.core.journal.chain import Chain
from coderuntime.core.journal.folder import sync_path
from coderuntime.core.journal.reader import read
from coderuntime.core.journal.store import Lease, StoredLog
from coderuntime.core.journal.writer import LogWriter

Action = Literal["erased", "would erase", "kept"]
_DIGESTS_A_RECORD = 200
_LIVE = "it is live. Erase again when it has ended or paused"


@dataclass(frozen=True, slots=True)
class Erasure:
    """What became of the text in one place. Where it is `kept`, it is still there, or may be."""

    session: str
    action: Action
    detail: str


def erase(logs: Iterable[StoredLog], needles: Needles, author: Author, *, dry_run: bool) -> Iterator[Erasure]:
    for log in logs:
        name = log.session if is_session_log(log) else log.name
        try:
            yield from (Erasure(name, *each) for each in _erase_in(log, needles, author, dry_run))
        except NoSuchSession:
            pass  # It has just been pruned.
        except SessionBusy:
            yield Erasure(name, "kept", _LIVE)
        except StoreUnavailable:
            raise
        except (AuditError, OSError) as error:
            yield Erasure(name, "kept", f"it may hold the text. {error}")


def _erase_in(
    log: StoredLog, needles: Needles, author: Author, dry_run: bool
) -> Iterator[tuple[Action, str]]:
    copies = find_copies(log, needles)
    if not copies.encrypted:
        if copies.apart or copies.in_chain:
            advice = ", so it can only be removed whole, with `audit prune`" * is_session_log(log)
            yield "kept", f"it is not encrypted{advice}"
        return
    for name, line in copies.in_chain.items():
        yield "kept", f"`{name}` is in clear, as on line {line}. Only `audit prune` removes that"
    if not copies.apart:
        return
    if log.is_leased():
        raise SessionBusy
    with ExitStack() as stack:
        if not dry_run:
            stack.callback((lease := log.lease()).release)
            if not (copies := find_copies(log, needles)).apart:  # It may have changed meanwhile.
                return
        if obstacle := _obstacle(log, author):
            yield "kept", obstacle
            return
        if not dry_run:
            _record(log, lease, copies, author)
            _remove(log, lease, copies)
    found = {
        "value": len(copies.values),
        "checkpoint": len(copies.checkpoints),
        "stored file": len(copies.files),
    }
    what = ", ".join(count(number, noun) for noun, number in found.items() if number)
    yield "would erase" if dry_run else "erased", what


def _obstacle(log: StoredLog, author: Author) -> str | None:
    if not is_session_log(log):
        return "its name is not that of a session's log"
    if not (verdict := verify_log(log, author.key)).ok:
        return f"it does not verify, so it is left as evidence: {verdict.finding}"
    if verdict.keyed and author.key is None:
        return "it is keyed: give --key-file, so that the erasure can be recorded in it"
    return None


def _record(log: StoredLog, lease: Lease, copies: Copies, author: Author) -> None:
    """In the session's own log. So a copy follows it, and a host with the session's worker lets that go."""
    for _ in read(log, chain=(chain := Chain(author.key))):
        pass
    if chain.torn:
        lease.cut(chain.size)
    writer, digests = LogWriter(log, lease, chain), list(copies.values)
    others = {"checkpoints": len(copies.checkpoints), "state_files": len(copies.files)}
    for start in range(0, len(digests) or 1, _DIGESTS_A_RECORD):
        fields = {"erased": digests[start : start + _DIGESTS_A_RECORD], **({} if start else others)}
        writer.append(author.record(log, "session.erase", fields))
    writer.commit(durable=True)


def _remove(log: StoredLog, lease: Lease, copies: Copies) -> None:
    for holds in (False, True):
        for digest in (each for each, it in (copies.checkpoints | copies.values).items() if it is holds):
            lease.drop_value(digest)
        for name in (each for each, it in copies.files.items() if it is holds):
            if isinstance(name, Path):
                name.unlink()
            else:
                log.state_files(lease).remove(name)
        _sync_below(log.state_folder.parent if isinstance(log.store.where, Path) else log.state_folder)


def _sync_below(folder: Path) -> None:
    """A store does not wait for the disk when it drops something, so a power cut could bring that back."""
    for path in (folder, *folder.rglob("*")) if folder.is_dir() and os.name != "nt" else ():
        if path.is_dir() or path.is_file():
            sync_path(path)
