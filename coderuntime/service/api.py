"""The routes under /api. The guard has checked the token; these check the role."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from fastapi.security import HTTPBearer

import coderuntime
from coderuntime.service import following, models, tickets, views
from coderuntime.service.refusals import Refusal
from coderuntime.service.rows import Status, TaskRow
from coderuntime.service.service import Service
from coderuntime.service.staging import digest
from coderuntime.service.tokens import Caller

_PROBLEMS = {
    401: "The token is missing or wrong.",
    403: "The Host, the Origin or the token's role is not allowed.",
    404: "There is no such thing.",
    409: "The task or session is in no state for this.",
    413: "The body is too large.",
    429: "The queue is full. Wait for Retry-After seconds.",
    503: "The task store can't be used just now.",
}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    **{status: {"model": models.Problem, "description": text} for status, text in _PROBLEMS.items()},
    422: {"model": models.Malformed, "description": "The request is malformed. `loc` names the field."},
}
router = APIRouter(prefix="/api", dependencies=[Depends(HTTPBearer(auto_error=False))], responses=_RESPONSES)


async def _service(request: Request) -> Any:
    return request.app.state.service


async def _anyone(request: Request) -> Any:
    return request.scope["caller"]


async def _client(request: Request) -> None:
    if request.scope["caller"].role != "client":
        raise Refusal(403, "An approver's token can't start work, or it could approve its own.")


async def _approver(request: Request) -> Any:
    if request.scope["caller"].role != "approver":
        raise Refusal(403, "This takes an approver's token. A client can't approve its own work.")
    return request.scope["caller"]


Served = Annotated[Service, Depends(_service)]
Anyone = Annotated[Caller, Depends(_anyone)]
Approver = Annotated[Caller, Depends(_approver)]
Key = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]
_CLIENTS = [Depends(_client)]
_LARGEST = 2**63 - 1


def reply(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a snippet's text may hold lone surrogates, which UTF-8 can't."""
    return Response(json.dumps(data), status, headers, "application/json")


def html(document: views.Document) -> Response:
    policy = f"{document.policy}; frame-ancestors 'self'"
    return HTMLResponse(document.html.encode(errors="replace"), headers={"Content-Security-Policy": policy})


@router.get("/health", response_model=models.Health)
def health(service: Served) -> Response:
    """How many tasks are open."""
    counts = {status: service.store.count(status) for status in ("queued", "running", "paused")}
    return reply({"status": "ok", "version": coderuntime.__version__, **counts})


@router.get("/me", response_model=models.Me)
async def me(service: Served, caller: Anyone) -> Response:
    """Whose token this is."""
    return reply({"role": caller.role, "name": caller.name, "model": service.agent is not None})


@router.post("/tasks", status_code=201, response_model=models.Accepted, dependencies=_CLIENTS)
def submit_task(service: Served, body: models.NewTask, key: Key = None) -> Response:
    """Queue a snippet or a task. It is on the disk before the answer comes."""
    task_id = service.submit(body, key)
    return reply({"task_id": task_id}, 201, {"Location": f"/api/tasks/{task_id}"})


@router.get("/tasks", response_model=models.TaskPage)
def list_tasks(
    service: Served,
    limit: Annotated[int, Query(ge=1, le=500), models.WHOLE] = 50,
    cursor: Annotated[int | None, Query(ge=0, le=_LARGEST), models.WHOLE] = None,
    status: Status | None = None,
    session_id: str | None = None,
) -> Response:
    """The newest first. Pass `next_cursor` as `cursor` for the next page."""
    tasks = service.store.page(limit + 1, cursor, status=status, session_id=session_id)
    places = [each.pop("seq") for each in tasks]
    return reply({"tasks": tasks[:limit], "next_cursor": places[limit - 1] if len(tasks) > limit else None})


@router.get("/tasks/{task_id}", response_model=models.Task)
async def get_task(
    service: Served, task_id: str, wait: Annotated[float, Query(ge=0, le=60), models.DECIMAL] = 0
) -> Response:
    """With `wait`, the answer is held for up to that many seconds, until the task pauses or ends."""
    return await following.once_stopped(service, task_id, wait, lambda: _task(service, service.task(task_id)))


@router.post("/tasks/{task_id}/cancel", response_model=models.Task)
def cancel_task(service: Served, caller: Anyone, task_id: str) -> Response:
    """Stop a queued, running or paused task. What it has done stays done."""
    service.cancel(task_id, caller.name)
    return _task(service, service.task(task_id))


@router.get(
    "/tasks/{task_id}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
def follow_task(
    service: Served,
    task_id: str,
    after: Annotated[int, Header(alias="Last-Event-ID", ge=0, le=_LARGEST), models.WHOLE] = 0,
) -> Response:
    """Server-sent events, until the task has ended."""
    stream = following.events(service, service.task(task_id).id, after)
    return StreamingResponse(stream, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


@router.post("/tasks/{task_id}/approvals/{request_id}", response_model=models.Task)
def decide(
    service: Served, caller: Approver, task_id: str, request_id: str, body: models.Decision
) -> Response:
    """Answer one of `pending`. The log names the token's holder as `by`."""
    service.decide(task_id, request_id, body, caller.name)
    return _task(service, service.task(task_id))


@router.get("/tasks/{task_id}/files", response_model=models.WrittenFiles)
def list_files(service: Served, task_id: str) -> Response:
    """The files that the task wrote."""
    found = views.files_of(service, service.task(task_id))
    files = sorted(found.digests.items()) if found else []
    return reply(
        {"files": [{"path": p, "sha256": d, "previewable": views.is_previewable(p)} for p, d in files]}
    )


@router.get(
    "/tasks/{task_id}/report", response_class=Response, responses={200: {"content": {"text/html": {}}}}
)
def get_report(service: Served, task_id: str) -> Response:
    """The audit report of the task's session."""
    return html(views.report(service, service.task(task_id)))


@router.post("/tasks/{task_id}/views", status_code=201, response_model=models.View)
def open_view(service: Served, task_id: str, body: models.NewView) -> Response:
    """An address for a frame to load, which must not have the token."""
    task = service.task(task_id)
    if body.path is None:
        views.require_log(service, task)
    else:
        views.preview(service, task, body.path)  # So that a refusal comes here, where the caller can read it.
    return reply({"url": f"/view/{tickets.issue(service.store, task.id, body.path)}"}, 201)


@router.post("/sessions", status_code=201, response_model=models.Session, dependencies=_CLIENTS)
def open_session(service: Served, body: models.NewSession | None = None, key: Key = None) -> Response:
    """Its tasks run in turn, and share variables, staged writes and what the policy has counted."""
    session_id = service.open_session(body or models.NewSession(), key)
    return reply(_session(service, session_id), 201, {"Location": f"/api/sessions/{session_id}"})


@router.get("/sessions/{session_id}", response_model=models.Session)
def get_session(service: Served, session_id: str) -> Response:
    """A lasting session, or the one that a single task had."""
    return reply(_session(service, session_id))


@router.post("/sessions/{session_id}/close", response_model=models.Session, dependencies=_CLIENTS)
def close_session(service: Served, session_id: str) -> Response:
    """Take no more tasks. Staged changes can still be reviewed."""
    service.close_session(session_id)
    return reply(_session(service, session_id))


@router.post("/sessions/{session_id}/reset", response_model=models.Session, dependencies=_CLIENTS)
def reset_session(service: Served, session_id: str) -> Response:
    """Forget the variables."""
    service.reset_session(session_id)
    return reply(_session(service, session_id))


@router.get("/sessions/{session_id}/changes", response_model=models.Changes)
def get_changes(service: Served, session_id: str) -> Response:
    """The staged changes, as of the last task that ended."""
    row = service.session(session_id)
    review = row.review and json.loads(row.review)
    return reply({"files": json.loads(row.changes), "digest": digest(row.changes), "review": review})


@router.post("/sessions/{session_id}/commit", response_model=models.Changes)
def commit_changes(service: Served, caller: Approver, session_id: str, body: models.Commit) -> Response:
    """Apply the staged changes, all or none."""
    service.review(session_id, "committed", caller.name, body.digest)
    return get_changes(service, session_id)


@router.post("/sessions/{session_id}/discard", response_model=models.Changes)
def discard_changes(service: Served, caller: Anyone, session_id: str) -> Response:
    """Drop the staged changes."""
    service.review(session_id, "discarded", caller.name)
    return get_changes(service, session_id)


def _task(service: Service, task: TaskRow) -> Response:
    row, feed = service.session(task.session_id), service.feeds.live.get(task.id)
    result = json.loads(task.result) if task.result else None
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
            "stream_preview": feed.preview if feed else task.preview,
            "pending": result["pending"] if result else [],
            "result": result,
        }
    )


def _session(service: Service, session_id: str) -> dict[str, Any]:
    row = service.session(session_id)
    return {
        "session_id": row.id,
        "open": bool(row.lasting and not row.closed),
        "labels": json.loads(row.terms)["labels"],
        "created_at": row.created_at,
        "staged": row.staged,
    }
