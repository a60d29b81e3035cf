"""A set of rules that decide together, indexed by the calls that they name."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, lru_cache

from coderuntime.core.policy.globs import compile_glob, is_literal
from coderuntime.core.policy.labels import for_labels
from coderuntime.core.policy.rules import Rule
from coderuntime.core.policy.vouching import USER

_STRICTEST_FIRST = {"deny": 0, "ask": 1, "allow": 2}


class Layer:
    def __init__(self, rules: Iterable[Rule], *, distinct: bool = False) -> None:
        self.rules = tuple(rules if distinct else {repr(rule.to_data()): rule for rule in rules}.values())
        self.limited = any(rule.limited for rule in self.rules)
        self.shares_counts = any(rule.quota and rule.quota.per for rule in self.rules)
        self.tests_vouches = any(rule.vouched for rule in self.rules)
        sources = {each for rule in self.rules for names in rule.vouched.values() for each in names} - {USER}
        self.sources = {each: compile_glob(each.partition(":")[0]) for each in sorted(sources)}
        """The results that vouch for values, each with a matcher for its action."""
        self.label_names = tuple({name for rule in self.rules for name in rule.label_names})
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
        self._fitted = lru_cache(maxsize=256)(self._fit)

    @cached_property
    def shape(self) -> frozenset[object]:
        """All that a menu depends on. Rules that differ only in their resources or values share it."""
        return frozenset(
            (r.decision, (*r.calls,), r.effects, r.unconditional, r.max_calls == 0, frozenset(r.arguments))
            for r in self.rules
        )

    def for_labels(self, labels: Mapping[str, str]) -> "Layer":
        """The rules as they stand for a session with these labels."""
        if not self.label_names:
            return self
        return self._fitted(tuple((name, labels[name]) for name in self.label_names if name in labels))

    def _fit(self, labels: tuple[tuple[str, str], ...]) -> "Layer":
        return Layer(filter(None, (for_labels(rule, dict(labels)) for rule in self.rules)), distinct=True)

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
        return _STRICTEST_FIRST[rule.decision], not rule.limited, self._place[rule]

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
