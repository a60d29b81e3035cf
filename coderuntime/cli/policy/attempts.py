"""What logged sessions tried, in the terms that a policy decides on."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from coderuntime.audit.display import as_dict
from coderuntime.audit.display import field as logged
from coderuntime.audit.redecide import Families, parents_first, put_check
from coderuntime.authoring.dead_guards import is_guard
from coderuntime.core.errors import AuditError
from coderuntime.core.journal.calls import LoggedCall, time_of
from coderuntime.core.journal.store import StoredLog
from coderuntime.core.policy import Check, CountedCall, Need, Policy
from coderuntime.core.policy.quotas import QUOTA_KEYS
from coderuntime.core.policy.rules import from_table
from coderuntime.core.policy.templates import SLOT

_LONGEST_TEXT = 200
_ORDER = ("allow", "ask", "deny")


@dataclass(slots=True, eq=False)
class Attempt:
    """A call, or a check that was refused `during` one. `outcome` is `allow`, `ask` or `deny`, as it went."""

    call: CountedCall
    outcome: str
    rule: str = ""
    asked: bool = False
    checks: list[Check] = field(default_factory=list)
    during: "Attempt | None" = None

    @property
    def name(self) -> str:
        return self.call.name

    def grants(self) -> Iterator[tuple[str, Need]]:
        """Each need, with the name under which a rule would cover it."""
        yield from ((self.name, need) for need in self.call.needs)
        yield from ((check.name, check.need) for check in self.checks)


class Trials:
    """The attempts of some sessions. A session and its descendants are one family, with one count."""

    def __init__(self, logs: Sequence[StoredLog]) -> None:
        self._reader = Families(Policy(allow=["*"]), _refuse)
        self._stopped_by_own: set[Attempt] = set()
        self._checked_by: set[str] = set()
        self._timelines = [list(self._read(log)) for log in parents_first(logs)]
        denials = (each for each in self._reader.rules.items() if each[1].get("decision") == "deny")
        self.denials = {id: rule for id, rule in denials if not _is_kept(rule)}
        self.families = [list(dict.fromkeys(each for each, _ in steps)) for steps in self._timelines]
        # A session's own policy will go on refusing what it refused, so the suggestion need not. But where
        # sessions with no common parent disagree about the very same call, it should not take sides.
        done: dict[tuple[object, ...], set[int]] = {}
        for number, family in enumerate(self.families):
            for each in (each for each in family if each.outcome != "deny"):
                done.setdefault(tuple(each.grants()), set()).add(number)
        self.kept = self._kept_rules()
        """Logged rules that no list of what was used can stand in for. They go into the suggestion whole."""
        ids = {rule["id"] for rule in self.kept}
        self.under_kept = [each for family in self.families for each in family if each.rule in ids]
        self.all = [
            each
            for number, family in enumerate(self.families)
            for each in family
            if each.rule not in ids
            and (each not in self._stopped_by_own or done.get(tuple(each.grants()), set()) - {number})
        ]

    def judge(self, policy: Policy) -> tuple[list[Attempt], list[Attempt]]:
        """Where `policy` is stricter than what happened, and where it is more lenient."""
        now: dict[Attempt, str] = {}
        for timeline in self._timelines:
            ledger, going = policy.ledger(), dict[Attempt, CountedCall]()
            for each, step in timeline:
                call = each.during or each
                if step is None:
                    usage = going[each] = replace(each.call, checks=[], paid=set())
                    now[each] = ledger.decide(usage.name, usage.effect, usage.args, usage.needs).verdict
                elif isinstance(step, str):
                    usage = going.pop(each)
                    usage.status = step
                elif put_check(ledger, usage := going[call], step).verdict == "allow":
                    now[each] = now[call]
                else:  # If that refusal ended the call, it refuses the call too.
                    now[each] = now[call if call.outcome == "deny" else each] = "deny"
                ledger.apply(usage)
        changed = [each for each in self.all if now[each] != each.outcome]
        stricter = {each for each in changed if _ORDER.index(now[each]) > _ORDER.index(each.outcome)}
        laxer = [each for each in changed if each not in stricter and not (each.asked and now[each] == "ask")]
        return [each for each in changed if each in stricter], laxer

    def _kept_rules(self) -> list[dict[str, Any]]:
        """Of an allow that only grants, just the ones that were used."""
        tried = [each for family in self.families for each in family]
        used = {each.rule for each in tried} | self._checked_by
        names = {name for each in tried for name in (each.name, *(need[0] for _, need in each.grants()))}
        return [
            rule
            for rules in self._reader.own_rules.values()
            for rule in filter(_is_kept, rules)
            if (read := from_table(rule)).id in used or (is_guard(read) and any(map(read.names, names)))
        ]

    def _read(self, log: StoredLog) -> Iterator[tuple[Attempt, Check | str | None]]:
        """Each call's start (None), checks and status. The ledger here holds only sessions' own policies."""
        going: dict[LoggedCall, Attempt] = {}
        for call, record, own in self._reader.follow(log):
            if record is call.start and call.decision in _ORDER:
                usage = call.usage = call.as_started()
                usage.at = time_of(record)
                outcome = call.decision if call.went_ahead else "deny"
                each = going[call] = Attempt(
                    _brief(call, usage), outcome, record.text("rule"), call.decision == "ask"
                )
                if (
                    outcome == "deny"
                    and own.decide(call.name, usage.effect, usage.args, usage.needs, at=usage.at).verdict
                    == "deny"
                ):
                    self._stopped_by_own.add(each)
                own.apply(usage)
                yield each, None
            elif call.usage is not None:
                each, usage = going[call], call.usage
                rules = [str(check.get("rule")) for check in record.items("checks", dict)]
                rules = rules[record.integer("checks_logged") or 0 :]
                for (check, was), rule in zip(self._reader.new_checks(call, record), rules, strict=True):
                    by = each if was == "allow" else Attempt(each.call, "deny", rule, each.asked, during=each)
                    self._checked_by.add(rule)
                    if by is not each or not any(map(_is_kept, self._reader.own_rules.get(rule, ()))):
                        by.checks.append(check)
                    if put_check(own, usage, check).verdict != "allow" and by is not each:
                        self._stopped_by_own |= {by, each} if record.text("status") == "denied" else {by}
                    yield by, check
                if record is call.end:
                    usage.status = record.text("status")
                    own.apply(usage)
                    each.outcome = "deny" if usage.status == "denied" else each.outcome
                    yield going.pop(call), usage.status


def _is_kept(rule: dict[str, Any]) -> bool:
    keys = ("labels", "except_resources", "vouched", *QUOTA_KEYS)
    return any(key in rule for key in keys) or bool(
        SLOT.search(str([rule.get("resources"), rule.get("after")]))
    )


def _brief(call: LoggedCall, usage: CountedCall) -> CountedCall:
    """With only the arguments that are short enough to make a condition of."""
    tree = as_dict(logged(call.intent, "args"))
    short = {name for name, each in tree.items() if len(str(each)) <= _LONGEST_TEXT}
    return replace(usage, args={name: each for name, each in usage.args.items() if name in short})


def _refuse(error: AuditError) -> None:
    if not isinstance(sys.exception(), FileNotFoundError):  # A child's log may have been pruned.
        raise error
