"""Start a capability before its first use, and close it after its last."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from coderuntime.authoring import Capability
from coderuntime.core import forks, logs
from coderuntime.core.errors import CodeRuntimeError, ConfigError
from coderuntime.core.threads import Threads

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_CLOSE_SECONDS = 30


@dataclass(slots=True)
class _Use:
    """Each has its own lock, so that one tenant's slow hook holds up no other."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    users: int = 0
    loop: "AbstractEventLoop | None" = None


class Lifecycle:
    """Counts users: the runtime, sessions and open runs. A reload so closes the old one only when idle."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._uses: WeakKeyDictionary[Capability, _Use] = WeakKeyDictionary()
        forks.watch(self)

    def forked(self) -> None:
        for use in self._uses.values():
            use.lock = threading.RLock()

    def acquire(
        self, capabilities: Iterable[Capability], loop: "AbstractEventLoop | None"
    ) -> list[Capability]:
        """All or none. Async hooks run on `loop`, where the handlers that use their connections will."""
        held: list[Capability] = []
        try:
            for capability in capabilities:
                use = self._uses.setdefault(capability, _Use())
                with use.lock:
                    if not use.users:
                        self._start(capability, loop)
                        use.loop = loop
                    use.users += 1
                held.append(capability)
        except BaseException:
            self.release(held)
            raise
        return held

    def release(self, held: list[Capability]) -> None:
        while held:
            use = self._uses[capability := held.pop()]
            with use.lock:
                use.users -= 1
                if not use.users:
                    self._close(capability, use.loop)

    def _start(self, capability: Capability, loop: "AbstractEventLoop | None") -> None:
        try:
            for hook in capability.start_hooks:
                self._call(hook, loop, None)
        except CodeRuntimeError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise ConfigError(f"caps.{capability.name} did not start: {problem}") from error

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
