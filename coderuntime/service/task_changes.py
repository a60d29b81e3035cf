"""What a task staged, and the review that followed, as its session's log tells them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from coderuntime import AuditError
from coderuntime.audit import display
from coderuntime.audit.calls import CallView
from coderuntime.core.journal.calls import CallJoiner
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.store import StoredLog
from coderuntime.service import task_log

_OUTCOMES = {"commit": "committed", "discard": "discarded"}
_NO_ROOM = "(further changes are not shown here: the audit report has them)\n"


@dataclass(slots=True)
class OwnChange:
    """What one task did to one path. The log has no digests for a folder or a mode, nor with digests only."""

    before: str | None
    after: str | None
    has_digests: bool
    diffs: list[str] = field(default_factory=list)

    @property
    def comes_to_nothing(self) -> bool:
        return self.has_digests and self.before == self.after


class LoggedReview(NamedTuple):
    outcome: str
    at: str
    paths: set[str]


def staged_in(log: StoredLog, records: Iterator[Record], diff_chars: int = 0) -> dict[str, OwnChange]:
    """By path, with the diff of each call for as long as `diff_chars` lasts."""
    changes: dict[str, OwnChange] = {}
    for file in _staged_files(log, records):
        change = changes.setdefault(file["path"], OwnChange(file.get("before"), None, "after" in file))
        change.after = file.get("after", change.after)
        change.has_digests &= "after" in file
        diff = display.as_text(file.get("diff")) or ""
        if diff_chars > 0:
            change.diffs.append(diff)
            diff_chars -= len(diff)
        elif _NO_ROOM not in change.diffs[-1:]:
            change.diffs.append(_NO_ROOM)
    return {path: change for path, change in changes.items() if not change.comes_to_nothing}


def review_in(records: Iterator[Record]) -> LoggedReview | None:
    """The first that went through. Each capability that stages has records of its own in it."""
    found, paths = None, set[str]()
    for record in records:
        if record.event == "stage.start":
            files = display.as_dicts(display.field(record, "files", task_log.LARGEST_VALUE))
            paths = {path for each in files if (path := display.as_text(each.get("path")))}
        elif is_end_of_review(record):
            outcome = _OUTCOMES[record.text("operation")]
            found = found or LoggedReview(outcome, record.text("ts")[:23] + "Z", set())
            found.paths.update(paths)
    return found


def is_end_of_review(record: Record) -> bool:
    return (
        record.event == "stage.end"
        and record.text("status") == "ok"
        and record.text("operation") in _OUTCOMES
    )


def _staged_files(log: StoredLog, records: Iterator[Record]) -> Iterator[dict[str, Any]]:
    if (start := next(task_log.records(log), None)) is None:
        raise AuditError(f"{log} is empty, so it can't tell what was staged.")
    staging, calls = start.items("staged", str), CallJoiner()
    for record in task_log.with_descendants(records):
        if not ((call := calls.take(record)) and record is call.end):
            continue
        view = CallView(call, call.intent, {}, end=record)
        if files := view.files:
            for each in files:
                if each.get("staged") and (path := display.as_text(each.get("path"))):
                    yield each | {"path": path}
        elif record.text("status") == "ok" and view.name.partition(".")[0] in staging:
            writes = call.intent.text("effect") != "read"
            for operation, path, *_ in view.needs if writes else ():
                if path and not operation.endswith(".read"):
                    yield {"path": path, "diff": f"({view.name}, of which the log has no diff)\n"}
