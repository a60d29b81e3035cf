"""Where a routed path leads: to `caps.fs`, or to files that exist only in the worker's memory."""

import errno
import os
import posixpath
from typing import Any, NamedTuple

from coderuntime.core.errors import PermissionDenied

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


def os_error(number: int, path: object) -> OSError:
    """The error as the kernel would give it: pathlib and shutil look at `errno`."""
    return OSError(number, os.strerror(number), path)


class Workspace:
    """The session's files. Each method is one `caps.fs` call, permitted and logged like any other."""

    def __init__(self, caps: Any) -> None:
        self._caps = caps

    def require(self, path: str) -> None:
        if not self._caps.__offers__("fs"):
            raise PermissionDenied(
                f"can't reach {path}: this session has no files (no caps.fs). Keep data in variables, "
                "io.StringIO or io.BytesIO. help(caps) lists what the session offers."
            )

    def read(self, path: str) -> bytes:
        return bytes(self._call("read_bytes", path))

    def write(self, path: str, data: bytes, *, append: bool = False, exclusive: bool = False) -> None:
        if append:  # As bytes: caps.fs would put text into the encoding that the file already has.
            self._call("write", path, data, append=True)
            return
        content: str | bytes
        try:
            content = data.decode()  # Approvers, rules and reviewers can read text.
        except UnicodeDecodeError:
            content = data
        self._call("write", path, content, exclusive=exclusive)

    def stat(self, path: str) -> Facts:
        if path == ".":
            self.require(path)
            return Facts(True)
        found = self._call("stat", path)
        return Facts(found["type"] == "dir", found["size"], found["modified"])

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

    def _call(self, action: str, path: str, *args: Any, **options: Any) -> Any:
        self.require(path)
        try:
            return getattr(self._caps.fs, action)(path, *args, **options)
        except OSError as error:
            if type(error) not in _ERRNOS:
                raise
            raise os_error(_ERRNOS[type(error)], path) from None


class MemoryFiles:
    """Files that nothing outside the worker sees, by absolute path. They count against its memory."""

    def __init__(self, *folders: str) -> None:
        self._entries: dict[str, bytes | None] = dict.fromkeys(("/", *folders))

    def __contains__(self, path: str) -> bool:
        return path in self._entries

    def read(self, path: str) -> bytes:
        if (data := self._entry(path)) is None:
            raise os_error(errno.EISDIR, path)
        return data

    def write(self, path: str, data: bytes, *, append: bool = False, exclusive: bool = False) -> None:
        if exclusive and path in self:
            raise os_error(errno.EEXIST, path)
        old = self.read(path) if path in self else b""
        self.mkdir(posixpath.dirname(path))
        self._entries[path] = old + data if append else data

    def stat(self, path: str) -> Facts:
        data = self._entry(path)
        return Facts(data is None, len(data or b""))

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
        del self._entries[path]

    def move(self, source: str, target: str) -> None:
        self._entry(source)
        self.mkdir(posixpath.dirname(target))
        for path in [each for each in self._entries if f"{each}/".startswith(f"{source}/")]:
            self._entries[target + path[len(source) :]] = self._entries.pop(path)

    def _entry(self, path: str) -> bytes | None:
        if path not in self:
            raise os_error(errno.ENOENT, path)
        return self._entries[path]


Store = Workspace | MemoryFiles
