"""Whether a session can be brought back from its log. Resuming asks, and so does a run before it pauses."""

import re
import time
from collections import Counter
from collections.abc import Iterable

from coderuntime.core.binding.action import Provider
from coderuntime.core.errors import AuditError, ReplayError, Unreplayable
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.history import History, LoggedRun
from coderuntime.core.journal.reader import Record, with_children
from coderuntime.core.session.deploys import difference
from coderuntime.core.session.playback import check_held, lent_file
from coderuntime.core.session.replay import check_hash_seed

_BULK = ("args", "checks", "code", "details", "inputs", "result", "stdout", "stderr", "tape", "value")


def check_resumable(
    session: SessionState, history: History, *, variables: bool, changes: bool = False
) -> None:
    """Raise ReplayError, with the cause and the fix, unless `session` can go on from `history`.

    With `changes`, the actions that it called may differ now.
    """
    _check_guards(session, history)
    check_hash_seed(history)
    _check_calls(session, history)
    if variables:
        _check_variables(session, history, changes)
    elif history.open_run and not changes:
        _check_signatures(session, history, [history.open_run])


def _check_variables(session: SessionState, history: History, changes: bool) -> None:
    if not changes:
        _check_signatures(session, history, [*history.lifetime, *filter(None, [history.open_run])])
    check_replayable([*filter(None, [history.interrupted]), *history.since_checkpoint])


def check_replayable(runs: Iterable[LoggedRun]) -> None:
    for run in runs:
        if run.end is not None and not run.is_whole:
            number = run.start.integer("run")
            raise Unreplayable(f"Run {number} was interrupted, at a point that no replay can find again.")
        check_held(run.start, "code", "inputs")
        for end in filter(None, (call.end for call in run.calls.values())):
            check_held(end, "result", "error")


def mentions(code: str, names: Iterable[str]) -> list[str]:
    return sorted(set(re.findall(r"(?<![\w.])\w+", code)).intersection(names))


def check_own(start: Record, own: Iterable[Provider]) -> None:
    """The runtime's capabilities must not stand in for those that the session had in their place."""
    if missing := sorted(set(start.items("session_capabilities", str)) - {each.name for each in own}):
        raise ReplayError(f"The session had its own {', '.join(missing)}. Pass capabilities= to resume it.")


def why_no_pause(session: SessionState, code: str) -> str | None:
    """What would keep the live session from resuming, going by what its log holds now.

    `code` is that of the run under way.
    """
    if session.parent is not None:
        return "it is the child of another session"
    if (log := session.log).digests_only:
        return "its log stores digests only"
    advice = ""
    try:
        log.commit()
        history = History(log.log, map(_without_values, with_children(log.read_back(log.log), log.read_back)))
        check_resumable(session, history, variables=False)
        advice = "; session.reset() starts afresh"
        # A tool call needs no variables, and the result that lost them has said so.
        if code or session.sandbox.worker or not history.interrupted:
            _check_variables(session, history, changes=False)
            _check_lent(session, history.since_checkpoint)
            _check_unsaved(session, history, code)
    except (ReplayError, AuditError) as error:
        why = str(error).removeprefix("The session can't").partition(": ")[2] or str(error)
        return why.replace(f" of {log.log}", "").rstrip(".") + advice  # The model reads this.
    return None


def _without_values(record: Record) -> Record:
    """The question is only whether the log has them, and together they can be gigabytes."""
    bulk = (name for name in _BULK if not record.is_digest(name))
    if "file" not in record.fields:
        record.fields.update(dict.fromkeys(record.fields.keys() & bulk))
    return record


def _check_unsaved(session: SessionState, history: History, code: str) -> None:
    """Only a replay brings back what the checkpoint lacks, and this run can't do without it."""
    if history.checkpoints and (used := mentions(code, history.checkpoints[-1].unsaved)):
        runs = history.lifetime[
            max((each.runs for each in history.checkpoints if not each.unsaved), default=0) :
        ]
        try:
            check_replayable(runs)
            _check_lent(session, runs)
        except Unreplayable as error:
            cause = str(error).removeprefix("The session can't be replayed: ")
            raise Unreplayable(f"this run uses {used[0]}, which no checkpoint can hold. {cause}") from None


def _check_lent(session: SessionState, runs: list[LoggedRun]) -> None:
    """A resume finds this out as it replays. A run that is about to pause must know it beforehand."""
    find, until = session.sandbox.descriptors.find, time.monotonic() + session.limits.wall_seconds
    for run in runs:
        for call in run.calls.values():
            if (end := call.end) and "file" in end.fields and "error" not in end.fields:
                name, size, digest = lent_file(call, end)
                if not find(end.items("file", str), size, digest, lambda: time.monotonic() > until):
                    raise Unreplayable(f"{name} has changed since it was read.")


def _check_guards(session: SessionState, history: History) -> None:
    """Nothing that held the session back may be missing now."""
    start, now = history.start, session.menu.capabilities
    if parent := start.fields.get("parent"):
        raise ReplayError(f"This is a child session. Resume its parent, {parent['session']}.")
    check_own(start, session.own)
    if direct := [name for name in start.items("staged", str) if name in now and now[name].stage is None]:
        raise ReplayError(
            f"The session staged the writes of {direct[0]}. Resume with staged=True, or --review."
        )
    if missing := sorted(set(start.items("imports", str)) - set(session.shared.imports)):
        raise ReplayError(f"The session could import {', '.join(missing)}. Resume with the same imports.")
    if missing := sorted(Counter(_hooks_in_force(history)) - Counter(session.shared.facts["hooks"])):
        raise ReplayError(
            f"The session ran under hooks that are missing now: {', '.join(missing)}. "
            "Give them again, with hooks=, --hook or the config's hooks."
        )


def _hooks_in_force(history: History) -> list[str]:
    if "hooks" in history.opened.fields:
        return history.opened.items("hooks", str)
    # The first release named a hook only where it decided on a call, and then as a rule.
    policies = str([history.opened.json("policy"), history.start.json("narrowing")])
    rules = {call.intent.text("rule") for call in history.calls} - {"hook partial"}
    return [f"before {rule[5:]}" for rule in rules if rule.startswith("hook ") and rule not in policies]


def _check_calls(session: SessionState, history: History) -> None:
    """The policy's counts and the capabilities' state must come back, even if the variables need not."""
    for at, call in enumerate(history.calls):
        name = call.name.partition(".")[0]
        capability = session.menu.capabilities.get(name)
        matters = (
            session.ledger.remembers or session.shared.hooks or (capability and capability.restore_hooks)
        )
        if call.went_ahead and (matters or at >= history.before_reset):
            check_held(call.intent, "resources")
            check_held(call.end or call.intent, "checks")
        stateful = call.end and call.end.fields.get("stateful") and at >= history.reloaded.get(name, 0)
        if stateful and capability is not None and not capability.restore_hooks:
            raise ReplayError(
                f"The session can't resume: caps.{name} keeps state and has no on_restore hook "
                f"to rebuild it. It kept state in {call.end}."
            )


def _check_signatures(session: SessionState, history: History, runs: list[LoggedRun]) -> None:
    signatures, entries = history.offer.value("signatures"), session.menu.entries
    earliest = {call.name: call for run in runs[::-1] for call in [*run.calls.values()][::-1]}
    for name, call in earliest.items():
        if name not in signatures or (name in entries and entries[name][0].accepts(signatures[name])):
            continue
        capability, _, action = name.partition(".")
        change: str | None = "is not among the capabilities given"
        if name in entries:
            with history.offer.blamed():
                stub = history.offer.value("menu").get(capability, {}).get("actions", {}).get(action, "")
            change = difference(entries[name][0], signatures[name], stub)
        if change is not None:
            raise ReplayError(
                f"The session can't resume: {name}, called in {call.first}, {change}. "
                "Resume with the capabilities that the session had. Or keep its variables and go on with "
                "these, by giving accept_changes=True or --accept-changes."
            )
