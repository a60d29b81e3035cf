"""Waiting on a task without a thread: until it stops, or event by event."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator

from starlette.concurrency import run_in_threadpool

from coderuntime.core.errors import StoreUnavailable
from coderuntime.service.rows import FINAL
from coderuntime.service.service import Service

_KEEP_ALIVE_SECONDS = 15
_GATHER_SECONDS = 0.02


async def stopped(service: Service, task_id: str, seconds: float) -> None:
    """Wait until the task has paused or ended, but for no more than `seconds`."""
    feeds = service.feeds
    with feeds.watching(task_id) as news, contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not feeds.closed:
                news.clear()
                if task_id not in feeds.live:
                    status = await run_in_threadpool(service.store.status, task_id)
                    if status not in ("queued", "running"):
                        return
                await news.wait()


async def events(service: Service, task_id: str, after: int) -> AsyncIterator[str]:
    """Server-sent events, from the one that follows `after` until the task has ended.

    They end early if the store fails, and the reader's next request then says why.
    """
    feeds, told = service.feeds, ""
    with feeds.watching(task_id) as news, contextlib.suppress(StoreUnavailable):
        while not feeds.closed:
            news.clear()
            status: str | None = "running"
            if (feed := feeds.live.get(task_id)) is None:
                status, feed = await run_in_threadpool(service.stored_feed, task_id, after)
            if status is None:
                return
            entries, dropped = feed.after(after) if feed else ([], None)
            parts = [f"id: {each.id}\nevent: {each.kind}\ndata: {each.data}\n\n" for each in entries]
            if dropped is not None:
                parts.insert(0, f"id: 0\nevent: reset\ndata: {json.dumps({'dropped': dropped})}\n\n")
            after = entries[-1].id if entries else after if dropped is None else 0
            if status != told or status == "paused":  # A paused task's news is an answer.
                parts.append(f"event: status\ndata: {json.dumps({'status': status})}\n\n")
            yield "".join(parts)
            if (told := status) in FINAL:
                return
            while not await _within(news, _KEEP_ALIVE_SECONDS):
                yield ": still here\n\n"
            await asyncio.sleep(_GATHER_SECONDS)


async def _within(news: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(news.wait(), seconds)
    return news.is_set()
