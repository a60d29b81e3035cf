"""Where one session's staged changes are kept: a line per change, and a file per content."""

import errno
import io
import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import BinaryIO, NamedTuple

from coderuntime import CapabilityError, Storage
from coderuntime.capabilities.fs.attributes import Attributes, Times
from coderuntime.capabilities.fs.disk import LostContent
from coderuntime.capabilities.fs.paths import split

FOLDER = "folder"
_LINES = "staged.jsonl"
_IN_MEMORY = "memory-"  # How the name of content that is not on the disk starts.
_MOST_IN_MEMORY = 256 << 20


class StagedEntry(NamedTuple):
    """`before` and `after` are a file's SHA-256, FOLDER, or None where there is nothing."""

    before: str | None
    after: str | None
    readable: bool = True  # Whether a diff may show what was there before.
    blob: str = ""
    size: int = 0
    modified: float = 0
    mode: int | None = None
    new_mode: int | None = None  # These two are what chmod and utime asked for.
    times: Times | None = None

    @property
    def attributes(self) -> Attributes:
        return Attributes(self.new_mode, self.times and (self.times[0], self.times[1]))  # JSON gives a list.


class NoRoom(Exception):
    """The staged files would pass `most_bytes`."""


def loss(names: list[str]) -> str:
    return (
        f"The staged content of {', '.join(names)} held a secret, so it was kept only in memory, and was "
        "lost when the session closed. Write it again, or discard the staged changes."
    )


class Journal:
    """Kept in `storage`, or only in memory when not `durable`. Content with a secret is never in clear."""

    def __init__(self, storage: Storage, *, durable: bool, most_bytes: int = 1 << 30) -> None:
        self.lock = threading.RLock()
        self.storage = storage
        self.ready = False
        """Whether it has been read, and no commit is half done."""
        self.entries: dict[str, StagedEntry] = {}
        self.attributes: dict[str, StagedEntry] = {}
        """The names that get a new mode or times. Those whose content stays are not among the `entries`."""
        self.children: dict[str, set[str]] = {}
        self._durable, self._most_bytes = durable, most_bytes
        self._memory: dict[str, bytearray] = {}
        self._unrecorded: dict[str, int] = {}
        self._bytes = 0
        self._length = 0

    def refresh(self) -> None:
        """Catch up with the store, which another process may have used while the session was paused."""
        if not self._durable:
            return
        try:
            with self.storage.open(_LINES) as file:
                lines = file.read().split(b"\n")
        except FileNotFoundError:
            lines = []
        except OSError as error:
            raise CapabilityError(f"The staged changes can't be read: {error.strerror}.") from None
        self._forget()
        # What follows the last newline was torn by a crash, so its call never returned.
        for number, line in enumerate(lines[:-1], 1):
            try:
                self._take({name: StagedEntry(*fields) for name, fields in json.loads(line).items()})
            except (ValueError, TypeError, AttributeError):
                raise CapabilityError(
                    f"The staged changes are damaged at line {number} of {_LINES}. Discard them."
                ) from None
            self._length += len(line) + 1

    def in_memory(self, entry: StagedEntry) -> bool:
        return entry.blob in self._memory

    def is_lost(self, entry: StagedEntry) -> bool:
        return entry.blob.startswith(_IN_MEMORY) and not self.in_memory(entry)

    def lost(self) -> list[str]:
        """The files whose content went with the memory of an earlier session."""
        return sorted(name for name, entry in self.entries.items() if self.is_lost(entry))

    def keep(self, size: int, blocks: Iterable[bytes], *, replacing: str, secret: bool) -> str:
        """Store content for an entry that is about to be recorded."""
        in_memory = secret or not self._durable
        self._require_room(size - self._size(replacing), in_memory=in_memory)
        blob = _IN_MEMORY * in_memory + os.urandom(8).hex()
        self._unrecorded[blob] = size
        try:
            if in_memory:
                self._memory[blob] = bytearray()
            self._add(blob, 0, blocks)
        except BaseException:
            del self._unrecorded[blob]
            self._drop(blob)
            raise
        return blob

    def extend(self, entry: StagedEntry, size: int, blocks: Iterable[bytes]) -> None:
        """Add to an entry's content. Until the new size is recorded, the addition does not count."""
        self._require_room(size, in_memory=self.in_memory(entry))
        self._add(entry.blob, entry.size, blocks)

    def open(self, name: str) -> BinaryIO:
        """Only for the holder of the lease, since it may mend the file."""
        entry, file = self.entries[name], self.peek(name)
        if (size := file.seek(0, os.SEEK_END)) == entry.size:
            file.seek(0)
            return file
        file.close()
        if size < entry.size:
            raise OSError(f"The staged copy of {name} is damaged. Discard the staged changes.")
        self._add(entry.blob, entry.size, [])  # An append was cut short.
        return self.peek(name)

    def peek(self, name: str) -> BinaryIO:
        """The content as it is stored, which may go on past the entry's size."""
        entry = self.entries[name]
        if self.is_lost(entry):
            raise LostContent(loss([name]))
        if self.in_memory(entry):
            return io.BytesIO(memoryview(self._memory[entry.blob])[: entry.size])
        return self.storage.open(f"{entry.blob}.blob")

    def read(self, name: str) -> bytes:
        """Exactly what a commit would write. It changes nothing, as another process may be appending."""
        entry = self.entries[name]
        with self.peek(name) as file:
            data = file.read(entry.size)
        if sha256(data).hexdigest() != entry.after:
            raise OSError(errno.EBADMSG, "its staged copy is damaged")
        return data

    def record(self, changed: dict[str, StagedEntry]) -> None:
        """Take several entries at once: after a crash there are all or none."""
        if self._durable:
            line = json.dumps(changed).encode() + b"\n"
            try:
                self.storage.write(_LINES, [line], at=self._length)
            except BaseException:
                with suppress(Exception):  # The line may be there, although its content is about to go.
                    self.storage.write(_LINES, [], at=self._length)
                raise
            self._length += len(line)
        unused = {self.entries[name].blob for name in changed if name in self.entries}
        self._take(changed)
        self._unrecorded.clear()
        for blob in unused - {self.entries[name].blob for name in changed if name in self.entries} - {""}:
            self._drop(blob)

    def drop_unrecorded(self) -> None:
        while self._unrecorded:
            self._drop(self._unrecorded.popitem()[0])

    def clear(self) -> None:
        self.storage.remove(_LINES)
        self._forget()
        self._memory.clear()
        for name in self.storage.names():
            if name.endswith(".blob"):
                self.storage.remove(name)

    def _add(self, blob: str, at: int, blocks: Iterable[bytes]) -> None:
        if blob not in self._memory:
            return self.storage.write(f"{blob}.blob", blocks, at=at)
        del self._memory[blob][at:]
        for block in blocks:
            self._memory[blob] += block

    def _take(self, changed: dict[str, StagedEntry]) -> None:
        for name, entry in changed.items():
            folder, leaf = split(name)
            self._bytes -= self._size(name)
            self.attributes.pop(name, None)
            if entry.attributes != Attributes():
                self.attributes[name] = entry
            if entry.before == entry.after:
                self.entries.pop(name, None)
                self.children.get(folder, set()).discard(leaf)
            else:
                self.entries[name] = entry
                self._bytes += entry.size
                self.children.setdefault(folder, set()).add(leaf)

    def _size(self, name: str) -> int:
        return self.entries[name].size if name in self.entries else 0

    def _require_room(self, more: int, *, in_memory: bool) -> None:
        if self._bytes + sum(self._unrecorded.values()) + more > self._most_bytes:
            raise NoRoom(f"staged files would pass the limit disk_mb ({self._most_bytes >> 20:,})")
        if in_memory and sum(map(len, self._memory.values())) + more > _MOST_IN_MEMORY:
            why = "it holds a secret" if self._durable else "the log stores digests only"
            raise OSError(
                f"This file must be staged in memory, as {why}, and such files would pass their limit of "
                f"{_MOST_IN_MEMORY:,} bytes. Write less, or delete some."
            )

    def _drop(self, blob: str) -> None:
        if self._memory.pop(blob, None) is None:
            self.storage.remove(f"{blob}.blob")

    def _forget(self) -> None:
        self.entries, self.attributes, self.children, self._length, self._bytes = {}, {}, {}, 0, 0
