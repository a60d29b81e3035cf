"""The SHA-256 of files on disk. A large file's is remembered while its inode, size and times stay."""

import hashlib
import os
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from typing import BinaryIO

from coderuntime.capabilities.fs.streams import LARGE, read_blocks

Version = tuple[int, int, int, int, int]
_MOST_KEPT = 4096
_SECOND = 1_000_000_000
_TICK = _SECOND // 50  # The kernel stamps files with a clock that moves every 10 ms at the slowest.
_COARSE_TICK = 2 * _SECOND  # Some disks keep only whole seconds, or even ones.
_kept: OrderedDict[Version, str] = OrderedDict()


def version(found: os.stat_result) -> Version:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def known(found: os.stat_result) -> str | None:
    with suppress(KeyError):
        _kept.move_to_end(version(found))
    return _kept.get(version(found))


def digest(stream: BinaryIO, cancelled: threading.Event | None = None) -> str:
    """Of an open file. If it changes meanwhile, this is the digest of what was read, and is not kept."""
    found = os.fstat(stream.fileno())
    if sha256 := known(found):
        return sha256
    lasting = found.st_size >= LARGE and _outwait_tick(found)
    total = hashlib.sha256()
    for block in read_blocks(stream, cancelled):
        total.update(block)
    if lasting and version(os.fstat(stream.fileno())) == version(found):
        _keep(found, total.hexdigest())
    return total.hexdigest()


def stamp(descriptor: int) -> os.stat_result | None:
    """Make any further write to a large file that we have just written show, even within the same tick.

    Its time is set back by the least step, which no later write can give it.
    """
    found = os.fstat(descriptor)
    if found.st_size < LARGE:
        return None
    with suppress(OSError):  # Only its owner may.
        os.utime(descriptor, ns=(found.st_atime_ns, found.st_mtime_ns - 1))
    stamped = os.fstat(descriptor)
    return stamped if stamped.st_mtime_ns < found.st_mtime_ns else None


def keep_written(stamped: os.stat_result, now: os.stat_result | None, sha256: str) -> None:
    """Remember a stamped file's digest, now that it has its name. A rename moves only its last time."""
    if now is not None and version(now)[:-1] == version(stamped)[:-1]:
        _keep(now, sha256)


def _outwait_tick(found: os.stat_result) -> bool:
    """Whether any change from now on would move the file's times. One in the tick of the last would not."""
    tick = _TICK if found.st_ctime_ns % _SECOND else _COARSE_TICK
    left = found.st_ctime_ns + tick - time.time_ns()
    if 0 < left <= _TICK:
        time.sleep(left / _SECOND)
    return left <= _TICK


def _keep(found: os.stat_result, sha256: str) -> None:
    _kept[version(found)] = sha256
    if len(_kept) > _MOST_KEPT:
        _kept.popitem(last=False)
