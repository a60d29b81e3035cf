"""A worker starts a thread only by the host's leave.

No rlimit would do: none counts the threads of one process, and none binds root.
"""

import errno
import re
import struct
from collections.abc import Iterable
from io import FileIO

from coderuntime.core.isolation.process import WorkerProcess

_RECEIVE, _ANSWER, _REQUEST_BYTES = 0xC0502100, 0xC0182101, 80  # See seccomp_unotify(2).
_GO_ON, _REFUSE = (0, 0, 1), (0, -errno.EAGAIN, 0)
_COUNTS = re.compile(rb"^Tgid:\s*(\d+).*^Threads:\s*(\d+)", re.DOTALL | re.MULTILINE)


def answer(listener: FileIO, workers: Iterable[WorkerProcess]) -> None:
    """Answer the request that waits. Raises OSError if whoever asked has died."""
    import fcntl

    fcntl.ioctl(listener, _RECEIVE, request := bytearray(_REQUEST_BYTES))
    id, thread = struct.unpack_from("QI", request)
    verdict = _REFUSE
    try:
        with open(f"/proc/{thread}/status", "rb") as status:
            pid, threads = map(int, _COUNTS.findall(status.read())[0])
        for worker in (each for each in workers if each.pid == pid):
            worker.freezes = True
            worker.wanted_more_threads |= threads > worker.most_threads  # The main one is not counted.
            verdict = _REFUSE if threads > worker.most_threads else _GO_ON
    finally:
        fcntl.ioctl(listener, _ANSWER, struct.pack("QqiI", id, *verdict))
