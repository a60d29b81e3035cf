"""Crossing between blocking and asynchronous code. Every async form is the blocking one on a thread.

asyncio is imported where it is used, since a program that only blocks should not pay for loading it.
"""

import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from coderuntime.core import logs
from coderuntime.core.results import Event
from coderuntime.core.threads import Threads

if TYPE_CHECKING:
    import asyncio
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

T = TypeVar("T")
OnEvent = Callable[[Event], Any]
Stop = Callable[[], object]
_STOP_AGAIN_SECONDS = 0.05


def running_loop() -> "AbstractEventLoop":
    import asyncio

    return asyncio.get_running_loop()


def spawn(job: Callable[[], T]) -> "Future[T]":
    """Run `job` on a thread of its own. Unlike a pool's, one that hangs holds up nothing else."""
    from concurrent.futures import Future

    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    _start(None, job, future.set_result, future.set_exception)
    return future


async def offload(
    threads: Threads | None,
    job: Callable[[], T],
    on_cancel: Stop | None = None,
    *,
    undo: Callable[[T], object] | None = None,
) -> T:
    """Await `job` on one of `threads`, or on a new thread.

    A task that is cancelled still waits for the job, so that nothing happens after it. Nobody then gets
    what the job opened, so `undo` is called to close it.
    """
    work = _begin(threads, job)
    try:
        await finish(work, on_cancel)
    except BaseException:
        if work.done() and work.exception() is None and undo is not None:
            await clean_up(threads, partial(undo, work.result()))
        raise
    return work.result()


async def clean_up(threads: Threads | None, job: Callable[[], object]) -> None:
    """`offload`, for a job that frees something. Where no thread can start, it blocks the loop instead."""
    try:
        work = _begin(threads, job)
    except RuntimeError:
        job()
    else:
        await finish(work)
        work.result()


async def finish(work: "asyncio.Future[Any]", stop: Stop | None = None) -> None:
    """Wait until `work` is done, however often this task is cancelled. Only then raise the cancellation."""
    import asyncio

    cancelled = None
    while not work.done():
        try:
            if cancelled and stop is not None:
                stop()  # Again and again, as the work may not have begun.
            await asyncio.wait([work], timeout=_STOP_AGAIN_SECONDS if cancelled else None)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        if not work.cancelled():
            work.exception()  # Seen, or asyncio would log it.
        raise cancelled


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Await the application's function, `def` or `async def`. It may hang, so a cancel does not wait."""
    import asyncio

    if inspect.iscoroutinefunction(function):
        return await function(*args)
    return await settled(await asyncio.wrap_future(spawn(partial(function, *args))))


async def settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def block(start: Callable[[], Coroutine[Any, Any, T]], stop: Stop) -> T:
    """Run a coroutine to its end, also where a loop is already running, as in a notebook."""
    import asyncio

    work = spawn(lambda: asyncio.run(start()))
    try:
        return work.result()
    except BaseException:
        if not work.done():  # Ctrl-C: let the task write its last record first.
            stop()
            work.exception()
        raise


@dataclass(frozen=True, slots=True)
class WithPictures:
    """An `on_event` that also gets `picture` events.

    They have neither text nor a call, and a listener that did not ask for them may count on one of those.
    """

    on_event: Callable[[Any], Any]

    def __call__(self, event: Any) -> Any:
        return self.on_event(event)


def wants(on_event: object, event: Event) -> bool:
    return event.kind != "picture" or isinstance(on_event, WithPictures)


def listener(on_event: OnEvent | None, threads: Threads, loop: "AbstractEventLoop | None") -> OnEvent | None:
    """`on_event`, made safe to call from any thread: one event at a time, and never raising."""
    if on_event is None:
        return None
    turn = threading.RLock()

    def deliver(event: Event) -> None:
        try:
            with turn:
                done: Any = wants(on_event, event) and on_event(event)
            if hasattr(done, "__await__"):
                threads.submit(done, loop)
        except Exception:
            logs.logger().exception("on_event failed")

    def post(event: Event) -> None:
        assert loop is not None
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(deliver, event)

    return deliver if loop is None else post


def _begin(threads: Threads | None, job: Callable[[], T]) -> "asyncio.Future[T]":
    loop = running_loop()
    work: asyncio.Future[T] = loop.create_future()

    def post(settle: Callable[[Any], None], outcome: object) -> None:
        if isinstance(outcome, StopIteration):  # A future refuses it, and would never be done.
            outcome = RuntimeError("A function raised StopIteration.")
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(settle, outcome)

    _start(threads, job, partial(post, work.set_result), partial(post, work.set_exception))
    return work


def _start(
    threads: Threads | None,
    job: Callable[[], T],
    succeeded: Callable[[T], object],
    failed: Callable[[BaseException], object],
) -> None:
    def work() -> None:
        try:
            value = job()
        except BaseException as error:
            failed(error)
        else:
            succeeded(value)

    in_context = partial(contextvars.copy_context().run, work)
    if threads is None:
        threading.Thread(target=in_context, name="coderuntime", daemon=True).start()
    else:
        threads.start(in_context)
