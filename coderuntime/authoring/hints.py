"""From a type hint to its schema, and to the function that builds the handler's value from plain data."""

import collections.abc as abc
import sys
import types
import typing
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from fractions import Fraction
from pathlib import PurePath
from typing import Annotated, Any, Literal, NamedTuple

from coderuntime.authoring.constraints import constrained
from coderuntime.authoring.converters import FROM_PLAIN
from coderuntime.authoring.names import blaming
from coderuntime.authoring.plain import plain
from coderuntime.authoring.records import (
    ABSENT,
    Field,
    Record,
    dumped_as,
    is_model,
    model_dumped_as,
    model_record,
    record_of,
)
from coderuntime.authoring.scope import Scope
from coderuntime.authoring.standard import SPAN, TIME, keep_apart
from coderuntime.authoring.stubs import ARRIVES
from coderuntime.core.binding.checks import Checker
from coderuntime.core.binding.coercion import Coercer
from coderuntime.core.binding.effort import Effort
from coderuntime.core.binding.schemas import Schema
from coderuntime.core.errors import ConfigError
from coderuntime.core.wire.bounds import spread
from coderuntime.core.wire.conversions import conversion_of, registered

Build = Callable[[Any], Any]

_SCALARS: dict[Any, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    bytes: "bytes",
    date: "date",
    datetime: "datetime",
    Decimal: "Decimal",
    time: "time",
    timedelta: "timedelta",
    complex: "complex",
    Fraction: "Fraction",
}
_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_SETS = {set: set, frozenset: frozenset, abc.Set: frozenset, abc.MutableSet: set}
_STREAMS: dict[type, Build] = {
    abc.Iterator: iter,
    abc.Generator: lambda items: (x for x in items),
    deque: deque,
}
# A result keeps its container, so an abstract hint can promise no more than itself.
_ARRIVES: dict[type, str] = {
    tuple: "tuple[{}, ...]",
    set: "set[{}]",
    frozenset: "frozenset[{}]",
    abc.MutableSet: "set[{}]",
    abc.Set: "Collection[{}]",
    abc.Collection: "Collection[{}]",
    abc.Sequence: "Sequence[{}]",
    abc.Iterable: "Iterable[{}]",
}
_FORMATTED = {"date": date, "date-time": datetime}  # pydantic's `PastDate` and its kin hold the real thing.
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"


class _CannotCross(ConfigError):
    """No caller could pass a value of this class."""


class Shape(NamedTuple):
    schema: Schema
    build: Build | None = None


class Shapes:
    """Reads the hints of one function's parameters, or with `returned`, of its result.

    With `lenient`, for code that the author can't change, a hint that can't be read means any value.
    """

    def __init__(self, scope: Scope, *, returned: bool = False, lenient: bool = False) -> None:
        self.root: Schema = {}
        self.defaults: list[tuple[str, Schema]] = []
        self._checker = Checker(self.root)
        self._scope, self._returned, self._lenient = scope, returned, lenient
        self._open: dict[Any, str] = {}
        self._builds: dict[str, Build | None] = {}
        self._in_model = False

    def field(self, field: Field, role: str) -> Shape:
        """The shape of a parameter or a record's field, with its default."""
        with blaming(f"{role} {field.key!r}"):
            schema, build = self.of(field.hint)
        if field.default is None and schema and {"type": "null"} not in schema.get("anyOf", [schema]):
            schema, build = self._union([Shape(schema, build), Shape({"type": "null"})])
        if field.default is not ABSENT and (default := plain(field.default)) is not ABSENT:
            schema = {**schema, "default": default}
            self.defaults.append((field.key, schema))
        return Shape(schema, build)

    def settle_defaults(self) -> None:
        """Coerce and check the defaults, which must wait until every definition is known."""
        for key, schema in self.defaults:
            schema["default"] = Coercer(self._checker).coerce(schema, schema["default"], Effort())
            if not self._checker.fits(schema, schema["default"], Effort()):
                if not self._lenient:
                    raise ConfigError(f"the default of {key!r} does not fit its type hint.")
                del schema["default"]

    def of(self, hint: Any) -> Shape:
        try:
            return self._of(self._scope.resolve(hint))
        except ConfigError:
            if self._lenient:
                return Shape({})
            raise

    def _of(self, hint: Any) -> Shape:
        origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
        if hint is Any or hint is object or isinstance(hint, typing.TypeVar):
            return Shape({})
        if self._returned and hint is Fraction and self._in_model:
            return self.of(type(sys.modules["pydantic"].TypeAdapter(hint).dump_python(Fraction())))
        if hint is None or hint is typing.NoReturn or hint is typing.Never:
            return Shape({"type": "null"})
        if origin is Annotated:
            if self._in_model and (dumped := dumped_as(parts[1:])):
                return self._leniently(dumped)
            schema, build = self.of(parts[0])
            return Shape(constrained(schema, parts[1:]), build)
        if getattr(origin, "_name", None) in ("Required", "NotRequired", "ReadOnly", "Final"):
            return self.of(parts[0])
        if origin is Literal:
            return _choice(parts, self._returned)
        if origin is typing.Union or origin is types.UnionType:
            return self._union(self._branches(parts))
        if hasattr(hint, "__supertype__"):
            return self.of(hint.__supertype__)
        if type(origin).__name__ == "TypeAliasType":
            return self._defined(origin, lambda: self.of(origin.__value__))
        if not isinstance(origin, type):
            raise ConfigError(f"{hint!r} is not a type.")
        if (own := registered(origin)) and (self._returned or origin in FROM_PLAIN):
            return self._defined(origin, lambda: self._registered(origin, own.arrives))
        if not self._returned and (shape := self._passed(origin, parts)):
            return shape
        if origin in _SCALARS:
            return Shape({"type": _SCALARS[origin]})
        return self._container(origin, parts, hint) or self._class(origin, parts)

    def _registered(self, kind: type, hint: Any) -> Shape:
        with blaming(f"the converter of {kind.__name__}"):
            schema, build = self.of(hint)
        make = FROM_PLAIN.get(kind, _same)
        return Shape(schema, lambda value: make((build or _same)(value)))

    def _passed(self, kind: type, parts: tuple[Any, ...]) -> Shape | None:
        """The hints that are read differently for a parameter than for a result."""
        if kind is time:
            return Shape({**TIME}, lambda given: given if type(given) is time else time.fromisoformat(given))
        if kind is timedelta:
            return Shape(
                {**SPAN}, lambda given: given if type(given) is timedelta else timedelta(seconds=given)
            )
        is_address = kind.__module__ == "ipaddress"
        if self._lenient and (kind in (complex, Fraction, *_STREAMS) or is_address):
            # The release read these as any value, and its stored sessions need the signatures that they had.
            raise _CannotCross(kind.__name__)
        if kind in _STREAMS:
            schema, build = self.of(list[parts[0]] if parts else list)  # type: ignore[valid-type]
            return Shape(schema, lambda items: _STREAMS[kind]((build or _same)(items)))
        return Shape({"type": "string"}, kind) if is_address else None

    def _leniently(self, hint: Any) -> Shape:
        try:
            return self.of(hint)
        except ConfigError:
            return Shape({})

    def _container(self, origin: type, parts: tuple[Any, ...], hint: Any) -> Shape | None:
        if origin is tuple and (parts[-1:] not in ((), (...,)) or hint == tuple[()]):
            if self._returned and not parts:
                return Shape({"type": "array", ARRIVES: "tuple[()]"})
            return self._tuple([self.of(part) for part in parts], tuple)
        if origin in _LISTS or origin in _SETS or origin is tuple:
            inner, each = self.of(parts[0]) if parts else Shape({})
            schema: Schema = {"type": "array", "items": inner} if inner else {"type": "array"}
            if origin in _SETS and not self._returned:
                schema["uniqueItems"] = True
            if origin in _ARRIVES and self._returned:
                schema[ARRIVES] = _ARRIVES[origin] if inner else _ARRIVES[origin].partition("[")[0]
            make: Any = tuple if origin is tuple else _SETS.get(origin, list)
            if origin in _SETS:
                return Shape(schema, lambda items: make(spread([*map(each or _same, items)], sys.getsizeof)))
            if each is None:
                return Shape(schema, None if make is list else make)
            return Shape(schema, lambda items: make(map(each, items)))
        if origin in (dict, abc.Mapping, abc.MutableMapping) or (
            self._returned and origin.__module__ == "collections" and issubclass(origin, dict)
        ):
            keys, values = (self.of(part) for part in (*parts, Any, Any)[:2])
            schema = {"type": "object"}
            schema |= {"propertyNames": keys.schema} if keys.schema else {}
            schema |= {"additionalProperties": values.schema} if values.schema else {}
            if keys.schema.get("type") in ("array", "object") and not self._returned:
                raise ConfigError("a dict's keys must be scalars, such as str or int.")
            if keys.build is None and values.build is None:
                return Shape(schema)
            key, value = keys.build or _same, values.build or _same
            return Shape(schema, lambda pairs: {key(k): value(v) for k, v in pairs.items()})
        return None

    def _class(self, kind: type, parts: tuple[Any, ...]) -> Shape:
        package = kind.__module__.partition(".")[0]
        if package in ("numpy", "pandas") and kind.__name__ in ("DataFrame", "Series", "ndarray"):
            return Shape({"type": kind.__name__})
        if issubclass(kind, Enum):
            return (
                self.of(int)
                if self._returned and issubclass(kind, Flag)
                else _choice(tuple(kind), self._returned)
            )
        if issubclass(kind, PurePath):
            return Shape({"type": "string"}, kind)
        if kind is getattr(sys.modules.get("uuid"), "UUID", None):
            return Shape({"type": "string", "format": "uuid", "pattern": _UUID}, kind)
        if kind is bytearray:
            return Shape({"type": "bytes"}, kind)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return self._named_tuple(kind)
        if is_model(kind):
            return self._model(kind)
        if (record := record_of(kind, self._scope.hints_of, self._returned)) is not None:
            return self._defined(kind, lambda: self._record(record))
        if self._returned and (shape := self._converted(kind, parts)):
            return shape
        # HttpUrl and its kin.
        if hasattr(kind, "__get_pydantic_core_schema__") and "pydantic" in sys.modules:
            adapter = sys.modules["pydantic"].TypeAdapter(kind)
            schema = adapter.json_schema(mode="serialization" if self._returned else "validation")
            if self._returned and package == "pydantic" and schema.get("format") in _FORMATTED:
                return self.of(_FORMATTED[schema["format"]])
            if "$defs" not in schema:
                return Shape(schema, adapter.validate_python)
        # A datetime is a date too, so `date` comes last.
        for base, name in sorted(_SCALARS.items(), key=lambda pair: pair[0] is date):
            if issubclass(kind, base) and (self._returned or base in (str, int, float)):
                return Shape({"type": name}, kind)
        raise _CannotCross(
            f"{kind.__name__} can't cross the sandbox. Use str, int, float, bool, bytes, a date or time, "
            "Decimal, a list, tuple, set or dict, a Literal, Enum, dataclass, TypedDict or pydantic model, "
            f"or give it {'to_plain' if self._returned else 'from_plain'} with register_converter."
        )

    def _converted(self, kind: Any, parts: tuple[Any, ...]) -> Shape | None:
        """What a result of this class becomes on its way."""
        found = None if issubclass(kind, (*_SCALARS, tuple)) else conversion_of(kind)
        if found is None or found.arrives is None:
            return None
        if found.arrives is typing.NoReturn:
            return Shape({"type": "Never"})
        if found.arrives is list and parts and kind.__module__ in ("collections", "collections.abc"):
            return self.of(list[tuple[parts] if kind is abc.ItemsView else parts[0]])  # type: ignore[misc,valid-type]
        return self.of(found.arrives)

    def _named_tuple(self, cls: Any) -> Shape:
        hints = self._scope.hints_of(cls)
        shape = self._tuple([self.of(hints.get(key, Any)) for key in cls._fields], cls._make)
        if self._returned:
            shape.schema[ARRIVES] = f"{cls.__name__}({', '.join(key + ': {}' for key in cls._fields)})"
        return shape

    def _model(self, cls: Any) -> Shape:
        before, self._in_model = self._in_model, self._returned
        try:
            if self._returned and (dumped := model_dumped_as(cls)):
                return self._defined(cls, lambda: self._leniently(dumped))
            if not cls.__pydantic_root_model__:
                return self._defined(cls, lambda: self._record(model_record(cls, self._returned)))
            info = cls.model_fields["root"]
            schema, build = self._defined(cls, lambda: self.of(Annotated[info.annotation, info]))
            return Shape(schema, lambda value: cls.model_validate((build or _same)(value)))
        finally:
            self._in_model = before

    def _defined(self, source: Any, read: Callable[[], Shape]) -> Shape:
        """A named type. It is written in place, unless it contains itself and so needs a `$ref`."""
        if source in self._open:
            name = self._open[source]
            self._builds.setdefault(name, None)
            return Shape({"$ref": f"#/$defs/{name}"}, lambda value: (self._builds[name] or _same)(value))
        name = "".join(filter(str.isalnum, source.__name__))
        while name in self._builds or name in self._open.values():
            name += "_"
        self._open[source] = name
        try:
            shape = read()
        except ConfigError:
            del self._open[source]
            if name in self._builds:
                self.root.setdefault("$defs", {})[name] = {}
            raise
        if name not in self._builds:
            del self._open[source]
            return shape
        self.root.setdefault("$defs", {})[name], self._builds[name] = shape
        return Shape({"$ref": f"#/$defs/{name}"}, shape.build)

    def _record(self, record: Record) -> Shape:
        shapes = {field.key: self.field(field, "field") for field in record.fields}
        schema = {
            "type": "object",
            "properties": {key: shape.schema for key, shape in shapes.items()},
            "required": [field.key for field in record.fields if field.required],
            "additionalProperties": record.open_ended,
        }
        builds = {key: shape.build for key, shape in shapes.items() if shape.build}
        if not (builds or record.make):
            return Shape(schema)
        make = record.make or _same
        return Shape(schema, lambda given: make({k: builds.get(k, _same)(v) for k, v in given.items()}))

    def _tuple(self, shapes: list[Shape], make: Build) -> Shape:
        schema: Schema = {"type": "array", "minItems": len(shapes), "maxItems": len(shapes)}
        schema |= {"prefixItems": [shape.schema for shape in shapes]} if shapes else {}
        builds = [shape.build or _same for shape in shapes]
        return Shape(
            schema, lambda items: make(build(item) for build, item in zip(builds, items, strict=True))
        )

    def _branches(self, parts: tuple[Any, ...]) -> list[Shape]:
        """An SDK's `str | NotGiven` is a str to whoever can pass only data."""
        shapes = []
        for part in parts:
            try:
                shapes.append(self._of(self._scope.resolve(part)))
            except _CannotCross:
                if not self._lenient:
                    raise
        return shapes if any(shape.schema != {"type": "null"} for shape in shapes) else [Shape({})]

    def _union(self, shapes: list[Shape]) -> Shape:
        if Shape({}) in shapes:
            return Shape({})
        if len(shapes) == 1:
            return shapes[0]
        schema = {"anyOf": [shape.schema for shape in shapes]}
        if not any(shape.build for shape in shapes):
            return Shape(schema)
        keep_apart(schema["anyOf"])

        def build(value: Any) -> Any:
            chosen = next(shape for shape in shapes if self._checker.fits(shape.schema, value, Effort()))
            return (chosen.build or _same)(value)

        return Shape(schema, build)


def _choice(members: tuple[Any, ...], returned: bool) -> Shape:
    values = [each.value if isinstance(each, Enum) else each for each in members]
    if returned:  # A member that is itself text crosses as that text, whatever its value is.
        values = [
            str.__str__(each) if isinstance(each, str) else x for each, x in zip(members, values, strict=True)
        ]
    if not values or not all(type(value) in (str, int, float, bool, type(None)) for value in values):
        raise ConfigError("the values of a Literal or Enum must be str, int, float, bool or None.")
    names = list(dict.fromkeys(_SCALARS[type(value)] for value in values))
    schema = {"type": names[0] if len(names) == 1 else names, "enum": values}
    if not any(isinstance(each, Enum) for each in members):
        return Shape(schema)
    return Shape(schema, lambda value: members[values.index(value)])


def _same(value: Any) -> Any:
    return value
