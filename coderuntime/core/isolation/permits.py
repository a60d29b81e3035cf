"""What a worker may do only by the host's leave: start a thread, or have `epoll` watch a descriptor.

No rlimit would do. None binds root, and the kernel counts both by user, so a worker could use up the host's.
"""

import errno
import re
import struct
from collections.abc import Iterable
from io import FileIO

from coderuntime.core.isolation.process import WorkerProcess

_RECEIVE, _ANSWER, _REQUEST_BYTES = 0xC0502100, 0xC0182101, 80  # See seccomp_unotify(2).
_GO_ON, _REFUSE = (0, 0, 1), (0, -errno.EAGAIN, 0)
_PROCESS = re.compile(rb"^Tgid:\s*(\d+)", re.MULTILINE)
_MOST_WATCHES = 256  # With no sockets, a library needs one for each of its event loops.


def answer(listener: FileIO, workers: Iterable[WorkerProcess], clone: int) -> None:
    """Answer the request that waits. Raises OSError if whoever asked has died."""
    import fcntl

    fcntl.ioctl(listener, _RECEIVE, request := bytearray(_REQUEST_BYTES))
    id, thread, _, syscall = struct.unpack_from("QIIi", request)
    allowed = False
    try:
        with open(f"/proc/{thread}/status", "rb") as status:
            pid = int(_PROCESS.findall(status.read())[0])
        for worker in (each for each in workers if each.pid == pid):
            worker.watches += syscall != clone
            allowed = _may_start_thread(worker) if syscall == clone else worker.watches <= _MOST_WATCHES
    finally:
        fcntl.ioctl(listener, _ANSWER, struct.pack("QqiI", id, *(_GO_ON if allowed else _REFUSE)))


def _may_start_thread(worker: WorkerProcess) -> bool:
    # In this order, either the end of a run sees that the worker must be frozen, or we see that end.
    froze, worker.freezes = worker.freezes, True
    if not froze and worker.idle_since_cpu is not None:
        worker.freezes = False
        return False
    worker.wanted_more_threads |= worker.threads() >= worker.most_threads
    return not worker.wanted_more_threads
