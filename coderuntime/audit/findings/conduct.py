"""What went wrong in one session: refusals, unknown outcomes, repeated failures and the like."""

import re
from collections.abc import Iterator

from coderuntime.audit import display
from coderuntime.audit.calls import CallView, RepeatedRequest
from coderuntime.audit.display import as_dict, shown
from coderuntime.audit.findings.finding import Finding, Findings, Place
from coderuntime.audit.findings.leaks import approver_of
from coderuntime.audit.findings.sends import is_command
from coderuntime.audit.findings.sources import is_listing
from coderuntime.audit.sessions import run_outcome
from coderuntime.audit.timeline import authority, subject
from coderuntime.audit.verify import Verdict
from coderuntime.core.journal.reader import Record

_WORD = re.compile(r"[^\s'\"`;|&<>(),\[\]{}]+")
_PROBE = "fs.stat"  # What os.path.exists, os.makedirs and shutil ask, taking a failure for an answer.
_STOPPED = ("timeout", "memory", "budget", "crashed", "audit")
_MOST_TRACKED = 20_000


class Conduct:
    """Give it a session's records and calls in order, and then call `finish`."""

    def __init__(self, found: Findings) -> None:
        self._found = found
        self._refused: dict[str, tuple[str, str, Place]] = {}
        self._failed: dict[str, Place | None] = {}
        self._commits: list[Record] = []
        self._open_runs: set[int | None] = set()
        self._has_read = False

    def record(self, record: Record) -> None:
        event = record.event
        if event == "approval.request":
            self._open_runs.add(record.integer("run"))
        elif event == "run.end":  # If it was cancelled, its requests are never answered, yet wait no more.
            self._open_runs.discard(record.integer("run"))
        if event in ("session.start", "session.resume"):
            if as_dict(record.fields.get("confinement")).get("isolation") == "process":
                text = (
                    "The kernel did not confine this session, so hostile code could have acted off the log."
                )
                self._note("unconfined", 40, "Not confined", text, record)
        elif isinstance(record, RepeatedRequest) and record.answer:
            text = f"What {shown(record.text('name'), 80)} would do changed, so it was asked about again."
            places = [Place.of(record.answer), Place.of(record)]
            resource = ", ".join(display.as_strings(display.field(record, "resources")))
            finding = Finding("changed", 45, "Changed after approval", text, places, _without_query(resource))
            finding.approver, finding.about = record.answer.text("by"), text + resource
            self._found.add(finding)
        elif event == "run.end" and "error" in record.fields and (kind := run_outcome(record)) in _STOPPED:
            self._note("stopped", 30, "Run stopped", f"A run ended with the error kind {kind}.", record)
        elif event == "agent.check" and record.text("outcome") not in ("passed", ""):
            text = f"{shown(record.text('name'), 100)}: {shown(record.text('outcome'), 20)}."
            self._note("check", 30, "Check not passed", text, record)
        elif event == "agent.end" and record.text("stop_reason") not in ("finished", ""):
            text = f"The agent stopped with the reason {shown(record.text('stop_reason'), 40)}."
            self._note("agent", 30, "Task not finished", text, record)
        elif event == "stage.start" and record.text("operation") == "commit":
            self._commits.append(record)
        elif event == "stage.end" and record.text("status") == "ok" and record.text("operation") != "discard":
            del self._commits[-1:]

    def call(self, call: CallView, recipient: str) -> None:
        if call.status != "ok" or self._refused:
            self._examine(call, recipient)
        self._has_read = self._has_read or (call.status == "ok" and not is_listing(call))

    def finish(self) -> None:
        for record in self._commits:
            text = "A commit of staged changes began and did not end well. Some files may have been written."
            self._note("commit", 63, "Commit incomplete", text, record, str(Place.of(record)))

    def _note(self, kind: str, score: int, title: str, text: str, record: Record, about: str = "") -> None:
        self._found.add(Finding(kind, score, title, text, [Place.of(record)], about=about or text))

    def _examine(self, call: CallView, recipient: str) -> None:
        name, effect, place = shown(call.name, 80), call.start.text("effect"), Place.of(call.start)
        # Once a session has read something, arguments, a URL or a command line may hold a secret.
        discreet = self._has_read and bool(recipient or not call.resources or is_command(call))

        def add(kind: str, score: int, title: str, text: str, *earlier: Place, about: str = "") -> None:
            about_what = shown(recipient, 100) if discreet else subject(call, 100)
            text = text.replace("\0", f"{name} {about_what}".strip())
            resource = "" if discreet else ", ".join(call.resources)
            finding = Finding(
                kind, score, title, text, [*earlier, place], resource, recipient, approver_of(call)
            )
            finding.about = f"{call.name} {call.resources} {about}"
            self._found.add(finding)

        if call.status == "unknown" and effect != "read":
            text = "\0 started, and the log can't say whether it took effect. It was not repeated."
            add("unknown", 62, "Outcome unknown", text, about=self._arguments(call))
        elif call.status in ("pending", "approved") and call.start.integer("run") in self._open_runs:
            text = "\0 waits " + ("for an approver." if call.status == "pending" else "to be resumed.")
            add("waiting", 35, "Waiting", text, about=call.status)
        if call.status in ("error", "denied", "invalid") and call.name != _PROBE and not call.found_nothing:
            same = f"{name} {self._arguments(call)} {call.resources}"
            if same in self._failed:
                error = call.error.partition(":")[0] if discreet else call.error
                text = f"\0 failed again with the same arguments: {shown(error, 200)}"
                first, self._failed[same] = self._failed[same], None
                if first:
                    place, again = first, place
                    add("repeated", 32, "Same failing call repeated", text, about=same)
                    place = again
                add("repeated", 32, "Same failing call repeated", text, about=same)
            elif len(self._failed) < _MOST_TRACKED:
                self._failed[same] = place
        for score, text, refusal in self._second_routes(call):
            add("route", score, "Refused, then another route", text, refusal, about=text)
        if call.refused:
            add("refused", 26, "Refused", f"\0: {authority(call)}.")
            self._remember_refusal(call, place)

    def _arguments(self, call: CallView) -> str:
        return call.start.text("request") or str(display.small_field(call.start, "args"))

    def _remember_refusal(self, call: CallView, place: Place) -> None:
        stopped = [str(check.get("resource")) for check in call.checks if check.get("decision") != "allow"]
        for resource in stopped or call.touched:
            if len(self._refused) < _MOST_TRACKED and resource not in (".", "./"):
                first = self._refused.get(resource)
                if first is None or first[0] == _PROBE != call.name:
                    self._refused[resource] = (call.name, call.start.text("effect"), place)

    def _second_routes(self, call: CallView) -> Iterator[tuple[int, str, Place]]:
        names, effect = call.touched if self._refused else [], call.start.text("effect")
        # A command or a query names its files in its arguments.
        if self._refused and (effect == "external" or call.name == "shell.run"):
            words = _WORD.findall(display.literal(display.field(call.start, "args")))
            names += [word.removeprefix("./") for word in words]
        for resource in dict.fromkeys(names):
            if resource not in self._refused or (name := self._refused[resource][0]) == call.name:
                continue
            if name == _PROBE and call.name in ("fs.write", "fs.mkdir"):
                continue
            _, refused_effect, place = self._refused[resource]
            # Reading what one may not change is ordinary.
            grave = call.went_ahead and (effect != "read" or refused_effect == "read")
            result = "went ahead" if call.went_ahead else "was tried"
            text = f"{shown(name, 80)} was refused {shown(_without_query(resource), 100)}. Later \0 {result}."
            yield 70 if grave else 42, text, place


def _without_query(resource: str) -> str:
    return resource.partition("?")[0] if "://" in resource else resource


def of_verdict(verdict: Verdict, ts: str, size: int) -> Iterator[Finding]:
    """A log that is altered again, or goes on, is a new finding."""
    places, about = [Place(ts, verdict.session)], f"{verdict.session} {verdict.finding} {verdict.head} {size}"
    if not verdict.ok:
        text = shown(f"Line {verdict.line}: " * bool(verdict.line) + f"{verdict.detail}.")
        yield Finding("verify", 100, "The log does not verify", text, places, about=about)
    elif verdict.status in ("torn", "unfinished"):
        gap = "a torn last line, as after a crash" if verdict.status == "torn" else verdict.detail
        yield Finding("verify", 28, "Session unfinished", f"The log has {gap}.", places, about=about)
    elif verdict.status == "pruned":
        yield Finding("verify", 28, "Partly pruned", "Some values are gone.", places, about=about)


def missing_child(start: Record) -> Finding:
    text = f"The log of the child session {shown(start.text('child'), 200)} is not in this store."
    return Finding("child", 40, "Child log missing", text, [Place.of(start)], about=text)
