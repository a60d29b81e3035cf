"""The application's say on each call. A hook may deny, ask or redact, and can never grant."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from coderuntime.core import logs
from coderuntime.core.errors import PermissionDenied
from coderuntime.core.policy import Decision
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


def hook_names(hooks: Iterable[Hook]) -> list[str]:
    """What the log calls them. A module's name depends on how it was loaded, so that is left out."""
    phases = ((phase, getattr(hook, phase)) for hook in hooks for phase in ("before", "after"))
    return [f"{phase} {_name(function)}" for phase, function in phases if function is not None]


def before(hooks: Iterable[Hook], view: Callable[[], Call], decision: Decision) -> Decision:
    """The decision, made stricter where a hook says so. Each hook gets a view of its own."""
    for hook in (each.before for each in hooks if each.before):
        call, rule = view(), f"hook {_name(hook)}"
        answer = _consult(hook, call)
        if isinstance(answer, Ask):
            decision = Decision("ask", rule, str(answer.reason))
        elif answer is not None:
            why = answer.reason if isinstance(answer, Deny) else "it must return None, Deny or Ask"
            return Decision("deny", rule, f"{rule} denies {call.name}: {why}")
    return decision


def after(hooks: Iterable[Hook], view: Callable[[], Call], result: Any) -> Any:
    for hook in (each.after for each in hooks if each.after):
        answer = _consult(hook, call := view(), result)
        if isinstance(answer, Redact):
            result = answer.value
        elif answer is not None:
            why = answer.reason if isinstance(answer, Deny) else "it must return None, Deny or Redact"
            raise PermissionDenied(f"{call.name} ran, but hook {_name(hook)} withholds its result: {why}")
    return result


def _name(function: object) -> str:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__))


def _consult(hook: Any, call: Call, *result: Any) -> object:
    try:
        return hook(call, *result)
    except _TooLarge as error:
        return Deny(f"it reads `{error}`, which is too large to show it. Write the file in smaller parts")
    except Exception as error:
        logs.logger().error("a hook failed", session=call.session_id, exc_info=error)
        return Deny(f"it failed with {type(error).__name__}")


class _TooLarge(BaseException):
    """Not an `Exception`, so that a hook can't take it for a missing argument."""


class Unseen(Mapping[str, Any]):
    """Arguments of which one is a stream. A hook that looked for words in its digest would find none."""

    def __init__(self, args: Mapping[str, Any], streamed: str | None) -> None:
        self._args, self._streamed = args, streamed

    def __getitem__(self, name: str) -> Any:
        if name == self._streamed:
            raise _TooLarge(name)
        return self._args[name]

    def __len__(self) -> int:
        return len(self._args)

    def __iter__(self) -> Iterator[str]:
        return iter(self._args)

    def __repr__(self) -> str:
        return repr(dict(self))


class Earlier(Sequence[CallRecord]):
    """The history without one call. Copied only if a hook reads it, or each call would cost its length."""

    def __init__(self, history: list[CallRecord], but: CallRecord | None) -> None:
        self._history, self._but = history, but

    @cached_property
    def _records(self) -> list[CallRecord]:
        return [each for each in self._history if each is not self._but]

    def __getitem__(self, index: Any) -> Any:
        return self._records[index]

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[CallRecord]:
        return iter(self._records)
