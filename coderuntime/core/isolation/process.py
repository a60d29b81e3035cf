"""The host's handle on one worker."""

import contextlib
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from coderuntime.core.wire import frames
from coderuntime.core.wire.spin import waiter

TICK = 0.05
"""No read or write waits longer than this before the limits are looked at again."""
QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)
"""For every send: an application that has restored SIGPIPE must not die along with a worker."""
_TICK_MS, _CHUNK = int(TICK * 1000), 1 << 16


class Parent(Protocol):
    def alive(self) -> bool: ...
    def release(self, pid: int) -> None: ...


class Gone(Exception):
    """The worker closed its end, which it does only by dying."""


class WorkerProcess:
    def __init__(self, channel: socket.socket, parent: Parent) -> None:
        self.pid = 0
        self.parent = parent
        self.killed = False
        self.reader = frames.Reader(frames.HEAD_BYTES)
        self.idle_since_cpu: float | None = None
        """The worker's CPU time when its last run ended, or None during a run."""
        self.most_threads = self.watches = 0
        self.wanted_more_threads = False
        self.freezes = False
        """Whether it is stopped between runs, as it must be once it has had a thread or a descriptor."""
        self._channel = channel
        self._sending = threading.Lock()
        # One thread may close while another signals. A released pid may be reused, and 0 is our own group.
        self._signalling = threading.RLock()
        self._wait = waiter(channel.fileno(), time.monotonic_ns)
        # All waiting is in `poll`. A socket's own timeout starts again after each signal, so might never end.
        channel.setblocking(False)

    def read(self) -> list[tuple[int, bytes]]:
        """The frames that arrive within a tick."""
        self._wait(_TICK_MS)
        try:
            data = self._channel.recv(_CHUNK)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data:
            raise Gone("it died")
        return self.reader.feed(data)

    def send(self, kind: int, payload: bytes, wanted: Callable[[], bool]) -> None:
        """Send a whole frame if `wanted()`, which is asked again, and ignored, after each tick of waiting.

        A worker that never reads holds the sender until it is killed. A dead one shows in `read`.
        """
        data: bytes | memoryview = frames.pack(kind, payload)
        while not self._sending.acquire(True, TICK):
            wanted()
        try:
            if not wanted():
                return
            while True:
                try:
                    sent = self._channel.send(data, QUIETLY)
                except BlockingIOError:
                    sent = 0
                except OSError:
                    return
                if sent == len(data):
                    return
                data = memoryview(data)[sent:]
                self._await(select.POLLOUT, _TICK_MS)
                wanted()
        finally:
            self._sending.release()

    def send_descriptor(self, descriptor: int, wanted: Callable[[], bool]) -> None:
        """Only once all else has been read: the kernel allows a user only so many on their way."""
        import fcntl
        import termios

        self.freezes = True
        passed = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
        while wanted() and not self.killed:
            with self._sending:
                if not any(fcntl.ioctl(self._channel, termios.TIOCOUTQ, bytes(4))):
                    self._channel.sendmsg([frames.pack(frames.FILE, b"")], [passed], QUIETLY)
                    return
            time.sleep(0.001)

    def hung_up(self) -> bool:
        return self._await(select.POLLHUP, 0)

    def _await(self, event: int, milliseconds: int) -> bool:
        poll = select.poll()
        poll.register(self._channel, event)
        return bool(poll.poll(milliseconds))

    def cpu_seconds(self) -> float:
        """CPU time as the kernel counts it, or 0 once the worker is gone."""
        if sys.platform != "linux":
            return self._ask_psutil(lambda process: sum(process.cpu_times()[:2]))
        try:  # The clock is what clock_getcpuclockid(3) gives. For pid 0 it would be the host's.
            return time.clock_gettime((~pid << 3) | 2) if (pid := self.pid) else 0.0
        except OSError:
            return 0.0

    def threads(self) -> int:
        """Besides its first. The folder has a link for each, and two of its own."""
        with contextlib.suppress(OSError):
            return os.stat(f"/proc/{self.pid}/task").st_nlink - 3
        return 0

    def resident_bytes(self) -> int:
        return int(self._ask_psutil(lambda process: process.memory_info().rss))

    def _ask_psutil(self, question: Callable[[Any], float]) -> float:
        import psutil

        with contextlib.suppress(psutil.Error):
            return question(psutil.Process(self.pid))
        return 0.0

    def freeze(self, frozen: bool) -> None:
        if self.freezes:
            self._signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def interrupt(self) -> None:
        self._signal(signal.SIGUSR1)

    def kill(self) -> None:
        """What the worker sent before can still be read."""
        self._signal(signal.SIGKILL)
        self.killed = True
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.kill()
        with self._sending:
            self._channel.close()
        with self._signalling:
            pid, self.pid = self.pid, 0
        if pid:
            self.parent.release(pid)

    def forked(self) -> None:
        self.pid, self.killed, self._sending = 0, True, threading.Lock()
        self._signalling = threading.RLock()
        self._channel.close()

    def _signal(self, number: int) -> None:
        # Only a living server holds the pid for us. Without one the worker is dead or about to be.
        with self._signalling, contextlib.suppress(ProcessLookupError):
            if (pid := self.pid) > 0 and not self.killed and self.parent.alive():
                os.kill(pid, number)
