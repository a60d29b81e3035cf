"""One rule: checked when it is read, and compiled once."""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, cast

from coderuntime.core.errors import ConfigError
from coderuntime.core.policy.globs import Matcher, compile_glob
from coderuntime.core.policy.quotas import QUOTA_KEYS, Quota, read_quota
from coderuntime.core.policy.resources import Need, Resources
from coderuntime.core.policy.templates import read_patterns
from coderuntime.core.policy.vouching import USER, Vouched
from coderuntime.core.spelling import unknown

if TYPE_CHECKING:
    from coderuntime.core.policy.conditions import Condition

Verdict = Literal["allow", "ask", "deny"]
VERDICTS: tuple[Verdict, ...] = ("allow", "ask", "deny")
EFFECTS = ("read", "write", "external")

_KEYS = (
    "id", "decision", "calls", "labels", "resources", "except_resources", "effects", "args", "vouched",
    "max_calls", "max_total", "per", "window", "after", "reason",
)  # fmt: skip
_CALL = re.compile(r"[\w*?[\]!^.-]+")
_MOST_SHOWN = 6


@dataclass(frozen=True, slots=True)
class Trigger:
    """An entry of `after`."""

    name: str
    call: Matcher
    resources: Resources | None


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    id: str
    decision: Verdict
    calls: Mapping[str, Matcher]
    resources: Resources | None
    effects: tuple[str, ...]
    args: Mapping[str, "Condition"]
    max_calls: int | None
    after: Mapping[str, Trigger]
    reason: str
    labels: Mapping[str, tuple[str, ...]]
    except_resources: Resources | None
    vouched: Mapping[str, tuple[str, ...]]
    limited: bool
    quota: Quota | None = None
    missing_labels: tuple[str, ...] = ()
    """Those for want of which it matches, once it has been fitted to a session."""

    def names(self, name: str) -> bool:
        return any(matches(name) for matches in self.calls.values())

    def covers(self, need: Need, broadly: bool) -> bool:
        """Raises ValueError for a resource that can't be matched."""
        # An exception works against its rule, so it is read the other way.
        return (self.resources is None or self.resources.matches(need, broadly)) and (
            self.except_resources is None or not self.except_resources.matches(need, not broadly)
        )

    def accepts(self, args: Mapping[str, Any], vouched: Vouched) -> bool:
        """A doubtful argument fails an allow, and matches a deny or an ask."""
        for name, condition in self.args.items():
            holds = condition.holds(args.get(name))
            if holds is False or (holds is None and self.decision == "allow"):
                return False
        for name, sources in self.vouched.items():
            holds = vouched.holds(sources, args.get(name))
            if holds is False or (holds is None and self.decision == "allow"):
                return False
        return True

    @property
    def arguments(self) -> set[str]:
        """Those that it looks at."""
        return {*self.args, *self.vouched, *(self.quota.max_total if self.quota else ())}

    @property
    def label_names(self) -> set[str]:
        """The labels that decide which calls it matches."""
        patterns = (self.resources, self.except_resources, *(each.resources for each in self.after.values()))
        return set(self.labels).union(*(each.labels for each in patterns if each))

    @property
    def unconditional(self) -> bool:
        """Whether it applies to every call that it names."""
        conditions = (self.resources, self.except_resources, self.args, self.vouched, self.after, self.labels)
        return not any(conditions)

    def to_data(self) -> dict[str, Any]:
        data = {
            "id": self.id,
            "decision": self.decision,
            "calls": list(self.calls),
            "labels": {name: list(values) for name, values in self.labels.items()},
            "resources": self.resources and list(self.resources.patterns),
            "except_resources": self.except_resources and list(self.except_resources.patterns),
            "effects": list(self.effects),
            "args": {name: copy.deepcopy(each.schema) for name, each in self.args.items()},
            "vouched": {name: list(sources) for name, sources in self.vouched.items()},
            "max_calls": self.max_calls,
            "max_total": self.quota and dict(self.quota.max_total),
            "per": self.quota and list(self.quota.per),
            "window": self.quota and self.quota.window,
            "after": list(self.after),
            "reason": self.reason,
        }
        return {key: value for key, value in data.items() if value or value == 0}


def some(items: Iterable[str], separator: str = ", ") -> str:
    """The first few, and a count of the rest."""
    listed = list(items)
    rest = len(listed) - _MOST_SHOWN
    return separator.join(listed[:_MOST_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def from_shorthand(decision: Verdict, text: str) -> Rule:
    """`capability.action` or `capability.action:resource`."""
    call, resources = _split(text)
    data = {"id": f"{decision} {text}", "decision": decision, "calls": call}
    return from_table({**data, "resources": resources} if resources else data)


def from_table(data: object) -> Rule:
    if not isinstance(data, Mapping):
        raise ConfigError(f"a rule is a table with decision and calls, not {data!r}")
    for key in data:
        if key not in _KEYS:
            raise ConfigError(unknown("key", key, _KEYS))
    for key in ("decision", "calls"):
        if key not in data:
            raise ConfigError(
                f'{key} is missing. A rule needs, say, decision = "allow" and calls = ["fs.read"]'
            )
    if data["decision"] not in VERDICTS:
        raise ConfigError(unknown("decision", data["decision"], VERDICTS))
    for key in ("id", "reason"):
        if not isinstance(data.get(key, ""), str):
            raise ConfigError(f"{key} must be text, not {data[key]!r}")
    calls, resources, effects, after = (
        _listed(data, key) for key in ("calls", "resources", "effects", "after")
    )
    for effect in effects:
        if effect not in EFFECTS:
            raise ConfigError(unknown("effect", effect, EFFECTS))
    max_calls = data.get("max_calls")
    if max_calls is not None and (type(max_calls) is not int or max_calls < 0):
        raise ConfigError(f"max_calls must be a whole number, zero or more, not {max_calls!r}")
    if max_calls is not None and data["decision"] == "deny":
        raise ConfigError("max_calls belongs on an allow or ask rule, which denies once it is spent")
    rule = Rule(
        id=data.get("id")
        or f"{data['decision']} {some(calls)}" + (f":{some(resources)}" if resources else ""),
        decision=cast(Verdict, data["decision"]),
        calls={call: _call_matcher(call) for call in calls},
        resources=read_patterns(resources),
        effects=effects,
        args=_conditions(data["args"]) if "args" in data else {},
        max_calls=max_calls,
        after={text: _trigger(text) for text in after},
        reason=data.get("reason", ""),
        labels=_lists(data, "labels", 'text, or a list of texts, for each label, as in { role = "support" }'),
        except_resources=read_patterns(_listed(data, "except_resources")),
        vouched=_sources(data),
        limited=max_calls is not None or "max_total" in data,
    )
    if data.keys().isdisjoint(QUOTA_KEYS):
        return rule
    return replace(rule, quota=read_quota(data, _listed(data, "per"), rule.to_data()))


def texts(value: object, key: str) -> tuple[str, ...]:
    """A list of strings. A bare string is a list of one."""
    if isinstance(value, str) or not isinstance(value, Iterable) or isinstance(value, (Mapping, bytes)):
        value = [value]
    items: tuple[Any, ...] = tuple(value)
    for item in items:
        if not isinstance(item, str) or not item.strip():
            raise ConfigError(f"{key} must be a list of patterns, and {item!r} is not one")
    return items


def _listed(data: Mapping[str, Any], key: str) -> tuple[str, ...]:
    items = texts(data.get(key, ()), key)
    if key in data and not items:
        raise ConfigError(f"{key} is empty, so the rule could never apply. Fill it in or leave it out")
    return items


def _lists(data: Mapping[str, Any], key: str, shape: str) -> dict[str, tuple[str, ...]]:
    """A table with one or more strings under each name."""
    if key not in data:
        return {}
    table = data[key] if isinstance(data[key], Mapping) else {}
    found = {
        name: tuple(each) if isinstance(each, (list, tuple)) else (each,) for name, each in table.items()
    }
    if not found or not all(v and all(isinstance(each, str) for each in (k, *v)) for k, v in found.items()):
        raise ConfigError(f"{key} must give {shape}, not {data[key]!r}")
    return found


def _sources(data: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    found = _lists(data, "vouched", 'the sources of each argument, as in { to = ["user"] }')
    for source in {each for sources in found.values() for each in sources} - {USER}:
        call, _, key = source.partition(":")
        if not key or key != key.strip():
            raise ConfigError(
                f'vouched takes "user", or an action and a key of its result as in "crm.contacts:email", '
                f"not {source!r}. The key * stands for every value"
            )
        _call_matcher(call)
    return found


def _split(text: str) -> tuple[str, tuple[str, ...]]:
    call, colon, resource = (part.strip() for part in text.partition(":"))
    if colon and not resource:
        raise ConfigError(f"no resource follows the colon in {text!r}. Give one, or drop the colon")
    return call, (resource,) if colon else ()


def _trigger(text: str) -> Trigger:
    call, resources = _split(text)
    return Trigger(call, _call_matcher(call), read_patterns(resources))


def _call_matcher(call: str) -> Matcher:
    if ":" in call:
        raise ConfigError(f"{call!r} has a resource in it. Put the part after the colon under resources")
    if not _CALL.fullmatch(call) or "" in call.split("."):
        raise ConfigError(f"{call!r} is not one capability.action, such as fs.read or fs.*")
    if "." not in call and "*" not in call:
        raise ConfigError(f"{call!r} names no action. Write {call}.* for all of a capability's actions")
    if call.startswith("caps.") and call.count(".") > 1:
        raise ConfigError(f"rules leave out the `caps.`. Write {call.removeprefix('caps.')}")
    return compile_glob(call)


def _conditions(table: object) -> dict[str, "Condition"]:
    if not isinstance(table, Mapping) or not all(isinstance(name, str) for name in table):
        raise ConfigError(
            "args must give a JSON Schema for each argument, as in { amount = { maximum = 100 } }"
        )
    from coderuntime.core.policy.conditions import Condition  # jsonschema is slow to import.

    conditions = {}
    for name, schema in table.items():
        try:
            conditions[name] = Condition(schema)
        except ConfigError as error:
            raise ConfigError(f"args.{name}: {error}") from None
        except (RecursionError, OverflowError):
            raise ConfigError(f"args.{name} is too deep or too large to check") from None
    return conditions
