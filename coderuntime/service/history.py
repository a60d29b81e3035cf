"""What a task has done, read from its session's log a page at a time.

Each entry has a key. One that comes again, as a call does when it ends, replaces the earlier one.
"""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any, cast

from coderuntime.audit import display
from coderuntime.audit.calls import CallView, walk
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.journal.writer import digest_of
from coderuntime.core.session.output import cut
from coderuntime.service import task_log, task_pictures
from coderuntime.service.feeds import brief_call
from coderuntime.service.refusals import BadField
from coderuntime.service.rows import FINAL, Status

Entry = dict[str, Any]

PAGE_CHARS = TEXT_CHARS = 1 << 20
_NO_TEXT = digest_of(b'""')
_CALL_FIELDS = (
    "call", "name", "args", "resources", "effect", "line", "decision", "rule", "duration_ms", "error",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Cursor:
    """All before the offset `end` has been given out. `start` is where the oldest unfinished call begins."""

    start: int
    end: int
    step: int = 0
    run: int = 0
    """The one that is open at `end`."""
    call: int = 0
    """The highest before `end`."""

    def __str__(self) -> str:
        return ".".join(map(str, astuple(self)))

    @classmethod
    def parse(cls, text: str, log: StoredLog, first: int, last: int) -> "Cursor":
        """`first` and `last` bound the task's part of the log, which no cursor may leave."""
        if re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18}){4}", text):
            cursor = cls(*map(int, text.split(".")))
            lines_end = (each == 0 or next(log.lines(each - 1), b"") == b"\n" for each in astuple(cursor)[:2])
            if first <= cursor.start <= cursor.end <= last and all(lines_end):
                return cursor
        raise BadField("This is no cursor of this task. Leave it out to start over.", "cursor", place="query")


class Page:
    """Up to `limit` records that follow `cursor`, or as many as make `PAGE_CHARS` of text."""

    def __init__(self, log: StoredLog, cursor: Cursor, end: int, limit: int, status: Status) -> None:
        self.cursor, self.more = cursor, False
        self.withheld: list[Entry] = []
        """The entries of whose text the log has only a digest."""
        self._status, self._known, self._chars = status, cursor.end, 0
        self._offsets: list[int] = []
        self._steps: list[int] = []
        """For each record that was read, where it begins and the step that it is in."""
        self._ended_runs: set[int | None] = set()
        placed, calls = [], {}
        for item in walk(log, records=self._records(log, end, limit)):
            if isinstance(item, CallView):
                calls[item.start.integer("call")] = item  # A read that a crash cut short is made again.
            elif self._offset(item) >= self._known:
                placed += [(self._offset(item), each) for each in self._entries(item)]
        self.unfinished: dict[int | None, Entry] = {}
        """By number, the calls that may come again."""
        start = self.cursor.end
        for number, call in calls.items():
            if call.end is None or self._offset(call.end) >= self._known:
                first, fields = self._offset(call.logged.first), self._call(call)
                placed.append((first, entry("call", number, self._step(call.start), call=fields)))
                if not self._is_over(call):
                    self.unfinished[number], start = fields, min(start, first)
        self.cursor = replace(self.cursor, start=start)
        self.entries = [each for _, each in sorted(placed, key=lambda pair: pair[0])]

    def _records(self, log: StoredLog, end: int, limit: int) -> Iterator[Record]:
        measured = _Measured(log, self.cursor.start)
        for record in task_log.records(cast(StoredLog, measured), self.cursor.start, end):
            if measured.start >= self._known:
                if limit == 0 or self._chars >= PAGE_CHARS:
                    self.more = True
                    return
                limit -= 1
                self._advance(record, measured.end)
            self._offsets.append(measured.start)
            self._steps.append(self.cursor.step)
            yield record

    def _advance(self, record: Record, end: int) -> None:
        step, run = _step_of(record, self.cursor.step), self.cursor.run
        if record.event == "run.start":
            run = record.integer("run") or 0
        elif record.event == "run.end":
            run = 0
            self._ended_runs.add(record.integer("run"))
        self.cursor = Cursor(
            self.cursor.start, end, step, run, max(self.cursor.call, record.integer("call") or 0)
        )

    def _offset(self, record: Record) -> int:
        return self._offsets[record.line - 1]

    def _step(self, record: Record) -> int | None:
        return self._steps[record.line - 1] or None

    def _is_over(self, call: CallView) -> bool:
        nothing_follows = self._status in FINAL and not self.more
        return call.end is not None or nothing_follows or call.start.integer("run") in self._ended_runs

    def _call(self, call: CallView) -> dict[str, Any]:
        row, status, started = call.row(), call.status, call.start.event == "call.start"
        if started and call.end is None:
            goes_on = (self.more or self._status == "running") and not self._is_over(call)
            status = "running" if goes_on else "unknown"
        elif status in ("pending", "approved") and self._is_over(call):
            status = "abandoned"
        if call.start.is_digest("args"):
            row["args"] = None
        asked = call.logged.asked if started else call.start
        told = {"status": status, "request_id": asked and asked.text("id"), "approval": _approval(call)}
        return brief_call({name: row[name] for name in _CALL_FIELDS}) | told

    def _entries(self, record: Record) -> Iterator[Entry]:
        step, run, place = self._step(record), record.integer("run"), self._offset(record)
        match record.event:
            case "model.response":
                yield from self._text(record, "reasoning", "reasoning", step)
                yield from self._text(record, "text", "text", step)
                yield from self._text(record, "error", "notice", place)
                yield from self._text(record, "problem", "observation", place)
            case "run.start" if step:
                yield from self._text(record, "code", "code", run)
            case "run.pause" | "run.end":
                yield from self._text(record, "stdout", "stdout", run)
                yield from self._text(record, "stderr", "stderr", run)
                for each in display.pictures_of(record) if "outputs" in record.fields else ():
                    facts = task_pictures.reference(each)
                    yield entry("picture", f"{run}:{facts['sha256']}", step, **facts)
            case "agent.observation":
                yield from self._text(record, "text", "observation", place)
            case "agent.notice":
                yield from self._text(record, "text", "notice", place)
            case "agent.check":
                text = f"{record.text('name')}: {record.text('outcome')}. {record.text('detail')}"
                yield entry("check", place, step, text=text.strip()[:TEXT_CHARS])
            case "session.child":
                text = f"Call {record.integer('call')} started a session, whose steps the audit report has."
                yield entry("notice", place, step, text=text)

    def _text(self, record: Record, field: str, kind: str, name: object) -> Iterator[Entry]:
        if not (tree := display.field(record, field, task_log.LARGEST_VALUE)) or tree == _NO_TEXT:
            return
        text = _as_text(tree)
        if len(text) > TEXT_CHARS:
            text = cut(text, TEXT_CHARS, len(text), "; the log has them")
        self._chars += len(text)
        yield (found := entry(kind, name, self._step(record), text=text))
        if record.is_digest(field):
            self.withheld.append(found)


def entry(kind: str, name: object, step: int | None, **fields: Any) -> Entry:
    return {"key": f"{kind}:{name}", "kind": kind, "step": step, **fields}


def _step_of(record: Record, last: int) -> int:
    """With digests only, even the step's number is one. It can only be the last or the next."""
    if record.is_digest("step"):
        return last + 1 if record.fields["step"] == digest_of(b"%d" % (last + 1)) else last
    return record.integer("step") or last


def _approval(call: CallView) -> dict[str, Any] | None:
    if not (given := call.approval):
        return None
    texts = {name: _as_text(given[name]) if given.get(name) else "" for name in ("by", "reason", "channel")}
    return {"approved": given.get("approved") is True, **texts, "at": call.answer and call.answer.text("ts")}


def _as_text(tree: Any) -> str:
    """In place of a text that the log does not have, as when it was erased, words that say so."""
    return display.as_text(tree) or display.literal(tree)


class _Measured:
    """A log that knows where the line that it gave last begins and ends."""

    def __init__(self, log: StoredLog, start: int) -> None:
        self._log, self.start, self.end = log, start, start
        self.store = log.store

    def __str__(self) -> str:
        return str(self._log)

    def lines(self, start: int, end: float) -> Iterator[bytes]:
        for line in self._log.lines(start, end):
            self.start, self.end = self.end, self.end + len(line)
            yield line
