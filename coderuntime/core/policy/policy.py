"""The policy: which calls are allowed, asked about or denied."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from coderuntime.core.binding.context import usual_kind
from coderuntime.core.errors import ConfigError
from coderuntime.core.policy.counts import Counts
from coderuntime.core.policy.layer import Layer
from coderuntime.core.policy.ledger import Ledger
from coderuntime.core.policy.rules import VERDICTS, Rule, from_shorthand, from_table, texts
from coderuntime.core.policy.vouching import Vouched
from coderuntime.core.spelling import sentence, unknown


class Policy:
    """Deny beats ask beats allow, whatever the order, and a call that no rule matches is denied.

    `allow`, `ask` and `deny` take `capability.action` or `capability.action:resource`, with globs. `rules`
    takes dicts with the keys of a policy file's `[[rule]]`. A policy never changes once made.
    """

    __slots__ = ("_layers", "_sources")

    def __init__(
        self,
        allow: Iterable[str] = (),
        ask: Iterable[str] = (),
        deny: Iterable[str] = (),
        *,
        rules: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        found = []
        for decision, patterns in zip(VERDICTS, (allow, ask, deny), strict=True):
            for text in texts(patterns, decision):
                try:
                    found.append(from_shorthand(decision, text))
                except ConfigError as error:
                    raise ConfigError(f"{decision} {text!r}: {sentence(error)}") from None
        self._layers: tuple[Layer, ...] = (Layer(found + _from_tables(rules)),)
        self._sources: tuple[Path, ...] = ()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Read a TOML file of `[[rule]]` tables."""
        from coderuntime.core.tomlfile import read_toml

        data = read_toml(path)
        try:
            for key in data.keys() - {"rule"}:
                raise ConfigError(f"unknown key {key!r}. A policy file holds only [[rule]] tables.")
            layers = cls(rules=data.get("rule", ()))._layers
        except ConfigError as error:
            raise ConfigError(f"{os.fspath(path)}: {error}") from None
        return cls._of(layers, [Path(path).resolve()])

    @property
    def sources(self) -> tuple[Path, ...]:
        """The files that it came from, which no capability may write."""
        return self._sources

    def __or__(self, other: "Policy") -> "Policy":
        """The rules of both, as one policy."""
        if not isinstance(other, Policy):
            return NotImplemented
        layers = [Layer(ours.rules + theirs.rules) for ours in self._layers for theirs in other._layers]
        return self._of(layers, self._sources + other._sources)

    def narrow(self, other: "Policy") -> "Policy":
        """A policy under which both must permit a call, and the stricter verdict stands."""
        return self._of(self._layers + other._layers, self._sources + other._sources)

    def to_data(self) -> dict[str, Any]:
        """The policy as JSON data, as the log holds it."""
        return {"layers": [[rule.to_data() for rule in layer.rules] for layer in self._layers]}

    @classmethod
    def from_data(cls, data: object) -> "Policy":
        layers = data.get("layers") if isinstance(data, Mapping) else None
        if not layers or not isinstance(layers, list) or not all(isinstance(each, list) for each in layers):
            raise ConfigError('A policy as data is {"layers": [[rule, ...], ...]}, as to_data() gives it.')
        return cls._of([Layer(_from_tables(each, unique=False)) for each in layers], ())

    def validate(self, actions: Mapping[str, Collection[str] | None]) -> None:
        """Refuse a rule on an argument that none of its actions has, or one that guards an absolute path.

        None stands for any argument.
        """
        rooted = tuple(f"{name.partition('.')[0]}." for name in actions if usual_kind(name) == "path")
        for rule in (rule for layer in self._layers for rule in layer.rules):
            for pattern in _absolute_guards(rule, rooted):
                raise ConfigError(
                    f'The rule "{rule.id}" would protect nothing: rules see paths relative to the root, and '
                    f"{pattern} is absolute. Write it from the root, as in .env or secrets/**."
                )
        for rule in (rule for layer in self._layers for rule in layer.rules if rule.arguments):
            matched = [names for action, names in actions.items() if rule.names(action)]
            if not matched or any(names is None for names in matched):
                continue
            known = {name for names in matched for name in names or ()}
            for name in sorted(rule.arguments - known):
                raise ConfigError(f'The rule "{rule.id}" has an {unknown("argument", name, known)}')

    def might_allow(self, name: str, effect: str | None, operations: Collection[str] = ()) -> bool:
        """False if no call of this action could be allowed or asked about.

        Each call is taken to perform all of the `operations` that belong to the action's own capability.
        """
        return all(layer.might_allow(name, effect, operations) for layer in self._layers)

    def _tests(self, argument: str) -> bool:
        """Whether a rule has a condition on an argument of this name."""
        return any(argument in rule.arguments for layer in self._layers for rule in layer.rules)

    def _label_names(self) -> frozenset[str]:
        """The labels that have a say in any decision or count."""
        rules = [rule for layer in self._layers for rule in layer.rules]
        counted = (name for rule in rules if rule.quota for name in rule.quota.labels)
        return frozenset(counted).union(*(rule.label_names for rule in rules))

    def ledger(self, labels: Mapping[str, str] | None = None, shared: Counts | None = None) -> Ledger:
        """Fresh state for one session. `shared` has the counts that `per` keeps across sessions."""
        return Ledger((), shared or Counts(), Vouched()).narrow(self, labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.to_data(), self._sources)

    def __repr__(self) -> str:
        layers = ("; ".join(rule.id for rule in layer.rules) or "no rules" for layer in self._layers)
        return f"<Policy: {', narrowed by '.join(layers)}>"

    @classmethod
    def _of(cls, layers: Iterable[Layer], sources: Iterable[Path]) -> "Policy":
        policy = cls.__new__(cls)
        policy._layers, policy._sources = tuple(layers), tuple(dict.fromkeys(sources))
        return policy


def _absolute_guards(rule: Rule, rooted: tuple[str, ...]) -> list[str]:
    """The absolute file patterns with which a rule restricts. An allow that never matches does no harm."""
    allows = rule.decision == "allow"
    patterns = [
        text.partition(":")[2].strip() for text in rule.after if text.startswith(rooted) and not allows
    ]
    guarded = rule.except_resources if allows else rule.resources
    if guarded and all(call.startswith(rooted) for call in rule.calls):
        patterns += guarded.patterns
    return [pattern for pattern in patterns if pattern.startswith(("/", "~/"))]


def _unpickle(data: object, sources: Iterable[Path]) -> Policy:
    return Policy._of(Policy.from_data(data)._layers, sources)


def _from_tables(tables: object, *, unique: bool = True) -> list[Rule]:
    if isinstance(tables, (str, Mapping)) or not isinstance(tables, Iterable):
        raise ConfigError("The rules must be a list of tables. In TOML, head each with [[rule]].")
    rules, taken = [], set()
    for number, table in enumerate(tables, 1):
        named = table.get("id") if isinstance(table, Mapping) else None
        try:
            rules.append(from_table(table))
            if unique and named and named in taken:
                raise ConfigError("an earlier rule has this id, and the log could not tell them apart")
        except ConfigError as error:
            raise ConfigError(f"rule {number}{f' ({named!r})' if named else ''}: {sentence(error)}") from None
        taken.add(named)
    return rules
