"""Append to one session's log."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from functools import partial
from hashlib import sha256
from types import MappingProxyType
from typing import Any

from msgspec import Raw, Struct

from coderuntime.core import logs
from coderuntime.core.errors import AuditError, LogFull, NoSuchSession, SessionBusy, SessionExists
from coderuntime.core.journal import private
from coderuntime.core.journal.chain import VERSION, Chain, sign
from coderuntime.core.journal.cipher import NONCE_BYTES, Bytes, Cipher, session_cipher
from coderuntime.core.journal.common import Common
from coderuntime.core.journal.reader import Record, blob_digest, could_be_torn, read
from coderuntime.core.journal.scrubber import Scrubber, scrub_value
from coderuntime.core.journal.store import INLINE_BYTES, Lease, StateFiles, StoredLog
from coderuntime.core.journal.waiting import REQUEST, Waiting
from coderuntime.core.wire.values import MAX_BYTES, dump_json

_LONG_FIELDS = (
    "resources",
    "operations",
    "kinds",
    "checks",
    "tape",
    "policy",
    "narrowing",
    "vouches",
)
_SCRUBBED = ("reason", "resources", "checks")

Fields = dict[str, Any]
Values = Mapping[str, bytes]
NO_VALUES: Values = MappingProxyType({})


class Receipt(Struct, frozen=True, gc=False):
    """Proof that the first `records` records are written, and if `durable`, that they are on the disk."""

    records: int
    durable: bool


class LogWriter:
    """`append` only queues a record; `commit` writes it.

    Records that fail to be written stay queued, so a disk that was full for a while leaves no gap.
    """

    def __init__(self, log: StoredLog, lease: Lease, chain: Chain) -> None:
        self.log = log
        self.scrubber = Scrubber()
        self.digests_only = False
        self.cipher: Cipher | None = None
        self.most_bytes, self._was_full = MAX_BYTES, False
        self.records = chain.records
        self._lease, self._key, self._prev, self._used = lease, chain.key, chain.head.encode(), chain.size
        self._lock = threading.RLock()
        self._session = log.session
        self._second, self._head = 0, b""
        self._queue = bytearray()
        self._receipts = [Receipt(0, False), Receipt(0, True)]
        self._secrets_logged = 0
        self._secrets_recalled: frozenset[str] = frozenset()
        self._waiting = Waiting()
        self._parked_at: object = None
        self._forward = logs.audit_logger()

    @classmethod
    def create(cls, log: StoredLog, key: bytes | None) -> "LogWriter":
        """Begin a log, or take over one whose host died before its first record was whole."""
        try:
            lease = log.lease(create=True)
        except SessionBusy:
            raise _exists(log) from None
        try:
            if lease.size:
                if (first := next(log.lines(), b"")).endswith(b"\n") or not could_be_torn(first):
                    raise _exists(log)
                lease.cut(0)
        except BaseException:
            lease.release()
            raise
        return cls(log, lease, Chain(key))

    @classmethod
    def reopen(cls, log: StoredLog, key: bytes | None) -> tuple["LogWriter", list[Record], bytes]:
        """Take over a log. Gives its verified records, and a torn last line, which is cut off."""
        lease, chain = log.lease(), Chain(key)
        try:
            records = list(read(log, chain=chain))
            if not records or (start := records[0]).event != "session.start":
                raise NoSuchSession(
                    f"The session {log.session} never started, so nothing ran. Open a new one."
                )
            if start.text("session") != log.session:
                raise AuditError(f"{log} holds the session {start.text('session')!r}. Restore its name.")
            if start.fields.get("keyed") and key is None:
                raise AuditError(f"{log} is signed. Give its key with audit_key= or --key-file.")
            writer = cls(log, lease, chain)
            if cipher := start.cipher():
                writer.cipher, records = cipher, [each.unredacted() for each in records]
                private.recall_secrets(records, writer.scrubber)
                writer._secrets_recalled = frozenset(writer.scrubber.seen)
            if chain.torn:
                lease.cut(chain.size)
            writer.digests_only = start.text("values") == "digests"
            writer._waiting = Waiting(records)
            writer._used += lease.value_bytes()
        except BaseException:
            lease.release()
            raise
        return writer, records, chain.torn[:INLINE_BYTES]

    @property
    def room(self) -> int:
        """The bytes that are left under `most_bytes`, or 0 once that has kept something out."""
        return 0 if self._was_full else self.most_bytes - self._used

    @property
    def encrypted(self) -> bool:
        return self.cipher is not None

    def encrypt(self) -> None:
        """For a new log, in a store that carries a secret."""
        assert self.log.store.secret is not None
        self.cipher = session_cipher(self.log.store.secret, self._session)

    def state_files(self) -> StateFiles:
        return self.log.state_files(self._lease)

    def read_back(self, log: StoredLog) -> Iterator[Record]:
        """The verified records of this log, or of another under the same key."""
        return map(Record.unredacted, read(log, chain=Chain(self._key)))

    def append(self, record: Fields, values: Values = NO_VALUES, whole: Values = NO_VALUES) -> None:
        """Queue a record. `values` are its fields that hold users' data, already encoded.

        Only a record without them is sure of room under `most_bytes`, so that what began can be seen to end.
        `whole` has those that the caller has redacted, as they were. Only an encrypted log keeps these.
        """
        with self._lock:
            if record["event"] == REQUEST:
                self._waiting.mark(record, self._lease)
            if self.cipher is None:
                secrets, plain = 0, not (self.scrubber.active or self.digests_only)
                if not plain:
                    self._scrub_fields(record)
                for name, data in values.items():
                    small = plain and len(data) <= INLINE_BYTES
                    record[name] = Raw(data) if small else self._store(record, name, data)
            else:
                secrets = self._encrypt(self.cipher, record, values, dict(whole))
            try:
                body = dump_json(record)
            except UnicodeEncodeError:
                record = _without_surrogates(record)
                body = dump_json(record)
            if len(body) > INLINE_BYTES:
                body = self._shorten(record)
            micros = time.time_ns() // 1000 - self._second
            if not 0 <= micros < 1_000_000:
                micros = self._turn_second()
            line = self._head % (self.records, micros, self._prev, body[1:])
            if self._key is not None:
                line = sign(line[:-1], self._key)
            used, prev = self._used + len(line) + 1, sha256(line).hexdigest().encode()
            if used > self.most_bytes and values and _is_bounded(record):
                raise self._full()
            # No call between these, so Ctrl-C can't land between them and fork the chain.
            self._queue += line + b"\n"
            self._prev, self._used, self._secrets_logged = prev, used, secrets
            self.records += 1
            if self._waiting.open:
                self._waiting.take(record)
        if self._forward is not None:
            facts = {name: value for name, value in record.items() if type(value) in (str, int, float, bool)}
            self._forward.info(record["event"], audit={"session": self._session, **facts})

    def share(self, name: str, value: Common) -> Any:
        """What to put in a record as that field. A long value costs a log no more than a short one."""
        if len(value.data) <= INLINE_BYTES:
            return Raw(value.data)
        secret = self.log.store.secret if self.encrypted and private.is_private(name, value) else None
        digest, data = value.stored(secret)
        with self._lock:
            if self._lease.share_value(digest, data):
                self._used += len(data)
        return {"$sha256": digest} | ({} if secret is None else {"encrypted": True, "shared": True})

    def put_blob(self, data: Bytes) -> Fields:
        """Store bytes that may be dropped later. Put what this gives in a record, as one of its own fields.

        The salt keeps its name apart from every other, or dropping it could delete a value that is equal.
        """
        salt, size = os.urandom(NONCE_BYTES), len(data)
        if self.cipher is not None:
            data = self.cipher.encrypt_with(salt, data, b"blob")
        digest = blob_digest(salt, [data])
        with self._lock:
            if self._used + len(data) > self.most_bytes:
                raise self._full()
            self._lease.put_value(digest, data)  # type: ignore[arg-type]
            self._used += len(data)
        blob = {"$type": "blob", "value": digest, "size": size, "salt": salt.hex()}
        return blob | {"encrypted": True} if self.encrypted else blob

    def drop_blob(self, blob: Fields) -> None:
        """Delete what `put_blob` stored, if it is still there, and take its room back."""
        with self._lock:
            self._used -= self._lease.drop_value(blob["value"])

    def commit(self, *, durable: bool = False, records: int | None = None) -> Receipt:
        """Write what is queued, so that it survives this process, and if `durable`, a power cut.

        It fails if the log has left its place, or anything else has written to it.
        Whoever needs only the first `records` is spared all this if another commit has covered them.
        """
        if records is not None and records <= (receipt := self._receipts[durable]).records:
            return receipt
        with self._lock:
            self._lease.check()
            if self._queue:
                self._lease.append(self._queue, durable)
            self._receipts[False] = receipt = Receipt(self.records, False)
        if not durable:
            return receipt
        self._lease.sync()
        self._receipts[True] = receipt = Receipt(receipt.records, True)
        return receipt

    def is_behind(self) -> bool:
        return bool(self._queue)

    def park(self) -> None:
        """Let go of the lease for now."""
        try:
            self.commit()
            self._parked_at = self._lease.size, self._lease.check()
        finally:
            self.release()

    def unpark(self) -> bool:
        """Take the lease again. False if the log has changed meanwhile."""
        lease = self.log.lease()
        with self._lock:
            self._lease, parked_at, self._parked_at = lease, self._parked_at, None
            return (lease.size, lease.check()) == parked_at

    def release(self) -> None:
        with self._lock:
            try:
                if not self._queue:
                    self._waiting.unmark(self._lease)
            finally:
                self._lease.release()

    def _turn_second(self) -> int:
        """Lay out the part of a line that stays the same for a second. Gives the microseconds into it."""
        second, micros = divmod(time.time_ns() // 1000, 1_000_000)
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
        head = f'{{"v":{VERSION},"seq":%d,"ts":"{stamp}.%06dZ","session":"{self._session}","prev":"%b",%b'
        self._head, self._second = head.encode(), second * 1_000_000
        return micros

    def _scrub_fields(self, record: Fields) -> None:
        """Never a name, decision or rule: a snippet could hide a call by passing one as a password."""
        scrub = self.scrubber.scrub
        clean: Fields = {}
        if "reason" in record:
            clean["reason"] = scrub(record["reason"])
        if "resources" in record:
            clean["resources"] = tuple(map(scrub, record["resources"]))
        if "checks" in record:
            clean["checks"] = [{**each, "resource": scrub(each["resource"])} for each in record["checks"]]
        for name, value in clean.items():
            if value != record[name]:
                record[name] = value
                mark_redacted(record, name)

    def _encrypt(self, cipher: Cipher, record: Fields, values: Values, whole: dict[str, bytes]) -> int:
        """Move all that is private out of the record. Gives how many of the secrets the log then has."""
        shown, logged = dict(values), self._secrets_logged
        if self.scrubber.active:
            before = {name: record[name] for name in _SCRUBBED if name in record}
            self._scrub_fields(record)
            whole |= {name: _dump(each) for name, each in before.items() if record[name] is not each}
            for name, data in values.items():
                if (clean := self._scrub(record, name, data)) != data:
                    shown[name], whole[name] = clean, whole.get(name, data)
            logged += len(seen := self.scrubber.seen[logged:] if values else [])
            if new := [each for each in seen if each not in self._secrets_recalled]:
                private.note_secrets(new, record, shown, whole)
        shown |= {name: _dump(each) for name, each in record.items() if private.is_private(name, each)}
        if values:  # Or each record that is refused for lack of room would leave its values behind.
            self._require_room(record, sum(min(len(each), INLINE_BYTES) for each in shown.values()))
        put = partial(self._put_encrypted, record)
        for name, data in shown.items():
            record[name] = private.encrypted_field(cipher, data, whole.get(name), put)
        return logged

    def _put_encrypted(self, record: Fields, data: bytes) -> str:
        if len(data) > INLINE_BYTES:
            return self._spill(record, data)["$sha256"]
        self._lease.put_value(digest := sha256(data).hexdigest(), data, packed=True)
        self._used += len(data) * 4 // 3 + 68  # As a folder packs it.
        return digest

    def _scrub(self, record: Fields, name: str, data: bytes) -> bytes:
        clean = scrub_value(self.scrubber, data)
        if clean != data:
            mark_redacted(record, name)
        return clean

    def _store(self, record: Fields, name: str, data: bytes) -> Any:
        clean = self._scrub(record, name, data)
        if self.digests_only:
            return digest_of(clean)
        return Raw(clean) if len(clean) <= INLINE_BYTES else self._spill(record, clean)

    def _shorten(self, record: Fields) -> bytes:
        for name in _LONG_FIELDS:
            if name in record and len(data := dump_json(record[name])) > INLINE_BYTES:
                record[name] = self._spill(record, data)
        return dump_json(record)

    def _spill(self, record: Fields, data: bytes) -> dict[str, str]:
        self._require_room(record, len(data))
        digest = sha256(data).hexdigest()
        if self._lease.put_value(digest, data):
            self._used += len(data)
        return {"$sha256": digest}

    def _require_room(self, record: Fields, size: int) -> None:
        if self._used + size > self.most_bytes and _is_bounded(record):
            raise self._full()

    def _full(self) -> LogFull:
        self._was_full = True
        return LogFull(
            f"the session's log would pass its limit of {self.most_bytes >> 20:,} MB (log_mb). "
            "Move less data through calls, or go on in a new session."
        )


def digest_of(encoded: bytes) -> dict[str, str]:
    """What stands in a record for a value that is not stored."""
    return {"$type": "digest", "value": sha256(encoded).hexdigest()}


def _exists(log: StoredLog) -> SessionExists:
    return SessionExists(f"The session {log.session} exists already. Choose another id.")


def _is_bounded(record: Fields) -> bool:
    """A snippet that fills the log must not keep the application from resuming, committing or discarding."""
    return not record["event"].startswith(("session.", "stage."))


def mark_redacted(record: Fields, name: str) -> None:
    record.pop("request", None)  # A digest of a short secret can be guessed.
    if name not in record.setdefault("redacted", []):
        record["redacted"].append(name)


def _dump(field: Any) -> bytes:
    try:
        return dump_json(field)
    except UnicodeEncodeError:
        return dump_json(_without_surrogates(field))


def _without_surrogates(tree: Any) -> Any:
    if isinstance(tree, str):
        return tree.encode(errors="backslashreplace").decode()
    if isinstance(tree, (list, tuple)):
        return [_without_surrogates(each) for each in tree]
    if isinstance(tree, dict):
        return {_without_surrogates(key): _without_surrogates(each) for key, each in tree.items()}
    return tree
