"""A handler that is an async generator, as one that returns the list of its items."""

import inspect
import typing
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from coderuntime.authoring.context import Context
from coderuntime.authoring.scope import Scope
from coderuntime.core.binding.action import Bound
from coderuntime.core.errors import ConfigError
from coderuntime.core.gate.handlers import too_many_items
from coderuntime.core.wire import values

_ITEMS_PER_TURN = 256
_LEAST_BYTES = 8  # What value_bytes counts for an element.


def as_list_hint(scope: Scope, hint: Any) -> Any:
    """`list[int]` for `AsyncIterator[int]`."""
    try:
        parts = typing.get_args(scope.resolve(hint))
    except ConfigError:
        return hint  # Reported when its shape is read.
    return list[parts[0]] if parts else list  # type: ignore[valid-type]


def collecting(invoke: Bound, max_items: int | None) -> Bound:
    async def collect(args: Mapping[str, Any], ctx: Context) -> Any:
        items = invoke(args, ctx)  # A decorator may await it, or have gathered it already.
        items = await items if inspect.isawaitable(items) else items
        if not hasattr(items, "__aiter__"):
            return items
        async with AsyncExitStack() as opened:
            if hasattr(items, "aclose"):
                opened.push_async_callback(items.aclose)
            return await _gathered(items, ctx.limits.value_bytes, ctx.limits.depth, max_items)

    return collect


async def _gathered(items: Any, most: int, depth: int, max_items: int | None) -> list[Any]:
    """Each item is copied before the next is asked for, which may change it."""
    import asyncio

    gathered: list[Any] = []
    size = 0
    async for each in items:
        if len(gathered) == max_items:
            raise too_many_items(max_items)
        try:
            data = values.encode(each, most, depth, rich=True, consume=True)
        except values.Unsupported as error:
            error.steps = f"[{len(gathered)}]{error.steps}"
            raise
        if (size := size + max(len(data), _LEAST_BYTES)) > most:
            raise values.TooLarge(f"it yields more than the limit value_bytes ({most:,} bytes)")
        gathered.append(values.decode(data))
        if not len(gathered) % _ITEMS_PER_TURN:  # One that never waits would hold the loop past its timeout.
            await asyncio.sleep(0)
    return gathered
