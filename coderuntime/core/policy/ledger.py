"""Decisions, and what a session's earlier calls mean for them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from coderuntime.core.policy.layer import Layer, same_capability
from coderuntime.core.policy.resources import Need, kind_of
from coderuntime.core.policy.rules import Rule, Verdict
from coderuntime.core.policy.urls import MalformedUrl
from coderuntime.core.spelling import sentence

if TYPE_CHECKING:
    from coderuntime.core.policy.policy import Policy

_LONGEST_SHOWN = 300
UNSTARTED = "unstarted"
"""The status of a call that was let through, but never reached its handler."""

Count = tuple["Account", Rule]


class Check(NamedTuple):
    """One thing that the policy is asked. `name` is the action that rules know it by."""

    name: str
    effect: str | None
    need: Need


class Decision(NamedTuple):
    """`reason` is written for the model."""

    verdict: Verdict
    rule: str | None
    reason: str = ""
    asked: tuple[Layer, str, str, str | None] | None = None
    """For advice after a refusal: the layer, and the action, operation and effect that it refused."""


class CountedCall(Struct, eq=False):
    """A call as the policy counts it. The gate fills one in as the call goes, and so does a log's reader."""

    name: str
    effect: str | None
    args: Mapping[str, Any]
    needs: Sequence[Need]
    names_only: bool = False
    went_ahead: bool = False
    checks: list[Check] = []
    """What its capability has been allowed to touch on the way."""
    status: str | None = None
    """How it ended, once it has."""
    shown: Collection[str] | None = None
    """If the log withholds some of the arguments, the others."""
    paid: set[Count] = set()
    counted: int = 0
    """How many of `checks` have been applied."""
    begun: bool = False
    """Whether `needs` have been."""

    def check(self, operation: str, resource: str, effect: str | None) -> Check:
        """Something that the call meets on its way, of the kind that it stated for that operation."""
        stated = next((need[2:] for need in self.needs if need[0] == operation), ())
        # `allow git.*` must grant no `fs.read`.
        name = self.name if same_capability(self.name, operation) else operation
        return Check(name, effect, (operation, resource, stated[0]) if stated else (operation, resource))


class Account:
    """What one layer of the policy has counted for one session."""

    __slots__ = ("layer", "limited", "triggered", "used")

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.limited = any(rule.max_calls is not None for rule in layer.rules)
        self.used: dict[Rule, int] = {}
        self.triggered: set[Rule] = set()

    def judge(self, name: str, effect: str | None, args: Mapping[str, Any], need: Need) -> Rule | None:
        """The rule that decides `need`, if any."""
        asking = permitting = None
        for rule in self.layer.candidates(name, need[0], effect):
            if rule.after and rule not in self.triggered:
                continue
            # Read broadly, a rule may hold a call back, but never let it through.
            if not rule.covers(need, rule.decision != "allow") or (rule.args and not rule.accepts(args)):
                continue
            if rule.decision != "ask":  # Denials come first, and allows last.
                return asking or rule
            asking = asking or rule
            permitting = permitting or rule.covers(need, False)
        return asking if permitting else None

    def drawn_on(
        self, check: Check, args: Mapping[str, Any], shown: Collection[str] | None
    ) -> Iterator[Rule]:
        """The `max_calls` rules that count this. In any doubt they do."""
        for rule in self.layer.candidates(check.name, check.need[0], check.effect):
            if rule.max_calls is None or (rule.after and rule not in self.triggered):
                continue
            try:
                withheld = shown is not None and not rule.args.keys() <= set(shown)
                covered = rule.covers(check.need, True) or rule.covers(check.need, False)
                applies = covered and (withheld or rule.accepts(args))
            except Exception:
                applies = True
            if applies:
                yield rule


class Ledger:
    """A policy as it stands for one session. Not thread-safe: the caller holds a lock."""

    def __init__(self, accounts: Sequence[Account]) -> None:
        self._accounts = tuple(accounts)
        self._waiting = [(account, rule) for account in accounts for rule in account.layer.waiting]
        self.remembers = bool(self._waiting) or any(account.limited for account in accounts)
        """Whether one call can change the decision on another."""
        self._settled: dict[tuple[str, str | None], Decision] = {}
        """For calls that name no resource, where neither arguments nor earlier calls have a say."""

    def narrow(self, policy: "Policy") -> "Ledger":
        """A ledger that shares this one's state, and in which `policy` must permit each call too."""
        return Ledger(self._accounts + policy.ledger()._accounts)

    def decide(
        self,
        name: str,
        effect: str | None,
        args: Mapping[str, Any],
        needs: Sequence[Need],
        paid: Collection[Count] = (),
    ) -> Decision:
        """The strictest verdict over every need and layer. Changes nothing, and never raises.

        `paid` has the rules that this very call has drawn on, which can't be spent as far as it goes.
        """
        bare = len(needs) == 1 and needs[0] == (name, None)
        if bare and (decision := self._settled.get((name, effect))):
            return decision
        try:
            chosen: Rule | None = None
            needs = _with_own(name, needs)
            for account in self._accounts:
                for need in needs:
                    winner = account.judge(name, effect, args, need)
                    if winner is None or winner.decision == "deny":
                        return _refusal(winner, need, (account.layer, name, need[0], effect))
                    if account.limited:
                        for rule in account.drawn_on(Check(name, effect, need), args, None):
                            if (
                                account.used.get(rule, 0) >= (rule.max_calls or 0)
                                and (account, rule) not in paid
                            ):
                                return _spent(rule, need)
                    if chosen is None or (winner.decision == "ask" and chosen.decision == "allow"):
                        chosen = winner
            if chosen is None:
                return Decision("deny", None, f"{name} says nothing of what it touches, so it is refused.")
            decision = Decision(chosen.decision, chosen.id, chosen.reason)
            if bare and not self.remembers:
                rules = [each.layer.candidates(name, name, effect) for each in self._accounts]
                if not any(rule.args for layer in rules for rule in layer):
                    self._settled[name, effect] = decision
            return decision
        except Exception as error:
            # Only our own messages are shown: another's might quote a sensitive argument.
            cause = str(error) if type(error) is MalformedUrl else type(error).__name__
            return Decision(
                "deny", None, f"the policy could not decide on {name} ({cause}), so it is refused."
            )

    def apply(self, call: CountedCall) -> bool:
        """Count what the call has done so far, whatever the verdict on it would be now.

        This alone changes a ledger. Apply a call again as it goes on: it draws on each rule only once.
        Gives whether anything changed.
        """
        if not self.remembers:
            return False
        paid, switched = len(call.paid), False
        fresh, call.counted = call.checks[call.counted :], len(call.checks)
        if call.went_ahead and not call.begun:
            call.begun = True
            fresh += [Check(call.name, call.effect, need) for need in _with_own(call.name, call.needs)]
        for account in self._accounts:
            for rule in (rule for check in fresh for rule in account.drawn_on(check, call.args, call.shown)):
                if (account, rule) not in call.paid:
                    call.paid.add((account, rule))
                    account.used[rule] = account.used.get(rule, 0) + 1
        if call.went_ahead and call.status not in (None, UNSTARTED):
            for account, rule in self._waiting:
                if rule not in account.triggered and triggers(rule, call):
                    account.triggered.add(rule)
                    switched = True
        return switched or len(call.paid) > paid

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


def _with_own(name: str, needs: Sequence[Need]) -> Sequence[Need]:
    """`allow fs.read` must not grant a `mail.send` that names its attachment and nothing else."""
    if needs and needs[0][0] != name and not any(same_capability(name, need[0]) for need in needs):
        return [*needs, *((name, need[1]) for need in needs)]
    return needs


def triggers(rule: Rule, call: CountedCall) -> bool:
    """Whether this call, which has ended, meets the rule's `after`.

    An allow waits for a success. For any other rule a failure counts too, since an error can carry data.
    """
    restricts = rule.decision != "allow"
    if not restricts and call.status != "ok":
        return False
    for trigger in rule.after.values():
        for at, need in enumerate((*call.needs, *(check.need for check in call.checks))):
            is_folder = kind_of(need) == "path" and (need[1] or "").endswith("/")
            on_the_way = is_folder and at >= len(call.needs)  # What is read in it has a check of its own.
            if (call.names_only or on_the_way) and trigger.name != call.name:
                continue  # Seeing names is not reading, unless the rule asks for this very action.
            if not (trigger.call(call.name) or trigger.call(need[0])):
                continue
            try:
                target = (need[0], (need[1] or "")[:-1]) if is_folder else need
                if trigger.resources is None or trigger.resources.matches(target, restricts):
                    return True
            except ValueError:
                if restricts:
                    return True
    return False


def _refusal(rule: Rule | None, need: Need, asked: tuple[Layer, str, str, str | None]) -> Decision:
    if rule is None:
        return Decision("deny", None, f"no rule allows {_shown(need)}.", asked)
    why = f" after {' or '.join(rule.after)}" if rule.after else ""
    return Decision("deny", rule.id, f'the rule "{rule.id}" denies {_shown(need)}{why}.{_why(rule)}', asked)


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
    operation, resource = need[:2]
    if resource is None:
        return operation
    return f"{operation} on {resource[:_LONGEST_SHOWN]}{'...' * (len(resource) > _LONGEST_SHOWN)}"
