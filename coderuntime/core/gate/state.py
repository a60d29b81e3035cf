"""What the gate works on: a session's standing, one run, one call."""

import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import msgspec

from coderuntime.authoring import Capability
from coderuntime.authoring.action import Action
from coderuntime.core.binding.context import Protected, Resource
from coderuntime.core.gate.hooks import Hook
from coderuntime.core.gate.menu import Menu
from coderuntime.core.journal.writer import Log
from coderuntime.core.limits import Limits
from coderuntime.core.policy import Policy
from coderuntime.core.policy.ledger import Decision, Ledger, Need
from coderuntime.core.results import ApprovalRequest, CallRecord, ErrorKind, Event, RunError
from coderuntime.core.threads import Threads

if TYPE_CHECKING:
    import asyncio

Approver = Callable[[ApprovalRequest], Any]

# Two ways to stop a run that are no errors.
ENDED = RunError("cancelled", "Cancelled", "the run has ended.")
PAUSED = RunError("cancelled", "Cancelled", "the run has paused.")
ORPHANED = RunError("cancelled", "Cancelled", "the run that started this one has ended.")


@dataclass(slots=True, kw_only=True)
class Tenant:
    """`log.lock` guards all that changes here and in its runs. A child session shares its parent's."""

    id: str
    labels: Mapping[str, str]
    context: Any
    limits: Limits
    menu: Menu
    ledger: Ledger
    log: Log
    threads: Threads
    hooks: tuple[Hook, ...]
    approver: Approver | str | None
    approval_seconds: float | None
    protected: Protected
    narrowing: Policy | None
    own: Sequence[Capability]
    """`narrowing` and `own` are what the session adds to its runtime, and hands on to its children."""
    depth: int = 0
    state_home: Path | None = None
    """A child keeps its capabilities' state, such as staged writes, with its parent's."""
    next_call: int = 1
    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    history: list[CallRecord] = field(default_factory=list)
    """Kept only where there are hooks to read it."""
    interrupted: str | None = None
    """Why the worker's variables could not be rebuilt by a replay."""


class Scope:
    """One run. Once `stopped` is set, none of its calls may start."""

    def __init__(
        self, on_event: Callable[[Event], object] | None, loop: "asyncio.AbstractEventLoop | None"
    ) -> None:
        self.on_event, self.loop = on_event, loop
        self.variables = contextvars.copy_context()
        self.number = 0
        self.first_call = 0
        self.code = ""
        self.deadline = math.inf
        self.stopped: RunError | None = None
        self.budget = [0]
        """Calls left, in a list so that the runs of child sessions draw on it too."""
        self.calls: list[CallRecord] = []
        self.room = 4 << 20
        """Bytes of arguments that `calls` may still keep."""
        self.unanswered: dict[str, Invocation] = {}
        """By request id, the calls that wait for an approver."""
        self.open: dict[int, Invocation] = {}
        self.pending: list[ApprovalRequest] = []
        self.tape: list[int] = []
        self.wakeups: SimpleQueue[None] = SimpleQueue()
        self.parent: Scope | None = None
        self.children: list[Scope] = []
        self.holds = 0
        self._held_at = 0.0

    def stop(self, reason: RunError) -> None:
        """From any thread. The first reason stands."""
        if self.stopped is None:
            self.stopped = reason
            for call in [*self.open.values()]:
                call.cancel()
            for child in self.children[:]:
                child.stop(ORPHANED)
            self.wakeups.put(None)

    def emit(self, event: Event) -> None:
        if (on_event := self.on_event) is not None:
            on_event(event)

    def fail(self, kind: ErrorKind, message: str) -> None:
        self.stop(failure(kind, message))

    def wait(self, seconds: float) -> None:
        """Sleep until something happens that the run's supervisor should look at."""
        with contextlib.suppress(Empty):
            self.wakeups.get(timeout=seconds)

    def overdue(self) -> bool:
        return not self.holds and time.monotonic() > self.deadline

    @contextlib.contextmanager
    def clock_held(self, lock: threading.RLock) -> Iterator[None]:
        """Stop the wall clock, and that of the runs above this one."""
        with lock:
            if not self.holds:
                self._held_at = time.monotonic()
            self.holds += 1
        try:
            with self.parent.clock_held(lock) if self.parent else contextlib.nullcontext():
                yield
        finally:
            with lock:
                if self.holds == 1:
                    self.deadline += time.monotonic() - self._held_at
                self.holds -= 1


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


_LATER: Any = None
_UNDECIDED = Decision("deny", None)


class Invocation(msgspec.Struct, eq=False):
    """One call on its way through the gate. Each step fills in more."""

    scope: Scope
    id: int
    name: str
    line: int | None
    request: bytes
    known: bool = False
    """Whether the name is an action's. Only then are the next two set."""
    action: Action = _LATER
    capability: Capability = _LATER
    args: dict[str, Any] = {}
    encoded_args: bytes = b"{}"
    resources: tuple[Resource, ...] = ()
    names: tuple[str, ...] = ()
    needs: tuple[Need, ...] = ()
    ctx: Any = None
    """Its `CallContext`, if the action takes one."""
    decision: Decision = _UNDECIDED
    approval: dict[str, Any] | None = None
    """The answer, once there is one."""
    asked: dict[str, Any] | None = None
    """In a resumed run, the request that was logged before, with its decision."""
    logged: bool = False
    """In a resumed run, that the intent is in the log already."""
    record: CallRecord = _LATER
    started: float = 0.0
    attempts: int = 0
    abandoned: bool = False
    on_cancel: Callable[[], object] | None = None
    outcome: tuple[str, dict[str, bytes]] = ("", {})
    """The status, and the encoded fields of `call.end`."""
    reply: bytes = b""
    """What the snippet gets. Empty if it gets nothing, because the run has stopped or will pause."""
    settled: bool = False
    """In a map, that nothing is left to do but send `reply`, if there is one."""

    def cancel(self) -> None:
        self.abandoned = True
        if self.ctx is not None:
            self.ctx.cancelled.set()
        if (on_cancel := self.on_cancel) is not None:
            on_cancel()
