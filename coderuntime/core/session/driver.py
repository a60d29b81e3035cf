"""Drive one run to its end, within its limits, whatever the worker and the handlers do.

The caller's thread reads the worker's frames until the first call. It then hands the reading to a second
thread, which serves calls in place, and only keeps time. So a handler that hangs can't hold the caller,
and a run costs one thread hop however many calls it makes.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from coderuntime.core import logs
from coderuntime.core.gate.dispatch import Dispatcher, Steps
from coderuntime.core.gate.state import ENDED, PAUSED, Scope
from coderuntime.core.isolation.process import TICK, Gone, WorkerProcess
from coderuntime.core.limits import Limits
from coderuntime.core.results import Event
from coderuntime.core.session.observation import Output
from coderuntime.core.threads import Threads
from coderuntime.core.wire import frames

_KILL_AFTER = 0.4  # Seconds that an interrupted snippet has to unwind and keep its variables.
_SETTLE_SECONDS = 0.2  # Seconds that a cancelled handler has to say how it ended.
_QUIET_SECONDS = 0.04  # Calls sent together should pause together.
_TAPE_MARKS = 1 << 20
_decode_call = msgspec.json.Decoder(frames.Call).decode
_decode_done = msgspec.json.Decoder(frames.Done).decode


class Supervisor:
    """What every run needs, with a worker or without: a deadline, a pause and a clean end."""

    def __init__(self, gate: Steps, scope: Scope, limits: Limits, threads: Threads, lock: Any) -> None:
        self._gate, self._scope, self._limits, self._threads, self._lock = gate, scope, limits, threads, lock
        self._calls: Dispatcher | None = None
        self._settle_by = 0.0

    def call(self, name: str, request: bytes) -> bytes:
        """One call with no snippet. Gives the reply, or nothing if the run stopped or paused first."""
        scope, replies, served = self._scope, [b""], threading.Event()
        self._calls = calls = self._dispatcher(lambda _, reply: replies.append(reply))

        def serve() -> None:
            try:
                calls.serve(name, None, True, request)
            finally:
                served.set()
                scope.wakeups.put(None)

        try:
            self._hand_over(serve)
            while not (served.is_set() or scope.stopped):
                scope.wait(TICK)
                self._check_deadline()
            if scope.pending:
                scope.stop(PAUSED)
        finally:
            self._end_calls()
        return replies[-1] if scope.stopped is ENDED else b""

    def _dispatcher(self, reply: Callable[[int, bytes], None]) -> Dispatcher:
        return Dispatcher(self._gate, self._scope, self._limits, self._threads, reply)

    def _hand_over(self, job: Callable[[], None]) -> bool:
        try:
            self._threads.start(partial(self._scope.variables.run, job))
        except RuntimeError:
            self._scope.fail("crashed", "the host could not start a thread for a call.")
            return False
        return True

    def _check_deadline(self) -> None:
        if self._scope.overdue():
            waiting = ", ".join(sorted({call.name for call in list(self._scope.open.values())}))
            during = f" while it waited for {waiting}" if waiting else ""
            self._scope.fail(
                "timeout", f"the run passed its limit of {self._limits.wall_seconds:g} s{during}."
            )

    def _end_calls(self) -> None:
        scope = self._scope
        scope.stop(ENDED)
        if self._calls is not None:
            give_up = self._settle_by or time.monotonic() + _SETTLE_SECONDS
            while (scope.open or self._calls.in_flight) and time.monotonic() < give_up:
                time.sleep(0.002)
            self._gate.abandon(scope)
        scope.on_event = None  # An abandoned thread must not report on a run that has returned.


class Driver(Supervisor):
    """Afterwards `done` is the worker's report, or None if it died or was killed first."""

    done: frames.Done | None = None
    value = b"null"
    cpu_seconds = 0.0

    def run(self, worker: WorkerProcess, payload: bytes, memory_ceiling: int | None) -> None:
        """`memory_ceiling` is the resident size to stop at, where no rlimit does that."""
        scope, limits = self._scope, self._limits
        self.stdout, self.stderr = Output(limits.output_chars), Output(limits.output_chars)
        self._worker, self._memory_ceiling = worker, memory_ceiling
        self._frames: deque[tuple[int, bytes]] = deque()
        self._over = False
        self._kill_at = self._signal_at = self._last_call_at = 0.0
        self._marks = 0
        # Held by whichever thread reads the worker, and let go while that thread serves a call.
        self._reading = threading.Lock()
        self._reading.acquire()
        self._cpu_at_start, worker.idle_since_cpu = worker.idle_since_cpu or 0.0, None
        self._watch_at = time.monotonic() + TICK / 2
        try:
            worker.send(frames.RUN, payload, self._watch)
            self._gate.commit(scope)  # `run.start` is written while the worker compiles, before any call.
            self._read_as_supervisor()
            if not self._over:
                self._supervise()
        except BaseException:  # Ctrl-C, most likely.
            scope.fail("cancelled", "the run was interrupted in the host.")
            worker.kill()
            self.done = None
            raise
        finally:
            self._end_calls()
            used = worker.cpu_seconds()
            self.cpu_seconds = max(used - self._cpu_at_start, 0)
            worker.idle_since_cpu = used

    def _supervise(self) -> None:
        scope = self._scope
        self._calls = calls = self._dispatcher(self._reply)
        pumped = threading.Event()
        if not self._hand_over(partial(self._pump, calls, pumped)):
            self._reading.release()
        while not pumped.is_set():
            if scope.stopped and self._reading.acquire(blocking=False):  # The pump is stuck in a handler.
                scope.on_event = None  # Or in the listener, where this thread must not queue behind it.
                self._read_as_supervisor()
                break
            scope.wait(TICK if not (scope.stopped or scope.pending) else TICK / 5)
            if not pumped.is_set():
                self._gate.commit(scope)
            self._watch()
        while calls.in_flight and not scope.stopped:  # Calls that the snippet did not wait for.
            scope.wait(TICK)
            self._check_deadline()

    def _read_as_supervisor(self) -> None:
        """Read to the end of the run, or up to a call that needs serving."""
        while not self._over:
            if not self._frames:
                self._receive()
                if not (self._frames and self._frames[-1][0] == frames.DONE):
                    self._watch()
            elif self._frames[0][0] == frames.CALL and not self._scope.stopped:
                return
            elif event := self._take(*self._frames.popleft()):
                self._scope.emit(event)

    def _pump(self, calls: Dispatcher, pumped: threading.Event) -> None:
        scope, queue = self._scope, self._frames
        try:
            while not self._over:
                if not queue:
                    self._receive()
                    continue
                kind, payload = queue.popleft()
                if kind == frames.CALL:
                    if not self._aside(self._serve, calls, payload):
                        return
                elif (event := self._take(kind, payload)) and not self._aside(scope.emit, event):
                    return
        except BaseException as error:
            self._crash(f"the host failed with {type(error).__name__} while reading")
        pumped.set()
        scope.wakeups.put(None)

    def _aside(self, job: Callable[..., object], *args: object) -> bool:
        """Run the application's code, which may hang. False if the supervisor took over the reading."""
        self._reading.release()
        try:
            job(*args)
        except BaseException as error:
            logs.logger().error("serving a run failed", exc_info=error)
            self._scope.fail("crashed", f"the host failed with {type(error).__name__}.")
        return self._reading.acquire(False)

    def _serve(self, calls: Dispatcher, payload: bytes) -> None:
        scope = self._scope
        head, _, requests = payload.partition(b"\n")
        call = self._parse(_decode_call, head)
        if call is not None and not scope.stopped:
            calls.serve(call.name, call.line, call.blocking, requests)
            if scope.pending:
                self._last_call_at = time.monotonic() - _QUIET_SECONDS * call.blocking
                scope.wakeups.put(None)

    def _reply(self, number: int, replies: bytes) -> None:
        self._worker.send(frames.REPLY, b"%d\n%b" % (number, replies), self._going)

    def _going(self) -> bool:
        return self._scope.stopped is None

    def _receive(self) -> None:
        try:
            self._frames.extend(self._worker.read())
        except Gone:
            self._crash("the worker died")
        except frames.BadFrame as error:
            self._crash(f"the worker sent {error}")

    def _take(self, kind: int, payload: bytes) -> Event | None:
        """Deal with any frame but a call to serve. Gives the event to pass on, if there is one."""
        if kind == frames.DONE:
            head, _, self.value = payload.partition(b"\n")
            self.done = self._parse(_decode_done, head)
            self._over = True
            if self._frames:
                self._crash("the worker went on after the end of its run")
        elif kind in (frames.STDOUT, frames.STDERR):
            stream = self.stdout if kind == frames.STDOUT else self.stderr
            room, text = self._limits.output_chars - stream.total, payload.decode(errors="replace")
            stream.add(text)
            if self._scope.on_event is not None and room > 0 and text:
                return Event("stdout" if kind == frames.STDOUT else "stderr", text[:room])
        elif kind == frames.OVER:
            self._scope.fail("budget", f"{payload[:500].decode(errors='replace')}.")
        elif kind != frames.CALL:  # A call gets here only once the run has stopped, and is dropped.
            self._crash("the worker sent a frame out of turn")
        return None

    def _parse(self, decode: Callable[[bytes], Any], head: bytes) -> Any:
        try:
            if len(head) > frames.HEAD_BYTES:
                raise ValueError
            message = decode(head)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return self._crash("the worker sent a malformed frame")
        if message.tape:
            self._marks += len(message.tape)
            if self._marks > _TAPE_MARKS + 3 * self._limits.calls or len(message.tape) % 3:
                return self._crash("the worker sent a malformed record of its clock")
            with self._lock:
                self._scope.tape += message.tape
        return message

    def _crash(self, what: str) -> None:
        self._scope.fail("crashed", f"{what}.")
        self._worker.kill()
        self.done, self._over = None, True

    def _watch(self) -> bool:
        """Enforce the limits: first interrupt, then kill. Only the caller's thread does this."""
        scope, worker, now = self._scope, self._worker, time.monotonic()
        if not scope.stopped and (now >= self._watch_at or scope.pending):
            self._watch_at = now + TICK / 2
            self._check_limits(now)
        if scope.stopped and not self._over:
            if not self._kill_at:
                self._kill_at = now + (0 if scope.stopped is PAUSED else _KILL_AFTER)
                self._settle_by = now + _SETTLE_SECONDS
            if now >= self._kill_at or scope.stopped.kind == "memory":
                worker.kill()
            elif now >= self._signal_at:
                self._signal_at = now + TICK / 2
                worker.interrupt()
        return True

    def _check_limits(self, now: float) -> None:
        scope, worker, limits = self._scope, self._worker, self._limits
        self._check_deadline()
        if worker.cpu_seconds() - self._cpu_at_start > limits.cpu_seconds:
            scope.fail("timeout", f"the run passed its limit of {limits.cpu_seconds:g} s of CPU time.")
        if self._memory_ceiling is not None and worker.resident_bytes() > self._memory_ceiling:
            scope.fail("memory", f"the run passed its limit of {limits.memory_mb} MB.")
        serving = not self._reading.locked()
        if serving and worker.hung_up():
            scope.fail("crashed", "the worker died.")
        if scope.pending and not serving and now - self._last_call_at >= _QUIET_SECONDS:
            with self._lock:  # A pause waits for the calls under way, so that it leaves no outcome unknown.
                if not scope.open and not self._over:
                    scope.stop(PAUSED)
