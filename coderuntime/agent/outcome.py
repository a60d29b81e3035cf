"""What an agent reports, as it works and when it stops."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from coderuntime import ApprovalRequest, CallRecord, Output
from coderuntime.agent.model import Usage
from coderuntime.serialize import request_to_json

StopReason = Literal[
    "finished", "max_steps", "budget", "timeout", "repeating", "paused", "cancelled", "model_error"
]
EventKind = Literal[
    "request",
    "text",
    "reasoning",
    "retry",
    "code",
    "stdout",
    "stderr",
    "call.start",
    "call.end",
    "progress",
    "picture",
    "observation",
    "check",
    "end",
]


@dataclass(frozen=True, slots=True)
class CheckResult:
    """How one check of the goal came out."""

    name: str
    outcome: Literal["passed", "failed", "unchecked"]
    detail: str = ""


@dataclass(frozen=True, slots=True)
class AgentResult:
    """How a task ended. `finished` means that the model said so; `verified` is the evidence.

    `answer` is None unless the agent finished. `error` says in one line why it stopped otherwise.
    """

    answer: str | None
    stop_reason: StopReason
    usage: Usage
    steps: int
    session_id: str
    checks: tuple[CheckResult, ...] = ()
    error: str | None = None
    pending: tuple[ApprovalRequest, ...] = ()

    @property
    def verified(self) -> bool | None:
        """True if every check passed, False if one failed, and None if any was not made or none set."""
        outcomes = {check.outcome for check in self.checks}
        return False if "failed" in outcomes else True if outcomes == {"passed"} else None

    @property
    def ok(self) -> bool:
        """The agent finished, and passed whatever checks it had."""
        return self.stop_reason == "finished" and (not self.checks or self.verified is True)

    def to_data(self) -> dict[str, Any]:
        """The result as JSON data, as `--json` prints it."""
        return {
            "answer": self.answer,
            "stop_reason": self.stop_reason,
            "error": self.error,
            "verified": self.verified,
            "checks": [dataclasses.asdict(check) for check in self.checks],
            "usage": dataclasses.asdict(self.usage),
            "steps": self.steps,
            "session_id": self.session_id,
            "pending": [request_to_json(request) for request in self.pending],
        }


@dataclass(frozen=True, slots=True)
class AgentEvent:
    """Something that happened in `step`. A `retry` voids the text that the step had streamed so far.

    The events of calls carry `call`, and `end`, which is always last, carries `result`.
    An `observation` carries the pictures that were shown, as `outputs`.
    `progress` and `picture` are as in `Event`.
    """

    kind: EventKind
    step: int
    text: str = ""
    call: CallRecord | None = None
    result: AgentResult | None = None
    outputs: tuple[Output, ...] = ()
    done: float | None = None
    total: float | None = None
