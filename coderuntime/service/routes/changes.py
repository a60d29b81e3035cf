"""Read, apply and discard staged changes."""

import json
from typing import Literal

from fastapi import Response
from pydantic import BaseModel, Field

from coderuntime.service.models import Name, RequestBody
from coderuntime.service.routes.common import (
    Anyone,
    Approver,
    Served,
    api_router,
    reply,
)
from coderuntime.service.staging import digest

router = api_router()


class Commit(RequestBody):
    digest: Name = Field(description="That of the changes as they were reviewed.")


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


@router.get("/sessions/{session_id}/changes", response_model=Changes)
def get_changes(service: Served, session_id: str) -> Response:
    """The staged changes, as of the last task that ended."""
    row = service.session(session_id)
    review = row.review and json.loads(row.review)
    return reply({"files": json.loads(row.changes), "digest": digest(row.changes), "review": review})


@router.post("/sessions/{session_id}/commit", response_model=Changes)
def commit_changes(service: Served, caller: Approver, session_id: str, body: Commit) -> Response:
    """Apply the staged changes, all or none."""
    service.review(session_id, "committed", caller.name, body.digest)
    return get_changes(service, session_id)


@router.post("/sessions/{session_id}/discard", response_model=Changes)
def discard_changes(service: Served, caller: Anyone, session_id: str) -> Response:
    """Drop the staged changes."""
    service.review(session_id, "discarded", caller.name)
    return get_changes(service, session_id)
