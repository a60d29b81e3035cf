"""A tool's result on its way to the gate, which converts what can cross and names what can't."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import AsyncExitStack, suppress
from io import IOBase
from typing import Any

from coderuntime import Limits, pictures
from coderuntime.core.wire import values

_LEAST_BYTES, _ITEMS_A_TURN = 8, 256

Convert = Callable[[Any], Any]
"""Gives what stands for a part of a result, such as the framework's own type for an image, or else None."""


def delivered(result: Any, convert: Convert | None, limits: Limits) -> Any:
    """The result, or an awaitable of it. What a generator yields is converted item by item."""
    if inspect.isawaitable(result):
        return _awaited(result, convert, limits)
    if isinstance(result, AsyncIterator):
        return _collected(result, convert, limits)
    if convert and isinstance(result, Iterator) and not isinstance(result, IOBase):
        return _each_converted(result, convert)
    return _converted(result, convert)


async def _awaited(pending: Awaitable[Any], convert: Convert | None, limits: Limits) -> Any:
    result = delivered(await pending, convert, limits)
    return await result if inspect.isawaitable(result) else result


async def _collected(items: AsyncIterator[Any], convert: Convert | None, limits: Limits) -> list[Any]:
    """It may be endless, so it is measured as it arrives."""
    found: list[Any] = []
    size = 0
    async with AsyncExitStack() as stack:
        if inspect.isasyncgen(items):
            stack.push_async_callback(items.aclose)
        async for item in items:
            try:
                plain = _converted(item, convert)
                data = values.encode(plain, limits.value_bytes, limits.depth, rich=True, consume=True)
            except values.Unsupported as error:
                error.steps = f"[{len(found)}]{error.steps}"
                raise
            if (size := size + max(len(data), _LEAST_BYTES)) > limits.value_bytes:
                raise values.TooLarge(f"it yields more than the limit value_bytes ({limits.value_bytes:,})")
            found.append(values.decode(data))
            if not len(found) % _ITEMS_A_TURN:
                await asyncio.sleep(0)  # One that never waits must not keep the application's loop.
    return found


def _each_converted(items: Iterator[Any], convert: Convert) -> Iterator[Any]:
    try:
        for item in items:
            yield _converted(item, convert)
    finally:
        if isinstance(items, Generator):
            items.close()


def _converted(value: Any, convert: Convert | None) -> Any:
    with suppress(RecursionError):  # The gate refuses such a value in its own words.
        return pictures.replaced(value, convert) if convert else value
    return value
