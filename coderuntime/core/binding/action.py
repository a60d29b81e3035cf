"""What the core knows of an action, and of the capability that offers it."""

import hashlib
import json
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from coderuntime.core.binding.arguments import Arguments, Mismatch
from coderuntime.core.binding.context import Resource
from coderuntime.core.binding.schemas import Schema, rewrite
from coderuntime.core.errors import InvalidCall
from coderuntime.core.results import Effect

Bound = Callable[[Mapping[str, Any], Any], Any]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Action:
    """`invoke`, `resolve` and `preview` take what `bind` returned, and the call's Context.

    The `write_` functions give what the model reads. Calls are checked against `arguments` alone.
    """

    name: str
    description: str
    brief: str | None
    """What the prompt says in place of the description."""
    area: str | None
    """What an overview of a large menu counts it under."""
    arguments: Arguments
    returns: Schema | None
    invoke: Bound
    is_async: bool
    needs_context: bool
    resolve: Callable[[Mapping[str, Any], Any], tuple[Resource, ...]] | None
    preview: Callable[[Mapping[str, Any], Any], str] | None
    effect: Effect
    timeout: float | None
    retries: int
    idempotent: bool
    errors: tuple[type[Exception], ...]
    operations: tuple[str, ...]
    sensitive_args: frozenset[str]
    sensitive_result: bool
    names_only: bool
    added: tuple[str, ...]
    """Optional parameters that came after a release, the oldest first."""
    unlisted: tuple[str, ...]
    """Optional parameters that no model is told of."""
    streams: str | None
    """The parameter that a file's size and digest may stand in, for content that `ctx.sent_blocks` gives."""
    write_schema: Callable[["Action"], Schema]
    write_stub: Callable[["Action"], str]
    write_refusal: Callable[["Action", Mismatch], str]
    tool_name: str | None = None
    """The name that it had in a tool list."""
    max_items: int | None = None
    """The most that an iterator in its result may give."""

    def __repr__(self) -> str:
        return f"<Action {self.name}>"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, with defaults and lossless coercions. Raises InvalidCall."""
        try:
            return self.arguments.bind(args, kwargs)
        except Mismatch as mismatch:
            raise InvalidCall(self.write_refusal(self, mismatch)) from None

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.arguments.spellings)

    @property
    def open_ended(self) -> bool:
        return self.arguments.open_ended

    @cached_property
    def schema(self) -> Schema:
        """Standard JSON Schema of the arguments."""
        return self.write_schema(self)

    @cached_property
    def stub(self) -> str:
        """The signature, then the description and notes on the arguments, indented."""
        return self.write_stub(self)

    @property
    def signature(self) -> str:
        return self.stub.partition("\n")[0]

    @cached_property
    def fingerprint(self) -> str:
        """Changes when a recorded call might mean something else. Rewording a docstring does not."""
        return self.fingerprint_without((), self.effect)

    def accepts(self, fingerprint: str) -> bool:
        """Whether a call that was recorded under `fingerprint` still means the same."""
        earlier = (self.fingerprint_without(self.added[at:], self.effect) for at in range(len(self.added)))
        return fingerprint == self.fingerprint or fingerprint in earlier

    def fingerprint_without(self, absent: Collection[str], effect: Effect) -> str:
        """That of an action with this effect, and without those parameters."""
        schema = {**self.schema, "properties": _without(self.schema["properties"], absent)}
        if absent and "$defs" in schema:
            schema = _without_unused(schema)
        bare = rewrite(schema, lambda node: _without(node, ["description"]))
        parameters = [name for name in self.parameters if name not in absent]
        text = json.dumps([effect, parameters, bare], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def _without_unused(schema: Schema) -> Schema:
    """Without the definitions that nothing refers to."""
    rest, used = _without(schema, ["$defs"]), dict[str, Any]()
    for _ in schema["$defs"]:
        text = json.dumps([rest, used])
        used = {name: each for name, each in schema["$defs"].items() if f'"#/$defs/{name}"' in text}
    return {**rest, "$defs": used} if used else rest


def _without(fields: Schema, keys: Collection[str]) -> Schema:
    return {key: rule for key, rule in fields.items() if key not in keys}


class Provider(Protocol):
    """What the core needs of a `Capability`."""

    name: str
    description: str
    settings: dict[str, Any]
    slots: threading.Semaphore | None
    stage: Any
    """None, or what has `changes`, `commit` and `discard` for the writes that it holds back."""
    root: Path | None
    sources: list[Path]
    secret_files: list[Path]
    """Hidden from every capability."""
    actions_version: int
    """Zero if its actions never change. Otherwise it grows after each change."""
    modules: Mapping[str, str]
    """Source that snippets may import, by the path of its file."""
    start_hooks: list[Callable[..., Any]]
    close_hooks: list[Callable[..., Any]]
    restore_hooks: list[Callable[..., Any]]
    join_hooks: list[Callable[..., Any]]

    @property
    def actions(self) -> Mapping[str, Action]: ...
