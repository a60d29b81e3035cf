"""Open a session, resume one, change what it is offered, and close it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any

from coderuntime.core import logs
from coderuntime.core.binding.action import Provider
from coderuntime.core.errors import AuditError
from coderuntime.core.gate.context import CallContext
from coderuntime.core.gate.menu import Menu
from coderuntime.core.gate.state import Approver, SessionState, Shared
from coderuntime.core.isolation.launch import HASH_SEED
from coderuntime.core.journal.history import History
from coderuntime.core.journal.reader import Record, with_children
from coderuntime.core.journal.scrubber import Scrubber
from coderuntime.core.journal.writer import Fields, LogWriter
from coderuntime.core.limits import Limits
from coderuntime.core.policy import Ledger, Policy
from coderuntime.core.results import Recovery
from coderuntime.core.session.resume import restore
from coderuntime.core.wire.values import dump_json

_LIMITS = [each.name for each in fields(Limits)]
_read_limits = attrgetter(*_LIMITS)


def open_session(
    shared: Shared,
    id: str,
    labels: Mapping[str, str],
    limits: Limits | None,
    policy: Policy | None,
    parent: CallContext | None,
    given: Mapping[str, Any],
) -> SessionState:
    """`given` has `context`, `own` and `timezone`, and `approver` if the session has its own.

    A child takes its parent's terms, and can only narrow them.
    """
    above = parent.session if parent else None
    terms, narrowing = {"approver": (above or shared).approver, **given}, policy
    if parent and above:
        replaced = {each.name for each in given["own"]}
        terms["own"] = [*(each for each in above.own if each.name not in replaced), *given["own"]]
        terms["context"] = parent.context if given["context"] is None else given["context"]
        labels = {**labels, **above.labels}
        if above.narrowing is not None:
            narrowing = above.narrowing if policy is None else above.narrowing.narrow(policy)
    ledger = above.ledger if above else shared.policy.ledger(labels, shared.counts)
    ledger = ledger if policy is None else ledger.narrow(policy, labels)
    limits = (above or shared).limits if limits is None else (above or shared).limits.narrow(limits)
    menu = menu_for(shared, terms["own"], narrowing, ledger)
    log = LogWriter.create(shared.store.log(id), shared.key)
    try:
        log.digests_only = shared.digests_only
        if shared.store.secret is not None:
            log.encrypt()
        session = SessionState(shared, log, labels, limits, ledger, menu, narrowing, parent=parent, **terms)
        record = _start_record(session, "approver" in given)
        if parent and above:
            log.scrubber = above.log.scrubber
            record["parent"] = {"session": above.id, "call": parent.call.id}
        log.append(record)
        log.commit()
        if parent and above:
            above.log.append({"event": "session.child", "child": id, "call": parent.call.id})
            above.log.commit(durable=True)  # Or a resumed parent would forget what its child spent.
    except BaseException:
        log.release()
        raise
    return session


def resume_session(
    shared: Shared,
    id: str,
    given: Mapping[str, Any],
    variables: bool,
    changes: bool,
    scrubber: Scrubber | None,
) -> tuple[SessionState, History, Recovery]:
    log, records, torn = LogWriter.reopen(shared.store.log(id), shared.key)
    with ExitStack() as undo:
        undo.callback(log.release)
        log.scrubber = log.scrubber if scrubber is None else scrubber
        if shared.store.secret is not None and not log.encrypted:
            raise AuditError(  # Or whoever can write to the store could begin a conversation in clear.
                f"The session {id} began without encryption, so what it went on to say would be stored in "
                "clear. Finish it without audit_secret= or --secret-file, or open a new one."
            )
        history = History(log.log, with_children(iter(records), log.read_back))
        with (start := history.start).blamed():
            limits = shared.limits.narrow(replace(shared.limits, **start.fields["limits"]))
            labels = dict(start.fields["labels"])
            narrowing = Policy.from_data(start.value("narrowing")) if "narrowing" in start.fields else None
        terms = {
            "approver": usual_approver(shared, start),
            "timezone": start.text("timezone") or None,
            "count_id": history.opened.text("count_id"),
            **given,
        }
        ledger = _policy(shared, narrowing).ledger(labels, shared.counts)
        menu = menu_for(shared, given["own"], narrowing, ledger)
        session = SessionState(shared, log, labels, limits, ledger, menu, narrowing, **terms)
        undo.callback(session.sandbox.stop)
        log.scrubber.was_given_any |= history.has_secrets
        recovery, closing = restore(session, history, variables, changes)
        record = {
            "event": "session.resume",
            "state_lost": session.state_lost,
            **shared.facts,
            **_offer(log, menu),
        }
        record |= {"count_id": session.count_id} if session.count_id else {}
        record |= {"torn": torn.decode(errors="replace")} if torn else {}
        record |= {"checkpoint": recovery.checkpoint} if recovery.checkpoint else {}
        record |= {"accept_changes": True} if changes else {}
        said = {name: getattr(recovery, name) for name in ("lost", "uncertain", "fallback")}
        log.append(record, {name: dump_json(value) for name, value in said.items() if value})
        for each in closing:
            log.append(each)
        log.commit(durable=True)
        undo.pop_all()
    return session, history, recovery


def usual_approver(shared: Shared, start: Record) -> Approver | str | None:
    """Where none is given again. If the session had its own, the runtime's must not stand in for that."""
    return {"": shared.approver, "pause": "pause"}.get(start.text("approver"))


def last_record(history: History | None) -> Fields | None:
    """What a closing session writes. One that resumed a paused run and never went on is still paused."""
    if history is None or (run := history.open_run) is None:
        return {"event": "session.end"}
    paused = {"event": "run.pause", "run": run.start.integer("run"), "stdout": "", "stderr": ""}
    return paused | {"requests": [request.id for request in history.pending()]} if run.paused else None


def close_session(session: SessionState, last: Fields | None) -> None:
    """Free the worker and the lease, after writing the `last` record if there is one."""
    try:
        session.sandbox.stop()
        if last is not None:
            session.log.append(last)
        if session.log.is_behind():  # One that was parked has no lease, and nothing to write.
            session.log.commit()
    finally:
        session.log.release()
        for each in [*session.kept.values()]:
            try:
                each.close()
            except Exception:
                logs.logger().exception("what a capability kept did not close", session=session.id)


def menu_for(shared: Shared, own: Sequence[Provider], narrowing: Policy | None, ledger: Ledger) -> Menu:
    base = shared.menu
    if not own:
        return (base if narrowing is None else base.narrowed(_policy(shared, narrowing))).for_session(ledger)
    return base.with_own(own, _policy(shared, narrowing), ledger)


def refresh(session: SessionState, own: Sequence[Provider]) -> None:
    """Take up the runtime's capabilities as they are now, and `own` as the session's."""
    old, new = session.menu.capabilities, menu_for(session.shared, own, session.narrowing, session.ledger)
    for name in sorted(old.keys() | new.capabilities.keys()):
        changed = session.menu.versions.get(name) != new.versions.get(name)
        if changed or old.get(name) is not new.capabilities.get(name):
            session.log.append({"event": "session.reload", "capability": name, **_offer(session.log, new)})
            session.memory.states.pop(name, None)
    session.menu, session.own = new, own


def _policy(shared: Shared, narrowing: Policy | None) -> Policy:
    return shared.policy if narrowing is None else shared.policy.narrow(narrowing)


def _start_record(session: SessionState, own_approver: bool) -> Fields:
    shared = session.shared
    record = {
        "event": "session.start",
        "labels": dict(session.labels),
        "limits": dict(zip(_LIMITS, _read_limits(session.limits), strict=True)),
        "imports": shared.imports,
        "hash_seed": HASH_SEED,
        "values": "digests" if shared.digests_only else "full",
        "keyed": shared.key is not None,
    }
    if cipher := session.log.cipher:
        record |= {"values": "encrypted", "secret": cipher.mark}
    if session.narrowing is not None:
        record["narrowing"] = session.narrowing.to_data()
    if staged := [name for name, each in session.menu.capabilities.items() if each.stage is not None]:
        record["staged"] = staged
    if session.count_id:
        record["count_id"] = session.count_id
    if session.timezone is not None:
        record["timezone"] = session.timezone
    if own_approver:
        record["approver"] = "pause" if session.approver == "pause" else "own"
    if session.own:
        record["session_capabilities"] = sorted(each.name for each in session.own)
    return record | shared.facts | _offer(session.log, session.menu)


def _offer(log: LogWriter, menu: Menu) -> Fields:
    return {"signatures": log.share("signatures", menu.signatures), "menu": log.share("menu", menu.encoded)}
