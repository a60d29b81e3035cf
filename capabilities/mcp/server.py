"""An MCP server's tools and resources, as a capability."""

import asyncio
import logging
import os
import re
import shutil
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict
from urllib.parse import parse_qsl, urlsplit

from coderuntime import Capability, CapabilityError, ConfigError, Context, OutcomeUnknown
from coderuntime.capabilities.http.credentials import secrets_in
from coderuntime.text import Scrubber, visible

try:
    from mcp import Client, StdioServerParameters, types
    from mcp.shared.exceptions import ConnectionClosedError, MCPError

    from coderuntime.capabilities.mcp import content
    from coderuntime.capabilities.mcp.link import Link, Remote, Unreachable
except ImportError as error:
    raise ConfigError(
        f"MCP servers need the official SDK ({error}): pip install 'coderuntime[mcp]'"
    ) from None

_Effect = Literal["read", "write", "external"]
_SECRET_NAME = re.compile("auth|cookie|credential|key|passw|secret|token", re.IGNORECASE)
_SCRIPTS = (".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".php", ".jar", ".dll")
_TIME_TO_ANSWER = 0.05


class Listed(TypedDict):
    uri: str
    name: str
    description: str
    mime_type: str


class McpServer(Capability):
    """Start `command` or connect to `url` now, and offer what the server lists.

    Every tool counts as "external" unless `effects` says otherwise: the server's annotations are its own
    claims. `include`, `effects` and `options` name tools as the server does, as in `Capability.from_tools`.
    A tool that can't be offered is left out, with the reason in `skipped`.
    """

    def __init__(
        self,
        name: str = "mcp",
        command: str | Sequence[str] | None = None,
        *,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        include: Sequence[str] | None = None,
        effects: _Effect | Mapping[str, _Effect] | None = None,
        options: Mapping[str, Any] | None = None,
        description: str = "",
        timeout: float = 60,
        start_timeout: float = 60,
        protocol: Literal["auto", "legacy"] = "auto",
    ) -> None:
        super().__init__(name, description)
        self.skipped: dict[str, str] = {}
        try:
            target = _target(command, args, env or {}, cwd, url, headers or {})
            if protocol not in ("auto", "legacy"):
                raise ConfigError(f'protocol must be "auto" or "legacy", not {protocol!r}.')
            if not all(type(each) in (int, float) and each > 0 for each in (timeout, start_timeout)):
                raise ConfigError("timeout and start_timeout must be numbers of seconds above zero.")
        except ConfigError as error:
            raise ConfigError(f"MCP server {name}: {error}") from None
        fields = [*(env or {}).items(), *(headers or {}).items(), *parse_qsl(urlsplit(url or "").query)]
        named = {key.lower(): value for key, value in fields if _SECRET_NAME.search(key) and len(value) >= 8}
        self._secrets = {secret for secret in secrets_in(named) if len(secret) >= 8}
        self._scrubber = Scrubber(*self._secrets)
        self._timeout = timeout
        if isinstance(target, StdioServerParameters):
            self.sources += _code_of(target)
        self._link = Link(target, protocol, start_timeout)
        self.on_close(self.close)
        try:
            tools, has_resources = self._survey(start_timeout)
            self._offer(tools, include, effects, options or {})
            if has_resources:
                self._offer_resources()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Disconnect, and end the server if we started it. A runtime does this when it closes."""
        self._link.close()

    def _survey(self, seconds: float) -> tuple[list[types.Tool], bool]:
        async def survey(client: Client) -> tuple[list[types.Tool], bool]:
            async with asyncio.timeout(seconds):
                return await content.tools(client), client.server_capabilities.resources is not None

        try:
            return self._link.submit(survey).result()
        except Exception as error:
            reason = (
                visible(self._scrubber.scrub(str(error)), one_line=True)
                or "it did not list its tools in time"
            )
            raise ConfigError(f"MCP server {self.name} can't be used: {reason}") from None

    def _offer(self, tools: list[types.Tool], include: Any, effects: Any, options: Mapping[str, Any]) -> None:
        listed = {tool.name: tool for tool in tools}
        chosen = {*options, *(effects if isinstance(effects, Mapping) else ())}
        each = {"effects": effects, "options": options}
        if include is not None:
            self.add_tools(list(listed.values()), self._call, include=include, **each)
            return
        # What the user named must work. Any other tool with a broken schema should not cost them the rest.
        self.add_tools(list(listed.values()), self._call, include=sorted(chosen), **each)
        for name in sorted(listed.keys() - chosen, key=lambda name: (not name.isidentifier(), name)):
            try:
                self.add_tools(
                    [listed[name]], self._call, effects=None if isinstance(effects, Mapping) else effects
                )
            except ConfigError as error:
                self.skipped[name] = str(error)
                logging.getLogger("coderuntime").warning("Left out: %s", visible(str(error), one_line=True))

    def _offer_resources(self) -> None:
        prefix = "mcp_" if {"list_resources", "read_resource"} & self.actions.keys() else ""

        async def list_resources(ctx: Context) -> list[Listed]:
            """The server's resources. A uri with {braces} is a template to fill in."""
            found = await self._request(ctx, "resources/list", content.resources, list, effects=False)
            return [each for each in found if ctx.check(f"{self.name}.{prefix}read_resource", each["uri"])]

        async def read_resource(ctx: Context, uri: str) -> Any:
            """A resource's text, or its bytes."""
            return await self._request(
                ctx,
                "resources/read",
                lambda client: client.read_resource(uri),
                content.resource_value,
                effects=False,
            )

        self.action(name=f"{prefix}list_resources", effect="read", names_only=True)(list_resources)
        self.action(name=f"{prefix}read_resource", effect="read", resource="uri")(read_resource)

    async def _call(self, tool: str, args: dict[str, Any], ctx: Context) -> Any:
        return await self._request(
            ctx, tool, lambda client: client.call_tool(tool, args), content.tool_value, effects=True
        )

    async def _request(
        self,
        ctx: Context,
        what: str,
        request: Callable[[Client], Awaitable[Any]],
        convert: Callable[[Any], Any],
        *,
        effects: bool,
    ) -> Any:
        if self._secrets:
            ctx.conceal(*self._secrets)
        seconds = min(self._timeout, ctx.deadline - time.monotonic() - _TIME_TO_ANSWER)
        before = self._link.connections
        try:
            async with asyncio.timeout(seconds):
                return self._cleaned(convert(await asyncio.wrap_future(self._link.submit(request))))
        except TimeoutError:
            problem = f"did not answer {what} within {max(seconds, 0):.3g} s"
        except ConnectionClosedError:
            problem = f"went away during {what}"
        except Unreachable as error:
            message = f"The MCP server {self.name} can't be reached: {self._scrubber.scrub(str(error))}"
            raise CapabilityError(message, retryable=True) from None
        except (CapabilityError, MCPError) as error:
            raise CapabilityError(self._scrubber.scrub(str(error))) from None
        except (RuntimeError, ValueError) as error:  # How the SDK reports a result that breaks its schema.
            detail = self._scrubber.scrub(str(error)).partition("\n")[0][:300]
            problem = f"gave an unusable answer to {what} ({detail})"
        finally:
            if self._link.connections != before:
                ctx.note(reconnected=True)
        if effects:
            raise OutcomeUnknown(f"The MCP server {self.name} {problem}. The call may have taken effect.")
        raise CapabilityError(f"The MCP server {self.name} {problem}.", retryable=True)

    def _cleaned(self, value: Any) -> Any:
        if not self._scrubber:
            return value
        if isinstance(value, dict):
            return {self._cleaned(key): self._cleaned(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._cleaned(item) for item in value]
        if isinstance(value, bytes):
            return self._scrubber.scrub(value)
        return self._scrubber.scrub(value) if isinstance(value, str) else value


def _code_of(server: StdioServerParameters) -> list[Path]:
    """The program and its scripts. They run unconfined, and again whenever the server has to be restarted."""
    search = (server.env or {}).get("PATH")
    program = server.command if "/" in server.command else shutil.which(server.command, path=search)
    scripts = [word for word in server.args if word.lower().endswith(_SCRIPTS)]
    paths = (Path(server.cwd or ".", word) for word in (program, *scripts) if word)
    return [path.resolve() for path in paths if os.path.isfile(path)]


def _target(
    command: Any, args: Any, env: Any, cwd: Any, url: Any, headers: Any
) -> StdioServerParameters | Remote:
    if (command is None) == (url is None):
        raise ConfigError("give either command or url. On the command line, use --mcp-config FILE.")
    for name, table in (("env", env), ("headers", headers)):
        if not isinstance(table, Mapping) or not all(isinstance(v, str) for v in (*table, *table.values())):
            raise ConfigError(f"{name} must map names to strings.")
    if url is not None:
        if not isinstance(url, str) or not re.match(r"https?://[^][/?#]|https?://\[[0-9a-fA-F:.]+\]", url):
            raise ConfigError("url must start with http:// or https:// and a host.")
        return Remote(url, dict(headers))
    if not isinstance(args, list | tuple):
        raise ConfigError("args must be a list of strings.")
    argv = [*(command if isinstance(command, list | tuple) else [command]), *args]
    if not argv or not all(isinstance(word, str | os.PathLike) for word in argv):
        raise ConfigError("command and args must be strings.")
    program, *words = map(os.fspath, argv)
    if cwd is not None and not (isinstance(cwd, str | os.PathLike) and os.path.isdir(cwd)):
        raise ConfigError(f"cwd {cwd!r} is not a folder.")
    if "/" not in program and not shutil.which(program, path=env.get("PATH")):
        hint = " Put its arguments in args." if " " in program else " Install it, or give its full path."
        raise ConfigError(f"no program is named {program!r}.{hint}")
    return StdioServerParameters(command=program, args=words, env=dict(env), cwd=os.path.abspath(cwd or "."))
