"""The seven steps of a call. Snippets, JSON tool calls, MCP and the adapters all come through here."""

import contextlib
from collections.abc import Iterator
from functools import partial
from types import MappingProxyType
from typing import Any

from coderuntime.core import logs
from coderuntime.core.binding.context import Resource, usual_effect, usual_kind
from coderuntime.core.cancel import PAUSED, CancelToken
from coderuntime.core.errors import AuditError, CapabilityError, InvalidCall, PermissionDenied
from coderuntime.core.gate import approval, handlers, hooks, records
from coderuntime.core.gate.allowance import LARGE
from coderuntime.core.gate.context import CallContext
from coderuntime.core.gate.failures import failed, is_declared
from coderuntime.core.gate.run import Invocation, Outcome, Run, log_failure
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.store import DIGEST
from coderuntime.core.journal.writer import Receipt
from coderuntime.core.policy import UNSTARTED, CountedCall, Decision, Need
from coderuntime.core.policy.vouching import Vouches
from coderuntime.core.wire import frames, values

_ITEM_BYTES: dict[type, int] = {str: 1, bytes: 1, list: 64, dict: 64}
_FOR_THE_MODEL = (PermissionDenied, InvalidCall, CapabilityError)


class Gate:
    """The gate for one run."""

    _obstacles: tuple[str | None, ...] = ()

    def __init__(self, session: SessionState, run: Run, why_no_pause: approval.Obstacle) -> None:
        self._session, self._run, self._why_no_pause = session, run, why_no_pause
        self._lock, self._hooks = session.memory.lock, session.shared.hooks

    def steps(self, call: Invocation) -> Iterator[bool]:
        """Take a call through the gate. Afterwards `call.reply` has what the snippet gets, if anything.

        It stops if the call is admitted, so that a scheduler can admit others before their intents are
        written, and go on with each on another thread. Whatever fails before `_execute`, no handler runs.
        """
        try:
            try:
                self._validate(call)
                self._resolve(call)
                self._decide(call)
                self._approve(call)
                self._log_intent(call)
            except (approval.Waiting, AuditError):
                raise
            except BaseException as error:
                self._refuse(call, error)
                return
            if self._run.on_event is not None:
                records.announce(call, "call.start")
            yield True
            reads = call.action.effect == "read"
            receipt = self._session.log.commit(durable=not reads, records=call.logged)
            outcome = call.outcome = self._execute(call, receipt)
            if reads and call.blocking:  # The worker goes on meanwhile, but its next call has to wait for us.
                call.reply = _reply(outcome)
                yield False
                self._log_outcome(call, outcome)
            elif self._log_outcome(call, outcome):
                call.reply = _reply(outcome)
        except approval.Waiting:
            if self._hooks and not self._run.token.reason:  # It may yet happen, so hooks must count it.
                self._session.memory.calls.append(records.call_record(call, "ask", call.decision.rule))
        except AuditError as error:
            self._run.token.cancel(log_failure(error))

    def flush(self, durable: bool = False) -> None:
        """Write the records so far, and stop the run if its log is no longer sound."""
        try:
            self._session.log.commit(durable=durable)
        except AuditError as error:
            self._run.token.cancel(log_failure(error))

    def recall(self, call: Invocation) -> None:
        """Learn the secrets of a call that a replay serves, so that later records leave them out too."""
        if call.name in self._session.menu.sensitive:
            with contextlib.suppress(InvalidCall, ValueError):
                self._validate(call)

    def scrub(self, text: str) -> str:
        return self._session.log.scrubber.scrub(text)

    def place_of(self, name: str, resource: str) -> list[str]:
        """Where a file that an action lent would be under its capability's present root."""
        entry = self._session.menu.entries.get(name)
        return [f"{entry[1].root}/{resource}"] if entry and entry[1].root else []

    def refuse_unanswered(self, why: str) -> None:
        """Give each request that can no longer be answered its refusal, and its call a pair of records."""
        session, unanswered = self._session, self._run.unanswered
        with self._lock, contextlib.suppress(AuditError):
            for id in list(unanswered):
                call = unanswered.pop(id)
                approval.log_decision(session.log, id, call.id, approval.refusal(why))
                call.approval = {"id": id, "approved": False, "by": None}
                denied = PermissionDenied(f"{call.name} needs approval, but {why}.")
                records.write_start(session, call, "ask", call.decision.rule, why)
                self._log_outcome(call, failed(session, call, denied))

    def abandon(self) -> None:
        """Close the calls that a stopped run leaves open."""
        session = self._session
        if self._run.token.reason is not PAUSED:
            self.refuse_unanswered("the run ended before an answer came")
        with self._lock:  # Whoever was about to log an intent has done so, or never will.
            left = list(self._run.open.values())
        for call in left:
            outcome = call.outcome or failed(session, call, handlers.abandon(session.shared.threads, call))
            with contextlib.suppress(AuditError):  # The run's own last record will meet it too.
                self._log_outcome(call, outcome)

    def _validate(self, call: Invocation) -> None:
        menu, limits = self._session.menu, self._session.limits
        if entry := menu.entries.get(call.name):
            call.action, call.capability = entry
            call.known = True
        args, kwargs = _parse(call, limits.value_bytes)
        try:
            if not entry:
                advice = self._session.shared.no_such_action
                raise InvalidCall(advice(call.name, list(menu.actions()), not self._run.code))
            if call.files is None or call.files.scratch is None:
                call.args = call.action.bind(args, kwargs)
            else:
                call.args = self._bind_file(call, args, kwargs)
        except BaseException:
            names = call.action.parameters if entry else ()
            call.args = {names[at] if at < len(names) else str(at): v for at, v in enumerate(args)} | kwargs
            raise
        else:
            call.needs = ((call.name, None),)
        finally:
            shown = call.args
            if entry and call.action.sensitive_args:
                if call.name in menu.sensitive:
                    secrets = [call.args.get(name) for name in call.action.sensitive_args]
                    self._session.log.scrubber.add(secrets)
                shown = records.shown_args(call)
            call.encoded_args = values.encode(shown, 2 * limits.value_bytes, limits.depth + 1, rich=True)

    def _bind_file(self, call: Invocation, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        name, inline = call.action.streams or "", self._session.inline
        match kwargs.get(name):
            case {"size": int(size), "sha256": str(digest)} if 0 < inline <= size and DIGEST.fullmatch(
                digest
            ):
                return call.action.bind(args, {**kwargs, name: b""}) | {
                    name: {"size": size, "sha256": digest}
                }
        raise InvalidCall(f"{call.name} can't take this file as a stream. Write it in smaller parts.")

    def _resolve(self, call: Invocation) -> None:
        action = call.action
        if action.needs_context or action.timeout is not None:
            call.token = CancelToken(call.token)
        if action.needs_context or self._session.ledger.remembers:
            call.usage = CountedCall(call.name, action.effect, call.args, call.needs, action.names_only)
            if self._session.ledger.shares_counts:
                call.usage.id = f"{self._session.count_id}:{call.id}"
            if call.past is not None and call.past.usage is not None:  # A read that is made again has paid.
                call.usage.paid = call.past.usage.paid
            if action.needs_context:
                call.ctx = CallContext(self._session, call, call.usage)
        if action.resolve is not None and (resources := action.resolve(call.args, call.ctx)):
            call.resources = resources
            call.names = tuple([each.name for each in resources])
            call.needs = tuple([_need(call, each) for each in resources])
            if call.usage is not None:
                call.usage.needs = call.needs

    def _decide(self, call: Invocation) -> None:
        with self._lock:
            call.decision = self._ruling(call)
        if self._hooks:
            call.refused_by = "hook"
            call.decision = hooks.before(self._hooks, lambda: self._view(call), call.decision)
            if call.decision.verdict == "deny":
                raise PermissionDenied(call.decision.reason)

    def _approve(self, call: Invocation) -> None:
        # A refusal stands even if the policy has since stopped asking.
        if call.decision.verdict != "allow" or (call.past is not None and call.past.asked is not None):
            self._reserve(call, keep=False)  # Nobody is asked about a call that has no room.
            call.decision, call.refused_by = call.decision._replace(verdict="ask"), "capability"
            approval.obtain(self._session, call, self._first_obstacle)

    def _log_intent(self, call: Invocation) -> None:
        session, usage = self._session, call.usage
        with self._lock:
            if self._run.token.reason:
                raise approval.Waiting
            if session.ledger.remembers:
                self._ruling(call)  # Other calls may have changed the answer meanwhile.
                self._reserve(call)
            try:
                records.write_start(session, call, call.decision.verdict, call.decision.rule)
            except AuditError:
                if usage is not None:
                    usage.give_back()
                raise
            if usage is not None:
                usage.went_ahead = True
                session.ledger.apply(usage)
                if usage.checks:
                    records.write_checks(call)

    def _execute(self, call: Invocation, receipt: Receipt) -> Outcome:
        session, limits = self._session, self._session.limits
        try:
            if self._run.within is None:
                result = handlers.invoke(session, call, receipt)
            else:
                with self._run.within(call.id):
                    result = handlers.invoke(session, call, receipt)
        except (values.TooLarge, values.Unsupported) as error:
            return self._unreturnable(call, error)
        except BaseException as error:
            return failed(session, call, error)
        # The handler has done its work, so the status is `ok` even if the snippet can't have the result.
        try:
            if type(result) in _ITEM_BYTES:  # Early, so that no more of its kind start while it is encoded.
                self._run.allowance.take(call, len(result) * _ITEM_BYTES[type(result)])
            vouches = None
            if call.action.sensitive_result or self._hooks or session.ledger.remembers:
                result, vouches = self._examine(call, result)
            consume = partial(handlers.while_wanted, call)
            result = values.encode(result, limits.value_bytes, limits.depth, rich=True, consume=consume)
            if len(result) > LARGE:
                self._run.allowance.take(call, len(result))
            if vouches and call.usage is not None:  # Only now, since a result that is withheld gives none.
                call.usage.vouches = vouches
            return "ok", {"result": result}
        except (values.TooLarge, values.Unsupported) as error:
            return self._unreturnable(call, error)
        except BaseException as error:
            return failed(session, call, error, "ok")

    def _examine(self, call: Invocation, result: Any) -> tuple[Any, Vouches | None]:
        """Show a result to the policy, the scrubber and the hooks. Gives what they leave, and its vouches."""
        session, limits = self._session, self._session.limits
        looked_at = call.action.sensitive_result or any(each.after for each in self._hooks)
        sources = session.ledger.remembers and session.ledger.sources(call.name)
        if (looked_at or sources) and values.holds_iterator(result, limits.value_bytes, limits.depth):
            result = handlers.read_iterators(session, call, result)
        vouches = self._vouches(sources, result) if sources else None
        if call.action.sensitive_result:
            session.log.scrubber.add(values.decode(values.encode(result, rich=True)))
        if self._hooks:
            result = hooks.after(self._hooks, lambda: self._view(call), result)
        return result, vouches

    def _vouches(self, sources: set[str], result: Any) -> Vouches:
        limits = self._session.limits
        try:
            result = values.as_data(result, limits.value_bytes, limits.depth, consume=False)
        except (values.TooLarge, values.Unsupported):  # A hook may yet mend that.
            result = None
        return self._session.ledger.vouched.in_result(sources, result)

    def _unreturnable(self, call: Invocation, error: values.TooLarge | values.Unsupported) -> Outcome:
        why = str(error)
        if isinstance(error, values.Unsupported) and not call.action.sensitive_result:  # Keys may be secret.
            why = error.at("result")
        message = f"{call.name} ran, but its result can't be returned: {why}."
        outcome = call.outcome = failed(self._session, call, CapabilityError(message), "ok")
        if isinstance(error, values.TooLarge):
            self._run.fail("budget", message)
        return outcome

    def _log_outcome(self, call: Invocation, outcome: Outcome) -> bool:
        """False if the run has given up on the call, and logged that."""
        session = self._session
        with self._lock:
            if call.id not in self._run.open:
                return False
            try:
                if call.usage is not None:
                    call.usage.status = outcome[0] if call.started else UNSTARTED
                    session.memory.checking.discard(call)
                    if session.ledger.apply(call.usage):  # Checks made before a rule switched on must say so.
                        for other in list(session.memory.checking):
                            records.write_checks(other)
                records.write_end(session, call, outcome)
            finally:
                del self._run.open[call.id]
                call.outcome = None
        if call.token is not self._run.token:
            call.token.detach()
            if not call.busy:
                call.ctx = None  # The two refer to each other, which would keep the arguments in memory.
        # A read's outcome goes with the next write. If a crash loses it, a resumed run reads again.
        if not call.started or call.action.effect != "read":
            session.log.commit()
        if self._run.on_event is not None:
            records.announce(call, "call.end")
        return True

    def _first_obstacle(self) -> str | None:
        """Looked for once a run, since that takes a reading of the log. It is done again before a pause."""
        self._obstacles = self._obstacles or (self._why_no_pause(),)
        return self._obstacles[0]

    def _ruling(self, call: Invocation) -> Decision:
        """The policy's decision, unless that is to deny."""
        paid = () if call.usage is None else call.usage.paid
        decision = self._session.ledger.decide(call.name, call.action.effect, call.args, call.needs, paid)
        if decision.verdict == "deny":
            raise self._denial(call, decision)
        return decision

    def _reserve(self, call: Invocation, keep: bool = True) -> None:
        """Draw on the counts that sessions share. That is on the disk before the call's intent is."""
        if (ledger := self._session.ledger).shares_counts and call.usage is not None:
            with self._lock:
                if refusal := ledger.reserve(call.usage, call.usage.own_checks(), keep=keep):
                    raise self._denial(call, refusal)

    def _denial(self, call: Invocation, decision: Decision) -> PermissionDenied:
        call.decision, call.refused_by = decision, "policy"
        return PermissionDenied(self._session.shared.explained(decision))

    def _view(self, call: Invocation) -> hooks.Call:
        session, effect = self._session, call.action.effect
        args = values.decode(values.encode(call.args, rich=True))  # A copy: they are not a hook's to change.
        unseen = call.files is not None and call.files.scratch is not None and not call.started
        copy = hooks.Unseen(args, call.action.streams) if unseen else MappingProxyType(args)
        earlier = hooks.Earlier(session.memory.calls, call.record)
        return hooks.Call(call.name, copy, call.names, effect, session.labels, session.id, earlier)

    def _refuse(self, call: Invocation, error: BaseException) -> None:
        """Give a call that won't run its pair of records."""
        session, ending = self._session, None
        if isinstance(error, (values.TooLarge, values.Malformed)):
            ending = "budget" if isinstance(error, values.TooLarge) else "crashed"
            error = InvalidCall(f"the arguments of {call.name} were refused: {error}")
        elif not (isinstance(error, _FOR_THE_MODEL) or is_declared(call, error)):
            logs.logger().error("a call failed before its handler", session=session.id, exc_info=error)
            cause = type(error).__name__
            error = PermissionDenied(f"{call.name} is refused: checking it failed with {cause}.")
        outcome = call.outcome = failed(session, call, error)
        asked = call.approval is not None and call.decision.verdict == "ask"
        verdict = "ask" if asked else "deny" if isinstance(error, PermissionDenied) else "invalid"
        with self._lock:
            if self._run.token.reason:
                raise approval.Waiting
            rule = call.decision.rule if asked or call.decision.verdict == "deny" else None
            reason = values.load_json(outcome[1]["error"])["message"]
            records.write_start(session, call, verdict, rule, reason)
        if self._run.on_event is not None:
            records.announce(call, "call.start")
        if self._log_outcome(call, outcome):
            call.reply = _reply(outcome)
        if ending:
            self._run.fail("budget" if ending == "budget" else "crashed", str(error))


def _reply(outcome: Outcome) -> bytes:
    return outcome[1].get("result") or frames.REFUSED + outcome[1]["error"]


def _need(call: Invocation, resource: Resource) -> Need:
    operation, kind = resource.operation or call.name, resource.kind
    if kind is None or kind == usual_kind(operation):
        return operation, resource.name
    # A folder may be opened on the way to what a rule allows, but never changed for that reason.
    changes = kind == "path" and usual_effect(operation, call.action.effect) != "read"
    return (operation, resource.name) if changes else (operation, resource.name, kind)


def _why_refused(call: Invocation, why: Any) -> str:
    """An argument can't cross. We are told its position (None for a keyword), the steps into it, and why."""
    match why:
        case [_, _, text] if not call.known or call.action.sensitive_args:  # A secret's keys are part of it.
            why = text
        case [int(at), str(steps), str(text)]:
            names = call.action.parameters
            why = f"argument {names[at] if 0 <= at < len(names) else '*'}{steps[:500]}: {text}"
        case [None, str(steps), str(text)]:
            name, _, steps = steps.removeprefix("['").partition("']")
            why = f"argument {(name + steps)[:500]}: {text}"
    return str(why)[:1000]


def _parse(call: Invocation, max_bytes: int) -> tuple[list[Any], dict[str, Any]]:
    if call.request.startswith(frames.REFUSED):
        raise InvalidCall(f"{_why_refused(call, values.decode(call.request[1:], max_bytes))}.")
    parts = values.decode(call.request, max_bytes)
    if not (type(parts) is list and len(parts) == 2 and type(parts[0]) is list and type(parts[1]) is dict):
        raise values.Malformed("they are not a list and a dict")
    if parts[1] and not all(type(name) is str for name in parts[1]):
        raise InvalidCall(
            "keywords must be strings. To pass a dict as one argument of .map, wrap it: (item,)."
        )
    return parts[0], parts[1]
