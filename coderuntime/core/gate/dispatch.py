"""Take a run's calls through the gate: one in place, or many side by side."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from typing import Protocol

from coderuntime.core.gate.state import Invocation, Scope
from coderuntime.core.limits import Limits
from coderuntime.core.threads import Threads

Reply = Callable[[int, bytes], None]
"""Sends the replies, a line each, to the calls that start at this number in the run."""

_TICK = 0.05
_READ_BATCH = 512
_HELD_BYTES = 1 << 13


class Steps(Protocol):
    """The gate, or a playback of one."""

    def admit(self, call: Invocation) -> bool: ...
    def commit(self, scope: Scope, *, durable: bool = False) -> None: ...
    def execute(self, call: Invocation) -> None: ...
    def log_outcome(self, call: Invocation) -> None: ...
    def abandon(self, scope: Scope) -> None: ...


class Dispatcher:
    """Calls are admitted in order by one thread, so the logged calls of a run are always its first ones."""

    def __init__(self, gate: Steps, scope: Scope, limits: Limits, threads: Threads, reply: Reply) -> None:
        self._gate, self._scope, self._limits = gate, scope, limits
        self._threads, self._reply = threads, reply
        self._received = 0
        self._queue: deque[tuple[Invocation, bool]] = deque()
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)
        self._lanes = 0
        self._lane_coming = False
        self._wake_at = -1
        self._bytes_in_flight = 0
        self.in_flight = 0
        """Calls handed to lanes and not yet answered."""

    def serve(self, name: str, line: int | None, blocking: bool, requests: bytes) -> None:
        scope = self._scope
        count = requests.count(b"\n") + 1
        if count > scope.budget[0]:
            message = f"the run would make more than the limit of {self._limits.calls:,} calls"
            return scope.fail("budget", f"{message}. Do the work in fewer calls, or over several runs.")
        scope.budget[0] -= count
        first = scope.first_call + self._received
        self._received += count
        if count == 1:
            call = Invocation(scope, first, name, line, requests)
            return self._one(call) if blocking else self._concurrent(call)
        numbered = enumerate(requests.split(b"\n"), first)
        self._many((Invocation(scope, id, name, line, request) for id, request in numbered), count)

    def _one(self, call: Invocation) -> None:
        gate, scope = self._gate, self._scope
        if self.in_flight >= self._limits.concurrency:
            self._wait_until(self._limits.concurrency - 1)
        if gate.admit(call):
            reads = call.action.effect == "read"
            gate.commit(scope, durable=not reads)
            gate.execute(call)
            if reads:
                # The worker goes on meanwhile. The outcome is written with the next record, or within a
                # tick; if a crash loses it, nothing has come of it, and a resumed run reads again.
                self._reply(call.id - scope.first_call, call.reply)
                return gate.log_outcome(call)
            gate.log_outcome(call)
        gate.commit(scope)
        if call.reply:
            self._reply(call.id - scope.first_call, call.reply)

    def _concurrent(self, call: Invocation) -> None:
        # An honest worker keeps within the window, so only another kind is ever held up here.
        self._wait_until(self._limits.concurrency - 1)
        room = self._limits.value_bytes - len(call.request)
        while self.in_flight and self._bytes_in_flight > room and not self._scope.stopped:
            self._wait_until(self.in_flight - 1)
        admitted = self._gate.admit(call)
        self._gate.commit(self._scope)
        if admitted or call.reply:  # A lane sends even a refusal: this thread must keep reading.
            self._start([call], answer=True)

    def _many(self, waiting: Iterator[Invocation], left: int) -> None:
        """Admit a batch, write its intents at once, and let the lanes at it.

        Calls with effects are admitted only as lanes come free, because after a crash each one that was
        admitted counts as possibly done.
        """
        gate, scope, concurrency = self._gate, self._scope, self._limits.concurrency
        unanswered: deque[Invocation] = deque()
        while left and not scope.stopped:
            batch: list[Invocation] = []
            room, reads = 1, True  # Until the first call admitted shows what effect the action has.
            for call in islice(waiting, _READ_BATCH):
                left -= 1
                unanswered.append(call)
                if gate.admit(call):
                    if not batch:
                        reads = call.action.effect == "read"
                        room = _READ_BATCH if reads else concurrency - self.in_flight
                    batch.append(call)
                else:
                    call.settled = True
                if len(batch) >= room or scope.stopped:
                    break
            gate.commit(scope, durable=not reads)
            self._start(batch, answer=False)
            self._answer(unanswered)
            self._wait_until(concurrency - 1, unanswered)
        self._wait_until(0, unanswered)
        gate.commit(scope)
        self._answer(unanswered)

    def _answer(self, calls: deque[Invocation]) -> None:
        """Send the replies that are ready, in order, and so let go of them."""
        ready = []
        while calls and calls[0].settled:
            ready.append(calls.popleft())
        if ready:
            self._gate.commit(self._scope)
        for unsent, group in groupby(ready, lambda call: bool(call.reply)):
            while unsent and (part := list(islice(group, _READ_BATCH))):
                self._reply(part[0].id - self._scope.first_call, b"\n".join([call.reply for call in part]))

    def _wait_until(self, in_flight: int, unanswered: deque[Invocation] | None = None) -> None:
        while self.in_flight > in_flight and not self._scope.stopped:
            with self._lock:
                self._wake_at = in_flight
                if self.in_flight > in_flight:
                    self._progress.wait(_TICK)
                self._wake_at = -1
            if unanswered:
                self._answer(unanswered)

    def _start(self, calls: list[Invocation], *, answer: bool) -> None:
        with self._lock:
            self.in_flight += len(calls)
            if answer:
                self._bytes_in_flight += len(calls[0].request)
            self._queue.extend([(call, answer) for call in calls])
        self._add_lane()

    def _add_lane(self) -> None:
        """Each lane calls up one more. That one gets the GIL only if a handler blocks, so quick handlers
        share a thread or two and slow ones get one each."""
        with self._lock:
            if self._lane_coming or not self._queue or self._lanes >= self._limits.concurrency:
                return
            self._lane_coming = True
            self._lanes += 1
        try:
            self._threads.start(self._lane)
        except RuntimeError:  # The system has no thread to give. The lanes that exist carry on.
            with self._lock:
                self._lane_coming = False
                self._lanes -= 1
                if not self._lanes:
                    self._scope.fail("crashed", "the host could not start a thread for a call.")

    def _lane(self) -> None:
        gate, scope, queue = self._gate, self._scope, self._queue
        self._lane_coming = False
        call: Invocation | None = None
        answer = False
        while True:
            with self._lock:
                if call is not None:
                    self.in_flight -= 1
                    if answer:
                        self._bytes_in_flight -= len(call.request)
                        if not self.in_flight:
                            scope.wakeups.put(None)
                    if self.in_flight <= self._wake_at:
                        self._wake_at = -1
                        self._progress.notify()
                if not queue:
                    self._lanes -= 1
                    return
                call, answer = queue.popleft()
            if queue and not self._lane_coming:
                self._add_lane()
            try:
                if not call.reply:
                    if answer and call.action.effect != "read":  # Here, so that many share one sync.
                        gate.commit(scope, durable=True)
                    scope.variables.copy().run(gate.execute, call)
                    gate.log_outcome(call)
                # A large reply goes at once, or a slow first item would make a map hold all the rest.
                if answer or len(call.reply) > _HELD_BYTES:
                    gate.commit(scope)
                    self._reply(call.id - scope.first_call, call.reply)
                    call.reply, call.outcome = b"", ("", {})
                elif call.action.effect != "read":
                    gate.commit(scope)
                call.settled = True
            except Exception as error:
                scope.fail("crashed", f"the host failed with {type(error).__name__} during {call.name}.")
