"""The MCP server: whose call this is, and how each protocol version carries a question to its user."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS

from coderuntime import ApprovalRequest, CodeRuntimeError, Event, Runtime, SessionError, __version__, pictures
from coderuntime.adapters.mcp import menu, questions
from coderuntime.adapters.mcp.clients import Client, ClientRun, Clients, Waiting
from coderuntime.text import visible

Request = ServerRequestContext[Any, Any]
Answer = types.CallToolResult | types.InputRequiredResult

_HANDLE = "handle "
_STALE = (
    "This answer matches no open question: it was used already, has expired, or is for another call. "
    "Nothing more was run. The snippet may have had effects before it asked, so check before you repeat it."
)


def transport_key(session_id: str) -> str:
    return f"transport {session_id}"


class CodeServer:
    def __init__(
        self, runtime: Runtime, *, max_sessions: int, idle_seconds: float, labels: Mapping[str, str] | None
    ) -> None:
        self._runtime = runtime
        self._labels = labels or {}
        self.clients = Clients(runtime, max_sessions, idle_seconds, self._labels)
        self.server: Server[Any] = Server(
            "coderuntime", version=__version__, on_list_tools=self._list_tools, on_call_tool=self._call_tool
        )

    async def _list_tools(self, ctx: Request, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=menu.tools(self._runtime, self._labels, handles=_connection(ctx) is None)
        )

    async def _call_tool(self, ctx: Request, params: types.CallToolRequestParams) -> Answer:
        wanted = {menu.RUN: "code", menu.SEARCH: "query"}.get(params.name)
        if wanted is None:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name[:80]!r}. Use {menu.RUN}.")
        text = (params.arguments or {}).get(wanted)
        if not isinstance(text, str):
            return _text(f"{params.name} needs the argument {wanted}, a string.", failed=True)
        if params.name == menu.SEARCH:
            return _text(menu.search(self._runtime, self._labels, text))
        try:
            async with self.clients.calling(self._key(ctx, params)) as client:
                return await self._run(ctx, params, client, text)
        except CodeRuntimeError as error:
            return _text(str(error), failed=True)

    def _key(self, ctx: Request, params: types.CallToolRequestParams) -> str:
        key = _connection(ctx)
        if key is None and (handle := (params.arguments or {}).get("session")):
            key = f"{_HANDLE}{handle}"
            if not self.clients.knows(key):
                raise SessionError("There is no such session. Leave `session` out to start a new one.")
        if params.request_state is None:
            return key or _HANDLE + secrets.token_urlsafe(16)
        holder = self.clients.holder(params.request_state)
        # A first call has no handle to send back, so there the ticket alone shows whose run it is.
        if holder is None or not (holder.key == key if key else holder.anonymous):
            raise SessionError(_STALE)
        return holder.key

    async def _run(
        self, ctx: Request, params: types.CallToolRequestParams, client: Client, code: str
    ) -> Answer:
        name = _name(ctx)
        if params.request_state is None:
            run = await self.clients.start(client, code, name)
            client.anonymous = _connection(ctx) is None and not (params.arguments or {}).get("session")
        elif client.run and client.run.ticket == params.request_state and client.run.code == code:
            run = client.run
            run.ticket = None
            response = (params.input_responses or {}).get(run.shown[-1])
            run.answer(run.shown[-1], questions.approval(response, name))
        else:
            raise SessionError(_STALE)
        report = _reporter(ctx)
        try:
            while waiting := await run.question(report):
                if not questions.can_ask(ctx.session.client_capabilities):
                    run.answer(waiting[0].id, questions.CANNOT_ASK)
                elif ctx.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
                    await _elicit(ctx, run, waiting)
                elif len(run.shown) >= questions.MOST_ROUNDS:
                    run.answer(waiting[0].id, questions.TOO_MANY)
                else:
                    return _input_required(run, waiting[0])
        except BaseException:
            run.cancel()
            raise
        if run.task.cancelled():
            raise SessionError("The session has ended, and its snippet was cancelled.")
        result = run.task.result()
        notes, client.notes = client.notes, []
        answer = _text(
            "\n".join([*(f"[{note}]" for note in notes), result.observation]), failed=not result.ok
        )
        for each in result.outputs:
            answer.content.append(types.ImageContent(data=pictures.base64(each), mime_type=each.mime))
        answer.meta = {"coderuntime/log": result.session_id}
        if client.key.startswith(_HANDLE):
            answer.meta["coderuntime/session"] = handle = client.key.removeprefix(_HANDLE)
            answer.content.append(
                types.TextContent(text=f'[Pass session="{handle}" to keep these variables.]')
            )
        return answer


def _reporter(ctx: Request) -> Callable[[Event], Awaitable[None]]:
    """A request's progress must always rise, though each call of its snippet counts from its own start."""
    sent = -1.0

    async def report(event: Event) -> None:
        nonlocal sent
        assert event.call is not None
        done = event.done
        sent, total = (done, event.total) if done is not None and done > sent else (sent + 1, None)
        message = visible(f"{event.call.name}: {event.text}", one_line=True)
        await ctx.session.report_progress(sent, total, message)

    return report


async def _elicit(ctx: Request, run: ClientRun, waiting: Waiting) -> None:
    request, answered = waiting
    form = questions.question(request)
    asking = asyncio.create_task(ctx.session.elicit_form(form.message, form.requested_schema, ctx.request_id))
    try:
        either: list[asyncio.Future[Any]] = [asking, answered]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        answer = asking.result() if asking.done() and not asking.exception() else None
        run.answer(request.id, questions.approval(answer, _name(ctx)))
    finally:
        asking.cancel()


def _input_required(run: ClientRun, request: ApprovalRequest) -> types.InputRequiredResult:
    run.ticket = secrets.token_urlsafe(32)
    run.shown.append(request.id)
    asked = types.ElicitRequest(params=questions.question(request))
    return types.InputRequiredResult(input_requests={request.id: asked}, request_state=run.ticket)


def _connection(ctx: Request) -> str | None:
    """What tells this client from others. The newer protocol over HTTP has nothing that does."""
    if ctx.request is None:
        return "stdio"
    if ctx.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
        return transport_key(ctx.request.headers["mcp-session-id"])
    return None


def _name(ctx: Request) -> str:
    """What the client calls itself: a claim, good for finding logs and no more."""
    params = ctx.session.client_params
    return visible(params.client_info.name[:80], one_line=True) if params else "an unnamed client"


def _text(text: str, *, failed: bool = False) -> types.CallToolResult:
    # JSON-RPC can't carry a lone surrogate, and a snippet can print one.
    text = text.encode(errors="backslashreplace").decode()
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed)
