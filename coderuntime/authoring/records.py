"""The fields of dataclasses, TypedDicts, named tuples, msgspec structs and pydantic models, in one form."""

import dataclasses
import sys
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple

ABSENT: Any = object()
"""No default that can be stated ahead of the call."""


class Field(NamedTuple):
    key: str
    hint: Any
    required: bool
    default: Any = ABSENT


class Record(NamedTuple):
    fields: list[Field]
    make: Callable[[dict[str, Any]], Any] | None
    open_ended: bool = False


def is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, getattr(sys.modules.get("pydantic"), "BaseModel", ()))


def record_of(kind: type, hints_of: Callable[[type], dict[str, Any]], returned: bool) -> Record | None:
    """What a caller passes to make a `kind`, or with `returned`, what a snippet gets for one."""
    cls: Any = kind
    if issubclass(kind, dict) and hasattr(kind, "__required_keys__"):
        return Record([_typed_key(cls, key, hint) for key, hint in hints_of(kind).items()], None)
    if dataclasses.is_dataclass(cls):
        hints = hints_of(kind)
        fields = [each for each in dataclasses.fields(cls) if each.init or returned]
        found = [_field(each.name, hints[each.name], each, dataclasses.MISSING) for each in fields]
        if not returned:
            found += [
                Field(key, hint.type, not hasattr(kind, key))
                for key, hint in hints.items()
                if isinstance(hint, dataclasses.InitVar)
            ]
    elif hasattr(kind, "__struct_fields__"):
        import msgspec

        hints = hints_of(kind)
        found = [_field(f.name, hints[f.name], f, msgspec.NODEFAULT) for f in msgspec.structs.fields(kind)]
    else:
        return None
    if returned:
        found = [Field(each.key, each.hint, True) for each in found]
    return Record(found, lambda values: kind(**values))


def _field(key: str, hint: Any, info: Any, missing: object) -> Field:
    if info.default is not missing:
        return Field(key, hint, False, info.default)
    return Field(key, hint, info.default_factory is missing, _constant(info.default_factory))


def _constant(factory: Any) -> Any:
    """Other factories, such as uuid4, give a new value each time, which a schema can't state."""
    return factory() if factory in (list, dict, set, tuple) else ABSENT


def _typed_key(cls: Any, key: str, hint: Any) -> Field:
    # With postponed annotations `__required_keys__` does not see the markers.
    required, inner = key in cls.__required_keys__, hint
    while (origin := typing.get_origin(inner)) is not None and typing.get_args(inner):
        if origin in (typing.Required, typing.NotRequired):
            required = origin is typing.Required
        if origin is not Annotated and getattr(origin, "_name", "") != "ReadOnly":
            break
        inner = typing.get_args(inner)[0]
    return Field(key, hint, required)


def model_field(key: str, hint: Any, info: Any) -> Field:
    """A field, or a parameter, that pydantic's `Field(...)` describes."""
    if info.is_required():
        return Field(key, Annotated[hint, info], True)
    default = info.default if info.default_factory is None else _constant(info.default_factory)
    return Field(key, Annotated[hint, info], False, default)


class _Output(NamedTuple):
    hint: Any


def dumped_as(extras: Iterable[Any]) -> Any:
    """The hint for what one of pydantic's serializers among these makes `model_dump` give, or None."""
    found = None
    for extra in extras:
        if isinstance(extra, _Output):
            found = extra.hint or found
        elif type(extra).__name__ == "FieldInfo":
            found = dumped_as(extra.metadata) or found
        elif type(extra).__name__ in ("PlainSerializer", "WrapSerializer"):
            found = _output_of(extra.func, extra).hint or found
    return found


def model_dumped_as(cls: Any) -> Any:
    """The same, for a serializer of the whole model."""
    every = cls.__pydantic_decorators__.model_serializers.values()
    return dumped_as(_output_of(each.func, each.info) for each in every)


def _serializers_of(cls: Any, name: str) -> list[_Output]:
    every = cls.__pydantic_decorators__.field_serializers.values()
    return [_output_of(each.func, each.info) for each in every if {name, "*"} & set(each.info.fields)]


def _output_of(function: Any, info: Any) -> _Output:
    if info.when_used.startswith("json"):
        return _Output(None)
    hint = info.return_type
    if hint is sys.modules["pydantic_core"].PydanticUndefined:
        try:
            hint = (
                function if isinstance(function, type) else typing.get_type_hints(function).get("return", Any)
            )
        except (NameError, TypeError):
            hint = Any
    return _Output(hint)


def model_record(cls: Any, returned: bool) -> Record:
    fields = []
    for name, info in cls.model_fields.items():
        if returned:
            key = (cls.model_config.get("serialize_by_alias") and info.serialization_alias) or name
            hint: Any = Annotated[info.annotation, info, *_serializers_of(cls, name)]
            fields += [] if info.exclude else [Field(key, hint, not getattr(info, "exclude_if", None))]
        else:
            alias = getattr(info.validation_alias, "choices", [info.validation_alias])[0]
            fields.append(model_field(alias if isinstance(alias, str) else name, info.annotation, info))
    if returned:
        fields += [Field(name, info.return_type, True) for name, info in cls.model_computed_fields.items()]
    return Record(fields, cls.model_validate, cls.model_config.get("extra") == "allow")
