"""The descriptors that the host hands over: nameless scratch files, and files that the gate lent."""

import errno
import fcntl
from itertools import count
from typing import Protocol

from coderuntime.core.limits import MIB
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import dump_json
from coderuntime.worker.channel import Channel
from coderuntime.worker.tape import Tape

FIRST_WATCHED = 512
"""The closing and copying of descriptors from this number up is caught. See `traps.py`."""


class Watched(Protocol):
    def opened(self) -> None: ...
    def closed(self) -> None: ...


class Scratch:
    channel: Channel
    tape: Tape

    def __init__(self) -> None:
        self.inline = 0
        """The size from which this run's writes go by scratch file. With 0 it has no descriptors."""
        self.setup = frames.Setup(b"", 0, 0, 0, 0, 0)
        self.watched: dict[int, Watched] = {}
        self.dropped: list[int] = []
        """Files to tell the host of. That waits, since a finalizer may run in the middle of a frame."""
        self.overflowed = False
        self._keys = count()

    def new(self) -> tuple[int, int]:
        """The key and a descriptor of an empty file."""
        key = next(self._keys)
        return key, self.open(key, "r+")

    def open(self, key: int | str, mode: str) -> int:
        self.report_dropped()
        try:
            return self.channel.descriptor(dump_json((key, mode)))
        except OSError as error:
            if error.errno in (errno.ENFILE, errno.EMFILE):
                error.strerror = "too many files are open, or are large and in /tmp. Close or delete some"
            raise

    def watch(self, descriptor: int, owner: Watched) -> int:
        """A copy of the descriptor, whose own copies and whose end `owner` hears of."""
        copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, FIRST_WATCHED)
        if copy not in self.watched:
            self.watched[copy] = owner
            owner.opened()
        return copy

    def report_dropped(self) -> None:
        while self.dropped:
            self.channel.send(frames.FILE, dump_json((self.dropped.pop(), "")))

    def on_overflow(self, *_: object) -> None:
        """For SIGXFSZ: native code has been refused a write, and may cover that up."""
        self.overflowed = self.inline > 0

    def require_room(self, size: int = 0) -> None:
        """The host meters the disk now and then. This misses nothing, and covers what is held in memory."""
        overflowed, self.overflowed, most = self.overflowed, False, self.setup.disk_mb
        if overflowed or size > most * MIB:
            self.channel.over_limit(
                f"temporary files and those being written passed the limit disk_mb ({most:,})"
            )


# As the kernel's own table of descriptors is, this is global to the process.
scratch = Scratch()
