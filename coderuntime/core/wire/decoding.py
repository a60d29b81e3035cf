"""From JSON that a worker may have written to a value, in short steps and within a bound on memory."""

import re
from binascii import a2b_base64
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from itertools import chain
from sys import getsizeof
from typing import Any

import msgspec

from coderuntime.core.wire import texts
from coderuntime.core.wire.bounds import MAX_BYTES, Malformed, TooLarge, spread
from coderuntime.core.wire.encoding import encode
from coderuntime.core.wire.handle import Handle
from coderuntime.core.wire.named import NamedTuple, are_names, class_named

_WINDOW = 1 << 16  # The bytes that one step reads.
_LEAST_MEMORY = 8 << 20
_MOST_ARRAYS = 20_000  # Each takes the host some hundred microseconds to build.
_LONGEST_SCALAR = 1 << 22
_SCALARS = frozenset({str, int, float, bool, type(None)})
_CONTAINERS = frozenset({list, dict, tuple, set, frozenset})
_TABLES = ("ndarray", "DataFrame", "Series")
_WORST = {b"[": 450, b"{": 450, b",": 100, b":": 140}  # The memory that each mark may stand for.

# These only find where to cut, and msgspec checks each piece. re compiles them when first used. They take
# several times as long as parsing does, so a guess at the cut comes first.
_STRING = rb'"(?>(?:[^"\\]++|\\.)*)"'
_NESTED = rb"(?!)"
for _ in range(10):  # Anything deeper is entered one level at a time.
    _NESTED = rb'[\[{](?>(?:[^][{}"]++|%b|%b)*)[]}]' % (_STRING, _NESTED)
_ITEMS = rb'(?>(?:[^][{}"]+,|(?>(?:[^][{}",]++|%b|%b)+)(?:,|(?=[]}])))*)' % (_STRING, _NESTED)
_CHARACTERS = rb'(?>(?:[^"\\]++|\\[^u]|\\u[dD][89abAB].{8}|\\u(?![dD][89abAB]).{4})*)'
_SPACE = rb"[ \t\r\n]{0,65536}"
_START = rb'(?:[\[{]{1,20}(?:"\w{0,20})?|")?'

load_json = msgspec.json.Decoder().decode


def decode(data: bytes, max_bytes: int = MAX_BYTES, *, untag: bool = True) -> Any:
    """Decode bytes. For an untrusted source, `max_bytes` bounds the memory that the value may take."""
    # One byte is far quicker to look for than seven.
    untag = untag and ord("$") in data and b'"$type"' in data
    try:
        # Decoded, a byte takes at most about a hundred.
        if len(data) > _WINDOW and len(data) > min(max_bytes // 16, 1 << 20):
            return _Decoding(max_bytes).read_all(data, untag)
        return _Decoding(max_bytes).build(load_json(data)) if untag else load_json(data)
    except RecursionError:
        raise TooLarge("the value is nested too deep") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Malformed(str(error)) from None


def from_json(tree: Any, *, importing: bool = False) -> Any:
    """The value that a tree of JSON types stands for. With `importing`, a table may load its library."""
    return _Decoding(MAX_BYTES, importing).build(tree)


class _Decoding:
    def __init__(self, max_bytes: int, importing: bool = False) -> None:
        self._most_memory = max(6 * max_bytes, _LEAST_MEMORY)
        self._bounded, self._importing = max_bytes < MAX_BYTES, importing
        self._memory = self._arrays = 0
        self._weighing = self._untagging = False
        self._classes: dict[tuple[str, tuple[str, ...]], type[NamedTuple]] = {}

    def build(self, tree: Any, whole: bool = True) -> Any:
        """A dict that is not yet `whole` keeps its own tag."""
        kind = type(tree)
        if kind is not list and kind is not dict:
            return tree
        built = tree.copy()
        for key, each in enumerate(tree) if kind is list else tree.items():
            if type(each) not in _SCALARS:
                built[key] = self.build(each)
        if kind is dict and whole and "$type" in built:
            return self._untag(built)
        return built

    def _untag(self, tagged: dict[str, Any]) -> Any:
        name, parts = tagged["$type"], tagged.get("value")
        try:
            if name in _TABLES:
                return self._table(name, parts)
            if type(parts) is not (list if name in ("dict", "frozenset", "set", "tuple") else str):
                raise TypeError
            if name == "tuple":
                return (
                    self._named(tagged["name"], tagged["fields"], parts) if "name" in tagged else tuple(parts)
                )
            if isinstance(parts, list):
                return self._keyed(name, parts)
            if self._bounded and len(parts) > _LONGEST_SCALAR and name not in ("bytes", "str"):
                raise TooLarge(f"a number has over {_LONGEST_SCALAR:,} digits. Pass it as bytes")
            self._spend(3 * len(parts) * (name == "str"))  # Its characters may take four bytes each.
            return _FROM_TEXT[name](parts)
        except (RecursionError, TooLarge, Malformed):
            raise
        except Exception as error:
            shown = name[:40] if type(name) is str else None
            raise Malformed(f"bad value of $type {shown!r}: {type(error).__name__}") from None

    def _named(self, name: Any, fields: Any, items: Any) -> NamedTuple:
        if not are_names(name, fields):
            raise TypeError
        if (key := (name, tuple(fields))) not in self._classes:
            self._spend(20_000 + sum(map(getsizeof, fields)))  # A class is slow to make, and to collect.
            self._classes[key] = class_named(*key)
        return self._classes[key]._make(items)

    def _keyed(self, name: str, parts: list[Any]) -> Any:
        self._spend(80 * len(parts))
        size_of = (lambda key: len(encode(key))) if self._bounded else None
        if name == "dict":
            keys = spread([key for key, _ in parts], size_of)
            return dict(zip(keys, (each for _, each in parts), strict=True))
        return (set if name == "set" else frozenset)(spread(parts, size_of))

    def _table(self, name: str, parts: Any) -> Any:
        from coderuntime.core.wire import tables

        self._arrays += tables.count_arrays(parts)
        if self._bounded and self._arrays > _MOST_ARRAYS:
            raise TooLarge(f"the value holds over {_MOST_ARRAYS:,} arrays or columns. Join them first")
        return tables.put_together(name, parts, self._importing)

    def read_all(self, data: bytes, untag: bool) -> Any:
        self._spend(4 * len(data))  # The frame, and the encoding for the log, each with one copy.
        # Weighing takes longer than decoding, so it is left out where even the worst case would fit.
        # Near the limit that is rare, and not worth the passes that it takes to find out.
        room = self._most_memory - self._memory
        self._weighing = self._bounded and (room < 8 * len(data) or room < _worst_memory(data))
        self._untagging = untag
        value, at = self._read(data, 0)
        if at < len(data):
            raise Malformed(f"there is more after the value, at byte {at}")
        return value

    def _read(self, data: bytes, at: int) -> tuple[Any, int]:
        """The value that starts at `at`, and where the next thing starts."""
        at = _end(_SPACE, data, at)
        if data.startswith((b"[", b"{"), at):
            value, at = self._read_container(data, at)
        elif data.startswith(b'"', at):
            value, at = self._read_text(data, at + 1)
        else:
            end = _end(rb"[-+.\w]*", data, at)
            value, at = load_json(data[at:end]), end
        return value, _end(_SPACE, data, at)

    def _read_container(self, data: bytes, at: int) -> tuple[Any, int]:
        """As many whole items as fit in the window go to msgspec together. A longer one is read alone."""
        opening, closing = (b"[", b"]") if data[at] == ord("[") else (b"{", b"}")
        whole = load_json(opening + closing)
        add = whole.extend if opening == b"[" else whole.update
        self._spend(2000)  # This is slow, so it counts for more than it takes.
        at = began = _end(_SPACE, data, at + 1)
        more = not data.startswith(closing, at)
        while more:
            # Rows start alike, so the last comma before such a start is likely to follow a whole item.
            # A wrong guess is wasted work, so it reaches no further than the last step's progress pays for.
            reach, began = min(4 * (at - began), _WINDOW), at
            end = data.rfind(b"," + data[at : _end(_START, data, at)], at, at + reach)
            run = end > at and _parsed(opening + data[at:end] + closing)
            if not run and (end := _end(_ITEMS, data, at)) > at:
                end -= data.startswith(b",", end - 1)
                if not (run := load_json(opening + data[at:end] + closing)):
                    raise Malformed(f"an item is missing, at byte {at}")
            if run:
                add(self._built(run, data[at:end]))
            elif opening == b"[":
                item, end = self._read(data, at)
                whole.append(item)
            else:
                key, end = self._read(data, at)
                if not (data.startswith(b'"', _end(_SPACE, data, at)) and data.startswith(b":", end)):
                    raise Malformed(f"an object lacks a key, at byte {at}")
                whole[key], end = self._read(data, end + 1)
            more = data.startswith(b",", end)
            at = end + more
        if not data.startswith(closing, at):
            raise Malformed(f"an array or object does not end, at byte {at}")
        if self._untagging and opening == b"{" and "$type" in whole:
            return self._untag(whole), at + 1
        return whole, at + 1

    def _built(self, run: Any, text: bytes) -> Any:
        if self._untagging and (b'"$type"' in text or b"\\u" in text):  # It may be spelt with escapes.
            run = self.build(run, whole=False)
        if self._weighing:
            self._weigh([run])
        return run

    def _weigh(self, level: list[Any]) -> None:
        kinds = _CONTAINERS.union(self._classes.values())
        while level:
            self._spend(sum(map(getsizeof, level)))
            if kinds.isdisjoint(map(type, level)):
                return
            containers = [each for each in level if type(each) in kinds]
            # A handler gets its own copy of each container, and the collector visits every list in one step.
            self._spend(sum(map(getsizeof, containers)) + 160 * [*map(type, containers)].count(list))
            keys = [*chain.from_iterable([each for each in containers if type(each) is dict])]
            level = [*dict(zip(map(id, keys), keys, strict=True)).values()]  # Rows share theirs.
            level += chain.from_iterable([x.values() if type(x) is dict else x for x in containers])

    def _read_text(self, data: bytes, at: int) -> tuple[str, int]:
        pieces: list[str] = []
        while not data.startswith(b'"', at):
            end = at + _WINDOW
            if not (pieces and (piece := _parsed(b'"%b"' % data[at:end]))):
                end = _end(_CHARACTERS, data, at)
                while end > at and b"\x80" <= data[end : end + 1] < b"\xc0":  # Not within a character.
                    end -= 1
                if end == at:
                    raise Malformed(f"a string is broken, at byte {at}")
                piece = load_json(b'"%b"' % data[at:end])
            pieces.append(piece)
            at = end
        # Every character of a str takes as many bytes as its widest.
        width = max((getsizeof(each + each[0]) - getsizeof(each) for each in pieces), default=1)
        self._spend(width * sum(map(len, pieces)))
        return "".join(pieces), at + 1

    def _spend(self, memory: int) -> None:
        self._memory += memory
        if self._memory > self._most_memory:
            raise TooLarge(
                f"the value would take over {self._most_memory:,} bytes of the host's memory, which is the "
                "most that the limit value_bytes allows. Pass it in smaller parts, or as text or bytes"
            )


def _worst_memory(data: bytes) -> int:
    """No less than `_weigh` would find."""
    escapes = b"\\u" in data
    text = len(data) * (4 if escapes or not data.isascii() else 1)
    sets = escapes or b'set"' in data  # One can take three times what its array does.
    return text + (3 if sets else 1) * sum(size * data.count(mark) for mark, size in _WORST.items())


def _parsed(text: bytes) -> Any:
    """What a guess at where to cut gives. It was right if the piece parses, and else this is None."""
    try:
        return load_json(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _end(pattern: bytes, data: bytes, at: int) -> int:
    found = re.compile(pattern).match(data, at, at + _WINDOW)
    return found.end() if found else at


def _bytes(text: str) -> bytes:
    starts = range(0, len(text), _WINDOW)
    return b"".join([a2b_base64(text[at : at + _WINDOW], strict_mode=True) for at in starts])


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "Decimal": Decimal,
    "Fraction": texts.read_fraction,
    "Handle": Handle,
    "bytes": _bytes,
    "complex": complex,
    "date": date.fromisoformat,
    "datetime": texts.read_datetime,
    "float": float,
    "int": lambda text: int(text, 16),
    "str": lambda text: _bytes(text).decode("utf-8", "surrogatepass"),
    "time": texts.read_time,
    "timedelta": texts.read_timedelta,
}
