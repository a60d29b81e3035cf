"""What the server and the caller are."""

from typing import Literal

from fastapi import Response
from pydantic import BaseModel, Field

import coderuntime
from coderuntime.service.routes.common import (
    Anyone,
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
    model: bool = Field(description="Whether the server takes `task` as well as `code`.")


@router.get("/health", response_model=Health)
def health(service: Served) -> Response:
    """How many tasks are open."""
    counts = {status: service.store.count(status) for status in ("queued", "running", "paused")}
    return reply({"status": "ok", "version": coderuntime.__version__, **counts})


@router.get("/me", response_model=Me)
async def me(service: Served, caller: Anyone) -> Response:
    """Whose token this is."""
    return reply({"role": caller.role, "name": caller.name, "model": service.agent is not None})
