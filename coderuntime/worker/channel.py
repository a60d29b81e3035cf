"""The worker's one descriptor, and the interruption that must never cut a frame in half."""

import os
import select
from collections import deque
from typing import NoReturn

from coderuntime.core.isolation.confinement import CHANNEL_FD as FD
from coderuntime.core.wire import frames
from coderuntime.core.wire.spin import waiter
from coderuntime.worker.tape import REAL_MONOTONIC_NS

_CHUNK = 1 << 16


class Stopped(BaseException):
    """The host ended the run."""


class Channel:
    def __init__(self) -> None:
        self.running = False
        self.stopped = False
        self._shielded = False
        self._reader = frames.Reader()
        self._frames: deque[tuple[int, bytes]] = deque()
        self._poll = select.poll()
        self._poll.register(FD, select.POLLIN)
        self._wait = waiter(FD, REAL_MONOTONIC_NS)

    def on_signal(self, *_: object) -> None:
        """The host repeats its signal until the run ends, so one that comes too early is not lost."""
        if self.running and not self.stopped:
            self.stopped = True
            if not self._shielded:
                raise Stopped

    def send(self, kind: int, payload: bytes) -> None:
        data = frames.pack(kind, payload)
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

    def receive(self, timeout: float | None = None) -> tuple[int, bytes] | None:
        """The next frame, or None if there is none within `timeout` seconds."""
        while not self._frames:
            if self.running and self.stopped:
                raise Stopped
            # Waiting consumes nothing, so this is where an interruption may safely land. Unlike a blocked
            # `read`, it is also not woken for nothing each time that the host takes what we sent.
            if not (self._wait(None) if timeout is None else self._poll.poll(timeout * 1000)):
                return None
            self._shielded = True
            try:
                data = os.read(FD, _CHUNK)
                if not data:
                    os._exit(0)
                self._frames.extend(self._reader.feed(data))
            except OSError:
                os._exit(0)
            except MemoryError:
                self.die_of_memory()
            finally:
                self._shielded = False
        return self._frames.popleft()

    def over_limit(self, message: str) -> NoReturn:
        """Have the host end the run, which a snippet can't catch and carry on from."""
        self.send(frames.OVER, message.encode())
        while True:
            self.receive()

    def die_of_memory(self) -> None:
        """End with a frame made in advance, when part of the stream is lost or nothing can be allocated."""
        os.write(FD, _OUT_OF_MEMORY)
        os._exit(0)


_OUT_OF_MEMORY = frames.pack(
    frames.DONE, b'[{"kind":"memory","type":"MemoryError","message":""},"",false,[],0,true]\nnull'
)
