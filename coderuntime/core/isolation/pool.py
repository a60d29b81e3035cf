"""Hand out fresh workers, keep a few ready, and watch those that should be idle."""

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from io import FileIO
from typing import Any

import msgspec

from coderuntime.core import forks
from coderuntime.core.errors import ConfinementError
from coderuntime.core.isolation import kernel, permits
from coderuntime.core.isolation.launch import REQUEST, launch
from coderuntime.core.isolation.process import QUIETLY, Gone, WorkerProcess
from coderuntime.core.limits import MIB, Limits
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import load_json

_SPARES = 3
_START_SECONDS = 120
_STUCK_SECONDS = 2  # A server that is only slow is replaced too, which costs its sessions nothing.
_PATROL_SECONDS = 0.25
_IDLE_CPU_SECONDS = 0.1  # An honest worker only frees its last run's values.


class Server:
    """The host's end of one fork server. Only its start and its end wait for it."""

    def __init__(self, imports: Sequence[str], layers: tuple[str, ...] | None, language: bool) -> None:
        try:
            self._process, self._control = launch(imports, layers, language)
        except OSError as error:
            raise ConfinementError(f"Can't start the fork server: {error}.") from None
        self.hello: dict[str, Any] = {}
        self.listeners: list[FileIO] = []
        """Where its workers ask for what `permits` rules on, if they can have any of it."""
        self.stuck = False
        self.silent_since: float | None = None
        self._lock = threading.Lock()
        self._finished: list[int] = []

    def facts(self, patience: float = 0) -> Any:
        """What it says once it has started. With no patience, raises `BlockingIOError` until then."""
        if not self.hello:
            try:
                self._control.settimeout(patience)
                hello, listeners, _, _ = socket.recv_fds(self._control, 1 << 16, 1)
                self.listeners = [FileIO(each) for each in listeners]
                for each in listeners:
                    os.set_inheritable(each, False)
                self.hello, self.silent_since = load_json(hello), None
                self._control.setblocking(False)
            except (TimeoutError, ConnectionError, msgspec.DecodeError):
                self.hello = {"error": "the fork server died or hung. Check that this Python starts"}
        if "error" in self.hello:
            self.close()
            raise ConfinementError(f"Can't start workers: {self.hello['error'].rstrip('.')}.")
        return self.hello["facts"]

    def note_silence(self) -> None:
        self.silent_since = since = self.silent_since or time.monotonic()
        self.stuck |= time.monotonic() - since > (_STUCK_SECONDS if self.hello else _START_SECONDS)

    def alive(self) -> bool:
        if self.hello and self._process.poll() is not None:
            self.close()
        return self._control.fileno() >= 0

    def fork(self) -> WorkerProcess:
        """Ask for a worker, without waiting for it."""
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            try:
                passed = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno()))
                self._control.sendmsg([REQUEST.pack(0)], [passed], QUIETLY)  # `send_fds` drops its flags.
            except OSError:
                ours.close()
                raise
        return WorkerProcess(ours, self)

    def release(self, pid: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._finished.append(pid)
            while self._finished:  # What a full queue does not take goes with the next one.
                self._control.send(REQUEST.pack(self._finished[-1]), QUIETLY)
                self._finished.pop()

    def permit(self, workers: list[WorkerProcess]) -> None:
        with self._lock, contextlib.suppress(OSError):
            for listener in self.listeners:
                permits.answer(listener, workers, self.hello["clone"])

    def close(self, reap: bool = True) -> None:
        with self._lock:
            was_open = self._control.fileno() >= 0
            while self.listeners:
                self.listeners.pop().close()
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)  # A fork of the application may hold it too.
            self._control.close()
        if was_open:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STUCK_SECONDS if self.hello and not self.stuck else 0)
            if self._process.returncode != 0:  # So it has not ended its workers.
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
        if reap:
            self._process.wait()

    def forked(self) -> None:
        self._lock = threading.Lock()
        self._control.close()
        while self.listeners:
            self.listeners.pop().close()
        self._process.returncode = 0  # It is not this process's child to wait for.


class Pool:
    def __init__(self, imports: Sequence[str], layers: tuple[str, ...] | None, language: bool = True) -> None:
        self._settings = (imports, layers, language)
        self._server = Server(*self._settings)
        try:
            self.facts: dict[str, Any] = self._server.facts(_START_SECONDS)
            """The confinement that every worker gets. One that can't apply it never takes a run."""
        except BaseException:
            self._server.close()
            raise
        self._lock = threading.Lock()
        self._spares: deque[WorkerProcess] = deque()
        self._taken: set[WorkerProcess] = set()
        self._replaced: list[Server] = []  # Each stays while a session has one of its workers.
        self._closed = threading.Event()
        self._patrol: threading.Thread | None = None
        forks.watch(self)
        with contextlib.suppress(OSError):
            self._spares.append(self._server.fork())

    def take(self, give_up: Callable[[], bool], limits: Limits) -> WorkerProcess:
        """A worker that has run nothing, and is held to the `limits` on memory, threads and a file's size.

        Raises `ConfinementError` if there is none, or once `give_up()`, which is asked each tick of waiting.
        """
        failures = 0
        while True:
            try:
                if worker := self._poll(limits):
                    return worker
            except (OSError, RuntimeError, Gone, frames.BadFrame) as error:
                if (failures := failures + 1) > _SPARES + 1:  # Spares may have died, and so may the server.
                    hint = "" if ". " in str(error) else ". Check the limits on processes and open files"
                    raise ConfinementError(f"Can't start a worker: {error}{hint}.") from None
                time.sleep(0.01)
            if give_up():
                raise ConfinementError("No worker was ready before the run was stopped or out of time.")

    def discard(self, worker: WorkerProcess) -> None:
        with self._lock:
            self._taken.discard(worker)
        worker.close()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            while self._spares:
                self._spares.pop().close()
        for server in (self._server, *self._replaced):
            server.close()
        if self._patrol is not None:
            self._patrol.join()

    def forked(self) -> None:
        """The child starts a server of its own when it first needs a worker."""
        held: list[forks.Holder] = [*self._spares, *self._taken, *self._replaced, self._server]
        for each in held:
            each.forked()
        self._lock, self._spares, self._taken, self._patrol = threading.Lock(), deque(), set(), None
        self._closed = threading.Event()

    def _poll(self, limits: Limits) -> WorkerProcess | None:
        """The oldest spare, if it is ready within a tick."""
        try:
            with self._lock:
                worker, server = self._next(), self._server
        except BlockingIOError:  # The server is still starting, or its queue is full.
            self._server.note_silence()
            time.sleep(0.01)
            return None
        try:
            if _is_ready(worker):
                server.silent_since = None
                if base := server.hello["bytes"]:
                    kernel.lower_limit("RLIMIT_AS", base + limits.memory_mb * MIB, worker.pid)
                    # One more, so that a file which reaches this is seen to be over.
                    kernel.lower_limit("RLIMIT_FSIZE", limits.disk_mb * MIB + 1, worker.pid)
                worker.most_threads = limits.threads
                return worker
        except BaseException:
            self.discard(worker)
            raise
        server.note_silence()
        with self._lock:
            self._taken.discard(worker)
            if server is self._server and not self._closed.is_set():
                self._spares.appendleft(worker)
            else:
                worker.close()
        return None

    def _next(self) -> WorkerProcess:
        if self._closed.is_set():
            raise ConfinementError("The runtime is closed.")
        wanted = _SPARES + 1
        if self._patrol is None:
            patrol = threading.Thread(target=self._watch, name="coderuntime-patrol", daemon=True)
            patrol.start()
            self._patrol, wanted = patrol, 1  # A program that runs one snippet needs no spares.
        if self._server.stuck or not self._server.alive():
            while self._spares:
                self._spares.pop().close()
            self._replaced = [server for server in {*self._replaced, self._server} if server.alive()]
            self._server = Server(*self._settings)
        if (facts := self._server.facts()) != self.facts:
            raise ConfinementError(f"The confinement changed from {self.facts} to {facts}. Restart.")
        try:
            while len(self._spares) < wanted:
                self._spares.append(self._server.fork())
        except OSError:
            if not self._spares:
                raise
        self._taken.add(worker := self._spares.popleft())
        return worker

    def _watch(self) -> None:
        while not self._closed.is_set():
            self._serve_listeners(time.monotonic() + _PATROL_SECONDS)
            with self._lock:
                for worker in self._taken:
                    since = worker.idle_since_cpu
                    busy = since is not None and worker.cpu_seconds() - since > _IDLE_CPU_SECONDS
                    if busy and worker.idle_since_cpu is since:
                        worker.kill()
                for server in {*self._replaced} - {worker.parent for worker in self._taken}:
                    server.close(reap=False)  # One that hangs in the kernel may be slow even to die.
                self._server.alive()  # Which ends the workers of a dead one.

    def _serve_listeners(self, until: float) -> None:
        while not self._closed.is_set() and (left := until - time.monotonic()) > 0:
            waiting, servers = select.poll(), {}
            with contextlib.suppress(ValueError):  # It has just been closed.
                servers = {each.fileno(): s for s in (self._server, *self._replaced) for each in s.listeners}
            for listener in servers:
                waiting.register(listener, select.POLLIN)
            if not servers:
                self._closed.wait(left)
            for listener, event in waiting.poll(left * 1000 * bool(servers)):
                if event == select.POLLIN:
                    servers[listener].permit([*self._taken])
                else:
                    servers[listener].alive()  # Its last process has gone.


def _is_ready(worker: WorkerProcess) -> bool:
    if not (received := worker.read()):
        return False
    kind, payload = received[0]
    pid, _, problem = payload.partition(b" ")
    worker.pid = int(pid)  # No snippet has run in it yet, so this is our own code's word.
    if kind != frames.READY:
        raise OSError(problem.decode())
    if worker.hung_up():
        raise Gone("it died")
    return True
