"""What a run gives back, and what an approver is asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from coderuntime.core.pictures import Output

Effect = Literal["read", "write", "external"]
Status = Literal["ok", "error", "paused"]
CallStatus = Literal["running", "ok", "error", "denied", "invalid", "unknown"]
ErrorKind = Literal[
    "syntax",
    "restricted",
    "exception",
    "denied",
    "invalid_call",
    "capability",
    "timeout",
    "memory",
    "budget",
    "cancelled",
    "crashed",
    "audit",
]


@dataclass(frozen=True, slots=True)
class RunError:
    """Why a run failed. `retryable` says that the same code might succeed if run again."""

    kind: ErrorKind
    type: str
    message: str
    line: int | None = None
    traceback: str = ""
    retryable: bool = False


@dataclass(slots=True)
class CallRecord:
    """One call through the gate. Arguments past 16 KiB, or 4 MiB in a run, are `{"$sha256": ...}`."""

    call: int
    name: str
    args: Mapping[str, Any]
    resources: tuple[str, ...]
    effect: Effect | None
    line: int | None
    decision: Literal["allow", "ask", "deny", "invalid"]
    rule: str | None = None
    status: CallStatus = "running"
    duration_ms: float = 0.0
    error: str | None = None
    remark: str | None = None


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    """A call that waits for a yes or no. `preview` is the capability's account of it, such as a diff."""

    id: str
    session_id: str
    labels: Mapping[str, str]
    name: str
    args: Mapping[str, Any]
    resources: tuple[str, ...]
    rule: str | None
    line: int | None
    expires_at: datetime
    reason: str = ""
    source: str = ""
    preview: str = ""


@dataclass(frozen=True, slots=True)
class Approval:
    """An approver's answer. `channel` says how it arrived, for the log."""

    approved: bool
    by: str | None = None
    reason: str = ""
    channel: str | None = None


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened during a run: `text` for output, `call` for the start or end of a call.

    A handler's `progress` has both, and `done` and `total` if the handler gave them. A `picture` that has
    just been shown is the one item of `outputs`, and only a listener in `WithPictures` gets it.
    """

    kind: Literal["stdout", "stderr", "call.start", "call.end", "progress", "picture"]
    text: str = ""
    call: CallRecord | None = None
    done: float | None = None
    total: float | None = None
    outputs: tuple[Output, ...] = ()


@dataclass(frozen=True, slots=True)
class Recovery:
    """How a session got its variables back: from the `checkpoint` after that run, then `replayed` runs.

    The `lost` variables are undefined now. The `uncertain` ones were made again by code that depends on
    `cause`, and may differ. `fallback` says why the newest checkpoint was not enough, if it was not.
    """

    checkpoint: int | None = None
    replayed: int = 0
    lost: tuple[str, ...] = ()
    uncertain: tuple[str, ...] = ()
    cause: str = ""
    fallback: str = ""
    seconds: float = 0


@dataclass(slots=True)
class Result:
    """The outcome of a run. `observation` is the text to give the model.

    `finished` is true when the snippet ended itself with `__finish__(value)`. `outputs` are the pictures
    that it showed, in order. `recovery` is set on the first result after some variables did not come back.
    If the last value can't leave the worker, `value` is None and `value_repr` is how it is shown.
    """

    status: Status
    value: Any = None
    stdout: str = ""
    stderr: str = ""
    error: RunError | None = None
    calls: list[CallRecord] = field(default_factory=list)
    state_lost: bool = False
    pending: list[ApprovalRequest] = field(default_factory=list)
    observation: str = ""
    session_id: str = ""
    finished: bool = False
    outputs: list[Output] = field(default_factory=list)
    recovery: Recovery | None = None
    value_repr: str = ""

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True, slots=True)
class FileChange:
    """One staged file. `before` and `after` are SHA-256 digests, None where there is no file."""

    path: str
    before: str | None
    after: str | None
    diff: str
