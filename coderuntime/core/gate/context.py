"""The `Context` that handlers receive."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coderuntime.authoring import Capability
from coderuntime.core.binding.context import Protected, Resource
from coderuntime.core.errors import PermissionDenied
from coderuntime.core.gate.state import Invocation, Scope, Tenant
from coderuntime.core.policy.ledger import Count, Decision


class CallContext:
    def __init__(self, tenant: Tenant, call: Invocation) -> None:
        self.tenant, self.call = tenant, call
        self.checks: list[dict[str, Any]] = []
        self.details: dict[str, Any] = {}
        self.counted: set[Count] = set()
        self.used_state = False
        self._cancelled: list[threading.Event] = []

    @property
    def session_id(self) -> str:
        return self.tenant.id

    @property
    def call_id(self) -> str:
        return f"{self.tenant.id}:{self.call.id}"

    @property
    def labels(self) -> Mapping[str, str]:
        return self.tenant.labels

    @property
    def context(self) -> Any:
        return self.tenant.context

    @property
    def deadline(self) -> float:
        timeout = self.call.action.timeout if self.call.known else None
        own = float("inf") if timeout is None else (self.call.started or time.monotonic()) + timeout
        return min(own, self.call.scope.deadline)

    @property
    def cancelled(self) -> threading.Event:
        if not self._cancelled:  # Made on demand; of two racing threads, both use the first.
            self._cancelled.append(threading.Event())
            if self.call.abandoned:
                self._cancelled[0].set()
        return self._cancelled[0]

    @property
    def state(self) -> dict[str, Any]:
        self.used_state = True
        return self.tenant.states.setdefault(self.call.capability.name, {})

    @property
    def state_dir(self) -> Path:
        home = self.tenant.state_home or self.tenant.log.path.with_suffix("")
        return home / "state" / self.call.capability.name

    @property
    def protected(self) -> Protected:
        return self.tenant.protected

    @property
    def resources(self) -> tuple[Resource, ...]:
        return self.call.resources

    @property
    def keeps_values(self) -> bool:
        return not self.tenant.log.digests_only

    def check(self, name: str, resource: str) -> bool:
        return self._check(name, resource).verdict == "allow"

    def require(self, name: str, resource: str) -> None:
        decision = self._check(name, resource)
        if decision.verdict == "ask":
            raise PermissionDenied(f"{name} on {resource} needs approval, so call {name} on it directly.")
        if decision.verdict != "allow":
            raise PermissionDenied(decision.reason)

    def ruling(self, name: str, resource: str) -> str | None:
        with self.tenant.log.lock:
            decision = self.tenant.ledger.decide(
                name, self._effect(name), self.call.args, ((name, resource),)
            )
        return None if decision.verdict == "deny" and decision.rule is None else decision.verdict

    def named(self, name: str, resource: str) -> bool:
        with self.tenant.log.lock:
            return self.tenant.ledger.named(name, resource)

    def note(self, **details: Any) -> None:
        self.details.update(details)

    def conceal(self, *secrets: str) -> None:
        with self.tenant.log.lock:
            self.tenant.log.secrets.add(secrets)

    def passed(self) -> list[tuple[str, str]]:
        return [(each["name"], each["resource"]) for each in self.checks if each["decision"] == "allow"]

    def _check(self, name: str, resource: str) -> Decision:
        call = self.call
        with self.tenant.log.lock:
            if call.abandoned or call.scope.stopped:  # Its checks could no longer reach the log.
                return Decision("deny", None, "the call has been abandoned.")
            need = (name, resource)
            decision = self.tenant.ledger.check(call.name, self._effect(name), call.args, need, self.counted)
            self.checks.append(
                {"name": name, "resource": resource, "decision": decision.verdict, "rule": decision.rule}
            )
        return decision

    def _effect(self, name: str) -> str | None:
        if entry := self.tenant.menu.entries.get(name):
            return entry[0].effect
        return "read" if name == "fs.read" else self.call.action.effect if self.call.known else "write"


def standalone_context(tenant: Tenant, capability: Capability, purpose: str) -> CallContext:
    """A context for what the application, not a snippet, asks of a capability."""
    call = Invocation(Scope(None, None), 0, f"{capability.name}.{purpose}", None, b"")
    call.capability = capability
    return CallContext(tenant, call)
