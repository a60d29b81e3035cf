"""Reading through a schema, and writing it as standard JSON Schema for a model."""

from collections.abc import Iterator
from typing import Any

from coderuntime.core.binding.arguments import Arguments
from coderuntime.core.binding.schemas import HOLDS_LIST, HOLDS_MAP, HOLDS_ONE, Schema, as_json, rewrite

# What each of the extra types looks like to a caller who has only JSON.
_NATIVE: dict[str, Schema] = {
    "bytes": {"type": "string"},
    "date": {"type": "string", "format": "date"},
    "datetime": {"type": "string", "format": "date-time"},
    "Decimal": {"type": ["number", "string"]},
    "DataFrame": {"type": "array", "items": {"type": "object"}},
    "Series": {"type": "array", "items": {}},
    "ndarray": {"type": "array", "items": {}},
}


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
        if isinstance(node.get("type"), str):
            node.update(_NATIVE.get(node["type"], {}))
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
