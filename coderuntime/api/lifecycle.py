"""Start a capability before its first use, and close it after its last."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from coderuntime.authoring.capability import wants_protected
from coderuntime.core import forks, logs
from coderuntime.core.binding.action import Provider
from coderuntime.core.binding.context import Protected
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
    """Where its async start hooks ran, if it has any."""
    caller: "AbstractEventLoop | None" = None


class Lifecycle:
    """Counts users: the runtime, sessions and open runs. A reload so closes the old one only when idle."""

    def __init__(self, threads: Threads, protected: Protected) -> None:
        self._threads, self._protected = threads, protected
        self._uses: WeakKeyDictionary[Provider, _Use] = WeakKeyDictionary()
        forks.watch(self)

    def forked(self) -> None:
        for use in self._uses.values():
            use.lock = threading.RLock()

    def acquire(self, capabilities: Iterable[Provider], loop: "AbstractEventLoop | None") -> list[Provider]:
        """All or none. Async hooks run on `loop`, or on the runtime's own."""
        held: list[Provider] = []
        try:
            for capability in capabilities:
                use = self._uses.setdefault(capability, _Use())
                with use.lock:
                    if orphaned := use.users and use.loop is not None and use.loop.is_closed():
                        self._close(capability, None)  # Its connections went with that loop.
                    if orphaned or not use.users:
                        use.loop, use.caller = self._start(capability, loop), loop
                    use.users += 1
                held.append(capability)
        except BaseException:
            self.release(held)
            raise
        return held

    def release(self, held: list[Provider]) -> None:
        while held:
            use = self._uses[capability := held.pop()]
            with use.lock:
                use.users -= 1
                if not use.users:
                    self._close(capability, use.loop or use.caller)

    def loops(self, capabilities: Iterable[Provider]) -> "dict[Provider, AbstractEventLoop]":
        """The loop that each must keep, unless that is the very loop which this thread holds up."""
        found = ((each, use.loop) for each in capabilities if (use := self._uses.get(each)))
        return {each: loop for each, loop in found if loop is not None and not _is_held_up(loop)}

    def _start(self, capability: Provider, loop: "AbstractEventLoop | None") -> "AbstractEventLoop | None":
        used = None
        try:
            for hook in capability.start_hooks:
                start = partial(hook, protected=self._protected) if wants_protected(hook) else hook
                used = self._call(start, loop, None) or used
        except CodeRuntimeError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise ConfigError(f"caps.{capability.name} did not start: {problem}") from error
        return used

    def _close(self, capability: Provider, loop: "AbstractEventLoop | None") -> None:
        for hook in reversed(capability.close_hooks):
            try:
                self._call(hook, loop, _CLOSE_SECONDS)
            except Exception:
                logs.logger().exception("a capability did not close", capability=capability.name)

    def _call(
        self, hook: Callable[[], Any], loop: "AbstractEventLoop | None", timeout: float | None
    ) -> "AbstractEventLoop | None":
        """Gives the loop on which the hook was awaited, if it was."""
        done = hook()
        if not hasattr(done, "__await__"):
            return None
        loop = self._threads.running(None if _is_held_up(loop) else loop)
        self._threads.submit(done, loop).result(timeout)
        return loop


def _is_held_up(loop: "AbstractEventLoop | None") -> bool:
    """Whether this is a blocking call, made from that very loop."""
    import asyncio

    return loop is asyncio._get_running_loop()
