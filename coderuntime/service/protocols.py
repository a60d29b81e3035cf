"""All that the service asks of a runtime, so that a pool on other machines can stand in for one."""

import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from coderuntime import Approval, Capability, Changes, Event, Limits, Policy, Result

OnEvent = Callable[[Event], Any]


class SessionLike(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def open_run(self) -> bool: ...
    def run(self, code: str, *, inputs: Mapping[str, Any] | None, on_event: OnEvent | None) -> Result: ...
    def proceed(self, *, on_event: OnEvent | None) -> Result: ...
    def abandon(self) -> Result: ...
    def cancel(self) -> None: ...
    def reset(self) -> None: ...
    def changes(self) -> Changes: ...
    def commit(self) -> Changes: ...
    def discard(self) -> None: ...
    def close(self) -> None: ...


class RuntimeLike(Protocol):
    """Its sessions pause for approval, and this process can read their logs in `audit`."""

    @property
    def audit(self) -> Path: ...
    @property
    def limits(self) -> Limits: ...
    def session(
        self,
        *,
        id: str,
        labels: Mapping[str, str],
        capabilities: Iterable[Capability],
        policy: Policy | None,
        limits: Limits | None,
    ) -> SessionLike: ...
    def resume(self, session_id: str, *, capabilities: Iterable[Capability]) -> SessionLike: ...
    def decide(self, session_id: str, request_id: str, approval: Approval) -> None: ...


class AgentOutcome(Protocol):
    def to_data(self) -> dict[str, Any]: ...


class AgentLike(Protocol):
    """`session` is one that the runtime beside it made."""

    @property
    def capabilities(self) -> tuple[Capability, ...]: ...
    def run(
        self,
        task: str,
        *,
        session: Any,
        inputs: Mapping[str, Any] | None,
        on_event: Callable[[Any], object],
        cancel: threading.Event,
    ) -> AgentOutcome: ...
    def resume(
        self, session: Any, *, on_event: Callable[[Any], object], cancel: threading.Event
    ) -> AgentOutcome: ...
