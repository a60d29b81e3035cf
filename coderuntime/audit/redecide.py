"""Put recorded calls to another policy. No code runs, and no handler."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coderuntime.audit.calls import Call
from coderuntime.audit.display import as_dict, as_strings, as_text
from coderuntime.audit.reader import SESSION_ID, OnDamage, Record, read
from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.policy import Decision, Ledger, Need, Policy
from coderuntime.core.policy.globs import compile_glob

__all__ = ["Ruling", "redecide"]

_DEEPEST_CHILD = 50


@dataclass(frozen=True, slots=True)
class Ruling:
    """A call, or a check made `during` one. `now` is `unknown` if the log withholds what a rule looks at."""

    session: str
    run: int | None
    call: int | None
    line: int | None
    name: str
    resources: list[str]
    was: str
    now: str
    rule: str | None
    why: str
    during: str | None = None


def redecide(logs: list[Path], policy: Policy, on_damage: OnDamage) -> Iterator[Ruling]:
    """What `policy` says of each call, in place of the runtime's. A session's own narrowing still applies.

    Counts and `after` state follow the new verdicts, and children share their parent's. A call that is newly
    allowed is taken to succeed, and one that is newly asked about to be approved.
    """
    given, judge = set(logs), _Judge(policy, on_damage)
    for log in sorted(logs, key=lambda each: _parent_log(each) in given):  # A parent leads to its children.
        yield from judge.session(log, policy.ledger(), 0)


def _parent_log(log: Path) -> Path | None:
    start = next(read(log, lambda error: None), None)
    parent = as_text(as_dict(start.fields.get("parent")).get("session")) if start else None
    return log.with_name(f"{parent}.jsonl") if parent and SESSION_ID.fullmatch(parent) else None


@dataclass(slots=True)
class _Open:
    call: Call
    args: dict[str, Any]
    decision: Decision


class _Judge:
    def __init__(self, policy: Policy, on_damage: OnDamage) -> None:
        self._on_damage = on_damage
        self._seen: set[Path] = set()
        self._effects = {"fs.read": "read"}
        rules = [rule for layer in policy.to_data()["layers"] for rule in layer if "args" in rule]
        self._conditions = [(compile_glob(call), rule["args"]) for rule in rules for call in rule["calls"]]

    def session(self, log: Path, ledger: Ledger, depth: int) -> Iterator[Ruling]:
        if log in self._seen or depth > _DEEPEST_CHILD:
            return
        self._seen.add(log)
        going: dict[int | None, _Open] = {}
        try:
            for record in read(log, self._on_damage):
                number = record.integer("call")
                if record.event == "session.start" and "narrowing" in record.fields:
                    ledger = ledger.narrow(_narrowing(record))
                elif record.event == "session.child" and SESSION_ID.fullmatch(child := record.text("child")):
                    yield from self.session(log.with_name(f"{child}.jsonl"), ledger, depth + 1)
                elif record.event == "call.start":
                    yield self._start(Call(record, {}, ""), ledger, going)
                elif record.event == "call.end" and number in going:
                    yield from self._end(going.pop(number), record, ledger)
        except AuditError as error:
            self._on_damage(error)

    def _start(self, call: Call, ledger: Ledger, going: dict[int | None, _Open]) -> Ruling:
        start, was = call.start, call.decision
        same = Ruling(*_place(start), call.name, call.resources, was, was, start.text("rule") or None, "")
        if was == "invalid" or call.refused_before_policy:
            return same
        if start.text("effect"):
            self._effects[call.name] = start.text("effect")
        args, withheld = _arguments(start)
        decision = ledger.decide(call.name, self._effects.get(call.name), args, call.needs)
        if withheld and self._looks_at(call, args):
            return replace(
                same, now="unknown", rule=None, why="the log withholds an argument that a rule tests"
            )
        by_hook = start.text("rule").startswith("hook ")
        if decision.verdict == "deny":
            return replace(same, now="deny", rule=decision.rule, why=decision.reason)
        turned_down = call.approval.get("approved") is False and (by_hook or decision.verdict == "ask")
        if not turned_down and not (by_hook and was == "deny"):
            ledger.spend(decision)
            going[start.integer("call")] = _Open(call, args, decision)
        why = f'the rule "{decision.rule}"'
        return same if by_hook else replace(same, now=decision.verdict, rule=decision.rule, why=why)

    def _end(self, opened: _Open, end: Record, ledger: Ledger) -> Iterator[Ruling]:
        call, counted = opened.call, set(opened.decision.counted)
        call.end, start = end, call.start
        passed: list[Need] = []
        for check in call.checks:
            name, resource, was = (str(check.get(key)) for key in ("name", "resource", "decision"))
            effect = self._effects.get(name, start.text("effect"))
            decision = ledger.check(call.name, effect, opened.args, (name, resource), counted)
            if decision.verdict == "allow":
                passed.append((name, resource))
            if decision.verdict != was:
                why = f"met during {call.name}: {decision.reason or decision.rule}"
                yield Ruling(
                    *_place(start), name, [resource], was, decision.verdict, decision.rule, why, call.name
                )
        never_ran = call.decision == "deny" or call.approval.get("approved") is False
        if never_ran or end.text("status") in ("ok", "unknown"):
            ledger.succeeded(call.name, (*call.needs, *passed))

    def _looks_at(self, call: Call, args: dict[str, Any]) -> bool:
        names = {call.name, *(operation for operation, _ in call.needs)}
        return any(
            not args or any("[redacted]" in str(args.get(argument)) for argument in tested)
            for matches, tested in self._conditions
            if any(map(matches, names))
        )


def _place(start: Record) -> tuple[str, int | None, int | None, int | None]:
    return start.log.stem, start.integer("run"), start.integer("call"), start.integer("line")


def _arguments(start: Record) -> tuple[dict[str, Any], bool]:
    """The arguments, and whether any part of them was kept out of the log."""
    if as_dict(start.fields.get("args")).get("$type") == "digest":
        return {}, True
    return as_dict(start.value("args")), "args" in as_strings(start.fields.get("redacted"))


def _narrowing(start: Record) -> Policy:
    try:
        return Policy.from_data(start.json("narrowing"))
    except ConfigError as error:
        raise start.error(f"the session's own policy can't be read: {error}") from None
