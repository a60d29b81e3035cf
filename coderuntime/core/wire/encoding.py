"""From a value to its JSON, in short steps. Plain data goes to msgspec in batches, the rest item by item."""

import dataclasses
import gc
import re
import sys
from binascii import b2a_base64
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from itertools import chain
from pathlib import PurePath
from typing import Any

import msgspec

from coderuntime.core.wire.bounds import MAX_BYTES, TooLarge, Unsupported, batches, in_order

MAX_DEPTH = 200
_STEP = 3 << 19  # The most characters for one call into C. base64 needs a multiple of three.
_ELEMENT = 32  # An element of a container counts as this many.
_BATCH = 512
_FEW = 8  # So few items are quicker to write than to look over first.
_SHORT = 1000
_PLAIN_LEVELS = 12
_LONG = 10**4299  # The decoder reads numbers of up to 4,300 characters, their sign included.
_RESERVED = frozenset({"$type", "$sha256"})
_BASES: tuple[tuple[Any, Any], ...] = ((str, str.__str__), (int, int.__int__), (float, float.__float__))

_has_surrogate = re.compile("[\ud800-\udfff]").search
_encoder = msgspec.json.Encoder()
dump_json = _encoder.encode


def encode(
    value: Any, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH, *, rich: bool = False
) -> bytes:
    """Encode a value. `rich` also takes what handlers return: dataclasses, models, enums, UUIDs, paths."""
    kind = type(value)
    if value is None or kind is bool or (kind is int and value.bit_length() < 64):
        return dump_json(value)
    try:
        data = dump_json(value) if _is_small(value) else _plain(value, max_depth)[0]
        if not data:
            encoding = _Encoding(max_bytes, max_depth, rich)
            encoding.write(value, 0)
            data = bytes(encoding.out)
    except MemoryError:
        raise _too_big(max_bytes) from None
    except RecursionError:
        raise TooLarge("the value is nested too deep") from None
    if len(data) > max_bytes:
        raise _too_big(max_bytes)
    return data


def _is_small(value: Any) -> bool:
    """Whether it is a short plain scalar, or a record of a few. Most arguments and results are."""
    for key, each in value.items() if type(value) is dict and len(value) <= 16 else (("it", value),):
        kind = type(each)
        if type(key) is not str or len(key) > 99 or not key.isidentifier():
            return False
        if kind is str:
            if len(each) > _SHORT or not each.isascii():
                return False
        elif not (-1e18 < each < 1e18 if kind is int or kind is float else each is None or kind is bool):
            return False
    return True


def _plain(value: Any, levels: int) -> tuple[bytes, int]:
    """Its JSON and the count of its elements, if JSON holds it as it is and one step can write it."""
    items, chars, elements = [value], 0, 0
    for level in range(_PLAIN_LEVELS):
        lists, dicts = [], []
        for each in items:
            kind = type(each)
            if kind is str:
                chars += len(each)
            elif kind is int:
                if each.bit_length() > 64:  # Finding the digits of a long one is slow.
                    return b"", 0
            elif kind is float:
                if each - each:  # Only NaN and the infinities leave something.
                    return b"", 0
            elif kind is dict:
                dicts.append(each)
            elif kind is list:
                lists.append(each)
            elif each is not None and kind is not bool:
                return b"", 0
        lists += dicts
        count = sum(map(len, lists))
        elements += count
        if chars + _ELEMENT * elements > _STEP or (lists and level >= levels):
            break
        if not lists:
            try:
                return _dump(value), elements
            except UnicodeEncodeError:  # A lone surrogate.
                break
        # The quickest way to their contents. It miscounts for a dict whose keys are not all str.
        items = gc.get_referents(*lists)
        if len(items) != count:
            break
        if dicts:
            keys = set().union(*dicts)
            if not (keys.isdisjoint(_RESERVED) and {str}.issuperset(map(type, keys))):
                break
            chars += max(map(len, keys), default=0) * count
    return b"", 0


class _Encoding:
    def __init__(self, max_bytes: int, max_depth: int, rich: bool) -> None:
        self.out = bytearray()
        self._max_bytes, self._max_depth, self._rich = max_bytes, max_depth, rich
        self._elements_left = _max_elements(max_bytes)

    def write(self, item: Any, depth: int) -> None:
        kind = type(item)
        if (
            (kind is str and len(item) <= _SHORT and item.isascii())
            or (kind is int and abs(item) < _LONG)
            or (kind is float and not item - item)
            or kind is bool
            or item is None
        ):
            self.out += dump_json(item)
        elif kind is str:
            self._text(item)
        elif kind is int or kind is float:
            self._tagged(kind.__name__, hex(item) if kind is int else repr(item))
        elif isinstance(item, (dict, list, tuple, set, frozenset)):
            self._container(item, depth + 1)
        elif isinstance(item, (bytes, bytearray)):
            self._quoted(map(_base64, _slices(item)), b'{"$type":"bytes","value":"', b'"}')
        elif isinstance(item, datetime) and item == item:  # pandas' NaT is a datetime unequal to itself.
            text, zone = datetime.isoformat(item), getattr(item.tzinfo, "key", None)
            self._tagged("datetime", f"{text}[{zone}]" if isinstance(zone, str) else text)
        elif isinstance(item, date) and not isinstance(item, datetime):
            self._tagged("date", date.isoformat(item))
        elif isinstance(item, Decimal):
            self._tagged("Decimal", Decimal.__str__(item))
        elif kind.__module__.partition(".")[0] in ("numpy", "pandas") or kind.__name__ == "UnbuiltTable":
            from coderuntime.core.wire import tables

            name, parts = tables.take_apart(item)
            if name is None:
                self.write(parts, depth)
            else:
                self._tagged(name, parts, depth)
        else:
            self.write(_simplify(item, self._rich), depth)

    def _tagged(self, name: str, parts: Any, depth: int = 0) -> None:
        self.out += b'{"$type":"%b","value":' % name.encode()
        self.write(parts, depth)
        self.out += b"}"

    def _container(self, item: Any, depth: int) -> None:
        """Each item is written with a comma after it, and the last comma then gives way to the bracket."""
        if depth > self._max_depth:
            raise TooLarge(
                f"the value contains itself, or is nested deeper than the limit depth ({self._max_depth})"
            )
        out, size = self.out, len(item)
        self._count(size)
        fields = self._fields(item) if isinstance(item, dict) else None
        rest: Any
        if isinstance(item, (set, frozenset)):
            out += b'{"$type":"%b","value":[' % (b"set" if isinstance(item, set) else b"frozenset")
            self._members(item, depth)
            rest, closing = (), b"]}"
        elif isinstance(item, list):
            out += b"["
            rest, closing = item, b"]"
        elif fields is not None:
            out += b"{"
            rest, closing = fields.items(), b"}"
        elif isinstance(item, tuple):
            out += b'{"$type":"tuple","value":['
            rest, closing = item, b"]}"
        else:
            out += b'{"$type":"dict","value":['
            self._count(-size)  # A pair is no element or level of the value.
            rest, closing, depth = map(list, item.items()), b"]}", depth - 1
        for batch in batches(rest, _BATCH) if size > _FEW else [rest]:
            if size > _FEW:
                data, elements = _plain(dict(batch) if fields else batch, self._max_depth - depth + 1)
                if data:
                    out += data[1:-1] + b","
                    self._count(elements - len(batch))
                    continue
            for each in batch:
                if fields:
                    key, each = each
                    if len(key) > _SHORT:
                        self._text(key)
                    else:
                        out += dump_json(key)
                    out += b":"
                self.write(each, depth)
                out += b","
            self._count(0)
        out[len(out) - bool(size) :] = closing

    def _fields(self, item: dict[Any, Any]) -> dict[str, Any] | None:
        """The dict as an object holds it, or None if it has a key that an object can't."""
        if all(type(key) is str and key.isascii() and key not in _RESERVED for key in item):
            return item
        fields = {}
        for key, each in item.items():
            if type(key) is not str:  # An enum or a path, say, is written as a string too.
                data = encode(key, self._max_bytes, rich=self._rich)
                key = msgspec.json.decode(data) if data.startswith(b'"') else None
            if key is None or key in _RESERVED or (not key.isascii() and _has_surrogate(key)):
                return None
            fields[key] = each
        return fields

    def _members(self, items: Iterable[Any], depth: int) -> None:
        """Sorted, so that equal sets encode alike in processes with different hash seeds."""
        out, start, texts = self.out, len(self.out), []
        for each in items:
            at = len(out)
            self.write(each, depth)
            texts.append(bytes(out[at:]))
            self._count(0)
        del out[start:]
        for text in in_order(texts):
            out += text + b","

    def _text(self, item: str) -> None:
        start = len(self.out)
        try:
            self._quoted((_dump(each)[1:-1] for each in _slices(item)), b'"', b'"')
        except UnicodeEncodeError:
            del self.out[start:]
            raw = b"".join([each.encode("utf-8", "surrogatepass") for each in _slices(item)])
            self._quoted(map(_base64, _slices(raw)), b'{"$type":"str","value":"', b'"}')

    def _quoted(self, pieces: Iterable[bytes], opening: bytes, closing: bytes) -> None:
        for piece in chain([opening], pieces, [closing]):
            self.out += piece
            self._count(0)

    def _count(self, elements: int) -> None:
        """Count so many more elements, and stop if the value has passed a limit."""
        self._elements_left -= elements
        if self._elements_left < 0 or len(self.out) > self._max_bytes:
            raise _too_big(self._max_bytes)


def _slices(whole: Any) -> Iterable[Any]:
    return (whole[at : at + _STEP] for at in range(0, len(whole), _STEP))


def _base64(data: bytes) -> bytes:
    return b2a_base64(data, newline=False)


def _dump(tree: Any) -> bytes:
    """`Encoder.encode` crashes the process if it can't grow its buffer. This raises MemoryError."""
    buffer = bytearray()
    _encoder.encode_into(tree, buffer)
    return bytes(buffer)


def _simplify(item: Any, rich: bool) -> Any:
    """The plainer value that stands for `item`."""
    for base, convert in _BASES:
        if isinstance(item, base):
            return convert(item)
    if rich:
        if isinstance(item, Enum):
            return item.value
        if isinstance(item, (PurePath, getattr(sys.modules.get("uuid"), "UUID", PurePath))):
            return str(item)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        if isinstance(item, msgspec.Struct):
            return msgspec.structs.asdict(item)
        if hasattr(type(item), "__pydantic_serializer__"):
            return item.model_dump()
        if isinstance(item, Mapping):
            return dict(item)
    if isinstance(item, PurePath):
        raise Unsupported(f"a {type(item).__name__} can't cross the sandbox. Pass str(path)")
    raise Unsupported(
        f"a value of type {type(item).__name__} can't cross the sandbox. Use None, bool, int, float, str, "
        "bytes, list, tuple, dict, set, date, datetime or Decimal"
    )


def _max_elements(max_bytes: int) -> int:
    return max(min(max_bytes, 1 << 29) // 8, 100_000)


def _too_big(max_bytes: int) -> TooLarge:
    return TooLarge(
        f"the value is over the limit value_bytes ({max_bytes:,} bytes, or {_max_elements(max_bytes):,} "
        "elements). Pass it in smaller parts"
    )
