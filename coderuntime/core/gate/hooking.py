"""Consult the application's hooks."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

from coderuntime.core import logs
from coderuntime.core.errors import PermissionDenied
from coderuntime.core.gate.hooks import Ask, Call, Deny, Redact, rule_name
from coderuntime.core.gate.state import Invocation, Tenant
from coderuntime.core.policy.ledger import Decision
from coderuntime.core.results import CallRecord
from coderuntime.core.wire.values import decode, encode


def before(tenant: Tenant, call: Invocation) -> None:
    """Make the call's decision stricter where a hook says so."""
    for hook in (each.before for each in tenant.hooks if each.before):
        if call.decision.verdict == "deny":
            return
        answer, rule = _consult(tenant, hook, _view(tenant, call)), rule_name(hook)
        if isinstance(answer, Ask):
            call.decision = call.decision._replace(verdict="ask", rule=rule, reason=str(answer.reason))
        elif answer is not None:
            why = answer.reason if isinstance(answer, Deny) else "it must return None, Deny or Ask"
            call.decision = Decision("deny", rule, f"{rule} denies {call.name}: {why}")


def after(tenant: Tenant, call: Invocation, result: Any) -> Any:
    for hook in (each.after for each in tenant.hooks if each.after):
        answer = _consult(tenant, hook, _view(tenant, call), result)
        if isinstance(answer, Redact):
            result = answer.value
        elif answer is not None:
            why = answer.reason if isinstance(answer, Deny) else "it must return None, Deny or Redact"
            raise PermissionDenied(f"{call.name} ran, but {rule_name(hook)} withholds its result: {why}")
    return result


def _consult(tenant: Tenant, hook: Any, *args: Any) -> object:
    try:
        return hook(*args)
    except Exception as error:
        logs.logger().error("a hook failed", session=tenant.id, exc_info=error)
        return Deny(f"it failed with {type(error).__name__}")


def _view(tenant: Tenant, call: Invocation) -> Call:
    args = MappingProxyType(decode(encode(call.args, rich=True)))  # A hook can't change what was allowed.
    earlier = _Earlier(tenant.history, call.record)
    return Call(call.name, args, call.names, call.action.effect, tenant.labels, tenant.id, earlier)


class _Earlier(Sequence[CallRecord]):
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
