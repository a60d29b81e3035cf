"""What one layer of the policy has counted for one session."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from coderuntime.core.policy.counts import Counts, Draw
from coderuntime.core.policy.layer import Layer
from coderuntime.core.policy.resources import Need, one_spelling
from coderuntime.core.policy.rules import Rule
from coderuntime.core.policy.vouching import Vouched


class Check(NamedTuple):
    """One thing that the policy is asked. `name` is the action that rules know it by."""

    name: str
    effect: str | None
    need: Need


class Account:
    __slots__ = ("counts", "follows_labels", "labels", "layer", "limited", "triggered", "used", "vouched")

    def __init__(self, layer: Layer, labels: Mapping[str, str], vouched: Vouched) -> None:
        self.layer, self.labels, self.vouched = layer.for_labels(labels), labels, vouched
        self.limited, self.follows_labels = self.layer.limited, self.layer is not layer
        self.used: dict[Rule, int] = {}
        """For the rules with `max_calls` alone."""
        self.counts = Counts()
        """For the other limits that hold for a session."""
        self.triggered: set[Rule] = set()

    def judge(self, name: str, effect: str | None, args: Mapping[str, Any], need: Need) -> Rule | None:
        """The rule that decides `need`, if any. If none does, it may be one that can say its `doubt`."""
        asking = permitting = failed = None
        for rule in self.layer.candidates(name, need[0], effect):
            if rule.after and rule not in self.triggered:
                continue
            # Read broadly, a rule may hold a call back, but never let it through.
            if not rule.covers(need, rule.decision != "allow"):
                continue
            if (rule.args or rule.vouched) and not rule.accepts(args, self.vouched):
                continue
            if rule.quota and self.doubt(rule, args):
                failed = failed or rule
                continue
            if rule.decision != "ask":  # Denials come first, and allows last.
                return asking or rule
            asking = asking or rule
            permitting = permitting or rule.covers(need, False)
        return asking if permitting else failed

    def doubt(self, rule: Rule, args: Mapping[str, Any], shown: Collection[str] | None = None) -> str | None:
        """Why an allow rule can't count the call, and so does not apply to it."""
        if (quota := rule.quota) is None or rule.decision != "allow":
            return None
        for name in quota.labels:
            if name not in self.labels:
                return f"counts for each {name}, and this session has no label {name}"
        for name, amount in quota.amounts(args).items():
            if amount is None and (shown is None or name in shown):
                return f"adds up {name}, which must be a finite number, zero or more"
        return None

    def drawn_on(
        self, check: Check, args: Mapping[str, Any], shown: Collection[str] | None
    ) -> Iterator[Rule]:
        """The rules with a limit that count this. If it is unclear whether they match, they do."""
        for rule in self.layer.candidates(check.name, check.need[0], check.effect):
            if not rule.limited or (rule.after and rule not in self.triggered):
                continue
            try:
                withheld = shown is not None and not {*rule.args, *rule.vouched} <= set(shown)
                covered = rule.covers(check.need, True) or rule.covers(check.need, False)
                applies = covered and (withheld or rule.accepts(args, self.vouched))
            except Exception:
                applies = True
            if applies and not (rule.quota and self.doubt(rule, args, shown)):
                yield rule

    def charge(self, rule: Rule, need: Need) -> "Charge":
        by_resource = rule.quota is not None and "resource" in rule.quota.per
        return Charge(self, rule, one_spelling(need) if by_resource else None)


class Charge(NamedTuple):
    """What a call pays only once: a rule, and the resource too if the rule counts each apart."""

    account: Account
    rule: Rule
    resource: str | None

    @property
    def is_shared(self) -> bool:
        return self.rule.quota is not None and bool(self.rule.quota.per)

    def draws(self, args: Mapping[str, Any], shown: Collection[str] | None = None) -> dict[str, Draw]:
        """By measure. An amount that the log withholds is taken to be the whole limit."""
        if (quota := self.rule.quota) is None:
            return {}
        whose = [self.account.labels.get(name) for name in sorted(set(quota.labels))]
        found = {}
        for measure, amount in quota.amounts(args).items():
            limit, name = quota.limits[measure], json.dumps([quota.meaning, measure, whose, self.resource])
            withheld = amount is None and shown is not None and measure not in shown
            found[measure] = Draw(name, limit if withheld else amount or 0, limit, quota.seconds)
        return found
