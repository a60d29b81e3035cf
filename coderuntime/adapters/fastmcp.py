"""fastmcp: `FastMCP(name, transforms=[CodeMode(sandbox_provider=SandboxProvider(policy=...))])`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from coderuntime import Capability, CapabilityError, ConfigError, Result, pictures
from coderuntime.adapters._bridge import Bridge, Closing
from coderuntime.adapters._extras import needs
from coderuntime.adapters._steps import Step
from coderuntime.adapters._texts import last_value, text_only
from coderuntime.adapters._tools import Tool, from_base64, function_tool
from coderuntime.api.awaiting import clean_up
from coderuntime.api.effects import effects
from coderuntime.api.observation import observe, shorten

with needs("fastmcp"):
    from fastmcp.exceptions import NotFoundError, ToolError
    from fastmcp.experimental.transforms.code_mode import CodeMode
    from fastmcp.server.dependencies import get_context
    from fastmcp.utilities.types import Image

__all__ = ["SandboxProvider"]

# Not `async def`, so that the log gets the line that made the call.
_CALL_TOOL = """\
_calls = []
def call_tool(tool_name, params=None):
    call = getattr(caps.tools, {renamed!r}.get(tool_name, tool_name)).aio(**(params or {{}}))
    _calls.append((tool_name, call))
    return call
"""
_UNAWAITED = """\
import inspect
[name for name, call in _calls if inspect.getcoroutinestate(call) == inspect.CORO_CREATED]
"""
_FETCH = """\
def execute():
    __finish__(getattr(__import__("builtins"), "_result", None))
execute()
"""
_MAY_LACK_AWAIT = re.compile(r"(?<!await )\bcall_tool\b")
_LACKS_AWAIT = "These calls were never made, because they lack `await`: {}. Write `await call_tool(...)`."
# CodeMode hands over a tool's result as text, with a line like this for each image.
_IMAGE = re.compile(r"^type='image' data='([A-Za-z0-9+/=]+)' mime_type=.*$", re.MULTILINE)


class SandboxProvider(Closing):
    """Runs each `execute` in a session of its own. Takes `Runtime`'s arguments, or `runtime=`.

    `call_tool("name", {...})` is ruled and logged as `tools.name`, with the tool's own arguments.
    """

    def __init__(self, capabilities: Iterable[Capability] = (), **options: Any) -> None:
        self._bridge = Bridge("fastmcp", capabilities, **options)
        self._bridge.close_with(self)

    async def run(
        self,
        code: str,
        *,
        inputs: dict[str, Any] | None = None,
        external_functions: Mapping[str, Callable[..., Any]] | None = None,
    ) -> Any:
        functions = dict(external_functions or {})
        call_tool = functions.pop("call_tool", None)
        tools = [function_tool(name, function) for name, function in functions.items()]
        prelude = self._bridge.bare_names(tools)
        if call_tool is not None:
            tools += await self._catalog(call_tool)
            renamed = {name: action for name, action in self._bridge.names(tools).items() if name != action}
            prelude += _CALL_TOOL.format(renamed=renamed)
        step = Step(object(), code, tools, prelude, inputs=inputs or {})
        try:
            result = await self._bridge.arun(step)
            advice = await self._check_awaits(step, result) if call_tool else ""
            if result.ok and result.value is None and not (advice or result.outputs):
                result, advice = await self._fetch_value(step, result)
        finally:
            await clean_up(None, partial(self._bridge.conversations.end, step.key))
        if not result.ok:
            raise ToolError(f"{text_only(result)}\n{advice}".rstrip())
        if advice:
            done = effects(result.calls, self._bridge.limits.observation_chars // 2)
            raise ToolError(f"{advice}\n{done}".rstrip())
        if result.outputs:
            text, outputs = self._bridge.for_model(result)
            images = [Image(data=each.data, format=each.mime.removeprefix("image/")) for each in outputs]
            return [text, *images] if images else text
        if result.value is None and result.observation != observe(Result("ok"), "", len(result.observation)):
            return result.observation
        return result.value

    async def _check_awaits(self, step: Step, result: Result) -> str:
        """`call_tool` can't block instead: code may collect its coroutines, to gather them later."""
        if result.state_lost or not result.session_id or not _MAY_LACK_AWAIT.search(step.code):
            return ""
        left = await self._bridge.arun(replace(step, code=_UNAWAITED, inputs={}))
        names = ", ".join(dict.fromkeys(map(str, left.value))) if type(left.value) is list else ""
        return names and _LACKS_AWAIT.format(shorten(names, 300))

    async def _fetch_value(self, step: Step, result: Result) -> tuple[Result, str]:
        """A last value that is not plain is only shown. An answer must cross, or be an error."""
        if last_value(result) is None:
            return result, ""
        fetched = await self._bridge.arun(replace(step, code=_FETCH, inputs={}))
        if fetched.error:
            return result, f"{fetched.error.type}: {fetched.error.message}"
        return replace(result, value=fetched.value), ""

    async def _catalog(self, call_tool: Callable[..., Any]) -> list[Tool]:
        """The tools that this client may see. Rules on `call_tool` itself could not tell them apart."""
        ctx = get_context()
        for transform in ctx.fastmcp.transforms:
            if isinstance(transform, CodeMode) and transform.sandbox_provider is self:
                return [
                    Tool(t.name, t.description or "", t.parameters, partial(_invoke, call_tool, t.name))
                    for t in await transform.get_tool_catalog(ctx)
                ]
        raise ConfigError("The server's tools can't be listed. Put the CodeMode in FastMCP(transforms=).")


async def _invoke(call_tool: Callable[..., Any], name: str, args: dict[str, Any]) -> Any:
    try:
        return _with_pictures(await call_tool(name, args))
    except (NotFoundError, ToolError) as error:  # fastmcp has already masked what its settings ask it to.
        raise CapabilityError(str(error)) from error


def _with_pictures(result: Any) -> Any:
    """The text with a label in place of each image's base64, and the images beside it."""
    records: list[dict[str, Any]] = []

    def take(line: re.Match[str]) -> str:
        if (found := from_base64(line[1])) is None:
            return line[0]
        records.append({"mime": found.mime, "data": found.data})
        return pictures.label(found.data)

    return pictures.beside(_IMAGE.sub(take, result), records) if type(result) is str else result
