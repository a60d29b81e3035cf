"""The uploads and pictures of the task store, for an erasure."""

import io
from collections.abc import Iterator
from typing import Any

from coderuntime import CapabilityError
from coderuntime.audit.erase import Erasure
from coderuntime.audit.needles import Needles
from coderuntime.core.errors import StoreUnavailable
from coderuntime.core.journal.storage import PieceReader
from coderuntime.service.database import Database
from coderuntime.service.rows import Columns
from coderuntime.service.uploads import Uploads


class StoredFiles:
    """Only for a store in format 3 or later. What is encrypted raises StoreUnavailable without its secret."""

    def __init__(self, database: Database, columns: Columns, needles: Needles) -> None:
        self._database, self._columns, self._needles = database, columns, needles
        self._uploads = Uploads(database, columns)

    def hold_it(self, task_id: str) -> bool:
        """Whether one of that task's does."""
        read = self._database.read
        if any(map(self._holds, read("SELECT id, name, size FROM upload_files WHERE task_id = ?", task_id))):
            return True
        for each in read("SELECT digest FROM task_pictures WHERE task_id = ?", task_id):
            query = "SELECT data FROM task_pictures WHERE task_id = ? AND digest = ?"
            for row in read(query, task_id, each["digest"]):
                if self._needles.in_bytes(self._columns.loaded_bytes(task_id, each["digest"], row["data"])):
                    return True
        return False

    def drop(self, task_id: str) -> None:
        self._uploads.drop("task_id = ?", task_id)
        self._database.execute("DELETE FROM task_pictures WHERE task_id = ?", task_id)

    def erase_unused(self, dry_run: bool) -> Iterator[Erasure]:
        for row in self._database.read("SELECT id, name, size FROM upload_files WHERE task_id IS NULL"):
            what = f"the upload {row['id']}"
            try:
                if not self._holds(row):
                    continue
            except StoreUnavailable:
                yield Erasure(
                    "", "kept", f"{what} may hold the text, and can't be read. Give its --secret-file"
                )
                continue
            if dry_run or self._uploads.drop("id = ? AND task_id IS NULL", row["id"]):
                yield Erasure("", "would erase" if dry_run else "erased", what)

    def _holds(self, stored: dict[str, Any]) -> bool:
        row = self._columns.loaded(stored["id"], stored)
        blocks = self._uploads.blocks(row["id"], row["size"])
        file = PieceReader(row["id"], row["size"], lambda start: (start, next(blocks)))
        try:
            return self._needles.in_text(row["name"]) or self._needles.in_file(io.BufferedReader(file))
        except CapabilityError:  # It is still arriving, or is being deleted.
            return False
