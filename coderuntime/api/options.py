"""Check what an application passes to a runtime, a session or what is built on them."""

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from coderuntime.authoring import Capability
from coderuntime.core.errors import ConfigError
from coderuntime.core.gate.hooks import Before, Hook
from coderuntime.core.gate.state import Approver

SAME: Any = object()
"""For an approver: the runtime's."""


def new_id() -> str:
    """For a session that was given none. These sort by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(6).hex()}"


def terms(context: Any, capabilities: Iterable[Capability], approver: Any) -> dict[str, Any]:
    """What a session is given beyond its runtime, under the names of its state."""
    given = {"context": context, "own": as_capabilities(capabilities)}
    return given if approver is SAME else given | {"approver": as_approver(approver)}


def as_capabilities(given: Any) -> list[Capability]:
    for each in (found := several(given)):
        if not isinstance(each, Capability):
            raise ConfigError(f"{each!r} is no Capability. Wrap objects with Capability.from_object.")
    return found


def several(given: Any) -> list[Any]:
    """One thing where a list is expected counts as a list of it: `imports="pandas"` is no list of letters."""
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def expect(value: Any, kind: type[Any]) -> Any:
    if value is not None and not isinstance(value, kind):
        raise ConfigError(f"{kind.__name__.lower()} must be a {kind.__name__}, not {type(value).__name__}.")
    return value


def one_of(name: str, value: str | None, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(filter(None, choices))}, not {value!r}.")


def positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise ConfigError(f"{name} must be a number above zero, not {value!r}.")


def as_approver(approver: Any) -> Approver | str | None:
    if not (approver is None or approver == "pause" or callable(approver)):
        raise ConfigError(f'approver must be a function or "pause", not {approver!r}.')
    return approver  # type: ignore[no-any-return]


def as_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (labels or {}).items():
        if not isinstance(name, str) or not isinstance(value, (str, int)):
            raise ConfigError(f"The label {name!r} must be text, with a text value, not {value!r}.")
    return {name: str(value) for name, value in (labels or {}).items()}


def as_timezone(name: Any) -> str | None:
    if name is None:
        return None
    from coderuntime.worker import timezones

    name = getattr(name, "key", name)  # A ZoneInfo.
    if not isinstance(name, str):
        raise ConfigError(f"timezone must be a name, such as 'Asia/Tokyo', not {name!r}.")
    if name not in timezones.known():
        raise ConfigError(timezones.not_known(name))
    return name


def as_hooks(hooks: Iterable[Hook | Before]) -> tuple[Hook, ...]:
    found = tuple(hook if isinstance(hook, Hook) else Hook(before=hook) for hook in hooks)
    for function in (each for hook in found for each in (hook.before, hook.after) if each is not None):
        is_async = getattr(getattr(function, "__code__", None), "co_flags", 0) & 0x80
        if not callable(function) or is_async:
            raise ConfigError(f"The hook {function!r} must be a plain function, or a Hook of two.")
    return found
