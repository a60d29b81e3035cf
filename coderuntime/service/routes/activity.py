"""What a task is doing."""

from typing import Annotated

from fastapi import Header, Response
from fastapi.responses import StreamingResponse

from coderuntime.service import following
from coderuntime.service.models import WHOLE
from coderuntime.service.routes.common import LARGEST, Served, api_router

router = api_router()


@router.get(
    "/tasks/{task_id}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
def follow_task(
    service: Served,
    task_id: str,
    after: Annotated[int, Header(alias="Last-Event-ID", ge=0, le=LARGEST), WHOLE] = 0,
) -> Response:
    """Server-sent events, until the task has ended."""
    stream = following.events(service, service.task(task_id).id, after)
    return StreamingResponse(stream, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
