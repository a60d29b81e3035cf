"""What the server and the caller are."""

from typing import Literal

from fastapi import Response
from pydantic import BaseModel, Field

import coderuntime
from coderuntime.service.routes.common import (
    Anyone,
    Seen,
    Served,
    api_router,
    reply,
)

router = api_router()


class Health(BaseModel):
    status: Literal["ok"]
    version: str
    queued: int
    running: int
    paused: int


class Me(BaseModel):
    role: Literal["client", "approver"]
    name: str
    labels: dict[str, list[str]] = Field(description="Those to which an approver is limited.")
    model: bool = Field(description="Whether the server takes `task` as well as `code`.")


@router.get("/health", response_model=Health)
def health(access: Seen) -> Response:
    """How many of the tasks that the caller may see are open."""
    counts = {status: access.count(status) for status in ("queued", "running", "paused")}
    return reply({"status": "ok", "version": coderuntime.__version__, **counts})


@router.get("/me", response_model=Me)
async def me(service: Served, caller: Anyone) -> Response:
    """Whose token this is."""
    who = {"role": caller.role, "name": caller.name, "labels": dict(caller.labels)}
    return reply({**who, "model": service.agent is not None})
