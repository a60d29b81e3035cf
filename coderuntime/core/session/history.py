"""A session's log, read back as the runs and calls that a replay needs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from coderuntime.core.errors import AuditError, ReplayError
from coderuntime.core.gate.approval import source_line
from coderuntime.core.journal.chain import Record, is_digest, load_encoded, load_value
from coderuntime.core.limits import Limits
from coderuntime.core.results import Approval, ApprovalRequest, CallRecord


@dataclass(slots=True)
class PastCall:
    """`first` is its earliest record: the approval request if it had one, else `start`."""

    first: Record
    asked: Record | None = None
    answer: Approval | None = None
    start: Record | None = None
    end: Record | None = None

    @property
    def went_ahead(self) -> bool:
        start = self.start or {}
        return start.get("decision") == "allow" or (
            start.get("decision") == "ask" and start["approval"]["approved"] is True
        )


@dataclass(slots=True)
class PastRun:
    start: Record
    menu: Any
    """The field, not yet loaded, that held what `help` showed at the time."""
    calls: dict[int, PastCall] = field(default_factory=dict)
    tapes: list[Any] = field(default_factory=list)
    pause: Record | None = None
    end: Record | None = None

    @property
    def has_code(self) -> bool:
        """Whether a worker ran it."""
        return "tool" not in self.start and not (self.end or {}).get("skipped")


class History:
    def __init__(self, path: Path, records: Iterable[Record]) -> None:
        self.path = path
        self.runs: list[PastRun] = []
        self.children: list[str] = []
        self.reloaded: dict[str, int] = {}
        """For each reloaded capability, the `seq` of its last reload."""
        self.lifetime: list[PastRun] = []
        """The runs that made the variables which the last worker held."""
        self.interrupted = False
        """Whether one of those was cut short, at a point that no replay can find again."""
        self._calls: dict[int, PastCall] = {}
        self._menu: Any = None
        self.start: Record = {}
        for record in records:
            with self.reading(record):
                self._take(record)
        if not self.start:
            raise AuditError(f"{path} does not begin with session.start, so it is no session's log.")

    @property
    def open_run(self) -> PastRun | None:
        return self.runs[-1] if self.runs and self.runs[-1].end is None else None

    @property
    def next_call(self) -> int:
        return max(self._calls, default=0) + 1

    def calls(self) -> Iterable[PastCall]:
        return self._calls.values()

    def limits(self) -> Limits:
        return Limits(**self.start["limits"])

    @contextmanager
    def reading(self, record: Record) -> Iterator[None]:
        """Blame the record for fields that are missing or of the wrong type."""
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise AuditError(
                f"{self.place(record)} is malformed ({type(error).__name__}: {error})."
            ) from None

    def place(self, record: Record) -> str:
        return f"record {record['seq']} ({record['event']}, line {record['seq'] + 1} of {self.path})"

    def value(self, record: Record, name: str, default: Any = None) -> Any:
        return load_value(self.path, record[name]) if name in record else default

    def needed(self, record: Record, name: str) -> bytes:
        """A field's encoding, where a replay can't do without it."""
        if name in record.get("redacted", ()) or is_digest(record.get(name)):
            held = "is redacted" if name in record.get("redacted", ()) else "is stored as a digest only"
            raise ReplayError(f"The session can't be replayed: the {name} in {self.place(record)} {held}.")
        return load_encoded(self.path, record[name]) if name in record else b""

    def call_record(self, past: PastCall) -> CallRecord:
        start, end = past.start or past.first, past.end or {}
        return CallRecord(
            call=start["call"],
            name=start["name"],
            args=start["args"] if "$sha256" in start["args"] else self.value(start, "args"),
            resources=tuple(self.value(start, "resources")),
            effect=start.get("effect"),
            line=start["line"],
            decision=start.get("decision", "ask"),
            rule=start["rule"],
            status=end.get("status", "unknown"),
            duration_ms=end.get("duration_ms", 0.0),
            error=self.value(end, "error", {}).get("message"),
        )

    def pending(self) -> list[ApprovalRequest]:
        """The open run's requests that have no answer yet, expired ones too."""
        run = self.open_run
        waiting = [c.asked for c in run.calls.values() if c.asked and not (c.answer or c.end)] if run else []
        code = self.value(run.start, "code", "") if run and waiting else ""
        return [self._request(record, code if isinstance(code, str) else "") for record in waiting]

    def _request(self, record: Record, code: str) -> ApprovalRequest:
        with self.reading(record):
            return ApprovalRequest(
                id=record["id"],
                session_id=record["session"],
                labels=self.start["labels"],
                name=record["name"],
                args=self.value(record, "args"),
                resources=tuple(self.value(record, "resources")),
                rule=record["rule"],
                line=record["line"],
                expires_at=datetime.fromisoformat(record["expires_at"]),
                reason=record["reason"],
                source=source_line(code, record["line"]),
                preview=str(self.value(record, "preview", "")),
            )

    def _take(self, record: Record) -> None:
        event = record["event"]
        if "menu" in record and event.startswith("session."):
            self._menu, self.signatures = record["menu"], record["signatures"]
        if "tape" in record:
            self.runs[-1].tapes.append(record["tape"])
        if event == "session.start" and record["seq"] == 0:
            self.start = record
        elif event == "session.child":
            self.children.append(record["child"])
        elif event == "session.reload":
            self.reloaded[record["capability"]] = record["seq"]
        elif event == "session.reset" or (event == "session.resume" and record["state_lost"]):
            self.lifetime, self.interrupted = [], False
        elif event.startswith("run."):
            self._take_run(event, record)
        elif event.startswith(("call.", "approval.")):
            self._take_call(event, record)

    def _take_run(self, event: str, record: Record) -> None:
        if event == "run.start":
            self.runs.append(PastRun(record, self._menu))
            if "seed" in record:
                self.lifetime, self.interrupted = [], False
            if "tool" not in record:
                self.lifetime.append(self.runs[-1])
        elif event == "run.pause":
            self.runs[-1].pause = record
        elif event == "run.end":
            self.runs[-1].end = record
            if record.get("skipped") and self.lifetime and self.lifetime[-1] is self.runs[-1]:
                self.lifetime.pop()
            self.interrupted |= bool(record.get("interrupted"))

    def _take_call(self, event: str, record: Record) -> None:
        id = record["call"]
        if event in ("call.start", "approval.request") and id not in self._calls:
            self._calls[id] = self.runs[-1].calls[id] = PastCall(record)
        past = self._calls[id]
        if event == "call.start":
            past.start = record
        elif event == "call.end":
            past.end = record
        elif event == "approval.request":
            past.asked, past.answer = record, None
        elif past.asked is not None and past.asked["id"] == record["id"] and past.answer is None:
            past.answer = Approval(
                record["approved"] is True, record["by"], record["reason"], record["channel"]
            )
