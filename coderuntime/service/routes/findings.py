"""What needs a look in the caller's sessions."""

import asyncio
import time
from typing import Annotated, Literal

from fastapi import Query, Response
from pydantic import BaseModel

from coderuntime.service import models
from coderuntime.service.findings import MOST_FINDINGS
from coderuntime.service.routes.common import Seen, Served, api_router, reply

router = api_router()
_POLL_SECONDS = 0.05


class FindingPlace(BaseModel):
    """`anchor` goes after a `#` in the address of that task's report."""

    task_id: str
    session_id: str
    call: int | None
    ts: str
    anchor: str


class Finding(BaseModel):
    id: str
    kind: str
    severity: Literal["high", "medium", "low"]
    score: int
    title: str
    text: str
    evidence: list[str]
    times: int
    handled: bool
    standing: str
    places: list[FindingPlace]
    more_places: int


class Findings(BaseModel):
    """With `working`, a newer answer is on its way. `as_of` is null while there is none."""

    working: bool
    error: str | None
    as_of: str | None
    sessions: int
    open: int
    handled: int
    gaps: list[str]
    findings: list[Finding]


@router.get("/findings", response_model=Findings)
async def list_findings(
    service: Served,
    access: Seen,
    limit: Annotated[int, Query(ge=0, le=MOST_FINDINGS), models.WHOLE] = 100,
    wait: Annotated[float, Query(ge=0, le=60), models.DECIMAL] = 0,
) -> Response:
    """The open ones first, the gravest first. With `wait`, the answer is held while a newer one is made."""
    work, give_up = service.findings.refresh(access.scope), time.monotonic() + wait
    # The feeds close when the server stops, and it would wait for this reply.
    while work and not work.done() and not service.feeds.closed and time.monotonic() < give_up:
        await asyncio.sleep(_POLL_SECONDS)
    latest = service.findings.latest(access.scope)
    return reply(latest | {"findings": latest["findings"][:limit]})
