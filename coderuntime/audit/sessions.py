"""What ran in a session, and how it ended."""

from dataclasses import dataclass, field

from coderuntime.audit import display
from coderuntime.core.errors import AuditError
from coderuntime.core.journal.calls import CallJoiner
from coderuntime.core.journal.reader import OnDamage, Record, read
from coderuntime.core.journal.store import StoredLog

STATE_AFTER = {"session.end": "finished", "run.pause": "paused"}
"""By a log's last event, apart from the `ASIDES`. Else it is unfinished."""
ERASE = "session.erase"
ASIDES = ("approval.decision", ERASE)
"""These come from outside a session, and leave it in the state that it was in."""


@dataclass(slots=True)
class SessionSummary:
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


def summarise(log: StoredLog, on_damage: OnDamage | None = None) -> SessionSummary:
    """Summarise a log. Damage shows in `state`, and goes to `on_damage` if there is one."""
    summary, joiner, event = SessionSummary(log.session), CallJoiner(), ""
    damage: list[AuditError] = []
    last = None
    for record in read(log, damage.append):
        summary.started = summary.started or record.text("ts")
        event = event if record.event in ASIDES else record.event
        last = last if record.event == ERASE else record  # Or erasing would put off its pruning.
        if (call := joiner.take(record)) is None:
            _add(summary, record)
        elif record is call.first:
            summary.calls += 1
        elif record is call.end:
            summary.refused += record.fields.get("status") == "denied"
            summary.unknown += record.fields.get("status") == "unknown"
    summary.ended, state = last.text("ts") if last else "", STATE_AFTER.get(event, "unfinished")
    live = state == "unfinished" and log.is_leased()
    for call in joiner.open.values():
        if call.start:
            summary.unknown += not live
        elif call.answer:
            summary.refused += call.answer.fields.get("approved") is False
    summary.state = "damaged" if damage else "live" if live else state
    if damage and on_damage:
        on_damage(damage[0])
    return summary


def parent_of(start: Record | None) -> str | None:
    return display.as_text(display.as_dict(start and start.fields.get("parent")).get("session"))


def labels_of(start: Record) -> dict[str, str]:
    labels = display.as_dict(display.field(start, "labels"))
    return {key: value if type(value) is str else display.literal(value) for key, value in labels.items()}


def run_outcome(end: Record) -> str:
    kind = display.as_text(display.as_dict(display.field(end, "error")).get("kind"))
    return kind or end.text("status")


def _add(summary: SessionSummary, record: Record) -> None:
    match record.event:
        case "session.start":
            summary.labels = labels_of(record)
            summary.parent = parent_of(record)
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
