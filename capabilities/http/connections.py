"""The connections that one session keeps open between its requests."""

import asyncio
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import httpx

from coderuntime.capabilities.http.addresses import Address

MOST_IDLE = 16
IDLE_SECONDS = 15.0
# A server may close an idle connection just as a request goes out, and one with effects can't be sent again.
# Common servers wait two seconds or more.
FRESH_SECONDS = 1.0
_room = threading.Semaphore(256)
"""For all sessions together, so that idle connections never use up the host's descriptors."""


class Connection(NamedTuple):
    """A bare transport, with no proxy and no cookies, for one origin at one address and a call at a time."""

    origin: str
    address: Address
    transport: httpx.AsyncHTTPTransport


class Connections:
    """Each idle connection has a task that closes it: in time, when cancelled, or when its event loop ends.

    Calls may come on several loops and `close` on any thread, so whoever pops an entry owns the connection.
    """

    def __init__(self) -> None:
        self._idle: dict[asyncio.Task[None], tuple[Connection, float]] = {}
        self._closed = False

    def take(self, origin: str, addresses: Sequence[Address], *, fresh: bool) -> Connection | None:
        """One that goes to any of these addresses, which the caller has just checked."""
        loop, oldest = (
            asyncio.get_running_loop(),
            time.monotonic() - (FRESH_SECONDS if fresh else IDLE_SECONDS),
        )
        for task, (connection, since) in reversed(self._idle.copy().items()):
            fits = connection.origin == origin and connection.address in addresses
            if fits and since > oldest and task.get_loop() is loop and self._remove(task):
                task.cancel()
                return connection
        return None

    async def give_back(self, connection: Connection) -> None:
        if not _room.acquire(blocking=False):
            return await connection.transport.aclose()
        task = asyncio.create_task(self._hold(connection))
        self._idle[task] = connection, time.monotonic()
        self._dismiss([*self._idle] if self._closed else [*self._idle][:-MOST_IDLE])

    def close(self) -> None:
        self._closed = True
        self._dismiss([*self._idle])

    def _dismiss(self, tasks: list[asyncio.Task[None]]) -> None:
        for task in tasks:
            try:
                task.get_loop().call_soon_threadsafe(task.cancel)
            except RuntimeError:
                # Its loop was closed without cancelling it, and the collector has the socket.
                self._remove(task)

    async def _hold(self, connection: Connection) -> None:
        task = asyncio.current_task()
        assert task is not None
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(IDLE_SECONDS)
        if self._remove(task):
            await connection.transport.aclose()

    def _remove(self, task: asyncio.Task[None]) -> bool:
        if found := self._idle.pop(task, None):
            _room.release()
        return found is not None
