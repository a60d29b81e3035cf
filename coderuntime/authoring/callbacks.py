"""Calling the author's functions, each with the arguments that it asks for and the Context if it wants it."""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from pathlib import PurePath
from typing import Any

from coderuntime.authoring.action import Options
from coderuntime.authoring.context import Context
from coderuntime.authoring.names import blaming, refuse_unknown, suggest
from coderuntime.authoring.scope import Scope, underlying
from coderuntime.authoring.standard import walk
from coderuntime.core.binding.action import Bound
from coderuntime.core.binding.coercion import IMMUTABLE
from coderuntime.core.binding.context import Resource
from coderuntime.core.binding.schemas import Schema, as_list
from coderuntime.core.errors import ConfigError, InvalidCall

Prepare = Callable[[Mapping[str, Any]], Mapping[str, Any]]


def parameters_of(function: Any) -> tuple[inspect.Signature, list[Parameter], list[str]]:
    """The signature, the ordinary parameters, and the names of those annotated `Context`."""
    if not callable(function):
        raise ConfigError(f"expected a function, got {type(function).__name__}.")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise ConfigError("its signature can't be read. Wrap it in a function of your own.") from None
    scope, every = Scope(function), signature.parameters.values()
    contexts = [each.name for each in every if _is_context(each.annotation, scope)]
    return signature, [each for each in every if each.name not in contexts], contexts


def _is_context(hint: Any, scope: Scope) -> bool:
    if isinstance(hint, str):
        try:
            hint = scope.resolve(hint)
        except ConfigError:
            return False  # Reported with the parameter's name when its shape is read.
    return hint is Context or (typing.get_origin(hint) is not None and Context in typing.get_args(hint))


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(underlying(function))


def awaiting(invoke: Bound, function: Any) -> Bound:
    """A plain decorator round an async function may or may not hand its coroutine on."""
    if inspect.iscoroutinefunction(function) or not is_async(function):
        return invoke

    async def awaited(args: Mapping[str, Any], ctx: Context) -> Any:
        result = invoke(args, ctx)
        return await result if inspect.isawaitable(result) else result

    return awaited


def callbacks(
    options: Options, fields: Mapping[str, Schema], prepare: Prepare, handler_needs_context: bool
) -> dict[str, Any]:
    """The `resolve`, `preview` and `needs_context` of an Action."""
    resource, preview = options.get("resource"), options.get("preview")
    found: dict[str, Any] = {"resolve": None, "preview": None, "needs_context": handler_needs_context}
    if isinstance(resource, str):
        refuse_unknown([resource], fields, "resource names no argument {}")
        if any(node.get("type") == "object" for node in walk(fields[resource])):
            raise ConfigError(
                f"argument {resource!r} is a record. Give resource a function that returns its name."
            )
        found["resolve"] = lambda args, ctx: _named_by(resource, args.get(resource))
    elif resource is not None:
        resolver, contextual = _picking("resource", resource, fields, prepare)
        found["resolve"] = lambda args, ctx: _resources(resolver(args, ctx))
        found["needs_context"] |= contextual
    if preview is not None:
        found["preview"], contextual = _picking("preview", preview, fields, prepare)
        found["needs_context"] |= contextual
    return found


def _picking(option: str, function: Any, known: Collection[str], prepare: Prepare) -> tuple[Bound, bool]:
    with blaming(option):
        _, wanted, contexts = parameters_of(function)
    if is_async(function):
        raise ConfigError(f"{option} must be a plain function, not an async one.")
    takes_all = any(each.kind is Parameter.VAR_KEYWORD for each in wanted)
    names = []
    for each in wanted:
        if each.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
            raise ConfigError(
                f"the {option} function gets arguments by name, so it can't take {each.name!r}."
            )
        if each.name in known:
            names.append((each.name, each.default is Parameter.empty))
        elif each.default is Parameter.empty and each.kind is not Parameter.VAR_KEYWORD:
            raise ConfigError(
                f"the {option} function takes {each.name!r}, which is no argument of the action and is not "
                f"annotated Context.{suggest(each.name, known)}"
            )

    def call(args: Mapping[str, Any], ctx: Context) -> Any:
        values = prepare(args)
        chosen = dict(values) if takes_all else {}
        for name, needed in names:
            if needed or name in values:
                chosen[name] = values.get(name)
        for name in contexts:
            chosen[name] = ctx
        return function(**chosen)

    return call, bool(contexts)


def _named_by(argument: str, value: Any) -> tuple[Resource, ...]:
    if type(value) is str:
        return (Resource(value),)
    if value is None:
        return ()
    values = as_list(value) if isinstance(value, (list, tuple, set, frozenset)) else [value]
    for each in values:
        printable = type(each) in IMMUTABLE - {bytes, type(None)}
        if not printable or (type(each) is int and each.bit_length() > 10_000):
            raise InvalidCall(
                f"argument {argument!r} names what the call acts on, so it must be text or a number."
            )
    return tuple(Resource(str(each)) for each in values)


def _resources(found: Any) -> tuple[Resource, ...]:
    if type(found) is Resource:
        return (found,)
    if isinstance(found, (str, PurePath)):
        return (Resource(str.__str__(found) if isinstance(found, str) else str(found)),)
    if not isinstance(found, (list, tuple, set, frozenset, typing.Iterator)):
        raise TypeError(
            f"a resource function must return str, Resource or a list, not {type(found).__name__}"
        )
    return tuple(resource for each in as_list(found) for resource in _resources(each))
