"""Which of pydantic-ai's tools code can call, and what their stubs say that they return."""

import typing
from collections.abc import Mapping
from dataclasses import replace
from types import UnionType
from typing import Any

from pydantic_ai import RunContext, ToolReturn
from pydantic_ai.toolsets import ToolsetTool

from coderuntime.authoring.tools import Returned

_READ_FROM_HISTORY = ("capability-load", "tool-search")


def is_for_code(tool: ToolsetTool[Any]) -> bool:
    """External tools run in the caller's client. The framework's own take effect by being in the history."""
    return tool.tool_def.kind != "external" and tool.tool_def.tool_kind not in _READ_FROM_HISTORY


def without_search(tools: dict[str, ToolsetTool[Any]], ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
    """A `defer_loading` tool needs no search but `help`. One whose capability is not loaded is left out."""
    return {
        name: replace(tool, tool_def=replace(tool.tool_def, defer_loading=False, with_native=None))
        for name, tool in tools.items()
        if ctx.is_tool_available(tool.tool_def)
        or tool.tool_def.capability_id in (None, *ctx.active_capability_ids)
    }


def returned_by(tool: ToolsetTool[Any]) -> Mapping[str, Any] | Returned | None:
    """A function's result arrives with its Python types, where pydantic-ai's schema describes its JSON."""
    source = tool
    while hasattr(source, "source_tool"):
        source = source.source_tool
    function = getattr(getattr(getattr(source, "call_func", None), "__self__", None), "function", None)
    if "return" not in getattr(function, "__annotations__", ()):
        return tool.tool_def.return_schema  # type: ignore[no-any-return, unused-ignore]
    try:
        return Returned(_unwrapped(typing.get_type_hints(function)["return"]))
    except (NameError, TypeError):
        return None  # A stub with no type is better than one with the wrong type.


def _unwrapped(hint: Any) -> Any:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if ToolReturn in (hint, origin):
        return parts[0] if parts else Any
    return typing.Union[tuple(map(_unwrapped, parts))] if origin in (typing.Union, UnionType) else hint  # noqa: UP007
