"""The `Context` that handlers receive."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from coderuntime.core.binding.action import Provider
from coderuntime.core.binding.context import Protected, Resource, usual_effect
from coderuntime.core.errors import CapabilityError, PermissionDenied
from coderuntime.core.gate import records
from coderuntime.core.gate.failures import without_secrets
from coderuntime.core.gate.run import Invocation, Run
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.storage import SessionStorage
from coderuntime.core.limits import Limits
from coderuntime.core.policy import Check, CountedCall, Decision
from coderuntime.core.results import Event

_REPORT_CHARS, _REPORTS_AT_ONCE, _SECONDS_PER_REPORT = 300, 10, 0.25


class CallContext:
    _reports_paid_at = 0.0
    """When the reports so far would have been sent at the steady rate."""
    _reported_last = False

    def __init__(self, session: SessionState, call: Invocation, usage: CountedCall) -> None:
        self.session, self.call, self._usage = session, call, usage
        self.checks: list[dict[str, Any]] = []
        self.checks_logged = 0
        self.details: dict[str, Any] = {}
        self.remarked = ""
        self.used_state = False
        self.places: list[str] = []
        """Where a replay may find the file that was lent."""
        self._cancelled: list[threading.Event] = []

    @property
    def session_id(self) -> str:
        return self.session.id

    @property
    def call_id(self) -> str:
        return f"{self.session.id}:{self.call.id}"

    @property
    def labels(self) -> Mapping[str, str]:
        return self.session.labels

    @property
    def context(self) -> Any:
        return self.call.run.context

    @property
    def limits(self) -> Limits:
        return self.session.limits

    @property
    def deadline(self) -> float:
        timeout = self.call.action.timeout if self.call.known else None
        own = float("inf") if timeout is None else (self.call.started or time.monotonic()) + timeout
        return min(own, self.call.run.deadline)

    @property
    def cancelled(self) -> threading.Event:
        if not self._cancelled:  # Made on demand; of two racing threads, both use the first.
            self._cancelled.append(threading.Event())
            self.call.token.watch(self._cancelled[0].set)
        return self._cancelled[0]

    @property
    def state(self) -> dict[str, Any]:
        self.used_state = True
        return self.session.memory.states.setdefault(self.call.capability.name, {})

    @property
    def state_dir(self) -> Path:
        return self.session.memory.log.log.state_folder / self.call.capability.name

    @property
    def storage(self) -> SessionStorage:
        return self.session.memory.storage(self.call.capability.name)

    @property
    def protected(self) -> Protected:
        return self.session.menu.protected

    @property
    def resources(self) -> tuple[Resource, ...]:
        return self.call.resources

    @property
    def keeps_values(self) -> bool:
        return not (self.session.log.digests_only or self.session.log.encrypted)

    def check(self, name: str, resource: str) -> bool:
        return self._check(name, resource).verdict == "allow"

    def require(self, name: str, resource: str) -> None:
        decision = self._check(name, resource)
        if decision.verdict == "ask":
            raise PermissionDenied(f"{name} on {resource} needs approval, so call {name} on it directly.")
        if decision.verdict != "allow":
            raise PermissionDenied(self.session.shared.explained(decision))

    def ruling(self, name: str, resource: str) -> str | None:
        check = self._question(name, resource)._replace(name=name)
        with self.session.memory.lock:
            decision = self.session.ledger.decide_check(self._usage, check, keep=False)
        return None if decision.verdict == "deny" and decision.rule is None else decision.verdict

    def named(self, name: str, resource: str) -> bool:
        with self.session.memory.lock:
            return self.session.ledger.named(name, resource)

    def note(self, **details: Any) -> None:
        self.details.update(details)

    def remark(self, text: str) -> None:
        self.remarked = str(text)

    def progress(self, done: float | None = None, total: float | None = None, message: str = "") -> None:
        done, total = _finite(done), _finite(total)
        call, now = self.call, time.monotonic()
        if call.run.on_event is None or not call.started or self._usage.status or call.token.reason:
            return
        if done is not None and done == total and not self._reported_last:
            self._reported_last = True
        elif self._reports_paid_at - now > (_REPORTS_AT_ONCE - 1) * _SECONDS_PER_REPORT:
            return
        self._reports_paid_at = max(self._reports_paid_at, now) + _SECONDS_PER_REPORT
        count = "" if done is None else " of ".join(f"{x:.12g}" for x in (done, total) if x is not None)
        text = without_secrets(self.session, call.run, ": ".join(filter(None, (count, str(message or "")))))
        call.run.emit(Event("progress", text[:_REPORT_CHARS] or "working", replace(call.record), done, total))

    def keep(self, make: Callable[[], Any]) -> Any:
        kept, key = self.session.kept, (self.call.capability, make)
        if key not in kept and kept.setdefault(key, made := make()) is not made:
            made.close()  # Another thread was quicker.
        return kept[key]

    def conceal(self, *secrets: str) -> None:
        self.session.log.scrubber.add(secrets, seen=False)

    def holds_secret(self, data: str | bytes) -> bool:
        return self.session.log.scrubber.scrub(data) != data  # type: ignore[type-var]

    def reserve(self, size: int) -> None:
        if self.call.started and not self._usage.status:
            self.call.run.allowance.take(self.call, size)

    def exceed(self, message: str) -> NoReturn:
        self.call.run.fail("budget", message)
        raise CapabilityError(message)

    @property
    def can_lend(self) -> bool:
        watched = any(hook.after for hook in self.session.shared.hooks)
        return (
            bool(self.call.files and self.call.files.borrows) and self.session.sandbox.native and not watched
        )

    def lend(self, file: BinaryIO, sha256: str, *other_places: str | Path) -> dict[str, Any]:
        if not self.can_lend or self.call.token.reason:
            raise CapabilityError(f"{self.call.name} can't hand over a file here.")
        path, size = self.session.sandbox.descriptors.lend(file, sha256)
        self.places = [*dict.fromkeys([path, *map(str, other_places)])]
        return {"size": size, "sha256": sha256}

    def sent_blocks(self) -> Iterator[bytes]:
        files, descriptors = self.call.files, self.session.sandbox.descriptors
        if files is None or files.scratch not in descriptors.scratch:
            raise CapabilityError(f"No file came with this call of {self.call.name}.")
        sent = self.call.args[self.call.action.streams or ""]
        return descriptors.blocks(files.scratch, files.start, sent["size"], sent["sha256"])

    def _question(self, name: str, resource: str) -> Check:
        entry = self.session.menu.entries.get(name)
        effect = entry[0].effect if entry else usual_effect(name, self._usage.effect)
        return self._usage.check(name, resource, effect)

    def _check(self, name: str, resource: str) -> Decision:
        session, call, usage = self.session, self.call, self._usage
        check = self._question(name, resource)
        with session.memory.lock:
            if call.token.reason or usage.status:  # Its checks could no longer reach the log.
                return Decision("deny", None, "the call has been abandoned.")
            decision = session.ledger.decide_check(usage, check, keep=call.known)
            if not call.known:  # The application's own request has no record, and so counts for nothing.
                return decision
            entry = {"name": name, "resource": resource, "decision": decision.verdict, "rule": decision.rule}
            if check.effect != usual_effect(name, usage.effect):
                entry["effect"] = check.effect
            self.checks.append(entry)
            if not session.ledger.remembers:
                return decision
            if decision.verdict == "allow":
                usage.checks.append(check)
            drew = session.ledger.apply(usage)
            if call.id not in call.run.open:  # The gate logs these when it has logged the intent.
                return decision
            session.memory.checking.add(call)
            if not drew and usage.effect == "read":
                return decision
            records.write_checks(call)
        session.log.commit(durable=drew and usage.effect != "read")  # Or a crash would undo the check.
        return decision


def standalone_context(session: SessionState, capability: Provider, purpose: str) -> CallContext:
    """A context for what the application, not a snippet, asks of a capability."""
    run, name = Run(session.context), f"{capability.name}.{purpose}"
    call = Invocation(run, run.token, 0, name, None, b"", capability=capability)
    return CallContext(session, call, CountedCall(name, "write", {}, ()))


def _finite(number: float | None) -> float | None:
    try:
        return float(number) if number is not None and math.isfinite(number) else None
    except OverflowError:
        return None
