"""JSON Schema as it is held here: draft 2020-12, where `type` may also name a Python type that crosses."""

import math
from collections.abc import Callable
from datetime import date, time, timedelta
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

from coderuntime.core.wire.bounds import in_order
from coderuntime.core.wire.encoding import encode
from coderuntime.core.wire.named import base_type
from coderuntime.core.wire.texts import iso_text

Schema = dict[str, Any]

BRANCHES = ("allOf", "anyOf", "oneOf")
HOLDS_LIST = frozenset({*BRANCHES, "prefixItems"})
HOLDS_MAP = frozenset({"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"})
HOLDS_ONE = frozenset(
    {"additionalProperties", "contains", "else", "if", "items", "not", "propertyNames", "then"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
_MOST_BITS = 1100  # Enough for any float.


def rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to it and then to each schema inside. `change` may edit what it gets."""
    if not isinstance(schema, dict):
        return schema
    schema = change(dict(schema))
    for key, value in schema.items():
        if key in HOLDS_ONE:
            schema[key] = rewrite(value, change)
        elif key in HOLDS_LIST:
            schema[key] = [rewrite(each, change) for each in value]
        elif key in HOLDS_MAP:
            schema[key] = {name: rewrite(each, change) for name, each in value.items()}
    return schema


def follow(root: Schema, reference: str) -> Any:
    """What a local `$ref` points at. Raises LookupError for any other."""
    if reference != "#" and not reference.startswith("#/"):
        raise LookupError(reference)
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and step.isdecimal():
            target = target[int(step)]
        elif isinstance(target, dict):
            target = target[step]
        else:
            raise LookupError(reference)
    return target


def type_names(schema: Schema) -> list[str]:
    named = schema.get("type", [])
    return [named] if isinstance(named, str) else list(named)


def as_json(value: Any) -> Any:
    """The value in JSON's types. Raises ValueError, naming the kind of value, if something would be lost."""
    kind = base_type(value)
    if kind is str or kind is int or kind is bool or value is None:
        return value
    if kind is float or kind is Decimal or kind is Fraction:
        if (number := as_float(value)) is None:
            raise ValueError("NaN, an infinity or a number too precise for a float")
        return number
    if kind is dict:
        if not all(type(key) is str for key in value):
            raise ValueError("a dict whose keys are not all str")
        return {key: as_json(each) for key, each in value.items()}
    if kind in (list, tuple, set, frozenset):
        return [as_json(each) for each in as_list(value)]
    if isinstance(value, (date, time, timedelta)) and (text := iso_text(value)):
        return text
    raise ValueError(f"a value of type {kind.__name__}")


def as_float(value: float | Decimal | Fraction) -> float | None:
    """The finite float that is written with the same digits, if there is one."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    number = value if isinstance(value, Decimal) else as_decimal(value)
    if number is None or not number.is_finite():
        return None
    return float(number) if Decimal(repr(float(number))) == number else None


def as_decimal(value: Fraction) -> Decimal | None:
    """The same number, if its decimals end."""
    if max(abs(value.numerator), value.denominator).bit_length() > _MOST_BITS:
        return None
    try:
        return Context(2 * _MOST_BITS, traps=[Inexact]).divide(value.numerator, value.denominator)
    except Inexact:
        return None


def seconds_in(span: timedelta) -> Decimal:
    """Exactly, which `total_seconds` is not for a long span."""
    return Decimal(f"{span // timedelta.resolution}e-6")


def as_list(items: Any) -> list[Any]:
    """A list of the items. A set's are sorted, so that the order does not depend on the hash seed."""
    if not isinstance(items, (set, frozenset)):
        return list(items)
    if all(type(item) is str for item in items) or all(type(item) is int for item in items):
        return list(in_order(items))
    return list(in_order(items, _spelling))


def _spelling(item: Any) -> str:
    try:
        return hex(item) if type(item) is int else repr(item)
    except ValueError:  # It holds an int with too many digits to print.
        return encode(item).decode()
