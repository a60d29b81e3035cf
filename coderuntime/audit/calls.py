"""A log in order, with each call in one piece, as the views show it."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from coderuntime.audit.display import as_dict, as_dicts, as_strings, as_text, field, literal, small_field
from coderuntime.audit.sessions import labels_of
from coderuntime.core.errors import AuditError
from coderuntime.core.journal.calls import CallJoiner, LoggedCall
from coderuntime.core.journal.reader import OnDamage, Record, read
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.policy import Need

# Rows wait for earlier calls to end, so as to come in order. A call that holds up this many comes later.
_MOST_WAITING = 4096


@dataclass(slots=True)
class CallView:
    """A logged call as far as it can be read. Nothing here is masked.

    `start` is its `call.start`, or its last `approval.request` if it never got further. `status` is that of
    `call.end`. Without one it is `running`, `unknown`, or for a call that was asked about and has not
    started, `pending`, `approved` or `denied`. It is `abandoned` if its run ended while it waited.
    """

    logged: LoggedCall
    start: Record
    labels: dict[str, str]
    decision: str = "ask"
    status: str = ""
    end: Record | None = None
    answer: Record | None = None
    abandoned_by: Record | None = None
    requests: int = 0
    early_checks: list[Record] | None = None
    in_line: bool = False

    @property
    def name(self) -> str:
        return self.start.text("name")

    @property
    def refused(self) -> bool:
        """By a rule, the lack of one, a hook, an approver, or a check on the way."""
        return self.status == "denied" or self.decision == "deny"

    @property
    def went_ahead(self) -> bool:
        return not self.refused and self.status not in ("invalid", "pending", "approved", "abandoned")

    @property
    def resources(self) -> list[str]:
        return as_strings(field(self.start, "resources"))

    @property
    def needs(self) -> list[Need]:
        try:
            return self.logged.needs if self.resources else [(self.name, None)]
        except AuditError:
            return [(self.name, resource) for resource in self.resources]

    @property
    def checks(self) -> list[dict[str, Any]]:
        """The checks made during the call, each with `name`, `resource`, `decision` and `rule`."""
        whole = self.end and as_dicts(field(self.end, "checks"))
        return whole or [
            each for early in self.early_checks or () for each in as_dicts(field(early, "checks"))
        ]

    @property
    def files(self) -> list[dict[str, Any]]:
        """The files changed, each with `path`, `before`, `after`, and perhaps `diff` and `staged`."""
        details = self.end and "details" in self.end.fields and field(self.end, "details")
        return as_dicts(as_dict(details).get("files")) if details else []

    @property
    def native(self) -> bool:
        """Whether the worker says that a library's native code made the call."""
        return self.start.fields.get("native") is True

    @property
    def found_nothing(self) -> bool:
        """Native code looks for many files that need not exist, such as a database's journals."""
        return self.native and self.error.startswith("FileNotFoundError")

    @property
    def streamed(self) -> dict[str, Any]:
        """The `size` and `sha256` of a large file that it read or wrote, whose content the log lacks."""
        if self.end and "file" in self.end.fields:
            return _size_and_digest(small_field(self.end, "result"))
        return sent_file(self.start)

    @property
    def touched(self) -> list[str]:
        """Its resources, then whatever else it was allowed to reach or did change on the way."""
        names: list[Any] = self.resources
        if not names and refused_by(self.logged) == "capability":  # Go by what it asked for.
            args = as_dict(small_field(self.start, "args"))
            names = [each for each in args.values() if len(str(each)) < 1000 and "$type" not in args]
        names += [c.get("resource") for c in self.checks if self.refused or c.get("decision") == "allow"]
        names += [file.get("path") for file in self.files]
        return list(dict.fromkeys(filter(None, map(as_text, names))))

    @property
    def approval(self) -> dict[str, Any]:
        """`approved` and `by`, with `reason` and `channel` if recorded. Empty if nobody answered."""
        if self.answer is None and "approval" not in self.start.fields:
            return {}
        given = self.answer.fields if self.answer else {}
        if self.answer and self.answer.is_encrypted("reason"):
            given = given | {"reason": self.answer.text("reason")}
        found = as_dict(self.start.fields.get("approval")) or given
        # They differ if a yes had expired when it was used.
        if found.get("approved") == given.get("approved"):
            found = given | found
        return {key: found[key] for key in ("approved", "by", "reason", "channel") if key in found}

    @property
    def error(self) -> str:
        error = field(self.end, "error") if self.end else None
        if error is None:
            return ""
        kind, message = (as_text(as_dict(error).get(key)) for key in ("type", "message"))
        return ": ".join(filter(None, (kind, message))) or literal(error)

    def row(self) -> dict[str, Any]:
        """The call as JSON data. Arguments stay as the log has them."""
        start, approval = self.start, self.approval
        row = {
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
            "args": small_field(start, "args"),
            "files": [{key: value for key, value in file.items() if key != "diff"} for file in self.files],
            "native": self.native,
            "streamed": self.streamed or None,
        }
        for name in ("refused_by", "args_cut", "resources_cut"):
            if name in start.fields:
                row[name] = small_field(start, name)
        return row


class RepeatedRequest(Record):
    """A request for a call that was asked about before, and `answer`ed if that is not None."""

    answer: Record | None = None


def walk(
    log: StoredLog, on_damage: OnDamage | None = None, records: Iterable[Record] | None = None
) -> Iterator[Record | CallView]:
    """A log in order, or these `records` of it, with one `CallView` in place of a call's `call.*` records."""
    labels: dict[str, str] = {}
    joiner, line = CallJoiner(), deque[Record | CallView]()
    views: dict[int | None, CallView] = {}

    def settle(view: CallView, status: str) -> None:
        view.status = view.status or status
        if not view.in_line:
            line.append(view)

    def abandon(end: Record) -> None:
        for number, view in list(views.items()):
            if view.status in ("pending", "approved") and view.start.integer("run") == end.integer("run"):
                view.abandoned_by, view.status = end, ""
                settle(views.pop(number), "abandoned")

    for record in read(log, on_damage) if records is None else records:
        if (call := joiner.take(record)) is None:
            labels = labels_of(record) if record.event == "session.start" else labels
            if record.event == "run.end":
                abandon(record)
            line.append(record)
        elif record is call.start or record is call.asked:
            view = views.get(number := record.integer("call"))
            if view is not None and not view.status:  # A read that a crash cut short is made again.
                settle(view, "unknown")
                view = None
            view = views[number] = view or CallView(call, record, labels)
            if record is call.start:
                view.logged, view.start, view.status, view.in_line = call, record, "", True
                view.decision = call.decision
            line.append(view if record is call.start else _ask(view, record))
        elif record is call.end and (view := views.pop(record.integer("call"), None)):
            view.end, view.status = record, ""
            settle(view, record.text("status") or "unknown")
        elif (view := views.get(record.integer("call"))) and record.event == "call.check":
            view.early_checks = view.early_checks or []
            view.early_checks.append(record)
        else:
            line.append(record)
            if view and view.status and record is call.answer:
                view.answer = record
                view.status = "approved" if record.fields.get("approved") is True else "denied"
        while line:
            first = line[0]
            if type(first) is not CallView or first.status:
                yield line.popleft()
            elif len(line) > _MOST_WAITING:
                first.in_line = False
                line.popleft()
            else:
                break
    unended = "running" if views and log.is_leased() else "unknown"
    for view in views.values():
        settle(view, unended)
    yield from line


def _ask(view: CallView, request: Record) -> Record:
    if view.requests:
        request = RepeatedRequest(request.log, request.line, request.fields)
        request.answer = view.answer
    view.logged, view.start, view.answer, view.status = LoggedCall(request), request, None, "pending"
    view.requests += 1
    return request


def sent_file(start: Record) -> dict[str, Any]:
    """The `size` and `sha256` that stand for a large write's content, or else nothing."""
    writes = start.text("name") == "fs.write" and start.text("decision") != "invalid"
    return _size_and_digest(as_dict(small_field(start, "args")).get("content")) if writes else {}


def _size_and_digest(tree: Any) -> dict[str, Any]:
    size, sha256 = (as_dict(tree).get(key) for key in ("size", "sha256"))
    return {"size": size, "sha256": sha256} if type(size) is int and type(sha256) is str else {}


def refused_by(call: LoggedCall) -> str | None:
    """For a call that was denied outright: `policy`, `hook`, or `capability` if no rule was consulted."""
    if call.decision != "deny":
        return None
    rule, reason = call.intent.text("rule"), call.intent.text("reason")
    # The first release wrote no such field, and left it to the wording.
    by_policy = rule or not reason or reason.startswith(("no rule allows", "the policy could not"))
    worded = "hook" if rule.startswith("hook ") else "policy" if by_policy else "capability"
    return call.intent.text("refused_by") or worded
