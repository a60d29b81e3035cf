"""What a task left behind: its files, and its session's report."""

from fastapi import Response
from pydantic import BaseModel, Field

from coderuntime.service import previews, tickets, views
from coderuntime.service.downloads import attachment
from coderuntime.service.models import RequestBody, Text
from coderuntime.service.refusals import BadField
from coderuntime.service.routes.common import Seen, Served, api_router, html, reply
from coderuntime.service.uploads import attached

router = api_router()


class NewView(RequestBody):
    path: Text | None = Field(
        default=None, description="A file that the task wrote. Without it, the audit report."
    )
    download: bool = Field(default=False, description="The file itself, as an attachment.")


class WrittenFile(BaseModel):
    path: str
    sha256: str
    previewable: bool
    uploaded: bool = Field(description="Whether it came with the task, and is as it came.")
    staged: bool = Field(description="Whether it was written for review, whatever has become of it since.")


class WrittenFiles(BaseModel):
    files: list[WrittenFile]


class View(BaseModel):
    url: str = Field(description="Needs no token, and lasts a minute.")


@router.get("/tasks/{task_id}/files", response_model=WrittenFiles)
def list_files(service: Served, access: Seen, task_id: str) -> Response:
    """The files that the task wrote."""
    task = access.task(task_id)
    written, given = (
        views.files_of(service, task).written,
        {(each.path, each.sha256) for each in attached(task)},
    )
    files = [
        {
            "path": path,
            **file._asdict(),
            "previewable": previews.is_previewable(path),
            "uploaded": (path, file.sha256) in given,
        }
        for path, file in sorted(written.items())
    ]
    return reply({"files": files})


@router.get(
    "/tasks/{task_id}/file",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def download_file(service: Served, access: Seen, task_id: str, path: str) -> Response:
    """One of the files that the task wrote, as it left it."""
    return attachment(views.files_of(service, access.task(task_id)), path)


@router.get(
    "/tasks/{task_id}/report", response_class=Response, responses={200: {"content": {"text/html": {}}}}
)
def get_report(service: Served, access: Seen, task_id: str) -> Response:
    """The audit report of the task's session."""
    return html(views.report(service, access.task(task_id)))


@router.post("/tasks/{task_id}/views", status_code=201, response_model=View)
def open_view(service: Served, access: Seen, task_id: str, body: NewView) -> Response:
    """An address for a frame or a link, which must not have the token."""
    task = access.task(task_id)
    # Each is tried first, so that a refusal comes here, where the caller can read it.
    if body.path is None and body.download:
        raise BadField("Name the file to download.", "path")
    if body.path is None:
        views.require_log(service, task)
    elif body.download:
        views.files_of(service, task).content(body.path)
    else:
        previews.prepare(views.files_of(service, task), body.path)
    ticket = tickets.issue(service.store, task.id, body.path)
    return reply({"url": f"/view/{ticket}{'/download' * body.download}"}, 201)
