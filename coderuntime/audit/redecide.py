"""Put recorded calls to another policy. No code runs, and no handler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from coderuntime.audit.calls import refused_by, sent_file
from coderuntime.audit.display import as_dict, as_strings, logged_rules
from coderuntime.audit.locating import start_of
from coderuntime.audit.sessions import parent_of
from coderuntime.authoring.advice import explained
from coderuntime.core.binding.context import usual_effect
from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.calls import CallJoiner, LoggedCall
from coderuntime.core.journal.reader import OnDamage, Record, read, with_children
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.policy import Check, CountedCall, Decision, Ledger, Policy
from coderuntime.core.policy.globs import compile_glob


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


def redecide(logs: Sequence[StoredLog], policy: Policy, on_damage: OnDamage) -> Iterator[Ruling]:
    """What `policy` says of each call, in place of the runtime's. A session's own narrowing still applies.

    Counts and `after` state follow the new verdicts, and children share their parent's. A call that is newly
    allowed is taken to succeed, and one that is newly asked about to be approved.
    """
    families = Families(policy, on_damage)
    judge = _Judge(policy, families)
    for log in parents_first(logs):
        try:
            for call, record, ledger in families.follow(log):
                if record is call.start:
                    yield judge.start(call, ledger)
                elif call.usage is not None:
                    yield from judge.go_on(call, call.usage, record, ledger)
        except AuditError as error:
            on_damage(error)


def parents_first(logs: Sequence[StoredLog]) -> list[StoredLog]:
    given = {log.session for log in logs}
    return sorted(logs, key=lambda log: parent_of(start_of(log)) in given)


def put_check(ledger: Ledger, usage: CountedCall, check: Check) -> Decision:
    """Decide a check and count it, as the gate does."""
    decision = ledger.decide(check.name, check.effect, usage.args, [check.need], usage.paid)
    if decision.verdict == "allow":
        usage.checks.append(check)
        ledger.apply(usage)
    return decision


class Families:
    """Reads each session once, together with its descendants, which share its counts under `policy`."""

    def __init__(self, policy: Policy, on_damage: OnDamage) -> None:
        self._policy, self._on_damage = policy, on_damage
        self._seen: set[StoredLog] = set()
        self._effects: dict[str, str] = {}
        self.rules: dict[str, dict[str, Any]] = {}
        """The rules of the logged policies, by id."""
        self.tested_content: set[str] = set()
        """The sessions that had a rule on what is written, and so logged all of it that a rule could see."""

    def follow(self, log: StoredLog) -> Iterator[tuple[LoggedCall, Record, Ledger]]:
        """Each record of a call, with its session's ledger, in which the session's own policy holds too."""
        joiner, fresh = CallJoiner(), self._policy.ledger()
        ledgers: dict[str, Ledger] = {}
        for record in with_children(self._read_once(log), self._read_once):
            ledger = ledgers.get(record.log.session, fresh)
            if record.event in ("session.start", "session.resume"):
                self.rules |= {str(rule.get("id")): rule for rule in logged_rules(record)}
                if any("content" in as_dict(rule.get("args")) for rule in logged_rules(record)):
                    self.tested_content.add(record.log.session)
                if "narrowing" in record.fields:
                    ledgers[record.log.session] = ledger.narrow(_narrowing(record))
            elif record.event == "session.child":
                ledgers.setdefault(record.text("child"), ledger)
            elif (call := joiner.take(record)) is not None:
                if record is call.start and record.text("effect"):
                    self._effects[call.name] = record.text("effect")
                yield call, record, ledger

    def new_checks(self, call: LoggedCall, record: Record) -> list[tuple[Check, str]]:
        """The first release logged no effect for a check, but the rule that decided it may have named one."""
        implied = {}
        for check in record.items("checks", dict):
            name, rule = str(check.get("name")), self.rules.get(str(check.get("rule")), {})
            effects = as_strings(rule.get("effects"))
            if effects and usual_effect(name, call.intent.text("effect")) not in effects:
                implied[name] = effects[0]
        return call.new_checks(record, implied | self._effects if implied else self._effects)

    def _read_once(self, log: StoredLog) -> Iterator[Record]:
        if log not in self._seen:
            self._seen.add(log)
            yield from read(log, self._on_damage)


class _Judge:
    def __init__(self, policy: Policy, families: Families) -> None:
        self._families = families
        rules = [rule for layer in policy.to_data()["layers"] for rule in layer if "args" in rule]
        self._conditions = [(compile_glob(call), rule["args"]) for rule in rules for call in rule["calls"]]

    def start(self, call: LoggedCall, ledger: Ledger) -> Ruling:
        start, was = call.intent, call.decision
        resources = start.items("resources", str)
        same = Ruling(*_place(start), call.name, resources, was, was, start.text("rule") or None, "")
        if was == "invalid" or refused_by(call) == "capability":
            return same
        usage = call.as_started()
        if sent_file(start) and start.log.session not in self._families.tested_content:
            usage.shown = set(usage.args if usage.shown is None else usage.shown) - {"content"}
        if "resources_cut" in start.fields or self._tests_withheld(usage):
            call.usage = usage
            ledger.apply(usage)
            why = "the log withholds an argument or a resource that a rule may test"
            return replace(same, now="unknown", rule=None, why=why)
        decision = ledger.decide(call.name, usage.effect, usage.args, usage.needs)
        by_hook = start.text("rule").startswith("hook ")
        turned_down = was == "ask" and not call.went_ahead and (by_hook or decision.verdict == "ask")
        usage.went_ahead = decision.verdict != "deny" and not turned_down and refused_by(call) != "hook"
        if usage.went_ahead or not call.went_ahead:  # Checks made before a refusal count too.
            call.usage = usage
            ledger.apply(usage)
        if decision.verdict == "deny":
            return replace(same, now="deny", rule=decision.rule, why=explained(decision))
        why = f'the rule "{decision.rule}"'
        return same if by_hook else replace(same, now=decision.verdict, rule=decision.rule, why=why)

    def go_on(self, call: LoggedCall, usage: CountedCall, record: Record, ledger: Ledger) -> Iterator[Ruling]:
        for check, was in self._families.new_checks(call, record):
            decision = put_check(ledger, usage, check)
            if decision.verdict != was:
                why = f"met during {call.name}: {explained(decision) or decision.rule}"
                what = check.need[0], [str(check.need[1])]
                yield Ruling(
                    *_place(call.intent), *what, str(was), decision.verdict, decision.rule, why, call.name
                )
        if record is call.end:
            usage.status = call.ending if call.went_ahead else "ok"
            ledger.apply(usage)

    def _tests_withheld(self, usage: CountedCall) -> bool:
        names = {usage.name, *(need[0] for need in usage.needs)}
        return usage.shown is not None and any(
            any(map(matches, names)) and not tested.keys() <= set(usage.shown)
            for matches, tested in self._conditions
        )


def _place(start: Record) -> tuple[str, int | None, int | None, int | None]:
    return start.log.session, start.integer("run"), start.integer("call"), start.integer("line")


def _narrowing(start: Record) -> Policy:
    try:
        return Policy.from_data(start.json("narrowing"))
    except ConfigError as error:
        raise start.error(f"the session's own policy can't be read: {error}") from None
