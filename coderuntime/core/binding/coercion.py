"""Defaults and lossless coercions. What can't be coerced is left as it is, for the check to refuse."""

import json
import re
import sys
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from coderuntime.core.binding.checks import Checker, exact_types, is_type
from coderuntime.core.binding.schemas import Schema, as_float, as_list, follow, type_names

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,4})?")
_IMMUTABLE = frozenset({str, int, float, bool, type(None), bytes, date, datetime, Decimal})
_ON_FIELDS = frozenset({"additionalProperties", "properties", "propertyNames"})
_TOO_FINE = re.compile(r"[.,][0-9]{6}0*[1-9]")


def coerce(checker: Checker, schema: Any, value: Any) -> Any:
    """The value in the form that the schema asks for. The value passed in is never changed."""
    if not isinstance(schema, dict):
        return value
    if "$ref" in schema:

        def coerced(target: Any, item: Any) -> Any:
            return coerce(checker, target, item)

        value = checker.once(coerced, follow(checker.root, schema["$ref"]), value)
    names = type_names(schema)
    if names and not any(is_type(name, value) for name in names):
        value = _convert(names, value)
    if type(value) is list:
        value = _items(checker, schema, value)
    elif type(value) is dict and not _ON_FIELDS.isdisjoint(schema):
        value = _fields(checker, schema, value)
    elif type(value) is str and schema.get("format") == "uuid" and "pattern" in schema:
        # One spelling, or a rule about an id could be dodged by writing it in capitals.
        value = value if checker.fits(schema, value) else value.lower()
    for part in schema.get("allOf", ()):
        value = coerce(checker, part, value)
    for key in ("anyOf", "oneOf"):
        if key in schema:
            value = _choose(checker, schema[key], value)
    return value


def _choose(checker: Checker, branches: list[Any], value: Any) -> Any:
    """A branch that takes the value as it is comes first, so "10" stays text for `int | str`."""
    for branch in branches:
        if checker.fits(branch, value):
            return coerce(checker, branch, value)
    nearest = value
    for branch in branches:
        coerced = coerce(checker, branch, value)
        if checker.fits(branch, coerced):
            return coerced
        if nearest is value:
            nearest = coerced  # So that the error is about what is still wrong.
    return nearest


def _items(checker: Checker, schema: Schema, items: list[Any]) -> list[Any]:
    first, rest = schema.get("prefixItems", ()), schema.get("items")
    if not first and (not isinstance(rest, dict) or _settled(rest, items)):
        return items
    return [coerce(checker, first[at] if at < len(first) else rest, item) for at, item in enumerate(items)]


def _settled(inner: Schema, items: list[Any]) -> bool:
    """Whether the items have the very types asked for, which spares a long list the walk."""
    kinds = exact_types(inner)
    return kinds is not None and kinds.issuperset(map(type, items))


def _fields(checker: Checker, schema: Schema, fields: dict[Any, Any]) -> dict[Any, Any]:
    named = schema.get("properties", {})
    rest = None if "patternProperties" in schema else schema.get("additionalProperties")
    if "propertyNames" in schema:
        rekeyed = {_key(checker, schema["propertyNames"], key): each for key, each in fields.items()}
        fields = rekeyed if len(rekeyed) == len(fields) else fields
    result = {key: coerce(checker, named.get(key, rest), each) for key, each in fields.items()}
    for key, inner in named.items():
        if key not in result and key not in schema.get("required", ()) and has_default(checker, inner):
            result[key] = coerce(checker, inner, own_copy(inner["default"]))
    return result


def _key(checker: Checker, schema: Any, key: Any) -> Any:
    coerced = coerce(checker, schema, key)
    return key if isinstance(coerced, (list, dict)) else coerced


def has_default(checker: Checker, schema: Any) -> bool:
    """Tool lists often give a default that their own schema refuses, such as null for a string."""
    return isinstance(schema, dict) and "default" in schema and checker.fits(schema, schema["default"])


def own_copy(value: Any) -> Any:
    """A copy to hand out, so that what a handler does to it changes no default, record or retry."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is list or kind is tuple:
        return kind(value if _IMMUTABLE.issuperset(map(type, value)) else map(own_copy, value))
    if kind is dict:
        return {key: each if type(each) in _IMMUTABLE else own_copy(each) for key, each in value.items()}
    return value.copy() if hasattr(kind, "copy") else value


def _convert(names: list[str], value: Any) -> Any:
    for name in names:
        try:
            converted = _CONVERTERS[name](value) if name in _CONVERTERS else None
        except (ValueError, TypeError, ArithmeticError):
            continue
        if converted is not None:
            return converted
    return value


def _decimal(value: Any) -> Decimal | None:
    if type(value) is int:
        return Decimal(value) if value.bit_length() < 10_000 else None  # Longer ones take quadratic time.
    if type(value) is float or (type(value) is str and _NUMBER.fullmatch(value)):
        return Decimal(str(value))
    return value if type(value) is Decimal else None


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
    return _integer(number) if nearest is None and type(value) is Decimal else nearest


def _datetime(value: Any) -> datetime | None:
    return datetime.fromisoformat(value) if type(value) is str and not _TOO_FINE.search(value) else None


def _array(value: Any) -> list[Any] | None:
    if type(value) in (tuple, set, frozenset):
        return as_list(value)
    if is_type("ndarray", value) and value.ndim and value.dtype.kind in "biufU":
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
        if type(value) not in (list, tuple):
            return None
        table = getattr(sys.modules[module], name)(value)  # The action's hint has imported it.
        return table if back(table) == list(value) else None

    return convert


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "array": _array,
    "boolean": lambda value: (
        {"true": True, "false": False}.get(value.lower()) if type(value) is str else None
    ),
    "bytes": lambda value: value.encode() if type(value) is str else None,
    "date": lambda value: date.fromisoformat(value) if type(value) is str else None,
    "datetime": _datetime,
    "Decimal": _decimal,
    "integer": _integer,
    "number": _number,
    "object": lambda value: _parsed(value, dict),
    "DataFrame": _table("pandas", "DataFrame", lambda table: table.to_dict("records")),
    "Series": _table("pandas", "Series", lambda table: table.tolist()),
    "ndarray": _table("numpy", "array", lambda table: table.tolist()),
}
