"""Crossing between blocking and asynchronous code."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def start(function: Callable[[], T]) -> Future[T]:
    """Run `function` on a thread of its own. Unlike a pool's, one that hangs holds up nothing else."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(work,), name="coderuntime-agent", daemon=True).start()
    return future


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Await a function that may be `def` or `async def`, without blocking the loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    value = await asyncio.wrap_future(start(lambda: function(*args)))
    return await value if inspect.isawaitable(value) else value


async def finish(work: "asyncio.Future[T]", stop: Callable[[], object]) -> T:
    """Await work that has effects. If cancelled, stop it and wait for its end, so that none comes later."""
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        while not work.done():
            stop()  # Again and again, as the work may not have begun.
            await asyncio.wait([work], timeout=0.05)
        if not work.cancelled():
            work.exception()  # Seen, or asyncio would log it.
        raise


def block(coroutine: Coroutine[Any, Any, T], stop: Callable[[], object]) -> T:
    """Run a coroutine to its end, also where a loop is already running, as in a notebook."""
    work = start(lambda: asyncio.run(coroutine))
    try:
        return work.result()
    except BaseException:
        if not work.done():  # Ctrl-C: let the task write its last record first.
            stop()
            work.exception()
        raise
