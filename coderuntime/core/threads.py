"""Threads and an event loop for handlers.

`ThreadPoolExecutor` won't do: a hung handler would take one of its slots for good, and block exit.
"""

import contextlib
import threading
from collections.abc import Awaitable, Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from coderuntime.core import forks, logs

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

_IDLE_SECONDS = 10
_CLOSE_SECONDS = 1
Job = Callable[[], object]


class Threads:
    """Daemon threads, made on demand and reused."""

    def __init__(self) -> None:
        self._closed = False
        self.forked()
        forks.watch(self)

    def forked(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[SimpleQueue[Job | None], threading.Thread] = {}
        self._loop: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self.abandoned: dict[str, dict[int, list[str]]] = {}
        """By action, the `busy` lists of calls that were given up on. No thread can be stopped."""

    def start(self, job: Job) -> None:
        with self._lock:
            if self._idle:
                return self._idle.popitem()[0].put(job)
        inbox: SimpleQueue[Job | None] = SimpleQueue()
        inbox.put(job)
        threading.Thread(target=self._work, args=(inbox,), name="coderuntime", daemon=True).start()

    def submit(self, awaitable: Awaitable[Any], loop: "asyncio.AbstractEventLoop | None") -> "Future[Any]":
        """Await on the caller's loop, or on ours where the caller blocks."""
        import asyncio

        async def wait() -> Any:
            try:
                return await awaitable
            except (SystemExit, KeyboardInterrupt) as error:  # These would stop the loop itself.
                raise RuntimeError(f"{type(error).__name__} in a coroutine") from error

        return asyncio.run_coroutine_threadsafe(wait(), self.running(loop))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, {}
            own, self._loop = self._loop, None
        for inbox in idle:
            inbox.put(None)
        if own is not None:
            own[0].call_soon_threadsafe(own[0].stop)
        for thread in [*idle.values(), *(own[1:] if own else ())]:
            thread.join(_CLOSE_SECONDS)

    def _work(self, inbox: "SimpleQueue[Job | None]") -> None:
        while job := self._take(inbox):
            try:
                job()
            except Exception:
                logs.logger().exception("a background job failed")
            del job
            with self._lock:
                if self._closed:
                    return
                self._idle[inbox] = threading.current_thread()

    def _take(self, inbox: "SimpleQueue[Job | None]") -> Job | None:
        with contextlib.suppress(Empty):
            return inbox.get(timeout=_IDLE_SECONDS)
        with self._lock:
            if self._idle.pop(inbox, None):
                return None
        return inbox.get()  # A job was handed over just as the wait ran out.

    def running(self, loop: "asyncio.AbstractEventLoop | None") -> "asyncio.AbstractEventLoop":
        """That loop if it runs, or else our own."""
        if loop is not None and loop.is_running():
            return loop
        import asyncio

        def run(loop: asyncio.AbstractEventLoop) -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:  # It cancels what is left at the end.
                runner.get_loop().run_forever()

        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(target=run, args=(loop,), name="coderuntime-loop", daemon=True)
                thread.start()
                self._loop = loop, thread
            return self._loop[0]
