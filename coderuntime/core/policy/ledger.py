"""Decisions, and what a session's earlier calls mean for them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from coderuntime.core.policy.layer import Layer, same_capability
from coderuntime.core.policy.rules import Rule, Verdict
from coderuntime.core.policy.urls import MalformedUrl
from coderuntime.core.spelling import sentence

if TYPE_CHECKING:
    from coderuntime.core.policy.policy import Policy

Need = tuple[str, str | None]
"""An operation, and the resource that it is performed on."""

_LONGEST_SHOWN = 300
_REDACTED = "[redacted]"


class Account:
    """One session's standing with one layer."""

    __slots__ = ("layer", "triggered", "used")

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.used: dict[Rule, int] = {}
        self.triggered: set[Rule] = set()

    def judge(
        self, name: str, effect: str | None, args: Mapping[str, Any], need: Need, counted: list["Count"]
    ) -> Rule | None:
        """The rule that decides `need`, if any. Adds the `max_calls` rules that apply to `counted`."""
        operation, resource = need
        asking = permitting = None
        for rule in self.layer.candidates(name, operation, effect):
            if rule.after and rule not in self.triggered:
                continue
            # Read broadly, a rule may hold a call back or count it, but never let it through.
            allows = rule.decision == "allow"
            covered = rule.covers(operation, resource, not allows)
            if not (covered or (rule.max_calls is not None and rule.covers(operation, resource, True))):
                continue
            if rule.args and not rule.accepts(args):
                continue
            if rule.decision == "deny":
                return rule
            if rule.max_calls is not None and (self, rule) not in counted:
                counted.append((self, rule))
            if not allows:
                asking = asking or rule
                covered = rule.covers(operation, resource, False)
            if covered:
                permitting = permitting or rule
            if allows and rule.max_calls is None:  # Plain allows come last, and one is enough.
                break
        return permitting and (asking or permitting)

    def is_spent(self, rule: Rule) -> bool:
        return rule.max_calls is not None and self.used.get(rule, 0) >= rule.max_calls


Count = tuple[Account, Rule]


class Decision(NamedTuple):
    """`reason` is written for the model. `counted` are the `max_calls` rules that the call would draw on."""

    verdict: Verdict
    rule: str | None
    reason: str = ""
    counted: tuple[Count, ...] = ()


class Ledger:
    """A policy as it stands for one session. Not thread-safe: the caller holds a lock."""

    def __init__(self, accounts: Sequence[Account]) -> None:
        self._accounts = tuple(accounts)
        self._waiting = [(account, rule) for account in accounts for rule in account.layer.waiting]

    def narrow(self, policy: "Policy") -> "Ledger":
        """A ledger that shares this one's state, and in which `policy` must permit each call too."""
        return Ledger(self._accounts + policy.ledger()._accounts)

    def decide(
        self, name: str, effect: str | None, args: Mapping[str, Any], needs: Sequence[Need]
    ) -> Decision:
        """The strictest verdict over every need and layer. Changes nothing, and never raises."""
        if needs and needs[0][0] != name and not any(same_capability(name, each) for each, _ in needs):
            # `allow fs.read` must not grant a `mail.send` that names its attachment and nothing else.
            needs = [*needs, *((name, resource) for _, resource in needs)]
        return self._decide(name, effect, args, needs, ())

    def spend(self, decision: Decision) -> None:
        """The call goes ahead. If it waited for an approver, decide again first: others may have spent."""
        for account, rule in decision.counted:
            account.used[rule] = account.used.get(rule, 0) + 1

    def check(
        self, name: str, effect: str | None, args: Mapping[str, Any], need: Need, counted: set[Count]
    ) -> Decision:
        """Decide something that the running call `name` meets. `counted` has the rules it has drawn on."""
        decision = self._decide(_acting(name, need[0]), effect, args, (need,), counted)
        if decision.verdict == "allow":
            self.spend(decision)
            counted.update(decision.counted)
        return decision

    def succeeded(self, name: str, needs: Sequence[Need]) -> None:
        """Switch on the rules whose `after` this call meets."""
        for account, rule in self._waiting:
            if rule not in account.triggered and triggers(rule, name, needs):
                account.triggered.add(rule)

    def restore(
        self,
        name: str,
        effect: str | None,
        args: Mapping[str, Any],
        needs: Sequence[Need],
        checks: Sequence[Need],
        succeeded: bool,
    ) -> None:
        """Account for a logged call that went ahead, whatever today's verdict on it would be."""
        counted = {count for need in needs for count in self._drawn_on(name, effect, args, need)}
        for need in checks:
            own_effect = "read" if need[0] == "fs.read" else effect
            counted.update(self._drawn_on(_acting(name, need[0]), own_effect, args, need))
        self.spend(Decision("allow", None, "", tuple(counted)))
        if succeeded:
            self.succeeded(name, (*needs, *checks))

    def named(self, operation: str, url: str) -> bool:
        """Whether a rule that permits `url` spells out its host.

        Only the outermost layer has a say: naming a host opens private addresses, and narrowing never widens.
        """
        account = self._accounts[0]
        try:
            return any(
                rule.decision != "deny"
                and rule.resources is not None
                and (not rule.after or rule in account.triggered)
                and rule.names(operation)
                and rule.resources.names_host(url)
                for rule in account.layer.rules
            )
        except ValueError:
            return False

    def _decide(
        self,
        name: str,
        effect: str | None,
        args: Mapping[str, Any],
        needs: Sequence[Need],
        paid: Collection[Count],
    ) -> Decision:
        try:
            chosen: Rule | None = None
            counted: list[Count] = []
            for account in self._accounts:
                for need in needs:
                    winner = account.judge(name, effect, args, need, counted)
                    if winner is None or winner.decision == "deny":
                        return _refusal(winner, need, account.layer.allowed_instead(name, need[0], effect))
                    for count in counted:
                        if count not in paid and count[0].is_spent(count[1]):
                            return _spent(count[1], need)
                    if chosen is None or (winner.decision == "ask" and chosen.decision == "allow"):
                        chosen = winner
            if chosen is None:
                return Decision("deny", None, f"{name} says nothing of what it touches, so it is refused.")
            unpaid = tuple(count for count in counted if count not in paid) if counted else ()
            return Decision(chosen.decision, chosen.id, chosen.reason, unpaid)
        except Exception as error:
            # Only our own messages are shown: another's might quote a sensitive argument.
            cause = str(error) if type(error) is MalformedUrl else type(error).__name__
            return Decision(
                "deny", None, f"the policy could not decide on {name} ({cause}), so it is refused."
            )

    def _drawn_on(
        self, name: str, effect: str | None, args: Mapping[str, Any], need: Need
    ) -> Iterator[Count]:
        for account in self._accounts:
            for rule in account.layer.candidates(name, need[0], effect):
                if rule.max_calls is None or (rule.after and rule not in account.triggered):
                    continue
                try:  # What the log withheld might have matched, so it counts.
                    withheld = "$type" in args or any(_REDACTED in str(args.get(each)) for each in rule.args)
                    covered = rule.covers(*need, True) or (
                        rule.decision == "allow" and rule.covers(*need, False)
                    )
                    applies = covered and (withheld or rule.accepts(args))
                except Exception:
                    applies = True
                if applies:
                    yield account, rule


def _acting(name: str, operation: str) -> str:
    """The name that rules know a check by: `allow git.*` must grant no `fs.read`."""
    return name if same_capability(name, operation) else operation


def triggers(rule: Rule, name: str, needs: Sequence[Need]) -> bool:
    """Whether the success of this call meets the rule's `after`."""
    restricts = rule.decision != "allow"
    for trigger in rule.after.values():
        for operation, resource in needs:
            if resource and operation == "fs.read":  # Opening a folder is not reading what is in it.
                resource = resource.removesuffix("/")
            try:
                if (trigger.call(name) or trigger.call(operation)) and (
                    trigger.resources is None or trigger.resources.matches(operation, resource, restricts)
                ):
                    return True
            except ValueError:
                if restricts:
                    return True
    return False


def _refusal(rule: Rule | None, need: Need, instead: str) -> Decision:
    if rule is None:
        return Decision("deny", None, f"no rule allows {_shown(need)}. {instead}")
    why = f" after {' or '.join(rule.after)}" if rule.after else ""
    return Decision(
        "deny", rule.id, f'the rule "{rule.id}" denies {_shown(need)}{why}.{_why(rule)} {instead}'
    )


def _spent(rule: Rule, need: Need) -> Decision:
    return Decision(
        "deny",
        rule.id,
        f'{_shown(need)} is refused: the rule "{rule.id}" has max_calls = {rule.max_calls} for a session, '
        f"and that is spent.{_why(rule)}",
    )


def _why(rule: Rule) -> str:
    return f" {sentence(rule.reason)}" if rule.reason else ""


def _shown(need: Need) -> str:
    operation, resource = need
    if resource is None:
        return operation
    return f"{operation} on {resource[:_LONGEST_SHOWN]}{'...' * (len(resource) > _LONGEST_SHOWN)}"
