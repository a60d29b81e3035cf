"""From a value to its JSON, in short steps. Plain data goes to msgspec in batches, the rest item by item."""

import gc
import re
from binascii import b2a_base64
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import chain, islice
from operator import length_hint
from typing import Any

import msgspec

from coderuntime.core.wire import texts
from coderuntime.core.wire.bounds import (
    MAX_BYTES,
    SingleUse,
    TooLarge,
    Unsupported,
    batches,
    cannot_cross,
    in_order,
)
from coderuntime.core.wire.conversions import Fields, Items, converted, unknown
from coderuntime.core.wire.handle import Handle
from coderuntime.core.wire.named import are_names
from coderuntime.core.wire.texts import LONG

Consume = bool | Callable[[Iterator[Any]], Iterator[Any]]
"""Whether iterators may be used up, or the function to read each one through."""

MAX_DEPTH = 200
_STEP = 3 << 19  # The most characters for one call into C. base64 needs a multiple of three.
_ELEMENT = 32  # An element of a container counts as this many.
_BATCH = 512
_FEW = 8  # So few items are quicker to write than to look over first.
_SHORT = 1000
_PLAIN_LEVELS = 12
_RESERVED = frozenset({"$type", "$sha256"})
_BASES: tuple[tuple[Any, Any], ...] = ((str, str.__str__), (int, int.__int__), (float, float.__float__))
_AS_TEXT: tuple[tuple[type, Any], ...] = (
    (time, texts.write_time),
    (timedelta, texts.write_timedelta),
    (complex, lambda item: complex.__repr__(item).strip("()")),
    (Fraction, texts.write_fraction),
    (Handle, lambda item: str(item.name)),
)
_PLAIN_KEYS = frozenset({str, int, float, date})
_UNHASHABLE = (dict, list, set, Items)

_has_surrogate = re.compile("[\ud800-\udfff]").search
_encoder = msgspec.json.Encoder()
dump_json = _encoder.encode


def encode(
    value: Any,
    max_bytes: int = MAX_BYTES,
    max_depth: int = MAX_DEPTH,
    *,
    rich: bool = False,
    consume: Consume = False,
    using: "type[Encoding] | None" = None,
) -> bytes:
    """Encode a value. `rich` also takes what `conversions` lists, and with `consume` it uses up iterators."""
    kind = type(value)
    if value is None or kind is bool or (kind is int and value.bit_length() < 64):
        return dump_json(value)
    try:
        small = len(value) <= _SHORT and value.isascii() if kind is str else _is_small(value)
        data = dump_json(value) if small else _plain(value, max_depth)[0]
        if not data:
            encoding = (using or Encoding)(max_bytes, max_depth, rich, consume)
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


class Encoding:
    _in_key = False

    def __init__(self, max_bytes: int, max_depth: int, rich: bool, consume: Consume) -> None:
        self.out = bytearray()
        self._max_bytes, self._max_depth, self._rich, self._consume = max_bytes, max_depth, rich, consume
        self._names: dict[tuple[str, tuple[str, ...]], bytes] = {}
        self._elements_left = _max_elements(max_bytes)

    def write(self, item: Any, depth: int) -> None:
        kind = type(item)
        if (
            (kind is str and len(item) <= _SHORT and item.isascii())
            or (kind is int and abs(item) < LONG)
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
            self._tagged("datetime", texts.write_datetime(item))
        elif isinstance(item, date) and not isinstance(item, datetime):
            self._tagged("date", date.isoformat(item))
        elif isinstance(item, Decimal):
            self._tagged("Decimal", Decimal.__str__(item))
        else:
            self.write_other(item, depth)

    def write_other(self, item: Any, depth: int) -> None:
        for base, as_text in _AS_TEXT:
            if base in type(item).__mro__:  # Quicker than `isinstance` with Fraction, which is abstract.
                return self._tagged(base.__name__, as_text(item))
        if is_tabular(item):
            from coderuntime.core.wire import tables

            name, parts = tables.take_apart(item)
            if name is None:
                return self.write(parts, depth)
            try:
                return self._tagged(name, parts, depth)
            except Unsupported as error:
                error.steps = tables.steps_to(item, error.steps)
                raise
        for base, as_base in _BASES:
            if isinstance(item, base):
                return self.write(as_base(item), depth)
        if not self._rich:
            raise unknown(item)
        plainer = converted(item)
        if self._in_key and isinstance(plainer, _UNHASHABLE):
            what = f"a {type(item).__name__} as a dict's key or in a set"
            raise cannot_cross(what, "It would arrive as a list or dict, which can't be there. Use a list")
        if type(plainer) is Items:
            return self._items(plainer.source, depth + 1)
        return self.write(plainer, depth)

    def names_of(self, item: tuple[Any, ...]) -> bytes:
        """What follows the items of a named tuple. A reader that ignores it has a plain tuple."""
        name, fields = type(item).__name__, getattr(item, "_fields", None)
        if type(fields) is not tuple or len(fields) != len(item):
            return b""
        if (name, fields) not in self._names:
            known = are_names(name, fields)
            self._names[name, fields] = (
                b"," + encode({"name": name, "fields": [*fields]})[1:-1] if known else b""
            )
        return self._names[name, fields]

    def _tagged(self, name: str, parts: Any, depth: int = 0) -> None:
        self.out += b'{"$type":"%b","value":' % name.encode()
        self.write(parts, depth)
        self.out += b"}"

    def _container(self, item: Any, depth: int) -> None:
        """Each item is written with a comma after it, and the last comma then gives way to the bracket."""
        self._enter(depth)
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
            rest, closing = item, b"]}" if type(item) is tuple else b"]%b}" % self.names_of(item)
        else:
            out += b'{"$type":"dict","value":['
            self._count(-size)  # A pair is no element or level of the value.
            rest, closing, depth = map(list, item.items()), b"]}", depth - 1
            if self._rich:
                self._check_keys(item)
        at = 0
        for batch in batches(rest, _BATCH) if size > _FEW else [rest]:
            if size > _FEW:
                data, elements = _plain(dict(batch) if fields else batch, self._max_depth - depth + 1)
                if data:
                    out += data[1:-1] + b","
                    self._count(elements - len(batch))
                    at += len(batch)
                    continue
            for each in batch:
                if fields:
                    key, each = each
                    if len(key) > _SHORT:
                        self._text(key)
                    else:
                        out += dump_json(key)
                    out += b":"
                try:
                    self.write(each, depth)
                except Unsupported as error:
                    if isinstance(item, dict) and not fields:  # It was written as a pair.
                        error.steps = error.steps.removeprefix("[1]")
                    error.steps = _step(item, at) + error.steps
                    raise
                out += b","
                at += 1
            self._count(0)
        out[len(out) - bool(size) :] = closing

    def _items(self, source: Any, depth: int) -> None:
        """Write each item before the next is asked for, which may change it. Only short scalars can wait."""
        if isinstance(source, Iterator) and not self._consume:
            raise SingleUse(f"a {type(source).__name__} can't cross the sandbox here. Pass a list")
        self._enter(depth)
        try:
            if length_hint(source) > self._elements_left:
                raise _too_big(self._max_bytes)
        except OverflowError:
            raise _too_big(self._max_bytes) from None
        if isinstance(source, Iterator) and callable(self._consume):
            source = self._consume(source)
        self.out += b"["
        waiting: list[Any] = []
        at = -1
        for at, each in enumerate(source):
            kind = type(each)
            if (kind is str and len(each) < 99) or ((kind is int or kind is float) and -1e18 < each < 1e18):
                waiting.append(each)
                if not at % _BATCH:
                    self._flush(waiting)
                continue
            if waiting:
                self._flush(waiting)
            try:
                if kind is dict and depth < self._max_depth and _is_small(each):
                    self.out += dump_json(each)
                    self._count(len(each))
                else:
                    self.write(each, depth)
            except Unsupported as error:
                error.steps = f"[{at}]{error.steps}"
                raise
            self.out += b","
            self._count(1)
        self._flush(waiting)
        self.out[len(self.out) - (at >= 0) :] = b"]"

    def _flush(self, scalars: list[Any]) -> None:
        if scalars:
            try:
                self.out += _dump(scalars)[1:-1] + b","
            except UnicodeEncodeError:  # A lone surrogate.
                self.out += encode(scalars)[1:-1] + b","
            self._count(len(scalars))
            scalars.clear()

    def _enter(self, depth: int) -> None:
        if depth > self._max_depth:
            raise TooLarge(
                f"the value contains itself, or is nested deeper than the limit depth ({self._max_depth})"
            )

    def _key(self, key: Any) -> bytes:
        inner = type(self)(self._max_bytes, MAX_DEPTH, self._rich, False)
        inner._in_key = True
        try:
            inner.write(key, 0)
        except Unsupported as error:
            error.steps = ""
            raise
        return bytes(inner.out)

    def _check_keys(self, item: dict[Any, Any]) -> None:
        for key in item:
            if not _PLAIN_KEYS.issuperset(map(type, key if type(key) is tuple else [key])):
                self._key(key)

    def _fields(self, item: dict[Any, Any]) -> dict[str, Any] | None:
        """The dict as an object holds it, or None if it has a key that an object can't."""
        if all(type(key) is str and key.isascii() and key not in _RESERVED for key in item):
            return item
        fields = {}
        for key, each in item.items():
            if type(key) is not str:  # An enum or a path, say, is written as a string too.
                data = self._key(key)
                key = msgspec.json.decode(data) if data.startswith(b'"') else None
            if key is None or key in _RESERVED or (not key.isascii() and _has_surrogate(key)):
                return None
            if key in fields and self._rich:
                raise cannot_cross("a dict with two keys that become the same text", "Keep one of them")
            fields[key] = each
        return fields

    def _members(self, items: Iterable[Any], depth: int) -> None:
        """Sorted, so that equal sets encode alike in processes with different hash seeds."""
        out, start, members = self.out, len(self.out), []
        before, self._in_key = self._in_key, True
        for each in items:
            at = len(out)
            try:
                self.write(each, depth)
            except Unsupported as error:
                error.steps = ""  # No step leads into a set.
                raise
            members.append(bytes(out[at:]))
            self._count(0)
        self._in_key = before
        del out[start:]
        for text in in_order(members):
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


def is_tabular(item: Any) -> bool:
    kind = type(item)
    return str(kind.__module__).partition(".")[0] in ("numpy", "pandas") or kind.__name__ == "UnbuiltTable"


def _step(container: Any, at: int) -> str:
    """How Python reaches the item at this position."""
    if not isinstance(container, dict):
        names = getattr(container, "_fields", ())
        return f".{names[at]!s:.60}" if len(names) == len(container) else f"[{at}]"
    key = next(islice(container, at, None))
    if type(container) is Fields:
        return f".{key!s:.60}"
    if type(key) is str or (type(key) is int and abs(key) < 1e18):
        return f"[{key[:60] if type(key) is str else key!r}]"
    return f"[<{type(key).__name__}>]"  # Its repr might hold an address, which a replay would not repeat.


def _max_elements(max_bytes: int) -> int:
    return max(min(max_bytes, 1 << 29) // 8, 100_000)


def _too_big(max_bytes: int) -> TooLarge:
    return TooLarge(
        f"the value is over the limit value_bytes ({max_bytes:,} bytes, or {_max_elements(max_bytes):,} "
        "elements). Pass it in smaller parts"
    )
