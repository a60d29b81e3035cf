"""What a snippet shows: its prints, its last value and `help`."""

import builtins
import io
import re
import sys
from itertools import islice
from typing import Any

from coderuntime.worker.caps import Action, Capability, Caps
from coderuntime.worker.channel import Channel

_CHUNK_CHARS = 1 << 16
_HELP_MATCHES = 12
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
        note = f"[{_shape(value)}; shortened, the whole value is in the variable _result]\n"
        half = max((most - len(note) - 5) // 2, 1)
        head = f"{note}{head[:half]} ... {tail[-half:]}"
    return head.encode(errors="backslashreplace").decode()


def _ends(value: Any, count: int) -> tuple[str, str]:
    if isinstance(value, dict):
        last = reversed(list(islice(reversed(value.items()), count)))
        return repr(dict(islice(value.items(), count))), repr(dict(last))
    items = list(value) if isinstance(value, set) else value
    return repr(items[:count]), repr(items[-count:])


def _shape(value: Any) -> str:
    name = type(value).__name__
    if isinstance(value, (str, bytes)):
        return f"{name} of length {len(value):,}"
    if isinstance(value, dict):
        return f"{name} of {len(value):,} keys"
    if isinstance(value, (list, tuple, set)) and value:
        first = next(iter(value))
        keys = f" with keys {str(list(islice(first, 12)))[:200]}" if isinstance(first, dict) else ""
        return f"{name} of {len(value):,} items, the first a {type(first).__name__}{keys}"
    return name


def describe(subject: Any, words: str = "") -> str:
    """The text for `help`."""
    if not isinstance(subject, (Caps, Capability, Action)):
        return str(getattr(subject, "__doc__", None) or f"No help for {type(subject).__name__}.")
    menu = {name: entry for name, entry in subject.__calls__.offered().items() if entry["actions"]}
    if isinstance(subject, Caps) and not words:
        lines = [f"caps.{name}: {e['doc']} ({len(e['actions'])} actions)" for name, e in menu.items()]
        return "\n".join([*lines, 'See help(caps.NAME), or search with help(caps, "words").'])
    prefix = "" if isinstance(subject, Caps) else f"{subject.__name__}."
    stubs = {
        f"{name}.{action}": stub
        for name, entry in menu.items()
        for action, stub in entry["actions"].items()
        if f"{name}.{action}.".startswith(prefix)
    }
    names = _best(stubs, words) if words else list(stubs)
    if not names:
        return "No action matches. help(caps) lists the capabilities."
    shown = names[:_HELP_MATCHES] if words else names
    more = [f"{len(names) - len(shown)} more match; add words to narrow."] if len(shown) < len(names) else []
    return "\n".join([*(stubs[name] for name in shown), *more])


def _best(stubs: dict[str, str], words: str) -> list[str]:
    """Names of the matching actions. A word counts most in a name, and the more the rarer it is."""
    scores = dict.fromkeys(stubs, 0.0)
    for word in re.findall(r"[^\W_]+", words.lower()):
        stem = word.removesuffix("s") if len(word) > 3 else word
        hits = [name for name, stub in stubs.items() if stem in stub.lower() or stem in name.lower()]
        for name in hits:
            scores[name] += (1 + 1 / len(hits)) * (2 if stem in name.lower() else 1)
    return sorted((name for name in stubs if scores[name]), key=lambda name: -scores[name])
