"""Two ways to use a runtime from one coroutine, so that blocking and async callers share their logic."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Protocol, TypeVar

from coderuntime import Session
from coderuntime.api.awaiting import offload
from coderuntime.api.conversations import Block

T = TypeVar("T")


class Calling(Protocol):
    async def enter(self, stack: AsyncExitStack, block: Block) -> Session: ...
    async def method(self, owner: object, name: str, *args: Any, **options: Any) -> Any:
        """One that has an async form, as `run` has `arun`."""

    async def function(self, function: Callable[..., T], *args: Any) -> T: ...
    async def sleep(self, seconds: float) -> None: ...


class Blocking:
    """It never suspends, so `finish` can run its coroutine without an event loop."""

    async def enter(self, stack: AsyncExitStack, block: Block) -> Session:
        return stack.enter_context(block)

    async def method(self, owner: object, name: str, *args: Any, **options: Any) -> Any:
        return getattr(owner, name)(*args, **options)

    async def function(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    @staticmethod
    def finish(coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            coroutine.send(None)
        except StopIteration as ended:
            return ended.value  # type: ignore[no-any-return]
        raise AssertionError("a blocking call was suspended")


class Awaiting:
    async def enter(self, stack: AsyncExitStack, block: Block) -> Session:
        return await stack.enter_async_context(block)

    async def method(self, owner: object, name: str, *args: Any, **options: Any) -> Any:
        return await getattr(owner, f"a{name}")(*args, **options)

    async def function(self, function: Callable[..., T], *args: Any) -> T:
        return await offload(None, partial(function, *args))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
