"""Open, read, reset and close sessions."""

import json
from typing import Any

from fastapi import Response
from pydantic import BaseModel, Field

from coderuntime.service.access import Access
from coderuntime.service.models import NewSession
from coderuntime.service.routes.common import (
    CLIENTS,
    Client,
    Key,
    Seen,
    Served,
    api_router,
    reply,
)

router = api_router()


class Session(BaseModel):
    session_id: str
    open: bool = Field(description="Whether it takes more tasks.")
    labels: dict[str, str]
    created_at: str
    staged: int


@router.post("/sessions", status_code=201, response_model=Session)
def open_session(
    service: Served, access: Seen, client: Client, body: NewSession | None = None, key: Key = None
) -> Response:
    """Its tasks run in turn, and share variables, staged writes and what the policy has counted."""
    session_id = service.open_session(body or NewSession(), key, client)
    return reply(_session(access, session_id), 201, {"Location": f"/api/sessions/{session_id}"})


@router.get("/sessions/{session_id}", response_model=Session)
def get_session(access: Seen, session_id: str) -> Response:
    """A lasting session, or the one that a single task had."""
    return reply(_session(access, session_id))


@router.post("/sessions/{session_id}/close", response_model=Session, dependencies=CLIENTS)
def close_session(service: Served, access: Seen, session_id: str) -> Response:
    """Take no more tasks. Staged changes can still be reviewed."""
    service.close_session(access.session(session_id).id)
    return reply(_session(access, session_id))


@router.post("/sessions/{session_id}/reset", response_model=Session, dependencies=CLIENTS)
def reset_session(service: Served, access: Seen, session_id: str) -> Response:
    """Forget the variables."""
    service.reset_session(access.session(session_id).id)
    return reply(_session(access, session_id))


def _session(access: Access, session_id: str) -> dict[str, Any]:
    row = access.session(session_id)
    return {
        "session_id": row.id,
        "open": bool(row.lasting and not row.closed),
        "labels": json.loads(row.terms)["labels"],
        "created_at": row.created_at,
        "staged": row.staged,
    }
