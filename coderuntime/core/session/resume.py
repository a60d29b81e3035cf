"""Bring a session back from its log: its standing with the policy, its capabilities' state, its variables."""

from dataclasses import asdict

from coderuntime.core.errors import ReplayError
from coderuntime.core.gate.context import standalone_context
from coderuntime.core.gate.state import Tenant, failure
from coderuntime.core.journal.chain import load_value, read_records
from coderuntime.core.results import Result, RunError
from coderuntime.core.session.history import History, PastCall, PastRun
from coderuntime.core.session.observation import observe
from coderuntime.core.session.replay import check_replayable, rerun
from coderuntime.core.session.runner import Runner
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import dump_json, encode, load_json

_UNKNOWN = "{} had started when the host stopped, and may have taken effect. Check before retrying."


def restore(runner: Runner, history: History, key: bytes | None) -> None:
    """Writes nothing to the log, so that a resume which fails leaves it as it was."""
    tenant = runner.tenant
    check_replayable(history)
    _check_signatures(tenant, history)
    tenant.next_call, runner.runs = history.next_call, len(history.runs)
    _restore_ledger(tenant, history, key)
    _restore_states(tenant, history)
    runner.state_lost = history.interrupted
    if history.interrupted:
        return
    for run in history.lifetime:
        with history.reading(run.start):
            if run.end is not None:
                rerun(history, run, runner.seat, tenant.threads, runner.gate.recall)
            else:
                history.needed(run.start, "code")
                history.needed(run.start, "inputs")


def close_loose_ends(tenant: Tenant, history: History) -> None:
    """Log what the crash left open and can't go on: calls with effects, and a run that can't be replayed."""
    run = history.open_run
    if run is None:
        return
    lost = history.interrupted and run.has_code
    for id, past in run.calls.items():
        if past.start is None or past.end is not None:
            continue
        if not past.went_ahead:
            kind = "InvalidCall" if past.start["decision"] == "invalid" else "PermissionDenied"
            status = "invalid" if kind == "InvalidCall" else "denied"
            error = frames.Failure(kind, past.start.get("reason", ""))
        elif _acted(past):
            status, error = "unknown", frames.Failure("OutcomeUnknown", _UNKNOWN.format(past.start["name"]))
        elif lost:
            status, error = "error", frames.Failure("CapabilityError", "the host stopped first.", True)
        else:
            continue
        record = {"event": "call.end", "call": id, "status": status, "duration_ms": 0.0}
        tenant.log.append(dict(record), {"error": dump_json(error)})
        past.end = {**record, "error": load_json(dump_json(error))}
    if lost:
        stopped = failure(
            "crashed", "the run can't go on, because the session was resumed without its variables."
        )
        record = {"event": "run.end", "run": run.start["run"], "status": "error", "state_lost": True}
        record |= {"interrupted": True, "wall_ms": 0, "cpu_ms": 0, "peak_memory_mb": 0}
        fields = {"value": None, "stdout": "", "stderr": "", "error": asdict(stopped)}
        tenant.log.append(dict(record), {name: encode(value) for name, value in fields.items()})
        run.end = record | fields


def past_result(history: History, run: PastRun, most: int) -> Result:
    end = run.end or {}
    with history.reading(run.start):
        error = history.value(end, "error")
        result = Result(
            end["status"],
            history.value(end, "value"),
            str(history.value(end, "stdout")),
            str(history.value(end, "stderr")),
            RunError(**error) if error and "kind" in error else None,
            [history.call_record(past) for past in run.calls.values() if past.start],
            state_lost=bool(end.get("interrupted")),
            session_id=history.start["session"],
            finished=bool(end.get("finished")),
        )
    result.observation = observe(result, "" if result.value is None else repr(result.value), most)
    return result


def _acted(past: PastCall) -> bool:
    return past.went_ahead and past.start is not None and past.start["effect"] != "read"


def _check_signatures(tenant: Tenant, history: History) -> None:
    then, now = load_value(history.path, history.signatures), load_json(tenant.menu.signatures)
    runs = [*([] if history.interrupted else history.lifetime), *filter(None, [history.open_run])]
    for past in (past for run in runs for past in run.calls.values()):
        name = past.first["name"]
        if name in then and then[name] != now.get(name):
            change = "has another signature now" if name in now else "is not among the capabilities given"
            raise ReplayError(
                f"The session can't resume: {name}, called in {history.place(past.first)}, {change}. "
                "Resume with the capabilities that the session had."
            )


def _restore_ledger(tenant: Tenant, history: History, key: bytes | None) -> None:
    """Count the calls of the session and of its children again, for the policy and for hooks."""
    if tenant.hooks:
        tenant.history += [history.call_record(past) for past in history.calls() if past.end or _acted(past)]
    for past in history.calls():
        if past.start is None or not past.went_ahead or not (past.end or _acted(past)):
            continue  # A read that was left open passes the gate again.
        start, end = past.start, past.end or {}
        with history.reading(start):
            history.needed(start, "resources")
            history.needed(end, "checks")
            name, resources = start["name"], history.value(start, "resources")
            operations = history.value(start, "operations", [name] * len(resources))
            needs = list(zip(operations, resources, strict=True)) or [(name, None)]
            checks = history.value(end, "checks", [])
            passed = [(each["name"], each["resource"]) for each in checks if each["decision"] == "allow"]
            succeeded = end.get("status", "unknown") in ("ok", "unknown")
            tenant.ledger.restore(
                name, start["effect"], history.value(start, "args"), needs, passed, succeeded
            )
    for child in history.children:
        path = history.path.with_name(f"{child}.jsonl")
        _restore_ledger(tenant, History(path, read_records(path, key)), key)


def _restore_states(tenant: Tenant, history: History) -> None:
    by_capability: dict[str, list[PastCall]] = {}
    for past in history.calls():
        name = past.first["name"].partition(".")[0]
        if past.went_ahead and past.first["seq"] > history.reloaded.get(name, 0):
            by_capability.setdefault(name, []).append(past)
    for name, capability in tenant.menu.capabilities.items():
        calls = by_capability.get(name, [])
        stateful = next((past.end for past in calls if past.end and past.end.get("stateful")), None)
        if stateful and not capability.restore_hooks:
            raise ReplayError(
                f"The session can't resume: caps.{name} kept state in {history.place(stateful)}, "
                "and has no on_restore hook to rebuild it."
            )
        for hook in capability.restore_hooks:
            records = [history.call_record(past) for past in calls]
            done = hook(standalone_context(tenant, capability, "restore"), records)
            if hasattr(done, "__await__"):
                tenant.threads.submit(done, None).result()
