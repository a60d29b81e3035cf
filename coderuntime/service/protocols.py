"""All that the service asks of an agent, so that one on other machines can stand in for it."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from coderuntime import Capability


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
