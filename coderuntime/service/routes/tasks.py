"""Start, list, read and cancel tasks."""

import json
from typing import Annotated, Any, Literal

from fastapi import Query, Response
from pydantic import BaseModel, Field

from coderuntime.service import following
from coderuntime.service.access import Access
from coderuntime.service.models import DECIMAL, WHOLE, NewTask
from coderuntime.service.routes.common import (
    LARGEST,
    Anyone,
    Client,
    Key,
    Seen,
    Served,
    api_router,
    reply,
)
from coderuntime.service.rows import Status
from coderuntime.service.service import Service

router = api_router()


class Accepted(BaseModel):
    task_id: str


class TaskReview(BaseModel):
    outcome: Literal["waiting", "committed", "discarded", "undone", "unknown"]
    files: int = Field(description="How many the task itself changed.")
    by: str | None
    at: str | None
    undone_by: str | None = Field(description="The task that took the last of them back.")


class Ahead(BaseModel):
    task_id: str
    status: Status


class _Facts(BaseModel):
    task_id: str
    session_id: str
    kind: Literal["code", "task"]
    status: Status
    created_at: str
    started_at: str | None
    finished_at: str | None
    staged: int = Field(description="How many of its session's files wait for review.")
    waits_for: Literal["approval", "review"] | None = Field(description="What it needs of an approver.")
    review: TaskReview | None = Field(description="What became of the changes that it staged.")
    behind: Ahead | None = Field(description="The task of its session that a queued task waits for.")


class Task(_Facts):
    text: str = Field(description="The snippet or the task.")
    labels: dict[str, str]
    stream_preview: str = Field(description="The end of what was printed and of what the model said.")
    result: dict[str, Any] | None = Field(description="As `run --json` or `agent --json` prints it.")
    pending: list[dict[str, Any]] = Field(description="The requests that a paused task waits on.")
    error: str | None = Field(description="Why a task that stopped has no result.")
    cancelled_by: str | None


class TaskSummary(_Facts):
    summary: str


class TaskPage(BaseModel):
    tasks: list[TaskSummary]
    next_cursor: int | None
    total: int | None = Field(description="With `waiting`, how many there are on all pages.")


@router.post("/tasks", status_code=201, response_model=Accepted)
def submit_task(service: Served, client: Client, body: NewTask, key: Key = None) -> Response:
    """Queue a snippet or a task. It is on the disk before the answer comes."""
    task_id = service.submit(body, key, client)
    return reply({"task_id": task_id}, 201, {"Location": f"/api/tasks/{task_id}"})


@router.get("/tasks", response_model=TaskPage)
def list_tasks(
    access: Seen,
    limit: Annotated[int, Query(ge=1, le=500), WHOLE] = 50,
    cursor: Annotated[int | None, Query(ge=0, le=LARGEST), WHOLE] = None,
    status: Status | None = None,
    session_id: str | None = None,
    waiting: Annotated[bool, Query(description="Only those that need an approver.")] = False,
) -> Response:
    """The newest first. Pass `next_cursor` as `cursor` for the next page."""
    only = {"status": status, "session_id": session_id}
    tasks, next_cursor = access.page(limit, cursor, waiting=waiting, **only)
    for each in tasks:
        each |= _standing(each["status"], each.pop("outcome"), each.pop("unreviewed"), each["behind"])
    total = access.count_waiting(**only) if waiting else None
    return reply({"tasks": tasks, "next_cursor": next_cursor, "total": total})


@router.get("/tasks/{task_id}", response_model=Task)
async def get_task(
    service: Served, access: Seen, task_id: str, wait: Annotated[float, Query(ge=0, le=60), DECIMAL] = 0
) -> Response:
    """With `wait`, the answer is held for up to that many seconds, until the task pauses or ends."""
    return await following.once_stopped(
        access, service.feeds, task_id, wait, lambda: task_reply(service, access, task_id)
    )


@router.post("/tasks/{task_id}/cancel", response_model=Task)
def cancel_task(service: Served, access: Seen, caller: Anyone, task_id: str) -> Response:
    """Stop a queued, running or paused task. What it has done stays done."""
    service.cancel(access.task(task_id).id, caller.name)
    return task_reply(service, access, task_id)


def _standing(status: Status, outcome: str | None, unreviewed: bool, behind: str | None) -> dict[str, Any]:
    return {
        "waits_for": "approval" if status == "paused" else "review" if unreviewed else None,
        "review": outcome and json.loads(outcome),
        "behind": behind and dict(zip(("status", "task_id"), behind.split(), strict=True)),
    }


def task_reply(service: Service, access: Access, task_id: str) -> Response:
    task = access.task(task_id)
    row, feed = access.session(task.session_id), service.feeds.live.get(task.id)
    result = json.loads(task.result) if task.result else None
    behind = service.store.behind(task.id) if task.status == "queued" and row.lasting else None
    same = (
        "session_id",
        "kind",
        "status",
        "created_at",
        "started_at",
        "finished_at",
        "error",
        "cancelled_by",
    )
    return reply(
        {
            "task_id": task.id,
            **{name: getattr(task, name) for name in same},
            "text": task.text,
            "labels": json.loads(row.terms)["labels"],
            "staged": row.staged,
            **_standing(task.status, task.outcome, task.unreviewed, behind),
            "stream_preview": feed.preview if feed else task.preview,
            "pending": result["pending"] if result else [],
            "result": result,
        }
    )
