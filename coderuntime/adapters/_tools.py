"""A framework's tools as the capability `tools`."""

import inspect
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from typing import Any

from coderuntime import Capability, ConfigError, InvalidCall, Limits, Output
from coderuntime.adapters._results import Convert, delivered
from coderuntime.authoring.action import Options
from coderuntime.authoring.foreign import adopt
from coderuntime.authoring.names import python_name, suggest
from coderuntime.authoring.tools import Returned
from coderuntime.core.pictures import picture

Invoke = Callable[[dict[str, Any]], Any]
"""Calls one tool with its arguments by name. It may return an awaitable."""
OMITTED: Any = object()
"""The default of a parameter that is left out of the call unless the snippet gives it."""

_offered: ContextVar[Mapping[str, Invoke]] = ContextVar("coderuntime_tools")


@dataclass(frozen=True)
class Tool:
    """`parameters` is a JSON Schema for a tool that takes JSON, or a list for one that takes any value.

    `invoke` may close over one request's user and credentials. So it is no part of the capability,
    which sessions share: a call finds it through a context variable that lasts for that request's run.
    """

    name: str
    description: str
    parameters: Mapping[str, Any] | list[Parameter]
    invoke: Invoke = field(repr=False)
    options: Options = field(default_factory=Options)
    returns: Mapping[str, Any] | Returned | None = None
    convert: Convert | None = field(default=None, repr=False)

    def call(self, limits: Limits, args: dict[str, Any]) -> Any:
        return delivered(self.invoke(args), self.convert, limits)


def build(tools: Sequence[Tool], options: Mapping[str, Options]) -> Capability:
    capability = Capability("tools", "The application's tools.")
    for tool in tools:
        chosen: Options = {**tool.options, **options.get(tool.name, {})}
        if isinstance(tool.parameters, Mapping):
            listed: dict[str, Any] = {
                "name": tool.name,
                "description": tool.description,
                "parameters": _readable(tool.parameters),
            }
            listed |= {"output_schema": tool.returns} if tool.returns else {}
            capability.add_tools([listed], _dispatch, options={tool.name: chosen})
        else:
            chosen.setdefault("name", python_name(tool.name, "tool"))
            capability.action(_function(tool, tool.parameters), **chosen)
    return capability


def check_options(tools: Sequence[Tool], options: Mapping[str, Options]) -> None:
    names = [tool.name for tool in tools]
    for name in options.keys() - set(names):
        raise ConfigError(f"tool_options names {name!r}, which is not among the tools.{suggest(name, names)}")


@contextmanager
def offering(tools: Sequence[Tool], limits: Limits) -> Iterator[None]:
    token = _offered.set({tool.name: partial(tool.call, limits) for tool in tools})
    try:
        yield
    finally:
        _offered.reset(token)


def parameter(name: str, hint: Any, default: Any) -> Parameter:
    """Only plain types are checked at the gate. The rest is left to the tool, as in its framework."""
    if hint is float:
        hint = int | float  # So that an int stays one.
    elif not any(hint is plain for plain in (str, int, bool)):
        hint = Any
    if hint is not Any and default is not Parameter.empty:
        hint = hint | None if default is None or default is OMITTED or isinstance(default, hint) else Any
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=hint)


def function_tool(name: str, function: Callable[..., Any], options: Options | None = None) -> Tool:
    return Tool(
        name, function.__doc__ or "", read_parameters(function), lambda a: function(**a), options or {}
    )


def read_parameters(function: Callable[..., Any]) -> list[Parameter]:
    """Without `*args`: rules and the log know arguments by name."""
    found = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is Parameter.VAR_KEYWORD:
            found.append(each.replace(annotation=Any))
        elif each.kind is not Parameter.VAR_POSITIONAL:
            kind = max(each.kind, Parameter.POSITIONAL_OR_KEYWORD)
            found.append(parameter(each.name, each.annotation, each.default).replace(kind=kind))
    return found


def from_base64(text: object) -> Output | None:
    """The picture in base64 text, or in a data URL."""
    try:
        return picture(b64decode(text.rpartition(",")[2], validate=True)) if isinstance(text, str) else None
    except ValueError:
        return None


def _readable(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """One odd schema, such as a JavaScript pattern, must not take the other tools with it.

    The gate then checks the names alone. The framework still validates the values.
    """
    try:
        adopt(dict(schema))
    except ConfigError:
        names: dict[str, Any] = {name: {} for name in schema.get("properties") or ()}
        return {"properties": names, "required": [n for n in names if n in (schema.get("required") or ())]}
    return schema


def _function(tool: Tool, parameters: list[Parameter]) -> Callable[..., Any]:
    name, ordered, optional_seen, by_keyword = tool.name, [], False, False

    def function(**args: Any) -> Any:
        return _dispatch(name, args)

    for each in parameters:
        if each.kind is not Parameter.VAR_KEYWORD:
            required = each.default is Parameter.empty
            by_keyword |= each.kind is Parameter.KEYWORD_ONLY or (required and optional_seen)
            optional_seen |= not required
        ordered.append(each.replace(kind=max(each.kind, Parameter.KEYWORD_ONLY)) if by_keyword else each)
    function.__name__, function.__doc__ = name, tool.description
    vars(function)["__signature__"] = inspect.Signature(ordered)
    return function


def _dispatch(name: str, args: dict[str, Any]) -> Any:
    invoke = _offered.get({}).get(name)
    if invoke is None:
        raise InvalidCall(f"the tool {name} is not available in this step.")
    return invoke(args)
