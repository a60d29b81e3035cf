"""Schemas written as a model reads them best: like Python annotations, with records as dict displays."""

from collections import Counter
from typing import Any

from coderuntime.authoring.standard import SPAN, TIME, shown, walk
from coderuntime.core.binding.action import Action
from coderuntime.core.binding.checks import Checker
from coderuntime.core.binding.coercion import has_default
from coderuntime.core.binding.schemas import BRANCHES, Schema, as_list, follow, type_names
from coderuntime.text import visible

_WORDS = {"boolean": "bool", "integer": "int", "null": "None", "number": "float", "string": "str"}
ARRIVES = "x-arrives"
"""In a result's schema, the annotation of an array that is no list, with `{}` for the types of its items."""
LIMITS = {
    "minimum": ">= {}",
    "exclusiveMinimum": "> {}",
    "maximum": "<= {}",
    "exclusiveMaximum": "< {}",
    "multipleOf": "a multiple of {}",
    "minLength": "of length >= {}",
    "maxLength": "of length <= {}",
    "minItems": "of length >= {}",
    "maxItems": "of length <= {}",
    "pattern": "a match for {}",
    "uniqueItems": "free of duplicates",
}


class Writer:
    """Writes the parts of one schema. What does not fit in an annotation collects in `notes`."""

    def __init__(self, root: Schema, suffix: str = "") -> None:
        self.notes: list[str] = []
        self.definitions: dict[str, str] = {}
        self._root, self._suffix = root, suffix
        self._checker = Checker(root)
        self._uses = Counter(node["$ref"] for node in walk(root) if "$ref" in node)
        self._named: set[str] = set()

    def annotation(self, schema: Any, path: str = "") -> str:
        if not isinstance(schema, dict):
            return "Any" if schema else "Never"
        self._note(schema, path)
        if "enum" in schema or "const" in schema:
            return " | ".join(map(literal, schema["enum"] if "enum" in schema else [schema["const"]]))
        if "$ref" in schema:
            return self._reference(schema["$ref"], path)
        key = next((key for key in BRANCHES if key in schema), None)
        if key and "properties" not in schema:
            parts = [self.annotation(each, path) for each in schema[key]]
            if set(parts) != {"Any"}:
                return (" & " if key == "allOf" else " | ").join(dict.fromkeys(parts))
        names = type_names(schema) or ["object"] * ("properties" in schema)
        names = names[:1] if names in (TIME["type"], SPAN["type"]) else names
        return " | ".join(self._typed(name, schema, path) for name in names) or "Any"

    def default(self, schema: Any) -> str | None:
        """The default that a call would really get."""
        if not has_default(self._checker, schema):
            return None
        first, default = schema.get("anyOf", [schema])[0], schema["default"]
        if type(default) in (int, float) and isinstance(first, dict) and first.get("type") == SPAN["type"]:
            return f"timedelta(seconds={default!r})"
        return literal(default)

    def _typed(self, name: str, schema: Schema, path: str) -> str:
        if name == "array":
            if ARRIVES in schema:
                parts = schema.get("prefixItems", [schema.get("items", True)])
                return str(schema[ARRIVES]).format(*[self.annotation(each, path) for each in parts])
            if "prefixItems" in schema:
                return f"tuple[{', '.join(self.annotation(each, path) for each in schema['prefixItems'])}]"
            inner = self.annotation(schema.get("items", True), path)
            return "list" if inner == "Any" else f"list[{inner}]"
        if name != "object":
            return _WORDS.get(name, name)
        if schema.get("properties"):
            fields = [self._field(key, schema, path) for key in schema["properties"]]
            return "{" + ", ".join(fields) + "}"
        inner = self.annotation(schema.get("additionalProperties") or True, path)
        keys = self.annotation(schema.get("propertyNames", True))
        keys = "str" if keys == "Any" else keys
        return "dict" if (keys, inner) == ("str", "Any") else f"dict[{keys}, {inner}]"

    def _field(self, key: str, schema: Schema, path: str) -> str:
        inner = schema["properties"][key]
        text = self.annotation(inner, f"{path}[{literal(key)}]")
        if key in schema.get("required", ()):
            return f"{literal(key)}: {text}"
        default = self.default(inner)
        return f"{literal(key)}?: {text}" + (f" = {default}" if default else "")

    def _reference(self, reference: str, path: str) -> str:
        """A definition that is used once is written in place. Any other is named, and defined in a note."""
        target = follow(self._root, reference)
        if self._uses[reference] == 1:
            self._uses[reference] += 1  # In case it leads back to itself.
            return self.annotation(target, path)
        name = reference.rpartition("/")[2].replace("#", "Arguments") + self._suffix
        if reference not in self._named:
            self._named.add(reference)
            self.definitions[name] = self.annotation(target, name)
            self.notes.append(f"{name} = {self.definitions[name]}")
        return name

    def _note(self, schema: Schema, path: str) -> None:
        facts = [
            words.format(schema[key])
            for key, words in LIMITS.items()
            if schema.get(key, False) is not False and "prefixItems" not in schema
        ]
        if facts and schema.get("type") == SPAN["type"]:
            facts.append("in seconds")
        if "format" in schema and schema.get("type") != TIME["type"]:
            facts = [f"as {schema['format']}"]
        text = " ".join(str(schema.get("description", "")).split())
        if facts:
            text = f"{text} ({', '.join(facts)})" if text else ", ".join(facts)
        if text and path and (note := f"{path}: {text}") not in self.notes:
            self.notes.append(note)


def literal(value: Any) -> str:
    """The value as source text."""
    if type(value) is str and value.isprintable() and not {'"', "\\"} & set(value):
        return f'"{value}"'
    if type(value) is dict:
        return "{" + ", ".join(f"{literal(key)}: {literal(each)}" for key, each in value.items()) + "}"
    if type(value) in (list, tuple, set, frozenset):
        return f"[{', '.join(map(literal, as_list(value)))}]"
    return repr(value).removeprefix("datetime.")


def write_stub(action: Action, description: str | None = None) -> str:
    """The signature on the first line, and the rest indented. `description` replaces the action's own."""
    schema, returns = shown(action.arguments), action.returns
    writer = Writer(schema)
    parts: list[str] = []
    positional = min([action.arguments.positional, *map(action.parameters.index, action.unlisted)])
    for at, (key, spelling) in enumerate(action.arguments.spellings.items()):
        if key in action.unlisted:
            continue
        inner = schema["properties"][key]
        text = writer.annotation(inner, spelling)
        part = spelling if text == "Any" else f"{spelling}: {text}"
        if key not in schema.get("required", ()):
            part += f" = {writer.default(inner) or '...'}"
        parts += ["*", part] if at >= positional and "*" not in parts else [part]
    if action.open_ended:
        text = writer.annotation(schema.get("additionalProperties", True))
        parts.append("**more" if text == "Any" else f"**more: {text}")
    signature = f"caps.{action.name}({', '.join(parts)})"
    notes = writer.notes
    if returns is not None:
        taken, writer = writer.definitions, Writer(returns)
        text = writer.annotation(returns, "result")
        # A record with defaults has optional fields going in, and none coming out.
        if any(taken.get(key, shape) != shape for key, shape in writer.definitions.items()):
            writer = Writer(returns, "Result")
            text = writer.annotation(returns, "result")
        signature += "" if text == "Any" else f" -> {text}"
        notes += [note for note in writer.notes if note not in notes]
    prose = (action.description if description is None else description).splitlines()
    lines = [signature, *(f"  {line.rstrip()}" for line in [*prose, *notes] if line.strip())]
    return "\n".join(visible(line.expandtabs(2), one_line=True) for line in lines)
