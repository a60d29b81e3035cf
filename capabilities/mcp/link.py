"""The connection to one MCP server, on a thread of its own so that it outlives any caller's event loop."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client import NotificationFilter
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from coderuntime import __version__
from coderuntime.capabilities.mcp.oauth import Login, http_client
from coderuntime.capabilities.mcp.watch import Relist, Watch

T = TypeVar("T")
_STDERR_KEPT, _CLOSE_SECONDS, _LARGEST_EVENT = 2000, 10, 64 << 20


class Unreachable(Exception):
    """No connection could be made, so the request was never sent."""


@dataclass(frozen=True, slots=True)
class Remote:
    url: str
    headers: Mapping[str, str]
    login: Login | None


@dataclass(slots=True)
class _Connection:
    ready: "asyncio.Future[Client]"
    watch: Watch
    done: asyncio.Event = field(default_factory=asyncio.Event)
    hung_up: Callable[[], bool] = bool


class Link:
    """Connects on first use, and again after the server has died or the link was closed."""

    def __init__(
        self,
        target: StdioServerParameters | Remote,
        mode: str,
        start_seconds: float,
        relist: Relist,
        middleware: Any,
    ) -> None:
        """`relist` is called when the server's tools may have changed."""
        self._target, self._mode, self._start_seconds = target, mode, start_seconds
        self._relist, self._middleware = relist, middleware
        self._stderr = b""
        self.connections = 0
        self.start_afresh()
        _links.add(self)

    def start_afresh(self) -> None:
        """Also after a fork, which inherits the lock as it is, but no thread."""
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._connection: _Connection | None = None
        self._keepers: set[asyncio.Task[None]] = set()

    def submit(self, request: Callable[[Client], Awaitable[T]]) -> "Future[T]":
        """Run `request` with a connected client. Cancelling the future cancels it at the server too."""
        with self._lock:
            if self._running is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(
                    target=self._serve, args=(loop,), name="coderuntime-mcp", daemon=True
                )
                self._connection, self._keepers = None, set()
                try:
                    thread.start()
                except RuntimeError:
                    loop.close()
                    raise Unreachable("the host can't start a thread") from None
                self._running = loop, thread
            return asyncio.run_coroutine_threadsafe(self._send(request), self._running[0])

    async def catch_up(self, seconds: float) -> None:
        """Wait that long at most for a list of tools that the server has announced."""
        if (connection := self._connection) and connection.watch.is_behind():
            with suppress(Exception):
                listed = self.submit(lambda _: connection.watch.caught_up())
                await asyncio.wait_for(asyncio.wrap_future(listed), seconds)

    def close(self) -> None:
        with self._lock:
            running, self._running = self._running, None
            if running:
                loop, thread = running
                loop.call_soon_threadsafe(loop.stop)
                thread.join(_CLOSE_SECONDS)

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()
            if self._connection:
                self._connection.done.set()
            if self._keepers:
                loop.run_until_complete(asyncio.wait(self._keepers, timeout=_CLOSE_SECONDS))

    async def _send(self, request: Callable[[Client], Awaitable[T]]) -> T:
        try:
            return await self._attempt(request)
        except SessionNotFoundError:  # The server turned the request away unread, as after a restart.
            return await self._attempt(request)

    async def _attempt(self, request: Callable[[Client], Awaitable[T]]) -> T:
        connection = self._connection
        if connection is None or connection.done.is_set() or connection.hung_up():
            if connection:
                connection.done.set()
            connection = self._connection = _Connection(
                asyncio.get_running_loop().create_future(), Watch(self._relist)
            )
            self._keepers.add(keeper := asyncio.create_task(self._keep(connection)))
            keeper.add_done_callback(self._keepers.discard)
        client = await asyncio.shield(connection.ready)
        try:
            return await request(client)
        except OAuthError as error:
            raise Unreachable(self._reason(error)) from None
        except SessionNotFoundError:
            connection.done.set()
            raise
        except ConnectionClosedError as error:
            if not isinstance(self._target, Remote):
                connection.done.set()
            elif isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise Unreachable(self._reason(error)) from None
            raise
        finally:
            if not connection.done.is_set():  # Only now, so that no newer list overtakes the first.
                connection.watch.start(client)

    async def _keep(self, connection: _Connection) -> None:
        """Hold the client open. Its context must be entered and left by one task."""
        self._stderr, reason = b"", "it was closed"
        try:
            async with AsyncExitStack() as stack:
                async with asyncio.timeout(self._start_seconds):
                    client = Client(
                        await self._transport(stack, connection),
                        mode=self._mode,
                        cache=None,
                        validate_tool_results=False,  # `content.call` does.
                        middleware=[self._middleware, NotificationFilter(connection.watch.notice)],
                        client_info=types.Implementation(name="coderuntime", version=__version__),
                    )
                    await stack.enter_async_context(client)
                stack.callback(connection.watch.stop)
                if self.connections:  # It may have come back as a newer version.
                    connection.watch.announce()
                self.connections += 1
                connection.ready.set_result(client)
                await connection.done.wait()
        except TimeoutError:
            reason = f"it did not answer within {self._start_seconds:g} s"
        except Exception as error:
            reason = self._reason(error)
        finally:
            connection.done.set()
            if not connection.ready.done():
                said = self._stderr.decode(errors="replace").strip()
                connection.ready.set_exception(Unreachable(reason + (f". It said: {said}" if said else "")))

    async def _transport(self, stack: AsyncExitStack, connection: _Connection) -> Any:
        if isinstance(self._target, Remote):
            login = self._target.login
            auth = login.auth() if login else None
            http = http_client(
                self._target.url,
                headers=self._target.headers,
                timeout=httpx2.Timeout(self._start_seconds, read=None),
                auth=auth,
                event_hooks={"response": [] if auth else [partial(_refuse_strangers, connection, login)]},
            )
            return streamable_http_client(
                self._target.url,
                http_client=await stack.enter_async_context(http),
                max_sse_event_size=_LARGEST_EVENT,
                keep_open_on_network_error=True,
            )
        # The server's stderr would steer our terminal. Its end explains a failed start.
        loop, (source, sink) = asyncio.get_running_loop(), os.pipe()
        os.set_blocking(source, False)
        stack.callback(os.close, source)
        stack.callback(self._drain, source)
        errlog = stack.enter_context(open(sink, "w"))  # noqa: SIM115
        loop.add_reader(source, self._drain, source)
        stack.callback(loop.remove_reader, source)
        return _watched(stdio_client(self._target, errlog), connection)

    def _reason(self, error: BaseException) -> str:
        reason = str(error := _cause(error)).rstrip(".") or type(error).__name__
        login = self._target.login if isinstance(self._target, Remote) else None
        return f"{reason}. {remedy}" if login and (remedy := login.remedy(error)) else reason

    def _drain(self, source: int) -> None:
        with suppress(BlockingIOError):
            self._stderr = (self._stderr + os.read(source, 1 << 16))[-_STDERR_KEPT:]


def _forked() -> None:
    for link in _links:
        link.start_afresh()


_links: WeakSet[Link] = WeakSet()
os.register_at_fork(after_in_child=_forked)


@asynccontextmanager
async def _watched(transport: Any, connection: _Connection) -> AsyncIterator[Any]:
    """A stdio transport that shows when the server has gone, so that no call is lost finding out."""
    async with transport as streams:
        connection.hung_up = lambda: not streams[0].statistics().open_send_streams
        yield streams


async def _refuse_strangers(connection: _Connection, login: Login | None, response: httpx2.Response) -> None:
    """Some servers list their tools for anyone, and want a login only for a call."""
    if response.status_code in (401, 403) and not connection.ready.done():
        problem = f"it answered {response.status_code}, so its headers lack a valid credential"
        raise Unreachable(problem + (f". {login.advice()}" if login else ""))
    if response.status_code == 401 and login and response.request.method == "POST":
        connection.hung_up = lambda: True  # The next connection takes up a login that was made meanwhile.
        raise AuthorizationRequiredError


def _cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error.__cause__ if isinstance(error, ConnectionClosedError) and error.__cause__ else error
