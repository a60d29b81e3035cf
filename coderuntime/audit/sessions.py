"""What ran in a session, and how it ended."""

import fcntl
from dataclasses import dataclass, field
from pathlib import Path

from coderuntime.audit import display
from coderuntime.audit.reader import OnDamage, Record, open_regular, read
from coderuntime.core.errors import AuditError

__all__ = ["Summary", "summarise"]


@dataclass(slots=True)
class Summary:
    """One session. `state` is `finished`, `live`, `paused`, `unfinished` or `damaged`.

    `outcome` is how its agent stopped, or else how its last run ended: `ok` or a kind of error.
    """

    session: str
    started: str = ""
    ended: str = ""
    state: str = "unfinished"
    outcome: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    parent: str | None = None
    children: list[str] = field(default_factory=list)
    runs: int = 0
    failed_runs: int = 0
    calls: int = 0
    refused: int = 0
    unknown: int = 0
    cpu_ms: float = 0
    wall_ms: float = 0
    peak_memory_mb: float = 0


def summarise(log: Path, on_damage: OnDamage | None = None) -> Summary:
    """Summarise a log. Damage shows in `state`, and goes to `on_damage` if there is one."""
    summary = Summary(log.stem)
    damage: list[AuditError] = []
    started: set[int | None] = set()
    asked: dict[int | None, bool] = {}  # Calls that have not started, and whether they were refused.
    state = "unfinished"
    for record in read(log, damage.append):
        event = record.event
        summary.started = summary.started or record.text("ts")
        summary.ended = record.text("ts")
        state = next_state(state, event)
        if event == "call.start":
            summary.calls += 1
            started.add(record.integer("call"))
            asked.pop(record.integer("call"), None)
        elif event == "call.end":
            started.discard(record.integer("call"))
            summary.refused += record.text("status") == "denied"
            summary.unknown += record.text("status") == "unknown"
        elif event in ("approval.request", "approval.decision"):
            asked[record.integer("call")] = record.fields.get("approved") is False
        else:
            _add(summary, record)
    summary.calls += len(asked)
    summary.refused += sum(asked.values())
    live = state == "unfinished" and running(log)
    summary.unknown += 0 if live else len(started)
    summary.state = "damaged" if damage else "live" if live else state
    if damage and on_damage:
        on_damage(damage[0])
    return summary


def next_state(state: str, event: str) -> str:
    """Where a session stands after one more record: `finished`, `paused` or `unfinished`."""
    if event == "session.end":
        return "finished"
    if event == "run.pause":
        return "paused"
    return state if event == "approval.decision" else "unfinished"


def running(log: Path) -> bool:
    """Whether a process holds the log open for writing."""
    try:
        with open_regular(log) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def labels_of(start: Record) -> dict[str, str]:
    labels = display.as_dict(display.field(start, "labels"))
    return {key: value if type(value) is str else display.literal(value) for key, value in labels.items()}


def run_outcome(end: Record) -> str:
    kind = display.as_text(display.as_dict(display.field(end, "error")).get("kind"))
    return kind or end.text("status")


def _add(summary: Summary, record: Record) -> None:
    match record.event:
        case "session.start":
            summary.labels = labels_of(record)
            summary.parent = display.as_text(display.as_dict(record.fields.get("parent")).get("session"))
        case "session.child":
            summary.children.append(record.text("child"))
        case "run.start":
            summary.runs += 1
            summary.outcome = ""
        case "run.end":
            summary.outcome = run_outcome(record)
            summary.failed_runs += record.text("status") != "ok"
            summary.cpu_ms = min(summary.cpu_ms + abs(record.number("cpu_ms") or 0), 1e18)
            summary.wall_ms = min(summary.wall_ms + abs(record.number("wall_ms") or 0), 1e18)
            summary.peak_memory_mb = max(summary.peak_memory_mb, record.number("peak_memory_mb") or 0)
        case "agent.end":
            summary.outcome = f"agent {record.text('stop_reason') or 'ended'}"
