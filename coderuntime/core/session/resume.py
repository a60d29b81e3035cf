"""Bring a session back from its log: what its policy has counted, its capabilities' state, its variables."""

from collections.abc import Iterator
from dataclasses import asdict

from msgspec import to_builtins

from coderuntime.core.cancel import failure
from coderuntime.core.errors import Unreplayable
from coderuntime.core.gate.context import standalone_context
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.history import History, LoggedRun
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.vouches import logged_vouches, vouches_of
from coderuntime.core.journal.writer import Fields
from coderuntime.core.results import Recovery
from coderuntime.core.session.resumable import check_resumable
from coderuntime.core.session.variables import bring_back
from coderuntime.core.wire import frames

_UNKNOWN = "{} had started when the host stopped, and may have taken effect. Check before retrying."


def restore(
    session: SessionState, history: History, variables: bool, changes: bool
) -> tuple[Recovery, list[Fields]]:
    """Also gives the records that close what a crash left open. It writes none, in case it fails."""
    variables = variables and history.interrupted is None
    check_resumable(session, history, variables=variables, changes=changes)
    closing = list(_loose_ends(session, history.open_run, variables)) if history.open_run else []
    for fields in closing:
        history.take(Record(history.log, 0, {**fields, "session": session.id}))
    session.next_call, session.runs, session.state_lost = history.next_call, len(history.runs), not variables
    _restore_counts(session, history)
    _restore_states(session, history)
    try:
        return bring_back(session, history) if variables else Recovery(), closing
    except Unreplayable as error:
        if history.open_run or all(run.is_whole for run in history.lifetime):
            raise
        session.state_lost = True  # As after any interrupted run that has no checkpoint.
        return Recovery(fallback=str(error)), closing


def _loose_ends(session: SessionState, run: LoggedRun, variables: bool) -> Iterator[Fields]:
    """What can't go on: calls with effects, and a run that can't be replayed."""
    # A tool call that has had its say needs no arguments to be finished.
    settled = any(call.end or call.intent.text("effect") not in ("", "read") for call in run.calls.values())
    lost = not variables if run.has_code else not settled and run.arguments.is_withheld("args")
    entries = session.menu.entries
    for id, call in run.calls.items():
        if call.start is None or call.end is not None:
            continue
        if not call.went_ahead:
            status, kind = (
                ("invalid", "InvalidCall") if call.decision == "invalid" else ("denied", "PermissionDenied")
            )
            error = frames.Failure(kind, call.start.text("reason"))
        elif call.start.text("effect") != "read":
            status, error = "unknown", frames.Failure("OutcomeUnknown", _UNKNOWN.format(call.name))
        elif lost or (call.name in entries and entries[call.name][0].effect != "read"):  # Logged as a read.
            status, error = "error", frames.Failure("CapabilityError", "the host stopped first.", True)
        else:
            continue
        yield {
            "event": "call.end",
            "call": id,
            "status": status,
            "duration_ms": 0.001 if status == "error" else 0.0,  # An error that took no time never started.
            "error": to_builtins(error),
        }
    if lost:
        lacking = "its variables" if run.has_code else "the call's arguments"
        why = failure("crashed", f"the run can't go on, because the session was resumed without {lacking}.")
        record = {"event": "run.end", "run": run.start.integer("run"), "status": "error"}
        record |= {"state_lost": True, "interrupted": True} if run.has_code else {}
        record |= {"wall_ms": 0, "cpu_ms": 0, "peak_memory_mb": 0}
        yield record | {"value": None, "stdout": "", "stderr": "", "error": asdict(why)}


def _restore_counts(session: SessionState, history: History) -> None:
    """Apply the calls of the session and of its children again, for the policy and for hooks."""
    to_redo = set(history.open_run.calls.values()) if history.open_run else set()
    effects = {name: action.effect for name, (action, _) in session.menu.entries.items()}
    for record, call in history.timeline:
        if call is None:
            session.ledger.vouched.add(logged_vouches(record))
        elif session.ledger.remembers:
            with record.blamed():
                usage = call.usage_after(record, effects)
                usage.vouches = vouches_of(call, record, session.ledger) if record is call.end else None
                session.ledger.apply(usage)
    for call in history.calls:
        if call.start is None or (call.end is None and call in to_redo):
            continue
        if call.end is None and call.usage is not None and call.usage.effect != "read":
            call.usage.status = "unknown"
            session.ledger.apply(call.usage)
        if session.shared.hooks:
            with call.start.blamed():
                session.memory.calls.append(call.as_result())


def _restore_states(session: SessionState, history: History) -> None:
    for name, capability in session.menu.capabilities.items():
        for hook in capability.restore_hooks:
            since = history.calls[history.reloaded.get(name, 0) :]
            with history.start.blamed():
                calls = [
                    call.as_result() for call in since if call.went_ahead and call.name.startswith(f"{name}.")
                ]
            done = hook(standalone_context(session, capability, "restore"), calls)
            if hasattr(done, "__await__"):
                session.shared.threads.submit(done, None).result()
