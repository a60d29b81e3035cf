"""The seven steps of a call. Snippets, JSON tool calls, MCP and the adapters all come through here.

    validate -> resolve -> decide -> approve -> log intent -> execute -> log outcome

The steps are grouped so that a caller can admit many calls, commit their records with one write, and
execute them side by side. Whatever goes wrong before `execute`, the handler does not run.
"""

import contextlib
from typing import Any

from coderuntime.core import logs
from coderuntime.core.errors import AuditError, CapabilityError, InvalidCall, PermissionDenied
from coderuntime.core.gate import approval, handlers, hooking, records
from coderuntime.core.gate.context import CallContext
from coderuntime.core.gate.failures import fail
from coderuntime.core.gate.state import PAUSED, Invocation, Scope, Tenant
from coderuntime.core.results import Approval
from coderuntime.core.wire import frames, values


class Gate:
    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant

    def admit(self, call: Invocation) -> bool:
        """Whether the call may go on to `commit` and `execute`. If not, `call.reply` has the refusal."""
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
                return False
        except approval.Waiting:
            if self.tenant.hooks and not call.scope.stopped:  # It may yet happen, so hooks must count it.
                self.tenant.history.append(records.call_record(call, "ask", call.decision.rule))
            return False
        except AuditError as error:
            call.scope.fail("audit", str(error))
            return False
        if call.scope.on_event is not None:
            records.announce(call, "call.start")
        return True

    def commit(self, scope: Scope, *, durable: bool = False) -> None:
        """Write the records so far. If that fails the run stops, and `execute` starts nothing."""
        try:
            self.tenant.log.sync() if durable else self.tenant.log.flush()
        except AuditError as error:
            scope.fail("audit", str(error))

    def execute(self, call: Invocation) -> None:
        tenant, limits = self.tenant, self.tenant.limits
        try:
            result = handlers.invoke(tenant, call)
        except BaseException as error:
            return fail(tenant, call, error)
        # The handler has done its work, so the status is `ok` even if the snippet can't have the result.
        try:
            if call.action.sensitive_result:
                with tenant.log.lock:
                    tenant.log.secrets.add(values.decode(values.encode(result, rich=True)))
            if tenant.hooks:
                result = hooking.after(tenant, call, result)
            call.reply = values.encode(result, limits.value_bytes, limits.depth, rich=True)
            call.outcome = "ok", {"result": call.reply}
        except (values.TooLarge, values.Unsupported) as error:
            message = f"{call.name} ran, but its result can't be returned: {error}."
            fail(tenant, call, CapabilityError(message), "ok")
            if isinstance(error, values.TooLarge):
                call.scope.fail("budget", message)
        except BaseException as error:
            fail(tenant, call, error, "ok")

    def log_outcome(self, call: Invocation, outcome: tuple[str, dict[str, bytes]] | None = None) -> None:
        """Queue `call.end`, unless the call was closed already because its run gave up on it."""
        tenant, outcome = self.tenant, outcome or call.outcome
        with tenant.log.lock:
            if call.id not in call.scope.open:
                return
            if outcome[0] in ("ok", "unknown"):  # What may have happened counts for `after` too.
                needs = call.needs if call.ctx is None else (*call.needs, *call.ctx.passed())
                tenant.ledger.succeeded(call.name, needs)
            try:
                records.write_end(tenant, call, outcome)
            except AuditError as error:
                call.scope.fail("audit", str(error))
            finally:
                del call.scope.open[call.id]
        if call.scope.on_event is not None:
            records.announce(call, "call.end")

    def recall(self, call: Invocation) -> None:
        """Learn the secrets of a call that a replay serves, so that later records leave them out too."""
        if call.name in self.tenant.menu.sensitive:
            with contextlib.suppress(InvalidCall, ValueError):
                self._validate(call)

    def refuse_unanswered(self, scope: Scope, why: str) -> None:
        """Give each request that can no longer be answered its refusal, and its call a pair of records."""
        with self.tenant.log.lock, contextlib.suppress(AuditError):
            while scope.unanswered:
                id = next(iter(scope.unanswered))
                call = scope.unanswered.pop(id)
                approval.log_decision(self.tenant.log, id, call.id, Approval(False, None, why, "runtime"))
                call.approval = {"id": id, "approved": False, "by": None}
                fail(self.tenant, call, PermissionDenied(f"{call.name} needs approval, but {why}."))
                records.write_start(self.tenant, call, "ask", call.decision.rule, why)
                self.log_outcome(call)

    def abandon(self, scope: Scope) -> None:
        """Close the calls that a stopped run leaves open."""
        if scope.stopped is not PAUSED:
            self.refuse_unanswered(scope, "the run ended before an answer came")
        with self.tenant.log.lock:  # Whoever was about to log an intent has done so, or never will.
            left = list(scope.open.values())
        for call in left:
            stand_in = Invocation(scope, call.id, call.name, call.line, b"")
            if not call.outcome[0]:
                fail(self.tenant, stand_in, handlers.unfinished(call))
            self.log_outcome(call, stand_in.outcome if stand_in.reply else None)

    def _validate(self, call: Invocation) -> None:
        tenant, limits = self.tenant, self.tenant.limits
        if entry := tenant.menu.entries.get(call.name):
            call.action, call.capability = entry
            call.known = True
        args, kwargs = _parse(call.request, limits.value_bytes)
        try:
            if not entry:
                raise InvalidCall(_no_such_action(call, list(tenant.menu.actions())))
            call.args = call.action.bind(args, kwargs)
        except BaseException:
            names = call.action.parameters if entry else ()
            call.args = {names[at] if at < len(names) else str(at): v for at, v in enumerate(args)} | kwargs
            raise
        else:
            call.needs = ((call.name, None),)
        finally:
            shown = call.args
            if entry and call.action.sensitive_args:
                if call.name in tenant.menu.sensitive:
                    with tenant.log.lock:
                        tenant.log.secrets.add([call.args.get(name) for name in call.action.sensitive_args])
                shown = records.shown_args(call)
            call.encoded_args = values.encode(shown, 2 * limits.value_bytes, limits.depth + 1, rich=True)

    def _resolve(self, call: Invocation) -> None:
        action = call.action
        if action.needs_context:
            call.ctx = CallContext(self.tenant, call)
        if action.resolve is not None and (resources := action.resolve(call.args, call.ctx)):
            call.resources = resources
            call.names = tuple([each.name for each in resources])
            call.needs = tuple([(each.operation or call.name, each.name) for each in resources])

    def _decide(self, call: Invocation) -> None:
        tenant = self.tenant
        with tenant.log.lock:
            call.decision = tenant.ledger.decide(call.name, call.action.effect, call.args, call.needs)
        if tenant.hooks:
            hooking.before(tenant, call)
        if call.decision.verdict == "deny":
            raise PermissionDenied(call.decision.reason)

    def _approve(self, call: Invocation) -> None:
        # A refusal stands even if the policy has since stopped asking.
        if call.decision.verdict != "allow" or call.asked is not None:
            call.decision = call.decision._replace(verdict="ask")
            approval.obtain(self.tenant, call)

    def _log_intent(self, call: Invocation) -> None:
        tenant, decision = self.tenant, call.decision
        with tenant.log.lock:
            if call.scope.stopped:
                raise approval.Waiting
            if decision.counted or call.approval:  # Other calls may have changed the answer meanwhile.
                again = tenant.ledger.decide(call.name, call.action.effect, call.args, call.needs)
                if again.verdict == "deny":
                    call.decision = again
                    raise PermissionDenied(again.reason)
                tenant.ledger.spend(again)
                if call.ctx is not None:
                    call.ctx.counted.update(again.counted)
            records.write_start(tenant, call, decision.verdict, decision.rule, "")

    def _refuse(self, call: Invocation, error: BaseException) -> None:
        """Give a call that won't run its pair of records."""
        tenant, ending = self.tenant, None
        if isinstance(error, (values.TooLarge, values.Malformed)):
            ending = "budget" if isinstance(error, values.TooLarge) else "crashed"
            error = InvalidCall(f"the arguments of {call.name} were refused: {error}")
        elif not (
            isinstance(error, (PermissionDenied, InvalidCall, CapabilityError)) or _declared(call, error)
        ):
            logs.logger().error("a call failed before its handler", session=tenant.id, exc_info=error)
            error = PermissionDenied(
                f"{call.name} is refused: checking it failed with {type(error).__name__}."
            )
        fail(tenant, call, error)
        asked = call.approval is not None and call.decision.verdict == "ask"
        verdict = "ask" if asked else "deny" if isinstance(error, PermissionDenied) else "invalid"
        reason = "" if tenant.log.digests_only else values.load_json(call.outcome[1]["error"])["message"]
        with tenant.log.lock:
            if call.scope.stopped:
                raise approval.Waiting
            rule = call.decision.rule if asked or call.decision.verdict == "deny" else None
            records.write_start(tenant, call, verdict, rule, reason)
        records.announce(call, "call.start")
        self.log_outcome(call)
        if ending:
            call.scope.fail("budget" if ending == "budget" else "crashed", str(error))


def _parse(request: bytes, max_bytes: int) -> tuple[list[Any], dict[str, Any]]:
    if request[:1] == frames.REFUSED:
        raise InvalidCall(f"{str(values.decode(request[1:], max_bytes))[:500]}.")
    parts = values.decode(request, max_bytes)
    if not (type(parts) is list and len(parts) == 2 and type(parts[0]) is list and type(parts[1]) is dict):
        raise values.Malformed("they are not a list and a dict")
    if parts[1] and not all(type(name) is str for name in parts[1]):
        raise InvalidCall(
            "keywords must be strings. To pass a dict as one argument of .map, wrap it: (item,)."
        )
    return parts[0], parts[1]


def _declared(call: Invocation, error: BaseException) -> bool:
    return call.known and isinstance(error, call.action.errors)


def _no_such_action(call: Invocation, offered: list[str]) -> str:
    from difflib import get_close_matches

    name = call.name
    if not offered:
        return f"there is no action {name}: this session is allowed none."
    capability, _, action = name.partition(".")
    near = [each for each in offered if each.partition(".")[2] == (action or capability)]
    near = near or get_close_matches(name, offered, 3)
    near = near or [each for each in offered if each.startswith(f"{capability}.")]
    if not call.scope.code:  # A JSON tool call, whose model can't run help.
        return f"there is no tool {name}. Try {', '.join((near or offered)[:8])}."
    hint = f" Try {', '.join(f'caps.{each}' for each in near[:8])}." if near else ""
    return f'there is no action {name}.{hint} help(caps, "words") searches them all.'
