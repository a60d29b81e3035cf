"""A set of rules that decide together, indexed by the calls that they name."""

from collections.abc import Collection, Iterable
from functools import lru_cache

from coderuntime.core.policy.globs import is_literal
from coderuntime.core.policy.rules import Rule

_STRICTEST_FIRST = {"deny": 0, "ask": 1, "allow": 2}


class Layer:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple({repr(rule.to_data()): rule for rule in rules}.values())
        self.waiting = tuple(rule for rule in self.rules if rule.after)
        self._place = {rule: place for place, rule in enumerate(self.rules)}
        self._exact: dict[str, list[Rule]] = {}
        self._wild: list[Rule] = []
        for rule in self.rules:
            if all(map(is_literal, rule.calls)):
                for call in rule.calls:
                    self._exact.setdefault(call, []).append(rule)
            else:
                self._wild.append(rule)
        self.candidates = lru_cache(maxsize=4096)(self._candidates)

    def _candidates(self, name: str, operation: str, effect: str | None) -> tuple[Rule, ...]:
        """The rules that name the action or its operation: strictest first, plain allows last."""
        found = {*self._exact.get(name, ()), *self._exact.get(operation, ())}
        found.update(rule for rule in self._wild if rule.names(name) or rule.names(operation))
        fitting = (
            rule
            for rule in found
            if not rule.effects or effect in rule.effects or (effect is None and rule.decision == "deny")
        )
        return tuple(sorted(fitting, key=self._order))

    def _order(self, rule: Rule) -> tuple[int, bool, int]:
        return _STRICTEST_FIRST[rule.decision], rule.max_calls is None, self._place[rule]

    def might_allow(self, name: str, effect: str | None, operations: Collection[str]) -> bool:
        def permitted(operation: str) -> bool:
            rules = self.candidates(name, operation, effect)
            if any(rule.unconditional and (rule.decision == "deny" or rule.max_calls == 0) for rule in rules):
                return False
            return any(rule.decision != "deny" and rule.max_calls != 0 for rule in rules)

        own = [each for each in operations if same_capability(name, each)]
        return all(map(permitted, own or [name]))


def same_capability(name: str, other: str) -> bool:
    return name.partition(".")[0] == other.partition(".")[0]
