"""What the three protocols share: their options, their interface, and checked reading of a server's JSON."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from coderuntime.agent.model import Delta, Message, Reply, Request

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class RequestOptions:
    """The settings that shape a request's body."""

    model: str
    dialect: str
    stream: bool
    effort: str | None
    max_tokens: int | None
    temperature: float | None
    limit_field: str = "max_tokens"
    """What a chat server calls the longest reply."""
    asks_usage: bool = True
    """Whether a chat server takes `stream_options`."""


class MalformedReply(Exception):
    """The server's JSON is not what the protocol says."""


class Unfinished(Exception):
    """The stream ended before the reply did."""


class Reported(Exception):
    """The server sent an error, with status 200 or in mid-stream."""

    def __init__(self, error: Any) -> None:
        self.error = error


class ReplyReader(Protocol):
    """Builds one reply, from a whole body or from a stream's events."""

    done: bool

    def whole(self, body: Json) -> None: ...

    def event(self, event: Json) -> None: ...

    def reply(self) -> Reply: ...


@dataclass(frozen=True, slots=True)
class Wire:
    """One protocol."""

    path: str
    body: Callable[[Request, RequestOptions], Json]
    reader: Callable[[Callable[[Delta, str], None]], ReplyReader]
    headers: Mapping[str, str] = field(default_factory=dict)


def text(source: Json, key: str) -> str:
    return str(_typed(source, key, str) or "")


def count(source: Json, key: str) -> int:
    """A token count. A strange one is no reason to lose a reply."""
    value = source.get(key)
    return value if type(value) is int and 0 <= value < 1 << 40 else 0


def table(source: Json, key: str) -> Json:
    return _typed(source, key, dict) or {}


def tables(source: Json, key: str) -> list[Json]:
    items: list[Json] = _typed(source, key, list) or []
    if not all(isinstance(item, dict) for item in items):
        raise MalformedReply(f"`{key}` holds something other than objects")
    return items


def _typed(source: Json, key: str, kind: type) -> Any:
    value = source.get(key)
    if value is not None and not isinstance(value, kind):
        raise MalformedReply(f"`{key}` is {type(value).__name__}, not {kind.__name__}")
    return value


def joined(parts: list[str]) -> str:
    """Join fragments, mending a surrogate pair that was split between two."""
    return "".join(parts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def keep_native(protocol: str, value: Any) -> str:
    return f"{protocol}:{json.dumps(value)}"


def native(protocol: str, message: Message) -> Any:
    """What `keep_native` kept. None if another protocol made it, as after a resume on another endpoint."""
    source, _, kept = message.native.partition(":")
    return json.loads(kept) if source == protocol else None


def without_none(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
