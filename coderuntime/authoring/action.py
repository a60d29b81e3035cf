"""One thing that a snippet can call, as the broker sees it."""

import builtins
import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

from coderuntime.authoring.names import suggest
from coderuntime.authoring.stubs import write_stub
from coderuntime.core.binding.arguments import Arguments, Mismatch
from coderuntime.core.binding.context import Context, Resource
from coderuntime.core.binding.schemas import Schema, export, rewrite
from coderuntime.core.errors import ConfigError, InvalidCall
from coderuntime.core.results import Effect
from coderuntime.core.spelling import sentence

Bound = Callable[[Mapping[str, Any], Context], Any]
_MOST_SHOWN = 1500
_EFFECTS = ("read", "write", "external")


class Options(TypedDict, total=False):
    """The keywords of `Capability.action`."""

    name: str | None
    effect: Effect
    resource: str | Callable[..., Any] | None
    timeout: float | None
    retries: int
    idempotent: bool
    sensitive: bool | str | Collection[str]
    errors: type[Exception] | Iterable[type[Exception]]
    operations: str | Iterable[str]
    preview: Callable[..., str] | None


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Action:
    """`invoke`, `resolve` and `preview` take what `bind` returned, and the call's Context."""

    name: str
    description: str
    arguments: Arguments
    returns: Schema | None
    invoke: Bound
    is_async: bool
    needs_context: bool
    resolve: Callable[[Mapping[str, Any], Context], tuple[Resource, ...]] | None
    preview: Callable[[Mapping[str, Any], Context], str] | None
    effect: Effect
    timeout: float | None
    retries: int
    idempotent: bool
    errors: tuple[type[Exception], ...]
    operations: tuple[str, ...]
    sensitive_args: frozenset[str]
    sensitive_result: bool
    tool_name: str | None = None
    """The name that it had in a tool list."""

    def __repr__(self) -> str:
        return f"<Action {self.name}>"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, with defaults and lossless coercions. Raises InvalidCall."""
        try:
            return self.arguments.bind(args, kwargs)
        except Mismatch as error:
            problem, signature = sentence(self._cut(str(error))), self._cut(self.signature)
            raise InvalidCall(f"{self.name}: {problem} Signature: {signature}") from None

    def _cut(self, text: str) -> str:
        """An SDK's types can run to many pages."""
        return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]} ... (see help(caps.{self.name}))"

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.arguments.spellings)

    @property
    def open_ended(self) -> bool:
        return self.arguments.open_ended

    @cached_property
    def schema(self) -> Schema:
        """Standard JSON Schema of the arguments."""
        return self._shown if self.arguments.json_only else export(self._shown)

    @cached_property
    def stub(self) -> str:
        """The signature, then the description and notes on the arguments, indented."""
        given = self.arguments
        return write_stub(
            self.name,
            self.description,
            self._shown,
            given.spellings,
            given.positional,
            given.open_ended,
            self.returns,
        )

    @property
    def signature(self) -> str:
        return self.stub.partition("\n")[0]

    @cached_property
    def fingerprint(self) -> str:
        """Changes when a recorded call might mean something else. Rewording a docstring does not."""
        bare = rewrite(self.schema, lambda node: {key: node[key] for key in node if key != "description"})
        text = json.dumps([self.effect, self.parameters, bare], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def _shown(self) -> Schema:
        """The schema without the defaults of sensitive arguments."""
        fields = dict(self.arguments.schema["properties"])
        for name in self.sensitive_args:
            if isinstance(fields[name], dict):
                fields[name] = {key: rule for key, rule in fields[name].items() if key != "default"}
        return {**self.arguments.schema, "properties": fields}


def checked_options(options: Options, parameters: Collection[str], open_ended: bool) -> dict[str, Any]:
    """The fields of an Action that come straight from the author's options."""
    for key in options.keys() - Options.__annotations__.keys():
        raise ConfigError(f"there is no option {key!r}.{suggest(key, Options.__annotations__)}")
    effect, timeout = options.get("effect", "external"), options.get("timeout")
    retries, idempotent = options.get("retries", 0), options.get("idempotent", False)
    if effect not in _EFFECTS:
        raise ConfigError(f"{effect!r} is no effect. Use 'read', 'write' or 'external'.")
    if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < float("inf")):
        raise ConfigError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if type(retries) is not int or retries < 0:
        raise ConfigError(f"retries must be a whole number, 0 or more, not {retries!r}.")
    if type(idempotent) is not bool:
        raise ConfigError(f"idempotent must be True or False, not {idempotent!r}.")
    if retries and effect != "read" and not idempotent:
        raise ConfigError(
            f"retries could repeat its {effect} effect. Add idempotent=True if that is safe, "
            "or effect='read' if it changes nothing."
        )
    errors = _several(options.get("errors", ()))
    for each in errors:
        built_in = isinstance(each, type) and getattr(builtins, each.__name__, None) is each
        if not (built_in and issubclass(each, Exception)):
            raise ConfigError(
                f"errors takes built-in exception types such as KeyError, and a snippet has no {each!r}. "
                "Catch it and raise CapabilityError with a message for the model."
            )
    operations = _several(options.get("operations", ()))
    for each in operations:
        if not (isinstance(each, str) and each.count(".") == 1):
            raise ConfigError(f"operations takes names such as 'fs.read', not {each!r}.")
    sensitive = options.get("sensitive", False)
    if sensitive is True and open_ended:
        raise ConfigError("sensitive=True can't cover arguments that have no declared name. List the names.")
    hidden = {*parameters, "return"} if sensitive is True else set(_several(sensitive or ()))
    for each in hidden - {*parameters, "return"}:
        raise ConfigError(f"sensitive names no argument {each!r}.{suggest(each, [*parameters, 'return'])}")
    return {
        "effect": effect,
        "timeout": timeout,
        "retries": retries,
        "idempotent": idempotent,
        "errors": errors,
        "operations": operations,
        "sensitive_args": frozenset(hidden & set(parameters)),
        "sensitive_result": "return" in hidden,
    }


def _several(given: Any) -> tuple[Any, ...]:
    one = isinstance(given, (str, type)) or not isinstance(given, Iterable)
    return (given,) if one else tuple(given)
