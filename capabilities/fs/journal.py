"""Where one session's staged changes are kept: a line per change, and a file per content."""

import io
import json
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

from coderuntime import CapabilityError
from coderuntime.capabilities.fs.paths import split

FOLDER = "folder"


class Entry(NamedTuple):
    """`before` and `after` are a file's SHA-256, FOLDER, or None where there is nothing."""

    before: str | None
    after: str | None
    readable: bool = True  # Whether a diff may show what was there before.
    blob: str = ""
    size: int = 0
    modified: float = 0
    mode: int | None = None


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def save(path: Path, data: bytes, *, at: int = 0) -> None:
    """Write a private file from offset `at`, dropping whatever lay beyond, and sync it."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as stream:
        stream.truncate(at)
        stream.seek(at)
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


class Journal:
    """Kept in `folder`, or only in memory when not `durable`."""

    def __init__(self, folder: Path, *, durable: bool) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        self.children: dict[str, set[str]] = {}
        self.path = folder / "staged.jsonl"
        self._memory: dict[str, bytes] | None = None if durable else {}
        self._length = 0
        self._seen: tuple[int, ...] | None = None

    def refresh(self) -> None:
        """Catch up with the folder, which another process may have used while the session was paused."""
        if self._memory is not None or (version := self._version()) == self._seen:
            return
        self._forget()
        # What follows the last newline was torn by a crash, so its call never returned.
        for number, line in enumerate(self.path.read_bytes().split(b"\n")[:-1] if version else (), 1):
            try:
                self._take({name: Entry(*fields) for name, fields in json.loads(line).items()})
            except (ValueError, TypeError, AttributeError):
                raise CapabilityError(
                    f"The staged changes are damaged at line {number} of {self.path.name}. Discard them."
                ) from None
            self._length += len(line) + 1
        self._seen = version

    def keep(self, data: bytes) -> str:
        blob = os.urandom(8).hex()
        if self._memory is None:
            self.make_folder()
            save(self.folder / f"{blob}.blob", data)
        else:
            self._memory[blob] = data
        return blob

    def open(self, blob: str) -> BinaryIO:
        if self._memory is None:
            return (self.folder / f"{blob}.blob").open("rb")
        return io.BytesIO(self._memory[blob])

    def record(self, changed: dict[str, Entry]) -> None:
        """Take several entries at once: after a crash there are all or none."""
        if self._memory is None:
            line = json.dumps(changed).encode() + b"\n"
            self.make_folder()
            save(self.path, line, at=self._length)
            sync(self.folder)
            self._length += len(line)
            self._seen = self._version()
        unused = {self.entries[name].blob for name in changed if name in self.entries}
        self._take(changed)
        for blob in unused - {entry.blob for entry in changed.values()} - {""}:
            if self._memory is None:
                (self.folder / f"{blob}.blob").unlink(missing_ok=True)
            else:
                del self._memory[blob]

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)
        self._forget()
        if self._memory is not None:
            self._memory.clear()
        for blob in self.folder.glob("*.blob"):
            blob.unlink(missing_ok=True)

    def make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)

    def _take(self, changed: dict[str, Entry]) -> None:
        for name, entry in changed.items():
            folder, leaf = split(name)
            if entry.before == entry.after:
                self.entries.pop(name, None)
                self.children.get(folder, set()).discard(leaf)
            else:
                self.entries[name] = entry
                self.children.setdefault(folder, set()).add(leaf)

    def _forget(self) -> None:
        self.entries, self.children, self._length, self._seen = {}, {}, 0, None

    def _version(self) -> tuple[int, ...]:
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return ()
        return found.st_ino, found.st_size, found.st_mtime_ns
