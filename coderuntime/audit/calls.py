"""Join the records of each call into one row, while streaming."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coderuntime.audit.display import as_dict, as_dicts, as_strings, as_text, field, literal
from coderuntime.audit.reader import OnDamage, Record, read
from coderuntime.audit.sessions import labels_of, running

__all__ = ["Call", "read_calls", "walk"]

# Rows wait for earlier calls to end, so as to come in order. A call that holds up this many comes later.
_MOST_WAITING = 4096


@dataclass(slots=True)
class Call:
    """One call. `start` is its `call.start`, or its `approval.request` if it never got further.

    `status` is that of `call.end`. Without one it is `running`, `unknown`, or for a call that was asked
    about and has not started, `pending`, `approved` or `denied`. Nothing here is masked.
    """

    start: Record
    labels: dict[str, str]
    status: str
    end: Record | None = None
    answer: Record | None = None

    @property
    def name(self) -> str:
        return self.start.text("name")

    @property
    def decision(self) -> str:
        return self.start.text("decision") or "ask"

    @property
    def refused(self) -> bool:
        """By a rule, the lack of one, a hook, an approver, or a check on the way."""
        return self.status == "denied" or self.decision == "deny"

    @property
    def refused_before_policy(self) -> bool:
        """By the capability itself, as for a path outside its root, so that no policy could allow it."""
        reason = self.start.text("reason")
        by_policy = self.start.text("rule") or reason.startswith(("no rule allows", "the policy could not"))
        return self.decision == "deny" and bool(reason) and not by_policy

    @property
    def went_ahead(self) -> bool:
        return not self.refused and self.status not in ("invalid", "pending", "approved")

    @property
    def resources(self) -> list[str]:
        return as_strings(field(self.start, "resources"))

    @property
    def needs(self) -> list[tuple[str, str | None]]:
        """What the policy was asked: an operation and a resource for each thing that the call touches."""
        resources = self.resources
        operations = as_strings(field(self.start, "operations"))
        operations += [self.name] * (len(resources) - len(operations))
        return list(zip(operations, resources, strict=False)) or [(self.name, None)]

    @property
    def checks(self) -> list[dict[str, Any]]:
        """The checks made during the call, each with `name`, `resource`, `decision` and `rule`."""
        return as_dicts(field(self.end, "checks")) if self.end else []

    @property
    def files(self) -> list[dict[str, Any]]:
        """The files changed, each with `path`, `before`, `after`, and perhaps `diff` and `staged`."""
        return as_dicts(as_dict(field(self.end, "details")).get("files")) if self.end else []

    @property
    def touched(self) -> list[str]:
        """Its resources, then whatever else it was allowed to reach or did change on the way."""
        names: list[Any] = self.resources
        if not names and self.refused_before_policy:  # Nothing was resolved, so go by what it asked for.
            names = [
                each for each in as_dict(self.start.fields.get("args")).values() if len(str(each)) < 1000
            ]
        names += [c.get("resource") for c in self.checks if self.refused or c.get("decision") == "allow"]
        names += [file.get("path") for file in self.files]
        return list(dict.fromkeys(filter(None, map(as_text, names))))

    @property
    def approval(self) -> dict[str, Any]:
        """`approved` and `by`, with `reason` and `channel` if recorded. Empty if nobody answered."""
        given = self.answer.fields if self.answer else {}
        found = as_dict(self.start.fields.get("approval")) or given
        if found.get("approved") == given.get(
            "approved"
        ):  # They differ if a yes had expired when it was used.
            found = given | found
        return {key: found[key] for key in ("approved", "by", "reason", "channel") if key in found}

    @property
    def error(self) -> str:
        return describe_error(field(self.end, "error")) if self.end else ""

    def row(self) -> dict[str, Any]:
        """The call as JSON data. Arguments stay as the log has them."""
        start, approval = self.start, self.approval
        return {
            "ts": start.text("ts"),
            "session": start.text("session"),
            "labels": self.labels,
            "run": start.integer("run"),
            "call": start.integer("call"),
            "line": start.integer("line"),
            "name": self.name,
            "resources": self.resources,
            "effect": start.text("effect") or None,
            "decision": self.decision,
            "rule": start.text("rule") or None,
            "approved": approval.get("approved"),
            "by": approval.get("by"),
            "status": self.status,
            "reason": approval.get("reason") or start.text("reason") or None,
            "error": self.error or None,
            "duration_ms": self.end.number("duration_ms") if self.end else None,
            "args": start.fields.get("args"),
            "files": [{key: value for key, value in file.items() if key != "diff"} for file in self.files],
        }


def describe_error(error: Any) -> str:
    if error is None:
        return ""
    kind, message = (as_text(as_dict(error).get(key)) for key in ("type", "message"))
    return ": ".join(filter(None, (kind, message))) or literal(error)


def read_calls(log: Path, on_damage: OnDamage | None = None) -> Iterator[Call]:
    """The calls of a log, refused and waiting ones included, in the order in which they started."""
    return (item for item in walk(log, on_damage) if type(item) is Call)


def walk(log: Path, on_damage: OnDamage | None = None) -> Iterator[Record | Call]:
    """A log in order, with one `Call` in place of each `call.start` and `call.end`."""
    labels: dict[str, str] = {}
    waiting: deque[Record | Call] = deque()
    started: dict[int | None, Call] = {}
    overtaken: set[int | None] = set()
    asked: dict[int | None, Call] = {}

    def settle(number: int | None, status: str, end: Record | None = None) -> None:
        call = started.pop(number)
        call.status, call.end = status, end
        if number in overtaken:
            overtaken.remove(number)
            waiting.append(call)

    for record in read(log, on_damage):
        event, number = record.event, record.integer("call")
        if event == "call.start":
            if number in started:  # A read that a crash cut short is made again.
                settle(number, "unknown")
            request = asked.pop(number, None)
            started[number] = Call(record, labels, "", answer=request.answer if request else None)
            waiting.append(started[number])
        elif event == "call.end" and number in started:
            settle(number, record.text("status") or "unknown", record)
        else:
            waiting.append(record)
            if event == "session.start":
                labels = labels_of(record)
            elif event == "approval.request":
                asked[number] = Call(record, labels, "pending")
            elif event == "approval.decision" and number in asked:
                asked[number].answer = record
                asked[number].status = "approved" if record.fields.get("approved") is True else "denied"
        while waiting:
            first = waiting[0]
            if type(first) is not Call or first.status:
                yield waiting.popleft()
            elif len(waiting) > _MOST_WAITING:
                overtaken.add(first.start.integer("call"))
                waiting.popleft()
            else:
                break
    unended = "running" if started and running(log) else "unknown"
    for number in list(started):
        settle(number, unended)
    yield from waiting
    yield from asked.values()
