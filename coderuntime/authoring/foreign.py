"""Schemas that others wrote: checked for mistakes, and brought from older drafts to 2020-12."""

from typing import Any

from coderuntime.authoring.names import refuse_unknown
from coderuntime.authoring.standard import walk
from coderuntime.core.binding.patterns import pattern_problem
from coderuntime.core.binding.schemas import (
    BRANCHES,
    HOLDS_LIST,
    HOLDS_MAP,
    HOLDS_ONE,
    Schema,
    as_json,
    follow,
    rewrite,
    type_names,
)
from coderuntime.core.errors import ConfigError

_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
# jsonschema's own check of a schema takes milliseconds, which a list of 500 tools can't afford.
_EXPECTED: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(HOLDS_ONE, (dict, bool)),
    **dict.fromkeys([*HOLDS_LIST, "enum", "required"], (list,)),
    **dict.fromkeys([*HOLDS_MAP, "dependencies", "dependentRequired"], (dict,)),
    **dict.fromkeys(
        ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"], (int, float)
    ),
    **{
        end + what: (int,) for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")
    },
    **dict.fromkeys(["$ref", "description", "format", "pattern", "title"], (str,)),
    "type": (str, list),
    "uniqueItems": (bool,),
}


def adopt(schema: Any) -> Schema:
    """A checked copy, in which every reference is local and leads somewhere."""
    if not isinstance(schema, dict):
        raise ConfigError(f"its schema must be an object, not {type(schema).__name__}.")
    try:
        if not _is_plain(root := _copied(schema)):
            from coderuntime.authoring.references import gathered  # It is slow to import, and seldom needed.

            if not _is_plain(root := _copied(gathered(as_json(schema)))):
                raise ConfigError("a $dynamicRef has several meanings. Use $ref with '#/$defs/NAME'.")
        ending: set[int] = set()
        for node in walk(root):
            _refuse_loops(root, node, ending)
    except RecursionError:
        raise ConfigError("its schema refers to itself without end, or is nested too deep.") from None
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"its schema is not JSON: it holds {error}.") from None
    return root


def _copied(schema: Schema) -> Schema:
    return dict(rewrite(as_json(schema), lambda node: _checked(_modern(node))))


def _is_plain(root: Schema) -> bool:
    """Whether every reference is a pointer from the root to a schema."""
    nodes = list(walk(root))
    try:
        targets = [
            follow(root, reference) for reference in {node["$ref"] for node in nodes if "$ref" in node}
        ]
    except LookupError:
        return False
    known = {*map(id, nodes), id(True), id(False)}
    dynamic = any("$dynamicRef" in node or "$recursiveRef" in node for node in nodes)
    return not dynamic and known.issuperset(map(id, targets))


def _refuse_loops(root: Schema, node: Any, ending: set[int]) -> None:
    """Raises RecursionError if checking a value would come back here without going into that value."""
    if isinstance(node, dict) and id(node) not in ending:
        inner = [each for key in BRANCHES for each in node.get(key, ())]
        inner += [node[key] for key in ("not", "if", "then", "else") if key in node]
        inner += [follow(root, node["$ref"])] if "$ref" in node else []
        for each in (*inner, *node.get("dependentSchemas", {}).values()):
            _refuse_loops(root, each, ending)
        ending.add(id(node))


def _modern(node: Schema) -> Schema:
    for key in ("$schema", "$id"):  # They would switch the validator, or the base of references.
        node.pop(key, None)
    for key in [key for key in node if node[key] is None and key in _EXPECTED]:
        del node[key]
    for key, rule in node.items():
        if type(rule) is float and _EXPECTED.get(key) == (int,) and rule.is_integer():
            node[key] = int(rule)
    if isinstance(node.get("items"), list):
        if places := node.pop("items"):
            node["prefixItems"] = places
        node["items"] = node.pop("additionalItems", {})
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("dependencies"), dict):
        for name, rule in node.pop("dependencies").items():
            key = "dependentRequired" if isinstance(rule, list) else "dependentSchemas"
            if isinstance(node.setdefault(key, {}), dict):
                node[key][name] = rule
    if node.pop("nullable", False) is True and isinstance(node.get("type"), str) and node["type"] != "null":
        node["type"] = [node["type"], "null"]
    return node


def _checked(node: Schema) -> Schema:
    for key, rule in node.items():
        if key in _EXPECTED and not _well_formed(key, rule):
            raise ConfigError(f"its schema has {key}: {str(rule)[:80]}, which JSON Schema does not allow.")
    refuse_unknown(type_names(node), _TYPES, "{} is not a JSON Schema type")
    for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
        if problem := pattern_problem(pattern):
            raise ConfigError(f"the pattern {pattern!r} is not a regular expression: {problem}.")
    return node


def _well_formed(key: str, rule: Any) -> bool:
    if type(rule) not in _EXPECTED[key]:
        return False
    if key in HOLDS_LIST or key in HOLDS_MAP:
        inner = rule.values() if key in HOLDS_MAP else rule
        return all(type(each) in (dict, bool) for each in inner) and (bool(rule) or key in HOLDS_MAP)
    if key in ("required", "dependentRequired"):
        lists = [rule] if key == "required" else rule.values()
        return all(type(names) is list and _distinct_text(names) for names in lists)
    if key == "type" and type(rule) is list:
        return bool(rule) and _distinct_text(rule)
    if _EXPECTED[key] == (int,):
        return bool(rule >= 0)
    return key != "multipleOf" or rule > 0


def _distinct_text(names: list[Any]) -> bool:
    return all(type(name) is str for name in names) and len(set(names)) == len(names)
