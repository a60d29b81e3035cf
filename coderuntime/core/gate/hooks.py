"""The application's say on each call. A hook may deny, ask or redact, and can never grant."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coderuntime.core.errors import ConfigError
from coderuntime.core.results import CallRecord, Effect


@dataclass(frozen=True, slots=True)
class Call:
    """A call that the policy permits. `earlier` has the session's other calls, running ones included."""

    name: str
    args: Mapping[str, Any]
    resources: tuple[str, ...]
    effect: Effect
    labels: Mapping[str, str]
    session_id: str
    earlier: Sequence[CallRecord]


@dataclass(frozen=True, slots=True)
class Deny:
    """Before a call, refuse it. After one, withhold its result."""

    reason: str


@dataclass(frozen=True, slots=True)
class Ask:
    """Put the call to the approver."""

    reason: str


@dataclass(frozen=True, slots=True)
class Redact:
    """Give the snippet, and the log, this value in place of the result."""

    value: Any


Before = Callable[[Call], Deny | Ask | None]
After = Callable[[Call, Any], Redact | Deny | None]


@dataclass(frozen=True, slots=True)
class Hook:
    """Plain functions. One that raises, or returns anything but the above or None, denies."""

    before: Before | None = None
    after: After | None = None


def as_hooks(hooks: Iterable[Hook | Before]) -> tuple[Hook, ...]:
    found = tuple(hook if isinstance(hook, Hook) else Hook(before=hook) for hook in hooks)
    for function in (each for hook in found for each in (hook.before, hook.after) if each is not None):
        is_async = getattr(getattr(function, "__code__", None), "co_flags", 0) & 0x80
        if not callable(function) or is_async:
            raise ConfigError(f"The hook {function!r} must be a plain function, or a Hook of two.")
    return found


def rule_name(function: object) -> str:
    return f"hook {getattr(function, '__name__', type(function).__name__)}"
