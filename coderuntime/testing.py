"""Test a capability as a model would use it: from a real sandbox, through the real gate.

pytest loads this module at every start wherever coderuntime is installed, so it imports nothing of ours
until a test asks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coderuntime import CallRecord, Capability, Policy, Result, Session

    Recorded = Result | Iterable[Result | CallRecord]

__all__ = ["assert_called", "assert_denied", "assert_not_called", "assert_ok", "capability_session"]


def assert_ok(result: Result) -> Any:
    """The run succeeded. Gives its value."""
    __tracebackhide__ = True
    if not result.ok:
        raise AssertionError(f"The run ended as {result.status!r}:\n{result.observation}")
    return result.value


def assert_called(
    recorded: Recorded,
    name: str,
    args: Mapping[str, Any] | None = None,
    *,
    resource: str | None = None,
    status: str = "ok",
    times: int | None = None,
) -> CallRecord | None:
    """A call to `name` ended with `status`, at least once or exactly `times` times. Gives the first.

    Only the arguments listed in `args` are compared.
    """
    __tracebackhide__ = True
    calls = _calls(recorded)
    found = [call for call in _matching(calls, name, args, resource) if call.status == status]
    if not (bool(found) if times is None else len(found) == times):
        wanted = f"{'a call' if times is None else f'{times} of'} {_line(name, args, resource)}"
        raise _failure(f"Expected {wanted} with status {status!r}, found {len(found)}.", calls)
    return found[0] if found else None


def assert_denied(
    recorded: Recorded, name: str, args: Mapping[str, Any] | None = None, *, resource: str | None = None
) -> None:
    """Such a call was refused, and none like it went ahead."""
    __tracebackhide__ = True
    calls = _calls(recorded)
    assert_called(calls, name, args, resource=resource, status="denied")
    assert_not_called(calls, name, args, resource=resource)


def assert_not_called(
    recorded: Recorded, name: str, args: Mapping[str, Any] | None = None, *, resource: str | None = None
) -> None:
    """No such call went ahead. One that was denied or invalid does not count."""
    __tracebackhide__ = True
    calls = _calls(recorded)
    if any(call.status not in ("denied", "invalid") for call in _matching(calls, name, args, resource)):
        raise _failure(f"Expected no call {_line(name, args, resource)} to go ahead.", calls)


def _calls(recorded: Any) -> list[CallRecord]:
    items = [recorded] if hasattr(recorded, "calls") else recorded
    return [call for item in items for call in getattr(item, "calls", [item])]


def _matching(
    calls: list[CallRecord], name: str, args: Mapping[str, Any] | None, resource: str | None
) -> list[CallRecord]:
    # A name or an argument that can't match would let `assert_not_called` pass whatever happened.
    if name.count(".") != 1 or "*" in name:
        raise ValueError(f"Name one action as 'capability.action', not {name!r}.")
    named = [call for call in calls if call.name == name]
    bound = [call for call in named if call.status != "invalid"]
    for key in args or ():
        if bound and not any(key in call.args for call in bound):
            raise ValueError(f"No recorded call to {name} has an argument {key!r}.")
    return [
        call
        for call in named
        if (resource is None or resource in call.resources)
        and all(key in call.args and call.args[key] == value for key, value in (args or {}).items())
    ]


def _line(name: str, args: Mapping[str, Any] | None, resource: str | None) -> str:
    shown = ", ".join(f"{key}={value!r:.80}" for key, value in (args or {}).items())
    return f"{name}({shown})" + (f" on {resource}" if resource else "")


def _failure(problem: str, calls: list[CallRecord]) -> AssertionError:
    lines = [f"  {call.status}: {_line(call.name, call.args, ', '.join(call.resources))}" for call in calls]
    more = [f"  and {len(lines) - 30} more"] * (len(lines) > 30)
    return AssertionError(
        "\n".join([problem, "Recorded:" if calls else "No call was recorded.", *lines[:30], *more])
    )


def capability_session(tmp_path_factory: Any) -> Iterator[Callable[..., Session]]:
    """Open sessions on capabilities, logged to a temporary folder and closed when the test ends.

    `capability_session(*capabilities, policy=, labels=, context=, **options of Runtime)`.
    Without `policy`, every action of those capabilities is allowed.
    """
    import coderuntime

    def open_session(
        *capabilities: Capability,
        policy: Policy | None = None,
        labels: Mapping[str, str] | None = None,
        context: Any = None,
        **options: Any,
    ) -> Session:
        if policy is None:
            policy = coderuntime.Policy(allow=[f"{each.name}.*" for each in capabilities])
        options.setdefault("audit", tmp_path_factory.mktemp("audit"))
        runtime = opened.enter_context(coderuntime.Runtime(capabilities, policy=policy, **options))
        return opened.enter_context(runtime.session(labels=labels, context=context))

    with ExitStack() as opened:
        yield open_session


with suppress(ImportError):  # The assertions serve unittest too.
    import pytest

    capability_session = pytest.fixture(capability_session)
