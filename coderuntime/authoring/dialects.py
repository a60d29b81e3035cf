"""Actions as the flat tool list of each model API."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from coderuntime.core.binding.action import Action
from coderuntime.core.binding.coercion import own_copy
from coderuntime.core.binding.schemas import BRANCHES, Schema, rewrite, type_names
from coderuntime.core.errors import ConfigError

Actions = Iterable[Action] | Mapping[str, Action]

_DIALECTS = ("chat", "responses", "anthropic", "mcp")
_ALIASES = {"openai": "chat", "messages": "anthropic"}
_WIRE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # What every API takes.


def tool_names(actions: Actions) -> dict[str, str]:
    """`"cap.action"` by tool name."""
    return {name: action.name for name, action in _named(actions).items()}


def tool_list(actions: Actions, dialect: str) -> list[dict[str, Any]]:
    plain = re.sub(r"^(openai|anthropic)[-_. ]", "", str(dialect).lower())
    shape = _ALIASES.get(plain, plain)
    if shape not in _DIALECTS:
        raise ConfigError(f"{dialect!r} is no tool dialect. Choose from: {', '.join(_DIALECTS)}.")
    return [_tool(name, action, shape) for name, action in _named(actions).items()]


def _named(actions: Actions) -> dict[str, Action]:
    """A tool keeps the name that it came with, if that is valid and no other wants it."""
    ordered = sorted(
        actions.values() if isinstance(actions, Mapping) else actions, key=lambda each: each.name
    )
    names = [
        each.tool_name if each.tool_name and _WIRE_NAME.fullmatch(each.tool_name) else _qualified(each)
        for each in ordered
    ]
    for fallback in (_qualified, _hashed):
        wanted = Counter(names)
        names = [
            name if wanted[name] == 1 and _WIRE_NAME.fullmatch(name) else fallback(action)
            for name, action in zip(names, ordered, strict=True)
        ]
    return dict(zip(names, ordered, strict=True))


def _qualified(action: Action) -> str:
    return action.name.replace(".", "_")


def _hashed(action: Action) -> str:
    stem = re.sub(r"[^A-Za-z0-9_]", "_", action.name)[:55]
    return f"{stem}_{hashlib.sha256(action.name.encode()).hexdigest()[:8]}"


def _tool(name: str, action: Action, dialect: str) -> dict[str, Any]:
    tool: dict[str, Any] = {"name": name}
    if action.description:
        tool["description"] = action.description
    schema = own_copy(action.schema)
    for key in action.unlisted:
        schema["properties"].pop(key, None)
    if dialect == "mcp":
        hints = {"readOnlyHint": action.effect == "read"} | (
            {"idempotentHint": True} if action.idempotent else {}
        )
        return {**tool, "inputSchema": schema, "annotations": hints}
    # Both vendors refuse these at the top of a schema. The gate checks them all the same.
    schema = {key: rule for key, rule in schema.items() if key not in (*BRANCHES, "not", "enum")}
    if dialect == "anthropic":
        return {**tool, "input_schema": schema}
    tool["parameters"] = rewrite(schema, _with_items)
    if dialect == "chat":
        return {"type": "function", "function": tool}
    return {"type": "function", **tool, "strict": False}  # Strict mode would require every argument.


def _with_items(node: Schema) -> Schema:
    """OpenAI refuses an array that does not say what it holds."""
    return {**node, "items": {}} if "array" in type_names(node) and "items" not in node else node
