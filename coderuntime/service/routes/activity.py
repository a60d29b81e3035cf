"""What a task is doing, and what it has done."""

from typing import Annotated, Any

from fastapi import Header, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from coderuntime.service import following, history
from coderuntime.service.feeds import Feed
from coderuntime.service.live import fill_in, live_entries
from coderuntime.service.models import WHOLE
from coderuntime.service.routes.common import LARGEST, Seen, Served, api_router, reply
from coderuntime.service.rows import FINAL

router = api_router()


class History(BaseModel):
    entries: list[dict[str, Any]] = Field(description="One whose `key` came before replaces the earlier.")
    live: list[dict[str, Any]] = Field(description="What is under way, and not in the log yet.")
    cursor: str | None = Field(description="Pass it to get what follows, now or later.")
    more: bool = Field(description="Whether something follows already.")


@router.get("/tasks/{task_id}/history", response_model=History)
def get_history(
    service: Served,
    access: Seen,
    task_id: str,
    cursor: Annotated[str | None, Query(max_length=100)] = None,
    limit: Annotated[int, Query(ge=1, le=2000, description="Records of the log to read."), WHOLE] = 1000,
) -> Response:
    """The task's steps, code, output and calls, from its log."""
    log = service.logs.log(access.task(task_id).session_id)
    size, task = log.size(), access.task(task_id)  # In this order, no later task wrote before `size`.
    first, end = task.log_start, task.log_end if task.status in FINAL else size
    if first is None or end is None:
        return reply({"entries": [], "live": [], "cursor": None, "more": False})
    start = history.Cursor.parse(cursor, log, first, end) if cursor else history.Cursor(first, first)
    page, live = history.Page(log, start, end, limit, task.status), []
    running, feed = task.status == "running", service.feeds.live.get(task.id)
    # What another server has published may lack a text's end, which only a live entry can get later.
    if page.withheld and (whole := feed if running else Feed(task.events)):
        fill_in(whole, page.withheld)
    if running and not page.more and (feed := feed or service.stored_feed(task.id, 0)[1]):
        live = live_entries(feed, page)
    return reply({"entries": page.entries, "live": live, "cursor": str(page.cursor), "more": page.more})


@router.get(
    "/tasks/{task_id}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
def follow_task(
    service: Served,
    access: Seen,
    task_id: str,
    after: Annotated[int, Header(alias="Last-Event-ID", ge=0, le=LARGEST), WHOLE] = 0,
    review: Annotated[bool, Query(description="Stay while its staged changes wait.")] = False,
) -> Response:
    """Server-sent events, until the task has ended."""
    stream = (following.events_and_review if review else following.events)(
        service, access.task(task_id).id, after
    )
    return StreamingResponse(stream, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
