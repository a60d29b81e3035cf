"""The worker's line to the host, and the interruption that must never cut a frame in half."""

import errno
import os
import select
import socket
import sys
import threading
from collections import deque
from contextlib import AbstractContextManager
from types import FrameType
from typing import NoReturn

from coderuntime.core.isolation.confinement import CHANNEL_FD as FD
from coderuntime.core.wire import frames
from coderuntime.core.wire.spin import waiter
from coderuntime.worker.collector import HeldOff
from coderuntime.worker.tape import REAL_MONOTONIC_NS

_CHUNK = 1 << 16


class Stopped(BaseException):
    """The host ended the run."""


class Halted(Stopped):
    """The worker ended the run. Not even a bare `except:` in a snippet catches this."""


class Channel:
    def __init__(self) -> None:
        self.running = False
        self.stopped = False
        self.lock: AbstractContextManager[object] = threading.RLock()
        """For a whole exchange: native threads use the channel too."""
        self.cannot_unwind = {HeldOff.__enter__.__code__, HeldOff.__exit__.__code__}
        """Code that must not raise, since native code calls it or it would leave the lock held."""
        self.owes_stop = False
        """Whether `Stopped` got no further than that."""
        self._shielded = False
        self._socket: socket.SocketType | None = None
        self._reader = frames.Reader()
        self._frames: deque[tuple[int, bytes]] = deque()
        self._poll = select.poll()
        self._poll.register(FD, select.POLLIN)
        self._wait = waiter(FD, REAL_MONOTONIC_NS)

    def on_signal(self, _: int, frame: FrameType | None) -> None:
        """The host repeats its signal until the run ends, so one that comes too early is not lost."""
        if self.running and (self.owes_stop or not self.stopped):
            self.stopped = True
            if not self._shielded:
                self.owes_stop = frame is not None and frame.f_code in self.cannot_unwind
                if not self.owes_stop:
                    raise Stopped

    def send(self, kind: int, payload: bytes) -> None:
        data = frames.pack(kind, payload)
        with self.lock:
            if self._shielded:
                raise OSError(errno.EDEADLK, "a finalizer can't use a file while a call is being made")
            was_stopped = self.stopped
            self._shielded = True
            try:
                sent = os.write(FD, data)
                while sent < len(data):
                    sent += os.write(FD, memoryview(data)[sent:])
            except OSError:
                os._exit(0)
            finally:
                self._shielded = False
        if self.stopped and not was_stopped:
            raise Stopped

    def descriptor(self, request: bytes) -> int:
        """Ask the host for a file."""
        if self._socket is None:  # Sessions that never get here pay for neither.
            self._socket = socket.SocketType(socket.AF_UNIX, socket.SOCK_STREAM, 0, FD)
            self.lock = HeldOff(self.lock)
        with self.lock:
            answer = self.ask(frames.FILE, request, passed := list[int]())
        if not passed:
            raise OSError(number := int(answer or errno.EMFILE), os.strerror(number))
        return passed[0]

    def ask(self, kind: int, request: bytes, passed: list[int] | None = None) -> bytes:
        """The host's answer, in a frame of the same kind. Replies to calls that come meanwhile are kept."""
        with self.lock:
            if self.stopped or not self.running:
                raise Stopped
            self.send(kind, request)
            while (answer := next((each for each in self._frames if each[0] == kind), None)) is None:
                if self.stopped:
                    raise Stopped
                self._wait(None)
                self._read(passed)
            self._frames.remove(answer)
        return answer[1]

    def receive(self, timeout: float | None = None) -> tuple[int, bytes] | None:
        """The next frame, or None if there is none within `timeout` seconds."""
        while not self._frames:
            if self.running and self.stopped:
                raise Stopped
            # Waiting consumes nothing, so this is where an interruption may safely land. Unlike a blocked
            # `read`, it is also not woken for nothing each time that the host takes what we sent.
            if not (self._wait(None) if timeout is None else self._poll.poll(timeout * 1000)):
                return None
            self._read(None)
        return self._frames.popleft()

    def _read(self, descriptors: list[int] | None) -> None:
        self._shielded = True
        try:
            if descriptors is None or self._socket is None:
                data = os.read(FD, _CHUNK)
            else:
                data, passed, _, _ = self._socket.recvmsg(_CHUNK, socket.CMSG_LEN(4))
                descriptors += [int.from_bytes(number, sys.byteorder) for _, _, number in passed]
            if not data:
                os._exit(0)
            self._frames.extend(self._reader.feed(data))
        except OSError:
            os._exit(0)
        except MemoryError:
            self.die_of_memory()
        finally:
            self._shielded = False

    def over_limit(self, message: str) -> NoReturn:
        """Have the host end the run, which a snippet can't catch and carry on from."""
        self.send(frames.OVER, message.encode())
        while True:
            self.receive()

    def halt(self) -> NoReturn:
        """End the run from here. No further call is sent."""
        self.stopped = True
        raise Halted

    def die_of_memory(self) -> None:
        """End with a frame made in advance, when part of the stream is lost or nothing can be allocated."""
        os.write(FD, _OUT_OF_MEMORY)
        os._exit(0)


_OUT_OF_MEMORY = frames.pack(
    frames.DONE, b'[{"kind":"memory","type":"MemoryError","message":""},"",false,[],0,true]\nnull'
)
