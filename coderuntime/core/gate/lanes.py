"""Schedule a run's calls: one in place, or many side by side. What happens to each is the gate's business."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Protocol

from coderuntime.core.gate.allowance import LARGE, Allowance
from coderuntime.core.gate.run import Invocation, Run
from coderuntime.core.limits import Limits
from coderuntime.core.threads import Threads
from coderuntime.core.wire.frames import FileUse

Reply = Callable[[int, bytes], None]
"""Sends the replies, a line each, to the calls that start at this number in the run."""

_TICK = 0.05
_READ_BATCH = 512
_DECODED_SIZE = 16  # How many times its text a request may take once decoded.


class CallServer(Protocol):
    """What serves a run's calls: the gate, or a playback of one."""

    def steps(self, call: Invocation) -> Iterator[bool]: ...
    def flush(self, durable: bool = False) -> None: ...
    def abandon(self) -> None: ...


class Lanes:
    """Calls are admitted in order by one thread, so the logged calls of a run are always its first ones."""

    def __init__(self, gate: CallServer, run: Run, limits: Limits, threads: Threads, reply: Reply) -> None:
        self._gate, self._run, self._limits, self._threads, self._reply = gate, run, limits, threads, reply
        self._token = run.token
        self._allowance = run.allowance = Allowance(limits.value_bytes)
        self._received = 0
        self._queue: deque[tuple[Invocation, Iterator[bool], bool]] = deque()
        self._finished: deque[tuple[int, bytes]] = deque()
        """The replies of a map that have yet to be sent."""
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)
        self._lanes, self._lane_coming, self._wake_at = 0, False, -1
        self._running: list[str] = []
        self._bytes_in_flight = 0
        self.in_flight = 0
        """Calls handed to lanes and not yet through the gate."""

    def serve(
        self,
        name: str,
        line: int | None,
        blocking: bool,
        requests: bytes,
        files: FileUse | None = None,
        width: int = 0,
    ) -> None:
        run, token = self._run, self._token
        count = requests.count(b"\n") + 1
        if count > run.budget[0]:
            message = f"the run would make more than the limit of {self._limits.calls:,} calls"
            return run.fail("budget", f"{message}. Do the work in fewer calls, or over several runs.")
        run.budget[0] -= count
        first = run.first_call + self._received
        self._received += count
        if count > 1:
            numbered = enumerate(requests.split(b"\n"), first)
            return self._many((Invocation(run, token, id, name, line, each) for id, each in numbered), width)
        if self.in_flight:  # An honest worker keeps within the window, so only another kind waits here.
            self._wait_for_room(self._limits.concurrency - 1, self._limits.value_bytes - len(requests))
        call = Invocation(run, token, first, name, line, requests, blocking, files)
        steps = self._gate.steps(call)
        if blocking:
            for admitted in steps:
                if not admitted:
                    self._reply(first - run.first_call, call.reply)
                    call.reply = b""
            self._answer(call)
        elif _admit(call, steps) or call.reply:  # A lane sends even a refusal: this thread must keep reading.
            self._start([(call, steps, True)])

    def _many(self, calls: Iterator[Invocation], width: int) -> None:
        """Admit a batch, so that its intents are written at once, and let the lanes at it.

        Calls with effects are admitted only as lanes come free, because after a crash each one that was
        admitted counts as possibly done.
        """
        concurrency = min(width or self._limits.concurrency, self._limits.concurrency)
        most_bytes = self._limits.value_bytes // _DECODED_SIZE
        batch: list[tuple[Invocation, Iterator[bool], bool]] = []
        size = 0
        for call in calls:
            steps = self._gate.steps(call)
            if _admit(call, steps):
                batch.append((call, steps, False))
                size += len(call.request)
                reads = call.action.effect == "read"
                room = _READ_BATCH if reads and not width else concurrency - self.in_flight
                if len(batch) >= room or size > most_bytes:
                    self._gate.flush(not reads)  # Each call's own commit is then covered.
                    self._start(batch)
                    self._wait_for_room(concurrency - 1, most_bytes)
                    batch, size = [], 0
            else:
                self._answer(call)
            if self._token.reason:
                break
        self._start(batch)
        self._wait_for_room(0, 0)

    def _answer(self, call: Invocation) -> None:
        if call.reply:
            self._reply(call.id - call.moved - self._run.first_call, call.reply)
            call.reply = b""
        if call.name in self._allowance.expected:
            self._allowance.give_back(call)

    def _send_finished(self) -> None:
        """Send each stretch of replies that follow one another as one frame."""
        replies = sorted([self._finished.popleft() for _ in range(len(self._finished))])
        for offset, stretch in groupby(enumerate(replies), lambda each: each[1][0] - each[0]):
            places, pairs = zip(*stretch, strict=True)
            self._reply(offset + places[0] - self._run.first_call, b"\n".join([pair[1] for pair in pairs]))

    def _wait_for_room(self, calls: int, size: int) -> None:
        """Wait until no more than these are in flight."""
        while not self._token.reason:
            with self._lock:
                done = not self.in_flight or (self.in_flight <= calls and self._bytes_in_flight <= size)
                if not done:
                    self._wake_at = min(calls, self.in_flight - 1)
                    self._progress.wait(_TICK)
                    self._wake_at = -1
            if self._finished:
                self._send_finished()
            if done:
                return

    def _start(self, calls: list[tuple[Invocation, Iterator[bool], bool]]) -> None:
        with self._lock:
            self.in_flight += len(calls)
            self._bytes_in_flight += sum([len(each[0].request) for each in calls])
            self._queue.extend(calls)
        self._add_lane()

    def _can_start(self) -> bool:
        """Whether there is a call to start, and room for its result. Call with the lock held."""
        if not (self._queue and self._allowance.expected):
            return bool(self._queue)
        name = self._queue[0][0].name
        return self._allowance.has_room(name, self._running.count(name))

    def _add_lane(self) -> None:
        """Each lane calls up one more. That one gets the GIL only if a handler blocks, so quick handlers
        share a thread or two and slow ones get one each."""
        with self._lock:
            if self._lane_coming or self._lanes >= self._limits.concurrency or not self._can_start():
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
                    self._run.fail("crashed", "the host could not start a thread for a call.")

    def _lane(self) -> None:
        run, queue = self._run, self._queue
        self._lane_coming = False
        size, name, alone = -1, "", False
        while True:
            with self._lock:
                if size >= 0:
                    self.in_flight -= 1
                    self._running.remove(name)
                    self._bytes_in_flight -= size
                    if alone and not self.in_flight:
                        run.wake()
                    if self.in_flight <= self._wake_at:
                        self._wake_at = -1
                        self._progress.notify()
                if not self._can_start():
                    self._lanes -= 1
                    return
                call, steps, alone = queue.popleft()
                self._running.append(name := call.name)
            if queue and not self._lane_coming:
                self._add_lane()
            size = len(call.request)
            try:
                run.variables.copy().run(next, steps, None)
                # A map's small replies wait to be sent together. A large one goes at once, to free memory.
                if alone or not 0 < len(call.reply) <= LARGE or name in self._allowance.expected:
                    self._answer(call)
                else:
                    self._finished.append((call.id - call.moved, call.reply))
            except Exception as error:
                run.fail("crashed", f"the host failed with {type(error).__name__} during {call.name}.")


def _admit(call: Invocation, steps: Iterator[bool]) -> bool:
    """Take a call as far as its intent. Gives whether there is more to do.

    One whose preview was approved goes all the way, before it can grow stale or the next call can change it.
    """
    admitted = next(steps, False)
    if admitted and call.approval is not None and call.action.preview is not None:
        return next(steps, False)
    return admitted
