"""The pictures that a task has shown. An event names one by its digest, and has none of its bytes.

The log gets a run's pictures only when the run ends, so each is also put in the task store as it is drawn.
"""

import hashlib
from contextlib import suppress
from typing import Any

from coderuntime import Output
from coderuntime.audit.display import pictures_of
from coderuntime.core.errors import StoreUnavailable
from coderuntime.core.journal.store import DIGEST, StoredLog
from coderuntime.core.pictures import picture
from coderuntime.service import task_log
from coderuntime.service.refusals import Refusal
from coderuntime.service.rows import TaskRow
from coderuntime.service.store import TaskStore


def reference(shown: Output) -> dict[str, Any]:
    return {"sha256": hashlib.sha256(shown.data).hexdigest(), "mime": shown.mime, "size": len(shown.data)}


def keep(store: TaskStore, task_id: str, shown: Output) -> None:
    name = store.columns.blinded(reference(shown)["sha256"])
    query = "INSERT INTO task_pictures (task_id, digest, data) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    with suppress(StoreUnavailable):  # Then the log has it, once its run has ended.
        store.database.execute(query, task_id, name, store.columns.stored_bytes(task_id, name, shown.data))


def find(store: TaskStore, log: StoredLog, task: TaskRow, sha256: str) -> Output:
    if DIGEST.fullmatch(sha256):
        query = "SELECT digest, data FROM task_pictures WHERE task_id = ? AND digest IN (?, ?)"
        for row in store.database.read(query, task.id, sha256, store.columns.blinded(sha256)):
            if found := picture(store.columns.loaded_bytes(task.id, row["digest"], row["data"])):
                return found
        for record in () if task.log_start is None else task_log.records(log, task.log_start, task.log_end):
            for shown in pictures_of(record) if "outputs" in record.fields else ():
                if reference(shown)["sha256"] == sha256:
                    return shown
    raise Refusal(404, "The task showed no such picture.")
