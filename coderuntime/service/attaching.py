"""A task's first steps: each of its uploads becomes a new file, by a call of `fs.write` through the gate.

Those calls are the task's first runs in its session's log, which therefore says how far they have got.
"""

import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from coderuntime import CapabilityError, Result
from coderuntime.api.forms import SessionForms
from coderuntime.core.journal.store import StoredLog
from coderuntime.serialize import result_to_json
from coderuntime.service import task_log
from coderuntime.service.rows import TaskRow
from coderuntime.service.uploads import PATHS_VARIABLE, AttachedFile, Uploads, attached


class NotUploaded(CapabilityError):
    def __init__(self, file: AttachedFile, kind: str, why: str) -> None:
        fate = "may not have been" if kind == "OutcomeUnknown" else "was not"
        fix = " An upload replaces no file. Rename it, or give another upload_folder."
        super().__init__(
            f"{file.path} {fate} written, so the task did not run. {kind}: {why.removesuffix('.')}."
            + fix * (kind == "FileExistsError")
        )


@dataclass(frozen=True, slots=True)
class Attaching:
    task: TaskRow
    files: list[AttachedFile]
    begun: int
    """How many of the calls the log has."""
    errors: list[dict[str, Any] | None]
    """For each of them that has ended."""

    @classmethod
    def of(cls, task: TaskRow, log: StoredLog) -> "Attaching":
        files, begun, errors = attached(task), 0, list[dict[str, Any] | None]()
        for record in task_log.records(log, task.log_start) if files and task.log_start is not None else ():
            if len(errors) == len(files):
                break
            begun += record.event == "run.start"
            if record.event == "run.end":
                failed = record.text("status") != "ok"
                errors.append((record.value("error") or {}) if failed else None)
        return cls(task, files, begun, errors)

    @property
    def is_open(self) -> bool:
        """Whether the session's open run is one of these calls."""
        return self.begun > len(self.errors)

    def write(
        self, session: SessionForms, uploads: Uploads, hear: Callable[[Any], None], cancelled: threading.Event
    ) -> Iterator[Result]:
        """Make the calls that are left. Gives each one's result first, so the caller can stop at a pause."""
        for file, error in zip(self.files, self.errors, strict=False):
            if error is not None:
                raise NotUploaded(file, error.get("type", "Error"), error.get("message", "see the log"))
        for file in takewhile(lambda _: not cancelled.is_set(), self.files[len(self.errors) :]):
            yield (
                result := session._upload(file.path, uploads.blocks(file.id, file.size), file.sha256, hear)
            )
            if result.error and not cancelled.is_set():
                raise NotUploaded(file, result.error.type, result.error.message)
        if self.files and not cancelled.is_set():
            uploads.drop("task_id = ?", self.task.id)

    def as_paused(self, result: Result) -> dict[str, Any]:
        """In the shape that the task's own result will have."""
        if self.task.kind == "code":
            return result_to_json(result)
        from coderuntime.agent import AgentResult, Usage

        why, pending = "An upload is waiting for approval.", tuple(result.pending)
        return AgentResult(None, "paused", Usage(), 0, result.session_id, (), why, pending).to_data()

    def inputs(self) -> dict[str, Any]:
        """The task's variables. A model is told in words instead, since not every mode has variables."""
        paths = [each.path for each in self.files if self.task.kind == "code"]
        return dict(json.loads(self.task.inputs), **({PATHS_VARIABLE: paths} if paths else {}))

    def prompt(self) -> str:
        listed = [
            f"- {json.dumps(each.path, ensure_ascii=False)} ({each.size:,} bytes)" for each in self.files
        ]
        note = ["", "The user attached these files, which are now in the workspace:", *listed]
        return "\n".join([self.task.text, *(note if listed else ())])
