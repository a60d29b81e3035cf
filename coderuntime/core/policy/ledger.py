"""Decisions, and what a session's earlier calls mean for them."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from coderuntime.core import logs
from coderuntime.core.policy import refusals
from coderuntime.core.policy.account import Account, Charge, Check
from coderuntime.core.policy.counts import Counts, Draw, Shortfall
from coderuntime.core.policy.layer import Layer, same_capability
from coderuntime.core.policy.resources import Need, kind_of
from coderuntime.core.policy.rules import Rule, Verdict
from coderuntime.core.policy.urls import MalformedUrl
from coderuntime.core.policy.vouching import Vouched, Vouches

if TYPE_CHECKING:
    from coderuntime.core.policy.policy import Policy

UNSTARTED = "unstarted"
"""The status of a call that was let through, but never reached its handler."""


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
    vouches: Vouches | None = None
    """What its result vouches for."""
    id: str = ""
    """Its name in the counts. A call that a resumed run makes again has the same."""
    at: float | None = None
    """Its time, if that is not now."""
    paid: set[Charge] = set()
    held: tuple[tuple[Counts, list[Draw]], ...] = ()
    """What it gives back if it never starts."""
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

    def own_checks(self) -> list[Check]:
        return [Check(self.name, self.effect, need) for need in _with_own(self.name, self.needs)]

    def hold(
        self, counts: Counts, draws: list[Draw], keep: bool = True, force: bool = False
    ) -> Shortfall | None:
        self.id = self.id or os.urandom(8).hex()
        if not (short := counts.take(draws, self.id, self.at, keep=keep, force=force)) and keep:
            self.held += ((counts, draws),)
        return short

    def give_back(self) -> None:
        held, self.held = self.held, ()
        try:
            for counts, draws in held:
                counts.give_back(draws, self.id)
        except Exception as error:
            logs.logger().warning(f"a call of {self.name} that did not start stays counted: {error}")


class Ledger:
    """A policy as it stands for one session. Not thread-safe: the caller holds a lock."""

    def __init__(self, accounts: Sequence[Account], shared: Counts, vouched: Vouched) -> None:
        self._accounts, self.shared, self.vouched = tuple(accounts), shared, vouched
        self.shares_counts = self.follows_labels = self.remembers = False
        """The last is whether one call can change the decision on another."""
        for account in accounts:
            layer = account.layer
            self.shares_counts |= layer.shares_counts
            self.follows_labels |= account.follows_labels
            self.remembers |= bool(layer.waiting) or layer.limited or layer.tests_vouches
        self._waiting = [(account, rule) for account in accounts for rule in account.layer.waiting]
        self._settled: dict[tuple[str, str | None], Decision] = {}
        """For calls that name no resource, where neither arguments nor earlier calls have a say."""

    def narrow(self, policy: "Policy", labels: Mapping[str, str] | None = None) -> "Ledger":
        """A ledger that shares this one's state, and in which `policy` must permit each call too."""
        added = [Account(layer, labels or {}, self.vouched) for layer in policy._layers]
        return Ledger([*self._accounts, *added], self.shared, self.vouched)

    @property
    def shape(self) -> tuple[object, ...]:
        """Where this is equal, so are the answers of `might_allow`."""
        return tuple(each.layer.shape for each in self._accounts)

    def might_allow(self, name: str, effect: str | None, operations: Collection[str]) -> bool:
        """As `Policy.might_allow`, given the session's labels."""
        return all(each.layer.might_allow(name, effect, operations) for each in self._accounts)

    def sources(self, name: str) -> set[str]:
        """The sources of `vouched` for which a result of this action counts."""
        return {text for each in self._accounts for text, fits in each.layer.sources.items() if fits(name)}

    def decide(
        self,
        name: str,
        effect: str | None,
        args: Mapping[str, Any],
        needs: Sequence[Need],
        paid: Collection[Charge] = (),
        at: float | None = None,
    ) -> Decision:
        """The strictest verdict over every need and layer. Changes nothing, and never raises.

        `paid` has the rules that this very call has drawn on, which can't be spent as far as it goes.
        The counts that sessions share are left to `reserve`.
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
                        if winner.quota and (doubt := account.doubt(winner, args)):
                            return _by_limit(winner, need, doubt)
                        for rule in account.drawn_on(Check(name, effect, need), args, None):
                            charge = account.charge(rule, need)
                            if charge not in paid and (refusal := _over_limit(charge, need, args, at)):
                                return refusal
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

    def decide_check(self, call: CountedCall, check: Check, *, keep: bool = True) -> Decision:
        """On something that a call meets on its way. What is allowed is reserved too."""
        decision = self.decide(check.name, check.effect, call.args, (check.need,), call.paid, call.at)
        if self.shares_counts and decision.verdict != "deny":
            return self.reserve(call, [check], keep=keep and decision.verdict == "allow") or decision
        return decision

    def charges(self, call: CountedCall, checks: Sequence[Check]) -> Iterator[tuple[Charge, Need]]:
        """What these checks would cost the call, beyond what it has paid."""
        for account in self._accounts:
            for check in checks if account.limited else ():
                for rule in account.drawn_on(check, call.args, call.shown):
                    if (charge := account.charge(rule, check.need)) not in call.paid:
                        yield charge, check.need

    def reserve(
        self, call: CountedCall, checks: Sequence[Check], *, keep: bool = True, force: bool = False
    ) -> Decision | None:
        """Draw on the shared counts, all at once or not at all. Gives the refusal, if any, and never raises.

        Without `keep` it only looks. With `force` it counts a call that has been made, whatever is left.
        """
        if not self.shares_counts:
            return None
        causes: dict[Draw, tuple[Rule, Need, str]] = {}
        try:
            for charge, need in self.charges(call, checks):
                for measure, draw in charge.draws(call.args, call.shown).items() if charge.is_shared else ():
                    causes[draw] = charge.rule, need, measure
            if not causes or not (short := call.hold(self.shared, list(causes), keep, force)):
                return None
            rule, need, measure = causes[short.draw]
            return _by_limit(rule, need, refusals.falls_short(rule, measure, short))
        except Exception as error:
            logs.logger().error(f"a call of {call.name} could not be counted: {error}")
            id = next((rule.id for rule, _, _ in causes.values()), None)
            return Decision("deny", id, f"{call.name} is refused: the count of its limit can't be read now.")

    def apply(self, call: CountedCall) -> bool:
        """Count what the call has done so far, whatever the verdict on it would be now.

        This alone changes a session's counts. Apply a call again as it goes on: it draws on each rule only
        once. Gives whether anything changed.
        """
        if not self.remembers:
            return False
        paid, switched = len(call.paid), False
        fresh, call.counted = call.checks[call.counted :], len(call.checks)
        if call.went_ahead and not call.begun:
            call.begun = True
            fresh += call.own_checks()
        for charge, _ in self.charges(call, fresh):
            _pay(charge, call)
        if call.held and call.status is not None and (call.status == UNSTARTED or not call.went_ahead):
            call.give_back()
        if call.vouches and call.status == "ok":
            self.vouched.add(call.vouches)
            switched = True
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
                and rule.covers((operation, url, "url"), False)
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
    return Decision("deny", rule.id if rule else None, refusals.denied(rule, need), asked)


def _by_limit(rule: Rule, need: Need, why: str) -> Decision:
    return Decision("deny", rule.id, refusals.by_limit(rule, need, why))


def _over_limit(charge: Charge, need: Need, args: Mapping[str, Any], at: float | None) -> Decision | None:
    """As far as that shows without the shared counts."""
    account, rule, _ = charge
    if rule.quota is None:
        if account.used.get(rule, 0) < (rule.max_calls or 0):
            return None
        return _by_limit(rule, need, f"has max_calls = {rule.max_calls} for a session, and that is spent")
    for measure, draw in () if charge.is_shared else charge.draws(args).items():
        if short := account.counts.take([draw], "new", at, keep=False):
            return _by_limit(rule, need, refusals.falls_short(rule, measure, short))
    return None


def _pay(charge: Charge, call: CountedCall) -> None:
    """Shared counts are left alone: `reserve` has drawn on them, in this process or in one before it."""
    account, rule, _ = charge
    call.paid.add(charge)
    if rule.quota is None:
        account.used[rule] = account.used.get(rule, 0) + 1
    elif not charge.is_shared:
        call.hold(account.counts, [*charge.draws(call.args, call.shown).values()], force=True)
