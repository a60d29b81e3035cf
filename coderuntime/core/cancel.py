"""The one way to stop a run or a call."""

from collections.abc import Callable

from coderuntime.core.results import ErrorKind, RunError

_TYPES = {
    "timeout": "TimeoutError",
    "memory": "MemoryError",
    "budget": "BudgetExceeded",
    "cancelled": "Cancelled",
    "crashed": "WorkerCrashed",
    "audit": "AuditError",
}


def failure(kind: ErrorKind, message: str) -> RunError:
    return RunError(kind, _TYPES[kind], message, retryable=kind in ("crashed", "audit"))


# Two ways to stop a run that are no errors.
ENDED = failure("cancelled", "the run has ended.")
PAUSED = failure("cancelled", "the run has paused.")
_ORPHANED = failure("cancelled", "the run that started this one has ended.")


class CancelToken:
    """Any thread may cancel it, and so may a signal handler, which is why it takes no lock.

    It is cancelled with its `parent`, until it is detached.
    """

    __slots__ = ("_parent", "_watchers", "reason")

    def __init__(self, parent: "CancelToken | None" = None) -> None:
        self.reason: RunError | None = None
        self._parent = parent
        self._watchers: dict[Callable[[], object], None] = {}
        if parent is not None:
            parent.watch(self._orphan)

    def cancel(self, reason: RunError) -> None:
        """The first reason stands."""
        if self.reason is None:
            self.reason = reason
            for watcher in [*self._watchers]:
                watcher()

    def watch(self, watcher: Callable[[], object]) -> None:
        """Have `watcher` called on cancelling, or now if that has happened. In a race it is called twice."""
        self._watchers[watcher] = None
        if self.reason is not None:
            watcher()

    def unwatch(self, watcher: Callable[[], object]) -> None:
        self._watchers.pop(watcher, None)

    def detach(self) -> None:
        if self._parent is not None:
            self._parent.unwatch(self._orphan)

    def _orphan(self) -> None:
        self.cancel(_ORPHANED)
