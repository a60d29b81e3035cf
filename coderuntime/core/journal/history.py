"""A session's log, read back as the runs and calls that a resume needs."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from coderuntime.core.errors import AuditError
from coderuntime.core.journal.calls import CallJoiner, LoggedCall
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.results import ApprovalRequest

_SOURCE_CHARS = 2000
"""How much of its line a request quotes. One line can make thousands of requests."""


@dataclass(slots=True, eq=False)
class LoggedRun:
    start: Record
    offer: Record
    """The record whose `menu` is what `help` showed at the time."""
    calls: dict[int, LoggedCall] = field(default_factory=dict)
    tapes: list[Record] = field(default_factory=list)
    resumed: Record | None = None
    """The `session.resume` that made the variables which it began with, if it was the first to use them."""
    paused: bool = False
    end: Record | None = None

    @property
    def has_code(self) -> bool:
        """Whether a worker ran it."""
        return "tool" not in self.start.fields and not (self.end and self.end.fields.get("skipped"))

    @property
    def arguments(self) -> Record:
        """The record that has a JSON tool call's `args`. Only the call's own has long or sensitive ones."""
        call = next(iter(self.calls.values()), None)
        return call.intent if call and self.start.is_withheld("args") else self.start

    @property
    def is_whole(self) -> bool:
        return self.end is not None and not self.end.fields.get("interrupted")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    record: Record
    runs: int
    """How many runs of the `lifetime` came before it."""

    @property
    def unsaved(self) -> list[str]:
        return self.record.items("unsaved", str)


class History:
    """`records` may have those of child sessions among them, of which only the calls are kept."""

    start: Record
    opened: Record
    """The last `session.start` or `session.resume`."""
    offer: Record
    """The last record with `signatures` and a `menu`."""

    def __init__(self, log: StoredLog, records: Iterable[Record]) -> None:
        self.log = log
        self.runs: list[LoggedRun] = []
        self.calls: list[LoggedCall] = []
        self.timeline: list[tuple[Record, LoggedCall | None]] = []
        """What each call did from its start on, and each `session.vouch`, in order."""
        self.next_call = 1
        self.reloaded: dict[str, int] = {}
        """For each reloaded capability, how many calls came before its last reload."""
        self.lifetime: list[LoggedRun] = []
        """The runs that made the variables which the last worker held."""
        self.interrupted: LoggedRun | None = None
        """One of those that was cut short, at a point that no replay can find, with no checkpoint since."""
        self.checkpoints: list[Checkpoint] = []
        """Those taken of these variables. Most have been removed from the store since."""
        self.checkpoint_records: deque[Record] = deque(maxlen=3)
        """The last few, whichever variables they were of."""
        self.has_secrets = False
        self.before_reset = 0
        """How many calls came before the last `session.reset`."""
        self._joiner = CallJoiner()
        self._resumed: Record | None = None
        records = iter(records)
        if (start := next(records, None)) is None or start.event != "session.start":
            raise AuditError(f"{log} does not begin with session.start, so it is no session's log.")
        self.start = self.opened = self.offer = start
        for record in records:
            with record.blamed():
                self.take(record)

    @property
    def open_run(self) -> LoggedRun | None:
        return self.runs[-1] if self.runs and self.runs[-1].end is None else None

    @property
    def since_checkpoint(self) -> list[LoggedRun]:
        """The runs that a resume has to replay in any case."""
        runs = self.lifetime[self.checkpoints[-1].runs if self.checkpoints else 0 :]
        return runs if self.open_run in (None, *runs[-1:]) else [*runs, *filter(None, [self.open_run])]

    def pending(self) -> list[ApprovalRequest]:
        """The open run's requests that have no answer yet, expired ones too."""
        run = self.open_run
        calls = run.calls.values() if run else ()
        waiting = [call.asked.redacted() for call in calls if call.asked and not (call.answer or call.end)]
        code = run.start.redacted().value("code") if run and waiting else ""
        labels = self.start.value("labels")
        return [as_request(record, labels, code if isinstance(code, str) else "") for record in waiting]

    def take(self, record: Record) -> None:
        own = record.log is self.log
        self.has_secrets |= "redacted" in record.fields or "sensitive" in record.fields
        if (call := self._joiner.take(record)) is not None:
            if call.asked is record:
                call.offer = self.offer
            if call.first is record:
                self.calls.append(call)
                if own:
                    self.runs[-1].calls[record.fields["call"]] = call
                    self.next_call = max(self.next_call, record.fields["call"] + 1)
            if call.start is not None:
                self.timeline.append((record, call))
        elif record.event == "session.vouch":
            self.timeline.append((record, None))
        if own:
            if "tape" in record.fields:
                self.runs[-1].tapes.append(record)
            if record.event.startswith("run."):
                self._take_run(record)
            elif record.event.startswith("session."):
                self._take_session(record)

    def _take_session(self, record: Record) -> None:
        if "menu" in record.fields:
            self.offer = record
        if record.event == "session.resume":
            self.opened = self._resumed = record
            if self.open_run is not None:
                self.open_run.resumed, self._resumed = record, None
        if record.event == "session.reset":
            self.before_reset = len(self.calls)
        if record.event == "session.reload":
            self.reloaded[record.fields["capability"]] = len(self.calls)
        elif record.event == "session.reset" or record.fields.get("state_lost"):
            self.lifetime, self.checkpoints, self.interrupted = [], [], None
        elif record.event == "session.checkpoint" and "data" in record.fields:
            self.checkpoints.append(Checkpoint(record, len(self.lifetime)))
            self.checkpoint_records.append(record)
            self.interrupted = None

    def _take_run(self, record: Record) -> None:
        if record.event == "run.start":
            self.runs.append(LoggedRun(record, self.offer))
            if "seed" in record.fields:
                self.lifetime, self.checkpoints, self.interrupted = [], [], None
        run = self.runs[-1]
        if record.event == "run.pause":
            run.paused = True
        elif record.event == "run.end":
            run.end = record
            if not run.has_code and self.lifetime[-1:] == [run]:
                self.lifetime.pop()
            if not run.is_whole:
                self.interrupted = run
        elif run.has_code:
            self.lifetime.append(run)
            run.resumed, self._resumed = self._resumed, None


def as_request(record: Record, labels: Mapping[str, str], code: str) -> ApprovalRequest:
    with record.blamed():
        return ApprovalRequest(
            id=record.fields["id"],
            session_id=record.fields["session"],
            labels=labels,
            name=record.fields["name"],
            args=record.value("args"),
            resources=tuple(record.value("resources")),
            rule=record.fields["rule"],
            line=record.fields["line"],
            expires_at=datetime.fromisoformat(record.fields["expires_at"]),
            reason=record.json("reason"),
            source=cut_source(source_line(code, record.fields["line"])),
            preview=str(record.value("preview", "")),
        )


def cut_source(line: str) -> str:
    return line if len(line) <= _SOURCE_CHARS else f"{line[: _SOURCE_CHARS - 1]}…"


def source_line(code: str, line: int | None) -> str:
    lines = code.replace("\r\n", "\n").replace("\r", "\n").split("\n", line or 0)
    return lines[line - 1].strip() if line and line <= len(lines) else ""
