"""An MCP server's tools and resources, as a capability."""

import asyncio
import logging
import os
import re
import shutil
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict
from urllib.parse import parse_qsl, urlsplit

from coderuntime import Capability, CapabilityError, ConfigError, Context, OutcomeUnknown
from coderuntime.capabilities.http.credentials import secrets_in
from coderuntime.capabilities.mcp.offer import Offer
from coderuntime.capabilities.mcp.secrets import Secrets
from coderuntime.capabilities.mcp.variables import SECRET_NAME
from coderuntime.text import visible

try:
    from mcp import Client, StdioServerParameters, types
    from mcp.client.oauth import OAuthError
    from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

    from coderuntime.capabilities.mcp import content
    from coderuntime.capabilities.mcp.link import Link, Remote, Unreachable
    from coderuntime.capabilities.mcp.oauth import Login
except ImportError as error:
    raise ConfigError(
        f"MCP servers need the official SDK ({error}): pip install 'coderuntime[mcp]'"
    ) from None

_Effect = Literal["read", "write", "external"]
_SCRIPTS = (".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".php", ".jar", ".dll")
_TIME_TO_ANSWER = 0.05
_TIME_TO_RELIST = 2.0


class Listed(TypedDict):
    uri: str
    name: str
    description: str
    mime_type: str


class McpServer(Capability):
    """Start `command` or connect to `url` now, and offer what the server lists, also when that changes.

    Every tool counts as "external" unless `effects` says otherwise: the server's annotations are its own
    claims. `include`, `effects` and `options` name tools as the server does, as in `Capability.from_tools`.
    A tool that can't be offered is left out, with the reason in `skipped`. docs/mcp.md has the rest.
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
        resource: str | Sequence[str] | None = None,
        parse_json: bool | Sequence[str] = False,
        oauth: Mapping[str, Any] | None = None,
        secrets: Sequence[str] = (),
    ) -> None:
        super().__init__(name, description)
        self.skipped: dict[str, str] = {}
        try:
            target = _target(command, args, env or {}, cwd, url, headers or {})
            if not isinstance(parse_json, bool | list | tuple):
                raise ConfigError("parse_json must be true, false or a list of tools.")
            self._secrets = Secrets([*secrets, *_credentials(env or {}, headers or {}, url or "")])
            if isinstance(target, Remote) and _may_log_in(target):
                target = replace(target, login=Login(target.url, oauth, self._secrets.add_token))
            self._offer = Offer(name, include, effects, options, resource)
            if protocol not in ("auto", "legacy"):
                raise ConfigError(f'protocol must be "auto" or "legacy", not {protocol!r}.')
            if not all(type(each) in (int, float) and each > 0 for each in (timeout, start_timeout)):
                raise ConfigError("timeout and start_timeout must be numbers of seconds above zero.")
        except ConfigError as error:
            raise ConfigError(f"MCP server {name}: {error}") from None
        self._timeout, self._start_timeout, self._parse_json = timeout, start_timeout, parse_json
        self._listed: dict[str, types.Tool] = {}
        self._malformed: dict[str, str] = {}
        self._tool_actions: Collection[str] = ()
        if isinstance(target, StdioServerParameters):
            self.sources += _code_of(target)
        self._link = Link(
            target, protocol, start_timeout, self._relist, partial(content.mend_listing, self._malformed)
        )
        self.on_close(self.close)
        try:
            self._link.submit(self._survey).result()
        except (Unreachable, MCPError) as error:
            self.close()
            raise self._unusable(error) from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Disconnect, and end the server if we started it. A runtime does this when it closes."""
        self._link.close()

    async def _survey(self, client: Client) -> None:
        listed = await self._list(client)
        self._offer.check(listed, self._call)
        for name in self._parse_json if not isinstance(self._parse_json, bool) else ():
            if name not in listed:
                raise ConfigError(
                    f"MCP server {self.name}: parse_json names {name!r}, which is no tool of it."
                )
        self._take(listed)
        if client.server_capabilities.resources is not None:
            self._offer_resources()

    async def _relist(self, client: Client) -> None:
        if (listed := await self._list(client)) != self._listed:
            self._take(listed)

    async def _list(self, client: Client) -> dict[str, types.Tool]:
        self._malformed.clear()
        try:
            async with asyncio.timeout(self._start_timeout):
                return {tool.name: tool for tool in await content.tools(client)}
        except (OAuthError, SessionNotFoundError):
            raise  # The link knows what to do about these.
        except Exception as error:
            raise self._unusable(error) from None

    def _unusable(self, error: Exception) -> ConfigError:
        reason = visible(self._secrets.cleaned(str(error)), one_line=True).rstrip(".")
        return ConfigError(
            f"MCP server {self.name} can't be used: {reason or 'it did not list its tools in time'}."
        )

    def _take(self, listed: dict[str, types.Tool]) -> None:
        others = {short: each for short, each in self.actions.items() if short not in self._tool_actions}
        actions, skipped = self._offer.actions(listed, self._call, others)
        skipped |= self._malformed
        for name in sorted(skipped.keys() - self.skipped.keys()):
            logging.getLogger("coderuntime").warning("Left out: %s", visible(skipped[name], one_line=True))
        self._listed, self._tool_actions, self.skipped = listed, actions.keys(), skipped
        self._replace_actions(actions | others)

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
        async def progress(done: float, total: float | None, message: str | None) -> None:
            ctx.progress(done, total, self._secrets.cleaned(message or ""))

        parse = self._parse_json if isinstance(self._parse_json, bool) else tool in self._parse_json
        request = partial(content.call, tool=tool, args=args, progress=progress)
        listed = self._listed
        value = await self._request(
            ctx, tool, request, partial(content.tool_value, parse_json=parse), effects=True
        )
        # A tool that switches on others is followed at once by a snippet that uses them.
        await self._link.catch_up(min(_TIME_TO_RELIST, (ctx.deadline - time.monotonic()) / 2))
        if self._listed is not listed:
            ctx.remark(f"changed the server's tools. In the next snippet, help(caps.{self.name}) shows them")
        return value

    async def _request(
        self,
        ctx: Context,
        what: str,
        request: Callable[[Client], Awaitable[Any]],
        convert: Callable[[Any], Any],
        *,
        effects: bool,
    ) -> Any:
        self._conceal(ctx)
        seconds = min(self._timeout, ctx.deadline - time.monotonic() - _TIME_TO_ANSWER)
        before = self._link.connections
        try:
            async with asyncio.timeout(seconds):
                return self._secrets.cleaned(convert(await asyncio.wrap_future(self._link.submit(request))))
        except TimeoutError:
            problem = f"did not answer {what} within {max(seconds, 0):.3g} s"
        except ConnectionClosedError:
            problem = f"went away during {what}"
        except Unreachable as error:
            message = f"The MCP server {self.name} can't be reached: {self._secrets.cleaned(str(error))}"
            raise CapabilityError(message, retryable=True) from None
        except (CapabilityError, MCPError) as error:
            raise CapabilityError(self._secrets.cleaned(str(error))) from None
        except (RuntimeError, ValueError) as error:  # How the SDK reports a result that breaks its schema.
            detail = self._secrets.cleaned(str(error)).partition("\n")[0][:300]
            problem = f"gave an unusable answer to {what} ({detail})"
        finally:
            self._conceal(ctx)  # A token may have been refreshed.
            if self._link.connections != before:
                ctx.note(reconnected=True)
        if effects:
            raise OutcomeUnknown(f"The MCP server {self.name} {problem}. The call may have taken effect.")
        raise CapabilityError(f"The MCP server {self.name} {problem}.", retryable=True)

    def _conceal(self, ctx: Context) -> None:
        if self._secrets.known:
            ctx.conceal(*self._secrets.known)


def _may_log_in(remote: Remote) -> bool:
    """Not where the user gave a credential of their own."""
    return "authorization" not in map(str.lower, remote.headers) and "@" not in urlsplit(remote.url).netloc


def _credentials(env: Mapping[str, str], headers: Mapping[str, str], url: str) -> set[str]:
    fields = [*env.items(), *headers.items(), *parse_qsl(urlsplit(url).query)]
    named = {key.lower(): value for key, value in fields if SECRET_NAME.search(key) and len(value) >= 8}
    in_urls = (re.match(r"[\w+.-]+://[^/@:]*:([^/]+)@", value) for value in (url, *env.values()))
    return secrets_in(named) | {found[1] for found in in_urls if found}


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
        return Remote(url, dict(headers), None)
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
