"""A log as the steps that a person reads. The terminal and the report both draw these."""

from collections.abc import Callable, Mapping
from typing import Any

from coderuntime import pictures
from coderuntime.audit import display, trajectory
from coderuntime.audit.calls import CallView, RepeatedRequest, refused_by
from coderuntime.audit.display import as_dict, as_dicts, as_strings, literal, prose, shown
from coderuntime.audit.masking import mask_json
from coderuntime.audit.steps import DIFF_CHARS, Fact, Get, LogStep, Tone, brief
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.scrubber import REDACTED

# The next `model.request` repeats these, as the model saw them.
ECHOED = ("agent.observation", "agent.notice")
_VALUE_CHARS = 600
_MOST_LISTED = 20
_TONES: dict[str, Tone] = {"ok": "ok", "error": "warn", "invalid": "warn", "denied": "bad", "unknown": "bad"}


def step_of(item: Record | CallView, only_for: Mapping[str, str] | None = None) -> LogStep:
    """`only_for` has a session's labels, if the reader may not know of the rules for other labels."""
    if isinstance(item, CallView):
        return _call(item)
    event = shown(item.event, 80)
    step = LogStep(item.line, shown(item.text("ts"), 40), event, event, run=item.integer("run"))

    def get(name: str) -> Any:
        tree = display.field(item, name)
        return _policy_for(tree, only_for) if name == "policy" and only_for is not None else tree

    _DESCRIBERS.get(item.event, _other)(step, get, item)
    return step


def _policy_for(policy: Any, labels: Mapping[str, str]) -> dict[str, Any]:
    """Of a rule that is for several values of a label, only the session's own value is left."""
    rules = []
    for rule in display.rules_in(policy):
        wanted = as_dict(rule.get("labels"))
        if all(labels.get(name) in as_strings(values) for name, values in wanted.items()):
            rules.append(rule | {"labels": {name: [labels[name]] for name in wanted}} if wanted else rule)
    return {"layers": [rules]}


def authority(call: CallView) -> str:
    """Who or what let the call through, or stopped it."""
    rule, approval = shown(call.start.text("rule"), 200), call.approval
    if refused_by(call.logged) == "capability":
        return "refused by the capability"
    if approval and call.decision != "deny":
        otherwise = "refused" if approval.get("by") else "not approved"
        answer = "approved" if approval.get("approved") is True else otherwise
        by = f" by {brief(approval['by'])}" if approval.get("by") else ""
        return f"{answer}{by} ({rule})" if rule else answer + by
    if call.decision == "allow" and call.refused:
        rules = [check.get("rule") for check in call.checks if check.get("decision") != "allow"]
        return "refused on the way" + (f" ({brief(rules[-1])})" if rules and rules[-1] else "")
    if call.decision == "deny" and not rule:
        return "no rule allows it"
    return rule


def subject(call: CallView, limit: int = 200) -> str:
    """What the call was about: its resources, or else its arguments."""
    if resources := call.resources:
        in_all = call.start.integer("resources_cut")
        return shown(", ".join(dict.fromkeys(resources)), limit) + (
            f" … [cut; {in_all:,} in all]" if in_all else ""
        )
    return _arguments(call.start, limit) if call.start.fields.get("args") else ""


def marks(call: CallView, *more: str) -> str:
    """What follows a call's subject, such as " (native, 5.0 MiB streamed)"."""
    words = ["native"] * call.native + ["not there"] * call.found_nothing
    if streamed := call.streamed:
        words.append(display.file_size(streamed["size"]) + " streamed" * call.went_ahead)
    return f" ({', '.join([*words, *more])})" if words or more else ""


def _arguments(start: Record, limit: int) -> str:
    cut = as_dict(display.small_field(start, "args_cut"))
    if type(cut.get("start")) is str and type(cut.get("size")) is int:
        return f"{shown(mask_json(cut).get('start', ''), 2000)[:limit]} … [cut; {cut['size']:,} bytes in all]"
    return literal(display.field(start, "args"), limit)


def _call(call: CallView) -> LogStep:
    start, end = call.start, call.end
    ts = (call.answer if call.answer and start.event == "approval.request" else start).text("ts")
    step = LogStep(start.line, shown(ts, 40), "call", shown(call.name, 80), subject(call) + marks(call))
    step.status, step.tone = shown(call.status, 20), _TONES.get(call.status, "warn")
    step.note = authority(call)
    if call.status == "ok" and call.error:  # The handler ran, and its result was withheld.
        step.tone = "warn"
    elif call.found_nothing:
        step.tone = "plain"
    step.run, step.line = start.integer("run"), start.integer("line")
    step.facts.append(Fact("args", _arguments(start, _VALUE_CHARS), minor="args_cut" not in start.fields))
    step.add("effect", start.text("effect") + ", names only" * ("names_only" in start.fields), minor=True)
    step.add("kinds", display.field(start, "kinds"), _VALUE_CHARS, minor=True)
    if streamed := call.streamed:
        step.add("content", f"{streamed['size']:,} bytes, not in the log. SHA-256 {streamed['sha256']}")
    if call.requests > 1:
        step.add("asked", f"{call.requests} times. Only the answer to the last request counts.")
    error = call.error or (start.text("reason") if call.refused else "")
    step.add("error", error, 2000, minor=call.found_nothing)
    if not call.error:  # A refusal's message quotes it.
        step.add("reason", call.approval.get("reason"), 2000)
    checks = call.checks
    for label, allowed in (("withheld", False), ("reached", True)):
        found = [check for check in checks if (check.get("decision") == "allow") is allowed]
        named = [
            f"{brief(check.get('name'))} {brief(check.get('resource'))}" for check in found[:_MOST_LISTED]
        ]
        more = f" and {len(found) - len(named):,} more" if len(found) > len(named) else ""
        step.add(label, ", ".join(named) + more, minor=allowed)
    if end is None:
        return step
    step.took = display.duration(end.number("duration_ms") or None)
    if end.fields.get("result") is not None:
        step.facts.append(Fact("result", literal(display.field(end, "result"), _VALUE_CHARS), minor=True))
    details = as_dict(display.field(end, "details"))
    step.add("details", {key: each for key, each in details.items() if key != "files"}, 2000, minor=True)
    step.add("remark", display.field(end, "remark"))
    step.add("attempts", end.integer("attempts"))
    step.add("traceback", display.field(end, "traceback"), minor=True)
    step.add_files(call.files)
    return step


def _session_start(step: LogStep, get: Get, record: Record) -> None:
    resumed = record.event == "session.resume"
    step.title = "session resumed" if resumed else "session started"
    confinement = as_dict(get("confinement"))
    layers = ", ".join(as_strings(confinement.get("layers")))
    step.subject = shown(
        f"{brief(confinement.get('isolation'))} isolation" + (f" ({layers})" if layers else "")
    )
    if parent := as_dict(get("parent")):
        step.link, step.note = brief(parent.get("session")), f"child of call {brief(parent.get('call'))} in"
    if get("state_lost"):
        step.status, step.tone = "variables lost", "warn"
    step.add("actions", ", ".join(as_dict(get("signatures"))), minor=resumed)
    for name in ("policy", "narrowing"):
        step.add(name, "\n".join(map(_rule, display.rules_in(get(name)))), minor=True)
    step.add("hooks", ", ".join(as_strings(get("hooks"))))
    step.add("limits", get("limits"), minor=True)
    step.add("versions", get("versions"), minor=True)
    for name in ("checkpoint", "fallback", "lost", "uncertain", "accept_changes"):
        step.add(name, get(name), 2000, minor=name == "checkpoint")
    step.add("torn line", get("torn"), 300)


def _rule(rule: dict[str, Any]) -> str:
    name = brief(rule.get("id"))
    rest = {key: each for key, each in rule.items() if key != "id"}
    plain = name.startswith(f"{rule.get('decision')} ") and rest.keys() <= {"decision", "calls", "resources"}
    return name if plain else f"{name}: {literal(rest)}"


def _child(step: LogStep, get: Get, record: Record) -> None:
    step.title, step.link = "child session", brief(get("child"))
    step.note = f"call {brief(get('call'))} started"


def _run_start(step: LogStep, get: Get, record: Record) -> None:
    step.title = f"run {step.run}"
    if "tool" in record.fields:
        step.subject = f"tool call {brief(get('tool'))}"
    else:
        step.add_code(get("code"))
    step.add("inputs", get("inputs"), _VALUE_CHARS)


def _run_end(step: LogStep, get: Get, record: Record) -> None:
    error = as_dict(get("error"))
    step.title = f"run {step.run} ended"
    step.status = brief(get("status")) + (f": {brief(error['kind'])}" if "kind" in error else "")
    step.tone = "ok" if get("status") == "ok" else "bad"
    step.took = display.duration(record.number("wall_ms"))
    used = [f"{display.duration(cpu)} CPU"] if (cpu := record.number("cpu_ms")) is not None else []
    used += [f"{peak:,.0f} MB at peak"] if (peak := record.number("peak_memory_mb")) else []
    step.note = ", ".join(used + ["variables lost"] * bool(get("state_lost")))
    _output(step, get, record)
    if record.fields.get("value") is not None:
        step.facts.append(Fact("value", literal(get("value"))))
    if "message" in error:
        step.line = error["line"] if type(error.get("line")) is int else None
        where = f"line {step.line}: " if step.line else ""
        step.add("error", f"{where}{brief(error.get('type'))}: {prose(error['message'])}")
        step.add("traceback", error.get("traceback"), minor=True)
    else:
        step.add("error", error)


def _run_pause(step: LogStep, get: Get, record: Record) -> None:
    step.title, step.status, step.tone = f"run {step.run}", "paused", "warn"
    step.subject = shown("waits for " + ", ".join(as_strings(get("requests"))))
    _output(step, get, record)


def _output(step: LogStep, get: Get, record: Record) -> None:
    step.add("stdout", get("stdout"))
    step.add("stderr", get("stderr"))
    if "outputs" in record.fields:
        held = [pictures.label(each.data) for each in display.pictures_of(record)]
        lost = [REDACTED] * ("outputs" in record.items("redacted", str))
        step.add("images", ", ".join(held + lost) or get("outputs"), _VALUE_CHARS)


def _request(step: LogStep, get: Get, record: Record) -> None:
    step.title, step.status, step.tone = "approval", "asked", "warn"
    step.subject = shown(" ".join([record.text("name"), *dict.fromkeys(as_strings(get("resources")))]), 200)
    step.note, step.line = brief(get("rule")), record.integer("line")
    if isinstance(record, RepeatedRequest):
        step.status = "asked again"
        lapsed = f", so the answer to {record.answer.text('id')} no longer counts" if record.answer else ""
        step.add("changed", f"What the call would do has changed since the last request{lapsed}.")
    step.add("request", f"{record.text('id')}, expires {display.moment(record.text('expires_at'))} UTC")
    step.add("reason", get("reason"))
    step.facts.append(Fact("args", _arguments(record, 2000)))
    if preview := get("preview"):
        step.facts.append(Fact("preview", prose(preview, DIFF_CHARS).rstrip("\n"), "diff"))


def _decision(step: LogStep, get: Get, record: Record) -> None:
    step.title, step.subject = "approval", brief(get("id"))
    step.status, step.tone = ("approved", "ok") if get("approved") is True else ("refused", "bad")
    step.note = ", ".join(
        f"{word} {brief(get(name))}" for word, name in (("by", "by"), ("via", "channel")) if get(name)
    )
    step.add("reason", get("reason"))


def _stage(step: LogStep, get: Get, record: Record) -> None:
    step.title = f"{brief(get('operation'))} {'started' if record.event == 'stage.start' else 'ended'}"
    step.subject = f"staged changes of {brief(get('capability'))}"
    if record.event == "stage.end":
        step.status, step.tone = brief(get("status")), "ok" if get("status") == "ok" else "bad"
    step.add("error", get("error"))
    step.add_files(as_dicts(get("files")))


def _other(step: LogStep, get: Get, record: Record) -> None:
    step.title = {
        "session.end": "session ended",
        "session.erase": "values erased",
        "session.reset": "variables reset",
        "session.checkpoint": "variables saved",
        "session.vouch": "values vouched for",
        "agent.resume": "agent resumed",
    }.get(step.event, step.event)
    for name in list(record.fields)[:50]:
        if name not in ("v", "seq", "ts", "session", "prev", "event", "mac"):
            step.add(
                shown(name, 20),
                get(name),
                2000,
                minor=name in ("menu", "signatures", "data", "wall_ms", "erased", "signature"),
            )


_DESCRIBERS: dict[str, Callable[[LogStep, Get, Record], None]] = {
    "session.start": _session_start,
    "session.resume": _session_start,
    "session.child": _child,
    "run.start": _run_start,
    "run.end": _run_end,
    "run.pause": _run_pause,
    "approval.request": _request,
    "approval.decision": _decision,
    "stage.start": _stage,
    "stage.end": _stage,
    **trajectory.DESCRIBERS,
}
