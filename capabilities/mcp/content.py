"""What an MCP server sends, as the plain values that a snippet gets."""

import base64
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from jsonschema import SchemaError
from mcp import Client, types
from mcp.shared.exceptions import MCPError
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from coderuntime import CapabilityError
from coderuntime.pictures import beside, records_in

_MOST_PAGES = 1000


async def tools(client: Client) -> list[types.Tool]:
    return await _pages(client.list_tools, "tools") if client.server_capabilities.tools else []


async def mend_listing(malformed: dict[str, str], message: Any, call_next: Any) -> Any:
    """Middleware. The SDK refuses a whole page for one malformed tool, so that one goes to `malformed`."""
    page = await call_next(message)
    if message.method != "tools/list" or not isinstance(page.get("tools"), list):
        return page
    kept = []
    for tool in page["tools"]:
        try:
            validate_server_result("tools/list", message.context.protocol_version, {**page, "tools": [tool]})
            problem = "" if tool["name"] else "its name is empty"
        except ValidationError as error:
            if (first := error.errors()[0])["loc"][0] != "tools":
                raise
            problem = f"{'.'.join(map(str, first['loc'][2:]))}: {first['msg']}"
        if problem:
            name = str(tool.get("name") if isinstance(tool, dict) else None)
            malformed[name] = f"The tool {name!r} breaks the protocol ({problem})."
        else:
            kept.append(tool)
    return {**page, "tools": kept}


async def call(client: Client, tool: str, args: dict[str, Any], progress: Any) -> types.CallToolResult:
    result = await client.call_tool(tool, args, progress_callback=progress)
    try:
        if not result.is_error:
            await client.session.validate_tool_result(tool, result)
    except RuntimeError as error:
        # The SDK can't read every valid schema, such as one with `\p{L}`. That is no fault of the result.
        if not isinstance(error.__cause__, SchemaError):
            raise
    return result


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
            if error.code == types.INVALID_PARAMS and cursors[-1] == "":  # It was meant as the end.
                return found
            raise
        found += [each for each in getattr(page, field) if cursors[-1] != "" or each not in found]
        # An empty cursor is a cursor. But some servers end every page with one, so a second one is the end.
        if page.next_cursor is None or page.next_cursor == cursors[-1] == "":
            return found
        if page.next_cursor in cursors or len(cursors) >= _MOST_PAGES:
            raise CapabilityError(f"its list of {field} never ends")
        cursors.append(page.next_cursor)


def tool_value(result: types.CallToolResult, parse_json: bool) -> Any:
    """The structured result and any pictures beside it, else the text, else a dict for each block."""
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    if result.is_error:
        raise CapabilityError("\n".join(texts) or str(result.structured_content or "The tool failed."))
    if result.structured_content is not None:
        images = records_in([_block(block) for block in result.content])
        return beside(result.structured_content, images)
    if len(texts) == len(result.content):
        return _parsed(texts) if parse_json else "\n".join(texts)
    return [_block(block) for block in result.content]


def _parsed(texts: list[str]) -> Any:
    """Only objects and arrays, since the text "42" may well be meant as text."""
    with suppress(ValueError, RecursionError):
        values = [json.loads(text) for text in texts]
        if values and all(isinstance(value, dict | list) for value in values):
            return values[0] if len(values) == 1 else values
    return "\n".join(texts)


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
