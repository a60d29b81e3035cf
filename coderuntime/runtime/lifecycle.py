"""Start a capability before its first use, and close it after its last."""

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from coderuntime import forks, logs
from coderuntime.broker.threads import Threads
from coderuntime.capability import Capability
from coderuntime.errors import CodeRuntimeError, ConfigError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_CLOSE_SECONDS = 30


class Lifecycle:
    """Counts users: the runtime, sessions and open runs. A reload so closes the old one only when idle."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._lock = threading.RLock()
        self._users: dict[Capability, int] = {}
        self._loops: dict[Capability, AbstractEventLoop | None] = {}
        forks.watch(self)

    def forked(self) -> None:
        self._lock = threading.RLock()

    def acquire(
        self, capabilities: Iterable[Capability], loop: "AbstractEventLoop | None"
    ) -> list[Capability]:
        """All or none. Async hooks run on `loop`, where the handlers that use their connections will."""
        held: list[Capability] = []
        with self._lock:
            try:
                for capability in capabilities:
                    if capability not in self._users:
                        self._start(capability, loop)
                    self._users[capability] = self._users.get(capability, 0) + 1
                    held.append(capability)
            except BaseException:
                self.release(held)
                raise
        return held

    def release(self, held: list[Capability]) -> None:
        with self._lock:
            while held:
                capability = held.pop()
                self._users[capability] -= 1
                if not self._users[capability]:
                    del self._users[capability]
                    self._close(capability, self._loops.pop(capability))

    def _start(self, capability: Capability, loop: "AbstractEventLoop | None") -> None:
        try:
            for hook in capability.start_hooks:
                self._call(hook, loop, None)
        except CodeRuntimeError:
            raise
        except Exception as error:
            raise ConfigError(
                f"caps.{capability.name} did not start: {type(error).__name__}: {error}"
            ) from error
        self._loops[capability] = loop

    def _close(self, capability: Capability, loop: "AbstractEventLoop | None") -> None:
        for hook in reversed(capability.close_hooks):
            try:
                self._call(hook, loop, _CLOSE_SECONDS)
            except Exception:
                logs.logger().exception("a capability did not close", capability=capability.name)

    def _call(self, hook: Callable[[], Any], loop: "AbstractEventLoop | None", timeout: float | None) -> None:
        done = hook()
        if hasattr(done, "__await__"):
            import asyncio

            blocked = loop is asyncio._get_running_loop()  # A blocking close, called from that very loop.
            self._threads.submit(done, None if blocked else loop).result(timeout)
