"""A document's schemas as those of one action's arguments and result.

The server is the judge of a request. So where a schema can't be carried over exactly, it becomes looser.
"""

import json
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from coderuntime import ConfigError
from coderuntime.capabilities.openapi.document import Document, Node, items, table
from coderuntime.matching import pattern_problem

Schema = dict[str, Any]

# An action carries its own copy of what it refers to, which in some documents is everything.
_MOST_DEFINITIONS, _MOST_DEFINED, _MOST_INLINE = 40, 1000, 20_000
_RESULT_SIZES = ((4, 60), (3, 60), (2, 100), (1, 1000))  # The deepest that has at most so many parts.
_LONGEST_NOTE = 300
_CHECKS = frozenset(
    {"type", "enum", "const", "format", "multipleOf", "uniqueItems", "minProperties", "maxProperties"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
    | {"minLength", "maxLength", "minItems", "maxItems"}
)
_SHAPING = _CHECKS | {"properties", "required", "items", "additionalProperties", "oneOf", "anyOf"}


def merged(document: Document, schema: Any) -> Schema:
    """One schema for `schema`, what it refers to and its `allOf`. The schemas inside stay as they are."""
    whole: Schema = {}
    stack, seen = [schema], set()
    while stack:
        if isinstance(part := stack.pop(), bool) or id(part) in seen:
            continue
        seen.add(id(part))
        for key, rule in table(part, "a schema").items():
            if key == "$ref":
                stack.append(document.target(rule))
            elif key == "allOf":
                stack += reversed(items(rule, key))
            elif key == "properties":
                fields = whole.setdefault(key, {})
                for name, each in table(rule, key).items():
                    fields[name] = {"allOf": [fields[name], each]} if name in fields else each
            elif key == "required":  # Many write `required: true` on a field, where it means nothing.
                names = rule if isinstance(rule, list) else []
                whole[key] = [*dict.fromkeys([*whole.get(key, ()), *map(str, names)])]
            elif key in ("oneOf", "anyOf"):  # Real alternatives often overlap, so any one will do.
                kinds = [each for each in items(rule, key) if isinstance(each, Mapping) and "$ref" in each]
                # A parent may list its children, and each child has the parent in its `allOf`.
                if rule and not any(id(document.target(each["$ref"])) in seen for each in kinds):
                    whole.setdefault("anyOf", rule)
            else:
                whole.setdefault(key, rule)
    return whole


def without_null(document: Document, schema: Any) -> Schema:
    """`merged`, and for `X | None` the X."""
    whole = merged(document, schema)
    others = [each for each in whole.get("anyOf", ()) if each != {"type": "null"}]
    return merged(document, others[0]) if len(others) == 1 and "properties" not in whole else whole


def fields(document: Document, whole: Node, hidden: str) -> Schema:
    """The properties of a merged schema, but for those that are `readOnly` or `writeOnly`."""
    every = whole.get("properties", {}).items()
    return {str(name): each for name, each in every if merged(document, each).get(hidden) is not True}


def note(text: Any) -> str:
    """The start of a description. A stub has one for each argument."""
    words = " ".join(str(text or "")[: 4 * _LONGEST_NOTE].split())
    return words if len(words) <= _LONGEST_NOTE else f"{words[:_LONGEST_NOTE].rpartition(' ')[0]} ..."


class Inputs:
    """Converts the schemas of one operation's arguments, and collects the definitions that they refer to."""

    def __init__(self, document: Document) -> None:
        self._document, self._size = document, 0
        self._names: dict[int, str] = {}
        self._targets: dict[str, Any] = {}
        self._waiting: deque[str] = deque()

    def convert(self, schema: Any) -> Any:
        if isinstance(schema, bool):
            return schema
        if (size := self._size + 1) > _MOST_INLINE:
            raise ConfigError(f"its arguments have more than {_MOST_INLINE:,} parts.")
        self._size, schema = size, table(schema, "a schema")
        if "$ref" not in schema and "allOf" not in schema:
            return self._written(merged(self._document, schema))
        parts = [*items(schema.get("allOf"), "allOf"), *[schema] * ("$ref" in schema)]
        if len(parts) == 1 and "$ref" in table(parts[0], "a schema") and not schema.keys() & _SHAPING:
            name = self._name(self._document.target(parts[0]["$ref"]), parts[0]["$ref"].rpartition("/")[2])
        else:
            name = self._name(schema, "Part")
        return _annotated({"$ref": f"#/$defs/{name}"}, schema)

    def definitions(self) -> Schema:
        """The nearest first. Those that there is no room for take any value."""
        found: Schema = {}
        while self._waiting:
            name = self._waiting.popleft()
            fits = self._size < _MOST_DEFINED and len(found) < _MOST_DEFINITIONS
            found[name] = self._written(merged(self._document, self._targets[name])) if fits else {}
        return found

    def _name(self, target: Any, wanted: str) -> str:
        if id(target) not in self._names:
            name = re.sub(r"\W", "_", wanted, flags=re.ASCII)
            while name in self._targets:
                name += f"_{len(self._targets)}"
            self._names[id(target)], self._targets[name] = name, target
            self._waiting.append(name)
        return self._names[id(target)]

    def _written(self, whole: Node) -> Schema:
        schema = {key: rule for key, rule in whole.items() if key in _CHECKS}
        if isinstance(whole.get("pattern"), str) and not pattern_problem(whole["pattern"]):
            schema["pattern"] = whole["pattern"]
        for key in schema.keys() - {"type", "enum", "const", "format"}:
            if not isinstance(schema[key], int | float):  # As in `minimum: "1"`.
                del schema[key]
        if schema.get("type") == "string" and isinstance(schema.get("enum"), list):  # As in `enum: [1, 2]`.
            schema["enum"] = [str(each) if type(each) in (int, float) else each for each in schema["enum"]]
        listed = fields(self._document, whole, "readOnly")
        if listed:
            schema["properties"] = {name: self.convert(each) for name, each in listed.items()}
        unsent = whole.get("properties", {}).keys() - listed.keys()
        if required := [name for name in whole.get("required", ()) if name not in unsent]:
            schema["required"] = required
        if "patternProperties" not in whole and whole.get("additionalProperties") is not None:
            schema["additionalProperties"] = self.convert(whole["additionalProperties"])
        if isinstance(whole.get("items"), Mapping):
            schema["items"] = self.convert(whole["items"])
        for key in ("anyOf", "prefixItems"):
            if whole.get(key):
                schema[key] = [self.convert(each) for each in items(whole[key], key)]
        return _annotated(schema, whole)


def _annotated(schema: Schema, original: Node) -> Schema:
    """A default is only described. To send it would overwrite, in a PATCH, what the caller left alone."""
    if original.get("nullable") is True:
        if isinstance(schema.get("type"), str) and not schema.keys() & {"enum", "anyOf"}:
            schema["nullable"] = True
        else:
            schema = {"anyOf": [schema, {"type": "null"}]}
    text = note(original.get("description"))
    if isinstance(default := original.get("default"), str | int | float):
        text = f"{text} Default: {note(json.dumps(default, ensure_ascii=False))}.".lstrip()
    return schema | {"description": text} if text else schema


class _TooLong(Exception):
    pass


class Results:
    """Outlines of results, for stubs. One real result, written whole, can fill a model's context."""

    def __init__(self, document: Document) -> None:
        self._document, self._room = document, 0
        self._known: dict[str, Schema | None] = {}

    def outline(self, schema: Any) -> Schema | None:
        reference = schema.get("$ref") if isinstance(schema, Mapping) and len(schema) == 1 else None
        if not isinstance(reference, str):
            return self._deepest(schema)
        if reference not in self._known:
            self._known[reference] = self._deepest(schema)
        return self._known[reference]

    def _deepest(self, schema: Any) -> Schema | None:
        for depth, self._room in _RESULT_SIZES:
            with suppress(_TooLong, RecursionError):
                return self._outline(schema, depth)
        return None

    def _outline(self, schema: Any, depth: int, above: tuple[Any, ...] = ()) -> Schema:
        self._room -= 1
        if self._room < 0:
            raise _TooLong
        whole = merged(self._document, schema)
        outline: Schema = {key: whole[key] for key in ("type", "enum", "const") if key in whole}
        if "properties" in whole:
            outline.setdefault("type", "object")
            depth *= [*whole["properties"]] not in above  # A record inside itself is only a dict.
            above = (*above, [*whole["properties"]])
            if depth and len(whole["properties"]) > self._room:
                raise _TooLong
            if depth:
                listed = fields(self._document, whole, "writeOnly").items()
                outline["properties"] = {name: self._outline(each, depth - 1, above) for name, each in listed}
                outline["required"] = whole.get("required", [])
        elif "anyOf" in whole:
            outline["anyOf"] = [self._outline(each, depth, above) for each in whole["anyOf"]]
        elif isinstance(whole.get("items"), Mapping):
            outline["items"] = self._outline(whole["items"], depth, above)
        elif depth and isinstance(whole.get("additionalProperties"), Mapping):
            outline["additionalProperties"] = self._outline(whole["additionalProperties"], depth - 1)
        return _annotated(outline, {"nullable": whole.get("nullable")})
