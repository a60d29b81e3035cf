"""A session's small values in one file, a line each: the digest, a space, and the value in base64.

With a file each, a call with effects would wait for a sync of every value logged since the last such call.
"""

import errno
import os
from binascii import a2b_base64, b2a_base64
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

NAME = "values"
_DIGEST = 64
_ERASED = b"-"
_LONGEST_LINE = 1 << 16


def find(file: BinaryIO, digest: str) -> bytes:
    """Raises FileNotFoundError, as a value with a file of its own would."""
    if (place := _locate(file, digest)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    try:
        return a2b_base64(place[1], strict_mode=True)
    except ValueError:
        return b""  # It was altered, and its digest will show that.


def names(file: BinaryIO) -> list[str]:
    return [line[:_DIGEST].decode("latin-1") for line in file if _holds_value(line)]


def erase(file: BinaryIO, digest: str) -> int:
    """Overwrite a value where it is. Gives the bytes that it took."""
    if (place := _locate(file, digest)) is None:
        return 0
    file.seek(place[0])
    return file.write(_ERASED * len(place[1]))


class PackWriter:
    """Values wait in memory until `flush`, which comes before the lines that name them are written."""

    def __init__(self, path: Path) -> None:
        self.path, self.flushes = path, 0
        self.waiting = bytearray()
        self._end: int | None = None

    def add(self, digest: str, data: bytes) -> None:
        self.waiting += b"%b %b" % (digest.encode(), b2a_base64(data))

    def flush(self) -> None:
        """Safe to repeat after any failure, since it writes the same bytes to the same place."""
        if self._end is None:
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
        fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            if self._end is None:  # A crash may have torn the last line, which no record names.
                start = max(os.fstat(fd).st_size - _LONGEST_LINE, 0)
                self._end = start + os.pread(fd, _LONGEST_LINE, start).rfind(b"\n") + 1
                os.ftruncate(fd, self._end)
            written = 0
            while written < len(self.waiting):
                written += os.pwrite(fd, self.waiting[written:], self._end + written)
        finally:
            os.close(fd)
        self._end, self.waiting, self.flushes = self._end + written, bytearray(), self.flushes + 1


@dataclass(slots=True)
class _Index:
    places: dict[bytes, int] = field(default_factory=dict)
    end: int = 0


@lru_cache(maxsize=32)
def _index_of(path: str, inode: int, first_digest: bytes) -> _Index:
    """A pack only grows, so these tell it from any that takes its place."""
    return _Index()


def _locate(file: BinaryIO, digest: str) -> tuple[int, bytes] | None:
    """Where the value's base64 starts, and that."""
    name = digest.encode()
    index = _index_of(str(file.name), os.fstat(file.fileno()).st_ino, file.read(_DIGEST))
    if name not in index.places:
        at = file.seek(index.end)
        while (line := file.readline(_LONGEST_LINE)).endswith(b"\n") or len(line) == _LONGEST_LINE:
            index.places[line[:_DIGEST]] = at
            at += len(line)
        index.end = at
    at = file.seek(index.places.get(name, 0))
    line = file.readline(_LONGEST_LINE)
    found = line.startswith(name) and _holds_value(line)
    return (at + _DIGEST + 1, line[_DIGEST + 1 : -1]) if found else None


def _holds_value(line: bytes) -> bool:
    return line.endswith(b"\n") and not line.startswith(_ERASED, _DIGEST + 1)
