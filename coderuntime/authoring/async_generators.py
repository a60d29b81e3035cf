"""A handler that is an async generator, as one that returns the list of its items."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

from coderuntime.authoring.context import Context
from coderuntime.authoring.scope import Scope
from coderuntime.core.binding.action import Bound
from coderuntime.core.errors import ConfigError
from coderuntime.core.gate.handlers import too_many_items
from coderuntime.core.limits import Limits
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
        return await collected(items, ctx.limits, max_items) if hasattr(items, "__aiter__") else items

    return collect


async def collected(
    items: Any, limits: Limits, max_items: int | None = None, convert: Callable[[Any], Any] | None = None
) -> list[Any]:
    """It may be endless, so it is measured as it arrives. However that ends, it is closed."""
    try:
        return await _gathered(items, limits.value_bytes, limits.depth, max_items, convert)
    finally:
        if hasattr(items, "aclose"):
            await items.aclose()


async def _gathered(
    items: Any, most: int, depth: int, max_items: int | None, convert: Callable[[Any], Any] | None
) -> list[Any]:
    """Each item is copied before the next is asked for, which may change it."""
    import asyncio

    gathered: list[Any] = []
    size = 0
    async for each in items:
        if len(gathered) == max_items:
            raise too_many_items(max_items)
        try:
            data = values.encode(convert(each) if convert else each, most, depth, rich=True, consume=True)
        except values.Unsupported as error:
            error.steps = f"[{len(gathered)}]{error.steps}"
            raise
        if (size := size + max(len(data), _LEAST_BYTES)) > most:
            raise values.TooLarge(f"it yields more than the limit value_bytes ({most:,} bytes)")
        gathered.append(values.decode(data))
        if not len(gathered) % _ITEMS_PER_TURN:  # One that never waits would hold the loop past its timeout.
            await asyncio.sleep(0)
    return gathered
