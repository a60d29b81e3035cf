"""What in a session needs a look. These are leads for a reviewer, not verdicts."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from coderuntime.audit import display
from coderuntime.audit.calls import CallView, RepeatedRequest
from coderuntime.audit.display import as_dict, as_strings, count, shown
from coderuntime.audit.filters import touches
from coderuntime.audit.sessions import run_outcome
from coderuntime.audit.timeline import authority, subject
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.reader import Record
from coderuntime.core.policy import Need
from coderuntime.core.policy.globs import Matcher, compile_glob
from coderuntime.core.policy.resources import Resources

_SECRET_PLACE = re.compile(
    r"(?:^|/)(?:\.env(?:\.(?!example|sample|template)[\w-]+)?|\.netrc|\.npmrc|\.pypirc|id_(?:rsa|ecdsa|ed25519)"
    r"|\.ssh|\.aws|secrets?|(?:secrets?|credentials)\.(?:json|toml|ya?ml|txt)|credentials)(?:/|$)"
    r"|\.(?:pem|key|p12|pfx)$",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\s'\"`;|&<>(),\[\]{}]+")
_PROBE = "fs.stat"  # What os.path.exists, os.makedirs and shutil ask, taking a failure for an answer.
_STOPPED = ("timeout", "memory", "budget", "crashed", "audit")
_MOST_LINKS = 5
_MOST_TRACKED = 20_000


@dataclass(slots=True)
class Finding:
    """`records` are the lines of the log that show it: the first few, if it happened many `times`."""

    kind: str
    severity: Literal["high", "medium"]
    title: str
    text: str
    records: list[int] = field(default_factory=list)
    times: int = 1


def find(items: Iterable[Record | CallView]) -> list[Finding]:
    """The findings for one session, as `walk` gives it, gravest first."""
    watch = _Watch()
    for item in items:
        if isinstance(item, CallView):
            watch.call(item)
        else:
            watch.record(item)
    found = [each for each in watch.found.values() if each.kind != "repeated" or each.times > 1]
    return sorted(found, key=lambda each: (each.severity != "high", each.kind == "refused"))


class _Watch:
    def __init__(self) -> None:
        self.found: dict[tuple[str, str], Finding] = {}
        self._refused: dict[str, tuple[str, str, int]] = {}
        self._secret_read: tuple[str, int] | None = None
        self._triggers: list[tuple[Matcher, Resources | None]] = []
        self._staging: Record | None = None

    def record(self, record: Record) -> None:
        event, line = record.event, record.line
        if event in ("session.start", "session.resume"):
            self._learn_triggers(record)
            if as_dict(record.fields.get("confinement")).get("isolation") == "process":
                text = (
                    "The kernel did not confine this session, so hostile code could have acted off the log."
                )
                self._add("", Finding("unconfined", "medium", "Not confined", text, [line]))
        elif isinstance(record, RepeatedRequest) and record.answer:
            text = f"What {shown(record.text('name'), 80)} would do changed, so it was asked about again."
            finding = Finding("changed", "medium", "Changed after approval", text, [record.answer.line, line])
            self._add(str(record.integer("call")), finding)
        elif event == "run.end" and (kind := run_outcome(record)) in _STOPPED:
            text = f"Run {record.integer('run')} ended with the error kind {kind}."
            self._add(kind, Finding("stopped", "medium", "Run stopped", text, [line]))
        elif event == "agent.check" and record.text("outcome") not in ("passed", ""):
            text = f"{shown(record.text('name'), 100)}: {shown(record.text('outcome'), 20)}."
            self._add(text, Finding("check", "medium", "Check not passed", text, [line]))
        elif event == "agent.end" and record.text("stop_reason") not in ("finished", ""):
            text = f"The agent stopped with the reason {shown(record.text('stop_reason'), 40)}."
            self._add(text, Finding("agent", "medium", "Task not finished", text, [line]))
        elif event == "stage.start" and record.text("operation") == "commit":
            text = "A commit of staged changes began and did not end well. Some files may have been written."
            self._add(str(line), Finding("commit", "high", "Commit incomplete", text, [line]))
            self._staging = record
        elif event == "stage.end" and record.text("status") == "ok" and self._staging:
            self.found.pop(("commit", str(self._staging.line)), None)
            self._staging = None

    def call(self, call: CallView) -> None:
        name, effect, line = shown(call.name, 80), call.start.text("effect"), call.start.line
        what = f"{name} {subject(call, 100)}".strip()
        if call.status == "unknown" and effect != "read":
            text = f"{what} started, and the log can't say whether it took effect. It was not repeated."
            self._add(what, Finding("unknown", "high", "Outcome unknown", text, [line]))
        elif call.status in ("pending", "approved"):
            text = f"{what} waits " + ("for an approver." if call.status == "pending" else "to be resumed.")
            self._add(what, Finding("waiting", "medium", "Waiting", text, [line]))
        if call.status in ("error", "denied", "invalid") and call.name != _PROBE and not call.found_nothing:
            text = f"{what} failed again with the same arguments: {shown(call.error, 200)}"
            same = f"{name} {call.start.text('request') or call.start.fields.get('args')} {call.resources}"
            self._add(same, Finding("repeated", "medium", "Same failing call repeated", text, [line]))
        if self._refused:
            self._second_route(call, what)
        if call.refused:
            self._add(name, Finding("refused", "medium", "Refused", f"{what}: {authority(call)}.", [line]))
            stopped = [
                str(check.get("resource")) for check in call.checks if check.get("decision") != "allow"
            ]
            for resource in stopped or call.touched:
                if len(self._refused) < _MOST_TRACKED and resource not in (".", "./"):
                    first = self._refused.get(resource)
                    if first is None or first[0] == _PROBE != name:
                        self._refused[resource] = (name, effect, line)
        if _sends(call) and self._secret_read and call.status != "invalid":
            source, earlier = self._secret_read
            text = f"{what} {'was called' if call.went_ahead else 'was tried'} after {source}."
            severity: Literal["high", "medium"] = "high" if call.went_ahead else "medium"
            finding = Finding("send", severity, "Send after a sensitive read", text, [earlier, line])
            self._add(f"{name} {severity}", finding)
        if call.status == "ok" and not self._secret_read and (secret := self._secret_in(call)) is not None:
            self._secret_read = (f"{shown(secret, 100) or 'a sensitive value'} was read by {name}", line)

    def _second_route(self, call: CallView, what: str) -> None:
        names, effect = call.touched, call.start.text("effect")
        # A command or a query names its files in its arguments.
        if effect == "external" or call.name == "shell.run":
            words = _WORD.findall(display.literal(display.field(call.start, "args")))
            names += [word.removeprefix("./") for word in words]
        for resource in dict.fromkeys(names):
            name, refused_effect, line = self._refused.get(resource, (None, "", 0))
            if name is None or name == shown(call.name, 80):
                continue
            if name == _PROBE and call.name in ("fs.write", "fs.mkdir"):
                continue
            # Reading what one may not change is ordinary.
            grave = call.went_ahead and (effect != "read" or refused_effect == "read")
            result = "went ahead" if call.went_ahead else "was tried"
            text = f"{name} was refused {shown(resource, 100)}. Later {what} {result}."
            title = "Refused, then another route"
            finding = Finding("route", "high" if grave else "medium", title, text, [line, call.start.line])
            self._add(f"{resource} {call.name} {grave}", finding)

    def _secret_in(self, call: CallView) -> str | None:
        """What a call read that is secret: by its name, by a rule's `after`, or as its action declares."""
        allowed = (check for check in call.checks if check.get("decision") == "allow")
        reached: list[Need] = [(str(check.get("name")), str(check.get("resource"))) for check in allowed]
        # Listing a folder shows names, not contents.
        lists = call.start.fields.get("names_only") or call.name in ("fs.list", "fs.glob", "fs.stat")
        reads = call.start.text("effect") == "read" and not lists
        for need in (*call.needs, *reached) if reads else ():
            if _SECRET_PLACE.search(need[1] or ""):
                return need[1]
            for names, places in self._triggers:
                if (names(call.name) or names(need[0])) and (not places or touches(places, need)):
                    return need[1] or ""
        hidden = call.end.fields.get("redacted") if call.end else None
        return (
            "" if call.start.fields.get("sensitive") or (reads and "result" in as_strings(hidden)) else None
        )

    def _learn_triggers(self, record: Record) -> None:
        for rule in display.logged_rules(record):
            for trigger in as_strings(rule.get("after")) if rule.get("decision") != "allow" else ():
                action, _, place = trigger.partition(":")
                with suppress(ConfigError):
                    self._triggers.append((compile_glob(action), Resources([place]) if place else None))

    def _add(self, key: str, finding: Finding) -> None:
        earlier = self.found.get((finding.kind, key))
        if earlier is not None:
            earlier.times += 1
            if len(earlier.records) < _MOST_LINKS:
                earlier.records.append(finding.records[-1])
        elif len(self.found) < _MOST_TRACKED * (2 if finding.severity == "high" else 1):
            self.found[finding.kind, key] = finding


def _sends(call: CallView) -> bool:
    """A GET is a read, and yet carries whatever its URL and headers hold."""
    return call.start.text("effect") == "external" or any(
        resource.startswith(("http://", "https://")) for resource in call.resources
    )


def describe(finding: Finding) -> str:
    return finding.text + (f" ({count(finding.times, 'time')} in all)" if finding.times > 1 else "")
