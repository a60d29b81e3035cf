"""The one encoding of values, for frames and for the log: JSON, with `{"$type", "value"}` for the rest.

One encoding means that a result is encoded once, and that replay serves the very bytes that were sent.
"""

import base64
import dataclasses
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from itertools import chain
from pathlib import PurePath
from typing import Any

import msgspec

MAX_BYTES = 1 << 40
MAX_DEPTH = 200
# A decoded element takes up to some 70 bytes however short its text, so the count is bounded too.
_BYTES_PER_ELEMENT = 8
_MIN_ELEMENTS = 100_000
_MAX_ARRAYS = 20_000  # Each takes the host some hundred microseconds to build.
_SMALL_CHARS, _SMALL_NUMBER = 10_000, 1 << 62
_DIGITS = 4300  # The longest number that the decoder reads, its sign included.
_LONG = 10 ** (_DIGITS - 1)
_has_long_negative = re.compile(rb"-\d{4300}").search
_SCALARS = frozenset({str, int, float, bool, type(None)})
_PLAIN = _SCALARS | {list, dict}
_RESERVED = frozenset({"$type", "$sha256"})
_BASES: tuple[tuple[Any, Any], ...] = ((str, str.__str__), (int, int.__int__), (float, float.__float__))
_TABLES = ("ndarray", "DataFrame", "Series")

_known_zones: set[str] = set()
_encoder = msgspec.json.Encoder()
dump_json = _encoder.encode
load_json = msgspec.json.Decoder().decode


class Unsupported(TypeError):
    """The value holds a type that can't cross."""


class TooLarge(ValueError):
    """The value is too big, too deep or contains itself."""


class Malformed(ValueError):
    """The bytes are not an encoded value."""


def encode(
    value: Any, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH, *, rich: bool = False
) -> bytes:
    """Encode a value. `rich` also takes what handlers return: dataclasses, models, enums, UUIDs, paths."""
    kind = type(value)
    if value is None or kind is bool or (kind is int and abs(value) < _SMALL_NUMBER):
        return dump_json(value)
    try:
        data = dump_json(value) if _is_small(value) else _encode_plain(value, max_bytes, max_depth)
        data = data or _dump_large(to_json(value, max_bytes, max_depth, rich=rich))
    except MemoryError:  # Many references to one long string.
        raise _too_big(max_bytes) from None
    if len(data) > max_bytes:
        raise _too_big(max_bytes)
    return data


def decode(data: bytes, max_bytes: int = MAX_BYTES) -> Any:
    """Decode bytes from an untrusted source, refusing any that would take too much memory."""
    if len(data) > _MIN_ELEMENTS:
        _bound_elements(data, max_bytes)
    try:
        tree = load_json(data)
        if b'"$type"' not in data:
            return tree
        if max_bytes < MAX_BYTES and len(data) > _MIN_ELEMENTS and _count_arrays(tree) > _MAX_ARRAYS:
            raise TooLarge(f"the value holds over {_MAX_ARRAYS:,} arrays or columns. Join them first")
        return from_json(tree)
    except RecursionError:
        raise TooLarge("the value is nested too deep") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Malformed(str(error)) from None


def to_json(value: Any, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH, *, rich: bool = False) -> Any:
    """The value as a tree of JSON types."""
    room = max_bytes
    elements = _max_elements(max_bytes)

    def walk(item: Any, depth: int) -> Any:
        nonlocal room, elements
        kind = type(item)
        elements -= 1
        if kind is str:
            room -= len(item)
            return item if item.isascii() else _text(item)
        if item is None or kind is bool:
            return item
        if kind is int:
            room -= item.bit_length() // 4
            return item if abs(item) < _LONG else _tag("int", hex(item))
        if kind is float:
            return item if math.isfinite(item) else _tag("float", repr(item))
        if room < 0 or elements < 0:
            raise _too_big(max_bytes)
        if isinstance(item, (dict, list, tuple, set, frozenset)):
            if depth >= max_depth:
                raise _too_deep(max_depth)
            depth += 1
            if isinstance(item, dict):
                if all(type(key) is str and key.isascii() and key not in _RESERVED for key in item):
                    return {walk(key, depth): walk(each, depth) for key, each in item.items()}
                pairs = [[walk(key, depth), walk(each, depth)] for key, each in item.items()]
                if all(type(key) is str and key not in _RESERVED for key, _ in pairs):
                    return dict(pairs)
                return _tag("dict", pairs)
            items = [walk(each, depth) for each in item]
            if isinstance(item, list):
                return items
            if isinstance(item, tuple):
                return _tag("tuple", items)
            # Sorted, so that equal sets encode alike in processes with different hash seeds.
            return _tag("set" if isinstance(item, set) else "frozenset", sorted(items, key=dump_json))
        if isinstance(item, (bytes, bytearray)):
            room -= len(item)
            return _tag("bytes", base64.b64encode(item).decode())
        if (tagged := _tag_scalar(item)) is not None:
            return tagged
        if kind.__module__.partition(".")[0] in ("numpy", "pandas"):
            from coderuntime.core.wire import tables

            name, parts = tables.take_apart(item)
            return walk(parts, depth) if name is None else _tag(name, walk(parts, depth))
        return walk(_simplify(item, rich), depth)

    tree = walk(value, 0)
    if room < 0 or elements < 0:
        raise _too_big(max_bytes)
    return tree


def from_json(tree: Any) -> Any:
    """The value that a tree of JSON types stands for."""
    kind = type(tree)
    if kind is list:
        return [each if type(each) in _SCALARS else from_json(each) for each in tree]
    if kind is not dict:
        return tree
    if "$type" not in tree:
        return {key: each if type(each) in _SCALARS else from_json(each) for key, each in tree.items()}
    name = tree["$type"]
    try:
        parts = from_json(tree["value"])
        if name in _TABLES:
            from coderuntime.core.wire import tables

            return tables.put_together(name, parts)
        expected, build = _BUILDERS[name]
        if type(parts) is not expected:
            raise TypeError(f"expected {expected.__name__}")
        return build(parts)
    except (RecursionError, TooLarge, Malformed):
        raise
    except Exception as error:
        raise Malformed(f"bad value of $type {str(name)[:40]!r}: {type(error).__name__}") from None


def _encode_plain(value: Any, max_bytes: int, max_depth: int) -> bytes | None:
    """The encoding, if JSON holds the value as it is."""
    floats = _levels_with_floats(value, max_bytes, max_depth)
    if floats is None:
        return None
    try:
        data = _dump_large(value)
    except (ValueError, OverflowError):  # A lone surrogate, or an int too long for decimal digits.
        return None
    if len(data) > _DIGITS and (_has_long_negative(data) or not 0 < sys.get_int_max_str_digits() <= _DIGITS):
        return None  # It may hold a number that the other side would refuse.
    if b"null" in data:  # That is also how NaN and the infinities come out.
        return (
            data if math.isfinite(sum([x for level in floats for x in level if type(x) is float])) else None
        )
    return data


def _levels_with_floats(value: Any, max_bytes: int, max_depth: int) -> list[Any] | None:
    """None unless all in the value is a JSON type. Goes level by level, so that the loops run in C."""
    level, floats, elements = [value], [], _max_elements(max_bytes)
    for depth in range(max_depth + 1):
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            return None
        if float in kinds:
            floats.append(level)
        if kinds <= _SCALARS:
            return floats
        lists, dicts = _only(list, level, kinds), _only(dict, level, kinds)
        elements -= sum(map(len, lists)) + sum(map(len, dicts))
        if elements < 0:
            raise _too_big(max_bytes)
        keys: set[Any] = set().union(*dicts)
        if not (set(map(type, keys)) <= {str} and keys.isdisjoint(_RESERVED)):
            return None
        if depth < max_depth:
            level = [*chain.from_iterable(lists), *chain.from_iterable(map(dict.values, dicts))]
    raise _too_deep(max_depth)


def _is_small(value: Any) -> bool:
    """Whether it is a short plain scalar, or a record of a few. Most arguments and results are."""
    items: Any = (value,)
    if type(value) is dict:
        if len(value) > 16:
            return False
        for key in value:
            if type(key) is not str or key in _RESERVED or not key.isascii():
                return False
        items = value.values()
    for each in items:
        kind = type(each)
        if kind is str:
            if len(each) > _SMALL_CHARS or not each.isascii():
                return False
        elif kind is int or kind is float:
            if not -_SMALL_NUMBER < each < _SMALL_NUMBER:
                return False
        elif each is not None and kind is not bool:
            return False
    return True


def _dump_large(tree: Any) -> bytes:
    """`Encoder.encode` crashes the process if it can't grow its buffer. This raises MemoryError."""
    buffer = bytearray()
    _encoder.encode_into(tree, buffer)
    return bytes(buffer)


def _only(kind: type, level: list[Any], kinds: set[type]) -> list[Any]:
    if kind not in kinds:
        return []
    return level if len(kinds) == 1 else [each for each in level if type(each) is kind]


def _tag(name: str, value: Any) -> dict[str, Any]:
    return {"$type": name, "value": value}


def _text(item: str) -> Any:
    try:
        item.encode()
    except UnicodeEncodeError:
        return _tag("str", base64.b64encode(item.encode("utf-8", "surrogatepass")).decode())
    return item


def _tag_scalar(item: Any) -> dict[str, Any] | None:
    if isinstance(item, datetime) and item == item:  # pandas' NaT is a datetime unequal to itself.
        text = datetime.isoformat(item)
        zone = getattr(item.tzinfo, "key", None)
        return _tag("datetime", f"{text}[{zone}]" if isinstance(zone, str) else text)
    if isinstance(item, date) and not isinstance(item, datetime):
        return _tag("date", date.isoformat(item))
    if isinstance(item, Decimal):
        return _tag("Decimal", Decimal.__str__(item))
    return None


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


def _datetime(text: str) -> datetime:
    text, _, zone = text.partition("[")
    moment = datetime.fromisoformat(text)
    if not zone:
        return moment
    from zoneinfo import ZoneInfo, available_timezones

    offset = moment.utcoffset() or timedelta()
    key = zone.removesuffix("]")
    if _known_zones and key not in _known_zones:
        return moment
    try:
        zoned = moment.replace(tzinfo=ZoneInfo(key))
    except (KeyError, ValueError, OSError):  # A search that fails is slow, so there is only ever one.
        _known_zones.update({"UTC"}, available_timezones())
        return moment
    return zoned if zoned.utcoffset() == offset else zoned.replace(fold=1)


def _spread(keys: list[Any]) -> list[Any]:
    """Refuse keys picked to share a hash, which would cost quadratic time to insert."""
    if len(keys) > 64 and max(Counter(map(hash, keys)).values()) > 64:
        raise TooLarge("too many keys of a dict or set share one hash")
    return keys


_BUILDERS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "Decimal": (str, Decimal),
    "bytes": (str, base64.b64decode),
    "date": (str, date.fromisoformat),
    "datetime": (str, _datetime),
    "dict": (
        list,
        lambda pairs: dict(zip(_spread([k for k, _ in pairs]), (v for _, v in pairs), strict=True)),
    ),
    "float": (str, float),
    "frozenset": (list, lambda items: frozenset(_spread(items))),
    "int": (str, lambda text: int(text, 16)),
    "set": (list, lambda items: set(_spread(items))),
    "str": (str, lambda text: base64.b64decode(text).decode("utf-8", "surrogatepass")),
    "tuple": (list, tuple),
}


def _count_arrays(tree: Any) -> int:
    """Counted in our own spelling of the tree, since the sender could hide a name behind escapes."""
    text = _dump_large(tree)
    return text.count(b'"dtype":') if any(b'"$type":"%b"' % name.encode() in text for name in _TABLES) else 0


def _max_elements(max_bytes: int) -> int:
    return max(min(max_bytes, 1 << 29) // _BYTES_PER_ELEMENT, _MIN_ELEMENTS)


def _bound_elements(data: bytes, max_bytes: int) -> None:
    def marks(text: bytes) -> int:
        return text.count(b",") + text.count(b"[") + text.count(b"{")

    most = _max_elements(max_bytes)
    if len(data) <= most or marks(data) <= most:
        return
    # Commas inside strings are text. Drop the escapes, and every second piece between quotes is outside.
    bare = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if bare.count(b'"') > most or marks(b"".join(bare.split(b'"')[::2])) > most:
        raise _too_big(max_bytes)


def _too_big(max_bytes: int) -> TooLarge:
    return TooLarge(
        f"the value is over the limit value_bytes ({max_bytes:,} bytes, or {_max_elements(max_bytes):,} "
        "elements). Pass it in smaller parts"
    )


def _too_deep(max_depth: int) -> TooLarge:
    return TooLarge(f"the value contains itself, or is nested deeper than the limit depth ({max_depth})")
