"""Whether a value fits a schema: by a compiled check where the keywords are plain, else by jsonschema.

Importing jsonschema takes longer than starting a session, and it needs some 20 us for the simplest call.
"""

import operator
import re
import threading
from collections.abc import Callable, Iterator
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import islice
from typing import Any

from coderuntime.core.binding.schemas import NATIVE, Schema, follow, type_names

Check = Callable[[Any], bool]

# Exact types, since a subclass arrives as its base. So a bool is no int, and a datetime no date.
_CLASSES: dict[str, tuple[type, ...]] = {
    "array": (list,),
    "boolean": (bool,),
    "bytes": (bytes,),
    "date": (date,),
    "datetime": (datetime,),
    "Decimal": (Decimal,),
    "integer": (int,),
    "null": (type(None),),
    "number": (int, float),
    "object": (dict,),
    "string": (str,),
}
_NOTES = frozenset(
    {"$comment", "$defs", "default", "definitions", "deprecated", "description", "examples", "format"}
    | {"title"}
)
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_BY_VALUE = ("const", "enum", "multipleOf", "uniqueItems")
_SIZES = {
    "minLength": ((str, bytes), operator.ge),
    "maxLength": ((str, bytes), operator.le),
    "minItems": ((list,), operator.ge),
    "maxItems": ((list,), operator.le),
}


class _NotPlain(Exception):
    """The schema has a keyword that only jsonschema knows."""


class Checker:
    """Checks values against one schema, or any part of it."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._checks: dict[int, Check] = {}
        self._validator: Any = None
        self._thread = threading.local()

    def fits(self, schema: Any, value: Any) -> bool:
        check = self._checks.get(id(schema))
        if check is None:
            check = self._checks[id(schema)] = self.compile(schema) or partial(self._passes, schema)
        return check(value)

    def once(self, work: Callable[[Any, Any], Any], schema: Any, value: Any) -> Any:
        """`work(schema, value)`, done once however many ways lead to that value.

        Every `$ref` goes through here. Otherwise each branch of a recursive union would walk the same
        subtree, and a value 40 levels deep would keep the host busy for weeks.
        """
        done = getattr(self._thread, "done", None)
        if done is None:
            self._thread.done = {}
            try:
                return self.once(work, schema, value)
            finally:
                self._thread.done = None
        key = (work.__name__, id(schema), id(value))
        if key not in done:
            done[key] = (work(schema, value), value)  # Held, so that no other value gets its id.
        return done[key][0]

    def errors(self, schema: Any, value: Any) -> Iterator[Any]:
        """jsonschema's verdict, as its ValidationErrors."""
        if self._validator is None:
            self._validator = _validator(self)
        yield from self._validator.evolve(schema=schema).iter_errors(value)

    def compile(self, schema: Any) -> Check | None:
        """The fast check, or None if the schema needs jsonschema."""
        try:
            return self._compile(schema)
        except _NotPlain:
            return None

    def _passes(self, schema: Any, value: Any) -> bool:
        try:
            return next(self.errors(schema, value), None) is None
        except ValueError:  # jsonschema prints the value in its errors, and an int can be too long for that.
            return False

    def _compile(self, schema: Any) -> Check:
        if isinstance(schema, bool):
            return lambda value: schema
        if (kinds := exact_types(schema)) is not None:
            return lambda value: type(value) in kinds
        checks = [self._keyword(key, schema) for key in schema if key not in _NOTES]
        if len(checks) == 1:
            return checks[0]

        def every(value: Any) -> bool:
            for check in checks:  # noqa: SIM110 (twice as fast as all() over a generator)
                if not check(value):
                    return False
            return True

        return every

    def _keyword(self, key: str, schema: Schema) -> Check:
        rule = schema[key]
        if key == "type":
            tests = [partial(is_type, name) for name in type_names(schema)]
            if exact_types({key: rule}) is not None:
                return self._compile({key: rule})
            return lambda value: any(test(value) for test in tests)
        if key in ("enum", "const"):
            members = {_identity(each) for each in (rule if key == "enum" else [rule])}
            return lambda value: _identity(value) in members
        if key in _BOUNDS or key in _SIZES or key == "uniqueItems":
            return partial(_holds, key, rule)
        if key == "pattern":
            search = re.compile(rule).search
            return lambda value: type(value) is not str or search(value) is not None
        if key == "$ref":
            return partial(self.once, self.fits, follow(self.root, rule))
        if key == "anyOf":
            branches = [self._compile(each) for each in rule]
            return lambda value: any(branch(value) for branch in branches)
        if key == "required":
            needed = set(rule)
            return lambda value: type(value) is not dict or value.keys() >= needed
        if key == "properties":
            fields = {name: self._compile(each) for name, each in rule.items()}
            return lambda value: (
                type(value) is not dict
                or all(check(value[name]) for name, check in fields.items() if name in value)
            )
        if key == "prefixItems":
            places = [self._compile(each) for each in rule]
            return lambda value: type(value) is not list or all(map(operator.call, places, value))
        if key not in ("items", "propertyNames", "additionalProperties"):
            raise _NotPlain
        each = self._compile(rule)
        if key == "items":
            skip = len(schema.get("prefixItems", ()))
            return lambda value: type(value) is not list or all(map(each, value[skip:]))
        if key == "propertyNames":
            return lambda value: type(value) is not dict or all(map(each, value))
        named = schema.get("properties", {})
        return lambda value: (
            type(value) is not dict or all(each(item) for name, item in value.items() if name not in named)
        )


def exact_types(schema: Any) -> frozenset[type] | None:
    """The types that the schema admits, if it says nothing else."""
    keys = schema.keys() - _NOTES if isinstance(schema, dict) else None
    if keys == {"type"} and all(name in _CLASSES for name in type_names(schema)):
        return frozenset(kind for name in type_names(schema) for kind in _CLASSES[name])
    if keys == {"anyOf"}:
        parts = [exact_types(each) for each in schema["anyOf"]]
        return None if None in parts else frozenset(kind for part in parts for kind in part or ())
    return None


def is_type(name: str, value: Any) -> bool:
    kind = type(value)
    if name in _CLASSES:
        return kind in _CLASSES[name]
    return kind.__name__ == name and kind.__module__.partition(".")[0] in ("numpy", "pandas")


def _identity(value: Any) -> Any:
    """A hashable stand-in, equal for values that JSON Schema holds equal."""
    kind = type(value)
    if kind is str or value is None:
        return value
    if kind is list or kind is tuple:
        return (list, *map(_identity, value))
    if kind is dict:
        return (dict, frozenset((key, _identity(each)) for key, each in value.items()))
    if kind in (int, float, Decimal):
        if kind is Decimal and value.is_nan():
            return object()
        # As text, because numbers can be picked to share a hash, and a set of those takes quadratic time.
        return (int, hex(int(value)) if _is_whole(value) else str(value))
    return (kind, value) if kind in (bool, bytes, date, datetime, frozenset) else object()


def _is_whole(number: Any) -> bool:
    if type(number) is Decimal:
        return number.is_finite() and number.adjusted() < 400 and number == number.to_integral_value()
    return type(number) is int or number.is_integer()


def _holds(key: str, rule: Any, value: Any) -> bool:
    """The keywords that jsonschema gets wrong for values beyond JSON. NaN, for one, passes its bounds."""
    kind = type(value)
    if key in _SIZES:
        kinds, compare = _SIZES[key]
        return kind not in kinds or compare(len(value), rule)
    if key in ("enum", "const"):
        return _identity(value) in map(_identity, rule if key == "enum" else [rule])
    if key == "uniqueItems":
        return not rule or kind is not list or len(set(map(_identity, value))) == len(value)
    if kind is Decimal:
        if value.is_nan():
            return False
        rule = Decimal(str(rule))
    elif kind is not int and kind is not float:
        return True
    if key in _BOUNDS:
        return bool(value == value and _BOUNDS[key](value, rule))
    digits = Decimal(str(value)) if kind is not int else None
    if digits is not None and not (digits.is_finite() and abs(digits.adjusted()) < 400):
        return False
    return Fraction(value if digits is None else digits) % Fraction(str(rule)) == 0


def _validator(checker: Checker) -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def keyword(key: str, validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
        if not _holds(key, rule, value):
            yield ValidationError(key)

    def typed(name: str, types: Any, value: Any) -> bool:
        return is_type(name, value)

    # This takes the place of jsonschema's own, which can fetch a remote schema.
    def reference(validator: Any, rule: str, value: Any, schema: Any) -> Iterator[Any]:
        def first_error(target: Any, item: Any) -> list[Any]:
            return list(islice(validator.descend(item, target), 1))

        found = checker.once(first_error, follow(checker.root, rule), value)
        if found:  # An error gathers its path as it is passed up, so it can be handed out only once.
            error, found[0] = found[0], ValidationError(rule)
            yield error

    own = {key: partial(keyword, key) for key in (*_BOUNDS, *_SIZES, *_BY_VALUE)}
    extended = validators.extend(  # type: ignore[no-untyped-call]
        Draft202012Validator,
        {**own, "$ref": reference},
        type_checker=Draft202012Validator.TYPE_CHECKER.redefine_many(
            {name: partial(typed, name) for name in (*_CLASSES, *NATIVE)}
        ),
    )
    return extended(checker.root)
