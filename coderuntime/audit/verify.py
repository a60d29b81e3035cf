"""Check one log: its chain, its MACs and signatures, its value files, and its head as a seal recorded it."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypedDict

import msgspec

from coderuntime.audit.removals import Head, removals
from coderuntime.audit.sessions import ASIDES, ERASE, STATE_AFTER
from coderuntime.audit.signing import PublicKeys, fault_of
from coderuntime.core.journal.chain import GENESIS, Chain, is_signed
from coderuntime.core.journal.reader import NOT_JSON, blob_digest, could_be_torn
from coderuntime.core.journal.store import DIGEST, MAX_LINE, SESSION_ID, StoredLog
from coderuntime.core.text import marked_encoding
from coderuntime.core.wire.values import load_json

Status = Literal[
    "intact",
    "live",
    "paused",
    "unfinished",
    "torn",
    "tampered",
    "unreadable",
    "missing",
    "pruned",
    "unsigned",
]

_MAC_MARK = b',"mac":"'
_MAC_LENGTH = len(_MAC_MARK) + 64 + len(b'"}')
_STORED_APART = re.compile(rb'"\$(?:sha256"|type":"blob")')
_SALT = re.compile(r"(?:[0-9a-f]{2})*")
_OWN = ("prune", "review")  # In the store's own logs, each record is signed or not by itself.
_REMEMBERED_FILES = 4096
_WRONG_MAC = "its MAC is wrong: it was edited or forged", "this is the wrong key"
_NO_MAC = "it has no MAC: it was stripped or rewritten", "the log never had a key"
_NOT_PRUNED = "values are missing, and it is not the log that was pruned under this id"


_EMPTY = Head(0, GENESIS)


@dataclass(slots=True)
class Verdict:
    """What verification found. `line` is the first bad line; `head` is that of the lines read before it.

    `keyed` says that the log carries MACs, whether or not a key was given to check them. `erased` counts
    the encrypted values that are not in the store, which the chain does not need, and `unexplained` those
    of them that no `session.erase` names.
    """

    session: str
    status: Status
    ok: bool = True
    line: int | None = None
    detail: str = ""
    head: Head = _EMPTY
    keyed: bool = False
    sealed: bool = False
    erased: int = 0
    unexplained: int = 0

    @property
    def finding(self) -> str:
        return f"line {self.line}: {self.detail}" if self.line else self.detail


class _Envelope(TypedDict):
    """Decoding only these fields takes half the time."""

    v: Literal[1]
    seq: int
    ts: str
    session: str
    prev: str
    event: str


class _Bad(Exception):
    def __init__(self, line: int, detail: str, lost: bool = False) -> None:
        self.line, self.detail, self.lost = line, detail, lost


class _Removals:
    """What has left a log, and what its records say of that."""

    def __init__(self, public: PublicKeys | None) -> None:
        self._public = public
        self.absent: set[str] = set()
        self._named: set[str] = set()
        self._unsigned: tuple[int, str] | None = None

    def take(self, line: bytes, number: int, sealed: bool) -> None:
        """A `prune` or `session.erase`. A seal that is signed vouches for those before it."""
        fields = _fields(line, number)
        if type(named := fields.get("erased")) is list:
            self._named.update(map(str, named))
        if self._public and not (sealed or self._unsigned or self._public.accept_record(fields)):
            self._unsigned = number, f"this record of a removal {fault_of(fields.get('signature'))}"

    def judge(self, verdict: Verdict) -> None:
        verdict.erased, verdict.unexplained = len(self.absent), len(self.absent - self._named)
        if self._unsigned:
            verdict.status, verdict.ok, (verdict.line, verdict.detail) = "unsigned", False, self._unsigned
        elif self._public and verdict.unexplained:
            verdict.status, verdict.ok, verdict.line = "unsigned", False, None
            verdict.detail = f"{_values_are(verdict.unexplained)} gone, with no record of an erasure"


_envelope: Callable[[bytes], Any] = msgspec.json.Decoder(_Envelope).decode


def verify_log(
    log: StoredLog, key: bytes | None = None, sealed: Head | None = None, public: PublicKeys | None = None
) -> Verdict:
    """Verify a log in constant memory. Whatever is wrong with it is in the verdict, not raised."""
    verdict = Verdict(log.session, "unfinished", sealed=sealed is not None)
    removed = _Removals(public)
    try:
        try:
            _follow(log, key, sealed or _EMPTY, verdict, removed)
            removed.judge(verdict)
        except _Bad as bad:
            removal = removals(log.store, key, {log.session}, public).get(log.session) if bad.lost else None
            if removal is None or ((key or public) and not removal.signed):
                raise
            _follow(log, key, sealed or _EMPTY, verdict, removed, removal.head)
            verdict.status, verdict.line = "pruned", None
            verdict.detail = "a prune began to remove it, and must be run again"
    except _Bad as bad:
        verdict.status, verdict.ok, verdict.line, verdict.detail = "tampered", False, bad.line, bad.detail
    except OSError as error:
        verdict.status, verdict.ok, verdict.detail = "unreadable", False, f"{error.strerror}"
    if verdict.status in ("torn", "unfinished") and log.is_leased():
        verdict.status, verdict.line, verdict.detail = "live", None, "a process is still writing it"
    if verdict.ok and verdict.erased:
        how = "erased or missing" if verdict.unexplained else "erased, as it records"
        verdict.detail = "; ".join(filter(None, [verdict.detail, f"{_values_are(verdict.erased)} {how}"]))
    return verdict


def _values_are(number: int) -> str:
    return f"{number:,} of its encrypted values {'is' if number == 1 else 'are'}"


def _follow(
    log: StoredLog,
    key: bytes | None,
    sealed: Head,
    verdict: Verdict,
    removed: _Removals,
    pruned: Head = _EMPTY,
) -> None:
    """Up to the head that was `pruned`, values may be missing."""
    chain, source = Chain(key), log.lines()
    count, before, session, event = 0, GENESIS, "", ""
    checked: set[str] = set()
    last = torn = b""
    try:
        for raw in source:
            if raw[-1] != 10:
                torn = raw
                break
            line, head = raw[:-1], chain.head
            if not count and (line.endswith(b"\r") or marked_encoding(line)):
                raise _Bad(
                    1, "it has CRLF line ends or a byte order mark, as an editor saves. Get the original"
                )
            try:
                record = _envelope(line)
            except NOT_JSON as error:
                raise _Bad(count + 1, f"it is not a record ({str(error)[:100]})") from None
            if not count:
                session, verdict.keyed = record["session"], record["event"] not in _OWN and _has_mac(line)
            if chain.follow(line, record):
                raise _locate(line, record, chain, before, next(source, b""))
            if record["session"] != session:
                raise _Bad(count + 1, "it belongs to another session")
            if line.find(b'"$') >= 0 and _STORED_APART.search(line):  # The first test is the quicker.
                removed.absent |= _check_values(log, line, count + 1, checked, count < pruned.records)
            if record["event"] in ("prune", ERASE):
                removed.take(line, count + 1, count < sealed.records)
            count, before, last = count + 1, head, line
            event = event if record["event"] in ASIDES else record["event"]
            if count == sealed.records and chain.head != sealed.digest:
                raise _Bad(count, "it differs from the seal: this line was edited, or the chain rewritten")
            if count == pruned.records and chain.head != pruned.digest:
                raise _Bad(count, _NOT_PRUNED)
    finally:
        verdict.head = Head(count, hashlib.sha256(last).hexdigest()) if count else _EMPTY
    if count < pruned.records:
        raise _Bad(count + 1, _NOT_PRUNED)
    if torn and (len(torn) >= MAX_LINE or not could_be_torn(torn) or _is_forged(torn, chain.key)):
        raise _Bad(count + 1, "it is neither a sound record nor the start of one")
    if count < sealed.records:
        raise _Bad(
            count + 1, f"the tail was cut: the seal has {sealed.records:,} records, and the log {count:,}"
        )
    if last and verdict.keyed and not _has_mac(last):
        raise _Bad(count, "it has no MAC, though the log is keyed")
    if torn:
        verdict.status, verdict.line = "torn", count + 1
        verdict.detail = "the last line is incomplete, as after a crash or on a full disk; the rest holds"
    elif STATE_AFTER.get(event) == "finished":
        verdict.status = "intact"
    elif STATE_AFTER.get(event) == "paused":
        verdict.status, verdict.detail = "paused", "it waits for an approval, or to be resumed"
    else:
        verdict.detail = "no session.end: its host stopped early, or the tail was cut; the rest holds"


def _locate(line: bytes, record: _Envelope, chain: Chain, before: str, after: bytes) -> _Bad:
    """Say why `line` does not follow the chain, and which line is to blame. `after` is the next one."""
    count, head, keyed = chain.records, chain.head, chain.key is not None
    number, seq, prev = count + 1, record["seq"], record["prev"]
    if chain.key is not None and not is_signed(line, chain.key):
        problem, first = _WRONG_MAC if _has_mac(line) else _NO_MAC
        return _Bad(number, problem if count else f"{problem}, or {first}")
    try:
        next_prev = _envelope(after)["prev"]
    except NOT_JSON:
        next_prev = None
    followed = next_prev == hashlib.sha256(line).hexdigest()
    if seq != count:
        if count and seq == count - 1 and prev == before and followed and next_prev != head:
            return _Bad(
                count, f"it was inserted: line {number} has the same seq, and the chain follows that one"
            )
        cause = "deleted or moved" if seq > count else "inserted, repeated or moved"
        return _Bad(number, f"seq is {seq}, not {count}: it was edited, or lines were {cause}")
    # Two honest digests share few digits, so a near miss means that `prev` itself was edited.
    near_miss = sum(a == b for a, b in zip(prev, head, strict=False)) > 32
    mended = line.replace(f'"prev":"{prev}"'.encode(), f'"prev":"{head}"'.encode(), 1)
    if not count or keyed or near_miss or next_prev in (head, hashlib.sha256(mended).hexdigest()):
        return _Bad(number, "its prev does not match what comes before it: it was edited or inserted")
    return _Bad(count, f"it was edited or replaced: its digest is not the prev of line {number}")


def _check_values(log: StoredLog, line: bytes, number: int, checked: set[str], pruned: bool) -> set[str]:
    """Gives those of the line's encrypted values that are not there."""
    fields = _fields(line, number)
    if len(checked) > _REMEMBERED_FILES:
        checked.clear()
    erased = set()
    for name, field, digest in _stored_apart(fields):
        if digest in checked:
            continue
        blob, salt = "$sha256" not in field, str(field.get("salt", ""))
        session = fields["session"]
        if not (DIGEST.fullmatch(digest) and SESSION_ID.fullmatch(session) and _SALT.fullmatch(salt)):
            raise _Bad(number, f"{name[:40]}: it does not name a value file")
        what = f"{name[:40]}: the value file {session}/{digest}"
        try:
            with log.store.log(session).open_value(digest) as file:
                actual = blob_digest(bytes.fromhex(salt * blob), iter(partial(file.read, 1 << 18), b""))
        except OSError as error:
            lost = isinstance(error, FileNotFoundError)
            if not (lost and (pruned or blob or field.get("encrypted") is True)):
                raise _Bad(number, f"{what} can't be read: {error.strerror}", lost) from None
            if not (pruned or blob):
                erased.add(digest)
            continue
        if actual != digest:
            raise _Bad(number, f"{what} was altered or swapped")
        checked.add(digest)
    return erased


def _fields(line: bytes, number: int) -> dict[str, Any]:
    try:
        return dict(load_json(line))
    except NOT_JSON:
        raise _Bad(number, "it is not a record") from None


def _stored_apart(fields: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The name and content of each field that refers to the store, with each digest that it has."""
    for name, field in fields.items():
        if type(field) is dict and "$sha256" in field:
            yield from ((name, field, str(field[key])) for key in ("$sha256", "whole") if key in field)
        elif type(field) is dict and field.get("$type") == "blob":
            yield name, field, str(field.get("value"))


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
