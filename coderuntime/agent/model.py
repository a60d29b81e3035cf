"""The model protocol: what an agent sends, and what it gets back, whatever the API."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from coderuntime import CodeRuntimeError, Output

Stop = Literal["end", "length", "refusal", "pause"]
Delta = Literal["text", "reasoning", "retry"]


class ModelError(CodeRuntimeError):
    """The model gave no usable reply. `overflow` says that the request exceeded its context window."""

    def __init__(self, message: str, *, overflow: bool = False) -> None:
        super().__init__(message)
        self.overflow = overflow


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens used. The input count includes cached tokens, and the output count includes reasoning.

    `estimated` is true when an endpoint reported nothing and characters were counted instead.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    requests: int = 0
    estimated: bool = False

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.requests + other.requests,
            self.estimated or other.estimated,
        )


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call as the model wrote it: `arguments` is text, and need not be valid JSON."""

    name: str
    arguments: str
    id: str = ""


@dataclass(frozen=True, slots=True)
class Reply:
    """One answer from a model. `native` is opaque text that comes back on this turn's `Message`."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop: Stop = "end"
    usage: Usage = field(default_factory=Usage)
    reasoning: str = ""
    native: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of the conversation. `observed` marks the outcome of an action, whatever its role.

    `outputs` are the pictures that the action showed, for the model to see after `content`.
    """

    role: Literal["user", "assistant", "tool"]
    content: str
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    error: bool = False
    observed: bool = False
    reasoning: str = ""
    native: str = ""
    outputs: tuple[Output, ...] = ()


def _ignore(*_: str) -> None:
    pass


@dataclass(frozen=True, slots=True)
class Request:
    """What a model is asked. Each of `tools` has `name`, `parameters` and mostly `description`.

    The first `edited` messages date from before the last compaction. Call `on_delta` as text arrives,
    and `conceal` with any credential that must stay out of the log.
    """

    system: str
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    force_tool: bool = False
    edited: int = 0
    on_delta: Callable[[Delta, str], None] = _ignore
    conceal: Callable[[str], None] = _ignore


class Model(Protocol):
    """Any object with this method, `def` or `async def`. A `name` attribute, if it has one, is logged."""

    def complete(self, request: Request) -> Reply | Awaitable[Reply]: ...
