"""From what a caller passed to the arguments that policy, the log and the handler see."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coderuntime.core.binding.checks import Checker, exact_types
from coderuntime.core.binding.coercion import coerce, has_default, own_copy
from coderuntime.core.binding.schemas import Schema, as_json

_SIMPLE_ROOT = frozenset(
    {"$defs", "additionalProperties", "definitions", "description", "properties", "required", "title", "type"}
)
_TAGS = ("const", "enum")
_NO_TYPES: frozenset[type] = frozenset()


class Mismatch(Exception):
    """The arguments don't fit. The text says how, and the action adds its signature."""


@dataclass
class UnknownArgument(Mismatch):
    name: Any


@dataclass
class Misfit(Mismatch):
    """The value at `path`, or one of its keys, fails `keyword` of `schema`.

    `found` is that value, or the key that it lacks. Of a secret, neither the value nor its keys are given.
    """

    path: list[Any]
    of_key: bool
    keyword: str | None
    schema: Any
    kind: type
    found: Any
    secret: bool


class Arguments:
    """The parameters of one action.

    `spellings` maps each name, in positional order, to how a snippet writes it: `from` is `from_`.
    `json_only` is for tools, whose handlers expect nothing but JSON's types.
    `vet` raises Mismatch for what only the author's own classes can judge.
    """

    def __init__(
        self,
        schema: Schema,
        spellings: Mapping[str, str],
        *,
        positional: int,
        open_ended: bool,
        sensitive: frozenset[str],
        json_only: bool = False,
        vet: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        self.schema = schema
        self.spellings = spellings
        self.positional = positional
        self.open_ended = open_ended
        self.sensitive = sensitive
        self.json_only = json_only
        self.checker = Checker(schema)
        self._vet = vet
        self._names = tuple(spellings)
        self._aliases = {spelling: name for name, spelling in spellings.items() if spelling != name}
        self._required = frozenset(schema.get("required", ()))
        self._fields: dict[str, Any] = schema["properties"]
        self._simple = schema.keys() <= _SIMPLE_ROOT
        # A value of one of these types needs no coercion and no further check.
        unsure = {float, list, dict} if json_only else set()
        self._ready = {name: (exact_types(each) or _NO_TYPES) - unsure for name, each in self._fields.items()}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._names, args))  # noqa: B905 (the keyword alone costs 0.3 us)
        if len(args) > self.positional:
            raise Mismatch(f"it takes {self.positional} positional arguments at most, and got {len(args)}")
        for spelling, value in kwargs.items():
            name = self._aliases.get(spelling, spelling)
            if name in given:
                raise Mismatch(f"argument {name!r} was given twice")
            if name not in self._fields and not (self.open_ended and type(name) is str):
                raise UnknownArgument(name)
            given[name] = value
        bound = {}
        for name, ready in self._ready.items():
            if name in given:
                value = given.pop(name)
                if type(value) in ready:
                    bound[name] = value
                    continue
                if not (value is None and self._null_means_absent(name)):
                    bound[name] = self._accept(name, self._fields[name], value)
                    continue
            self._fill(name, bound)
        for name, value in given.items():
            rest = self.schema.get("additionalProperties", True) if self._simple else True
            bound[name] = self._accept(name, rest, value)
        if not self._simple:
            bound = self._accept("", self.schema, bound)
        if self._vet is not None:
            self._vet(bound)
        return bound

    def _null_means_absent(self, name: str) -> bool:
        """Models pass null for a tool's optional argument that they mean to leave out."""
        return (
            self.json_only and name not in self._required and not self.checker.fits(self._fields[name], None)
        )

    def _fill(self, name: str, bound: dict[str, Any]) -> None:
        schema = self._fields[name]
        if name in self._required:
            raise Mismatch(f"argument {self.spellings[name]!r} is missing")
        if isinstance(schema, dict) and "default" in schema:
            default = schema["default"]
            if type(default) in self._ready[name] and type(default) not in (list, dict):
                bound[name] = default
            elif has_default(self.checker, schema):
                bound[name] = self._accept(name, schema, own_copy(default))

    def _accept(self, name: str, schema: Any, value: Any) -> Any:
        try:
            if self.json_only:
                try:
                    value = as_json(value)
                except ValueError as error:
                    raise Mismatch(f"argument {name!r} must be JSON data, which {error} is not") from None
            value = coerce(self.checker, schema, value)
            if self.checker.fits(schema, value):
                return value
            raise self._misfit(name, schema, value)
        except RecursionError:
            raise Mismatch(f"argument {name!r} is nested too deep") from None

    def _misfit(self, name: str, schema: Any, value: Any) -> Misfit:
        try:
            error = _telling(next(self.checker.errors(schema, value)))
        except (ValueError, StopIteration):
            return Misfit([name], False, None, schema, type(value), None, True)
        path = [name, *error.absolute_path] if name else list(error.absolute_path)
        secret = path[0] in self.sensitive if path else bool(self.sensitive)
        found = None if secret else error.instance
        if secret:  # The keys inside a secret are part of it.
            path[1:] = [None] * len(path[1:])
        if error.validator == "required":
            found = next(key for key in error.validator_value if key not in error.instance)
        of_key = "propertyNames" in error.absolute_schema_path
        return Misfit(path, of_key, error.validator, error.schema, type(error.instance), found, secret)


def _telling(error: Any) -> Any:
    """Within a union, the error of the only branch that is of the right type and has the right tag."""
    while error.context:
        errors = [each for each in error.context if each.schema_path]  # A `false` branch has no path.
        wrong = {each.schema_path[0] for each in errors if each.validator == "type" and not each.path}
        near = [each for each in errors if each.schema_path[0] not in wrong]
        tagged = {each.schema_path[0] for each in near if each.validator in _TAGS and len(each.path) == 1}
        near = [each for each in near if each.schema_path[0] not in tagged] or near
        if len({each.schema_path[0] for each in near}) != 1:
            break
        error = near[0]
    return error
