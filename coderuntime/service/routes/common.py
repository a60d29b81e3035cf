"""What all routes share. The guard has checked the token; these check the role."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from coderuntime.service import views
from coderuntime.service.access import Access
from coderuntime.service.refusals import Refusal
from coderuntime.service.service import Service
from coderuntime.service.tokens import Caller


class Problem(BaseModel):
    detail: str


class FieldFault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Malformed(BaseModel):
    detail: list[FieldFault]


_PROBLEMS = {
    401: "The token is missing or wrong.",
    403: "The Host, the Origin or the token's role is not allowed.",
    404: "There is no such thing.",
    409: "The task or session is in no state for this.",
    413: "The body is too large.",
    429: "The client's queue is full. Wait for Retry-After seconds.",
    503: "The task store can't be used just now.",
}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    **{status: {"model": Problem, "description": text} for status, text in _PROBLEMS.items()},
    422: {"model": Malformed, "description": "The request is malformed. `loc` names the field."},
}


def api_router() -> APIRouter:
    return APIRouter(
        prefix="/api", dependencies=[Depends(HTTPBearer(auto_error=False))], responses=_RESPONSES
    )


async def _service(request: Request) -> Any:
    return request.app.state.service


async def _anyone(request: Request) -> Any:
    return request.scope["caller"]


async def _access(request: Request) -> Any:
    return request.app.state.service.access(request.scope["caller"])


async def _client(request: Request) -> Any:
    if request.scope["caller"].role != "client":
        raise Refusal(403, "An approver's token can't start work, or it could approve its own.")
    return request.scope["caller"].client


async def _approver(request: Request) -> Any:
    if request.scope["caller"].role != "approver":
        raise Refusal(403, "This takes an approver's token. A client can't approve its own work.")
    return request.scope["caller"]


Served = Annotated[Service, Depends(_service)]
Seen = Annotated[Access, Depends(_access)]
"""Every route gets its tasks and sessions from this, and never from the service or its store."""
Client = Annotated[str, Depends(_client)]
Anyone = Annotated[Caller, Depends(_anyone)]
Approver = Annotated[Caller, Depends(_approver)]
Key = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]
CLIENTS = [Depends(_client)]
LARGEST = 2**63 - 1


def reply(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a snippet's text may hold lone surrogates, which UTF-8 can't."""
    return Response(json.dumps(data), status, headers, "application/json")


def html(document: views.Document) -> Response:
    policy = f"{document.policy}; frame-ancestors 'self'"
    return HTMLResponse(document.html.encode(errors="replace"), headers={"Content-Security-Policy": policy})
