"""Following the changes to a server's list of tools, on one connection."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mcp import Client
from mcp.client.subscriptions import ListenNotSupportedError

Relist = Callable[[Client], Awaitable[object]]
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 30.0


class Watch:
    def __init__(self, relist: Relist) -> None:
        self._relist = relist
        self._announced, self._current = asyncio.Event(), asyncio.Event()
        self._current.set()
        self._pause = _SHORTEST_PAUSE
        self._tasks: list[asyncio.Task[None]] = []

    def notice(self, message: Any) -> Any:
        """Sees each notification, before any result that came after it."""
        if message.method == "notifications/tools/list_changed":
            self.announce()
        return message

    def announce(self) -> None:
        self._current.clear()
        self._announced.set()

    def start(self, client: Client) -> None:
        if not self._tasks:
            self._tasks = [asyncio.create_task(job(client)) for job in (self._follow, self._listen)]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def is_behind(self) -> bool:
        """Whether a new list is due, and soon."""
        return not self._current.is_set() and self._pause < 1

    async def caught_up(self) -> None:
        await self._current.wait()

    async def _follow(self, client: Client) -> None:
        while await self._announced.wait():
            self._announced.clear()
            try:
                await self._relist(client)
            except Exception as error:
                logging.getLogger("coderuntime").warning("%s It keeps the tools that it had.", error)
                self._pause = max(self._pause, 1)
                self.announce()
            if not self._announced.is_set():
                self._current.set()
            await asyncio.sleep(self._pause)
            # A server that fails, or announces without end, is asked ever less often.
            busy = self._announced.is_set()
            self._pause = min(2 * self._pause, _LONGEST_PAUSE) if busy else _SHORTEST_PAUSE

    async def _listen(self, client: Client) -> None:
        """From 2026-07-28 on, a server announces only to a client that keeps a request open."""
        pause, tools = 1.0, client.server_capabilities.tools
        while tools and tools.list_changed:
            with suppress(Exception):
                try:
                    async with client.listen(tools_list_changed=True) as events:
                        self.announce()  # For what changed while nobody listened.
                        async for _ in events:
                            pause = 1.0
                except ListenNotSupportedError:
                    return
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
