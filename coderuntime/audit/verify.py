"""Check one log: its chain, its MACs, its value files, and its head as a seal recorded it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from coderuntime.audit.reader import MAX_LINE, NOT_JSON, could_be_torn, lines, open_regular, open_value
from coderuntime.audit.sessions import next_state, running
from coderuntime.core.errors import AuditError
from coderuntime.core.journal.chain import GENESIS, is_signed
from coderuntime.core.text import marked_encoding
from coderuntime.core.wire.values import load_json

__all__ = ["Head", "Verdict", "verify_log"]

Status = Literal[
    "intact", "live", "paused", "unfinished", "torn", "tampered", "unreadable", "missing", "pruned"
]

_MAC_MARK = b',"mac":"'
_MAC_LENGTH = len(_MAC_MARK) + 64 + len(b'"}')
_REMEMBERED_FILES = 4096


@dataclass(frozen=True, slots=True)
class Head:
    """A log's length, and the SHA-256 of its last line, which stands for every line before it."""

    records: int
    digest: str


_EMPTY = Head(0, GENESIS)


@dataclass(slots=True)
class Verdict:
    """What verification found. `line` is the first bad line; `head` is that of the lines read before it.

    `keyed` says that the log carries MACs, whether or not a key was given to check them.
    """

    session: str
    status: Status
    ok: bool = True
    line: int | None = None
    detail: str = ""
    head: Head = _EMPTY
    keyed: bool = False
    sealed: bool = False


class _Envelope(msgspec.Struct, gc=False):
    v: Literal[1]
    seq: int
    ts: str
    session: str
    prev: str
    event: str


class _Bad(Exception):
    def __init__(self, line: int, detail: str) -> None:
        self.line, self.detail = line, detail


_envelope = msgspec.json.Decoder(_Envelope).decode


def verify_log(log: Path, key: bytes | None = None, sealed: Head | None = None) -> Verdict:
    """Verify a log in constant memory. Whatever is wrong with it is in the verdict, not raised."""
    verdict = Verdict(log.stem, "unfinished", sealed=sealed is not None)
    try:
        with open_regular(log) as file:
            _follow(log, lines(file), key, sealed or _EMPTY, verdict)
    except _Bad as bad:
        verdict.status, verdict.ok, verdict.line, verdict.detail = "tampered", False, bad.line, bad.detail
    except OSError as error:
        verdict.status, verdict.ok, verdict.detail = "unreadable", False, f"{error.strerror}"
    if verdict.status in ("torn", "unfinished") and running(log):
        verdict.status, verdict.line, verdict.detail = "live", None, "a process is still writing it"
    return verdict


def _follow(log: Path, source: Iterator[bytes], key: bytes | None, sealed: Head, verdict: Verdict) -> None:
    sha256, sealed_at = hashlib.sha256, sealed.records
    count, head, before, session, state = 0, GENESIS, GENESIS, "", "unfinished"
    checked: set[str] = set()
    last = torn = b""
    try:
        for raw in source:
            if raw[-1] != 10:
                torn = raw
                break
            line = raw[:-1]
            if not count and (line.endswith(b"\r") or marked_encoding(line)):
                raise _Bad(
                    1, "it has CRLF line ends or a byte order mark, as an editor saves. Get the original"
                )
            try:
                record = _envelope(line)
            except NOT_JSON as error:
                raise _Bad(count + 1, f"it is not a record ({str(error)[:100]})") from None
            if not count:
                session, verdict.keyed = record.session, record.event != "prune" and _has_mac(line)
            if key is not None and not is_signed(line, key):
                raise _Bad(count + 1, _mac_problem(line, count))
            if record.seq != count or record.prev != head:
                raise _locate(line, record, count, head, before, next(source, b""), key is not None)
            if record.session != session:
                raise _Bad(count + 1, "it belongs to another session")
            if b'"$sha256"' in line:
                _check_values(log, line, session, count + 1, checked)
            count += 1
            before, head, last = head, sha256(line).hexdigest(), line
            state = next_state(state, record.event)
            if count == sealed_at and head != sealed.digest:
                raise _Bad(count, "it differs from the seal: this line was edited, or the chain rewritten")
    finally:
        verdict.head = Head(count, head)
    if torn and (len(torn) >= MAX_LINE or not could_be_torn(torn) or _is_forged(torn, key)):
        raise _Bad(count + 1, "it is neither a sound record nor the start of one")
    if count < sealed_at:
        raise _Bad(count + 1, f"the tail was cut: the seal has {sealed_at:,} records, and the log {count:,}")
    if last and verdict.keyed and not _has_mac(last):
        raise _Bad(count, "it has no MAC, though the log is keyed")
    if torn:
        verdict.status, verdict.line = "torn", count + 1
        verdict.detail = "the last line is incomplete, as after a crash or on a full disk; the rest holds"
    elif state == "finished":
        verdict.status = "intact"
    elif state == "paused":
        verdict.status, verdict.detail = "paused", "it waits for an approval, or to be resumed"
    else:
        verdict.detail = "no session.end: its host stopped early, or the tail was cut; the rest holds"


def _locate(
    line: bytes, record: _Envelope, count: int, head: str, before: str, after: bytes, keyed: bool
) -> _Bad:
    """Say which line broke the chain between line `count` and the next. `after` follows them both."""
    number = count + 1
    try:
        next_prev = _envelope(after).prev
    except NOT_JSON:
        next_prev = None
    followed = next_prev == hashlib.sha256(line).hexdigest()
    if record.seq != count:
        if count and record.seq == count - 1 and record.prev == before and followed and next_prev != head:
            return _Bad(
                count, f"it was inserted: line {number} has the same seq, and the chain follows that one"
            )
        cause = "deleted or moved" if record.seq > count else "inserted, repeated or moved"
        return _Bad(number, f"seq is {record.seq}, not {count}: it was edited, or lines were {cause}")
    # Two honest digests share few digits, so a near miss means that `prev` itself was edited.
    near_miss = sum(a == b for a, b in zip(record.prev, head, strict=False)) > 32
    mended = line.replace(f'"prev":"{record.prev}"'.encode(), f'"prev":"{head}"'.encode(), 1)
    if not count or keyed or near_miss or next_prev in (head, hashlib.sha256(mended).hexdigest()):
        return _Bad(number, "its prev does not match what comes before it: it was edited or inserted")
    return _Bad(count, f"it was edited or replaced: its digest is not the prev of line {number}")


def _check_values(log: Path, line: bytes, session: str, number: int, checked: set[str]) -> None:
    try:
        fields = load_json(line)
    except NOT_JSON:
        raise _Bad(number, "it is not a record") from None
    if len(checked) > _REMEMBERED_FILES:
        checked.clear()
    for name, value in fields.items():
        if type(value) is not dict or "$sha256" not in value or str(digest := value["$sha256"]) in checked:
            continue
        try:
            with open_value(log, session, digest) as file:
                actual = hashlib.file_digest(file, "sha256").hexdigest()
        except AuditError as error:
            raise _Bad(number, f"{name[:40]}: {error}") from None
        if actual != digest:
            raise _Bad(number, f"{name[:40]}: the value file {session}/{digest} was altered or swapped")
        checked.add(digest)


def _has_mac(line: bytes) -> bool:
    return line[-_MAC_LENGTH:].startswith(_MAC_MARK)


def _is_forged(torn: bytes, key: bytes | None) -> bool:
    """A crash can take a whole record's newline. It can't put something else there, or spoil the MAC."""
    line = torn.partition(b"\0")[0]
    try:
        _envelope(line)
    except NOT_JSON as error:
        return "trailing characters" in str(error)
    return not line.endswith(b"}") or (key is not None and not is_signed(line, key))


def _mac_problem(line: bytes, count: int) -> str:
    if not _has_mac(line):
        return "it has no MAC: it was stripped or rewritten" + (
            "" if count else ", or the log never had a key"
        )
    return "its MAC is wrong: it was edited or forged" + ("" if count else ", or this is the wrong key")
