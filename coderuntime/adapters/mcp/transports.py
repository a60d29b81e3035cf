"""The server over stdio, and over streamable HTTP behind a token."""

import hmac
import math
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
from mcp import types
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.exceptions import MCPError
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from coderuntime import ConfigError, Runtime
from coderuntime.adapters.mcp.clients import Clients
from coderuntime.adapters.mcp.server import CodeServer, transport_key

_LOCAL_PAGES = [f"http://{host}:*" for host in ("localhost", "127.0.0.1", "[::1]")]


async def serve_stdio(runtime: Runtime, *, labels: Mapping[str, str] | None = None) -> None:
    """Serve one client on standard input and output, until it hangs up."""
    code = CodeServer(runtime, max_sessions=1, idle_seconds=math.inf, labels=labels)
    try:
        async with stdio_server() as (incoming, outgoing):
            await code.server.run(incoming, outgoing, code.server.create_initialization_options())
    finally:
        with anyio.CancelScope(shield=True):
            await code.clients.close()


def http_app(
    runtime: Runtime,
    *,
    token: str,
    labels: Mapping[str, str] | None = None,
    max_sessions: int = 64,
    idle_seconds: float = 1800,
    session_handles: bool = False,
) -> Starlette:
    """An ASGI application that serves `/mcp` to whoever sends `Authorization: Bearer <token>`.

    The 2026-07-28 protocol can't tell one HTTP client from another, so there the model has to pass a
    session handle from call to call. A client that can is therefore asked to use the handshake, which has
    sessions of its own, unless `session_handles` is set.
    """
    if not re.fullmatch("[!-~]+", token):
        raise ConfigError("The token must be printable ASCII without spaces, and not empty.")
    if max_sessions < 1 or not idle_seconds > 0:
        raise ConfigError("max_sessions and idle_seconds must be above zero.")
    code = CodeServer(runtime, max_sessions=max_sessions, idle_seconds=idle_seconds, labels=labels)
    if not session_handles:
        code.server.add_request_handler("server/discover", types.RequestParams, _prefer_handshake)
    manager = StreamableHTTPSessionManager(
        code.server,
        # A page that rebinds a name has no token, so Host may be whatever a proxy makes it.
        security_settings=TransportSecuritySettings(validate_host=False, allowed_origins=_LOCAL_PAGES),
        session_idle_timeout=idle_seconds,
        max_sessions=16 * max_sessions,
    )

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        try:
            async with manager.run():
                yield
        finally:
            await code.clients.close()

    door = _Door(token, manager, code.clients)
    return Starlette(routes=[Route("/mcp", door), Route("/mcp/", door)], lifespan=lifespan)


async def _prefer_handshake(ctx: Any, params: object) -> None:
    versions = {"supported": list(HANDSHAKE_PROTOCOL_VERSIONS), "requested": ctx.protocol_version}
    message = "Use the initialize handshake, or start this server with --session-handles."
    raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, message, versions)


class _Door:
    def __init__(self, token: str, manager: StreamableHTTPSessionManager, clients: Clients) -> None:
        self._token, self._manager, self._clients = token.encode(), manager, clients

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self._token):
            refusal = "Send the server's token as `Authorization: Bearer TOKEN`."
            await PlainTextResponse(refusal, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
            return
        await self._manager.handle_request(scope, receive, send)
        if scope["method"] == "DELETE":
            await self._clients.drop(transport_key(headers.get("mcp-session-id", "")))
