"""What an MCP server sends, as the plain values that a snippet gets."""

import base64
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client, types
from mcp.shared.exceptions import MCPError

from coderuntime import CapabilityError
from coderuntime.pictures import beside, records_in

_MOST_PAGES = 1000


async def tools(client: Client) -> list[types.Tool]:
    return await _pages(client.list_tools, "tools") if client.server_capabilities.tools else []


async def resources(client: Client) -> list[dict[str, str]]:
    listed = await _pages(client.list_resources, "resources")
    templates = await _pages(client.list_resource_templates, "resource_templates")
    return [
        {
            "uri": str(getattr(each, "uri", None) or each.uri_template),
            "name": each.name,
            "description": each.description or "",
            "mime_type": each.mime_type or "",
        }
        for each in (*listed, *templates)
    ]


async def _pages(fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    found: list[Any] = []
    cursors: list[str | None] = [None]
    while True:
        try:
            page = await fetch(cursor=cursors[-1])
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and not found:
                return []
            raise
        found += getattr(page, field)
        if not page.next_cursor:
            return found
        if page.next_cursor in cursors or len(cursors) >= _MOST_PAGES:
            raise CapabilityError(f"its list of {field} never ends")
        cursors.append(page.next_cursor)


def tool_value(result: types.CallToolResult) -> Any:
    """The structured result and any pictures beside it, else the text, else a dict for each block."""
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    if result.is_error:
        raise CapabilityError("\n".join(texts) or str(result.structured_content or "The tool failed."))
    if result.structured_content is not None:
        images = records_in([_block(block) for block in result.content])
        return beside(result.structured_content, images)
    if len(texts) == len(result.content):
        return "\n".join(texts)
    return [_block(block) for block in result.content]


def resource_value(result: types.ReadResourceResult) -> Any:
    """Text or bytes, or a dict for each part if there are several."""
    if len(result.contents) != 1:
        return [_block(part) for part in result.contents]
    part = result.contents[0]
    return part.text if isinstance(part, types.TextResourceContents) else base64.b64decode(part.blob)


def _block(block: Any) -> dict[str, Any]:
    if isinstance(block, types.EmbeddedResource):
        return {"type": "resource", **_block(block.resource)}
    fields: dict[str, Any] = block.model_dump(mode="json", exclude_none=True, exclude={"meta", "annotations"})
    for name in fields.keys() & {"data", "blob"}:
        fields["data"] = base64.b64decode(fields.pop(name))
    return fields
