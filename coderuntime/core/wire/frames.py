"""The messages between host and worker.

A frame is a header and a payload. Payloads other than output are lines of JSON, which has no raw newline:
first a struct from this module, then encoded values.
"""

import struct
from io import BytesIO
from typing import Annotated, Literal
from zlib import crc32

import msgspec

# Worker to host.
READY = 1  # The worker's pid, sent before any snippet has run. Or FAILED: that, a space and the reason.
FAILED = 2
STDOUT = 3  # UTF-8.
STDERR = 4
CALL = 5  # `CallHead`, then per call `[args, kwargs]`, or REFUSED and why they can't cross, in JSON.
OVER = 6  # Text: a value passed a size limit.
DONE = 7  # `Done`, then the value.
# Host to worker.
RUN = 8  # `RunHead`, the code, the inputs, and the menu if it changed. For a `Job`, then a checkpoint.
REPLY = 9  # The first answered call's number in the run; then per call a value, or REFUSED and `Failure`.
# Both ways.
FILE = 10  # A `FileRequest`. The answer has a descriptor with it, or is an errno.
# Worker to host.
PICTURE = 11  # The bytes of its file.
# Both ways.
MENU = 12  # An action's name, or none for all. The answer is a menu that has it.

LEVEL = 3  # Of the language. `worker/levels.py` has the differences.
LARGE_FILE = 1 << 20  # From this size on, a file crosses by descriptor and is logged by size and digest.
WHILE_TAPE_LASTS = -2  # As `RunHead.replayed`, where the number of calls may differ.
CHECKPOINT = -1  # The number of the scratch file by which a large checkpoint crosses.
REFUSED = b"!"
HEAD_BYTES = 4 << 20  # The most that a `CallHead` or `Done` may take.

_HEADER = struct.Struct("<HBI")
_HEADER_BYTES = _HEADER.size
_MAGIC = 0xC0DE

Line = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)] | None
Tape = list[Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]]
Names = Annotated[list[Annotated[str, msgspec.Meta(max_length=100)]], msgspec.Meta(max_length=1000)]


class BadFrame(ValueError):
    """The peer broke the protocol."""


class Setup(msgspec.Struct, array_like=True):
    seed: bytes
    concurrency: int
    output_chars: int
    observation_chars: int
    value_bytes: int
    depth: int
    memory_mb: int = 0
    threads: int = 0
    disk_mb: int = 0
    timezone: str | None = None


class Job(msgspec.Struct, array_like=True):
    """Work on a checkpoint, in place of a snippet. Its value is a `Report`, and a line later what was saved.

    To `mend` is to correct a replay with a checkpoint that lacks some variables.
    """

    kind: Literal["save", "load", "mend"]
    insists: bool = False
    """Leave out what is too large to save, or fails to load, and keep the rest."""
    most: int = 0
    seconds: float = 0
    """Unless it insists, it gives up at these many bytes, or after this long."""
    again: bool = False
    """The last attempt ran out of time, so leave out the variable that it had got to."""


class Report(msgspec.Struct, array_like=True):
    size: Annotated[int, msgspec.Meta(ge=0)] = 0
    lost: Names = msgspec.field(default_factory=list)


class RunHead(msgspec.Struct, array_like=True):
    """`setup` comes with a worker's first run. The first `replayed` calls follow `tape`; -1 means all.

    A write of `inline` bytes or more goes by scratch file. With 0 there are no descriptors at all.
    """

    number: int
    setup: Setup | None = None
    replayed: int = 0
    tape: Tape = []
    level: int = LEVEL
    inline: int = 0
    job: Job | None = None


class FileRequest(msgspec.Struct, array_like=True):
    """Open a scratch file by its number, or a lent one by its digest. With no mode, drop a scratch file."""

    key: int | str
    mode: Literal["r", "r+", "a+", ""]


class FileUse(msgspec.Struct, array_like=True):
    """Marks a call for `open()`, or for `native` code. It may send a `scratch` file from `start` on."""

    native: bool = False
    reads: bool = False
    """Native code only looks, so a replay can do without this call."""
    scratch: int | None = None
    start: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)] = 0
    borrows: bool = True


class CallHead(msgspec.Struct, array_like=True):
    name: Annotated[str, msgspec.Meta(max_length=300)]
    line: Line
    blocking: bool
    tape: Tape
    files: FileUse | None = None
    width: Annotated[int, msgspec.Meta(ge=0, le=1 << 31)] = 0
    """The most of a map's calls to have in flight, if that is fewer than the limit."""


class Failure(msgspec.Struct, omit_defaults=True):
    """An exception to raise in the snippet."""

    type: str
    message: str
    retryable: bool = False
    errno: int | None = None
    filename: str | None = None
    code: str | None = None


class Error(msgspec.Struct):
    """The kinds that are the host's facts, such as `timeout`, are not the worker's to claim."""

    kind: Literal["syntax", "restricted", "exception", "denied", "invalid_call", "capability", "memory"]
    type: Annotated[str, msgspec.Meta(max_length=1000)]
    message: str
    line: Line = None
    traceback: str = ""
    retryable: bool = False


ASSIGNED = "Assigned "
"""How `Done.shown` begins if the snippet ended in an assignment, and so has no value."""


class Done(msgspec.Struct, array_like=True):
    """`shown` is the value for the observation. `spent` says that too little memory is left to go on."""

    error: Error | None = None
    shown: str = ""
    finished: bool = False
    tape: Tape = []
    peak_kb: Annotated[int, msgspec.Meta(ge=0, le=1 << 50)] = 0
    spent: bool = False
    risk: Literal["", "low", "some"] = ""
    """That a replay makes other variables. It is empty while there are none."""
    doubt: Annotated[str, msgspec.Meta(max_length=100)] = ""
    """What is not on the tape, but went into the `doubted` variables since the last checkpoint."""
    doubted: Names = msgspec.field(default_factory=list)


def unlisted(name: str) -> int:
    """What a menu has of an action that it does not offer: enough to tell that from a misspelt one."""
    return crc32(name.encode(errors="replace"))


def pack(kind: int, payload: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, kind, len(payload)) + payload


class Reader:
    """Cuts a byte stream into frames. A frame's length is checked before its payload is waited for."""

    def __init__(self, max_bytes: int = 1 << 32) -> None:
        self.max_bytes = max_bytes
        self._header = b""  # The start of one.
        self._kind = self._missing = 0
        self._payload = BytesIO()  # It hands over its bytes without copying them.

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        frames, at = [], 0
        if self._missing:
            at = self._payload.write(data[: self._missing])
            self._missing -= at
            if not self._missing:
                frames.append((self._kind, self._payload.getvalue()))
                self._payload = BytesIO()
        elif self._header:
            data = self._header + data
        end = len(data)
        while end - at >= _HEADER_BYTES:
            magic, kind, size = _HEADER.unpack_from(data, at)
            if magic != _MAGIC or not READY <= kind <= MENU:
                raise BadFrame("bytes that are no frame")
            if size > self.max_bytes:
                raise BadFrame(f"a frame of {size:,} bytes")
            at += _HEADER_BYTES + size
            if at <= end:
                frames.append((kind, data[at - size : at]))
            else:
                self._kind, self._missing = kind, at - end
                self._payload.write(data[at - size :])
        self._header = data[at:]
        return frames
