"""Reading through a schema, and writing it as standard JSON Schema for a model."""

from collections.abc import Iterator
from typing import Any

from coderuntime.core.binding.arguments import Arguments
from coderuntime.core.binding.coercion import AS_IT_IS
from coderuntime.core.binding.schemas import (
    HOLDS_LIST,
    HOLDS_MAP,
    HOLDS_ONE,
    Schema,
    as_json,
    rewrite,
    type_names,
)

# What each of the extra types looks like to a caller who has only JSON.
_NATIVE: dict[str, Schema] = {
    "bytes": {"type": "string"},
    "complex": {"type": ["number", "string"]},
    "date": {"type": "string", "format": "date"},
    "datetime": {"type": "string", "format": "date-time"},
    "Decimal": {"type": ["number", "string"]},
    "Fraction": {"type": ["number", "string"]},
    "DataFrame": {"type": "array", "items": {"type": "object"}},
    "Series": {"type": "array", "items": {}},
    "ndarray": {"type": "array", "items": {}},
}
# These take the Python value or its spelling in JSON.
TIME: Schema = {"type": ["time", "string"], "format": "time"}
SPAN: Schema = {"type": ["timedelta", "number"]}


def walk(schema: Any) -> Iterator[Schema]:
    """The schema and each one inside it, without following references."""
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in HOLDS_ONE:
                yield from walk(value)
            elif key in HOLDS_LIST or key in HOLDS_MAP:
                for each in value.values() if key in HOLDS_MAP else value:
                    yield from walk(each)


def keep_apart(branches: list[Schema]) -> None:
    """Have a span or time stay one if an earlier branch would take its spelling, as in `int | timedelta`."""
    earlier: set[str] = set()
    for branch in branches:
        for node in walk(branch):
            rivals = {"number", "integer"} if node.get("type") == SPAN["type"] else {"string"}
            if node.get("type") in (SPAN["type"], TIME["type"]) and earlier & rivals:
                node[AS_IT_IS] = True
        earlier.update(name for node in walk(branch) for name in type_names(node))


def shown(arguments: Arguments) -> Schema:
    """The schema of the arguments, without the defaults of the sensitive ones."""
    fields = dict(arguments.schema["properties"])
    for name in arguments.sensitive:
        if isinstance(fields[name], dict):
            fields[name] = {key: rule for key, rule in fields[name].items() if key != "default"}
    return {**arguments.schema, "properties": fields}


def export(schema: Schema) -> Schema:
    """The schema of a typed function as standard JSON Schema."""

    def standard(node: Schema) -> Schema:
        node.pop(AS_IT_IS, None)
        if isinstance(node.get("type"), str):
            node.update(_NATIVE.get(node["type"], {}))
        elif node.get("type") == TIME["type"]:
            node["type"] = "string"
        elif node.get("type") == SPAN["type"]:
            note = node.get("description")
            node.update(type="number", description=f"{note} (seconds)" if note else "seconds")
        if "enum" not in node.get("propertyNames", {}) or node["propertyNames"].get("type") != "string":
            node.pop("propertyNames", None)  # JSON's keys are text, whatever they are turned into.
        if node.get("type") == "array":
            node.setdefault("items", {})  # OpenAI refuses an array without it.
        if node.get("anyOf") == [{"type": "string"}, {"type": "bytes"}]:
            del node["anyOf"]
            node["type"] = "string"
        for key in node.keys() - HOLDS_ONE - HOLDS_LIST - HOLDS_MAP:
            try:
                node[key] = as_json(node[key])
            except ValueError:
                del node[key]
        return node

    return dict(rewrite(schema, standard))
