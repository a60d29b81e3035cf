"""References that are more than a pointer to a schema: anchors, `$id`, and pointers to other places."""

from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from coderuntime.authoring.standard import walk
from coderuntime.core.binding.schemas import HOLDS_LIST, HOLDS_MAP, HOLDS_ONE, Schema
from coderuntime.core.errors import ConfigError

_INNER = {*HOLDS_ONE, *HOLDS_LIST, "additionalItems"}
_NAMED = {*HOLDS_MAP, "dependencies"}
_DYNAMIC = {"$dynamicRef": "$dynamicAnchor", "$recursiveRef": "$recursiveAnchor"}


def gathered(root: Schema) -> Schema:
    """A copy in which whatever is referred to lies under `$defs`. Nothing is fetched."""
    draft = specification_with(str(root.get("$schema")), default=DRAFT202012)
    anchors = [str(node[key]) for node in walk(root) for key in node.keys() & _DYNAMIC.values()]
    names: dict[int, str] = {}
    found: Schema = {}

    def pointer(reference: str, resolver: Any) -> str:
        target = _looked_up(reference, resolver)
        if id(target.contents) not in names:
            name = names[id(target.contents)] = f"Part{len(names) + 1}"
            found[name] = copied(target.contents, target.resolver)
        return f"#/$defs/{names[id(target.contents)]}"

    def inside(node: Any, resolver: Any) -> Any:
        if isinstance(node, list):
            return [inside(each, resolver) for each in node]
        if not isinstance(node, dict):
            return node
        return copied(node, resolver.in_subresource(draft.create_resource(node)))

    def copied(node: Any, resolver: Any) -> Any:
        if not isinstance(node, dict):
            return node
        copy = {key: rule for key, rule in node.items() if key not in ("$defs", "definitions")}
        for key in _DYNAMIC.keys() & copy.keys():
            if len(set(anchors)) == len(anchors) and "$ref" not in copy:  # Then it has only one meaning.
                copy["$ref"] = copy.pop(key)
        for key, rule in copy.items():
            if key in _INNER:
                copy[key] = inside(rule, resolver)
            elif key in _NAMED and isinstance(rule, dict):
                copy[key] = {name: inside(each, resolver) for name, each in rule.items()}
        if str(copy.get("$ref")).partition("://")[2].startswith("json-schema.org/"):
            del copy["$ref"]  # The value is itself a schema, which is left for the tool to judge.
            copy.setdefault("type", ["object", "boolean"])
        elif isinstance(copy.get("$ref"), str):
            copy["$ref"] = pointer(copy["$ref"], resolver)
        return copy

    registry: Registry[Any] = Registry()
    return {**copied(root, registry.resolver_with_root(draft.create_resource(root))), "$defs": found}


def _looked_up(reference: str, resolver: Any) -> Any:
    try:
        target = resolver.lookup(reference)
    except (Unresolvable, AttributeError, LookupError, TypeError, ValueError):  # Malformed parts raise those.
        if reference.startswith("#"):
            problem = "points at nothing. Write it as '#/$defs/NAME'"
        else:
            problem = "is remote, and is never fetched. Copy the definition into $defs"
        raise ConfigError(f"$ref {reference!r} {problem}.") from None
    if not isinstance(target.contents, (dict, bool)):
        raise ConfigError(f"$ref {reference!r} points at no schema. Put the definition under $defs.")
    return target
