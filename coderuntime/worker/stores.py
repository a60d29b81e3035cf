"""Where a routed path leads: to `caps.fs`, or to files that only this worker has."""

import errno
import os
import posixpath
import time
from contextlib import suppress
from typing import Any, NamedTuple

from coderuntime.core.errors import PermissionDenied
from coderuntime.core.wire.frames import FileUse
from coderuntime.worker import attempts, levels
from coderuntime.worker.caps import Calls
from coderuntime.worker.contents import Content, Lent, Version
from coderuntime.worker.scratch import scratch

READS = frozenset({"fs.glob", "fs.list", "fs.read", "fs.read_bytes", "fs.search", "fs.stat"})
IN_MEMORY = "/in-memory"
"""A private folder at every level of the language."""
_ERRNOS: dict[type, int] = {
    FileExistsError: errno.EEXIST,
    FileNotFoundError: errno.ENOENT,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
}
_Y2K = 946_684_800.0
"""The time of whatever has none. zipfile refuses those before 1980."""


class Facts(NamedTuple):
    is_folder: bool
    size: int = 0
    modified: float = _Y2K
    mode: int | None = None


def os_error(number: int, path: object) -> OSError:
    """The error as the kernel would give it: pathlib and shutil look at `errno`."""
    return OSError(number, os.strerror(number), path)


class Workspace:
    """The session's files. Each method is one `caps.fs` call, permitted and logged like any other."""

    def __init__(self, calls: Calls, native: bool = False, line: int | None = None) -> None:
        self.calls, self._native, self._line = calls, native, line

    def for_native(self) -> "Workspace":
        """The same files, for calls that native code makes on behalf of the snippet's present line."""
        return Workspace(self.calls, True, attempts.current().line)

    @property
    def is_offered(self) -> bool:
        return "fs" in self.calls.offered()

    def require(self, path: str) -> None:
        if not self.is_offered:
            raise PermissionDenied(
                f"can't reach {path}: this session has no files (no caps.fs). Keep data in variables, "
                "io.StringIO or io.BytesIO. help(caps) lists what the session offers."
            )

    def read(self, path: str) -> Content | Lent:
        try:
            found = self._call("read_bytes", path)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return self.read_copy(path)
        return Lent(found["size"], found["sha256"]) if type(found) is dict else Content(bytes(found))

    def read_copy(self, path: str) -> Content:
        """For a file that changes too often to be lent, such as a busy log."""
        files = FileUse(self._native, self._native, borrows=False)
        return Content(bytes(self._call("read_bytes", path, files=files)))

    def write(
        self,
        path: str,
        content: Content,
        *,
        start: int | None = None,
        sent: Version | None = None,
        exclusive: bool = False,
    ) -> None:
        """With a `start`, append what follows it. `sent` is the size and SHA-256 of what is written."""
        options: dict[str, Any] = {"exclusive": exclusive} if start is None else {"append": True}
        if 0 < scratch.inline <= content.size - (start or 0):
            size, digest = sent or content.version()
            files = FileUse(self._native, scratch=content.to_disk(), start=start or 0)
            self._call("write", path, files=files, content={"size": size, "sha256": digest}, **options)
            return
        data: str | bytes = content.read(start or 0)
        # Approvers, rules and reviewers can read text. But caps.fs would convert text that is appended.
        if start is None and isinstance(data, bytes):
            with suppress(UnicodeDecodeError):
                data = data.decode()
        self._call("write", path, data, **options)

    def stat(self, path: str) -> Facts:
        if path == ".":
            self.require(path)
            return Facts(True)
        found = self._call("stat", path)
        mode = found.get("mode") if levels.has("modes") else None
        return Facts(found["type"] == "dir", found["size"], found["modified"], mode)

    def look(self, path: str) -> Facts | None:
        try:
            return self.stat(path)
        except FileNotFoundError:
            return None

    def names(self, path: str) -> list[str]:
        return [posixpath.basename(each) for each in self._call("list", path)]

    def folders(self, path: str) -> set[str]:
        literal = "".join(f"[{char}]" if char in "*?[{" else char for char in path)
        return {posixpath.basename(each) for each in self._call("glob", f"{literal}/*/".removeprefix("./"))}

    def mkdir(self, path: str) -> None:
        self._call("mkdir", path)

    def delete(self, path: str) -> None:
        self._call("delete", path)

    def move(self, source: str, target: str) -> None:
        self._call("move", source, target)

    def chmod(self, path: str, mode: int) -> None:
        self._call("chmod", path, mode)

    def utime(self, path: str, modified: float | None, accessed: float | None) -> None:
        self._call("utime", path, modified, accessed)

    def _call(self, action: str, path: str, *args: Any, files: FileUse | None = None, **options: Any) -> Any:
        self.require(path)
        reads = self._native and f"fs.{action}" in READS
        calls, files = self.calls, files or (FileUse(self._native, reads) if scratch.inline else None)
        try:
            return calls.ask(
                f"fs.{action}", self._line or calls.line(), calls.encode((path, *args), options), files
            )
        except OSError as error:
            if type(error) not in _ERRNOS:
                raise
            raise os_error(_ERRNOS[type(error)], path) from None


class PrivateFiles:
    """Files that nothing outside the worker sees, by absolute path."""

    def __init__(self, *folders: str) -> None:
        self._entries: dict[str, Content | None] = dict.fromkeys(("/", *folders))
        self._sizes: dict[Content, int] = {}
        self._written: dict[Content, float] = {}
        self._modes: dict[str, int] = {}
        self._folder_times: dict[str, float] = {}
        self.total = 0

    def for_native(self) -> "PrivateFiles":
        return self

    def __contains__(self, path: str) -> bool:
        return path in self._entries

    def read(self, path: str) -> Content:
        if (content := self._entry(path)) is None:
            raise os_error(errno.EISDIR, path)
        return content

    def open(self, path: str, *, create: bool, exclusive: bool = False, empty: bool = False) -> Content:
        """The content itself, which all who have the file open share."""
        if exclusive and path in self:
            raise os_error(errno.EEXIST, path)
        if create and path not in self:
            self.write(path, Content())
        if empty:
            self.read(path).truncate(0)
        return self.read(path)

    def write(self, path: str, content: Content) -> None:
        self.mkdir(posixpath.dirname(path))
        self._uncount(self.read(path) if path in self else None)
        self._entries[path], self._sizes[content] = content, 0

    def count(self, content: Content) -> None:
        """A file has been written."""
        if content not in self._sizes:  # It has been deleted, or is another store's.
            return
        scratch.require_room(self.total - self._sizes[content] + content.size)
        self._uncount(content)
        content.rest()
        if levels.has("tmp"):  # Reading the clock takes a place on the tape.
            self._written[content] = time.time()
        self.total += self._sizes.setdefault(content, content.size)

    def stat(self, path: str) -> Facts:
        content, mode = self._entry(path), self._modes.get(path)
        if content is None:
            return Facts(True, 0, self._folder_times.get(path, _Y2K), mode)
        return Facts(False, content.size, self._written.get(content, 0), mode)

    def chmod(self, path: str, mode: int) -> None:
        self._entry(path)
        self._modes[path] = mode & 0o777

    def utime(self, path: str, modified: float | None, accessed: float | None) -> None:
        modified = time.time() if modified is None else modified
        if (content := self._entry(path)) is None:
            self._folder_times[path] = modified
        else:
            self._written[content] = modified

    def names(self, path: str) -> list[str]:
        if self._entry(path) is not None:
            raise os_error(errno.ENOTDIR, path)
        return sorted(name for folder, name in map(posixpath.split, self._entries) if folder == path)

    def folders(self, path: str) -> set[str]:
        return {name for name in self.names(path) if self._entries[f"{path}/{name}"] is None}

    def mkdir(self, path: str) -> None:
        if path not in self:
            self.mkdir(posixpath.dirname(path))
        if self._entries.setdefault(path) is not None:
            raise os_error(errno.EEXIST, path)

    def delete(self, path: str) -> None:
        if self._entry(path) is None and self.names(path):
            raise os_error(errno.ENOTEMPTY, path)
        self._uncount(self._entries.pop(path))
        self._modes.pop(path, None)
        self._folder_times.pop(path, None)
        scratch.report_dropped()

    def move(self, source: str, target: str) -> None:
        self._entry(source)
        self.mkdir(posixpath.dirname(target))
        if source != target:
            self._uncount(self._entries.get(target))
            self._modes.pop(target, None)
        for path in [each for each in self._entries if f"{each}/".startswith(f"{source}/")]:
            tables: list[dict[str, Any]] = [self._entries, self._modes, self._folder_times]
            for table in (each for each in tables if path in each):
                table[target + path[len(source) :]] = table.pop(path)

    def _uncount(self, content: Content | None) -> None:
        if content is not None:
            self.total -= self._sizes.pop(content, 0)
            self._written.pop(content, None)

    def _entry(self, path: str) -> Content | None:
        if path not in self:
            raise os_error(errno.ENOENT, path)
        return self._entries[path]


Store = Workspace | PrivateFiles
