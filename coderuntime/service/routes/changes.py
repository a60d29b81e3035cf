"""Read, apply and discard staged changes."""

import json
from itertools import takewhile
from typing import Literal

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from coderuntime.service import task_log
from coderuntime.service.models import Name, RequestBody
from coderuntime.service.routes.common import (
    Anyone,
    Approver,
    Seen,
    Served,
    api_router,
    reply,
)
from coderuntime.service.routes.tasks import TaskReview
from coderuntime.service.staging import digest
from coderuntime.service.task_changes import is_end_of_review, staged_in

_MOST_FILES, _DIFF_CHARS = 1000, 1 << 20
router = api_router()


class Commit(RequestBody):
    digest: Name = Field(description="That of the changes as they were reviewed.")


class Discard(RequestBody):
    model_config = ConfigDict(extra="ignore")  # Released programs may send any object.

    digest: Name | None = Field(
        default=None, description="Without it, whatever is staged by then is dropped."
    )


class StagedFile(BaseModel):
    path: str
    before: str | None
    after: str | None
    diff: str


class Review(BaseModel):
    outcome: Literal["committed", "discarded"]
    by: str
    at: str
    files: int


class Changes(BaseModel):
    files: list[StagedFile]
    digest: str
    review: Review | None = Field(description="What became of the last changes, until there are new ones.")
    tasks: list[str] = Field(description="Those that staged these changes, the oldest first.")


class OwnFile(StagedFile):
    superseded: bool = Field(description="A later task changed it again before the review.")


class TaskChanges(BaseModel):
    review: TaskReview | None
    files: list[OwnFile]
    omitted: int = Field(description="How many files are not listed.")


@router.get("/tasks/{task_id}/changes", response_model=TaskChanges)
def get_task_changes(service: Served, access: Seen, task_id: str) -> Response:
    """What this task staged, as the log has it, and what became of that."""
    task = access.task(task_id)
    if task.outcome is None or task.log_start is None or task.log_end is None:
        return reply({"review": None, "files": [], "omitted": 0})
    log = service.logs.log(task.session_id)
    own = staged_in(log, task_log.records(log, task.log_start, task.log_end), _DIFF_CHARS)
    following = task_log.records(log, task.log_end)
    later = staged_in(log, takewhile(lambda record: not is_end_of_review(record), following))
    files = [
        {
            "path": path,
            "before": each.before,
            "after": each.after,
            "diff": "".join(each.diffs),
            "superseded": path in later,
        }
        for path, each in sorted(own.items())[:_MOST_FILES]
    ]
    return reply({"review": json.loads(task.outcome), "files": files, "omitted": len(own) - len(files)})


@router.get("/sessions/{session_id}/changes", response_model=Changes)
def get_changes(service: Served, access: Seen, session_id: str) -> Response:
    """The staged changes, as of the last task that ended."""
    row = access.session(session_id)
    review = row.review and json.loads(row.review)
    tasks = [each.id for each in service.store.unreviewed(row.id)] if row.staged else []
    return reply(
        {"files": json.loads(row.changes), "digest": digest(row.changes), "review": review, "tasks": tasks}
    )


@router.post("/sessions/{session_id}/commit", response_model=Changes)
def commit_changes(
    service: Served, access: Seen, caller: Approver, session_id: str, body: Commit
) -> Response:
    """Apply the staged changes, all or none."""
    service.review(access.session(session_id).id, "committed", caller.name, body.digest)
    return get_changes(service, access, session_id)


@router.post("/sessions/{session_id}/discard", response_model=Changes)
def discard_changes(
    service: Served, access: Seen, caller: Anyone, session_id: str, body: Discard | None = None
) -> Response:
    """Drop the staged changes. With `digest`, only if they are still those."""
    service.review(access.session(session_id).id, "discarded", caller.name, body.digest if body else None)
    return get_changes(service, access, session_id)
