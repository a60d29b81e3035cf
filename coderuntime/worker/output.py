"""What a snippet shows: its prints and its last value."""

import builtins
import io
import sys
from itertools import islice
from typing import Any

from coderuntime.worker.channel import Channel
from coderuntime.worker.shapes import shape

_CHUNK_CHARS = 1 << 16
_print = builtins.print


class Stream(io.TextIOBase):
    """Unbuffered, so that what was printed is with the host even if the worker is killed next."""

    encoding = "utf-8"
    errors = "strict"

    def __init__(self, channel: Channel, kind: int) -> None:
        self._channel, self._kind = channel, kind
        self.buffer = _Bytes(self)
        self.kept: list[str] = []
        self.room = 0

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Later runs print here too."""

    def reconfigure(self, **settings: Any) -> None:
        """Output is always unbuffered UTF-8."""

    def write(self, text: str, /) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if self._channel.running:
            for start in range(0, len(text), _CHUNK_CHARS):
                self._channel.send(self._kind, text[start : start + _CHUNK_CHARS].encode())
            if self.room > 0:
                self.kept.append(text[: self.room])
                self.room -= len(text)
        return len(text)


class _Bytes(io.RawIOBase):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        self._stream.write(bytes(data).decode(errors="replace"))
        return len(data)


def print(*args: Any, sep: Any = " ", end: Any = "\n", file: Any = None, flush: bool = False) -> None:
    """Print the values to a stream, or to sys.stdout by default."""
    stream = sys.stdout if file is None else file
    if type(stream) is Stream and type(sep) is type(end) is str:
        stream.write(sep.join(map(str, args)) + end)  # One frame, where the built-in would send several.
    else:
        _print(*args, sep=sep, end=end, file=file, flush=flush)


def show(value: Any, encoded_size: int, most: int) -> str:
    """The value's repr, or for a long one its shape, head and tail."""
    sliced = encoded_size > 4 * most and isinstance(value, (list, tuple, dict, set, str, bytes))
    try:
        if sliced:
            count = most if isinstance(value, (str, bytes)) else most // 8
            head, tail = _ends(value, count)
        else:
            head = tail = repr(value)
    except Exception as error:
        return f"<{type(value).__name__} whose repr failed with {type(error).__name__}>"
    if sliced or len(head) > most:
        note = f"[{shape(value)}; shortened, the whole value is in the variable _result]\n"
        half = max((most - len(note) - 5) // 2, 1)
        head = f"{note}{head[:half]} ... {tail[-half:]}"
    return head.encode(errors="backslashreplace").decode()


def _ends(value: Any, count: int) -> tuple[str, str]:
    if isinstance(value, dict):
        last = reversed(list(islice(reversed(value.items()), count)))
        return repr(dict(islice(value.items(), count))), repr(dict(last))
    items = list(value) if isinstance(value, set) else value
    return repr(items[:count]), repr(items[-count:])
