"""Hand out fresh workers, keep a few ready, and watch those that should be idle."""

import contextlib
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from coderuntime.core import forks
from coderuntime.core.errors import ConfinementError
from coderuntime.core.isolation.launch import REQUEST, launch, prestart
from coderuntime.core.isolation.process import Gone, WorkerProcess
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import load_json

__all__ = ["Pool", "prestart"]

_SPARES = 3
_START_SECONDS = 120
_READY_SECONDS = 30
_PATROL_SECONDS = 0.25
_IDLE_CPU_SECONDS = 0.1  # An honest worker only frees its last run's values.


class Server:
    """The host's end of one fork server."""

    def __init__(self, imports: Sequence[str], layers: tuple[str, ...] | None, language: bool) -> None:
        try:
            self._process, self._control = launch(imports, layers, language)
        except OSError as error:
            raise ConfinementError(f"Can't start the fork server: {error}.") from None
        self._lock = threading.Lock()
        try:
            self._control.settimeout(_START_SECONDS)
            with self._control.makefile("rb") as stream:
                self.facts: dict[str, Any] = load_json(stream.readline())
        except (OSError, ValueError):
            self.facts = {
                "error": "the fork server died or hung. Check the install with `coderuntime doctor`"
            }
        except BaseException:
            self.close()
            raise
        if "error" in self.facts:
            self.close()
            raise ConfinementError(f"Can't start workers: {self.facts['error'].rstrip('.')}.")
        self._control.settimeout(_READY_SECONDS)

    def alive(self) -> bool:
        return self._control.fileno() >= 0 and self._process.poll() is None

    def fork(self) -> WorkerProcess:
        """Ask for a worker, without waiting for it."""
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            try:
                socket.send_fds(self._control, [REQUEST.pack(0)], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return WorkerProcess(ours, self)

    def release(self, pid: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._control.sendall(REQUEST.pack(pid))

    def close(self) -> None:
        with self._lock:
            self._control.close()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def forked(self) -> None:
        self._lock = threading.Lock()
        self._control.close()
        self._process.returncode = 0  # It is not this process's child to wait for.


class Pool:
    def __init__(self, imports: Sequence[str], layers: tuple[str, ...] | None, language: bool = True) -> None:
        self._settings = (imports, layers, language)
        self._server = Server(*self._settings)
        self.facts = self._server.facts
        """The confinement that every worker gets. One that can't apply it never takes a run."""
        self._lock = threading.Lock()
        self._spares: deque[WorkerProcess] = deque()
        self._taken: set[WorkerProcess] = set()
        self._closed = threading.Event()
        self._patrol: threading.Thread | None = None
        forks.watch(self)
        with contextlib.suppress(OSError):
            self._spares.append(self._server.fork())

    def take(self) -> WorkerProcess:
        """A worker that has run nothing."""
        problem = ""
        for _ in range(_SPARES + 2):  # Spares may have died while they waited, and so may the server.
            worker = None
            try:
                worker = self._next()
                _await_ready(worker)
                return worker
            except (OSError, Gone, frames.BadFrame) as error:
                problem = str(error) or "it died at once"
            except BaseException:
                if worker is not None:
                    self.discard(worker)
                raise
            if worker is not None:
                self.discard(worker)
            time.sleep(0.01)
        raise ConfinementError(
            f"Can't start a worker: {problem}. Check the limits on processes and open files."
        )

    def discard(self, worker: WorkerProcess) -> None:
        with self._lock:
            self._taken.discard(worker)
        worker.close()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            spares, self._spares = self._spares, deque()
        for worker in spares:
            worker.close()
        self._server.close()
        if self._patrol is not None:
            self._patrol.join()

    def forked(self) -> None:
        """The child starts a server of its own when it first needs a worker."""
        for worker in (*self._spares, *self._taken):
            worker.forked()
        self._server.forked()
        self._lock, self._spares, self._taken, self._patrol = threading.Lock(), deque(), set(), None
        self._closed = threading.Event()

    def _next(self) -> WorkerProcess:
        with self._lock:
            if self._closed.is_set():
                raise ConfinementError("The runtime is closed.")
            if not self._server.alive():
                self._restart()
            if self._patrol is None:
                patrol = threading.Thread(target=self._watch_idle, name="coderuntime-patrol", daemon=True)
                patrol.start()
                self._patrol, wanted = patrol, 1  # A program that runs one snippet needs no spares.
            else:
                wanted = _SPARES + 1
            try:
                while len(self._spares) < wanted:
                    self._spares.append(self._server.fork())
            except OSError:
                if not self._spares:
                    raise
            worker = self._spares.popleft()
            self._taken.add(worker)
            return worker

    def _restart(self) -> None:
        while self._spares:
            self._spares.pop().close()
        self._server.close()
        server = Server(*self._settings)
        if server.facts != self.facts:
            server.close()
            raise ConfinementError(f"The confinement changed from {self.facts} to {server.facts}. Restart.")
        self._server = server

    def _watch_idle(self) -> None:
        while not self._closed.wait(_PATROL_SECONDS):
            with self._lock:
                for worker in self._taken:
                    since = worker.idle_since_cpu
                    busy = since is not None and worker.cpu_seconds() - since > _IDLE_CPU_SECONDS
                    if busy and worker.idle_since_cpu is since:
                        worker.kill()


def _await_ready(worker: WorkerProcess) -> None:
    give_up = time.monotonic() + _READY_SECONDS
    while not (received := worker.read()):
        if time.monotonic() > give_up:
            raise TimeoutError("the fork server does not answer")
    kind, payload = received[0]
    if kind != frames.READY:
        raise OSError(payload.decode(errors="replace"))
    worker.pid = int(payload)  # No snippet has run in it yet, so this is our own code's word.
    if worker.hung_up():
        raise Gone
