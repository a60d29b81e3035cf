"""Whether a value fits a schema, and if not, where it fails.

jsonschema is not used for this. It prints the whole value in each error, also in a branch that does not
matter, and its patterns can't be stopped. It also needs some 20 us for the simplest call.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from datetime import time, timedelta
from functools import partial
from itertools import count, islice, repeat
from typing import Any, NamedTuple

from coderuntime.core.binding.effort import Effort
from coderuntime.core.binding.scalars import (
    CLASSES,
    NUMBERS,
    all_differ,
    among,
    bounded,
    is_multiple,
    is_type,
)
from coderuntime.core.binding.schemas import BRANCHES, Schema, follow, type_names

_NOTES = frozenset(
    {"$comment", "$defs", "default", "definitions", "deprecated", "description", "examples", "format"}
    | {"title"}
)
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SIZES = {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")}
# Keywords that hold if each of their `parts` fits.
WITH_PARTS = frozenset(
    {"allOf", "if", "prefixItems", "items", "unevaluatedItems", "propertyNames", "dependentSchemas"}
    | {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties"}
)
# The types that a keyword looks at. Any other passes it.
APPLIES_TO: dict[str, tuple[type, ...]] = {
    keyword: kinds
    for kinds, keywords in {
        (*NUMBERS, timedelta): "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
        (str, bytes): "minLength maxLength",
        (str,): "pattern format",
        (list,): "items prefixItems contains minContains maxContains minItems maxItems uniqueItems "
        "unevaluatedItems",
        (dict,): "properties patternProperties additionalProperties propertyNames required "
        "dependentRequired dependentSchemas minProperties maxProperties unevaluatedProperties",
    }.items()
    for keyword in keywords.split()
}
_TAGS = ("const", "enum")
_RESPELT = {time, timedelta}  # These may fit as they are, and still be coerced.
_HERE = object()  # The step to a part that is the value itself, or one of its keys.


class Flaw(NamedTuple):
    """`value`, which lies at `path` or is a key there, fails `keyword` of `schema`."""

    keyword: str | None
    schema: Any
    value: Any
    path: tuple[Any, ...] = ()
    of_key: bool = False


Test = Callable[[Any, Effort], Flaw | bool]


class Checker:
    """Checks values against one schema, or any part of it. `own` replaces keywords: `holds(rule, value)`.

    With `ecma`, patterns mean what JSON Schema says, and not what they do in Python.
    """

    def __init__(
        self, root: Schema, own: Mapping[str, Callable[[Any, Any], bool]] | None = None, ecma: bool = False
    ) -> None:
        self.root, self._own, self._ecma = root, own or {}, ecma
        self._sure: dict[int, frozenset[type]] = {}
        self._plans: dict[int, list[tuple[str, tuple[type, ...] | None, Test]]] = {}

    def sure_types(self, schema: Any) -> frozenset[type]:
        """The types whose every value fits as it is."""
        if (kinds := self._sure.get(id(schema))) is None:
            kinds = self._sure[id(schema)] = (_exact_types(schema) or frozenset()) - _RESPELT
        return kinds

    def fits(self, schema: Any, value: Any, effort: Effort) -> bool:
        """Raises Undecided where finding out would cost too much."""
        return self.flaw(schema, value, effort) is None

    def flaw(self, schema: Any, value: Any, effort: Effort) -> Flaw | None:
        if type(schema) is bool:
            return None if schema else Flaw(None, schema, value)
        plan = self._plans.get(id(schema))
        if plan is None:
            tests = ((key, self._test(key, schema)) for key in sorted(schema, key=_order))
            plan = self._plans[id(schema)] = [(key, APPLIES_TO.get(key), test) for key, test in tests if test]
        for key, kinds, test in plan:
            if (kinds is None or type(value) in kinds) and (found := test(value, effort)) is not True:
                return found or Flaw(key, schema, value)
        return None

    def parts(self, key: str, schema: Schema, value: Any, effort: Effort) -> Iterable[tuple[Any, Any, Any]]:
        """The step to each part that the keyword covers, the schema for that part, and the part."""
        rule = schema[key]
        match key:
            case "allOf":
                return ((_HERE, each, value) for each in rule)
            case "if":
                return [
                    (_HERE, schema.get("then" if self.fits(rule, value, effort) else "else", True), value)
                ]
            case "dependentSchemas":
                return ((_HERE, each, value) for name, each in rule.items() if name in value)
            case "prefixItems":
                return zip(count(), rule, value, strict=False)
            case "items":
                skip = len(schema.get("prefixItems", ()))
                return zip(count(skip), repeat(rule), islice(value, skip, None))
            case "propertyNames":
                return ((_HERE, rule, name) for name in value)
            case "properties":
                return ((name, each, value[name]) for name, each in rule.items() if name in value)
            case "patternProperties":
                return (
                    (x, rule[each], value[x])
                    for x in value
                    for each in rule
                    if effort.search(each, x, self._ecma)
                )
            case "additionalProperties":
                named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
                rest = (name for name in value if name not in named)
                if patterns:
                    rest = (
                        name
                        for name in rest
                        if not any(effort.search(each, name, self._ecma) for each in patterns)
                    )
                return ((name, rule, value[name]) for name in rest)
        seen = self._evaluated({**schema, key: None}, value, effort)
        return ((at, rule, value[at]) for at in _steps(value) if at not in seen)

    def _test(self, key: str, schema: Schema) -> Test | None:
        rule = schema[key]
        if key == "properties":  # Tags first, so that the first flaw shows a branch to be the wrong one.
            order = sorted(rule, key=lambda x: type(rule[x]) is bool or rule[x].keys().isdisjoint(_TAGS))
            return partial(self._parts_fit, key, {key: {name: rule[name] for name in order}})
        if key in WITH_PARTS:
            return partial(self._parts_fit, key, schema)
        match key:
            case _ if key in self._own:
                return lambda value, _: self._own[key](rule, value)
            case "type" if (kinds := _exact_types({key: rule})) is not None:
                return lambda value, _: type(value) in kinds
            case "type":
                return lambda value, _: any(is_type(name, value) for name in type_names(schema))
            case "enum" | "const":
                return among(rule if key == "enum" else [rule])
            case _ if key in _BOUNDS:
                return bounded(_BOUNDS[key], rule)
            case _ if key in _SIZES:
                compare = operator.ge if key.startswith("min") else operator.le
                return lambda value, _: compare(len(value), rule)
            case "multipleOf":
                return lambda value, _: is_multiple(rule, value)
            case "pattern":
                return lambda value, effort: effort.search(rule, value, self._ecma)
            case "uniqueItems" if rule:
                return lambda value, _: all_differ(value)
            case "required":
                needed = set(rule)
                return lambda value, _: value.keys() >= needed
            case "dependentRequired":
                return lambda value, _: all(value.keys() >= set(rule[name]) for name in rule if name in value)
            case "contains":
                return partial(self._contains, schema)
            case "not":
                return lambda value, effort: not self.fits(rule, value, effort)
            case "anyOf" | "oneOf":
                return partial(self._some_fit, key, rule)
            case "$ref":
                target = follow(self.root, rule)
                return lambda value, effort: effort.once(self.flaw, target, value) or True
        return None

    def _parts_fit(self, key: str, schema: Schema, value: Any, effort: Effort) -> Flaw | bool:
        for step, inner, part in self.parts(key, schema, value, effort):
            if type(part) not in self.sure_types(inner) and (flaw := self.flaw(inner, part, effort)):
                if inner is False:
                    return key == "properties" and flaw._replace(path=(step,))
                path = flaw.path if step is _HERE else (step, *flaw.path)
                return Flaw(*flaw[:3], path, flaw.of_key or key == "propertyNames")
        return True

    def _some_fit(self, key: str, branches: list[Any], value: Any, effort: Effort) -> Flaw | bool:
        """If none does, gives the flaw of the only branch that is of the right type and has the right tag."""
        flaws = []
        for branch in branches:
            if flaw := self.flaw(branch, value, effort):
                flaws.append(flaw)
            elif key == "anyOf":
                return True
        if len(flaws) < len(branches):
            return len(flaws) == len(branches) - 1
        near = [each for each in flaws if each.path or each.of_key or each.keyword not in ("type", None)]
        near = [each for each in near if each.keyword not in _TAGS or len(each.path) != 1] or near
        return near[0] if len(near) == 1 else False

    def _contains(self, schema: Schema, value: list[Any], effort: Effort) -> bool:
        found = sum(self.fits(schema["contains"], each, effort) for each in value)
        return bool(schema.get("minContains", 1) <= found <= schema.get("maxContains", found))

    def _evaluated(self, schema: Any, value: Any, effort: Effort) -> set[Any]:
        """The keys or indexes that the schema has a say on, itself or through a branch that fits."""
        if type(schema) is bool:
            return set()
        if schema.get("unevaluatedItems" if type(value) is list else "unevaluatedProperties") is not None:
            return set(_steps(value))
        own = [key for key in WITH_PARTS & schema.keys() if type(value) in APPLIES_TO.get(key, (list, dict))]
        parts = [self.parts(key, schema, value, effort) for key in own if not key.startswith("unevaluated")]
        seen, inner = set(), [each for key in BRANCHES[1:] for each in schema.get(key, ())]
        for step, each, part in (triple for found in parts for triple in found):
            seen.add(step)
            inner += [each] * (part is value)
        inner += [schema.get("if", False), follow(self.root, schema["$ref"]) if "$ref" in schema else False]
        if "contains" in schema and type(value) is list:
            seen.update(at for at, each in enumerate(value) if self.fits(schema["contains"], each, effort))
        fitting = (each for each in inner if self.fits(each, value, effort))
        return seen.union(*(self._evaluated(each, value, effort) for each in fitting))


def _order(keyword: str) -> tuple[bool, bool]:
    """The type comes first and the fields next, since their flaws say the most."""
    return keyword != "type", keyword != "properties"


def _steps(value: Any) -> Iterable[Any]:
    return range(len(value)) if type(value) is list else value


def _exact_types(schema: Any) -> frozenset[type] | None:
    """The types that the schema admits, if it says nothing else."""
    keys = schema.keys() - _NOTES if isinstance(schema, dict) else None
    if keys == {"type"} and all(name in CLASSES for name in type_names(schema)):
        return frozenset(kind for name in type_names(schema) for kind in CLASSES[name])
    if keys == {"anyOf"}:
        parts = [_exact_types(each) for each in schema["anyOf"]]
        return None if None in parts else frozenset(kind for part in parts for kind in part or ())
    return None
