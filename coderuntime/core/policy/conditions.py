"""A rule's conditions on arguments: JSON Schema, with a third answer for values that it would wave through.

`{"maximum": 100}` accepts "a million", None and NaN. Here those are *doubtful*.
"""

import math
from collections.abc import Iterator, Mapping
from datetime import time, timedelta
from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, SchemaError

from coderuntime.core.binding.checks import APPLIES_TO, WITH_PARTS, Checker
from coderuntime.core.binding.effort import Effort, Undecided
from coderuntime.core.binding.patterns import pattern_problem
from coderuntime.core.binding.scalars import CLASSES, NUMBERS
from coderuntime.core.binding.schemas import HOLDS_LIST, HOLDS_ONE, Schema, rewrite, seconds_in, type_names
from coderuntime.core.errors import ConfigError
from coderuntime.core.spelling import unknown
from coderuntime.core.wire.texts import iso_text

_NOTES = ("title", "description", "$comment")
_KEYWORDS = {*APPLIES_TO, *HOLDS_ONE, *HOLDS_LIST, *_NOTES, "type", "enum", "const"}
_KEYWORDS -= {"dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
_COMPARABLE = {kind for kinds in CLASSES.values() for kind in kinds}
_NAMES = {int: "number", str: "string", list: "array", dict: "object"}
# The one type that each keyword is meant for.
_MEANT_FOR = {keyword: _NAMES[kinds[0]] for keyword, kinds in APPLIES_TO.items()}
_NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
_FORMATS = Draft202012Validator.FORMAT_CHECKER
_LONGEST_FORMATTED = 2000


class Condition:
    """What one argument must satisfy."""

    def __init__(self, schema: object) -> None:
        if not isinstance(schema, Mapping):
            raise ConfigError("it must be a JSON Schema, such as { maximum = 100 } or { const = 'EUR' }")
        self.schema = _as_json(schema)
        try:
            Draft202012Validator.check_schema(self.schema, format_checker=FormatChecker(()))
        except SchemaError as error:
            raise ConfigError(f"{'.'.join(map(str, error.path))}: {error.message}") from None
        rewrite(self.schema, _check_keywords)
        self._checker = Checker(self.schema, {"type": _has_type, "format": _has_format})

    def holds(self, value: Any) -> bool | None:
        """None where the value is doubtful, as it is when deciding would cost too much."""
        try:
            value, effort = _plain(value), Effort()
            if self._doubtful(self.schema, value, effort):
                return None
            return self._checker.fits(self.schema, value, effort)
        except (Undecided, RecursionError):
            return None

    def kinds(self) -> dict[str, str]:
        """The keywords that apply to one type only, each with that type."""
        return {keyword: _MEANT_FOR[keyword] for keyword in self.schema if keyword in _MEANT_FOR}

    def _doubtful(self, schema: Any, value: Any, effort: Effort) -> bool:
        if isinstance(schema, bool):
            return False
        if value is None or any(
            key in _MEANT_FOR and not _has_type(_MEANT_FOR[key], value) for key in schema
        ):
            return True
        # An array of one element can pass for that element, in a handler as in `==`.
        if ("const" in schema or "enum" in schema) and type(value) not in _COMPARABLE:
            return True
        # Python's `$` also matches before a final newline, which JSON Schema's does not.
        if schema.get("pattern", "").endswith("$") and value.endswith("\n"):
            return True
        for key in ("anyOf", "oneOf"):
            branches = schema.get(key, ())
            sure = [each for each in branches if not self._doubtful(each, value, effort)]
            if len(sure) < len(branches) and not any(self._checker.fits(x, value, effort) for x in sure):
                return True
        return any(self._doubtful(*pair, effort) for pair in self._parts(schema, value, effort))

    def _parts(self, schema: dict[str, Any], value: Any, effort: Effort) -> Iterator[tuple[Any, Any]]:
        """Each inner schema, with the value that it is applied to. A missing field counts as None."""
        for key, rule in schema.items():
            if key in ("not", "if"):
                yield rule, value
            if key == "contains":
                yield from ((rule, each) for each in value)
            elif key == "properties":
                yield from ((inner, value.get(name)) for name, inner in rule.items())
            elif key in WITH_PARTS:
                yield from (found[1:] for found in self._checker.parts(key, schema, value, effort))


def _has_type(rule: Any, value: Any) -> bool:
    """A Decimal is a number here, and any whole number is an integer."""
    names = type_names({"type": rule})
    if type(value) not in NUMBERS:
        return any(type(value) in CLASSES[name] for name in names)
    whole = value == (value.to_integral() if type(value) is Decimal else value // 1)
    return "number" in names or ("integer" in names and whole)


def _has_format(name: str, text: str) -> bool:
    if len(text) > _LONGEST_FORMATTED:
        raise Undecided
    if text.endswith("\n") and name != "regex":  # Some checkers let that pass.
        raise Undecided
    try:
        return bool(_FORMATS.conforms(text, name))
    except Exception:  # Such as OverflowError, from the regex `a{99999999999}`.
        raise Undecided from None


def _check_keywords(schema: Schema) -> Schema:
    for key, value in schema.items():
        if key not in _KEYWORDS:
            raise ConfigError(unknown("schema keyword", key, _KEYWORDS))
        if key == "format" and value not in _FORMATS.checkers:
            raise ConfigError(unknown("format", value, _FORMATS.checkers))
        if _NEEDS.get(key, key) not in schema:
            raise ConfigError(f"the keyword {key} does nothing without {_NEEDS[key]}")
    for pattern in (schema.get("pattern", ""), *schema.get("patternProperties", ())):
        if problem := pattern_problem(pattern):
            raise ConfigError(f"the pattern {pattern!r} is not a regular expression: {problem}")
    return schema


def _as_json(value: Any) -> Any:
    """A private copy of a schema, which the log can hold."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_json(each) for each in value]
    if isinstance(value, (float, Decimal)) and math.isfinite(value):
        return float(value)
    if value is None or isinstance(value, (str, int)):
        return value
    raise ConfigError(f"{value!r} is not a JSON value. Use text, a finite number, a list or a table")


def _plain(value: Any) -> Any:
    """The value with dicts and lists as its only containers. What has no sure place in JSON becomes None."""
    if isinstance(value, timedelta):
        return seconds_in(value)
    if isinstance(value, time):
        return iso_text(value)
    if isinstance(value, complex):
        return None if value.imag else _plain(value.real)
    if isinstance(value, (float, Decimal)):
        return value if (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)) else None
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_plain(each) for each in value]
    return value
