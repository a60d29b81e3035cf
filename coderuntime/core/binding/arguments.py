"""From what a caller passed to the arguments that policy, the log and the handler see."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coderuntime.core.binding.checks import Checker, Flaw
from coderuntime.core.binding.coercion import IMMUTABLE, Coercer, has_default, own_copy
from coderuntime.core.binding.effort import Effort, Undecided
from coderuntime.core.binding.schemas import Schema, as_json
from coderuntime.core.wire.bounds import TooLarge

_SIMPLE_ROOT = frozenset(
    {"$defs", "additionalProperties", "definitions", "description", "properties", "required", "title", "type"}
)
_ABSENT = object()


class Mismatch(Exception):
    """The arguments don't fit. The text says how, and the action adds its signature."""


@dataclass
class UnknownArgument(Mismatch):
    name: Any


@dataclass
class Misfit(Mismatch):
    """The value at `path`, of type `kind`, has a flaw. Of a secret, neither the value nor its keys are given.

    Where a key is missing, the flaw holds that key in place of the value.
    """

    path: list[Any]
    flaw: Flaw
    kind: type
    secret: bool


class Arguments:
    """The parameters of one action.

    `spellings` maps each name, in positional order, to how a snippet writes it: `from` is `from_`.
    `json_only` is for tools, whose handlers expect nothing but JSON's types, except in the `binary` ones.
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
        binary: frozenset[str] = frozenset(),
        vet: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        self.schema = schema
        self.spellings = spellings
        self.positional = positional
        self.open_ended = open_ended
        self.sensitive = sensitive
        self.json_only, self.binary = json_only, binary
        self.checker = Checker(schema, ecma=json_only)
        self._coerce = Coercer(self.checker).coerce
        self._vet = vet
        self._names = tuple(spellings)
        self._aliases = {spelling: name for name, spelling in spellings.items() if spelling != name}
        self._required = frozenset(schema.get("required", ()))
        self._fields: dict[str, Any] = schema["properties"]
        self._simple = schema.keys() <= _SIMPLE_ROOT
        # A value of one of these types needs no coercion and no further check.
        unsure = {float, list, dict} if json_only else set()
        self._ready = {name: self.checker.sure_types(each) - unsure for name, each in self._fields.items()}
        self._defaults: dict[str, Any] = {}  # Those that have been checked, and that calls can share.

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
        bound, effort = {}, None
        for name, ready in self._ready.items():
            value = given.pop(name, _ABSENT)
            if type(value) in ready:
                bound[name] = value
            elif value is _ABSENT and name in self._defaults:
                bound[name] = self._defaults[name]
            else:
                self._settle(name, value, bound, effort := effort or Effort())
        for name, value in given.items():
            rest = self.schema.get("additionalProperties", True) if self._simple else True
            bound[name] = self._accept(name, rest, value, effort := effort or Effort())
        if not self._simple:
            bound = self._accept("", self.schema, bound, effort or Effort())
        if self._vet is not None:
            self._vet(bound)
        return bound

    def _settle(self, name: str, value: Any, bound: dict[str, Any], effort: Effort) -> None:
        schema, optional = self._fields[name], name not in self._required
        # Models pass null for a tool's optional argument that they mean to leave out.
        if value is None and self.json_only and optional and not self.checker.fits(schema, None, effort):
            value = _ABSENT
        if value is not _ABSENT:
            bound[name] = self._accept(name, schema, value, effort)
        elif not optional:
            raise Mismatch(f"argument {self.spellings[name]!r} is missing")
        elif has_default(self.checker, schema):
            bound[name] = self._accept(name, schema, own_copy(schema["default"]), effort)
            if type(bound[name]) in IMMUTABLE:
                self._defaults[name] = bound[name]

    def _accept(self, name: str, schema: Any, value: Any, effort: Effort) -> Any:
        try:
            if self.json_only and name not in self.binary:
                try:
                    value = as_json(value)
                except ValueError as error:
                    raise Mismatch(
                        f"argument {name[:200]!r} must be JSON data, which {error} is not"
                    ) from None
            value = self._coerce(schema, value, effort)
            if flaw := self.checker.flaw(schema, value, effort):
                raise self._misfit([name[:200], *flaw.path] if name else list(flaw.path), flaw)
            return value
        except RecursionError:
            raise Mismatch(f"argument {name[:200]!r} is nested too deep") from None
        except (Undecided, TooLarge) as error:
            what = f"argument {name[:200]!r}" if name else "the call"
            raise Mismatch(f"{what} can't be checked: {error}") from None

    def _misfit(self, path: list[Any], flaw: Flaw) -> Misfit:
        secret = path[0] in self.sensitive if path else bool(self.sensitive)
        found = None if secret else flaw.value
        if secret:  # The keys inside a secret are part of it.
            path[1:] = [None] * len(path[1:])
        if flaw.keyword == "required":
            found = next(key for key in flaw.schema["required"] if key not in flaw.value)
        return Misfit(path, flaw._replace(value=found, path=()), type(flaw.value), secret)
