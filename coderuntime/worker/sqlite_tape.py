"""Put SQLite's clock and random numbers on the tape. It asks the system itself, and not Python."""

import ctypes
import random
import sys
from functools import cache
from typing import Any

from coderuntime.worker import levels
from coderuntime.worker.channel import Stopped
from coderuntime.worker.scratch import scratch
from coderuntime.worker.tape import REAL_TIME_NS, WALL

_UNIX_EPOCH_MS = 210_866_760_000_000  # In Julian time.
_Clock = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))
_kept: list[Any] = []


class _FileSystem(ctypes.Structure):
    """The start of `sqlite3_vfs`, up to its `xCurrentTimeInt64`."""

    _fields_ = (("numbers", ctypes.c_int * 3), ("pointers", ctypes.c_void_p * 15), ("clock", _Clock))


def records() -> bool:
    return bool(_kept) and levels.has("sqlite tape")


def install() -> None:
    """In the fork server. A Python that has SQLite built in may hide its functions, and then this can't."""
    try:
        find = ctypes.CDLL(getattr(sys.modules["_sqlite3"], "__file__", None)).sqlite3_vfs_find
        clock = _Clock(_now)
    except (KeyError, AttributeError, MemoryError):
        return
    find.restype = ctypes.POINTER(_FileSystem)
    find(None).contents.clock = clock
    scratch.channel.cannot_unwind.add(_now.__code__)
    _kept.append(clock)


def _now(_: int, milliseconds: Any) -> int:
    try:
        now = scratch.tape.read(WALL) if levels.has("sqlite tape") else REAL_TIME_NS()
    except Stopped:
        scratch.channel.owes_stop, now = True, REAL_TIME_NS()
    milliseconds[0] = _UNIX_EPOCH_MS + now // 1_000_000
    return 0


def with_taped_random(connection: Any) -> Any:
    """SQLite's own generator also names its temporary files, so more than the queries decide its state."""
    if levels.has("sqlite tape"):
        source = cache(random.Random)  # Its seed comes from the tape, when it is first needed.
        connection.create_function("random", 0, lambda: source().getrandbits(64) - (1 << 63))
        connection.create_function("randomblob", 1, lambda size: source().randbytes(max(int(size or 0), 1)))
    return connection
