"""Put recorded calls to another policy. No code runs, and no handler."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from coderuntime.audit.calls import refused_by, sent_file
from coderuntime.audit.display import as_dict, as_dicts, as_strings, field, logged_rules
from coderuntime.audit.locating import start_of
from coderuntime.audit.sessions import parent_of
from coderuntime.authoring.advice import explained
from coderuntime.core.binding.context import usual_effect
from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.calls import CallJoiner, LoggedCall, time_of
from coderuntime.core.journal.reader import OnDamage, Record, read, with_children
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.journal.vouches import logged_vouches, stored_key, vouches_of
from coderuntime.core.policy import Check, CountedCall, Decision, Ledger, Policy
from coderuntime.core.policy.counts import Counts
from coderuntime.core.policy.vouching import USER, new_key

Step = tuple[LoggedCall, Record, Ledger]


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
    allowed is taken to succeed, and one that is newly asked about to be approved. Counts that sessions
    share start from nothing, and take in these sessions' calls in the order of their times.
    """
    families = Families(policy, on_damage)
    judge = _Judge(policy, families)
    for call, record, ledger in families.follow_all(logs):
        try:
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
    decision = ledger.decide_check(usage, check)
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
        self._counts = Counts()
        self._by_time = any(each.shares_counts for each in policy._layers)
        self.unknown_sources: dict[str, set[str]] = {}
        """By session, the sources of `vouched` that gave values which its family's logs withhold."""
        self.rules: dict[str, dict[str, Any]] = {}
        """The rules of the logged policies, by id."""
        self.own_rules: dict[str, list[dict[str, Any]]] = {}
        """Those of the runtimes' outermost layers, as last read. Rules given no id may share one."""
        self.tested_content: set[str] = set()
        """The sessions that had a rule on what is written, and so logged all of it that a rule could see."""

    def follow_all(self, logs: Sequence[StoredLog]) -> Iterator[Step]:
        """Family by family, or where they share counts, all in the order of time."""
        logs = parents_first(logs)
        if self._by_time:
            given = {log.session for log in logs}
            starts = ((start_of(log), log) for log in logs)
            roots = [
                (start.text("ts"), log) for start, log in starts if start and parent_of(start) not in given
            ]
            yield from self._merged(sorted(roots, key=lambda root: root[0], reverse=True))
        for log in logs:
            yield from self._intact(log)

    def _merged(self, later: list[tuple[str, StoredLog]]) -> Iterator[Step]:
        """Only the families that overlap in time are in memory at once."""
        ahead: list[tuple[str, int, Step, Iterator[Step]]] = []
        while later or ahead:
            if later and (not ahead or later[-1][0] <= ahead[0][0]):
                number, steps = -len(later), self._intact(later.pop()[1])
            else:
                _, number, step, steps = heapq.heappop(ahead)
                yield step
            if following := next(steps, None):
                heapq.heappush(ahead, (following[1].text("ts"), number, following, steps))

    def _intact(self, log: StoredLog) -> Iterator[Step]:
        try:
            yield from self.follow(log)
        except AuditError as error:
            self._on_damage(error)

    def follow(self, log: StoredLog) -> Iterator[Step]:
        """Each record of a call, with its session's ledger, in which the session's own policy holds too."""
        joiner, ledgers, unknown = CallJoiner(), dict[str, Ledger](), set[str]()
        find_key = cache(lambda: stored_key(log.state_files()))
        for record in with_children(self._read_once(log), self._read_once):
            if not ledgers:
                fresh = ledgers[log.session] = self._policy.ledger(_labels(record), self._counts)
                fresh.vouched.find_key = lambda: find_key() or new_key()
            ledger = ledgers.get(record.log.session, fresh)
            if record.event in ("session.start", "session.resume"):
                self.rules |= {str(rule.get("id")): rule for rule in logged_rules(record)}
                self.own_rules |= _outermost_rules(record)
                if any("content" in as_dict(rule.get("args")) for rule in logged_rules(record)):
                    self.tested_content.add(record.log.session)
                if "narrowing" in record.fields:
                    ledgers[record.log.session] = ledger.narrow(_narrowing(record), _labels(record))
            elif record.event == "session.child":
                ledgers.setdefault(record.text("child"), ledger)
            elif record.event == "session.vouch":
                ledger.vouched.add(vouches := logged_vouches(record))
                unknown |= {USER} if vouches.get(USER) and not find_key() else set()
            elif (call := joiner.take(record)) is not None:
                if unknown:
                    self.unknown_sources[record.log.session] = unknown
                if call.usage is not None and record is call.end and (sources := ledger.sources(call.name)):
                    call.usage.vouches = vouches_of(call, record, ledger, keyed=bool(find_key()))
                    if call.usage.went_ahead and (not call.went_ahead or record.text("status") == "ok"):
                        unknown |= sources - call.usage.vouches.keys()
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
            records = read(log, self._on_damage)
            yield from list(records) if self._by_time else records  # Or many files would be open at once.


class _Judge:
    def __init__(self, policy: Policy, families: Families) -> None:
        self._families = families
        self._conditional = [rule for layer in policy._layers for rule in layer.rules if rule.arguments]

    def start(self, call: LoggedCall, ledger: Ledger) -> Ruling:
        start, was = call.intent, call.decision
        resources = start.items("resources", str)
        same = Ruling(*_place(start), call.name, resources, was, was, start.text("rule") or None, "")
        if was == "invalid" or refused_by(call) == "capability":
            return same
        usage = call.as_started()
        usage.at = time_of(start) if ledger.remembers else None
        if sent_file(start) and start.log.session not in self._families.tested_content:
            usage.shown = set(usage.args if usage.shown is None else usage.shown) - {"content"}
        if "resources_cut" in start.fields or self._tests_withheld(usage, start, ledger):
            call.usage = usage
            if usage.went_ahead:
                ledger.reserve(usage, usage.own_checks(), force=True)
            ledger.apply(usage)
            why = "the log withholds an argument, a resource or a result that a rule may test"
            return replace(same, now="unknown", rule=None, why=why)
        decision = ledger.decide(call.name, usage.effect, usage.args, usage.needs, at=usage.at)
        by_hook = start.text("rule").startswith("hook ")
        turned_down = was == "ask" and not call.went_ahead and (by_hook or decision.verdict == "ask")
        usage.went_ahead = decision.verdict != "deny" and not turned_down and refused_by(call) != "hook"
        if decision.verdict != "deny" and (
            refusal := ledger.reserve(usage, usage.own_checks(), keep=usage.went_ahead)
        ):
            decision, usage.went_ahead = refusal, False
        if usage.went_ahead or not call.went_ahead:  # Checks made before a refusal count too.
            call.usage = usage
            ledger.apply(usage)
        if decision.verdict == "deny":
            return replace(same, now="deny", rule=decision.rule, why=explained(decision))
        why = f'the rule "{decision.rule}"'
        return same if by_hook else replace(same, now=decision.verdict, rule=decision.rule, why=why)

    def go_on(self, call: LoggedCall, usage: CountedCall, record: Record, ledger: Ledger) -> Iterator[Ruling]:
        usage.at = time_of(record) if ledger.remembers else None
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

    def _tests_withheld(self, usage: CountedCall, start: Record, ledger: Ledger) -> bool:
        unknown = self._families.unknown_sources.get(start.log.session, set())
        if usage.shown is None and not unknown:
            return False
        names = {usage.name, *(need[0] for need in usage.needs)}
        return any(
            (usage.shown is not None and not rule.arguments <= set(usage.shown))
            or any(
                unknown.intersection(sources) and ledger.vouched.holds(sources, usage.args.get(name)) is False
                for name, sources in rule.vouched.items()
            )
            for rule in self._conditional
            if any(map(rule.names, names))
        )


def _outermost_rules(start: Record) -> dict[str, list[dict[str, Any]]]:
    layers, found = as_dict(field(start, "policy")).get("layers"), dict[str, list[dict[str, Any]]]()
    for rule in as_dicts(layers[0]) if layers and type(layers) is list else ():
        found.setdefault(str(rule.get("id")), []).append(rule)
    return found


def _labels(start: Record) -> dict[str, str]:
    return {name: each for name, each in as_dict(start.fields.get("labels")).items() if type(each) is str}


def _place(start: Record) -> tuple[str, int | None, int | None, int | None]:
    return start.log.session, start.integer("run"), start.integer("call"), start.integer("line")


def _narrowing(start: Record) -> Policy:
    try:
        return Policy.from_data(start.json("narrowing"))
    except ConfigError as error:
        raise start.error(f"the session's own policy can't be read: {error}") from None
