"""An existing tool list, in OpenAI Chat, Responses, Anthropic or MCP shape, as actions."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from coderuntime.authoring.action import Options, checked_options, make_action
from coderuntime.authoring.callbacks import awaiting, callbacks, is_async, parameters_of
from coderuntime.authoring.context import Context
from coderuntime.authoring.foreign import adopt
from coderuntime.authoring.hints import Shapes
from coderuntime.authoring.names import python_name
from coderuntime.authoring.scope import Scope
from coderuntime.authoring.standard import walk
from coderuntime.core.binding.action import Action
from coderuntime.core.binding.arguments import Arguments
from coderuntime.core.binding.coercion import own_copy
from coderuntime.core.binding.schemas import BRANCHES, Schema, follow, type_names
from coderuntime.core.errors import ConfigError
from coderuntime.core.text import read_text

ToolList = Iterable[Any] | Mapping[str, Any] | str | os.PathLike[str]
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")


@dataclass(frozen=True)
class Returned:
    """In place of a tool's `output_schema`, where its result arrives as Python values and not as JSON."""

    hint: Any


def read_tools(tools: ToolList) -> dict[str, Mapping[str, Any]]:
    """Each tool's definition by its name, from a list, a `{"tools": [...]}` or a JSON file of either."""
    listed = _data(_from_file(tools) if isinstance(tools, (str, os.PathLike)) else tools)
    if isinstance(listed, Mapping):
        listed = listed.get("tools")
    if isinstance(listed, (str, bytes)) or not isinstance(listed, Iterable):
        raise ConfigError('tools must be a list of tool definitions, or an object with one under "tools".')
    found: dict[str, Mapping[str, Any]] = {}
    for number, entry in enumerate(map(_data, listed), 1):
        tool = entry.get("function", entry) if isinstance(entry, Mapping) else None
        if not isinstance(tool, Mapping):
            raise ConfigError(f"tool {number} must be an object, not {type(entry).__name__}.")
        if entry.get("type") not in (None, "function", "custom") or "format" in tool:
            raise ConfigError(
                f"tool {number} is of type {entry.get('type')!r}, which has no schema. Leave it out."
            )
        if not isinstance(name := tool.get("name"), str) or not name:
            raise ConfigError(f'tool {number} has no "name".')
        if name in found:
            raise ConfigError(f"two tools are named {name!r}. Remove or rename one.")
        found[name] = tool
    return found


def _from_file(path: str | os.PathLike[str]) -> Any:
    if isinstance(path, str) and path.lstrip().startswith(("[", "{")):
        raise ConfigError("tools is JSON text. Pass json.loads(tools), or the path of a file.")
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        where = f"{os.fspath(path)}, line {error.lineno}, column {error.colno}"
        raise ConfigError(f"{where} is not JSON: {error.msg}.") from None
    except RecursionError:
        raise ConfigError(f"{os.fspath(path)} is nested too deep.") from None


def _data(item: Any) -> Any:
    """The SDKs' own objects, such as `mcp.types.Tool`, are pydantic models."""
    return item.model_dump(by_alias=True, exclude_none=True) if hasattr(item, "model_dump") else item


def tool_action(name: str, tool: Mapping[str, Any], handler: Callable[..., Any], options: Options) -> Action:
    original = tool["name"]
    schema = _arguments_schema(next((tool[key] for key in _SCHEMA_KEYS if tool.get(key) is not None), None))
    fields, required = schema["properties"], schema.get("required", [])
    binary = frozenset(key for key in fields if _admit_bytes(fields[key], "string"))
    # JSON Schema lets unlisted names pass. A misspelt argument should not, unless the tool asks for them.
    open_ended = schema.get("additionalProperties", False) is not False or "patternProperties" in schema
    settings = checked_options(options, fields, open_ended)
    signature, _, contexts = parameters_of(handler)
    try:
        signature.bind(original, {}, **dict.fromkeys(contexts))
    except TypeError:
        raise ConfigError(
            "the handler must take (tool_name, args), and may take a Context after them."
        ) from None

    def invoke(args: Mapping[str, Any], ctx: Context) -> Any:
        return handler(original, own_copy(dict(args)), **dict.fromkeys(contexts, ctx))

    return make_action(
        name=name,
        tool_name=original,
        description=str(tool.get("description") or "").strip(),
        arguments=Arguments(
            schema,
            _spellings(sorted(fields, key=lambda key: key not in required)),
            positional=len(fields),
            open_ended=open_ended,
            sensitive=settings["sensitive_args"],
            json_only=True,
            binary=binary,
        ),
        returns=_returns(tool),
        invoke=awaiting(invoke, handler),
        is_async=is_async(handler),
        **callbacks(options, fields, lambda args: dict(own_copy(dict(args))), bool(contexts)),
        **settings,
    )


def _arguments_schema(given: Any) -> Schema:
    """An object schema that lists, under `properties`, every argument that any part of it names."""
    schema = adopt({} if given is None or given is True else given)
    while "$ref" in schema and isinstance(target := follow(schema, schema["$ref"]), dict):
        own = {key: rule for key, rule in schema.items() if key != "$ref"}
        if own.keys() & target.keys() - {"description", "title", "type"}:
            schema = {**own, "allOf": [*own.get("allOf", ()), {"$ref": schema["$ref"]}]}
        else:
            schema = {**target, **own}
    if "type" in schema and "object" not in type_names(schema):
        raise ConfigError(f"its schema must be of type 'object', not {schema['type']!r}.")
    schema["type"] = "object"
    listed = "properties" in schema
    fields = schema.setdefault("properties", {})
    for key, rule in _mentioned(schema):
        if fields.get(key, {}) == {}:
            fields[key] = rule
    if given and not listed and not fields:
        schema.setdefault("additionalProperties", True)
    return schema


def _mentioned(root: Schema) -> Iterable[tuple[str, Any]]:
    """The arguments that a schema names. One that only some branch describes is left for that to check."""
    rest = root.get("additionalProperties")
    undescribed = rest if isinstance(rest, dict) else {}
    queue: list[tuple[Any, bool]] = [(root, True)]
    seen = set()
    for node, always in queue:
        if not isinstance(node, dict) or (id(node), always) in seen:
            continue
        seen.add((id(node), always))
        for key, rule in list(node.get("properties", {}).items()):
            yield key, rule if always else undescribed
        yield from ((key, undescribed) for key in node.get("required", ()) if key not in root["properties"])
        queue += [(follow(root, node["$ref"]), always)] if "$ref" in node else []
        queue += [(part, always and key == "allOf") for key in BRANCHES for part in node.get(key, ())]
        conditional = (node.get("then"), node.get("else"), *node.get("dependentSchemas", {}).values())
        queue += [(part, False) for part in conditional]


def _admit_bytes(schema: Any, *others: str) -> bool:
    """Give each part that has `"x-bytes": true` that type, or these others. Says whether there was one."""
    marked = [node for node in walk(schema) if node.pop("x-bytes", None) is True]
    for node in marked:
        node["anyOf"] = [{"type": each} for each in (*others, "bytes")]
    return bool(marked)


def _spellings(names: list[str]) -> dict[str, str]:
    spellings: dict[str, str] = {}
    taken = set(names)
    for name in names:
        spelling = python_name(name, "arg")
        while spelling != name and spelling in taken:
            spelling += "_"
        taken.add(spelling)
        spellings[name] = spelling
    return spellings


def _returns(tool: Mapping[str, Any]) -> Schema | None:
    given = tool.get("outputSchema") or tool.get("output_schema")
    try:
        if isinstance(given, Returned):
            shapes = Shapes(Scope(Returned), returned=True, lenient=True)
            return {**shapes.of(given.hint).schema, **shapes.root}
        _admit_bytes(schema := adopt(given) if given else None)
        return schema
    except ConfigError:
        return None  # It only informs the stub, so it is no reason to refuse the tool.
