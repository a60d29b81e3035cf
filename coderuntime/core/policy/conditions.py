"""A rule's conditions on arguments: JSON Schema, with a third answer for values that it would wave through.

`{"maximum": 100}` accepts "a million", None and NaN. Here those are *doubtful*.
"""

import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, validators

from coderuntime.core.errors import ConfigError
from coderuntime.core.spelling import unknown

_APPLIES_TO = {
    keyword: kind
    for kind, keywords in {
        "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
        "string": "minLength maxLength pattern format",
        "array": "items prefixItems contains minContains maxContains minItems maxItems uniqueItems",
        "object": "properties patternProperties additionalProperties propertyNames required "
        "dependentRequired minProperties maxProperties",
    }.items()
    for keyword in keywords.split()
}
_ONE_SCHEMA = ("not", "if", "then", "else", "items", "contains", "additionalProperties", "propertyNames")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_TABLES = ("properties", "patternProperties")
_KEYWORDS = {*_APPLIES_TO, *_ONE_SCHEMA, *_SCHEMA_LISTS, "type", "enum", "const"}
_KEYWORDS |= {"title", "description", "$comment"}
_NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
_FORMATS = Draft202012Validator.FORMAT_CHECKER
_TYPES = Draft202012Validator.TYPE_CHECKER.redefine(
    "integer",
    lambda _, value: type(value) is int or (type(value) is Decimal and value == value.to_integral()),
)
_Validator = validators.extend(Draft202012Validator, type_checker=_TYPES)  # type: ignore[no-untyped-call]


class Condition:
    """What one argument must satisfy."""

    def __init__(self, schema: object) -> None:
        if not isinstance(schema, Mapping):
            raise ConfigError("it must be a JSON Schema, such as { maximum = 100 } or { const = 'EUR' }")
        self.schema = _as_json(schema)
        try:
            Draft202012Validator.check_schema(self.schema)
        except SchemaError as error:
            raise ConfigError(f"{'.'.join(map(str, error.path))}: {error.message}") from None
        _check_keywords(self.schema)
        self._exact = _exact(self.schema)
        self._validator = _Validator(self._exact, format_checker=_FORMATS)

    def holds(self, value: Any) -> bool | None:
        """None where the value is doubtful."""
        value = _exact(value)
        return None if self._doubtful(self._exact, value) else bool(self._validator.is_valid(value))

    def kinds(self) -> dict[str, str]:
        """The keywords that apply to one type only, each with that type."""
        return {keyword: _APPLIES_TO[keyword] for keyword in self.schema if keyword in _APPLIES_TO}

    def _doubtful(self, schema: Any, value: Any) -> bool:
        if isinstance(schema, bool):
            return False
        if value is None:
            return True
        if any(key in _APPLIES_TO and not _TYPES.is_type(value, _APPLIES_TO[key]) for key in schema):
            return True
        # Python's `$` also matches before a final newline, which JSON Schema's does not.
        if schema.get("pattern", "").endswith("$") and value.endswith("\n"):
            return True
        for key in ("anyOf", "oneOf"):
            branches = schema.get(key, ())
            sure = [each for each in branches if not self._doubtful(each, value)]
            if len(sure) < len(branches) and not any(self._valid(each, value) for each in sure):
                return True
        return any(self._doubtful(*pair) for pair in self._parts(schema, value))

    def _parts(self, schema: dict[str, Any], value: Any) -> Iterator[tuple[Any, Any]]:
        """Each inner schema, with the value that it is applied to."""
        yield from ((each, value) for each in schema.get("allOf", ()))
        yield schema.get("not", True), value
        if "if" in schema:
            yield schema["if"], value
            yield schema.get("then" if self._valid(schema["if"], value) else "else", True), value
        if isinstance(value, list):
            prefix = schema.get("prefixItems", ())
            yield from zip(prefix, value, strict=False)
            yield from ((schema.get("items", True), each) for each in value[len(prefix) :])
            yield from ((schema.get("contains", True), each) for each in value)
        elif isinstance(value, dict):
            named, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
            yield from ((inner, value.get(name)) for name, inner in named.items())
            for name, each in value.items():
                yield schema.get("propertyNames", True), name
                matched = [inner for pattern, inner in patterns.items() if re.search(pattern, name)]
                if not matched and name not in named:
                    matched = [schema.get("additionalProperties", True)]
                yield from ((inner, each) for inner in matched)

    def _valid(self, schema: Any, value: Any) -> bool:
        return bool(self._validator.evolve(schema=schema).is_valid(value))


def _check_keywords(schema: Any) -> None:
    if isinstance(schema, bool):
        return
    for key, value in schema.items():
        if key not in _KEYWORDS:
            raise ConfigError(unknown("schema keyword", key, _KEYWORDS))
        if key == "format" and value not in _FORMATS.checkers:
            raise ConfigError(unknown("format", value, _FORMATS.checkers))
        if _NEEDS.get(key, key) not in schema:
            raise ConfigError(f"the keyword {key} does nothing without {_NEEDS[key]}")
        if key in _ONE_SCHEMA:
            _check_keywords(value)
        elif key in _SCHEMA_LISTS or key in _SCHEMA_TABLES:
            for each in value.values() if key in _SCHEMA_TABLES else value:
                _check_keywords(each)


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


def _exact(value: Any) -> Any:
    """Numbers as they were written, so that Decimal("0.1") meets a maximum of 0.1. NaN becomes None."""
    if isinstance(value, (float, Decimal)):
        number = Decimal(str(value))
        return number if number.is_finite() else None
    if isinstance(value, Mapping):
        return {key: _exact(each) for key, each in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_exact(each) for each in value]
    return value
