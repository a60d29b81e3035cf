"""The asyncio driver: the blocking one on a thread, with handlers and events sent back to the loop."""

import contextlib
import contextvars
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from coderuntime.core import logs
from coderuntime.core.results import Event
from coderuntime.core.threads import Threads

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
OnEvent = Callable[[Event], Any]


def running_loop() -> "AbstractEventLoop":
    import asyncio

    return asyncio.get_running_loop()


async def offload(threads: Threads, job: Callable[[], T], on_cancel: Callable[[], object] | None = None) -> T:
    """If the awaiting task is cancelled, it still waits for the job, so that nothing happens after it."""
    import asyncio

    loop = asyncio.get_running_loop()
    ended = asyncio.Event()
    outcome: list[Any] = []

    def work() -> None:
        try:
            outcome.extend((job(), None))
        except BaseException as error:
            outcome.extend((None, error))
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set)

    threads.start(partial(contextvars.copy_context().run, work))
    cancelled = None
    while not ended.is_set():
        try:
            await ended.wait()
        except asyncio.CancelledError as error:
            cancelled = error
            if on_cancel is not None:
                on_cancel()
    if cancelled is not None or outcome[1] is not None:
        raise cancelled or outcome[1]
    return outcome[0]  # type: ignore[no-any-return]


def listener(on_event: OnEvent | None, threads: Threads, loop: "AbstractEventLoop | None") -> OnEvent | None:
    """`on_event`, made safe to call from any thread: one event at a time, and never raising."""
    if on_event is None:
        return None
    turn = threading.RLock()

    def deliver(event: Event) -> None:
        try:
            with turn:
                done = on_event(event)
            if hasattr(done, "__await__"):
                threads.submit(done, loop)
        except Exception:
            logs.logger().exception("on_event failed")

    def post(event: Event) -> None:
        assert loop is not None
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(deliver, event)

    return deliver if loop is None else post
