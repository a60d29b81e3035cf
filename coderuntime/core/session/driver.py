"""Drive one run to its end, within its limits, whatever the worker and the handlers do.

The caller's thread reads the worker's frames until the first call. It then hands the reading to a second
thread, which serves calls in place, and only keeps time. So a handler that hangs can't hold the caller,
and a run costs one thread hop however many calls it makes.
"""

import errno
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from coderuntime.core import logs, pictures
from coderuntime.core.cancel import ENDED, PAUSED
from coderuntime.core.gate.lanes import CallServer, Lanes, Reply
from coderuntime.core.gate.run import Run
from coderuntime.core.isolation.process import TICK, Gone
from coderuntime.core.isolation.sandbox import Sandbox
from coderuntime.core.limits import MIB, Limits
from coderuntime.core.results import ErrorKind, Event
from coderuntime.core.session.output import BoundedText
from coderuntime.core.threads import Threads
from coderuntime.core.wire import frames

_KILL_AFTER = 0.4  # Seconds that an interrupted snippet has to unwind and keep its variables.
_SETTLE_SECONDS = 0.2  # Seconds that a cancelled handler has to say how it ended.
_QUIET_SECONDS = 0.04  # Calls sent together should pause together.
_TAPE_MARKS = 1 << 20
_decode_call = msgspec.json.Decoder(frames.CallHead).decode
_decode_file = msgspec.json.Decoder(frames.FileRequest).decode
_decode_done = msgspec.json.Decoder(frames.Done).decode


class Supervisor:
    """What every run needs, with a worker or without: a deadline, a pause and a clean end."""

    _lanes: Lanes | None = None
    _settle_by = 0.0

    def __init__(self, gate: CallServer, run: Run, limits: Limits, threads: Threads, lock: Any) -> None:
        self._gate, self._run, self._limits, self._threads, self._lock = gate, run, limits, threads, lock

    def call(self, name: str, request: bytes) -> bytes:
        """One call with no snippet. Gives the reply, or nothing if the run stopped or paused first."""
        run, replies, served = self._run, [b""], threading.Event()
        lanes = self._open_lanes(lambda _, reply: replies.append(reply))

        def serve() -> None:
            try:
                lanes.serve(name, None, True, request, run.files)
            finally:
                served.set()
                run.wake()

        try:
            self._hand_over(serve)
            while not (served.is_set() or run.token.reason):
                run.wait(TICK)
                self._check_deadline()
            if run.pending:
                run.token.cancel(PAUSED)
        finally:
            self._end_calls()
        return replies[-1] if run.token.reason is ENDED else b""

    def _open_lanes(self, reply: Reply) -> Lanes:
        self._run.token.watch(self._run.wake)
        self._lanes = Lanes(self._gate, self._run, self._limits, self._threads, reply)
        return self._lanes

    def _hand_over(self, job: Callable[[], None]) -> bool:
        try:
            self._threads.start(partial(self._run.variables.run, job))
        except RuntimeError:
            self._run.fail("crashed", "the host could not start a thread for a call.")
            return False
        return True

    def _check_deadline(self) -> None:
        if self._run.overdue():
            waiting = ", ".join(sorted({call.name for call in list(self._run.open.values())}))
            during = f" while it waited for {waiting}" if waiting else ""
            self._run.fail("timeout", f"the run passed its limit of {self._limits.wall_seconds:g} s{during}.")

    def _end_calls(self) -> None:
        run = self._run
        run.token.cancel(ENDED)
        if (lanes := self._lanes) is not None:
            give_up = self._settle_by or time.monotonic() + _SETTLE_SECONDS
            while (run.open or lanes.in_flight) and time.monotonic() < give_up:
                time.sleep(0.002)
            self._gate.abandon()
            run.token.unwatch(run.wake)
            self._lanes = None
        run.on_event = None  # An abandoned thread must not report on a run that has returned.


class Driver(Supervisor):
    """Afterwards `done` is the worker's report, or None if it died or was killed first."""

    done: frames.Done | None = None
    value = b"null"
    cpu_seconds = _kill_at = _signal_at = _last_call_at = 0.0
    _marks = 0
    _over = False

    def drive(self, sandbox: Sandbox, payload: bytes) -> None:
        """Run, and give the worker up if it did not come through whole."""
        run, limits, worker = self._run, self._limits, sandbox.worker
        assert worker is not None
        self.stdout, self.stderr = BoundedText(limits.output_chars), BoundedText(limits.output_chars)
        self.outputs: list[pictures.Output] = []
        self._worker, self._memory_ceiling = worker, sandbox.ceiling
        self._sandbox, self._descriptors = sandbox, sandbox.descriptors
        self._caller = threading.get_ident()
        self._frames: deque[tuple[int, bytes]] = deque()
        # Held by whichever thread reads the worker, and let go while that thread serves a call.
        self._reading = threading.Lock()
        self._reading.acquire()
        self._cpu_at_start, worker.idle_since_cpu = worker.idle_since_cpu or 0.0, None
        self._watch_at = time.monotonic() + TICK / 2
        try:
            worker.freeze(False)
            worker.send(frames.RUN, payload, self._watch)
            self._read_as_supervisor()
            if not self._over:
                self._supervise()
            if worker.freezes:
                self._check_native()
        except BaseException:  # Ctrl-C, most likely.
            run.fail("cancelled", "the run was interrupted in the host.")
            worker.kill()
            self.done = None
            raise
        finally:
            self._end_calls()
            worker.wanted_more_threads = False
            self._descriptors.lent.clear()
            used = worker.cpu_seconds()
            self.cpu_seconds = max(used - self._cpu_at_start, 0)
            worker.idle_since_cpu = used
            worker.freeze(True)
            if self.done is None or self.done.spent or worker.killed:
                sandbox.stop()

    def _supervise(self) -> None:
        run = self._run
        lanes = self._open_lanes(self._reply)
        pumped = threading.Event()
        if not self._hand_over(partial(self._pump, lanes, pumped)):
            self._reading.release()
        while not pumped.is_set():
            if run.token.reason and self._reading.acquire(blocking=False):  # The pump is stuck in a handler.
                run.on_event = None  # Or in the listener, where this thread must not queue behind it.
                self._read_as_supervisor()
                break
            run.wait(TICK if not (run.token.reason or run.pending) else TICK / 5)
            if not pumped.is_set():
                self._gate.flush()
            self._watch()
        while lanes.in_flight and not run.token.reason:  # Calls that the snippet did not wait for.
            run.wait(TICK)
            self._check_limits(time.monotonic())

    def _read_as_supervisor(self) -> None:
        """Read to the end of the run, or up to a call that needs serving."""
        while not self._over:
            if not self._frames:
                self._receive()
                if not (self._frames and self._frames[-1][0] == frames.DONE):
                    self._watch()
            elif self._frames[0][0] == frames.CALL and not self._run.token.reason:
                return
            elif event := self._take(*self._frames.popleft()):
                self._run.emit(event)

    def _pump(self, lanes: Lanes, pumped: threading.Event) -> None:
        run, queue = self._run, self._frames
        try:
            while not self._over:
                if not queue:
                    self._receive()
                    continue
                kind, payload = queue.popleft()
                if kind == frames.CALL:
                    if not self._aside(self._serve, lanes, payload):
                        return
                elif (event := self._take(kind, payload)) and not self._aside(run.emit, event):
                    return
        except BaseException as error:
            self._crash(f"the host failed with {type(error).__name__} while reading")
        pumped.set()
        run.wake()

    def _aside(self, job: Callable[..., object], *args: object) -> bool:
        """Run the application's code, which may hang. False if the supervisor took over the reading."""
        self._reading.release()
        try:
            job(*args)
        except BaseException as error:
            logs.logger().error("serving a run failed", exc_info=error)
            self._run.fail("crashed", f"the host failed with {type(error).__name__}.")
        return self._reading.acquire(False)

    def _serve(self, lanes: Lanes, payload: bytes) -> None:
        run = self._run
        head, _, requests = payload.partition(b"\n")
        call = self._parse(_decode_call, head)
        if call is not None and not run.token.reason:
            lanes.serve(call.name, call.line, call.blocking, requests, call.files, call.width)
            if run.pending:
                self._last_call_at = time.monotonic() - _QUIET_SECONDS * call.blocking
                run.wake()

    def _reply(self, number: int, replies: bytes) -> None:
        self._worker.send(frames.REPLY, b"%d\n%b" % (number, replies), self._going)

    def _going(self) -> bool:
        return self._run.token.reason is None

    def _receive(self) -> None:
        try:
            self._frames.extend(self._worker.read())
        except Gone:
            self._check_native()  # Native code may well abort when it is refused a thread.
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
            if self._run.on_event is not None and room > 0 and text:
                return Event("stdout" if kind == frames.STDOUT else "stderr", text[:room])
        elif kind == frames.FILE and self._sandbox.native:
            self._serve_file(payload)
        elif kind == frames.MENU:
            part = self._sandbox.menu_with(payload[:2000].decode(errors="replace"))
            self._worker.send(frames.MENU, part, self._patient)
        elif kind == frames.PICTURE:
            if (shown := pictures.picture(payload)) and pictures.fit([*self.outputs, shown]):
                self.outputs.append(shown)
                return Event("picture", outputs=(shown,))
            self._crash("the worker sent a picture of an unknown kind, or past the limits")
        elif kind == frames.OVER:
            self._run.fail("budget", f"{payload[:500].decode(errors='replace')}.")
        elif kind != frames.CALL:  # A call gets here only once the run has stopped, and is dropped.
            self._crash("the worker sent a frame out of turn")
        return None

    def _serve_file(self, payload: bytes) -> None:
        if (request := self._parse(_decode_file, payload)) is None:
            return
        if not request.mode:
            return self._descriptors.drop(request.key)
        try:
            with self._descriptors.open(request) as file:
                self._worker.send_descriptor(file.fileno(), lambda: self._patient() and self._going())
        except OSError as error:
            self._worker.send(frames.FILE, b"%d" % (error.errno or errno.EIO), self._patient)

    def _patient(self) -> bool:
        return self._watch() if threading.get_ident() == self._caller else self._going()

    def _parse(self, decode: Callable[[bytes], Any], head: bytes) -> Any:
        try:
            if len(head) > frames.HEAD_BYTES:
                raise ValueError
            message = decode(head)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return self._crash("the worker sent a malformed frame")
        if getattr(message, "tape", None):
            self._marks += len(message.tape)
            if self._marks > _TAPE_MARKS + 3 * self._limits.calls or len(message.tape) % 3:
                return self._crash("the worker sent a malformed record of its clock")
            with self._lock:
                self._run.tape += message.tape
        return message

    def _crash(self, what: str, kind: ErrorKind = "crashed") -> None:
        self._run.fail(kind, f"{what}.")
        self._worker.kill()
        self.done, self._over = None, True

    def _watch(self) -> bool:
        """Enforce the limits: first interrupt, then kill. Only the caller's thread does this."""
        run, worker, now = self._run, self._worker, time.monotonic()
        if not run.token.reason and (now >= self._watch_at or run.pending):
            self._watch_at = now + TICK / 2
            self._check_limits(now)
        if run.token.reason and not self._over:
            if not self._kill_at:
                self._kill_at = now + (0 if run.token.reason is PAUSED else _KILL_AFTER)
                self._settle_by = now + _SETTLE_SECONDS
            if now >= self._kill_at or run.token.reason.kind == "memory":
                worker.kill()
            elif now >= self._signal_at:
                self._signal_at = now + TICK / 2
                worker.interrupt()
        return True

    def _check_limits(self, now: float) -> None:
        run, worker, limits = self._run, self._worker, self._limits
        self._check_deadline()
        if worker.cpu_seconds() - self._cpu_at_start > limits.cpu_seconds:
            run.fail("timeout", f"the run passed its limit of {limits.cpu_seconds:g} s of CPU time.")
        if self._memory_ceiling is not None and worker.resident_bytes() > self._memory_ceiling:
            run.fail("memory", f"the run passed its limit of {limits.memory_mb} MB.")
        if worker.freezes:
            self._check_native()
        serving = not self._reading.locked()
        if serving and worker.hung_up():
            run.fail("crashed", "the worker died.")
        if run.pending and not serving and now - self._last_call_at >= _QUIET_SECONDS:
            with self._lock:  # A pause waits for the calls under way, so that it leaves no outcome unknown.
                if not run.open and not self._over:
                    run.token.cancel(PAUSED)

    def _check_native(self) -> None:
        limits = self._limits
        # Threads that ask at the same moment may each be told that there is room for one more.
        if self._worker.threads() > limits.threads:
            self._crash(f"native code had more than the limit of {limits.threads} threads", "budget")
        if self._worker.wanted_more_threads:
            self._run.fail("budget", f"native code wanted more than the limit of {limits.threads} threads.")
        if self._descriptors.disk_bytes() > limits.disk_mb * MIB:
            passed = f"temporary files and those being written passed the limit disk_mb ({limits.disk_mb:,})"
            self._crash(passed, "budget")  # Only the worker's end is sure to free them.
