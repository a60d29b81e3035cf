"""A typed function as an action."""

import inspect
import sys
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from coderuntime.authoring.action import Options, checked_options, make_action
from coderuntime.authoring.async_generators import as_list_hint, collecting
from coderuntime.authoring.callbacks import Prepare, awaiting, callbacks, is_async, parameters_of
from coderuntime.authoring.context import Context
from coderuntime.authoring.docstrings import split_docstring
from coderuntime.authoring.hints import Build, Shape, Shapes
from coderuntime.authoring.names import blaming
from coderuntime.authoring.records import ABSENT, Field, model_field
from coderuntime.authoring.scope import Scope
from coderuntime.authoring.stubs import ARRIVES
from coderuntime.core.binding.action import Action, Bound
from coderuntime.core.binding.arguments import Arguments, Mismatch
from coderuntime.core.binding.coercion import own_copy
from coderuntime.core.binding.schemas import Schema
from coderuntime.core.errors import ConfigError

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def function_action(name: str, function: Callable[..., Any], options: Options, *, lenient: bool) -> Action:
    """`lenient` is for an SDK's methods, whose hints and `*args` the author can't change."""
    signature, parameters, contexts = parameters_of(function)
    scope = Scope(function)
    _refuse_unfit(scope.function, function, parameters, lenient)
    description, notes = split_docstring(scope.function.__doc__ or inspect.getdoc(function))
    shapes = Shapes(scope, lenient=lenient)
    fields = [_field(each) for each in parameters if each.kind not in _VARIADIC]
    rest = next((each for each in parameters if each.kind is Parameter.VAR_KEYWORD), None)
    read = {field.key: shapes.field(field, "parameter") for field in fields}
    extra = shapes.field(_field(rest), "parameter") if rest else Shape({})
    for key in notes.keys() & read.keys():
        read[key].schema.setdefault("description", notes[key])
    schema = shapes.root
    schema |= {
        "type": "object",
        "properties": {key: shape.schema for key, shape in read.items()},
        "required": [field.key for field in fields if field.required],
        "additionalProperties": (extra.schema or True) if rest else False,
    }
    shapes.settle_defaults()
    settings = checked_options(options, read, rest is not None)
    builds = {key: shape.build for key, shape in read.items()}
    prepare = _preparing(builds, extra.build, settings["sensitive_args"])
    reserved = {*contexts, *(["self"] if inspect.ismethod(function) else [])} if rest else set()

    def vet(args: dict[str, Any]) -> None:
        for key in reserved & args.keys():
            raise Mismatch(f"there is no argument {key!r}")
        prepare(args)

    invoke = _invoking(function, signature, contexts, prepare)
    yields_async = inspect.isasyncgenfunction(scope.function)
    return make_action(
        name=name,
        description=description,
        arguments=Arguments(
            schema,
            {key: key for key in read},
            positional=sum(each.kind <= Parameter.POSITIONAL_OR_KEYWORD for each in parameters),
            open_ended=rest is not None,
            sensitive=settings["sensitive_args"],
            vet=vet if reserved or extra.build or any(builds.values()) else None,
        ),
        returns=_returns(signature, scope, lenient),
        invoke=collecting(invoke, settings["max_items"]) if yields_async else awaiting(invoke, function),
        is_async=yields_async or is_async(function),
        **callbacks(options, schema["properties"], prepare, yields_async or bool(contexts)),
        **settings,
    )


def _refuse_unfit(source: Any, function: Any, parameters: list[Parameter], lenient: bool) -> None:
    yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if yields and not (lenient or "return" in source.__annotations__):
        raise ConfigError("it is a generator. Return a list, or say what it yields, as in -> Iterator[str].")
    for each in parameters:
        if each.kind is Parameter.VAR_POSITIONAL and not lenient:
            raise ConfigError(f"rules and the log know arguments by name, so make *{each.name} a list.")
        if each.name == "ctx" and each.annotation is Parameter.empty and not lenient:
            raise ConfigError("annotate ctx as Context, or the snippet would be the one to supply it.")
    if parameters and parameters[0].name == "self" and source is function:
        raise ConfigError("it is not bound to an object. Register it in __init__: self.action(self.method).")


def _field(parameter: Parameter) -> Field:
    hint = Any if parameter.annotation is Parameter.empty else parameter.annotation
    field_info: Any = getattr(sys.modules.get("pydantic.fields"), "FieldInfo", ())
    if isinstance(parameter.default, field_info):
        if parameter.default.default_factory not in (None, list, dict, set, tuple):
            raise ConfigError(
                f"parameter {parameter.name!r}: give it a plain default, not a default_factory."
            )
        return model_field(parameter.name, hint, parameter.default)
    required = parameter.default is Parameter.empty
    return Field(parameter.name, hint, required, ABSENT if required else parameter.default)


def _returns(signature: inspect.Signature, scope: Scope, lenient: bool) -> Schema | None:
    if signature.return_annotation is signature.empty:
        return None
    shapes = Shapes(scope, returned=True, lenient=lenient)
    with blaming("its return type"):
        hint = signature.return_annotation
        if inspect.isasyncgenfunction(scope.function):
            hint = as_list_hint(scope, hint)
        schema = {**shapes.of(hint).schema, **shapes.root}
    if inspect.isgeneratorfunction(scope.function):  # Whatever its hint allows, this one gives a list.
        schema.pop(ARRIVES, None)
    return schema


def _preparing(builds: dict[str, Build | None], rest: Build | None, sensitive: frozenset[str]) -> Prepare:
    def prepare(args: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for key, value in args.items():
            build = builds.get(key, rest)
            try:
                values[key] = own_copy(value) if build is None else build(own_copy(value))
            except Exception as error:
                reason = "" if key in sensitive else _reason(error)
                raise Mismatch(f"argument {key!r} was refused by its type{reason}") from None
        return values

    return prepare


def _reason(error: Exception) -> str:
    """Validators raise ValueError with words for the caller. Any other error's text may hold secrets."""
    if not isinstance(error, ValueError):
        return f" ({type(error).__name__})"
    if type(error).__module__.startswith("pydantic"):
        first = error.errors()[0]  # type: ignore[attr-defined]
        return ": " + ": ".join([*map(str, first["loc"]), first["msg"]])[:300]
    return f": {str(error)[:300]}"


def _invoking(
    function: Callable[..., Any], signature: inspect.Signature, contexts: list[str], prepare: Prepare
) -> Bound:
    by_place = [each for each in signature.parameters.values() if each.kind is Parameter.POSITIONAL_ONLY]

    def invoke(args: Mapping[str, Any], ctx: Context) -> Any:
        values: Any = prepare(args)
        for name in contexts:
            values[name] = ctx
        if by_place:
            return function(*[values.pop(each.name, each.default) for each in by_place], **values)
        return function(**values)

    return invoke
