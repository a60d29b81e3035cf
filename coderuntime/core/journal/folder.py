"""The store that keeps each log as `<session>.jsonl`, and its values and state in `<session>/` beside it."""

import io
import math
import os
import re
import stat
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from coderuntime.core import forks
from coderuntime.core.errors import AuditError, NoSuchSession, SessionBusy
from coderuntime.core.journal import pack
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.journal.store import (
    DIGEST,
    MAX_LINE,
    PRUNE_LOG,
    REVIEW_LOG,
    SESSION_ID,
    SUFFIX,
    log_name,
)
from coderuntime.core.policy.counts import Changed, Update

try:
    import fcntl
except ImportError:  # Windows can read logs, but never runs a session.
    fcntl = None  # type: ignore[assignment]

_COUNTS = ".counts/counts.sqlite"
_RETIRED = ".pruned-"
# Only after a session's id: a name such as `...pruned-` has the stem `..`, and pruning removes that folder.
_RETIRED_NAME = re.compile(rf"{SESSION_ID.pattern}{re.escape(_RETIRED)}[^.]*")
_MARK = re.compile(rf"({SESSION_ID.pattern})\.(\d{{1,12}})")
_LOCK_PATIENCE = 0.25  # Readers probe the lock for an instant to see whether the session is live.
_MOST_COPIES = 256
_last_copies: dict[tuple[Path, str], tuple[Path, object]] = {}
_sync = getattr(os, "fdatasync", os.fsync)


def default_audit_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "coderuntime", "audit")


@dataclass(frozen=True, slots=True)
class FolderStore:
    folder: Path
    secret: Secret | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return str(self.folder)

    @property
    def where(self) -> Path:
        return self.folder

    @property
    def marks(self) -> Path:
        """It has an empty file `<session>.<until>` for each log that may wait."""
        return self.folder / ".waiting"

    def close(self) -> None:
        pass

    def make(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise AuditError(
                f"Can't make the audit folder {self}: {error.strerror}. Choose another."
            ) from None

    def log(self, session: str) -> "LogFile":
        return LogFile(self.folder / log_name(session), self.secret)

    def logs(self, *, retired: bool = False) -> list["LogFile"]:
        names = sorted(os.listdir(self.folder)) if self.folder.exists() else []
        found = filter(_RETIRED_NAME.fullmatch if retired else lambda name: name.endswith(SUFFIX), names)
        return [LogFile(self.folder / name, self.secret) for name in found]

    def waiting(self) -> list["LogFile"]:
        sessions, now = set(), time.time()
        for mark in filter(None, map(_MARK.fullmatch, os.listdir(self.marks) if self.marks.exists() else ())):
            if int(mark[2]) > now:
                sessions.add(mark[1])
            else:
                with suppress(OSError):
                    (self.marks / mark[0]).unlink()
        return list(map(self.log, sessions))

    def mark_waiting(self, session: str, until: int) -> None:
        self.marks.mkdir(mode=0o700, exist_ok=True)
        (self.marks / f"{session}.{until}").touch(mode=0o600)
        for folder in (self.marks, self.folder) if fcntl else ():
            sync_path(folder)

    def change_counts(self, keys: Sequence[str], update: Update) -> None:
        from coderuntime.core.journal.counters import change_counts  # Few policies need SQLite.

        change_counts(self.folder / _COUNTS, keys, update)

    def counts(self) -> Changed:
        from coderuntime.core.journal.counters import all_counts

        return all_counts(self.folder / _COUNTS)

    def prune_log(self) -> "LogFile":
        return LogFile(self.folder / PRUNE_LOG)

    def review_log(self) -> "LogFile":
        return LogFile(self.folder / REVIEW_LOG)


@dataclass(frozen=True, slots=True)
class LogFile:
    path: Path
    secret: Secret | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def session(self) -> str:
        return self.path.stem

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def store(self) -> FolderStore:
        return FolderStore(self.path.parent, self.secret)

    @property
    def state_folder(self) -> Path:
        return self.path.with_suffix("") / "state"

    def state_files(self, lease: object = None) -> "StateFolder":
        return StateFolder(self.state_folder)

    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0

    def lines(self, start: int = 0, end: float = math.inf) -> Iterator[bytes]:
        with _open_regular(self.path) as file:
            file.seek(start)
            while (line := file.readline(MAX_LINE)) and (start := start + len(line)) <= end:
                yield line

    def open_value(self, digest: str) -> BinaryIO:
        if not DIGEST.fullmatch(digest):
            raise OSError(0, "its name is no digest")
        folder = os.path.splitext(self.path)[0]  # Joining Paths would take as long as the reading.
        try:
            return _open_regular(f"{folder}/{digest}")
        except FileNotFoundError:
            with _open_regular(f"{folder}/{pack.NAME}", 4096) as file:
                return io.BytesIO(pack.find(file, digest))

    def values(self) -> list[str]:
        folder, names = self.path.with_suffix(""), []
        with suppress(FileNotFoundError):
            names += os.listdir(folder)
            with _open_regular(folder / pack.NAME) as file:
                names += pack.names(file)
        return [name for name in names if DIGEST.fullmatch(name)]

    def is_leased(self) -> bool:
        try:
            with _open_regular(self.path) as file:
                return not _lock(file.fileno(), shared=True)
        except OSError:
            return False

    def lease(self, *, create: bool = False) -> "FileLease":
        flags = os.O_WRONLY | os.O_APPEND | _BINARY | (os.O_CREAT | _NO_LINK if create else 0)
        try:
            return FileLease(self.path, flags)
        except FileNotFoundError:
            if not create:
                raise NoSuchSession(f"There is no session {self.session} in {self.store}.") from None
        except OSError as error:
            raise _failure(self.path, error) from None
        self.store.make()  # Someone has removed or moved the folder since the runtime made it.
        try:
            return FileLease(self.path, flags)
        except OSError as error:
            raise _failure(self.path, error) from None

    def retire(self, note: str) -> "LogFile":
        return LogFile(self.path.rename(self.path.with_suffix(_RETIRED + note)), self.secret)

    def remove(self, *, keep_name: bool = False) -> None:
        import shutil

        values, own = self.path.with_suffix(""), self.path.with_suffix(SUFFIX)
        if values.is_dir() and (self.path == own or not own.exists()):  # Or a new session has taken the id.
            (os.unlink if values.is_symlink() else shutil.rmtree)(values)
        if not keep_name:
            self.path.unlink(missing_ok=True)
        elif not self.path.is_symlink() and self.path.stat().st_nlink == 1:  # Another name may be a backup.
            os.truncate(self.path, 0)


class FileLease:
    """An exclusive `flock`, which is what makes a session belong to one process."""

    def __init__(self, path: Path, flags: int) -> None:
        self._path, self._name = path, os.fsencode(path)
        self._unsynced: list[Path] = []
        self._pack: pack.PackWriter | None = None
        self._flushes_synced = 0
        self._syncing, self._synced = threading.Lock(), 0
        self._fd = os.open(self._name, flags | _NEVER_BLOCK, 0o600)
        forks.watch(self)
        try:
            give_up = time.monotonic() + _LOCK_PATIENCE
            while not _lock(self._fd, shared=False):
                if time.monotonic() > give_up:
                    raise SessionBusy(f"The session {path.stem} is open elsewhere. Wait for it to end.")
                time.sleep(0.01)
            if (opened := os.fstat(self._fd)).st_nlink == 0:
                raise FileNotFoundError  # It was pruned while we waited.
        except BaseException:
            self.release()
            raise
        self.size = opened.st_size
        self._identity: object = opened.st_ino, opened.st_dev

    def append(self, lines: bytearray, durable: bool = False) -> None:
        if self._pack is not None and self._pack.waiting:
            try:
                self._pack.flush()
            except OSError as error:
                raise _failure(self._pack.path, error) from None
        try:
            while lines:
                written = os.write(self._fd, lines)
                self.size += written
                del lines[:written]
        except OSError as error:
            raise _failure(self._path, error) from None
        except BaseException:  # Ctrl-C, perhaps between a write and its bookkeeping.
            written = os.fstat(self._fd).st_size - self.size
            self.size += written
            del lines[:written]
            raise

    def put_value(self, digest: str, data: bytes, *, packed: bool = False) -> bool:
        if packed:
            self._pack = self._pack or pack.PackWriter(self._path.with_suffix("") / pack.NAME)
            self._pack.add(digest, data)
            return True
        self.check()
        path = self._path.with_suffix("") / digest
        draft = path.with_name("draft")  # Renamed into place, so that a file under its digest is whole.
        try:
            if path.exists():
                return False
            path.parent.mkdir(mode=0o700, exist_ok=True)
            try:
                with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.write(data)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise _failure(path, error) from None
        self._unsynced.append(path)
        return True

    def share_value(self, digest: str, data: bytes) -> bool:
        """By a hard link to this process's last copy. So each log's folder is still whole by itself."""
        path, key = self._path.with_suffix("") / digest, (self._path.parent, digest)
        last = _last_copies.get(key)
        if not (last and self._link(*last, path)) and not self.put_value(digest, data):
            return False
        with suppress(OSError):
            if len(_last_copies) > _MOST_COPIES:
                _last_copies.clear()
            _last_copies[key] = path, _version(path)
        return True

    def _link(self, source: Path, version: object, path: Path) -> bool:
        """False if the copy is gone or has changed, or the file system has no more links to give."""
        self.check()
        try:
            if _version(source) != version:
                return False
            path.parent.mkdir(mode=0o700, exist_ok=True)
            os.link(source, path)
        except OSError:
            return False
        self._unsynced.append(path)
        return True

    def drop_value(self, digest: str) -> int:
        self.check()
        if not DIGEST.fullmatch(digest):
            return 0
        path = self._path.with_suffix("") / digest
        with self._syncing:  # A sync must not look for a file that has gone.
            try:
                if not path.exists():
                    with path.with_name(pack.NAME).open("r+b") as file:
                        return pack.erase(file, digest)
                size = path.stat().st_size
                path.unlink()
            except FileNotFoundError:
                return 0
            except OSError as error:
                raise _failure(path, error) from None
            if path in self._unsynced:
                self._unsynced.remove(path)
        return size

    def value_bytes(self) -> int:
        folder = self._path.with_suffix("")
        return sum(each.stat().st_size for each in (*folder.glob("?" * 64), *folder.glob(pack.NAME)))

    def cut(self, size: int) -> None:
        try:
            os.ftruncate(self._fd, size)
        except OSError as error:
            raise _failure(self._path, error) from None
        self.size = size

    def check(self) -> object:
        try:
            now = os.stat(self._name)
            if (now.st_ino, now.st_dev) == self._identity and now.st_size == self.size:
                return now.st_mtime_ns
        except FileNotFoundError:
            pass
        except OSError as error:
            raise _failure(self._path, error) from None
        raise AuditError(
            f"The log {self._path} was removed, moved or changed while open. Open a new session."
        )

    def sync(self) -> None:
        wanted = self.size
        with self._syncing:  # Those who wait here are mostly covered by the sync that they waited for.
            if self._synced >= wanted:
                return
            size, files = self.size, self._unsynced[:]
            flushes = self._pack.flushes if self._pack else 0
            packs = [self._pack.path] if self._pack and flushes > self._flushes_synced else []
            new_names = files or (packs and not self._flushes_synced)
            folders = [self._path.with_suffix("")] if new_names else []
            folders += [self._path.parent] if new_names or not self._synced else []
            try:
                for path in files + packs + (folders if fcntl else []):  # Windows can't open a folder.
                    sync_path(path)
                _sync(self._fd)
            except OSError as error:
                raise _failure(self._path, error) from None
            self._synced, self._flushes_synced = size, flushes
            del self._unsynced[: len(files)]

    def mark_waiting(self, until: int) -> None:
        try:
            FolderStore(self._path.parent).mark_waiting(self._path.stem, until)
        except OSError as error:
            raise _failure(self._path, error) from None

    def unmark_waiting(self, marks: Collection[int]) -> None:
        self.check()
        for until in marks:
            with suppress(OSError):  # It then runs out by itself.
                (FolderStore(self._path.parent).marks / f"{self._path.stem}.{until}").unlink()

    def release(self) -> None:
        fd, self._fd, self._identity = self._fd, -1, None
        if fd >= 0:
            os.close(fd)

    forked = release


@dataclass(frozen=True, slots=True)
class StateFolder:
    folder: Path

    def names(self) -> list[str]:
        found = (each for each in self.folder.glob("*/*") if each.is_file())
        return [each.relative_to(self.folder).as_posix() for each in found]

    def open(self, name: str) -> BinaryIO:
        return _open_regular(self.folder / name)

    def write(self, name: str, blocks: Iterable[bytes], *, at: int = 0) -> None:
        path = self.folder / name
        for folder in (self.folder.parent, self.folder, path.parent):
            if not folder.exists():
                folder.mkdir(0o700, exist_ok=True)
                sync_path(folder.parent)
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.truncate(at)
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
        if not at:
            sync_path(path.parent)

    def rename(self, name: str, new_name: str) -> None:
        sync_path((self.folder / name).replace(self.folder / new_name).parent)

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)


_NEVER_BLOCK, _NO_LINK, _BINARY = (getattr(os, name, 0) for name in ("O_NONBLOCK", "O_NOFOLLOW", "O_BINARY"))


def _open_regular(path: Path | str, buffer: int = 1 << 16) -> BinaryIO:
    """Open a file, refusing a pipe or a device, which could be read for ever."""
    file = open(path, "rb", buffer, opener=lambda name, flags: os.open(name, flags | _NEVER_BLOCK))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(0, "not a regular file")
    return file


def _version(path: Path) -> object:
    found = path.lstat()
    return found.st_ino, found.st_size, found.st_mtime_ns


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _lock(fd: int, *, shared: bool) -> bool:
    try:
        if fcntl is not None:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _failure(path: Path, error: OSError) -> AuditError:
    return AuditError(f"Can't write the log {path}: {error.strerror or error}. Nothing runs until it can be.")
