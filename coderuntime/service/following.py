"""Waiting on a task without a thread: until it stops, or event by event."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from starlette.concurrency import run_in_threadpool

from coderuntime.core.errors import StoreUnavailable
from coderuntime.service.access import Access
from coderuntime.service.feeds import Feeds
from coderuntime.service.rows import FINAL
from coderuntime.service.service import Service

T = TypeVar("T")
_KEEP_ALIVE_SECONDS = 15
_GATHER_SECONDS = 0.02


async def once_stopped(
    access: Access, feeds: Feeds, task_id: str, seconds: float, answer: Callable[[], T]
) -> T:
    """Call `answer` on a thread once the task has paused or ended, or else after `seconds`."""

    def if_stopped() -> T | None:
        return None if access.status(task_id) in ("queued", "running") else answer()

    seen = False  # Until then it may be another's task, and a wait would tell that it exists.
    with feeds.watching(task_id, output=False) as news, contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while seconds and not feeds.closed:
                news.clear()
                running = seen and task_id in feeds.live
                if not running and (given := await run_in_threadpool(if_stopped)) is not None:
                    return given
                seen = True
                await news.wait()
    return await run_in_threadpool(answer)


async def events(service: Service, task_id: str, after: int) -> AsyncIterator[str]:
    """Server-sent events, from the one that follows `after` until the task has ended.

    They end early if the store fails, and the reader's next request then says why.
    """
    feeds, told = service.feeds, ""
    with feeds.watching(task_id, output=True) as news, contextlib.suppress(StoreUnavailable):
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


async def events_and_review(service: Service, task_id: str, after: int) -> AsyncIterator[str]:
    """The task's events, and then each state of its staged changes until they wait no more."""
    async for part in events(service, task_id, after):
        yield part
    feeds, told = service.feeds, None
    with feeds.watching(task_id, output=False) as news, contextlib.suppress(StoreUnavailable):
        while not feeds.closed:
            news.clear()
            if (task := await run_in_threadpool(service.store.task, task_id)) is None or not task.outcome:
                return
            if task.outcome != told:
                yield f"event: review\ndata: {(told := task.outcome)}\n\n"
            if not task.unreviewed:
                return
            while not await _within(news, _KEEP_ALIVE_SECONDS):
                yield ": still here\n\n"


async def _within(news: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(news.wait(), seconds)
    return news.is_set()
