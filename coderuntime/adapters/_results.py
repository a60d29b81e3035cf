"""A tool's result on its way to the gate, which converts what can cross and names what can't."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from io import IOBase
from typing import Any

from coderuntime import Limits, pictures
from coderuntime.authoring.async_generators import collected

Convert = Callable[[Any], Any]
"""Gives what stands for a part of a result, such as the framework's own type for an image, or else None."""


def delivered(result: Any, convert: Convert | None, limits: Limits) -> Any:
    """The result, or an awaitable of it. What a generator yields is converted item by item."""
    if inspect.isawaitable(result):
        return _awaited(result, convert, limits)
    if isinstance(result, AsyncIterator):
        return collected(result, limits, convert=partial(_converted, convert=convert))
    if convert and isinstance(result, Iterator) and not isinstance(result, IOBase):
        return _each_converted(result, convert)
    return _converted(result, convert)


async def _awaited(pending: Awaitable[Any], convert: Convert | None, limits: Limits) -> Any:
    result = delivered(await pending, convert, limits)
    return await result if inspect.isawaitable(result) else result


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
