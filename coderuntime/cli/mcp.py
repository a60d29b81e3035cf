"""`coderuntime mcp`: serve run_python to MCP clients, and log in to remote MCP servers."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

import typer

from coderuntime.cli.options import make_app, runtime_flags
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.text import visible

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from coderuntime import Runtime
    from coderuntime.capabilities.mcp.oauth import Login

app = make_app()
_PORT, _TOKEN = 8765, "CODERUNTIME_TOKEN"
T = TypeVar("T")
Server = Annotated[str, typer.Argument(help="A server's URL, or its name in the MCP configuration.")]
_server_flags = partial(runtime_flags, flags=["--mcp-config", "--config", "--profile"])


@app.callback(invoke_without_command=True)
@runtime_flags
def mcp(
    context: typer.Context,
    settings: Settings,
    http: Annotated[bool, typer.Option("--http", help="Serve streamable HTTP at /mcp, not stdio.")] = False,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help=f"Implies --http. Default {_PORT}.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="Implies --http. Default 127.0.0.1.")] = None,
    max_sessions: Annotated[
        int, typer.Option(min=1, help="How many HTTP clients keep variables at once.")
    ] = 64,
    session_handles: Annotated[
        bool,
        typer.Option("--session-handles", help="Offer the 2026-07-28 protocol to HTTP clients that probe."),
    ] = False,
) -> None:
    """Serve one run_python tool to an MCP client. Over HTTP, the token comes from CODERUNTIME_TOKEN."""
    from coderuntime.adapters.mcp import http_app

    if settings.staged:
        raise ConfigError(
            "No MCP client could commit staged writes. Turn off staged, and use --ask fs.write."
        )
    if not http and port is None and host is None:
        with contextlib.redirect_stdout(sys.stderr):  # A capability that prints would corrupt the protocol.
            runtime = settings.make_runtime()
        with runtime:
            asyncio.run(_stdio(runtime, settings))
        return
    token = os.environ.get(_TOKEN, "").strip() or secrets.token_urlsafe(32)
    with (
        _listen(host or "127.0.0.1", _PORT if port is None else port) as listener,
        settings.make_runtime() as runtime,
    ):
        application = http_app(
            runtime,
            token=token,
            labels=settings.labels,
            max_sessions=max_sessions,
            session_handles=session_handles,
        )
        address, port = listener.getsockname()[:2]
        print(
            f"Serving MCP at http://{f'[{address}]' if ':' in address else address}:{port}/mcp",
            file=sys.stderr,
        )
        if not os.environ.get(_TOKEN, "").strip():
            print(f"Token: {token} (set {_TOKEN} to choose your own)", file=sys.stderr)
        _http(application, listener)


@app.command()
@_server_flags
def login(
    server: Server,
    settings: Settings,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address to open.")] = False,
    scopes: Annotated[
        list[str] | None, typer.Option("--scope", metavar="NAME", help="Ask for this scope as well.")
    ] = None,
) -> None:
    """Log in to a remote MCP server with OAuth, and keep the tokens for later runs."""

    async def show(url: str) -> None:
        print(f"Open this address to log in: {url}", file=sys.stderr, flush=True)

    _with_login(server, settings, lambda login: login.log_in(show if no_browser else None, scopes or ()))
    print("Logged in.")


@app.command()
@_server_flags
def logout(server: Server, settings: Settings) -> None:
    """Delete a remote MCP server's tokens, and ask their issuer to revoke them."""
    revoked = _with_login(server, settings, lambda login: login.log_out())
    print("The tokens are deleted and revoked." if revoked else "No tokens are kept now. None were revoked.")


def _with_login(server: str, settings: Settings, job: "Callable[[Login], Coroutine[Any, Any, T]]") -> T:
    entry = _remote_entry(server, settings)
    import_module("coderuntime.capabilities.mcp.server")  # Without the SDK, this says how to install it.
    from mcp.client.oauth import OAuthError, PreRegistrationRequiredError

    from coderuntime.capabilities.mcp.oauth import Login

    login = Login(entry["url"], entry.get("oauth"))
    try:
        return asyncio.run(job(login))
    except PreRegistrationRequiredError as error:
        raise ConfigError(
            f"{error.issuer} does not register clients. Register one for http://localhost:PORT/callback, "
            'and add "oauth": {"clientId": "ID", "callbackPort": PORT} to the entry of the server.'
        ) from None
    except OAuthError as error:
        message = f"OAuth failed: {str(error).rstrip('.')}. {login.remedy(error)}".rstrip()
        raise ConfigError(visible(message, one_line=True)) from None


def _remote_entry(server: str, settings: Settings) -> dict[str, Any]:
    from coderuntime.capabilities.mcp.file import ServerFile

    if server.startswith(("http://", "https://")):
        return {"url": server}
    for file in map(ServerFile, settings.get("mcp_config")):
        for name, label in file.enabled().items():
            if server in (name, label) and isinstance((entry := file.settings(label)).get("url"), str):
                return entry
    raise ConfigError(f"No server with a url is named {server!r}. Give its URL, or --mcp-config FILE.")


async def _stdio(runtime: "Runtime", settings: Settings) -> None:
    from coderuntime.adapters.mcp import serve_stdio

    async def stop(number: int) -> NoReturn:
        # The thread that reads standard input can't be interrupted, so an ordinary exit would wait for it.
        try:
            await runtime.aclose()
        finally:
            os._exit(128 + number)

    stops = []
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda number: stops.append(asyncio.create_task(stop(number))), number
        )
    await serve_stdio(runtime, labels=settings.labels)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"Can't listen on {host}:{port}: {error.strerror}. Try another --port.") from None


def _http(application: "Starlette", listener: socket.socket) -> None:
    import uvicorn

    # uvicorn raises the signal again once it has stopped, which by default would skip closing the runtime.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    config = uvicorn.Config(application, log_level="warning", timeout_graceful_shutdown=1, ws="none")
    uvicorn.Server(config).run([listener])
