"""The files that a task wrote, and their content as it left them.

A request names a file, but the name only selects a digest in the task's log. Bytes are given out only if
they have that digest, and only if the task supplied them or was allowed to read them.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from coderuntime import AuditError, CapabilityError
from coderuntime.capabilities.fs import content as contents
from coderuntime.capabilities.fs.changes import WITHHELD
from coderuntime.capabilities.fs.journal import Journal
from coderuntime.capabilities.fs.streams import read_blocks
from coderuntime.core.errors import StoreUnavailable
from coderuntime.core.journal.calls import CallJoiner
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.storage import SessionStorage
from coderuntime.core.journal.store import StoredLog
from coderuntime.service import task_log
from coderuntime.service.refusals import Refusal

_MOST_REBUILT = 64 << 20


class WrittenFile(NamedTuple):
    sha256: str
    staged: bool


class FileContent(NamedTuple):
    size: int
    blocks: Callable[[], Iterator[bytes]]
    """Each is checked before it is given, since another program may change the file at any time."""

    def head(self, most: int) -> bytes:
        data = bytearray()
        for block in self.blocks():
            data += block
            if len(data) >= most:
                break
        return bytes(data[:most])


@dataclass(frozen=True, slots=True)
class _Step:
    """A write or an edit that gave some file a certain content. Its arguments are loaded only when needed."""

    start: Record
    before: str | None

    def args(self) -> dict[str, Any]:
        try:
            return dict(self.start.value("args", {}))
        except StoreUnavailable:
            raise
        except AuditError:  # They were erased.
            return {}

    def is_whole(self) -> bool:
        return self.before is None or ("content" in (args := self.args()) and not args.get("append"))


class TaskFiles:
    """`root` is the folder of caps.fs. A task that has not begun has no `start`."""

    def __init__(self, log: StoredLog, start: int | None, end: int | None, root: Path | None) -> None:
        self.written: dict[str, WrittenFile] = {}
        """By path, the files that the task left in place."""
        self._log, self._end, self._root = log, end, root
        self._steps: dict[str, list[_Step]] = {}
        self._readable: set[str] = set()
        if start is not None:
            self._read(task_log.records(log, start, end))

    def content(self, path: str) -> FileContent:
        if (file := self.written.get(path)) is None:
            raise Refusal(404, "The task wrote no file of that name.")
        steps, whole = self._history(file.sha256)
        if not whole:
            self._require_readable({file.sha256, *(each.before for each in steps)})
        for open_file, size in self._places(path, file):
            if found := _verified(open_file, size, file.sha256):
                return found
        if whole and (data := _rebuilt(steps, file.sha256)) is not None:
            return FileContent(len(data), lambda: iter([data]))
        fate = "was discarded or has changed" if file.staged else "has changed or gone"
        where = "" if self._root and self._root.is_dir() else " This server does not see the workspace."
        raise Refusal(409, f"The file {fate} since the task wrote it, and the log has no full copy.{where}")

    def _read(self, records: Iterator[Record]) -> None:
        calls = CallJoiner()
        for record in task_log.with_descendants(records):
            if (call := calls.take(record)) and record is call.end:
                files = record.value("details", {}).get("files")
                for file in files if isinstance(files, list) else ():
                    if isinstance(file, dict) and isinstance(file.get("path"), str):
                        self._take(file, call.name, call.intent)

    def _take(self, file: dict[str, Any], action: str, start: Record) -> None:
        if not isinstance(after := file.get("after"), str):
            self.written.pop(file["path"], None)
            return
        self.written[file["path"]] = WrittenFile(after, file.get("staged") is True)
        if action in ("fs.write", "fs.edit"):
            self._steps.setdefault(after, []).append(_Step(start, file.get("before")))
        if (diff := file.get("diff")) and WITHHELD not in diff:
            self._readable.add(after)

    def _history(self, digest: str) -> tuple[list[_Step], bool]:
        """The steps that made this content, oldest first, and whether the first supplied a whole file."""
        chain: dict[str, _Step] = {}
        while digest in self._steps and digest not in chain:
            whole = next((each for each in self._steps[digest] if each.is_whole()), None)
            chain[digest] = step = whole or self._steps[digest][0]
            if whole:
                return [*reversed(chain.values())], True
            digest = step.before or ""
        return [*reversed(chain.values())], False

    def _require_readable(self, versions: set[str | None]) -> None:
        """Appending to a file that is kept from the task must not be a way to see it."""
        older = "Part of the file is older than the task"
        if versions.isdisjoint(self._readable):
            raise Refusal(409, f"{older}, and its log does not show that the task was allowed to read that.")
        if self._had_hooks:
            raise Refusal(409, f"{older}, and the server's hooks might have kept that from it.")

    @cached_property
    def _had_hooks(self) -> bool:
        return any(each.items("hooks", str) for each in task_log.records(self._log, 0, self._end))

    def _places(self, path: str, file: WrittenFile) -> Iterator[tuple[Callable[[], BinaryIO], int | None]]:
        """Where the content may be, each with its size if more can follow it there."""
        if file.staged:
            storage = SessionStorage("fs", self._log.state_files, next(task_log.records(self._log)).cipher())
            journal = Journal(storage, durable=True)
            with suppress(CapabilityError):
                journal.refresh()
            for name, entry in journal.entries.items():
                if entry.after == file.sha256 and not journal.is_lost(entry):
                    yield partial(journal.peek, name), entry.size
        if self._root is not None:
            yield partial(_open_regular, self._root / path), None


def _open_regular(path: Path) -> BinaryIO:
    if not path.is_file():  # Merely opening a pipe or a device can act on it.
        raise FileNotFoundError
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")


def _verified(open_file: Callable[[], BinaryIO], size: int | None, sha256: str) -> FileContent | None:
    total, length, marks = hashlib.sha256(), 0, list[tuple[int, bytes]]()
    with suppress(OSError, ValueError), open_file() as file:
        for block in read_blocks(file):
            block = block if size is None else block[: size - length]
            total.update(block)
            length += len(block)
            marks.append((len(block), total.digest()))
        if total.hexdigest() == sha256:
            return FileContent(length, partial(_read_again, open_file, marks))
    return None


def _read_again(open_file: Callable[[], BinaryIO], marks: list[tuple[int, bytes]]) -> Iterator[bytes]:
    total, changed = hashlib.sha256(), Refusal(409, "The file changed while it was being read.")
    try:
        with open_file() as file:
            for length, digest in marks:
                total.update(block := file.read(length))
                if total.digest() != digest:
                    raise changed
                yield block
    except OSError:
        raise changed from None


def _rebuilt(steps: list[_Step], sha256: str) -> bytes | None:
    """Do the task's writes again, in memory."""
    data = bytearray()
    try:
        for step in steps:
            args = step.args()
            new, encoding = args.get("content"), args.get("encoding")
            if "old" in args:
                data[:] = contents.edited(bytes(data), args["old"], args["new"], "", encoding)
            elif isinstance(new, str):
                data += contents.continuation(bytes(data[:4096]), True, new, "", encoding)
            elif isinstance(new, bytes):
                data += new
            if len(data) > _MOST_REBUILT:
                return None
    except ValueError:  # A redacted argument no longer matches.
        return None
    return bytes(data) if hashlib.sha256(data).hexdigest() == sha256 else None
