"""The only files that a worker gets besides installed ones: scratch files, and those that the gate lent it.

A scratch file has no name, so nothing else can reach it, and it goes with its last descriptor.
A lent file that is encrypted, or in a database, reaches the worker as a copy in such a file.
"""

import errno
import hashlib
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedWriter, FileIO, UnsupportedOperation
from typing import BinaryIO

from coderuntime.core import forks
from coderuntime.core.errors import AuditError, CapabilityError
from coderuntime.core.wire.frames import FileRequest

_BLOCK = 1 << 20
_STORED = "stored"  # In place of a version.


class Descriptors:
    open_stored: Callable[[str], BinaryIO] | None = None
    """Opens a file in the session's store by the path that it was lent under."""

    def __init__(self) -> None:
        self.lent: dict[str, tuple[str, object]] = {}
        """By digest, the path and version of each file that this run may open."""
        self.has_lent = False
        """Whether it has lent or found a file since someone last cleared this."""
        self.scratch: dict[int | str, BinaryIO] = {}
        self._digests: dict[object, str] = {}
        self._dropped: set[int | str] = set()
        self._lock = threading.Lock()

    def lend(self, file: BinaryIO, digest: str) -> tuple[str, int]:
        """Let the worker read that file for as long as it is unchanged. Gives its path and size."""
        self.has_lent = True
        try:
            descriptor = file.fileno()
        except UnsupportedOperation:
            self.lent[digest] = file.name, _STORED
            self._digests[file.name, size := file.seek(0, os.SEEK_END)] = digest
            return file.name, size
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        self.lent[digest] = path, (version := _version(descriptor))
        self._digests[version] = digest
        return path, version[0]

    def find(
        self, paths: list[str], size: int, digest: str, stopped: Callable[[], object]
    ) -> tuple[str, object] | None:
        """For a replay: the path and version of a file that has the content that was logged."""

        def holds(file: BinaryIO, version: object) -> bool:
            if self._digests.get(version) != digest and file.seek(0, os.SEEK_END) == size:
                total = hashlib.sha256()
                file.seek(0)
                while not stopped() and (block := file.read(_BLOCK)):
                    total.update(block)
                if total.hexdigest() == digest:
                    self._digests[version] = digest
            return self._digests.get(version) == digest

        self.has_lent = True
        for path in paths:
            with suppress(OSError), _open_regular(path) as file:
                if holds(file, version := _version(file.fileno())):
                    return path, version
            if self.open_stored is not None:
                with suppress(OSError), self.open_stored(path) as file:
                    if holds(file, (path, file.seek(0, os.SEEK_END))):
                        return path, _STORED
        return None

    def open(self, request: FileRequest) -> BinaryIO:
        """A new descriptor, for the worker. Raises OSError."""
        if isinstance(request.key, str):
            path, version = self.lent.get(request.key, ("", None))
            if version is _STORED:
                return self._open_copy(path, request.key)
            if _version((file := _open_regular(path)).fileno()) == version:
                return file
            file.close()
            raise OSError(errno.ESTALE, "the file has changed")
        with self._lock:
            if request.key not in self.scratch:
                self._make(request.key)
            self._dropped.discard(request.key)
            return self._reopen(request.key, request.mode)

    def read(self, key: int, size: int) -> bytes:
        """The start of a scratch file, or nothing if there is none."""
        with self._lock:
            return os.pread(self.scratch[key].fileno(), size, 0) if key in self.scratch else b""

    def write(self, key: int, data: bytes) -> None:
        """Fill a scratch file, for the worker to open. Raises OSError."""
        with BufferedWriter(self.open(FileRequest(key, "r+"))) as file:
            file.truncate(0)
            file.write(data)

    def drop(self, key: int | str) -> None:
        with self._lock:
            self._dropped.update(each for each in self.scratch if each == key)

    def disk_bytes(self) -> int:
        """By their lengths, so that a hole which a mapping could fill counts already."""
        with self._lock:
            self._close_unused()
            return sum(os.fstat(each.fileno()).st_size for each in self.scratch.values())

    def blocks(self, key: int, start: int, size: int, digest: str) -> Iterator[bytes]:
        """Part of a scratch file. The worker can still write to it, so it is checked as it is read."""
        total = hashlib.sha256()
        with self._lock:
            file = self._reopen(key, "r")
        with file:
            file.seek(start)
            while size and (block := file.read(min(size, _BLOCK))):
                total.update(block)
                size -= len(block)
                yield block
        if size or total.hexdigest() != digest:
            raise CapabilityError("The file was still being changed, so it was not written. Close it first.")

    def close(self) -> None:
        with self._lock:
            self._dropped.clear()
            self._digests.clear()
            while self.scratch:
                self.scratch.popitem()[1].close()

    def forked(self) -> None:
        self._lock = threading.Lock()
        self.close()

    def _open_copy(self, path: str, digest: str) -> BinaryIO:
        """Copies count as scratch files do. Only the last one stays while the worker has no use for it."""
        assert self.open_stored is not None
        with self._lock:
            if digest not in self.scratch:
                self._dropped.update(key for key in self.scratch if isinstance(key, str))
                self._make(digest)
                total = hashlib.sha256()
                with suppress(OSError, AuditError), self.open_stored(path) as file:
                    while block := file.read(_BLOCK):
                        total.update(block[: self.scratch[digest].write(block)])
                if total.hexdigest() != digest:
                    self.scratch.pop(digest).close()
                    raise OSError(errno.ESTALE, "the file has changed, or could not be copied")
            return self._reopen(digest, "r")

    def _make(self, key: int | str) -> None:
        import tempfile

        forks.watch(self)
        # Each costs the host a descriptor, which one session must not use up, nor all of them together.
        most = os.sysconf("SC_OPEN_MAX")
        self._close_unused()
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if len(self.scratch) >= min(most // 4, 1024) or file.fileno() > most * 3 // 4:
            file.close()
            raise OSError(errno.ENFILE, "too many files")
        self.scratch[key] = file

    def _reopen(self, key: int | str, mode: str) -> BinaryIO:
        import fcntl

        file = FileIO(f"/proc/self/fd/{self.scratch[key].fileno()}", mode)
        fcntl.flock(file, fcntl.LOCK_SH)  # It lasts until the last copy and mapping of this descriptor go.
        return file

    def _close_unused(self) -> None:
        """A dropped file counts for as long as the worker can use it."""
        import fcntl

        self._dropped.update(key for key in self.scratch if isinstance(key, str) and key not in self.lent)
        for key in [*self._dropped]:
            with suppress(BlockingIOError):
                fcntl.flock(self.scratch[key], fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.scratch.pop(key).close()
                self._dropped.remove(key)


def _version(descriptor: int) -> tuple[int, ...]:
    found = os.fstat(descriptor)
    return found.st_size, found.st_dev, found.st_ino, found.st_mtime_ns, found.st_ctime_ns


def _open_regular(path: str) -> BinaryIO:
    """Look first, since merely opening a device can act on it."""
    handle = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(errno.ESTALE, "not a regular file")
        return open(f"/proc/self/fd/{handle}", "rb", 0)
    finally:
        os.close(handle)
