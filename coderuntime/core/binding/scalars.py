"""JSON Schema's types, equality and arithmetic, for all the values that cross, and in linear time."""

import decimal
import hashlib
from array import array
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

from coderuntime.core.binding.effort import Undecided
from coderuntime.core.binding.schemas import as_decimal, as_float, seconds_in
from coderuntime.core.wire.named import base_type

# Exact types, since a subclass arrives as its base. So a bool is no int, and a datetime no date.
CLASSES: dict[str, tuple[type, ...]] = {
    "array": (list,),
    "boolean": (bool,),
    "bytes": (bytes,),
    "complex": (complex,),
    "date": (date,),
    "datetime": (datetime,),
    "Decimal": (Decimal,),
    "Fraction": (Fraction,),
    "integer": (int,),
    "null": (type(None),),
    "number": (int, float),
    "object": (dict,),
    "string": (str,),
    "time": (time,),
    "timedelta": (timedelta,),
}
NUMBERS = (int, float, Decimal, Fraction)
_CONTAINERS = (list, tuple, dict, set, frozenset)
_EXACT = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])
_MOST_BITS = 15_000  # Between an int and a Decimal, converting takes quadratic time.
_MOST_DIGITS = 400
_SLICE = 1 << 18


def is_type(name: str, value: Any) -> bool:
    kind = type(value)
    if name in CLASSES:
        return kind in CLASSES[name]
    return kind.__name__ == name and kind.__module__.partition(".")[0] in ("numpy", "pandas")


def identity(value: Any) -> Any:
    """A hashable stand-in, equal for values that JSON Schema holds equal.

    It is made of text, because numbers can be picked to share a hash, and text can't.
    """
    kind = base_type(value)
    if (kind is str or kind is bytes) and len(value) > _SLICE:
        pieces = [identity([value[at : at + _SLICE]]) for at in range(0, len(value), _SLICE)]
        return ("long", identity(pieces))
    if kind is str or value is None:
        return value
    if kind is int and value.bit_length() > _MOST_BITS:
        return ("huge", hex(value))
    if kind is Fraction:
        exact = as_decimal(value)
        return ("ratio", hex(value.numerator), hex(value.denominator)) if exact is None else identity(exact)
    if kind is timedelta:
        return ("timedelta", str(value))
    if kind is complex:
        return ("complex", identity(value.real), identity(value.imag))
    if kind in NUMBERS:  # As it was written, so that 0.1 equals Decimal("0.10").
        number = Decimal(str(value) if kind is float else value)
        return ("NaN", id(value)) if number.is_nan() else ("number", str(_EXACT.normalize(number) or 0))
    if kind in _CONTAINERS:
        ordered, total = kind in (list, tuple), 0
        for at, each in enumerate(value.items() if kind is dict else value):
            text = repr((at * ordered, identity(each)))
            total += int.from_bytes(hashlib.blake2b(text.encode()).digest())
        return ("list" if ordered else kind.__name__, hex(total))
    return (kind.__name__, value if kind in (bool, bytes, date, datetime, time) else id(value))


def among(members: list[Any]) -> Callable[..., bool]:
    known = set(map(identity, members))
    flat = not any(type(each) in _CONTAINERS for each in members)
    return lambda value, _: not (flat and base_type(value) in _CONTAINERS) and identity(value) in known


def all_differ(items: list[Any]) -> bool:
    """By 64-bit hashes, in batches: one set of the items would take several times their memory."""
    batches = [array("q") for _ in range(1 + len(items) // 10_000)]
    for mark in map(hash, map(identity, items)):
        batches[mark % len(batches)].append(mark)
    return all(len(set(batch)) == len(batch) for batch in batches)


def bounded(compare: Callable[[Any, Any], bool], bound: Any) -> Callable[..., bool]:
    """Compares numbers as they were written, and never converts the value. NaN passes no bound."""
    written = Decimal(str(bound))
    whole = written.is_finite() and written == written.to_integral_value()
    forms = {int: int(written) if whole else bound, float: as_float(written) or bound, Decimal: written}
    if type(bound) is Decimal:
        forms[int] = Fraction(bound)
    forms[Fraction] = Fraction(written) if written.is_finite() else float(written)

    def holds(value: Any, _: object) -> bool:
        value = seconds_in(value) if type(value) is timedelta else value
        return not (type(value) is Decimal and value.is_nan()) and compare(value, forms[type(value)])

    return holds


def is_multiple(step: Any, value: Any) -> bool:
    if type(value) is not int and type(value) is not Fraction:
        text = str(seconds_in(value) if type(value) is timedelta else value)
        if not Decimal(text).is_finite():
            return False
        if len(text) > _MOST_DIGITS or abs(Decimal(text).adjusted()) > _MOST_DIGITS:
            raise Undecided(f"it must be a multiple of {step}, and have at most {_MOST_DIGITS} digits")
        value = Fraction(text)
    return bool(value % Fraction(str(step)) == 0)
