"""Uploads wait in the task store, in parts, until a task has written them into the workspace.

So any server can take one, and any other can run its task. An upload is a row from its first byte on, which
holds its room. It gets its `upload_id` once it is whole, and has no `expires_at` while a task has it.
"""

import hashlib
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from coderuntime.api.options import new_id
from coderuntime.core.errors import CapabilityError
from coderuntime.core.journal.store import SESSION_ID
from coderuntime.service.database import Database
from coderuntime.service.refusals import BadField, Refusal
from coderuntime.service.rows import OPEN, Columns, TaskRow, now
from coderuntime.text import visible

PART_BYTES, PART_SECONDS = 1 << 20, 120
DEFAULT_FOLDER, PATHS_VARIABLE = "uploads/{client}/{task}", "uploads"
_MOST_UNUSED, _NAME_BYTES = 1000, 255
_PARTS_AT_A_TIME = 8
# Marks that Windows and web pages put in names, and nobody sees or types. Overrides of direction are refused.
_MARKS = re.compile("[\xad\u061c\u200b\u200e\u200f\u202a-\u202c\u2060\u2066-\u2069\ufeff]")
_UNUSED = "client = ? AND upload_id IS NOT NULL AND expires_at > ?"
_SHOWN = ("upload_id", "name", "size", "sha256", "expires_at")


@dataclass(frozen=True, slots=True)
class UploadLimits:
    file_bytes: int = 100 << 20
    task_bytes: int = 500 << 20
    unused_bytes: int = 1000 << 20
    """Of one client. An upload counts until its task has written it."""
    task_files: int = 100
    seconds: float = 3600


class AttachedFile(NamedTuple):
    """As a task's row lists it."""

    id: str
    path: str
    size: int
    sha256: str


def attached(task: TaskRow) -> list[AttachedFile]:
    return [AttachedFile(*each) for each in json.loads(task.attached or "[]")]


def file_name(given: str) -> str:
    """In the form that a keyboard gives, whichever the user's system stores."""
    name = unicodedata.normalize("NFC", _MARKS.sub("", given))
    if name in ("", ".", "..") or "/" in name or "\\" in name:
        problem = "Give the file's own name, with no folder. The task's upload_folder says where it goes."
    elif visible(name, one_line=True) != name or "\ufffd" in name:
        problem = "The name has an invisible or control character, or is not UTF-8. Rename the file."
    elif len(name.encode()) > _NAME_BYTES:
        problem = f"The name has over {_NAME_BYTES} bytes. Shorten it."
    else:
        return name
    raise BadField(problem, "name", place="query")


class Uploads:
    def __init__(self, database: Database, columns: Columns, limits: UploadLimits | None = None) -> None:
        self.database, self.columns, self.limits = database, columns, limits or UploadLimits()

    def unused(self, client: str) -> list[dict[str, Any]]:
        found = self._rows(f"{_UNUSED} ORDER BY expires_at", client, now())
        return [{name: row[name] for name in _SHOWN} for row in found]

    def withdraw(self, client: str, upload_id: str) -> None:
        if not self.drop(f"id = ? AND {_UNUSED}", self._find(client, upload_id).get("id", ""), client, now()):
            raise Refusal(404, "There is no such upload. It has expired, or a task has it.")

    def for_task(self, task: TaskRow, upload_ids: Sequence[str], folder: str) -> str:
        """The `attached` of the task that names them. Call `hand_over` next, in the same transaction."""
        if len(upload_ids) > (most := self.limits.task_files):
            raise BadField(f"A task may have {most} files. Send the rest with another.", "uploads")
        folder = folder.replace("{client}", task.client or "client").replace("{task}", task.id)
        files: dict[str, AttachedFile] = {}
        for number, upload_id in enumerate(upload_ids):
            if not (row := self._find(task.client, upload_id)):
                raise _gone(number)
            if row["name"] in files:
                raise BadField(f"Two files are named {row['name']}. Rename one.", "uploads", str(number))
            path = posixpath.normpath(posixpath.join(folder, row["name"]))
            files[row["name"]] = AttachedFile(row["id"], path, row["size"], row["sha256"])
        if (size := sum(each.size for each in files.values())) > (most := self.limits.task_bytes):
            raise Refusal(413, f"The files have {size:,} bytes, over the limit of {most:,} for one task.")
        return json.dumps(list(files.values()))

    def hand_over(self, task: TaskRow) -> None:
        query = f"UPDATE upload_files SET task_id = ?, expires_at = NULL WHERE id = ? AND {_UNUSED}"
        for number, file in enumerate(attached(task)):
            if not self.database.execute(query, task.id, file.id, task.client, now()).changed:
                raise _gone(number)

    def blocks(self, id: str, size: int) -> Iterator[bytes]:
        query = "SELECT data FROM upload_parts WHERE file_id = ? AND start = ?"
        start = 0
        while start < size:
            if not (found := self.database.read(query, id, start)):
                raise CapabilityError("An uploaded file is no longer in the task store. Upload it again.")
            yield (block := self.columns.loaded_bytes(id, f"part at {start}", found[0]["data"]))
            start += len(block)

    def sweep(self) -> None:
        """Delete what has expired, and what a task ended without writing."""
        over = (
            "expires_at <= ? OR EXISTS "
            f"(SELECT 1 FROM tasks WHERE tasks.id = upload_files.task_id AND status NOT IN {OPEN})"
        )
        if self.database.read(f"SELECT 1 FROM upload_files WHERE {over} LIMIT 1", now()):
            self.drop(over, now())

    def drop(self, condition: str, *values: Any) -> bool:
        """First out of every task's reach, and then a little at a time, since a write holds up all others."""
        execute = self.database.execute
        query = f"UPDATE upload_files SET upload_id = NULL, size = 0, expires_at = '' WHERE {condition}"
        if not execute(query, *values).changed:
            return False
        for each in execute("SELECT id FROM upload_files WHERE expires_at = ''").rows:
            first = f"SELECT start FROM upload_parts WHERE file_id = ? LIMIT {_PARTS_AT_A_TIME}"
            query = f"DELETE FROM upload_parts WHERE file_id = ? AND start IN ({first})"
            while execute(query, each["id"], each["id"]).changed == _PARTS_AT_A_TIME:
                pass
            execute("DELETE FROM upload_files WHERE id = ?", each["id"])
        return True

    def _find(self, client: str, upload_id: str) -> dict[str, Any]:
        # A request's may be any text, even such as a database refuses.
        valid = SESSION_ID.fullmatch(upload_id)
        found = self._rows(f"upload_id = ? AND {_UNUSED}", upload_id, client, now()) if valid else []
        return found[0] if found else {}

    def _rows(self, condition: str, *values: Any) -> list[dict[str, Any]]:
        query = f"SELECT id, {', '.join(_SHOWN)} FROM upload_files WHERE {condition}"
        return [self.columns.loaded(each["id"], each) for each in self.database.execute(query, *values).rows]


class Arrival:
    """An upload on its way in. If its server dies, the row expires with the time for the next part."""

    def __init__(self, uploads: Uploads, client: str, name: str, announced: int) -> None:
        self._uploads, self._database, self._columns = uploads, uploads.database, uploads.columns
        self._client, self._name, self._id = client, file_name(name), new_id()
        self._total, self._size, self._room = hashlib.sha256(), 0, 0
        with self._database.transaction(self._lock):
            self._make_room(announced)
            self._database.execute(
                "INSERT INTO upload_files (id, client, size, expires_at, name) VALUES (?, ?, ?, ?, ?)",
                *(self._id, client, announced, now(2 * PART_SECONDS)),
                *self._columns.stored(self._id, {"name": self._name}),
            )

    def add(self, part: bytes) -> None:
        stored = self._columns.stored_bytes(self._id, f"part at {self._size}", part)
        grows = (size := self._size + len(part)) > self._room  # No length was announced.
        with self._database.transaction(*[self._lock] * grows):
            if grows:
                self._make_room(size)
            self._update(size=self._room, expires_at=now(2 * PART_SECONDS))
            query = "INSERT INTO upload_parts (file_id, start, data) VALUES (?, ?, ?)"
            self._database.execute(query, self._id, self._size, stored)
        self._total.update(part)
        self._size = size

    def finish(self, key: str | None) -> dict[str, Any]:
        """With the same key, the same file always gets the same id, so its task can be repeated too."""
        sha256, upload_id = self._total.hexdigest(), self._id
        if key is not None:
            facts = json.dumps([self._client, key, self._name, sha256]).encode()
            upload_id = self._columns.blinded(hashlib.sha256(facts).hexdigest())[:32]
        expires_at = now(self._uploads.limits.seconds)
        with self._database.transaction(self._lock):
            renewal = "expires_at = CASE WHEN task_id IS NULL THEN ? END"
            query = f"UPDATE upload_files SET {renewal} WHERE upload_id = ?"
            if not (repeated := self._database.execute(query, expires_at, upload_id).changed):
                self._update(upload_id=upload_id, sha256=sha256, size=self._size, expires_at=expires_at)
        if repeated:
            self.abandon()
        return dict(zip(_SHOWN, (upload_id, self._name, self._size, sha256, expires_at), strict=True))

    def abandon(self) -> None:
        self._uploads.drop("id = ?", self._id)

    @property
    def _lock(self) -> str:
        return f"files of {self._client}"

    def _make_room(self, size: int) -> None:
        limits = self._uploads.limits
        if size > (most := min(limits.file_bytes, limits.task_bytes, limits.unused_bytes)):
            raise Refusal(413, f"The file is over the limit of {most:,} bytes.")
        totals = "count(*) AS n, coalesce(sum(size), 0) AS used"
        query = f"SELECT {totals} FROM upload_files WHERE client = ? AND id <> ?"
        (others,) = self._database.execute(query, self._client, self._id).rows
        if others["used"] + size > limits.unused_bytes or others["n"] >= _MOST_UNUSED:
            problem = (
                f"Your uploads that no task has written yet may have {limits.unused_bytes:,} bytes in "
                f"{_MOST_UNUSED:,} files. Use or delete some, or wait until they expire."
            )
            raise Refusal(429, problem, {"Retry-After": "60"})
        self._room = size

    def _update(self, **values: Any) -> None:
        query = (
            f"UPDATE upload_files SET {', '.join(f'{n} = ?' for n in values)} WHERE id = ? AND expires_at > ?"
        )
        if not self._database.execute(
            query, *self._columns.stored(self._id, values), self._id, now()
        ).changed:
            raise Refusal(409, "The upload expired before it was whole. Send it again.")


def _gone(number: int) -> BadField:
    problem = "There is no such upload. It has expired, or another task has it. Upload the file again."
    return BadField(problem, "uploads", str(number))
