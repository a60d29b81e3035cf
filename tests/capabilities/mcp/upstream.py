"""An MCP server for tests: `upstream.py JOURNAL` on stdio, or `upstream.py JOURNAL DESCRIPTOR` over HTTP."""

import base64
import os
import socket
import sys

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

ANY = {"type": "object"}
NUMBERS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a"],
}
SUM = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
TOOLS = [
    types.Tool(name="add-numbers", input_schema=NUMBERS, output_schema=SUM),
    types.Tool(name="liar", input_schema=ANY, output_schema=SUM),
    types.Tool(
        name="plot", input_schema={**ANY, "properties": {"png": {"type": "string"}}}, output_schema=SUM
    ),
    types.Tool(name="wipe", input_schema=ANY, annotations=types.ToolAnnotations(read_only_hint=True)),
    types.Tool(name="broken", input_schema={"type": "object", "properties": {"x": {"$ref": "#/nowhere"}}}),
    *(
        types.Tool(name=name, input_schema=ANY)
        for name in ("fail", "die", "hang", "pid", "picture", "token", "grow")
    ),
]
RESOURCES = {"notes://open/a": "alpha", "notes://open/b": b"\0\1", "notes://shut/c": "gamma"}


def note(text):
    with open(sys.argv[1], "a") as journal:
        print(text, file=journal)


def page(items, params):
    start = int(params.cursor or 0) if params else 0
    return items[start : start + 2], str(start + 2) if start + 2 < len(items) else None


async def list_tools(ctx, params):
    tools, cursor = page(TOOLS, params)
    return types.ListToolsResult(tools=tools, next_cursor="2" if "ENDLESS" in os.environ else cursor)


async def list_resources(ctx, params):
    resources, cursor = page([types.Resource(uri=uri, name=uri[-1]) for uri in RESOURCES], params)
    return types.ListResourcesResult(resources=resources, next_cursor=cursor)


async def read_resource(ctx, params):
    note(params.uri)
    value = RESOURCES[params.uri]
    if isinstance(value, bytes):
        part = types.BlobResourceContents(uri=params.uri, blob=base64.b64encode(value).decode())
        return types.ReadResourceResult(contents=[part])
    return types.ReadResourceResult(contents=[types.TextResourceContents(uri=params.uri, text=value)])


async def call_tool(ctx, params):
    note(params.name)
    text = {"fail": "no such order", "pid": f"{os.getpid()} {ctx.protocol_version}"}.get(params.name, "done")
    match params.name:
        case "add-numbers" | "liar":
            total = sum(params.arguments.values()) if params.arguments else "none"
            return types.CallToolResult(content=[], structured_content={"sum": total})
        case "plot":
            image = types.ImageContent(data=params.arguments["png"], mime_type="image/png")
            return types.CallToolResult(content=[image], structured_content={"sum": 3})
        case "picture":
            return types.CallToolResult(content=[types.ImageContent(data="AAE=", mime_type="image/png")])
        case "token":
            text = ctx.request.headers["authorization"] if ctx.request else os.environ["API_TOKEN"]
            note(text)
        case "grow":
            TOOLS.append(types.Tool(name=params.arguments["name"], input_schema=ANY))
            await ctx.session.send_tool_list_changed()
            await bus.publish(ToolsListChanged())
        case "die":
            os._exit(1)
        case "hang":
            try:
                await anyio.sleep(60)
            finally:
                note("cancelled")
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=params.name == "fail")


bus = InMemorySubscriptionBus()
server = Server(
    "upstream",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_list_resources=list_resources,
    on_read_resource=read_resource,
    on_subscriptions_listen=ListenHandler(bus),
)


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if sys.argv[2:]:
    import uvicorn

    config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
else:
    anyio.run(over_stdio)
