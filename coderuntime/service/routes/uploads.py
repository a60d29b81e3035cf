"""Files for a task. The guard leaves an upload's body unread, so it is bounded here."""

import asyncio
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from coderuntime import AuditError
from coderuntime.service import uploads
from coderuntime.service.refusals import Refusal
from coderuntime.service.routes.common import Client, Key, Served, api_router, reply

router = api_router()
_RAW = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class Upload(BaseModel):
    upload_id: str = Field(description="For the `uploads` of one task.")
    name: str
    size: int
    sha256: str
    expires_at: str


class UploadLimits(BaseModel):
    file_bytes: int
    task_bytes: int
    task_files: int
    unused_bytes: int
    seconds: float = Field(description="How long an upload waits for a task.")


class UnusedUploads(BaseModel):
    uploads: list[Upload]
    limits: UploadLimits | None = Field(description="Null if the server takes no files.")


@router.post(
    "/uploads",
    status_code=201,
    response_model=Upload,
    openapi_extra={"requestBody": _RAW},
)
async def upload_file(
    service: Served, client: Client, request: Request, name: Annotated[str, Query()], key: Key = None
) -> Response:
    """The body is the file itself. It reaches the workspace only when a task names it."""
    if service.options.root is None:
        raise Refusal(409, "This server has no workspace for files. Start it with --root DIR.")
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Refusal(
            415, "Send the file itself as the body, and not a form. With curl, use -X POST -T FILE."
        )
    announced = int(request.headers.get("content-length", 0))
    arrival = await run_in_threadpool(uploads.Arrival, service.store.uploads, client, name, announced)
    try:
        await _receive(request, arrival)
        return reply(await run_in_threadpool(arrival.finish, key), 201)
    except Exception:
        with suppress(AuditError):  # Then it expires.
            await run_in_threadpool(arrival.abandon)
        raise


@router.get("/uploads", response_model=UnusedUploads)
def list_uploads(service: Served, client: Client) -> Response:
    """Those that no task has yet, and the server's limits."""
    limits = service.options.root and asdict(service.store.uploads.limits)
    return reply({"uploads": service.store.uploads.unused(client), "limits": limits})


@router.delete("/uploads/{upload_id}", status_code=204)
def delete_upload(service: Served, client: Client, upload_id: str) -> Response:
    """Drop one that no task has."""
    service.store.uploads.withdraw(client, upload_id)
    return Response(status_code=204)


async def _receive(request: Request, arrival: uploads.Arrival) -> None:
    chunks, more = request.stream(), True
    while more:
        part = bytearray()
        try:
            async with asyncio.timeout(uploads.PART_SECONDS):
                while len(part) < uploads.PART_BYTES and (more := bool(chunk := await anext(chunks))):
                    part += chunk
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The upload stalled for {uploads.PART_SECONDS} s. Send it again.") from None
        if part:
            await run_in_threadpool(arrival.add, bytes(part))
