"""The files that a task wrote, and their content as it left them.

A request names a file, but the name only selects a digest in the task's log. Bytes are given out only if
they have that digest, and only if the task supplied them or was allowed to read them.
"""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coderuntime.capabilities.fs.changes import WITHHELD
from coderuntime.core.journal.calls import CallJoiner
from coderuntime.core.journal.reader import Record, with_children
from coderuntime.core.journal.store import StoredLog
from coderuntime.service import task_log

MOST_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class _Step:
    """A call that gave some file a certain content. Its arguments are loaded only when needed."""

    start: Record
    before: str | None


class TaskFiles:
    def __init__(self, log: StoredLog, start: int, end: int | None) -> None:
        self.digests: dict[str, str] = {}
        """By path, for the files that the task left in place."""
        self._steps: dict[str, list[_Step]] = {}
        self._readable: set[str] = set()
        self._read(task_log.records(log, start, end))

    def content(self, path: str, root: Path | None) -> bytes | None:
        digest = self.digests[path]
        data = self._from_log(digest)
        if data is None and root is not None and digest in self._readable:
            data = _from_disk(root / path, digest)
        return data

    def _read(self, records: Iterator[Record]) -> None:
        calls = CallJoiner()
        for record in with_children(records, lambda log: task_log.records(log) if log.size() else iter(())):
            if (call := calls.take(record)) and record is call.end:
                files = record.value("details", {}).get("files")
                for file in files if isinstance(files, list) else ():
                    if isinstance(file, dict) and isinstance(file.get("path"), str):
                        self._take(file, _Step(call.intent, file.get("before")))

    def _take(self, file: dict[str, Any], step: _Step) -> None:
        if not isinstance(after := file.get("after"), str):
            self.digests.pop(file["path"], None)
            return
        self.digests[file["path"]] = after
        self._steps.setdefault(after, []).append(step)
        # Appending to a file that the policy keeps from the task must not be a way to see it.
        if (diff := file.get("diff")) and WITHHELD not in diff:
            self._readable.add(after)

    def _from_log(self, digest: str) -> bytes | None:
        """Do the task's writes again, in memory, from the last that replaced the whole file."""
        chain: dict[str, _Step] = {}
        data, wanted = None, digest
        while data is None:
            if wanted in chain or wanted not in self._steps:
                return None
            data = next((d for s in self._steps[wanted] if (d := _redo(s, b"", wanted)) is not None), None)
            if data is None:
                step = chain[wanted] = self._steps[wanted][0]
                wanted = step.before or ""
        for wanted, step in reversed(chain.items()):
            if (data := _redo(step, data, wanted)) is None:
                return None
        return data


def _redo(step: _Step, old: bytes, digest: str) -> bytes | None:
    args = step.start.value("args", {})

    def given(name: str) -> bytes:
        value = args.get(name)
        return (
            value.encode(errors="replace")
            if isinstance(value, str)
            else value
            if type(value) is bytes
            else b""
        )

    data = old.replace(given("old"), given("new"), 1) if "old" in args else old + given("content")
    return data if len(data) <= MOST_BYTES and hashlib.sha256(data).hexdigest() == digest else None


def _from_disk(path: Path, digest: str) -> bytes | None:
    try:
        if not path.is_file():  # Merely opening a pipe or a device can act on it.
            return None
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            data = file.read(MOST_BYTES)
    except (OSError, ValueError):
        return None
    return data if hashlib.sha256(data).hexdigest() == digest else None
