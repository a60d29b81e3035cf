"""From a value to its JSON. A small part is written by one call, and a large one in pieces."""

import base64
import dataclasses
import gc
import math
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from itertools import chain, islice, repeat
from pathlib import PurePath
from typing import Any

import msgspec

from coderuntime.core.wire.bounds import MAX_BYTES, TooLarge, Unsupported, batches, in_order

MAX_DEPTH = 200
# Work is counted in characters, and an element of a container counts as this many.
_ELEMENT = 64
_BATCH = 256
_SMALL = _BATCH * _ELEMENT  # A part that took more work is written out at once.
_STEP = 3 << 19  # The most for one call into C. base64 needs a multiple of three.
_PLAIN_LEVELS = 12
_FEW = 8  # So few items are quicker to walk than to look over first.
_LONG = 10**4299  # The decoder reads numbers of up to 4,300 characters, their sign included.
_RESERVED = frozenset({"$type", "$sha256"})
_BASES: tuple[tuple[Any, Any], ...] = ((str, str.__str__), (int, int.__int__), (float, float.__float__))

_has_surrogate = re.compile("[\ud800-\udfff]").search
_encoder = msgspec.json.Encoder()
dump_json = _encoder.encode


class _Written:
    """A large part, already JSON."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces


class _WrittenText(_Written):
    """A long string, which can be an object's key."""


def encode(
    value: Any, max_bytes: int = MAX_BYTES, max_depth: int = MAX_DEPTH, *, rich: bool = False
) -> bytes:
    """Encode a value. `rich` also takes what handlers return: dataclasses, models, enums, UUIDs, paths."""
    kind = type(value)
    if value is None or kind is bool or (kind is int and value.bit_length() < 64):
        return dump_json(value)
    try:
        if kind is dict:
            small = len(value) <= 16 and max_depth > 0 and _is_flat_record(value)
        else:
            small = kind is str and len(value) <= _SMALL and value.isascii()
        if small or _plain_work((value,), max_depth, _SMALL) is not None:
            data = dump_json(value)
        else:
            encoding = _Encoding(max_bytes, max_depth, rich)
            data = b"".join(_pieces(encoding.walk(value, 0)))
    except MemoryError:
        raise _too_big(max_bytes) from None
    except RecursionError:
        raise TooLarge("the value is nested too deep") from None
    if len(data) > max_bytes:
        raise _too_big(max_bytes)
    return data


def _is_flat_record(value: dict[Any, Any]) -> bool:
    """Whether it has a few fields of short text or whole numbers, as the arguments of most calls do."""
    for key, each in value.items():
        if type(key) is not str or len(key) > 99 or not key.isidentifier():
            return False
        kind = type(each)
        if not (
            each.bit_length() < 64 if kind is int else kind is str and len(each) < 999 and each.isascii()
        ):
            return False
    return True


def _plain_work(items: Collection[Any], levels: int, most: int) -> int | None:
    """The work of writing the items, if JSON holds them as they are and it is at most `most`."""
    work, levels = 0, levels if levels < _PLAIN_LEVELS else _PLAIN_LEVELS
    while True:
        lists, dicts, texts = [], [], []
        for each in items:
            kind = type(each)
            if kind is str:
                texts.append(each)
            elif kind is int:
                if each.bit_length() > 64:
                    return None
            elif kind is float:
                if each - each:  # Only NaN and the infinities leave something.
                    return None
            elif kind is dict:
                dicts.append(each)
            elif kind is list:
                lists.append(each)
            elif each is not None and kind is not bool:
                return None
        if texts:
            work += sum(map(len, texts))
            if work > most or not _is_utf8("".join(texts)):
                return None
        if not (lists or dicts):
            return work
        lists += dicts
        count = sum(map(len, lists))
        work += _ELEMENT * count
        if work > most or levels < 1:
            return None
        if dicts:
            try:
                keys = "".join(chain.from_iterable(dicts))
            except TypeError:
                return None
            work += len(keys)
            if work > most or "$type" in keys or "$sha256" in keys or not _is_utf8(keys):
                return None
        # The quickest way to their contents. It is off for a few odd dicts, such as some from `vars`.
        items, levels = gc.get_referents(*lists), levels - 1
        if len(items) != count:
            return None


def _is_utf8(text: str) -> bool:
    return text.isascii() or not _has_surrogate(text)


class _Encoding:
    """`walk` gives a tree of JSON types for a small part, and `_Written` for a large one."""

    def __init__(self, max_bytes: int, max_depth: int, rich: bool) -> None:
        self._max_bytes, self._max_depth, self._rich = max_bytes, max_depth, rich
        self._work = self._written = 0
        self._most_work = _ELEMENT * _max_elements(max_bytes) + min(max_bytes, 1 << 32)

    def walk(self, item: Any, depth: int) -> Any:
        kind = type(item)
        if kind is str:
            return self._text(item)
        if item is None or kind is bool or (kind is int and item.bit_length() < 64):
            return item
        if kind is int:
            if abs(item) >= _LONG:
                return _tag("int", self._text(hex(item)))
            self._spend(item.bit_length() // 4)
            return msgspec.Raw(dump_json(item))  # Finding the digits is slow, so it is a step of its own.
        if kind is float:
            return item if math.isfinite(item) else _tag("float", repr(item))
        if isinstance(item, (dict, list, tuple, set, frozenset)):
            if depth >= self._max_depth:
                raise TooLarge(
                    f"the value contains itself, or is nested deeper than the limit depth ({self._max_depth})"
                )
            return self._container(item, depth + 1)
        if isinstance(item, (bytes, bytearray)):
            return _tag("bytes", self._base64(item))
        if isinstance(item, datetime) and item == item:  # pandas' NaT is a datetime unequal to itself.
            text, zone = datetime.isoformat(item), getattr(item.tzinfo, "key", None)
            return _tag("datetime", f"{text}[{zone}]" if isinstance(zone, str) else text)
        if isinstance(item, date) and not isinstance(item, datetime):
            return _tag("date", date.isoformat(item))
        if isinstance(item, Decimal):
            return _tag("Decimal", self._text(Decimal.__str__(item)))
        if kind.__module__.partition(".")[0] in ("numpy", "pandas") or kind.__name__ == "UnbuiltTable":
            from coderuntime.core.wire import tables

            name, parts = tables.take_apart(item)
            return self.walk(parts, depth) if name is None else _tag(name, self.walk(parts, depth))
        return self.walk(_simplify(item, self._rich), depth)

    def _container(self, item: Any, depth: int) -> Any:
        before = self._work
        self._spend(_ELEMENT * len(item))
        is_dict, is_set = isinstance(item, dict), isinstance(item, (set, frozenset))
        values = item.values() if is_dict else item
        runs: Iterable[Any]
        name = "tuple" if isinstance(item, tuple) else ""
        if is_set:
            name, runs = "set" if isinstance(item, set) else "frozenset", self._members(item, depth)
        elif len(item) <= _BATCH:
            runs = [self._run(list(values), depth)]
        else:
            runs = (self._run(batch, depth) for batch in batches(values, _BATCH))
        if is_dict:
            keys = [self.walk(key, depth) for key in item]
            as_object = all(type(x) is _WrittenText or (type(x) is str and x not in _RESERVED) for x in keys)
            name, rest = "" if as_object else "dict", iter(keys)
            join: Any = dict if as_object else self._pairs
            runs = (join(zip(islice(rest, len(run)), run, strict=True)) for run in runs)
        if len(item) <= _BATCH:
            runs = list(runs) or [[]]
        tree = self._write(runs) if self._work - before > _SMALL else next(iter(runs))
        return _tag(name, tree) if name else tree

    def _run(self, batch: list[Any], depth: int) -> list[Any]:
        work = _plain_work(batch, self._max_depth - depth, _STEP) if len(batch) > _FEW else None
        if work is not None:
            self._spend(work)
            return batch
        for at, each in enumerate(batch):
            batch[at] = self.walk(each, depth)
        return batch

    def _pairs(self, pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
        return [
            self._write([[key, each]])
            if isinstance(key, _Written) or isinstance(each, _Written)
            else [key, each]
            for key, each in pairs
        ]

    def _members(self, items: Collection[Any], depth: int) -> Iterator[list[Any]]:
        """Sorted, so that equal sets encode alike in processes with different hash seeds."""
        written = self._written
        texts = in_order(b"".join(_pieces(self.walk(each, depth))) for each in items)
        self._written = written  # They are counted when the set is written.
        for batch in batches(texts, _BATCH):
            yield [_Written([self._count(x)]) if len(x) > 8 * _SMALL else msgspec.Raw(x) for x in batch]

    def _write(self, runs: Iterable[Any]) -> _Written:
        """One array from lists, or one object from dicts."""
        pieces, ends = [], b"[]"
        for run in runs:
            ends = b"{}" if type(run) is dict else b"[]"
            try:
                pieces += [b",", self._count(_dump(run)[1:-1])]
            except TypeError:  # Some of it is written already.
                for key, each in run.items() if ends == b"{}" else zip(repeat(None), run):
                    pieces += [b","] if key is None else [b",", *_pieces(key), b":"]
                    pieces += _pieces(each)
        return _Written([ends[:1], *pieces[1:], ends[1:]])

    def _text(self, item: str) -> Any:
        if len(item) <= _SMALL and _is_utf8(item):
            self._work += len(item)
            return item
        self._spend(len(item))
        try:
            return _WrittenText([b'"', *[self._count(_dump(each)[1:-1]) for each in _slices(item)], b'"'])
        except UnicodeEncodeError:
            raw = b"".join([each.encode("utf-8", "surrogatepass") for each in _slices(item)])
            return _tag("str", self._base64(raw))

    def _base64(self, data: bytes | bytearray) -> Any:
        self._spend(len(data))
        if len(data) <= _SMALL:
            return base64.b64encode(data).decode()
        return _Written([b'"', *[self._count(base64.b64encode(each)) for each in _slices(data)], b'"'])

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > self._most_work:
            raise _too_big(self._max_bytes)

    def _count(self, piece: bytes) -> bytes:
        self._written += len(piece)
        if self._written > self._max_bytes:
            raise _too_big(self._max_bytes)
        return piece


def _slices(whole: Any) -> Iterator[Any]:
    return (whole[at : at + _STEP] for at in range(0, len(whole), _STEP))


def _dump(tree: Any) -> bytes:
    """`Encoder.encode` crashes the process if it can't grow its buffer. This raises MemoryError."""
    buffer = bytearray()
    _encoder.encode_into(tree, buffer)
    return bytes(buffer)


def _pieces(tree: Any) -> list[bytes]:
    return tree.pieces if isinstance(tree, _Written) else [_dump(tree)]


def _tag(name: str, value: Any) -> Any:
    if isinstance(value, _Written):
        return _Written([b'{"$type":"%b","value":' % name.encode(), *value.pieces, b"}"])
    return {"$type": name, "value": value}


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
