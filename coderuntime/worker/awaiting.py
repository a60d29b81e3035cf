"""asyncio as models write it: `caps` calls and plain values are accepted wherever a coroutine is."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from inspect import isawaitable
from types import CoroutineType
from typing import Any

_CAPS_MODULE = "coderuntime.worker.caps"


def aio(function: Any, scheduler: Any = asyncio.gather) -> Any:
    """The awaitable form of a `caps` action whose result goes to asyncio. Anything else stays as it is."""
    if type(function).__module__ == _CAPS_MODULE and hasattr(type(function), "aio"):
        home = getattr(scheduler, "__module__", None)
        owner = getattr(scheduler, "__self__", None)
        if isinstance(owner, asyncio.AbstractEventLoop) or str(home).startswith(("asyncio.", __name__)):
            return function.aio
    return function


def awaitable(value: Any) -> Any:
    return value if type(value) is CoroutineType or isawaitable(value) else _ready(value)


async def _ready(value: Any) -> Any:
    return value


def run(main: Coroutine[Any, Any, Any], **options: Any) -> Any:
    """`asyncio.run`, which also works below a top-level `await`: the outer loop waits meanwhile."""
    outer = asyncio._get_running_loop()
    if outer is None:
        return asyncio.run(main, **options)
    task = asyncio.current_task()
    if task is not None:
        asyncio._leave_task(outer, task)
    asyncio._set_running_loop(None)
    try:
        return asyncio.run(main, **options)
    finally:
        asyncio._set_running_loop(outer)
        if task is not None:
            asyncio._enter_task(outer, task)


def gather(*values: Any, return_exceptions: bool = False) -> Any:
    return asyncio.gather(*map(awaitable, values), return_exceptions=return_exceptions)


def create_task(coro: Any, **options: Any) -> Any:
    return asyncio.create_task(awaitable(coro), **options)


def ensure_future(coro_or_future: Any, **options: Any) -> Any:
    return asyncio.ensure_future(awaitable(coro_or_future), **options)


def shield(arg: Any) -> Any:
    return asyncio.shield(awaitable(arg))


async def wait_for(fut: Any, timeout: float | None) -> Any:
    return await asyncio.wait_for(awaitable(fut), timeout)


async def wait(fs: Iterable[Any], **options: Any) -> Any:
    return await asyncio.wait([ensure_future(each) for each in fs], **options)


def as_completed(fs: Iterable[Any], **options: Any) -> Any:
    # asyncio would start them in the order of their addresses, which no replay can repeat.
    return asyncio.as_completed([ensure_future(each) for each in fs], **options)


class TaskGroup(asyncio.TaskGroup):
    def create_task(self, coro: Any, **options: Any) -> Any:
        return super().create_task(awaitable(coro), **options)


_REPLACED: tuple[Callable[..., Any], ...] = (
    run, gather, create_task, ensure_future, shield, wait_for, wait, as_completed, TaskGroup,
)  # fmt: skip
REPLACEMENTS = {each.__name__: each for each in _REPLACED}
