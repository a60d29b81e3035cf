"""One run, and one call on its way through the gate."""

import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from queue import Empty, SimpleQueue
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import msgspec

from coderuntime.core.binding.action import Action, Provider
from coderuntime.core.binding.context import Resource
from coderuntime.core.cancel import CancelToken, failure
from coderuntime.core.errors import AuditError, LogFull
from coderuntime.core.journal.calls import LoggedCall
from coderuntime.core.policy import CountedCall, Decision, Need
from coderuntime.core.results import ApprovalRequest, CallRecord, ErrorKind, Event, RunError
from coderuntime.core.wire.frames import FileUse

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from coderuntime.core.gate.allowance import Allowance
    from coderuntime.core.journal.scrubber import Scrubber


class Run:
    """Once `token` is cancelled, none of its calls may start."""

    allowance: "Allowance"
    """Set when its first call arrives."""
    context_secrets: "tuple[list[str | bytes], tuple[Scrubber, Scrubber]] | None" = None
    loops: "Mapping[Provider, AbstractEventLoop]" = MappingProxyType({})
    """The capabilities whose async handlers must stay on the loop that they started on."""
    within: Callable[[int], contextlib.AbstractContextManager[object]] | None = None
    """For tracing: given a call's id, the context that its handler runs in."""
    files: FileUse | None = None
    """For a JSON tool call: the file that the host sends with it."""
    number = first_call = _holds = 0
    code = ""
    began = _held_at = 0.0
    deadline = math.inf
    budget: list[int]
    """Calls left, in a list so that the runs of child sessions draw on it too."""
    room = 4 << 20
    """Bytes of arguments that `calls` may still keep."""

    def __init__(
        self,
        context: Any = None,
        on_event: Callable[[Event], object] | None = None,
        loop: "AbstractEventLoop | None" = None,
        parent: "Run | None" = None,
    ) -> None:
        self.context, self.on_event, self.loop, self.parent = context, on_event, loop, parent
        self.token: CancelToken = CancelToken(parent.token if parent else None)
        self.variables = contextvars.copy_context()
        self.calls: list[CallRecord] = []
        self.open: dict[int, Invocation] = {}
        self.unanswered: dict[str, Invocation] = {}
        """By request id, the calls that wait for an approver."""
        self.pending: list[ApprovalRequest] = []
        self.tape: list[int] = []
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def begin(self, seconds: float, calls: int) -> None:
        self.began = time.monotonic()
        self.deadline, self.budget = self.began + seconds, self.parent.budget if self.parent else [calls]

    def fail(self, kind: ErrorKind, message: str) -> None:
        self.token.cancel(failure(kind, message))

    def emit(self, event: Event) -> None:
        if (on_event := self.on_event) is not None:
            on_event(event)

    def wake(self) -> None:
        """Have the run's supervisor look at it now."""
        self._wakeups.put(None)

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(Empty):
            self._wakeups.get(timeout=seconds)

    def overdue(self) -> bool:
        return not self._holds and time.monotonic() > self.deadline

    def is_over(self) -> bool:
        return self.token.reason is not None or self.overdue()

    @contextlib.contextmanager
    def clock_held(self, lock: threading.RLock) -> Iterator[None]:
        """Stop the wall clock, and that of the runs above this one."""
        with lock:
            if not self._holds:
                self._held_at = time.monotonic()
            self._holds += 1
        try:
            with self.parent.clock_held(lock) if self.parent else contextlib.nullcontext():
                yield
        finally:
            with lock:
                if self._holds == 1:
                    self.deadline += time.monotonic() - self._held_at
                self._holds -= 1


def log_failure(error: AuditError) -> RunError:
    return failure("budget" if isinstance(error, LogFull) else "audit", str(error))


Outcome = tuple[str, dict[str, bytes]]
"""A call's status, and the encoded fields of its `call.end`."""

_LATER: Any = None
_UNDECIDED = Decision("deny", None)


class Invocation(msgspec.Struct, eq=False):
    """Each step of the gate fills in the fields under its name, and later steps only read them."""

    run: Run
    token: CancelToken
    """The run's, unless the call can be given up on alone."""
    id: int
    name: str
    line: int | None
    request: bytes
    blocking: bool = False
    """Whether the snippet does nothing until it has the reply."""
    files: FileUse | None = None
    moved: int = 0
    """How far a replay has moved its id from the place at which the worker waits for the reply."""
    past: LoggedCall | None = None
    """In a resumed run, what the log has of this call already."""
    # Validate.
    known: bool = False
    """Whether the name is an action's. Only then are the next two set."""
    action: Action = _LATER
    capability: Provider = _LATER
    args: dict[str, Any] = {}
    encoded_args: bytes = b"{}"
    # Resolve.
    ctx: Any = None
    """Its `CallContext`, if the action takes one."""
    resources: tuple[Resource, ...] = ()
    names: tuple[str, ...] = ()
    needs: tuple[Need, ...] = ()
    usage: CountedCall | None = None
    """Only where it is needed: for checks, or by a policy that remembers."""
    # Decide and approve.
    decision: Decision = _UNDECIDED
    refused_by: str = "capability"
    approval: dict[str, Any] | None = None
    # Log the intent.
    record: CallRecord = _LATER
    logged: int = 0
    """How many records the log must have written to hold its intent."""
    # Execute.
    started: float = 0.0
    attempts: int = 0
    busy: list[str] = []
    """The session's id, once for each thread that is in its handler."""
    outcome: Outcome | None = None
    reply: bytes = b""
    """What the snippet gets. Empty if it gets nothing, because the run has stopped or will pause."""
