"""What a task left behind: its files, and its session's report."""

from fastapi import Response
from pydantic import BaseModel, Field

from coderuntime.service import tickets, views
from coderuntime.service.models import RequestBody, Text
from coderuntime.service.routes.common import Served, api_router, html, reply

router = api_router()


class NewView(RequestBody):
    path: Text | None = Field(
        default=None, description="A file that the task wrote. Without it, the audit report."
    )


class WrittenFile(BaseModel):
    path: str
    sha256: str
    previewable: bool


class WrittenFiles(BaseModel):
    files: list[WrittenFile]


class View(BaseModel):
    url: str = Field(description="Needs no token, and lasts a minute.")


@router.get("/tasks/{task_id}/files", response_model=WrittenFiles)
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


@router.post("/tasks/{task_id}/views", status_code=201, response_model=View)
def open_view(service: Served, task_id: str, body: NewView) -> Response:
    """An address for a frame to load, which must not have the token."""
    task = service.task(task_id)
    if body.path is None:
        views.require_log(service, task)
    else:
        views.preview(service, task, body.path)  # So that a refusal comes here, where the caller can read it.
    return reply({"url": f"/view/{tickets.issue(service.store, task.id, body.path)}"}, 201)
