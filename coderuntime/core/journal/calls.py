"""A call as its records tell it, and the one place where those records are joined."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast

from coderuntime.core.binding.context import usual_effect
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.scrubber import REDACTED
from coderuntime.core.journal.store import INLINE_BYTES
from coderuntime.core.policy import UNSTARTED, Check, CountedCall, Need
from coderuntime.core.results import CallRecord


@dataclass(slots=True, eq=False)
class LoggedCall:
    """`first` is its earliest record: the approval request if it had one, else `start`."""

    first: Record
    asked: Record | None = None
    answer: Record | None = None
    start: Record | None = None
    end: Record | None = None
    offer: Record | None = None
    """The record with the `signatures` under which it was last asked about. `History` sets it."""
    approvals: int = 0
    """How many of its requests have been answered."""
    usage: CountedCall | None = None
    """What `usage_after` has gathered."""

    @property
    def intent(self) -> Record:
        """Its `call.start`, or its request if it got no further."""
        return self.start or self.first

    @property
    def name(self) -> str:
        return self.first.text("name")

    @property
    def decision(self) -> str:
        return self.intent.text("decision") or "ask"

    @property
    def went_ahead(self) -> bool:
        approval = self.intent.fields.get("approval")
        approved = type(approval) is dict and approval.get("approved") is True
        return self.decision == "allow" or (self.decision == "ask" and approved)

    @property
    def ending(self) -> str | None:
        """Its status for the policy."""
        if self.end is None:
            return None
        unstarted = self.end.text("status") == "error" and not self.end.number("duration_ms")
        return UNSTARTED if unstarted else self.end.text("status")

    @property
    def needs(self) -> list[Need]:
        """What the policy was asked: an operation and a resource for each thing that the call touches."""
        resources, kinds = self.intent.items("resources", str), self.intent.items("kinds", str)
        operations = self.intent.items("operations", str)
        operations += [self.name] * (len(resources) - len(operations))
        kinds += [""] * (len(resources) - len(kinds))
        stated = zip(operations, resources, kinds, strict=False)
        return [cast(Need, need if need[2] else need[:2]) for need in stated] or [(self.name, None)]

    def new_checks(self, record: Record, effects: Mapping[str, str]) -> list[tuple[Check, str]]:
        """The checks that this record is the first to tell of, each with its decision.

        The first release logged no effect for them, so `effects` gives those of the actions that are known.
        """
        usage, found = self.usage or self.as_started(), []
        for each in record.items("checks", dict)[record.integer("checks_logged") or 0 :]:
            operation = str(each.get("name"))
            effect = each.get("effect") or effects.get(operation) or usual_effect(operation, usage.effect)
            found.append(
                (usage.check(operation, str(each.get("resource")), str(effect)), each.get("decision"))
            )
        return found

    def as_started(self) -> CountedCall:
        """The call as the policy saw it when it started."""
        start = self.intent
        args = {} if start.is_digest("args") else start.value("args")
        if type(args) is not dict:
            args = {}
        shown = None
        if start.is_withheld("args"):
            shown = {name for name, value in args.items() if REDACTED not in str(value)}
        effect, names_only = start.text("effect") or None, start.fields.get("names_only") is True
        return CountedCall(self.name, effect, args, self.needs, names_only, self.went_ahead, shown=shown)

    def usage_after(self, record: Record, effects: Mapping[str, str]) -> CountedCall:
        """What the policy counts of the call so far. Give each of its records in turn, from `start` on."""
        self.usage = usage = self.usage or self.as_started()
        usage.at = time_of(record)
        usage.checks += [check for check, decision in self.new_checks(record, effects) if decision == "allow"]
        if record is self.end:
            usage.status = self.ending
        return usage

    def as_result(self) -> CallRecord:
        """The call as a `Result` lists it."""
        start, end = self.intent.redacted(), self.end and self.end.redacted()
        args: Any = start.json("args", INLINE_BYTES) if start.is_encrypted("args") else start.fields["args"]
        return CallRecord(
            call=start.fields["call"],
            name=self.name,
            args={"$sha256": args["$sha256"]} if "$sha256" in args else start.value("args"),
            resources=tuple(start.items("resources", str)),
            effect=start.fields.get("effect"),
            line=start.integer("line"),
            decision=cast(Any, self.decision),
            rule=start.fields["rule"],
            status=end.fields["status"] if end else "unknown",
            duration_ms=end.fields["duration_ms"] if end else 0.0,
            error=end.value("error", {}).get("message") if end else None,
            remark=remark if end and type(remark := end.value("remark")) is str else None,
        )


def time_of(record: Record) -> float | None:
    try:
        return datetime.fromisoformat(record.text("ts")).timestamp()
    except ValueError:
        return None


class CallJoiner:
    """Finds the call that each record belongs to. It keeps only the calls that have not ended."""

    def __init__(self) -> None:
        self.open: dict[tuple[object, int | None], LoggedCall] = {}

    def take(self, record: Record) -> LoggedCall | None:
        event = record.event
        if not event.startswith(("call.", "approval.")):
            return None
        key = record.text("session"), record.integer("call")
        call = self.open.get(key)
        if event in ("call.start", "approval.request"):
            if call is None or (event == "call.start" and call.start is not None):
                call = self.open[key] = LoggedCall(record)
            if event == "call.start":
                call.start = record
            else:
                call.asked, call.answer = record, None
        elif call is None:
            return None
        elif event == "call.end":
            call.end = record
            del self.open[key]
        elif call.asked and not call.answer and record.text("id") == call.asked.text("id"):
            call.answer, call.approvals = record, call.approvals + 1
        return call
