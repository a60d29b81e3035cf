"""A file's bytes. They stay in memory until they are large or native code needs a descriptor for them."""

import hashlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from coderuntime.core.wire.frames import LARGE_FILE
from coderuntime.worker.scratch import scratch

UNCHANGED = sys.maxsize
_BLOCK = 1 << 20
Version = tuple[int, str]
"""A size and a SHA-256."""


class Content:
    def __init__(self, data: bytes = b"") -> None:
        self._memory = io.BytesIO(data)
        self.key: int | None = None
        """Of its scratch file, while it has one."""
        self.descriptor = -1
        self.writers = 0
        """The descriptors for writing that others hold."""
        self.changed_from = UNCHANGED
        """Nothing before this offset has changed since its owner last set this."""
        self._may_be_mapped = False

    @property
    def size(self) -> int:
        return self._memory.seek(0, io.SEEK_END) if self.key is None else os.fstat(self.descriptor).st_size

    def read(self, at: int = 0, most: int = -1) -> bytes:
        if self.key is None:
            self._memory.seek(at)
            return self._memory.read(most)
        if 0 <= most <= _BLOCK:
            return os.pread(self.descriptor, most, at)
        return b"".join(self.blocks(at, self.size if most < 0 else at + most))

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        while start < end and (block := self.read(start, min(_BLOCK, end - start))):
            start += len(block)
            yield block

    def sha256(self, start: int, end: int) -> Any:
        total = hashlib.sha256()
        for block in self.blocks(start, end):
            total.update(block)
        return total

    def version(self) -> Version:
        return (size := self.size), self.sha256(0, size).hexdigest()

    def write(self, at: int, data: bytes | memoryview) -> None:
        self._prepare(at, at + len(data))
        if self.key is None:
            self._memory.seek(at)
            self._memory.write(data)
            return
        while data:
            written = os.pwrite(self.descriptor, data, at)
            data, at = memoryview(data)[written:], at + written

    def truncate(self, size: int) -> None:
        self._prepare(min(size, self.size), size)
        if self.key is not None:
            os.ftruncate(self.descriptor, size)
        elif size > self.size:
            self.write(size - 1, b"\0")
        else:
            self._memory.truncate(size)

    def to_disk(self) -> int:
        """Gives the key of its scratch file."""
        if self.key is None:
            data, (key, self.descriptor) = self.read(), scratch.new()
            with io.BufferedWriter(io.FileIO(self.descriptor, "w", closefd=False)) as file:
                file.write(data)
            self.key, self._memory = key, io.BytesIO()
        return self.key

    def open_to_read(self) -> int:
        """A descriptor. Unless the bytes are on disk already, it is for a copy that goes with it."""
        return scratch.open(self.key, "r") if self.key is not None else Content(self.read())._give_away()

    def open_to_write(self, *, append: bool = False, may_map: bool = False) -> int:
        self._may_be_mapped |= may_map
        descriptor = scratch.open(self.to_disk(), "a+" if append else "r+")
        try:
            return scratch.watch(descriptor, self)
        finally:
            os.close(descriptor)

    def opened(self) -> None:
        self.writers += 1

    def closed(self) -> None:
        self.writers, self.changed_from = self.writers - 1, 0
        self.rest()

    def rest(self) -> None:
        """Go back to memory if it is small. Each scratch file costs the host a descriptor."""
        if self.key is not None and not (self.writers or self._may_be_mapped) and self.size < LARGE_FILE:
            self._memory = io.BytesIO(self.read())
            self._drop()

    def _prepare(self, start: int, end: int) -> None:
        self.changed_from = min(self.changed_from, start)
        if end >= LARGE_FILE and scratch.inline:
            scratch.require_room(end)
            self.to_disk()

    def _give_away(self) -> int:
        self.to_disk()
        os.lseek(self.descriptor, 0, io.SEEK_SET)
        return os.dup(self.descriptor)

    def _drop(self) -> None:
        if self.key is not None:
            scratch.dropped.append(self.key)
            self.key = None
            os.close(self.descriptor)

    __del__ = _drop


class Lent(NamedTuple):
    """A large file of the workspace, which this run may open."""

    size: int
    sha256: str

    def version(self) -> Version:
        return self.size, self.sha256

    def open_to_read(self) -> int:
        return scratch.open(self.sha256, "r")

    def copy(self) -> Content:
        scratch.require_room(self.size)
        with io.FileIO(self.open_to_read()) as file:
            return _filled(file.read(min(_BLOCK, self.size - at)) for at in range(0, self.size, _BLOCK))


def copy_of(found: Content | Lent) -> Content:
    return found.copy() if isinstance(found, Lent) else _filled(found.blocks(0, found.size))


def _filled(blocks: Iterator[bytes]) -> Content:
    content = Content()
    for block in blocks:
        content.write(content.size, block)
    return content
