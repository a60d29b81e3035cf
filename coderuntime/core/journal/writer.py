"""Append to one session's log."""

import fcntl
import os
import threading
import time
from hashlib import sha256
from pathlib import Path
from typing import Any

from msgspec import Raw

from coderuntime.core import forks, logs
from coderuntime.core.errors import AuditError, SessionBusy, SessionError
from coderuntime.core.journal.chain import GENESIS, VERSION, Record, read_lines, sign
from coderuntime.core.journal.secrets import Secrets
from coderuntime.core.wire.values import dump_json

INLINE_BYTES = 16 * 1024
_LONG_FIELDS = ("resources", "operations", "checks", "tape", "policy", "narrowing", "signatures", "menu")
_NEEDED_FOR_REPLAY = ("code", "inputs", "result")
_LOCK_PATIENCE = 0.25  # Readers probe the lock for an instant to see whether the session is live.
_sync = getattr(os, "fdatasync", os.fsync)


class Log:
    """Holds the log's lock until closed, which is what makes a session belong to one process.

    `append` only queues a record; `flush` writes it. Records that fail to be written stay queued, so a
    disk that was full for a while leaves no gap.
    """

    def __init__(self, path: Path, fd: int, key: bytes | None) -> None:
        self.path = path
        self.lock = threading.RLock()
        self.secrets = Secrets()
        self.digests_only = False
        self.gap: str | None = None
        """Why the log no longer holds enough to replay the session."""
        self._fd, self._key = fd, key
        self._session = path.name.removesuffix(".jsonl")
        self._seq, self._prev, self._size = 0, GENESIS.encode(), 0
        self._second, self._head = 0, b""
        self._queue = bytearray()
        self._unsynced: list[Path] = []
        self._syncing, self._synced = threading.Lock(), 0
        self._forward = logs.audit_logger()
        forks.watch(self)

    @classmethod
    def create(cls, path: Path, key: bytes | None) -> "Log":
        try:
            fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise SessionError(f"The session {path.stem} exists already. Choose another id.") from None
        except OSError as error:
            raise _failure(path, error) from None
        _take(fd, path)
        return cls(path, fd, key)

    @classmethod
    def reopen(cls, path: Path, key: bytes | None) -> tuple["Log", list[Record], bytes]:
        """Take over a log. Gives its verified records, and a torn last line, which is cut off."""
        try:
            fd = os.open(path, os.O_RDWR | os.O_APPEND)
        except FileNotFoundError:
            raise SessionError(f"There is no session {path.stem} in {path.parent}.") from None
        except OSError as error:
            raise _failure(path, error) from None
        _take(fd, path)
        log = cls(path, fd, key)
        try:
            if os.fstat(fd).st_nlink == 0:
                raise SessionError(f"The session {path.stem} has just been pruned.")
            records, line = [], b""
            for line, record in read_lines(path, key):
                records.append(record)
                log._size += len(line) + 1
            if not records or records[0]["event"] != "session.start":
                raise SessionError(f"The session {path.stem} never started, so nothing ran. Open a new one.")
            if records[0].get("session") != log._session:
                raise AuditError(f"{path} holds the session {records[0].get('session')!r}. Restore its name.")
            if records[0].get("keyed") and key is None:
                raise AuditError(f"{path} is signed. Give its key with audit_key= or --key-file.")
            log._seq, log._prev = len(records), sha256(line).hexdigest().encode()
            log.digests_only = records[0].get("values") == "digests"
            torn = os.pread(fd, INLINE_BYTES, log._size)
            if torn:
                os.ftruncate(fd, log._size)
        except BaseException:
            log.forked()
            raise
        return log, records, torn

    def append(self, record: Record, values: dict[str, bytes] | None = None) -> None:
        """Queue a record. `values` are its fields that hold users' data, already encoded."""
        with self.lock:
            plain = not (self.digests_only or self.secrets.texts)
            if not plain and self.secrets.texts:
                self._scrub_fields(record)
            if values:
                for name, data in values.items():
                    small = plain and len(data) <= INLINE_BYTES
                    record[name] = Raw(data) if small else self._store(record, name, data)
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
            line = self._head % (self._seq, micros, self._prev, body[1:])
            if self._key is not None:
                line = sign(line[:-1], self._key)
            prev = sha256(line).hexdigest().encode()
            # No call between these three, so Ctrl-C can't land between them and fork the chain.
            self._queue += line + b"\n"
            self._prev = prev
            self._seq += 1
        if self._forward is not None:
            facts = {name: value for name, value in record.items() if type(value) in (str, int, float, bool)}
            self._forward.info(record["event"], audit={"session": self._session, **facts})

    def flush(self) -> None:
        """Write what is queued. It then survives the death of this process."""
        with self.lock:
            queue = self._queue
            try:
                while queue:
                    written = os.write(self._fd, queue)
                    self._size += written
                    del queue[:written]
            except OSError as error:
                raise _failure(self.path, error) from None
            except BaseException:  # Ctrl-C, perhaps between a write and its bookkeeping.
                written = os.fstat(self._fd).st_size - self._size
                self._size += written
                del queue[:written]
                raise

    def check(self) -> None:
        """Flush, and make sure that the file is still there and that nothing else wrote to it."""
        with self.lock:
            self.flush()
            try:
                status = os.fstat(self._fd)
            except OSError as error:
                raise _failure(self.path, error) from None
            if status.st_nlink == 0 or status.st_size != self._size:
                raise AuditError(
                    f"The log {self.path} was removed or changed while open. Open a new session."
                )

    def sync(self) -> None:
        """Put every record so far, with its value files, on the disk. It then survives a power cut."""
        with self.lock:
            self.check()
            wanted = self._size
        with self._syncing:  # Those who wait here are mostly covered by the sync that they waited for.
            if self._synced < wanted:
                self._sync_all()

    def _sync_all(self) -> None:
        with self.lock:
            size, files = self._size, self._unsynced[:]
        folders = [self.path.with_suffix("")] if files else []
        try:
            for path in [*files, *folders, *([self.path.parent] if files or not self._synced else [])]:
                fd = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(fd)
                finally:
                    os.close(fd)
            _sync(self._fd)
        except OSError as error:
            raise _failure(self.path, error) from None
        self._synced = size
        del self._unsynced[: len(files)]

    def close(self) -> None:
        with self.lock:
            try:
                if self._fd >= 0:
                    self.flush()
            finally:
                self.forked()

    def forked(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def _turn_second(self) -> int:
        """Lay out the part of a line that stays the same for a second. Gives the microseconds into it."""
        second, micros = divmod(time.time_ns() // 1000, 1_000_000)
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
        head = f'{{"v":{VERSION},"seq":%d,"ts":"{stamp}.%06dZ","session":"{self._session}","prev":"%b",%b'
        self._head, self._second = head.encode(), second * 1_000_000
        return micros

    def _scrub_fields(self, record: Record) -> None:
        """Never a name, decision or rule: a snippet could hide a call by passing one as a password."""
        scrub = self.secrets.scrub_text
        clean: Record = {}
        if "reason" in record:
            clean["reason"] = scrub(record["reason"])
        if "resources" in record:
            clean["resources"] = tuple(map(scrub, record["resources"]))
        if "checks" in record:
            clean["checks"] = [{**each, "resource": scrub(each["resource"])} for each in record["checks"]]
        for name, value in clean.items():
            if value != record[name]:
                record[name] = value
                record.setdefault("redacted", []).append(name)
                if name != "reason":
                    self.gap = self.gap or f"the {name} of record {self._seq} are redacted"

    def _store(self, record: Record, name: str, data: bytes) -> Any:
        clean = self.secrets.scrub(data)
        if clean != data and name not in record.setdefault("redacted", []):
            record["redacted"].append(name)
        if name in record.get("redacted", ()):
            record.pop("request", None)  # A digest of a short secret can be guessed.
            if name in _NEEDED_FOR_REPLAY or (name == "error" and record["event"] == "call.end"):
                self.gap = self.gap or f"the {name} of record {self._seq} is redacted"
        if self.digests_only:
            return {"$type": "digest", "value": sha256(clean).hexdigest()}
        return Raw(clean) if len(clean) <= INLINE_BYTES else self._spill(clean)

    def _shorten(self, record: Record) -> bytes:
        for name in _LONG_FIELDS:
            if name in record and len(data := dump_json(record[name])) > INLINE_BYTES:
                record[name] = self._spill(data)
        return dump_json(record)

    def _spill(self, data: bytes) -> dict[str, str]:
        digest = sha256(data).hexdigest()
        path = self.path.with_suffix("") / digest
        try:
            if self._fd < 0:
                os.fstat(self._fd)
            if not path.exists():
                path.parent.mkdir(mode=0o700, exist_ok=True)
                # Renamed into place, so that a file under its digest is always whole.
                draft = path.with_name("draft")
                try:
                    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                        file.write(data)
                    draft.replace(path)
                except OSError:
                    draft.unlink(missing_ok=True)
                    raise
                self._unsynced.append(path)
        except OSError as error:
            raise _failure(path, error) from None
        return {"$sha256": digest}


def _take(fd: int, path: Path) -> None:
    give_up = time.monotonic() + _LOCK_PATIENCE
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            busy = isinstance(error, BlockingIOError)
            if busy and time.monotonic() < give_up:
                time.sleep(0.01)
                continue
            os.close(fd)
            if busy:
                raise SessionBusy(f"The session {path.stem} is open elsewhere. Wait for it to end.") from None
            raise _failure(path, error) from None


def _without_surrogates(tree: Any) -> Any:
    if isinstance(tree, str):
        return tree.encode(errors="backslashreplace").decode()
    if isinstance(tree, (list, tuple)):
        return [_without_surrogates(each) for each in tree]
    if isinstance(tree, dict):
        return {_without_surrogates(key): _without_surrogates(each) for key, each in tree.items()}
    return tree


def _failure(path: Path, error: OSError) -> AuditError:
    return AuditError(f"Can't write the log {path}: {error.strerror or error}. Nothing runs until it can be.")
