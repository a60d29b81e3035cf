"""Defaults and lossless coercions. What can't be coerced is left as it is, for the check to refuse."""

import json
import operator
import re
import sys
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate
from typing import Any

from coderuntime.core.binding.checks import Checker
from coderuntime.core.binding.effort import Effort, Undecided
from coderuntime.core.binding.scalars import is_type
from coderuntime.core.binding.schemas import (
    Schema,
    as_decimal,
    as_float,
    as_list,
    follow,
    seconds_in,
    type_names,
)
from coderuntime.core.wire.bounds import batches, spread
from coderuntime.core.wire.named import base_type, refilled
from coderuntime.core.wire.texts import iso_text, read_fraction, read_timedelta

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,4})?")
IMMUTABLE: frozenset[type] = frozenset(
    {str, int, float, bool, type(None), bytes, date, datetime, Decimal} | {time, timedelta, complex, Fraction}
)
AS_IT_IS = "x-as-it-is"
"""A keyword that keeps a time or timedelta from becoming text or seconds."""
_FORMATS: dict[type, str] = {date: "date", datetime: "date-time", time: "time", timedelta: "duration"}
_ON_FIELDS = frozenset({"additionalProperties", "properties", "propertyNames"})
_TOO_FINE = re.compile(r"[.,][0-9]{6}0*[1-9]")
_LONGEST_SCALAR = 10_000  # Longer text is no number, date or truth value.
_MOST_DIGITS = 400
_MOST_CELLS = 1 << 22
_FEW = 1 << 14


class Coercer:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker

    def coerce(self, schema: Any, value: Any, effort: Effort) -> Any:
        """The value in the form that the schema asks for. The value passed in is never changed."""
        if not isinstance(schema, dict) or type(value) in self._checker.sure_types(schema):
            return value
        if "$ref" in schema:
            value = effort.once(self.coerce, follow(self._checker.root, schema["$ref"]), value)
        names = type_names(schema)
        if names and not any(is_type(name, value) for name in names):
            value = _convert(names, value, effort)
        if type(value) in _FORMATS and AS_IT_IS not in schema:
            value = _respelt(schema, names, value)
        elif type(value) is list:
            value = self._items(schema, value, effort)
        elif type(value) is dict and not _ON_FIELDS.isdisjoint(schema):
            value = self._fields(schema, value, effort)
        elif type(value) is str and schema.get("format") == "uuid" and "pattern" in schema:
            # One spelling, or a rule about an id could be dodged by writing it in capitals.
            as_it_is = len(value) > _LONGEST_SCALAR or self._checker.fits(schema, value, effort)
            value = value if as_it_is else value.lower()
        for part in schema.get("allOf", ()):
            value = self.coerce(part, value, effort)
        for key in ("anyOf", "oneOf"):
            if key in schema:
                value = self._choose(schema[key], value, effort)
        return value

    def _choose(self, branches: list[Any], value: Any, effort: Effort) -> Any:
        """A branch that takes the value as it is comes first, so "10" stays text for `int | str`."""
        for branch in branches:
            if self._checker.fits(branch, value, effort):
                return self.coerce(branch, value, effort)
        nearest = value
        for branch in branches:
            coerced = self.coerce(branch, value, effort)
            if self._checker.fits(branch, coerced, effort):
                return coerced
            if nearest is value:
                nearest = coerced  # So that the error is about what is still wrong.
        return nearest

    def _items(self, schema: Schema, items: list[Any], effort: Effort) -> list[Any]:
        first, rest = schema.get("prefixItems", ()), schema.get("items")
        if not first and (not isinstance(rest, dict) or _all_of(self._checker.sure_types(rest), items)):
            return items
        return [self.coerce(first[at] if at < len(first) else rest, x, effort) for at, x in enumerate(items)]

    def _fields(self, schema: Schema, fields: dict[Any, Any], effort: Effort) -> dict[Any, Any]:
        named = schema.get("properties", {})
        rest = None if "patternProperties" in schema else schema.get("additionalProperties")
        if "propertyNames" in schema and not _all_of(
            self._checker.sure_types(schema["propertyNames"]), fields
        ):
            keys = [self._key(schema["propertyNames"], key, effort) for key in fields]
            rekeyed = dict(zip(spread(keys, sys.getsizeof), fields.values(), strict=True))
            fields = rekeyed if len(rekeyed) == len(fields) else fields
        result = {key: self.coerce(named.get(key, rest), each, effort) for key, each in fields.items()}
        for key, inner in named.items():
            if (
                key not in result
                and key not in schema.get("required", ())
                and has_default(self._checker, inner)
            ):
                result[key] = self.coerce(inner, own_copy(inner["default"]), effort)
        return result

    def _key(self, schema: Any, key: Any, effort: Effort) -> Any:
        coerced = self.coerce(schema, key, effort)
        return key if isinstance(coerced, (list, dict)) else coerced


def has_default(checker: Checker, schema: Any) -> bool:
    """Tool lists often give a default that their own schema refuses, such as null for a string."""
    return (
        isinstance(schema, dict) and "default" in schema and checker.fits(schema, schema["default"], Effort())
    )


def own_copy(value: Any) -> Any:
    """A copy to hand out, so that what a handler does to it changes no default, record or retry."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is list or base_type(value) is tuple:
        return refilled(value, value if _all_of(IMMUTABLE, value) else map(own_copy, value))
    if kind is dict:
        return {key: each if type(each) in IMMUTABLE else own_copy(each) for key, each in value.items()}
    return value.copy() if hasattr(kind, "copy") else value


def _all_of(kinds: frozenset[type], items: Any) -> bool:
    """Whether the items have these very types, which spares a long list the walk."""
    if len(items) <= _FEW:
        return kinds.issuperset(map(type, items))
    return all(_all_of(kinds, batch) for batch in batches(items, _FEW))


def _respelt(schema: Schema, names: list[str], value: Any) -> Any:
    """Seconds or ISO text, where the schema takes that too, so that rules and hooks meet one spelling."""
    if type(value) is timedelta and "timedelta" in names and "number" in names:
        seconds = seconds_in(value)
        exact = int(seconds) if not value.microseconds else as_float(seconds)
        return value if exact is None else exact
    if "string" in names and schema.get("format") == _FORMATS[type(value)]:
        return iso_text(value) or value
    return value


def _convert(names: list[str], value: Any, effort: Effort) -> Any:
    for name in filter(_CONVERTERS.__contains__, names):
        if type(value) is str and name in ("array", "object"):
            effort.convert(len(value) * value.startswith("[" if name == "array" else "{"))
        elif type(value) is str and name != "bytes" and len(value) > _LONGEST_SCALAR:
            continue
        try:
            converted = _CONVERTERS[name](value)
        except (ValueError, TypeError, ArithmeticError):
            continue
        if type(converted) is int and converted.bit_length() > 128:  # "1e4000" is short.
            effort.convert(converted.bit_length() // 3)
        if converted is not None:
            return converted
    return value


def _decimal(value: Any) -> Decimal | None:
    if type(value) is int:
        return Decimal(value) if value.bit_length() < 10_000 else None  # Longer ones take quadratic time.
    if type(value) is float or (type(value) is str and _NUMBER.fullmatch(value)):
        return Decimal(str(value))
    if type(value) is Fraction:
        return as_decimal(value)
    return value if type(value) is Decimal else None


def _fraction(value: Any) -> Fraction | None:
    if type(value) is str and "/" in value:
        return read_fraction(value)
    number = _decimal(value)
    if number is None or len(str(number)) > _MOST_DIGITS or abs(number.adjusted()) > _MOST_DIGITS:
        return None
    return Fraction(number)


def _complex(value: Any) -> complex | None:
    if type(value) is str or type(value) is float:
        return complex(value)
    number = _decimal(value)
    return None if number is None or (real := as_float(number)) is None else complex(real)


def _integer(value: Any) -> int | None:
    if type(value) is float:  # Above 2**53 a float has already lost the last digits.
        return int(value) if value.is_integer() and abs(value) <= 2**53 else None
    number = _decimal(value)
    if number is None or not number.is_finite() or number.adjusted() > 4000:
        return None
    return int(number) if number == number.to_integral_value() else None


def _number(value: Any) -> int | float | None:
    if type(value) is str and value.lstrip("-").isdecimal():
        return _integer(value)
    number = _decimal(value)
    if number is None:
        return None
    nearest = as_float(number)
    return _integer(number) if nearest is None and type(value) in (Decimal, Fraction) else nearest


def _datetime(value: Any) -> datetime | None:
    return datetime.fromisoformat(value) if type(value) is str and not _TOO_FINE.search(value) else None


def _array(value: Any) -> list[Any] | None:
    if base_type(value) in (tuple, set, frozenset):
        return as_list(value)
    if is_type("ndarray", value) and value.ndim and value.dtype.kind in "biufU":
        _check_cells(sum(accumulate(value.shape, operator.mul)))  # Each row becomes a list.
        return list(value.tolist())
    return _parsed(value, list)  # type: ignore[no-any-return]


def _parsed(value: Any, kind: type) -> Any:
    """Models often send a list or an object as a string of JSON."""
    if type(value) is not str or not value.startswith("[" if kind is list else "{"):
        return None

    def pairs(found: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(found)) != len(found):
            raise ValueError("a key is repeated")
        return dict(found)

    def exact(text: str) -> float:
        if (number := as_float(Decimal(text))) is None:
            raise ValueError("too precise")
        return number

    return json.loads(value, object_pairs_hook=pairs, parse_float=exact)


def _table(module: str, name: str, back: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Build from a list, unless the values would change, as they do when [1, "a"] becomes an array."""

    def convert(value: Any) -> Any:
        if base_type(value) not in (list, tuple):
            return None
        if name == "DataFrame" and not all(type(x) is dict and x.keys() == value[0].keys() for x in value):
            return None  # pandas would give each row a cell for every other row's keys.
        if module == "numpy":  # It gives each string the room of the longest.
            sizes = [len(x) // 8 + 1 if type(x) in (str, bytes) else 1 for x in _leaves(value)]
            _check_cells(len(sizes) * max(sizes, default=0))
        table = getattr(sys.modules[module], name)(value)  # The action's hint has imported it.
        return table if back(table) == list(value) else None

    return convert


def _leaves(value: Any) -> Iterator[Any]:
    for each in value:
        yield from _leaves(each) if base_type(each) in (list, tuple) else [each]


def _check_cells(cells: int) -> None:
    if cells > _MOST_CELLS:
        raise Undecided(
            f"at most {_MOST_CELLS:,} elements are converted between a list and an array. "
            "Pass the type that the signature names"
        )


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "array": _array,
    "boolean": lambda value: (
        {"true": True, "false": False}.get(value.lower()) if type(value) is str else None
    ),
    "bytes": lambda value: value.encode() if type(value) is str else None,
    "complex": _complex,
    "date": lambda value: date.fromisoformat(value) if type(value) is str else None,
    "datetime": _datetime,
    "Decimal": _decimal,
    "Fraction": _fraction,
    "integer": _integer,
    "number": _number,
    "object": lambda value: _parsed(value, dict),
    "timedelta": lambda value: (
        read_timedelta(value) if type(value) is str and not _TOO_FINE.search(value) else None
    ),
    "DataFrame": _table("pandas", "DataFrame", lambda table: table.to_dict("records")),
    "Series": _table("pandas", "Series", lambda table: table.tolist()),
    "ndarray": _table("numpy", "array", lambda table: table.tolist()),
}
