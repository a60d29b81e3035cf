"""An agent's records as steps: what the model saw and said, what was checked, and why it stopped."""

from collections.abc import Callable
from typing import Any

from coderuntime.audit.display import as_dict, as_dicts, as_strings, prose
from coderuntime.audit.steps import TEXT_CHARS, Get, LogStep, brief
from coderuntime.core.journal.reader import Record


def _agent_start(step: LogStep, get: Get, record: Record) -> None:
    step.title, step.subject = "agent started", f"{brief(get('model'))}, {brief(get('mode'))} mode"
    step.add("task", get("task"))
    step.add("checks", ", ".join(as_strings(get("checks"))))
    step.add("system", get("system"), minor=True)
    step.add("tools", get("tools"), minor=True)


def _model_request(step: LogStep, get: Get, record: Record) -> None:
    step.title, step.subject = "model saw", f"step {brief(get('step'))}"
    step.add("compacted", get("compacted"))
    messages = get("messages")
    for message in as_dicts(messages):
        step.add(brief(message.get("role"))[:20], message.get("content"))
        step.add("images", message.get("outputs"))
    if type(messages) is not list:
        step.add("messages", messages)


def _model_response(step: LogStep, get: Get, record: Record) -> None:
    step.title, step.subject, step.note = "model said", f"step {brief(get('step'))}", _usage(get("usage"))
    if get("error") or get("problem"):
        step.status, step.tone = "error" if get("error") else "not run", "bad"
    step.add("reasoning", get("reasoning"), minor=True)
    step.add("text", get("text"))
    for call in as_dicts(get("calls")):
        text = f"{brief(call.get('name'))} {prose(call.get('arguments'), TEXT_CHARS)}"
        # A call that ran is shown by its run. One that did not is seen only here.
        step.add("calls", text, minor=not step.status)
    step.add("problem", get("problem"))
    step.add("error", get("error"))
    if get("stop") != "end":
        step.add("stop", get("stop"), minor=True)


def _observation(step: LogStep, get: Get, record: Record) -> None:
    step.title, step.subject = record.event.removeprefix("agent."), f"step {brief(get('step'))}"
    step.add("text", get("text"), minor=True)


def _check(step: LogStep, get: Get, record: Record) -> None:
    step.title, step.subject, step.status = "check", brief(get("name")), brief(get("outcome"))
    step.tone = "ok" if step.status == "passed" else "bad" if step.status == "failed" else "warn"
    step.add("detail", get("detail"))


def _agent_end(step: LogStep, get: Get, record: Record) -> None:
    verified = get("verified")
    step.title, step.status, step.note = "agent stopped", brief(get("stop_reason")), _usage(get("usage"))
    step.subject = "verified" if verified is True else "not verified"
    step.tone = "ok" if step.status == "finished" and verified is not False else "warn"
    step.add("answer", get("answer"))
    step.add("error", get("error"))


def _usage(usage: Any) -> str:
    used = [as_dict(usage).get(name) for name in ("input_tokens", "output_tokens")]
    if not all(type(each) is int for each in used):
        return ""
    return f"{used[0]:,} tokens in, {used[1]:,} out" + " (estimated)" * bool(usage.get("estimated"))


DESCRIBERS: dict[str, Callable[[LogStep, Get, Record], None]] = {
    "agent.start": _agent_start,
    "model.request": _model_request,
    "model.response": _model_response,
    "agent.observation": _observation,
    "agent.notice": _observation,
    "agent.check": _check,
    "agent.end": _agent_end,
}
